"""Every supported dtype, layout and container gives the same model as a float64 array."""

from decimal import Decimal

import numpy as np
import pytest
from scipy import sparse

from preval import PreVal
from preval._inputs.tables import matrix
from tests.support import (
    SHAPES,
    assert_same_model,
    import_torch,
    make_gaussian,
    make_shaped,
    measure_peak_bytes,
)


def make_read_only(X):
    X = X.copy()
    X.flags.writeable = False
    return X


def make_unaligned(X):
    packed = np.zeros(X.shape, "u1,f8")
    packed["f1"] = X
    return packed["f1"]


def make_integer_data(shape):
    X, y, *_ = make_shaped(shape)
    return np.round(4 * X + 235).clip(0, 255), y


CONVERTERS = {
    "lists": np.ndarray.tolist,
    **{
        name: lambda X, name=name: X.astype(name)
        for name in ["u1", "i8", "f2", "f4", ">f8", ">i4", "g", "O"]
    },
    "fortran": np.asfortranarray,
    "strided": lambda X: np.repeat(np.repeat(X, 2, 0), 3, 1)[::2, ::3],
    "reversed": lambda X: X[::-1, ::-1].copy()[::-1, ::-1],
    "read-only": make_read_only,
    "unaligned": make_unaligned,
    "unmasked": np.ma.masked_array,
}


@pytest.mark.parametrize("container", CONVERTERS)
@pytest.mark.parametrize("shape", SHAPES)
def test_dtypes_and_layouts_give_same_model(backend, container, shape):
    X, y = make_integer_data(shape)
    converted = CONVERTERS[container](X)
    assert_same_model(
        PreVal().fit(X, y), PreVal(backend=backend).fit(converted, y), X, X_b=converted
    )
    np.testing.assert_array_equal(np.asarray(converted, float), X)


def test_booleans(backend):
    X, y, *_ = make_shaped("wide")
    model = PreVal(backend=backend).fit(X > 0, y)
    assert_same_model(PreVal().fit((X > 0) * 1.0, y), model, (X > 0) * 1.0, X_b=X > 0)


def make_pandas_frame(X, names, kind):
    frame = pytest.importorskip("pandas").DataFrame(X, columns=names)
    if "arrow" in kind:
        pytest.importorskip("pyarrow")
    if kind != "mixed":
        return frame.astype(kind)
    kinds = ["uint8", "Int64", "float32", "object", "str", "Sparse[float]"]
    return frame.astype({name: kinds[index % len(kinds)] for index, name in enumerate(names)})


def make_polars_frame(X, names, kind):
    polars = pytest.importorskip("polars")
    frame = polars.DataFrame(X, names, orient="row")
    return frame.cast({names[0]: polars.UInt8, names[1]: polars.Decimal(9, 2)}) if kind else frame


@pytest.mark.parametrize(
    ("make_frame", "kind"),
    [
        *((make_pandas_frame, kind) for kind in ["float64", "Float64", "double[pyarrow]", "mixed"]),
        (make_polars_frame, ""),
        (make_polars_frame, "mixed"),
    ],
)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("is_chunked", [False, True])
def test_data_frames(make_frame, kind, shape, is_chunked, monkeypatch):
    if is_chunked:
        monkeypatch.setattr(matrix, "_MAX_EAGER_ENTRIES", 0)
        monkeypatch.setattr("preval._runtime.memory.READ_CHUNK_BYTES", 5000)
    X, y = make_integer_data(shape)
    names, groups = [f"gene {index}" for index in range(X.shape[1])], np.arange(len(y)) % 7
    frame = make_frame(X, names, kind)
    for fit_params in ({}, {"groups": groups}):
        model = PreVal().fit(frame, y, **fit_params)
        assert_same_model(PreVal().fit(X, y, **fit_params), model, X, X_b=frame)
    assert model.feature_names_in_.tolist() == names
    assert not hasattr(model.fit(X, y), "feature_names_in_")


def test_decimal_values():
    X, y = make_integer_data("tall")
    assert_same_model(PreVal().fit([[*map(Decimal, row)] for row in X], y), PreVal().fit(X, y), X)


@pytest.mark.parametrize("kind", ["float32", "bfloat16"])
def test_torch_tensors(kind):
    torch = import_torch()
    X, y = make_integer_data("tall")
    tensor = torch.tensor(X, dtype=getattr(torch, kind), requires_grad=True)
    assert_same_model(PreVal().fit(X, y), PreVal().fit(tensor, torch.tensor(y)), X, X_b=tensor)


def make_non_canonical(X, container):
    """Return X with shuffled entries, each stored as two duplicates that sum to it."""
    entries = sparse.coo_array(X)
    order = np.random.default_rng(0).permutation(2 * entries.nnz) % entries.nnz
    rows, columns, values = entries.row[order], entries.col[order], entries.data[order] / 2
    if "coo" in container.__name__:
        return container((values, (rows, columns)), X.shape)
    major, minor = (rows, columns) if "csr" in container.__name__ else (columns, rows)
    order, count = np.argsort(major, kind="stable"), X.shape["csc" in container.__name__]
    starts = np.searchsorted(major[order], np.arange(count + 1))
    return container((values[order], minor[order], starts), X.shape)


@pytest.mark.parametrize(
    "name", [f"{f}_{t}" for f in ("csr", "csc", "coo") for t in ("matrix", "array")]
)
@pytest.mark.parametrize("shape", [(400, 40), (90, 300)])
def test_sparse_formats(backend, name, shape):
    X, y, *_ = make_gaussian(*shape, 3, separation=9)
    X *= np.linspace(-3, 3.5, shape[1]) < X  # from dense columns to empty ones
    X[:, 0] += 1e9
    X[:, 1] = 0.1
    converted = make_non_canonical(X, getattr(sparse, name))
    before = converted.data.copy()
    model = PreVal(backend=backend).fit(converted, y)
    assert_same_model(PreVal().fit(X, y), model, X, 1e-5, converted)
    assert not model.coef_[:, 1].any()
    np.testing.assert_array_equal(converted.data, before)


@pytest.mark.parametrize(("shape", "density"), [((200, 1_000_000), 2e-3), ((100_000, 50), 0.05)])
def test_large_sparse_input_is_never_densified(shape, density):
    rng = np.random.default_rng(0)
    X = sparse.random_array(shape, density=density, format="csr", random_state=rng)
    y = X @ rng.normal(size=shape[1]) > 0
    model = PreVal()
    assert measure_peak_bytes(lambda: model.fit(X, y).predict(X)) < (
        0.1 if shape[0] == 200 else 0.8
    ) * 8 * np.prod(shape)
    used = np.unique(X.indices)
    dense = X[:, used].toarray()
    # The labels are separable, so the optimizer's stopping point is arbitrary.
    ridge = PreVal(refine=False)
    assert_same_model(ridge.fit(X, y), PreVal(refine=False).fit(dense, y), X, 2e-3, dense)
    assert (model.predict(X) == PreVal().fit(dense, y).predict(dense)).mean() > 0.995


LABEL_CONVERTERS = {
    "text": lambda y: np.array(["no", "yes"])[y],
    "list of text": lambda y: [["no", "yes"][index] for index in y],
    "objects": lambda y: np.array(["no", "yes"], object)[y],
    "bytes": lambda y: np.array([b"no", b"yes"])[y],
    "bools": lambda y: y > 0,
    "integral floats": lambda y: y * 2.0,
    "signs": lambda y: (2 * y - 1).astype("i1"),
    "large numbers": lambda y: y.astype("u8") + 2**63,
    "dates": lambda y: y.astype("datetime64[D]"),
    "categorical": lambda y: pytest.importorskip("pandas").Categorical.from_codes(
        y, ["a", "b", "c"]
    ),
    "nullable": lambda y: pytest.importorskip("pandas").Series(y, dtype="Int64"),
    "polars": lambda y: (
        pytest.importorskip("polars")
        .Series(y.astype(str))
        .cast(pytest.importorskip("polars").Categorical)
    ),
}


@pytest.mark.parametrize("kind", LABEL_CONVERTERS)
def test_predictions_preserve_label_dtype(kind):
    X, y, *_ = make_shaped("tall", 2)
    labels = LABEL_CONVERTERS[kind](y)
    predicted, expected = PreVal().fit(X, labels).predict(X), PreVal().fit(X, y).predict(X)
    np.testing.assert_array_equal(
        predicted, np.asarray(LABEL_CONVERTERS[kind](expected)), strict=True
    )


@pytest.mark.filterwarnings("ignore:A column-vector y")
def test_column_vector_labels():
    X, y, *_ = make_shaped("tall")
    assert_same_model(PreVal().fit(X, y[:, None]), PreVal().fit(X, y), X)


@pytest.mark.parametrize("shape", [(60_000, 300), (300, 60_000)])
@pytest.mark.parametrize("dtype", ["f4", "f8", "i2"])
def test_fit_and_predict_do_not_copy_all_of_x(shape, dtype):
    X, y, *_ = make_gaussian(*shape, 3, n_test=1)
    X = (20 * X).astype(dtype)
    model = PreVal()
    assert measure_peak_bytes(lambda: model.fit(X, y)) < 0.6 * 4 * X.size
    assert measure_peak_bytes(lambda: model.predict_proba(X)) < 0.3 * 4 * X.size
