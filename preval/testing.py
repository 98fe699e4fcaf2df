"""The conformance suite for backends."""

import pickle
from collections.abc import Callable, Iterator
from difflib import get_close_matches
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from scipy import sparse

from preval._estimators.estimators import PaperPreVal, PreVal
from preval._utils.types import Device, Host
from preval.backend import (
    ArrayBackend,
    Backend,
    CompressedRows,
    LogisticModel,
    Targets,
    get_backend,
)

__all__ = ["check_backend"]

Check = Callable[[Backend], None]

# Each layout is a slice of every axis of a larger buffer, and whether the buffer is transposed.
_LAYOUTS = {
    "in C order": (slice(None), False),
    "in Fortran order": (slice(None), True),
    "sliced": (slice(1, -1), False),
    "sliced and transposed": (slice(1, -1), True),
    "strided": (slice(None, None, 2), False),
    "reversed": (slice(None, None, -1), False),
}
_DEFAULT_LAYOUT = "in C order"


class _ReferenceBackend(ArrayBackend):
    xp = np


def check_backend(backend: str | Backend) -> None:
    """Compare a backend's kernels, and whole fits, with plain NumPy array operations.

    Each kernel gets its arrays, outputs included, in C and Fortran order and as sliced, strided
    and reversed views: all of them in one layout, and then each in turn.

    A subclass of ``ArrayBackend`` also fails for each public method that matches no member of
    ``ArrayBackend``, such as a misspelled override. Names with a leading underscore are allowed.

    Parameters
    ----------
    backend : str or Backend
        A registered name, or a backend object.

    Raises
    ------
    AssertionError
        With one line for each check that failed.
    """
    instance = get_backend(backend)
    with instance.activate(np.empty((1, 1)), None) as active:
        failures = list(_report_unknown_methods(instance, active))
        for name, check in (*_generate_kernel_checks(), *_generate_fit_checks()):
            try:
                check(active)
            except Exception as error:
                message = " ".join([*str(error).split(), *getattr(error, "__notes__", [])])
                failures.append(f"{name}: {type(error).__name__}: {message}")
    if failures:
        raise AssertionError(f"backend {backend!r} fails these checks:\n" + "\n".join(failures))


def _report_unknown_methods(*backends: Backend) -> Iterator[str]:
    """Yield a message for each public method that a subclass adds to ``ArrayBackend``."""
    members = [name for name in dir(ArrayBackend) if not name.startswith("_")]
    plugin_classes = dict.fromkeys(
        cls
        for mro in (type(backend).__mro__ for backend in backends)
        if ArrayBackend in mro
        for cls in mro[: mro.index(ArrayBackend)]
    )
    for cls in plugin_classes:
        for name in vars(cls):
            if name.startswith("_") or name in members:
                continue
            attribute = getattr(cls, name, None)
            if callable(attribute) and not isinstance(attribute, type):
                (closest,) = get_close_matches(name, members, n=1, cutoff=0)
                yield (
                    f"{cls.__name__}.{name}: matches no member of Backend or ArrayBackend. The "
                    f"closest member is {closest!r}. If it is a helper, rename it to '_{name}'."
                )


def _assert_close(backend: Backend, actual: Any, expected: Any, tolerance: float) -> None:
    if isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            _assert_close(backend, *pair, tolerance)
    elif expected is None or isinstance(expected, float):
        if not (actual is expected or abs(actual - expected) <= tolerance * abs(expected or 0)):
            raise AssertionError(f"expected {expected}, got {actual}")
    else:
        actual = _to_host(backend, actual)
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            raise AssertionError(
                f"expected {expected.dtype} {expected.shape}, got {actual.dtype} {actual.shape}"
            )
        error = np.abs(actual - expected).max() / (np.abs(expected).max() or 1)
        if not error <= (tolerance if expected.dtype.kind == "f" else 0):
            raise AssertionError(f"the relative error is {error:.2g}")


def _to_host(backend: Backend, array: Any) -> Host:
    return array if isinstance(array, np.ndarray) else backend.to_host(array)


def _read_loss(backend: Backend, loss: Any) -> float:
    """Convert a host scalar, or a 0-d float64 array on the host or the device, to a float."""
    if not isinstance(loss, Real):
        loss = _to_host(backend, loss)
        if (loss.shape, loss.dtype) != ((), np.float64):
            raise AssertionError(f"expected a float64 scalar loss, got {loss.dtype} {loss.shape}")
    return float(loss)


class _LayoutCopier:
    """Copies a case's arrays to the backend in ``layout``.

    If ``array_index`` is given, only that array gets ``layout``, and the others are in C order.
    """

    def __init__(
        self, backend: Backend, layout: str = _DEFAULT_LAYOUT, array_index: int | None = None
    ) -> None:
        self._backend, self._layout, self._array_index = backend, layout, array_index
        self._padded_buffers: list[tuple[Any, tuple[slice, ...]]] = []
        self.array_count = 0

    def __str__(self) -> str:
        arrays = "every array" if self._array_index is None else f"array {self._array_index + 1}"
        return f"(with {arrays} {self._layout})"

    def to_device(self, array: Host) -> Device:
        return self._copy_array(array, self._backend.to_device)

    def to_host(self, array: Host) -> Host:
        return np.asarray(self._copy_array(array, np.asarray))

    def to_sparse(self, array: Host) -> Any:
        _, transposed = self._advance_layout()
        return sparse.csc_array(array) if transposed else sparse.csr_array(array)

    def check_padding(self) -> None:
        for buffer, view in self._padded_buffers:
            padding = np.array(_to_host(self._backend, buffer))
            padding[view] = 1
            if not (padding == 1).all():
                raise AssertionError("the kernel wrote outside a view")

    def _advance_layout(self) -> tuple[slice, bool]:
        self.array_count += 1
        is_selected = self._array_index in (None, self.array_count - 1)
        return _LAYOUTS[self._layout if is_selected else _DEFAULT_LAYOUT]

    def _copy_array(self, array: Host, transfer: Callable[[Host], Any]) -> Any:
        axis_slice, transposed = self._advance_layout()
        array = array.T if transposed else array
        shape = [
            size * abs(axis_slice.step or 1) + 2 * (axis_slice.start or 0) for size in array.shape
        ]
        # 1 is a valid label and weight, so reading the padding gives an error but no crash.
        buffer, view = np.ones(shape, array.dtype), (axis_slice,) * array.ndim
        buffer[view] = array
        buffer = transfer(buffer)
        if buffer.size > array.size:
            self._padded_buffers.append((buffer, view))
        return buffer[view].T if transposed else buffer[view]


def _generate_kernel_checks() -> Iterator[tuple[str, Check]]:
    rng = np.random.default_rng(0)
    for dtype, tolerance in ((np.dtype("float32"), 1e-3), (np.dtype("float64"), 1e-9)):
        for n, p, k in ((1, 3, 2), (41, 1, 2), (67, 150, 3), (1300, 37, 19)):
            cases = _KernelCases(rng, n, p, k, dtype)
            for name in [name for name in vars(_KernelCases) if name[0] != "_"]:
                # Mixed layouts are checked only on the small shapes, where they are cheap.
                check = partial(_check_layouts, getattr(cases, name), tolerance, n < 100)
                yield f"{name} ({dtype}, {n} x {p})", check


def _check_layouts(
    case: Callable[[Backend, _LayoutCopier], Any],
    tolerance: float,
    mix_layouts: bool,
    backend: Backend,
) -> None:
    reference_copier = _LayoutCopier(_ReferenceBackend())
    expected = case(_ReferenceBackend(), reference_copier)
    configurations: list[tuple[str, int | None]] = [(layout, None) for layout in _LAYOUTS]
    if mix_layouts and reference_copier.array_count > 1:
        configurations += [
            (layout, i)
            for layout in _LAYOUTS
            if layout != _DEFAULT_LAYOUT
            for i in range(reference_copier.array_count)
        ]
    for configuration in configurations:
        copier = _LayoutCopier(backend, *configuration)
        try:
            _assert_close(backend, case(backend, copier), expected, tolerance)
            copier.check_padding()
        except Exception as error:
            error.add_note(str(copier))
            raise


class _KernelCases:
    """Each public method runs one kernel, and returns its results and the arrays it may modify.

    A case is checked in every layout if it passes each array through ``copier.to_device``, or
    through ``copier.to_host`` if the kernel takes a host array.
    """

    def __init__(
        self, rng: np.random.Generator, n: int, p: int, k: int, dtype: np.dtype[Any]
    ) -> None:
        self._dtype = dtype
        self._X = (rng.normal(size=(n, p)) * (rng.random((n, p)) < 0.8)).astype(dtype)
        self._X[0] = 1
        self._sparse = self._X * (rng.random((n, p)) < np.linspace(1, 0, p) ** 4)
        self._weights, self._center = rng.uniform(0.5, 2, n), rng.normal(size=p)
        self._keys = rng.integers(2**64, size=p, dtype=np.uint64)
        self._scores = 3 * rng.normal(size=(k, n)).astype(dtype)
        self._labels = rng.integers(k, size=n, dtype=np.int32)
        self._prior = rng.dirichlet(np.ones(k))
        self._triangle = np.triu(rng.normal(size=(p, p))).astype(dtype)
        self._indicators = rng.integers(2, size=(k, n), dtype=np.uint8)
        self._with_missing = np.where(rng.random((n, p)) < np.linspace(0.1, 1, p), np.nan, self._X)

    def _build_targets(self, copier: _LayoutCopier) -> Targets:
        weights = copier.to_device(self._weights.astype(self._dtype))
        return Targets(copier.to_device(self._labels), weights, copier.to_host(self._prior / 100))

    def _summarize(self, backend: Backend, copier: _LayoutCopier, X: Any, dense: Host) -> Any:
        summary = backend.summarize(
            backend.load(X), copier.to_host(self._weights), copier.to_host(self._keys)
        )
        tails = summary.tails
        if tails is None:  # Summary.tails is optional
            tails = _ReferenceBackend().summarize(dense, self._weights, self._keys).tails
        assert tails is not None
        return summary._replace(squares=summary.squares + 1, tails=tails + 1)

    def _standardize(self, backend: Backend, copier: _LayoutCopier, X: Any) -> Any:
        """The result may be a backend-specific type, so check it through the kernels it feeds."""
        center = copier.to_device(self._center)
        scale = copier.to_device(self._center**2)
        weights = copier.to_device(self._weights)
        Z = backend.standardize(backend.load(X), center, scale, weights, self._dtype)
        gram, U = copier.to_device(self._triangle.T), copier.to_device(self._triangle)
        backend.add_gram(gram, Z.T)
        products = [
            gram,
            backend.multiply(copier.to_device(self._scores), Z),
            backend.multiply(U, Z.T),
        ]
        if len(self._X) < 100:
            products.append(copier.to_device(np.ones((len(self._X),) * 2, self._dtype)))
            backend.add_gram(products[-1], Z)
        products.append(
            backend.class_sums(Z, copier.to_device(self._labels), weights, len(self._prior))
        )
        products.append(backend.squared_norms(Z))
        return *products, backend.multiply_triangular(Z, U)

    def summarize(self, backend: Backend, copier: _LayoutCopier) -> Any:
        return self._summarize(backend, copier, copier.to_device(self._X), self._X)

    def summarize_sparse(self, backend: Backend, copier: _LayoutCopier) -> Any:
        return self._summarize(backend, copier, copier.to_sparse(self._sparse), self._sparse)

    def standardize(self, backend: Backend, copier: _LayoutCopier) -> Any:
        return self._standardize(backend, copier, copier.to_device(self._X))

    def standardize_sparse(self, backend: Backend, copier: _LayoutCopier) -> Any:
        return self._standardize(backend, copier, copier.to_sparse(self._sparse))

    def add_gram(self, backend: Backend, copier: _LayoutCopier) -> Any:
        grams = []
        for Z in (self._X, self._X.T):
            grams.append(copier.to_device(np.ones((len(Z), len(Z)), self._dtype)))
            backend.add_gram(grams[-1], copier.to_device(Z), -0.5)
        return tuple(grams)

    def multiply(self, backend: Backend, copier: _LayoutCopier) -> Any:
        pairs = (self._scores, self._X), (self._X.T, self._X), (self._X[:24], self._triangle)
        return tuple(backend.multiply(copier.to_device(A), copier.to_device(B)) for A, B in pairs)

    def multiply_compressed(self, backend: Backend, copier: _LayoutCopier) -> Any:
        products = []
        for A, B, index_dtype in (
            (self._sparse, self._triangle, "i4"),
            (self._sparse.T, self._X, "i8"),
        ):
            M = sparse.csr_array(A)
            parts = M.indptr.astype(index_dtype), M.indices.astype(index_dtype), M.data
            products.append(
                backend.multiply_compressed(
                    CompressedRows(*map(copier.to_device, parts)), copier.to_device(B)
                )
            )
        return tuple(products)

    def class_sums(self, backend: Backend, copier: _LayoutCopier) -> Any:
        k = len(self._prior)
        return backend.class_sums(
            copier.to_device(self._X),
            copier.to_device(self._labels),
            copier.to_device(self._weights),
            k,
        )

    def multiply_triangular(self, backend: Backend, copier: _LayoutCopier) -> Any:
        B, U = copier.to_device(self._X), copier.to_device(self._triangle)
        backend.multiply_triangular(B, U)
        return backend.multiply_triangular(B, U, transpose=True), B

    def inverse_factor(self, backend: Backend, copier: _LayoutCopier) -> Any:
        gram = copier.to_device(np.triu(self._X.T @ self._X))
        return backend.inverse_factor(gram, 2.0), backend.inverse_factor(gram, -1e6), gram

    def squared_norms(self, backend: Backend, copier: _LayoutCopier) -> Any:
        return backend.squared_norms(copier.to_device(self._X))

    def loo_scores(self, backend: Backend, copier: _LayoutCopier) -> Any:
        inputs = self._scores, self._weights, 1 / self._weights, self._labels, self._prior
        return backend.loo_scores(*map(copier.to_device, inputs))

    def solve_groups(self, backend: Backend, copier: _LayoutCopier) -> Any:
        n = len(self._X)
        V = copier.to_device(self._X)
        u = copier.to_device(self._weights / 100)
        rhs = copier.to_device(self._scores)
        for size in {min(n, 4), min(n, 40)}:
            group_rows = np.arange(n // size * size)[::-1].reshape(-1, size)
            backend.solve_groups(V, u, copier.to_device(group_rows), rhs, 1.0, 0.1)
            padded = (
                np.hstack([group_rows, group_rows[:, [0, 0]]])
                if backend.pads_groups
                else group_rows
            )
            backend.solve_groups(V, u, copier.to_device(padded), rhs, 1.0, 0.1)
        return rhs

    def sort(self, backend: Backend, copier: _LayoutCopier) -> Any:
        keys = copier.to_host(np.arange(1, self._X.size + 1, dtype=np.uint64) * (self._keys[0] | 1))
        return backend.sort(keys), backend.argsort(keys)

    def softmax_residuals(self, backend: Backend, copier: _LayoutCopier) -> Any:
        logits = copier.to_device(self._scores * 20)
        loss = backend.softmax_residuals(logits, self._build_targets(copier))
        return _read_loss(backend, loss), logits

    def calibration_derivatives(self, backend: Backend, copier: _LayoutCopier) -> Any:
        scores, intercepts = copier.to_device(self._scores), copier.to_host(self._prior)
        return backend.calibration_derivatives(scores, 0.7, intercepts, self._build_targets(copier))

    def sigmoid_residuals(self, backend: Backend, copier: _LayoutCopier) -> Any:
        logits = copier.to_device(self._scores * 5)
        weights = copier.to_device(self._weights.astype(self._dtype))
        return backend.sigmoid_residuals(
            logits, copier.to_device(self._indicators), weights
        ), logits

    def sigmoid_derivatives(self, backend: Backend, copier: _LayoutCopier) -> Any:
        target_indices = np.arange(len(self._prior))[::-2]
        parameters = copier.to_host(self._prior[target_indices, None] * [1, -2, 0.01, 0.9])
        arrays = (
            copier.to_device(self._scores),
            copier.to_device(self._indicators),
            copier.to_device(self._weights.astype(self._dtype)),
        )
        return backend.sigmoid_derivatives(*arrays, copier.to_host(target_indices), parameters)

    def summarize_gaps(self, backend: Backend, copier: _LayoutCopier) -> Any:
        weights = copier.to_host(self._weights)
        block = backend.load(copier.to_device(self._with_missing))
        labels = copier.to_host(self._labels)
        sums, missing_weights = backend.summarize_gaps(block, weights, labels, len(self._prior))
        return sums + 1, missing_weights + 1

    def fill_gaps(self, backend: Backend, copier: _LayoutCopier) -> Any:
        indicator_columns = copier.to_device(np.arange(0, len(self._center), 3))
        return backend.fill_gaps(
            backend.load(copier.to_device(self._with_missing)),
            copier.to_device(self._center),
            indicator_columns,
        )

    def _add_logistic_gradient(self, backend: Backend, copier: _LayoutCopier, X: Any) -> Any:
        k, (n, p) = len(self._prior), self._X.shape
        coefficients = np.resize(self._scores / 8, (k, p + 1))
        model = LogisticModel(
            copier.to_device(self._center),
            copier.to_device(self._center**2),
            copier.to_device(coefficients),
        )
        gradient = copier.to_device(np.ones_like(coefficients))
        row_indices = copier.to_device(np.arange(n)[::-1] * 2 // 3)
        block, targets = backend.load(X), self._build_targets(copier)
        loss = backend.add_logistic_gradient(gradient, model, block, row_indices, targets)
        return _read_loss(backend, loss), gradient

    def add_logistic_gradient(self, backend: Backend, copier: _LayoutCopier) -> Any:
        return self._add_logistic_gradient(backend, copier, copier.to_device(self._X))

    def add_logistic_gradient_sparse(self, backend: Backend, copier: _LayoutCopier) -> Any:
        return self._add_logistic_gradient(backend, copier, copier.to_sparse(self._sparse))


def _generate_fit_checks() -> Iterator[tuple[str, Check]]:
    rng = np.random.default_rng(1)
    for shape, (n, p) in {"tall": (150, 12), "wide": (45, 200)}.items():
        y = np.arange(n) % 3
        X = rng.normal(size=(n, p)) + rng.normal(size=(3, p))[y] * 1.5 / np.sqrt(p) ** 0.7
        cases: dict[str, tuple[Any, Any, dict[str, Host]]] = {
            "plain": (PreVal, X, {}),
            "sparse": (PreVal, sparse.csr_array(X * (X > 1)), {}),
            "weighted": (PreVal, X, {"sample_weight": rng.integers(3, size=n)}),
            "grouped": (PreVal, X, {"groups": np.arange(n) // 4}),
            "skewed": (PreVal, np.exp(X), {}),
            "missing-value": (PreVal, np.where(X > 2, np.nan, X), {}),
            "PaperPreVal": (PaperPreVal, X, {}),
        }
        for name, (estimator, data, fit_parameters) in cases.items():
            yield f"{name} {shape} fit", partial(_check_fit, estimator, data, y, fit_parameters)


def _check_fit(
    estimator: Any, X: Any, y: Host, fit_parameters: dict[str, Host], backend: Backend
) -> None:
    def fit_predict_proba(backend: Backend) -> Host:
        model = estimator(backend=backend).fit(X, y, **fit_parameters).set_params(backend="auto")
        return np.asarray(pickle.loads(pickle.dumps(model)).predict_proba(X))

    _assert_close(backend, fit_predict_proba(backend), fit_predict_proba(_ReferenceBackend()), 1e-5)
