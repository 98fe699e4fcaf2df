import numpy as np
import pytest

from preval import PaperPreVal, PreVal
from tests.support import make_gaussian

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
skl2onnx = pytest.importorskip("skl2onnx", exc_type=ImportError)
onnxruntime = pytest.importorskip("onnxruntime")
pd = pytest.importorskip("pandas")

from sklearn.calibration import CalibratedClassifierCV  # noqa: E402
from sklearn.compose import make_column_transformer  # noqa: E402
from sklearn.feature_extraction.text import TfidfVectorizer  # noqa: E402
from sklearn.model_selection import GridSearchCV  # noqa: E402
from sklearn.multiclass import OneVsRestClassifier  # noqa: E402
from sklearn.pipeline import make_pipeline  # noqa: E402
from sklearn.preprocessing import OneHotEncoder, StandardScaler  # noqa: E402

X, y, X_test, _ = make_gaussian(300, 8, 3)
TENSOR_OUTPUTS = {"zipmap": False}


def run_onnx(model, X, options=TENSOR_OUTPUTS, opset=None):
    graph = skl2onnx.to_onnx(model, X[:1], options=options, target_opset=opset)
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    values = [X] if isinstance(X, np.ndarray) else [X[[name]].to_numpy() for name in X]
    return session.run(None, {i.name: v for i, v in zip(session.get_inputs(), values, strict=True)})


def assert_onnx_matches(model, X, tolerance=1e-5):
    labels, proba = run_onnx(model, X)
    np.testing.assert_allclose(proba, model.predict_proba(X), atol=tolerance)
    np.testing.assert_array_equal(labels, model.predict(X))


@pytest.mark.parametrize("estimator", [PreVal, PaperPreVal])
@pytest.mark.parametrize("labels", [y * 10, y > 0, np.array(["ill", "wéll", "?"])[y], y * 1.0])
@pytest.mark.parametrize("is_in_pipeline", [False, True])
def test_alone_and_in_a_pipeline(estimator, labels, is_in_pipeline):
    model = make_pipeline(StandardScaler(), estimator()) if is_in_pipeline else estimator()
    X_extreme = np.vstack([X_test, 30 * X_test[:5] + 5]) if estimator is PreVal else X_test
    assert_onnx_matches(model.fit(X, labels), X_extreme.astype("f4"))
    assert_onnx_matches(model, X_extreme, 1e-12)


def test_paper_model_logits_are_clipped():
    model, X_extreme = PaperPreVal().fit(X, y), 100 * X_test
    np.testing.assert_allclose(
        run_onnx(model, X_extreme)[1], model.predict_proba(X_extreme), rtol=1e-9
    )


@pytest.mark.parametrize("is_in_pipeline", [False, True])
def test_default_output_is_zipmap(is_in_pipeline):
    model = make_pipeline(StandardScaler(), PreVal()) if is_in_pipeline else PreVal()
    model.fit(X, np.array(["a", "b", "c"])[y])
    for _ in range(2):  # the first conversion registers the converter
        first = run_onnx(model, X_test.astype("f4"), None)[1][0]
        assert first == pytest.approx(
            dict(zip("abc", model.predict_proba(X_test)[0], strict=True)), abs=1e-5
        )


def test_large_feature_means_preserve_precision():
    assert_onnx_matches(PreVal().fit(X + 1e6, y), (X_test + 1e6).astype("f4"))


def test_multilabel_model():
    assert_onnx_matches(PreVal().fit(X, X[:, :4] > 0), X_test.astype("f4"))


def make_raw_table(n, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"dose": rng.normal(size=n), "visits": rng.integers(9, size=n)})
    table["site"] = rng.choice(["Bath", "Leeds", "York", ""], n).astype(object)
    table.loc[1:5, "site"] = [f"rare {seed}", "Hull", "Ely", "Rye", "Looe"]
    table["code"] = rng.choice([2.0**30, 2.0**30 + 1, 7, np.nan], n)
    table["weight"] = np.where(rng.random(n) < 0.2, np.nan, rng.normal(70, 9, n))
    effects = table.dose + (table.site == "") + (table.code == 2**30) + table.weight.isna()
    return table, np.digitize(effects + rng.normal(size=n) / 2, [0.3, 1.2])


def test_table_with_missing_values_and_categories():
    (table, labels), (test_table, _) = make_raw_table(600, 0), make_raw_table(200, 1)
    model = PreVal().fit(table.astype({"code": "category"}), labels)
    test_table.loc[9, ["dose", "code"]] = np.nan, 8
    test_table.loc[10:13, "site"] = [" York", "LEEDS", "bath ", "nan"]
    assert {"site is rare", "site is missing", "code=7", "weight is missing"} < {*model.term_names_}
    assert_onnx_matches(model, test_table, 1e-12)
    assert_onnx_matches(make_pipeline(model), test_table, 1e-12)
    with pytest.raises(ValueError, match="another order"):
        run_onnx(model, test_table.iloc[:, ::-1])
    with pytest.raises(ValueError, match="takes 5 values"):
        run_onnx(model, test_table.iloc[:, :3])
    with pytest.raises(ValueError, match="must be text"):
        run_onnx(model, test_table.assign(site=1.0))


def test_categories_inside_one_matrix():
    table, labels = make_raw_table(600, 0)
    table = table[["dose", "code", "weight", "visits"]]
    assert_onnx_matches(
        PreVal().fit(table.astype({"code": "category"}), labels), table.to_numpy(), 1e-12
    )


def test_pipeline_with_column_transformer():
    table, labels = make_raw_table(600, 0)
    table = table[["dose", "site"]].astype({"dose": "f4"})
    columns = make_column_transformer((StandardScaler(), ["dose"]), (OneHotEncoder(), ["site"]))
    assert_onnx_matches(make_pipeline(columns, PreVal()).fit(table, labels), table)


def test_pipeline_with_tf_idf():
    rng = np.random.default_rng(0)
    words = np.array(["good", "fine", "dull", "poor", "film", "plot"])
    texts = np.array([" ".join(rng.choice(words, 4)) for _ in range(200)], object)
    model = make_pipeline(TfidfVectorizer(), PreVal()).fit(texts, ["good" in t for t in texts])
    types = [("text", skl2onnx.common.data_types.StringTensorType([None]))]
    options = {"zipmap": False, "tfidfvectorizer__locale": "C"}
    graph = skl2onnx.convert_sklearn(model, initial_types=types, options=options)
    _, proba = onnxruntime.InferenceSession(graph.SerializeToString()).run(None, {"text": texts})
    np.testing.assert_allclose(proba, model.predict_proba(texts), atol=1e-5)


WRAPPERS = {
    "sigmoid": lambda: CalibratedClassifierCV(PreVal(), cv=2),
    "isotonic": lambda: CalibratedClassifierCV(PreVal(), cv=2, method="isotonic"),
    "pipeline": lambda: CalibratedClassifierCV(make_pipeline(StandardScaler(), PreVal()), cv=2),
    "calibrated search": lambda: CalibratedClassifierCV(GridSearchCV(PreVal(), {}, cv=2), cv=2),
    "search": lambda: GridSearchCV(PreVal(), {}, cv=2),
    "one versus rest": lambda: OneVsRestClassifier(PreVal()),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("labels", [y % 2, np.array(["p", "q", "r"])[y]], ids=["binary", "text"])
def test_wrappers_agree_with_predict_proba(wrapper, labels):
    PreVal().onnx_parser()
    model, rows = WRAPPERS[wrapper]().fit(X.astype("f4"), labels), X_test[:50].astype("f4")
    proba = [
        [row[label] for label in model.classes_.tolist()] for row in run_onnx(model, rows, None)[1]
    ]
    np.testing.assert_allclose(proba, model.predict_proba(rows), atol=1e-4)


LEVEL_SETS = [
    ["north", "North ", "NORTH.", "  south\t", "east", "", "  "],
    ["Zu\u0308rich", "Zürich", "Gene\u0300ve", "NA", "Bern\u00a0"],
    ["4.0", "5.0", "6", "none of these", "x", "y", "z", "X", "Y", "Z"] * 3,
    ["2.9", "2.10", "2.11"],
    ["20457", "81369", "50823"],
    ["00712", "01845", "99999"],
]


def draw_column(rng, row_count, float_type):
    """Return a random column as it is fitted, and as it is passed to the graph."""
    kind, is_missing = rng.integers(7), rng.random(row_count) < rng.choice([0, 0.02, 0.3])
    if kind == 0:
        numbers = rng.normal(rng.choice([0, 1e4]), 10.0 ** rng.integers(-2, 3), row_count)
        return (np.where(is_missing, np.nan, numbers).astype(float_type),) * 2
    if kind == 1:
        levels = rng.choice([0.1, 0.35, 2.0, 1e-5, 1234.56, -0.7], row_count)
        levels = np.where(is_missing, np.nan, levels)
        return pd.Categorical(levels.astype(rng.choice(["f4", "f8"]))), levels.astype(float_type)
    if kind == 2:
        codes = rng.integers(rng.choice([3, 150]), size=row_count) + rng.choice([0, 2**60])
        return pd.Categorical(codes), codes
    if kind == 3:
        texts = [rng.normal(size=row_count).round(2).astype(str), ["True", " false"] * 60]
        markers = rng.choice(["NA", "   ?", "", "Null"], row_count)
        return (np.where(is_missing, markers, texts[rng.integers(2)]).astype(object),) * 2
    texts = rng.choice([f"user {index}" for index in range(200)], row_count)
    if kind > 4:
        texts = rng.choice(LEVEL_SETS[rng.integers(len(LEVEL_SETS))], row_count)
    texts = np.where(is_missing, "", texts).astype(object)
    return pd.Categorical(texts) if rng.random() < 0.3 or "x" in texts else texts, texts


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(30))
def test_random_tables_agree_on_their_training_values(seed):
    rng, float_type = np.random.default_rng(seed), [np.float32, np.float64][seed % 2]
    columns = {
        f"c{index}": draw_column(rng, 120, float_type) for index in range(rng.integers(1, 7))
    }
    table, inputs = (pd.DataFrame({k: v[side] for k, v in columns.items()}) for side in (0, 1))
    codes = [pd.factorize(table[name])[0] for name in table]
    scores = sum(rng.normal(size=(121, 3))[column_codes] for column_codes in codes) + rng.normal(
        size=(120, 3)
    )
    labels = [scores.argmax(axis=1), scores[:, 0] > np.median(scores[:, 0]), scores > 0][seed % 3]
    model = PreVal().fit(table, labels)
    expected = model.predict_proba(table)
    np.testing.assert_allclose(model.predict_proba(inputs), expected, atol=1e-12)
    np.testing.assert_allclose(run_onnx(model, inputs)[1], expected, atol=1e-4)


@pytest.mark.parametrize("labels", [y, X[:, :2] > 0], ids=["classes", "label matrix"])
def test_infinity_gives_nan_only_in_its_row(labels):
    rows = X_test[:3].astype("f4")
    rows[1, 2] = -np.inf
    is_nan = np.isnan(run_onnx(PreVal().fit(X, labels), rows)[1])
    assert (is_nan.all(axis=1).tolist(), is_nan.any(axis=1).sum()) == ([False, True, False], 1)


def test_disallowed_missing_level_gives_nan():
    model = PreVal(missing="error").fit(pd.DataFrame({"arm": np.array(["a", "b", "c"])[y]}), y)
    proba = run_onnx(model, pd.DataFrame({"arm": np.array(["a", ""], object)}))[1]
    assert np.isnan(proba).all(axis=1).tolist() == [False, True]


def test_unsupported_inputs_raise_at_export():
    codes = pd.DataFrame({"key": 2**25 + y})
    model = PreVal().fit(codes.astype("category"), y)
    np.testing.assert_allclose(
        run_onnx(model, codes, opset=11)[1], model.predict_proba(codes), atol=1e-6
    )
    with pytest.raises(ValueError, match="target_opset must be 11"):
        run_onnx(model, codes, opset=10)
    with pytest.raises(ValueError, match="'key' has no float32 value"):
        run_onnx(model, codes.astype("f4"))
    text = pd.DataFrame({"dose": X[:, 0].astype(str).astype(object)})
    with pytest.raises(ValueError, match="'dose' holds numbers"):
        run_onnx(PreVal().fit(text, y), text, opset=15)
    dates = pd.DataFrame({"seen": np.array(["2019-05-01", "2019-06-01", "2020-01-01"], object)[y]})
    with pytest.raises(ValueError, match="'seen' holds dates"):
        run_onnx(PreVal().fit(dates, y), dates)
