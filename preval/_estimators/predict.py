"""Apply a linear model on its input's device. On the host this needs only NumPy."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from preval._estimators.terms import Imputation, Terms
from preval._inputs.encoding import Encoding
from preval._inputs.features import check_features, read_block
from preval._inputs.missing_values import NonFiniteValueError, raise_non_finite_error
from preval._inputs.tables.matrix import TermMatrix
from preval._inputs.tables.table import Table
from preval._utils.arrays import is_dask, is_on_gpu, is_sparse, split_range
from preval._utils.softmax import normalize, shift_to_zero
from preval._utils.types import Device, Host, Matrix
from preval.backend._devices import to_host

_MAX_BLOCK_ENTRIES = 1 << 20  # bounds the copies made by type conversion and imputation
_CACHED_ENTRIES = 1 << 16  # three arrays of this size fit in the L2 cache
_MAX_BLOCK_LOGITS = 1 << 18  # keeps the softmax in cache
# Up to this many entries, converting X to float64 is faster than converting the model to float32.
_MAX_SMALL_INPUT_ENTRIES = 1 << 14
_MIN_ROW_MAJOR_CLASSES = 16  # rows of this many logits amortize NumPy's loop overhead
_MAX_UNSHIFTED_LOGIT = 80.0  # its exponential does not overflow float32
_PROBE_ROW_COUNT = 8  # enough to show that X has NaN, and that most columns are not all NaN
_GPU_BLOCK_FACTOR = 64  # larger blocks are needed to saturate a GPU

Link = Callable[[Any, Device], Device]
"""Maps a namespace and (k, n) logits, which it may overwrite, to (k, n) or (n,) results."""


class LinearModel(NamedTuple):
    """With two classes there is one row of coefficients, for the second one's log-odds."""

    coef: Host
    intercept: Host
    float32_is_safe: bool
    clip: float | None
    terms: Terms


def predict(model: LinearModel, link: Link, X: Matrix, classes: Host | None = None) -> Any:
    """Apply ``link`` to validated features. If ``classes`` is given, the result indexes it."""
    if type(X) is not np.ndarray:
        if is_dask(X):
            return _predict_lazily(partial(_predict_chunk, model, link, classes), X)
        if is_on_gpu(X):
            return _predict_on_gpu(model, link, X, classes)
    result = _predict_in_blocks(np, model, link, X, 1)
    return result if classes is None else classes[result]


def predict_table(model: LinearModel, link: Link, X: Any, classes: Host | None) -> Any:
    """Like ``predict``, for a ``Table`` or, lazily, a ``DaskTable``."""
    schema = model.terms.encoding.schema._replace(is_prediction=True)
    apply = partial(_predict_terms, model, link, classes)
    if isinstance(X, Table):
        return apply(TermMatrix(X, schema))
    meta = link(np, np.zeros((len(model.coef), 1))).T[:0]
    return X.map_terms(schema, apply, meta if classes is None else classes[:0])


@np.errstate(all="ignore")
def _predict_terms(model: LinearModel, link: Link, classes: Host | None, X: TermMatrix) -> Any:
    """Look up the indicators' coefficients, so that the cost does not grow with the levels."""
    if not X.indicators:
        is_small = X.shape[0] * X.shape[1] <= _MAX_BLOCK_ENTRIES
        return predict(model, link, X[:, :] if is_small else X, classes)
    value_model, results = _select_terms(model, X.value_terms), []
    empty_terms: list[Host] = []
    block_length = min(
        _MAX_BLOCK_LOGITS // len(model.coef), _MAX_BLOCK_ENTRIES // max(len(X.value_terms), 1)
    )
    for rows in split_range(X.shape[0], block_length):
        values = X.read_values(rows).astype(np.float64, copy=False)
        try:
            logits = _compute_logits(np, value_model, None, values, rows.start, empty_terms)
        except NonFiniteValueError as error:
            is_missing, row, index = error.args
            raise model.terms.encoding.locate_error(
                NonFiniteValueError(is_missing, row, X.value_terms[index])
            ) from None
        for indicator in X.indicators:
            logits += model.coef[:, indicator[rows]] * (indicator[rows] >= 0)
        results.append(link(np, _clip_logits(np, model, logits)).T)
    _warn_about_missing_terms(
        model, [X.value_terms[terms] for terms in empty_terms], len(results), X.shape[0]
    )
    result = np.ascontiguousarray(np.concatenate(results))
    return result if classes is None else classes[result]


def _select_terms(model: LinearModel, terms: Host) -> LinearModel:
    """Return the unclipped model of some terms. They must include all that can be missing."""
    imputation, selected = model.terms.imputation, terms
    if imputation is not None:
        means, indicator_columns, _ = imputation
        selected = np.append(terms, len(means) + np.arange(len(indicator_columns)))
        order = terms.argsort()
        imputation = Imputation(
            means[terms], order[terms[order].searchsorted(indicator_columns)], indicator_columns[:0]
        )
    selected_terms = Terms(Encoding(len(terms), None, {}, imputation is not None), imputation)
    return LinearModel(model.coef[:, selected], model.intercept, False, None, selected_terms)


def get_decision_scores(xp: Any, logits: Device) -> Device:
    return logits[0] if logits.shape[0] == 1 else logits


def predict_class_indices(xp: Any, logits: Device) -> Device:
    return (logits[0] > 0).astype(np.intp) if logits.shape[0] == 1 else logits.argmax(axis=0)


def softmax(xp: Any, logits: Device) -> Device:
    return normalize(xp, _shift_logits(xp, logits))[0]


def log_softmax(xp: Any, logits: Device) -> Device:
    shifted = _shift_logits(xp, logits)
    shifted -= xp.log(normalize(xp, shifted.copy())[1])
    return shifted


def _predict_indicators(xp: Any, logits: Device) -> Device:
    return (logits > 0).astype(np.int64)


def _log_sigmoid(xp: Any, logits: Device) -> Device:
    return xp.minimum(logits, 0.0) - xp.log1p(xp.exp(-xp.abs(logits)))


def _sigmoid(xp: Any, logits: Device) -> Device:
    return 1 / (1 + xp.exp(-logits))


MULTILABEL_LINKS: dict[Link, Link] = {
    get_decision_scores: get_decision_scores,
    predict_class_indices: _predict_indicators,
    softmax: _sigmoid,
    log_softmax: _log_sigmoid,
}
"""Each link's multilabel equivalent, where each row of coefficients gives one label's log-odds."""


def _shift_logits(xp: Any, logits: Device) -> Device:
    """Return a logit for every class, with the largest at 0."""
    if logits.shape[0] == 1:
        return xp.minimum(xp.concatenate((-logits, logits)), 0.0)
    return shift_to_zero(logits)


@np.errstate(all="ignore")
def _predict_in_blocks(
    xp: Any, model: LinearModel, link: Link, X: Matrix, block_factor: int
) -> Device:
    (n, p), k = X.shape, model.coef.shape[0]
    empty_terms: list[Host] = []
    if type(X) is np.ndarray and n * p <= _MAX_SMALL_INPUT_ENTRIES:
        logits = _compute_logits(xp, model, None, X, 0, empty_terms)
        _warn_about_missing_terms(model, empty_terms, 1, n)
        return xp.ascontiguousarray(link(xp, logits).T)
    use_float32 = model.float32_is_safe and X.dtype == np.float32 and not is_sparse(X)
    coef_float32 = model.coef.T.astype(np.float32, order="C") if use_float32 else None
    block_length = _MAX_BLOCK_LOGITS * block_factor // k
    if is_sparse(X):  # SciPy would transpose the coefficients for each block
        X, model = X.tocsr(), model._replace(coef=np.asfortranarray(model.coef))
    elif not (isinstance(X, xp.ndarray) and (use_float32 or X.dtype == np.float64)):
        block_length = min(block_length, _MAX_BLOCK_ENTRIES * block_factor // p)
    if is_sparse(X) or isinstance(X, xp.ndarray):
        row_slices = list(split_range(n, block_length))
    else:
        from preval._runtime.memory import READ_CHUNK_BYTES
        from preval._sources.arrays import split_read_chunks

        row_slices = split_read_chunks(X, 0, READ_CHUNK_BYTES)
    use_unshifted_softmax = (
        link is softmax and k >= _MIN_ROW_MAJOR_CLASSES and xp is np and not is_sparse(X)
    )
    out = np.empty((n, k)) if use_unshifted_softmax else None
    for rows in row_slices:
        block = X if is_sparse(X) and len(row_slices) == 1 else read_block(X, rows)
        if use_unshifted_softmax and _try_unshifted_softmax(model, coef_float32, block, out, rows):
            continue
        use_unshifted_softmax = False
        logits = _compute_logits(xp, model, coef_float32, block, rows.start, empty_terms)
        result = link(xp, logits).T
        del logits  # otherwise it stays allocated during the next block
        out = xp.empty((n, *result.shape[1:]), result.dtype) if out is None else out
        out[rows] = result
    _warn_about_missing_terms(model, empty_terms, len(row_slices), n)
    return out


def _try_unshifted_softmax(
    model: LinearModel, coef_float32: Device, X: Any, out: Device, rows: slice
) -> bool:
    """Fill ``out[rows]`` with no transpose and no shift, unless a logit is too large for that."""
    logits = X @ (model.coef.T if coef_float32 is None else coef_float32)[: X.shape[1]]
    logits += model.intercept.astype(logits.dtype)
    max_logit = min(model.clip or np.inf, _MAX_UNSHIFTED_LOGIT)
    if not -max_logit < logits.min() <= logits.max() < max_logit:  # also true for NaN
        return False
    proba = out[rows]
    proba[...] = np.exp(logits, out=logits)
    proba *= 1 / (proba @ np.ones((proba.shape[1], 1)))
    return True


def _compute_logits(
    xp: Any,
    model: LinearModel,
    coef_float32: Device,
    X: Any,
    first_row: int,
    empty_terms: list[Host],
) -> Device:
    """Return (k, n) float64 logits. NaN and infinity in X propagate, so X needs no check.

    If X has missing values, the indices of its all-NaN columns are appended to ``empty_terms``.
    """
    can_impute = model.terms.imputation is not None
    is_host_float = can_impute and type(X) is np.ndarray and X.dtype.char in "fd"
    logits = None
    if not (is_host_float and X.size > _CACHED_ENTRIES and np.isnan(X[:_PROBE_ROW_COUNT]).any()):
        logits = _compute_finite_logits(xp, model, coef_float32, X)
    if logits is None and can_impute:
        empty_terms.append(_find_all_nan_columns(xp, X))
        if is_host_float:
            logits = _impute_in_cache(model, coef_float32, X)
    if logits is None:
        # Imputation copies its input, so process X in smaller blocks.
        block_length = (
            X.shape[0]
            if is_sparse(X)
            else _MAX_BLOCK_ENTRIES * (1 if xp is np else _GPU_BLOCK_FACTOR) // X.shape[1]
        )
        parts = [
            _impute_and_compute_logits(xp, model, coef_float32, X[rows], first_row + rows.start)
            for rows in split_range(X.shape[0], block_length)
        ]
        logits = xp.concatenate(parts, axis=1)
    return _clip_logits(xp, model, logits)


def _impute_in_cache(model: LinearModel, coef_float32: Host | None, X: Host) -> Host | None:
    """Return the logits, or None unless all are finite."""
    assert model.terms.imputation is not None
    (n, p), (means, indicator_columns, _) = X.shape, model.terms.imputation
    length, logits = max(_CACHED_ENTRIES // p, len(model.coef)), np.empty((len(model.coef), n))
    fill_values, buffer = np.empty_like(X[:length]), np.empty_like(X[:length])
    fill_values[...] = means
    for rows in split_range(n, length):
        block = X[rows]
        # fmax(x, fmin(x, m)) is m for NaN and else x. It vectorizes, which np.where does not.
        imputed = np.fmin(block, fill_values[: len(block)], out=buffer[: len(block)])
        part = _compute_finite_logits(np, model, coef_float32, np.fmax(block, imputed, out=imputed))
        if part is None:
            return None
        if len(indicator_columns):
            part += model.coef[:, p:] @ np.isnan(block).T[indicator_columns].astype(float)
        logits[:, rows] = part
    return logits


def _clip_logits(xp: Any, model: LinearModel, logits: Device) -> Device:
    if model.clip is not None:  # a binary model's one logit is the difference of two
        max_logit = model.clip * (2 if logits.shape[0] == 1 else 1)
        logits = xp.clip(logits, -max_logit, max_logit)
    return logits


def _impute_and_compute_logits(
    xp: Any, model: LinearModel, coef_float32: Device, X: Any, first_row: int
) -> Device:
    """Fall back to float64 if float32 overflows, and raise if the logits are still not finite."""
    if model.terms.imputation is not None:
        X = model.terms.impute(xp, X)
    for coef in (None,) if coef_float32 is None else (coef_float32, None):
        if (logits := _compute_finite_logits(xp, model, coef, X)) is not None:
            return logits
    try:
        raise_non_finite_error(X, first_row + np.arange(X.shape[0]))
    except NonFiniteValueError as error:
        raise model.terms.encoding.locate_error(error) from None


def _compute_finite_logits(
    xp: Any, model: LinearModel, coef_float32: Device, X: Any
) -> Device | None:
    """Return None unless all logits are finite. X may omit the missing-value indicators."""
    coef, p = model.coef, X.shape[1]
    if model.terms.imputation is not None and len(model.terms.imputation.indicator_columns):
        coef, coef_float32 = coef[:, :p], None if coef_float32 is None else coef_float32[:p]
    if coef_float32 is not None:
        logits = (X @ coef_float32).T.astype(np.float64, order="C")
    elif isinstance(X, xp.ndarray):
        logits = coef @ X.T.astype(np.float64, copy=False)
    else:
        logits = np.ascontiguousarray((X @ coef.T).T, np.float64)
    logits += model.intercept[:, None]
    return logits if math.isfinite(float(logits.sum())) else None


def _find_all_nan_columns(xp: Any, X: Any) -> Host:
    if is_sparse(X):
        counts = np.bincount(X.indices[np.isnan(X.data)], minlength=X.shape[1])
        return np.flatnonzero(counts == X.shape[0])
    candidates = xp.asarray(np.flatnonzero(to_host(xp.isnan(X[:_PROBE_ROW_COUNT]).all(axis=0))))
    return np.asarray(to_host(candidates[xp.isnan(X[:, candidates]).all(axis=0)]))


def _warn_about_missing_terms(
    model: LinearModel, empty_terms: list[Host], block_count: int, row_count: int
) -> None:
    if len(empty_terms) == block_count and len(columns := reduce(np.intersect1d, empty_terms)):
        model.terms.warn_about_missing_terms(columns, row_count)


def _predict_on_gpu(model: LinearModel, link: Link, X: Device, classes: Host | None) -> Any:
    from preval.backend import get_backend

    with get_backend("cupy").activate(X, None) as gpu:
        # Never in float32, which a GPU may be set to round to 10 bits.
        coef, intercept = gpu.to_device(model.coef), gpu.to_device(model.intercept)
        device_model = model._replace(coef=coef, intercept=intercept, float32_is_safe=False)
        result = _predict_in_blocks(gpu.xp, device_model, link, X, _GPU_BLOCK_FACTOR)
        if classes is None:
            return result
        if classes.dtype.kind in "biuf":
            return gpu.to_device(classes)[result]
        return classes[gpu.to_host(result)]  # GPU arrays cannot store strings


def _predict_chunk(model: LinearModel, link: Link, classes: Host | None, X: Any) -> Any:
    if not X.shape[0]:
        return predict(model, link, np.zeros((1, X.shape[1])), classes)[:0]
    return predict(model, link, check_features(X).values, classes)


def _predict_lazily(apply: Callable[[Any], Any], X: Any) -> Any:
    if X.numblocks[1] > 1:
        X = X.rechunk({0: "auto", 1: -1})
    empty = apply(np.zeros((0, X.shape[1])))
    chunks = X.chunks[0], *((size,) for size in empty.shape[1:])
    return X.map_blocks(apply, chunks=chunks, drop_axis=[1] if empty.ndim == 1 else [], meta=empty)
