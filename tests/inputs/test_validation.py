"""Invalid input raises an error that names the cause, and leaves a fitted model unchanged."""

import pickle
from functools import partial

import numpy as np
import pytest
from scipy import sparse

from preval import NotFittedError, PaperPreVal, PreVal
from tests.support import SHAPES, make_shaped

X, y, *_ = make_shaped("tall")
n = len(y)


def replace_entry(array, value, index=(7, 3), dtype=None):
    array = np.array(array, dtype)
    array[index] = value
    return array


def make_pandas_frame(values=X, **columns):
    pandas = pytest.importorskip("pandas")
    return pandas.DataFrame(values, columns=[f"x{j}" for j in range(12)]).assign(**columns)


def make_polars_frame(**columns):
    return pytest.importorskip("polars").DataFrame({"x": X[:, 0], **columns})


INVALID_X = {
    "NaN at row 7, column 3": lambda: replace_entry(X, np.nan),
    "infinity at row 7, column 3": lambda: replace_entry(X, -np.inf),
    "NaN.* row 7, column 3": lambda: sparse.csc_array(replace_entry(X, np.nan)),
    "missing value at row 7, column 3": lambda: np.ma.masked_equal(replace_entry(X, -9), -9),
    "missing value at row 7, column 3\\.": lambda: replace_entry(X, None, dtype=object),
    "missing value at row 0, column 4": lambda: make_pandas_frame(
        x4=[None] + [1] * (n - 1)
    ).convert_dtypes(),
    "Complex": lambda: X + 1j,
    "got dtype .V8": lambda: X.view("V8"),
    "Column 3 of X .*'1,5'": lambda: replace_entry(X, "1,5", dtype=object),
    "Column 3 of X .*type dict": lambda: replace_entry(X, {}, dtype=object),
    "Column 'x5' of X .*'03/04/2020'": lambda: make_pandas_frame(x5="03/04/2020"),
    "Column 'x5' of X .*type complex": lambda: make_pandas_frame(x5=1j),
    "LazyFrame": lambda: make_polars_frame().lazy(),
    "must be 2-D": lambda: X[:, 0],
    r"has shape \(240, 3, 4\)": lambda: X.reshape(n, 3, 4),
    "equal length": lambda: [[1, 2], [3]],
    "0 row": lambda: X[:0],
    "0 feature": lambda: X[:, :0],
}


@pytest.mark.parametrize("message", INVALID_X)
def test_invalid_features_are_rejected_by_fit_and_predict(backend, message):
    model, invalid = PreVal(backend=backend, missing="error").fit(X, y), INVALID_X[message]()
    pattern = message.replace("NaN at", "NaN or a missing value at")
    before = pickle.dumps(model)
    for action in (lambda: model.fit(invalid, y), lambda: model.predict_proba(invalid)):
        with pytest.raises((ValueError, TypeError), match=pattern):
            action()
    assert pickle.dumps(model) == before


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("estimator", [partial(PreVal, missing="error"), PaperPreVal])
def test_nan_is_detected_in_constant_column_and_zero_weight_row(shape, estimator):
    X, y, *_ = make_shaped(shape)
    X[:, 5] = 1
    model, invalid = estimator().fit(X, y), replace_entry(X, np.nan, (9, 5))
    with pytest.raises(ValueError, match="row 9, column 5"):
        model.predict(np.tile(invalid, (20, 1)).astype("f4"))
    with pytest.raises(ValueError, match="row 9, column 5"):
        PreVal(missing="error").fit(invalid, y, np.arange(len(y)) != 9)


def test_polars_null_error_names_row_and_column():
    with pytest.raises(ValueError, match="row 1, column 1"):
        PreVal(missing="error").fit(make_polars_frame(flag=[True, None] * (n // 2)), y)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": X * 1e200}, "overflow"),
        ({"X": X * 1e-200}, "too small"),
        ({"y": None}, "y is None"),
        ({"y": np.zeros(n)}, "one class"),
        ({"y": y[1:]}, "240 rows but y has 239"),
        ({"y": replace_entry(y, np.nan, 5, float)}, "missing value at row 5"),
        ({"y": replace_entry(y, None, 5, object)}, "missing value at row 5"),
        ({"y": ["a", "b", np.nan] * (n // 3)}, "missing value at row 2"),
        ({"y": np.ma.masked_array(y, np.arange(n) == 5)}, "missing value at row 5"),
        ({"y": ["a", 1] * (n // 2)}, "mixes values of type int and str"),
        ({"y": X[:, 0]}, "continuous"),
        ({"y": X[:, 0].astype(object)}, "continuous"),
        ({"y": 2 * np.eye(3)[y]}, "0, 1 or missing values; got 2.0 at row 0.*fit_many"),
        ({"y": np.eye(3)[y][1:]}, "240 rows but y has 239"),
        ({"y": np.array(["no", "yes"])[np.eye(3, dtype=int)[y]]}, "matrix of 0 and 1.*'(no|yes)'"),
        ({"y": [[1], [1, 2]] * (n // 2)}, "multilabel"),
        ({"y": sparse.csr_array(y[:, None])}, "dense vector"),
        ({"sample_weight": replace_entry(np.ones(n), -1, 4)}, "row 4 has -1"),
        ({"sample_weight": replace_entry(np.ones(n), np.nan, 4)}, "row 4 has nan"),
        ({"sample_weight": replace_entry(np.ones(n), np.inf, 4)}, "row 4 has inf"),
        ({"sample_weight": np.zeros(n)}, "weights are zero"),
        ({"sample_weight": y == 1}, "one class"),
        ({"sample_weight": ["1"] * n}, "real numbers"),
        ({"sample_weight": np.ones(3)}, "sample_weight has 3"),
        ({"groups": np.ones(n)}, "single group"),
        ({"groups": np.arange(n) > 0, "sample_weight": np.arange(n)}, "single group"),
        ({"groups": replace_entry(y, np.nan, 5, float)}, "groups contains NaN"),
        ({"groups": [1, 2]}, "groups has 2"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        PreVal().fit(**{"X": X, "y": y, **arguments})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("lambdas", v) for v in (0, -1, np.inf, np.nan, [], [1, 0], "auto", [[1, 2]], True)),
        ("standardize", "yes"),
        ("calibration", "isotonic"),
        ("class_weight", "auto"),
        ("class_weight", {0: -1}),
        ("class_weight", {"0": 2}),
        ("dtype", "float16"),
        ("refine", "yes"),
        ("solver", "lbfgs"),
        ("missing", "drop"),
        *(("max_features", v) for v in (0, 1.5, "sqrt", True)),
        *(("unpenalized", v) for v in ("age", [12], [0.5], [True, False])),
        ("max_memory", 0),
        ("max_memory", "1GB"),
        ("n_jobs", 0),
        ("verbose", "loud"),
    ],
)
def test_invalid_options_are_rejected(name, value):
    with pytest.raises(ValueError, match=name):
        PreVal(**{name: value}).fit(X, y)


def test_lambda_too_small_for_dtype_is_rejected():
    with pytest.raises(ValueError, match="penalty is too small"):
        PreVal(1e-9, dtype="float32").fit(np.hstack([X, X]), y)


def test_predict_rejects_mismatched_columns():
    named = make_pandas_frame()
    model = PreVal().fit(named, y)
    with pytest.raises(ValueError, match=r"another order.*column 0 is 'x11'"):
        model.predict(named.iloc[:, ::-1])
    with pytest.raises(ValueError, match=r"Missing: \['x3'\]. Unexpected: \['age'\]"):
        model.predict(named.rename(columns={"x3": "age"}))
    with pytest.raises(ValueError, match="X has 11 features, but PreVal is expecting 12"):
        model.predict(X[:, 1:])
    numbered = named.set_axis(range(12), axis=1)
    with pytest.raises(ValueError, match="another order"):
        PreVal().fit(numbered, y).predict(numbered.iloc[:, ::-1])


def test_score_rejects_labels_of_another_type():
    with pytest.raises(ValueError, match="classes are like"):
        PreVal().fit(X, y).score(X, y.astype(str))


def test_predict_before_fit_raises_not_fitted_error():
    sklearn_error = pytest.importorskip("sklearn.exceptions").NotFittedError
    with pytest.raises(sklearn_error, match="not fitted") as caught:
        PreVal().predict(X)
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), NotFittedError)


def test_interrupted_fit_preserves_previous_model(monkeypatch):
    model = PreVal().fit(X, y)
    before = pickle.dumps(model)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("preval._fit.outputs.label_vectors.build_fitted_model", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X[:, :3], y > 0)
    assert pickle.dumps(model) == before
