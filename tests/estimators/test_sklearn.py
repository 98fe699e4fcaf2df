import pickle
import warnings

import numpy as np
import pytest

from preval import PaperPreVal, PreVal
from tests.support import assert_same_model, make_shaped

sklearn = pytest.importorskip("sklearn")

from sklearn.base import clone, is_classifier  # noqa: E402
from sklearn.calibration import CalibratedClassifierCV  # noqa: E402
from sklearn.datasets import load_iris  # noqa: E402
from sklearn.ensemble import BaggingClassifier, StackingClassifier  # noqa: E402
from sklearn.feature_selection import RFE  # noqa: E402
from sklearn.model_selection import (  # noqa: E402
    GridSearchCV,
    GroupKFold,
    cross_val_predict,
    cross_val_score,
)
from sklearn.pipeline import make_pipeline  # noqa: E402
from sklearn.preprocessing import StandardScaler  # noqa: E402
from sklearn.utils.estimator_checks import check_estimator  # noqa: E402

X, y, X_test, y_test = make_shaped("tall")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("estimator", [PreVal(), PaperPreVal()], ids=repr)
def test_estimator_checks(estimator):
    check_estimator(estimator)


@pytest.mark.parametrize("estimator", [PreVal(), PaperPreVal(), make_pipeline(PreVal())], ids=repr)
def test_folds_are_stratified_as_for_any_classifier(estimator):
    """Iris is sorted by class, so each of three unstratified folds holds out a whole class."""
    assert cross_val_score(estimator, *load_iris(return_X_y=True), cv=3).min() > 0.7
    assert is_classifier(estimator)


@pytest.mark.parametrize(
    "wrapped",
    [
        make_pipeline(StandardScaler(), PreVal()),
        GridSearchCV(PreVal(), {"standardize": [True, False]}, scoring="neg_log_loss"),
        CalibratedClassifierCV(PreVal()),
        RFE(PreVal(), n_features_to_select=9),
        BaggingClassifier(PreVal(), random_state=0),
        StackingClassifier([("a", PreVal()), ("b", PaperPreVal())], PreVal()),
    ],
    ids=lambda wrapped: type(wrapped).__name__,
)
def test_inside_meta_estimators(wrapped):
    baseline_accuracy = PreVal().fit(X, y).score(X_test, y_test)
    assert (clone(wrapped).fit(X, y).predict(X_test) == y_test).mean() > baseline_accuracy - 0.06
    assert "PreVal" in sklearn.utils.estimator_html_repr(wrapped)


def test_weights_and_groups_are_routed():
    weights, groups, folds = np.linspace(0.1, 1, len(y)), np.arange(len(y)) // 4, GroupKFold(3)
    with sklearn.config_context(enable_metadata_routing=True):
        model = PreVal().set_fit_request(sample_weight="w", groups=True)
        params = {"w": weights, "groups": groups}
        routed = cross_val_predict(
            make_pipeline(model), X, y, cv=folds, params=params, method="predict_proba"
        )
        with pytest.raises(ValueError, match="not explicitly set"):
            make_pipeline(PreVal()).fit(X, y, sample_weight=weights)
        scored = make_pipeline(PreVal().set_score_request(sample_weight=True)).fit(X, y)
        assert scored.score(X, y, sample_weight=weights) == scored[0].score(X, y, weights)
    for train, test in folds.split(X, y, groups):
        reference = PreVal().fit(X[train], y[train], weights[train], groups[train])
        np.testing.assert_allclose(routed[test], reference.predict_proba(X[test]))


def test_parameters():
    model = PreVal([1, 2], n_jobs=1).set_params(calibration="scale")
    assert repr(clone(model)) == "PreVal(lambdas=[1, 2], calibration='scale', n_jobs=1)"
    with pytest.raises(ValueError, match="Invalid parameter 'C'"):
        model.set_params(C=1)
    with pytest.raises(TypeError, match="not 'weights'"):
        model.set_fit_request(weights=True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("labels", [y, np.where(y > 0, "yes", "no")], ids=["three", "two"])
def test_export_to_sklearn_and_onnx(labels):
    model = PreVal().fit(X, labels)
    exported, X_float32 = model.to_sklearn(), X_test.astype("f4")
    assert_same_model(model, exported, X_test, 1e-12)
    # skl2onnx can lag behind scikit-learn's newest release, and then fails to import.
    graph = pytest.importorskip("skl2onnx", exc_type=ImportError).to_onnx(
        exported, X_float32, options={"zipmap": False}
    )
    session = pytest.importorskip("onnxruntime").InferenceSession(graph.SerializeToString())
    predictions, proba = session.run(None, {"X": X_float32})
    np.testing.assert_array_equal(predictions, model.predict(X_float32))
    np.testing.assert_allclose(proba, model.predict_proba(X_float32), atol=1e-5)


def test_as_minirocket_final_estimator():
    with warnings.catch_warnings(action="ignore"):
        rocket = pytest.importorskip("aeon.classification.convolution_based")
        load = pytest.importorskip("aeon.datasets").load_gunpoint
        model = rocket.MiniRocketClassifier(n_kernels=840, estimator=PreVal(), random_state=0)
        series, labels = load(split="test")
        proba = model.fit(*load(split="train")).predict_proba(series)
    assert (model.classes_[proba.argmax(1)] == labels).mean() > 0.95
    assert len(np.unique(proba)) > 100


@pytest.mark.parametrize("scoring", ["average_precision", "roc_auc", "f1_micro"])
def test_scorers_accept_two_named_label_columns(scoring):
    pandas = pytest.importorskip("pandas")
    scorer = pytest.importorskip("sklearn.metrics").get_scorer(scoring)
    rng = np.random.default_rng(3)
    features = rng.normal(size=(90, 4))
    labels = pandas.DataFrame(features[:, :2] > rng.normal(size=(90, 2)), columns=["wet", "cold"])
    model = PreVal().fit(features, labels)
    expected = scorer(PreVal().fit(features, labels.to_numpy()), features, labels)
    assert scorer(model, features, labels) == pytest.approx(expected)
    assert model.classes_.tolist() == ["wet", "cold"]
    assert b"preval._" not in pickle.dumps([model, model.classes_, model.classes_.tolist()])
