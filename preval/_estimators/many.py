"""Fit a model for each of several targets, through one Gram matrix."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from preval._estimators.attributes import build_fitted_attributes
from preval._estimators.diagnostics import warn_about_data
from preval._estimators.estimators import PreVal, encode_features
from preval._inputs.features import check_features
from preval._inputs.labels import (
    EncodedLabels,
    check_index_order,
    check_labels,
    check_weights,
    encode_labels,
)
from preval._inputs.missing_values import NonFiniteValueError
from preval._inputs.options import check_options, resolve_column_options
from preval._inputs.row_order import align_rows
from preval._inputs.tables.readers import open_table
from preval._utils.arrays import is_instance
from preval._utils.indicators import pack_indicators, view_as_keys


def fit_many(
    X: Any, targets: Any, model: PreVal | None = None, sample_weight: Any = None, groups: Any = None
) -> Any:
    """Fit a :class:`PreVal` for each target, for little more than the cost of one.

    Parameters
    ----------
    X : array-like of shape (n, p)
        Features of any kind that ``PreVal.fit`` takes.
    targets : dict, list, tuple or data frame
        Label vectors of length n, each with its own classes.
    model : PreVal, optional
        Gives the parameters, and is left as it was. ``class_weight``, ``unpenalized`` and
        ``max_features`` leave the targets little to share.
    sample_weight, groups : array-like of shape (n,), optional
        As for ``PreVal.fit``. They hold for every target.

    Returns
    -------
    dict, list or tuple of PreVal
        Ordinary fitted models, held as the targets were. A data frame gives a dict.

    Examples
    --------
    >>> import numpy as np
    >>> from preval import fit_many
    >>> X = np.random.default_rng(0).normal(size=(200, 20))
    >>> models = fit_many(X, {"sign": X[:, 0] > 0, "largest": X[:, :3].argmax(axis=1)})
    >>> models["largest"].predict_proba(X[:2]).shape
    (2, 3)
    """
    from preval._fit.outputs.label_vectors import fit_label_vectors
    from preval._fit.pipeline import run_pipeline
    from preval._problem.reading import from_arrays

    model = PreVal() if model is None else model
    if not isinstance(model, PreVal):
        raise TypeError(f"model must be a PreVal, not {type(model).__name__}.")
    vectors, options = _index_by_name(targets), check_options(model.get_params())
    arguments = {f"targets[{name!r}]": y for name, y in vectors.items()}
    X, sample_weight, groups, *aligned = align_rows(
        X, sample_weight=sample_weight, groups=groups, **arguments
    )
    vectors, features = dict(zip(vectors, aligned, strict=True)), check_features(X)
    encoding, matrix = encode_features(
        features, options, sample_weight=sample_weight, groups=groups
    )
    weights, classes, columns = check_weights(sample_weight, matrix.shape[0]), [], []
    for name, y in vectors.items():
        values, codes = _check_target(name, y, features.index, weights)
        classes.append(values)
        columns.append(
            codes[None] > 0 if len(values) == 2 else codes == np.arange(len(values))[:, None]
        )
    count, indicators = sum(map(len, columns)), pack_indicators(np.concatenate(columns))
    del columns
    read = partial(from_arrays, matrix, view_as_keys(indicators), sample_weight, groups)
    options = replace(resolve_column_options(options, encoding), indicator_count=count)
    try:
        results = run_pipeline(matrix, read, partial(fit_label_vectors, classes), options)
    except NonFiniteValueError as error:
        raise encoding.locate_error(error) from None
    models = [model.__sklearn_clone__() for _ in classes]
    for fitted in models:
        vars(fitted).update(build_fitted_attributes(results.pop(0), encoding))
    warn_about_data(models, encoding, matrix)
    return (
        type(targets)(models)
        if type(targets) in (list, tuple)
        else dict(zip(vectors, models, strict=True))
    )


def _index_by_name(targets: Any) -> dict[Any, Any]:
    if isinstance(targets, Mapping):
        pairs = list(targets.items())
    elif isinstance(targets, list | tuple):
        pairs = list(enumerate(targets))
    elif is_instance(targets, "dask.dataframe", "DataFrame"):
        pairs = [(name, targets[name]) for name in targets.columns]
    elif (table := open_table(targets)) is not None:
        pairs = [(name, targets[name]) for name in table.columns or ()]
    else:
        raise TypeError(
            "targets must be a dict, a list or a data frame of label vectors, not "
            f"{type(targets).__name__}. For the columns of an array Y, pass list(Y.T)."
        )
    if len(dict(pairs)) < len(pairs):
        raise ValueError("targets has columns with the same name.")
    if not pairs:
        raise ValueError("targets is empty: there is nothing to fit.")
    return dict(pairs)


def _check_target(name: Any, y: Any, index: Any, weights: Any) -> EncodedLabels:
    try:
        check_index_order(index, y=y)
        encoded = encode_labels(check_labels(y, len(weights)))
        if np.count_nonzero(np.bincount(encoded.codes, weights)) < 2:
            raise ValueError("y has only one class with any weight; 2 or more are needed.")
    except (TypeError, ValueError) as error:
        raise type(error)(f"Target {name!r} cannot be fitted. {error}") from None
    return encoded
