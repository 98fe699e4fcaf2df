import numpy as np
import pytest

from preval import NotFittedError, PaperPreVal, PreVal, evidence
from tests.support import make_gaussian

pytest.importorskip("matplotlib").use("agg")

from matplotlib import pyplot  # noqa: E402

from preval import plot  # noqa: E402

NAMES = [rf"$\bad{{{j}}} cost in $" for j in range(30)]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.fixture(params=[2, 50])
def model(request):
    X, y, *_ = make_gaussian(3000, 30, request.param, separation=3)
    X[:, 7] = 1e-3 * (X[:, 7] + 9 * (y == 1))
    return PreVal().fit(X, np.array([rf"$\no {label:02}$" for label in y]))


def test_reliability_has_equal_bins_whose_intervals_cover_diagonal(model):
    ax = plot.reliability(model, bins=10)
    ax.figure.canvas.draw()
    confidence, observed = ax.lines[-1].get_data()
    low, high = np.array(ax.collections[0].get_segments())[:, :, 1].T
    expected = 0.5 if len(model.classes_) == 2 else model.loo_accuracy_
    assert (len(confidence), observed.mean()) == (10, pytest.approx(expected))
    assert ((low <= confidence) & (confidence <= high)).sum() >= 8
    assert (high - low).max() < 0.12


def test_reliability_of_a_test_set_shows_a_shift():
    X, y, X_test, y_test = make_gaussian(100, 5)
    model = PreVal().fit(X, y)
    assert len(plot.reliability(model).lines[-1].get_xdata()) == 4
    confidence, observed = plot.reliability(model, X=X_test, y=1 - y_test).lines[-1].get_data()
    assert np.corrcoef(confidence, observed)[0, 1] < -0.9
    with pytest.raises(TypeError, match="by name"):
        plot.reliability(model, X_test)
    with pytest.raises(ValueError, match="both X and y"):
        plot.reliability(model, X=X_test)
    with pytest.raises(ValueError, match="holds 2, which is not among"):
        plot.reliability(model, X=X_test, y=y_test + 1)


@pytest.mark.parametrize("k", [2, 3])
def test_roc_and_confusion_agree_with_scikit_learn(k):
    metrics = pytest.importorskip("sklearn.metrics")
    X, y, X_test, y_test = make_gaussian(200, 5, k)
    model = PaperPreVal().fit(X, y)
    fpr, tpr = plot.roc(model, X_test, y_test).lines[-2].get_data()
    expected = metrics.roc_auc_score(y_test == k - 1, model.predict_proba(X_test)[:, -1])
    assert np.trapezoid(tpr, fpr) == pytest.approx(expected, abs=1e-3)
    shown = [int(text.get_text()) for text in plot.confusion(model, X_test, y_test).texts]
    assert shown == metrics.confusion_matrix(y_test, model.predict(X_test)).ravel().tolist()


def test_held_out_plots_draw_any_labels_as_text(model):
    for draw in (plot.roc, plot.confusion):
        ax = draw(model)
        ax.figure.canvas.draw()
    assert ax.get_yticklabels()[0].get_text() == model.classes_[0]


def test_plots_accept_evidence_results():
    X, y, *_ = make_gaussian(100, 5)
    report = evidence.evaluate(PreVal(), X, y)
    assert str(report.auc) in plot.roc(report).get_title()
    assert f"{report.log_loss.value:.3f}" in plot.reliability(report).get_title()
    assert sum(int(text.get_text()) for text in plot.confusion(report).texts) == 100
    for test in (
        evidence.permutation_test(PreVal(), X, y, permutations=99),
        evidence.added_value(PreVal(), X[:, 1:], y, X[:, 0], draws=99),
    ):
        ax = plot.permutation_null(test)
        assert (ax.get_title(), ax.lines[0].get_xdata()[0]) == ("p = 0.01", test.statistic)


@pytest.mark.parametrize("estimator", [PreVal, PaperPreVal])
def test_full_path_passes_through_evaluated_penalties(estimator):
    X, y, *_ = make_gaussian(200, 100, separation=3)
    model = estimator().fit(X, y)
    original_path = model.path_.copy()
    lambdas, losses = plot.lambda_path(model, X=X, y=y).lines[-1].get_data()
    assert len(lambdas) > 25
    on_curve = np.interp(np.log(original_path[:, 0]), np.log(lambdas), losses)
    np.testing.assert_allclose(on_curve, original_path[:, 1], rtol=0.02)
    np.testing.assert_array_equal(model.path_, original_path)


def test_lambda_path_shows_selected_penalty(model):
    ax = pyplot.figure().add_subplot()
    assert plot.lambda_path(model, ax=ax) is ax
    ax.figure.canvas.draw()
    np.testing.assert_array_equal(ax.lines[0].get_xydata(), model.path_)
    assert ax.lines[1].get_xdata()[0] == model.lambda_


def test_top_features_are_standardized_and_names_are_literal(model):
    ax = plot.top_features(model, 4, NAMES)
    ax.figure.canvas.draw()
    chosen = [NAMES.index(tick.get_text()) for tick in ax.get_yticklabels()]
    effects = model.coef_ * model.feature_std_
    shown = ax.images[0].get_array().T if ax.images else [[bar.get_width() for bar in ax.patches]]
    np.testing.assert_array_equal(shown, effects[:, chosen])
    assert np.abs(effects).max(axis=0).argmax() in chosen


def test_top_features_include_class_with_small_effects():
    rng, y = np.random.default_rng(0), np.arange(3000) % 4
    X = rng.normal(size=(3000, 12))
    X[:, :8] += 0.7 * (y == 0)[:, None]
    X[:, 11] += 0.5 * (y == 3)
    ax = plot.top_features(PreVal().fit(X, y), 4)
    assert "column 11" in [tick.get_text() for tick in ax.get_yticklabels()]
    assert len(ax.get_legend().get_texts()) == 4


def test_names_come_from_a_data_frame():
    X, y, *_ = make_gaussian(100, 30)
    frame = pytest.importorskip("pandas").DataFrame(X, columns=NAMES)
    ticks = plot.top_features(PaperPreVal().fit(frame, y), 99).get_yticklabels()
    assert sorted(tick.get_text() for tick in ticks) == sorted(NAMES)


def test_invalid_arguments_raise():
    with pytest.raises(NotFittedError):
        plot.lambda_path(PreVal())
    singletons = PreVal().fit(np.eye(3), [0, 1, 2])
    with pytest.raises(ValueError, match="no leave-one-out"):
        plot.reliability(singletons)
    with pytest.raises(ValueError, match="2 entries for 3"):
        plot.top_features(singletons, names=["a", "b"])


def test_multilabel_plots():
    X, y, *_ = make_gaussian(600, 10, 3, separation=3)
    Y = np.column_stack([np.eye(3)[y], np.zeros(600)])
    Y[:100, 0] = np.nan
    model = PreVal().fit(X, Y)
    for arguments in ({}, {"X": X, "y": Y}):
        assert (
            sum(int(text.get_text()) for text in plot.confusion(model, **arguments).texts) == 2300
        )
        assert len(plot.roc(model, **arguments).get_legend().get_texts()) == 3
        confidence, observed = plot.reliability(model, **arguments).lines[-1].get_data()
        np.testing.assert_allclose(confidence, observed, atol=0.12)
    assert len(plot.lambda_path(model, X=X, y=Y).lines[0].get_xdata()) > 25
    np.testing.assert_array_equal(plot.lambda_path(model).lines[-1].get_xdata(), model.lambda_[:3])
    plot.top_features(model).figure.canvas.draw()


@pytest.fixture
def make_pipeline():
    return pytest.importorskip("sklearn.pipeline").make_pipeline


def test_pipeline_is_drawn_as_last_step_on_transformed_data(make_pipeline):
    from sklearn.feature_selection import SelectKBest
    from sklearn.preprocessing import StandardScaler

    X, y, X_test, y_test = make_gaussian(120, 9, 3, n_test=80)
    inner = make_pipeline(SelectKBest(k=4), "passthrough", PreVal())
    pipeline = make_pipeline(StandardScaler(), inner).fit(X, y)
    Z, Z_test = (inner[0].transform(pipeline[0].transform(A)) for A in (X, X_test))

    def get_contents(ax):
        return [line.get_xydata().tolist() for line in ax.lines], [t.get_text() for t in ax.texts]

    for draw in (plot.reliability, plot.roc, plot.confusion, plot.lambda_path):
        assert get_contents(draw(pipeline)) == get_contents(draw(inner[-1]))
        raw, transformed, labels = (
            (X, Z, y) if draw is plot.lambda_path else (X_test, Z_test, y_test)
        )
        expected = get_contents(draw(inner[-1], X=transformed, y=labels))
        assert get_contents(draw(pipeline, X=raw, y=labels)) == expected
        pyplot.close("all")
    assert "last step's leave-one-out" in plot.roc(pipeline).get_title()
    names = {tick.get_text() for tick in plot.top_features(pipeline).get_yticklabels()}
    assert names == {f"x{index}" for index in inner[0].get_support(indices=True)}


def test_pipelines_without_feature_names_or_without_preval(make_pipeline):
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import FunctionTransformer

    X, y, *_ = make_gaussian(60, 2)
    pipeline = make_pipeline(make_pipeline(FunctionTransformer(np.tanh)), PreVal()).fit(X, y)
    ticks = plot.top_features(pipeline).get_yticklabels()
    assert {tick.get_text() for tick in ticks} == {"column 0", "column 1"}
    with pytest.raises(TypeError, match="Pipeline that ends in one; got LogisticRegression"):
        plot.roc(make_pipeline(LogisticRegression()).fit(X, y), X, y)
