"""Unpenalized and over-penalized columns, feature selection and feature importances."""

import numpy as np
import pytest
from scipy import stats

from preval import PreVal
from tests.support import assert_same_model, compute_log_loss, make_gaussian, make_skewed


def make_gene_study(n=100, p=3000, gene_effect=0.0, covariate_effect=2.0, seed=0, k=2):
    """Column 0 is a covariate. Class 1 shifts the 100 genes in columns 3–102 by `gene_effect`."""
    X, y, X_test, y_test = make_gaussian(n, p, k, separation=0, seed=seed)
    for A, labels in ((X, y), (X_test, y_test)):
        A[:, 0] += covariate_effect * labels
        A[:, 3:103] += gene_effect * (labels[:, None] == 1)
    return X, y, X_test, y_test


def compute_loo_auc(model, y):
    scores = model.loo_proba_[:, 1]
    return stats.mannwhitneyu(scores[y == 1], scores[y == 0]).statistic / np.prod(np.bincount(y))


@pytest.mark.parametrize("k", [2, 3])
@pytest.mark.parametrize(
    ("gene_effect", "covariate_effect", "max_loss_ratio"),
    [(0, 2, 1.05), (0.5, 0, 1.1), (0.5, 1.2, 1.0)],
)
def test_joint_model_matches_best_submodel(gene_effect, covariate_effect, max_loss_ratio, k):
    losses = []
    for seed in range(3):
        X, y, X_test, y_test = make_gene_study(
            120, gene_effect=gene_effect, covariate_effect=covariate_effect, seed=seed, k=k
        )
        models = [
            (PreVal(), slice(3)),
            (PreVal(), slice(3, None)),
            (PreVal(unpenalized=[0, 1, 2]), slice(None)),
        ]
        losses.append(
            [
                compute_log_loss(model.fit(X[:, columns], y), X_test[:, columns], y_test)
                for model, columns in models
            ]
        )
    *submodel_losses, joint_loss = np.mean(losses, axis=0)
    assert joint_loss < max_loss_ratio * min(submodel_losses)


@pytest.mark.parametrize("options", [{"unpenalized": [0, 1]}, {"max_features": 5}, {}], ids=str)
@pytest.mark.parametrize("shape", [(60, 400), (300, 40)])
def test_model_is_independent_of_container(fit, shape, options):
    X, y, X_test, _ = make_gene_study(*shape, gene_effect=0.3, covariate_effect=2.5)
    X[::7, 1], w = np.nan, np.arange(len(y)) % 4
    model, expected = fit(X, y, weights=w, **options), PreVal(**options).fit(X, y, w)
    assert_same_model(model, expected, X_test, 1e-4)
    np.testing.assert_allclose(model.loo_proba_, expected.loo_proba_, atol=1e-4)


def test_penalty_does_not_shrink_unpenalized_columns():
    X, y, X_test, y_test = make_skewed(1000, 5, 2)
    X, X_test = (
        np.hstack([A, np.random.default_rng(0).normal(size=(len(A), 50))]) for A in (X, X_test)
    )
    reference_loss = compute_log_loss(PreVal().fit(X[:, :5], y), X_test[:, :5], y_test)
    assert (
        compute_log_loss(PreVal(1e9, unpenalized=range(5)).fit(X, y), X_test, y_test)
        < 1.03 * reference_loss
    )


def test_unpenalized_accepts_categorical_collinear_and_separating_columns(tmp_path):
    pandas = pytest.importorskip("pandas")
    X, y, X_test, y_test = make_gene_study(covariate_effect=0, p=1000)

    def make_table(A, labels):
        stage = np.array(["I", "II", "III", "IV"])[2 * labels + (A[:, 0] > 0)]
        return (
            pandas.DataFrame(A).add_prefix("g").assign(stage=stage, a=A[:, 1], b=2 * A[:, 1], one=1)
        )

    train, test, names = make_table(X, y), make_table(X_test, y_test), ["stage", "a", "b", "one"]
    model = PreVal(unpenalized=names).fit(train, y)
    assert compute_log_loss(model, test, y_test) < 0.05
    for selector in (train.columns.isin(names), [-1, -2, 1000, 1001], pandas.Index(names)):
        assert_same_model(PreVal(unpenalized=selector).fit(train, y), model, test, 0)
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="index of one column of X and the label of another"):
        PreVal(unpenalized=[0]).fit(pandas.DataFrame(X[:, :3], columns=[2, 1, 0]), y)


@pytest.mark.parametrize(
    "fit_params", [{}, {"groups": np.arange(100) // 2}], ids=["single", "groups"]
)
@pytest.mark.parametrize("solver", ["gram", "cg"])
def test_default_fit_does_not_over_penalize_strong_column(solver, fit_params):
    X, y, X_test, y_test = make_gene_study(p=12_000)
    reference_loss = compute_log_loss(PreVal().fit(X[:, :1], y), X_test[:, :1], y_test)
    assert (
        compute_log_loss(PreVal(solver=solver).fit(X, y, **fit_params), X_test, y_test)
        < 1.05 * reference_loss
    )


def test_noise_columns_are_not_detected_as_strong(monkeypatch):
    """Repeated measurements and heavy tails both inflate a column's test statistic."""
    monkeypatch.setattr("preval._fit.candidates.strong_columns._fit_columns", None)
    for seed in range(10):
        X, y, *_ = make_gene_study(30, 2000, covariate_effect=0, seed=seed)
        patient = np.arange(30).repeat(4)
        visits = X[patient] + 0.5 * np.random.default_rng(seed).normal(size=(120, 2000))
        assert PreVal().fit(visits, y[patient], groups=patient).loo_accuracy_ < 0.8
        assert PreVal().fit(np.exp(X), y).loo_accuracy_ < 0.8


@pytest.mark.parametrize(
    "options", [{"max_features": 10}, {"max_features": "auto"}, {"unpenalized": [0, 1]}], ids=str
)
@pytest.mark.parametrize("repeat_count", [1, 3])
def test_estimates_are_at_chance_level_on_noise(options, repeat_count):
    aucs = []
    for seed in range(10):
        X, y, *_ = make_gaussian(80, 1500, separation=0, seed=seed, n_test=1)
        X, y = X.repeat(repeat_count, 0), y.repeat(repeat_count)
        X += 0.01 * np.random.default_rng(seed).normal(size=X.shape)
        aucs.append(compute_loo_auc(PreVal(**options).fit(X, y), y))
    assert np.mean(aucs) < 0.58


@pytest.mark.parametrize("max_features", [10, "auto"])
@pytest.mark.parametrize("k", [2, 3])
def test_selection_finds_informative_columns(backend, max_features, k):
    X, y, X_test, y_test = make_gaussian(150, 3000, k, separation=0)
    for A, labels in ((X, y), (X_test, y_test)):
        A[:, :10] += 1.1 * (labels[:, None] == np.arange(10) % k)
    model = PreVal(backend=backend, max_features=max_features).fit(X, y)
    selected_columns = np.flatnonzero(model.coef_.any(axis=0))
    assert np.isin(range(10), selected_columns).sum() >= 9
    assert len(selected_columns) == 10 if max_features == 10 else len(selected_columns) <= 20
    reference_loss = compute_log_loss(PreVal().fit(X[:, :10], y), X_test[:, :10], y_test)
    assert compute_log_loss(model, X_test, y_test) < 1.25 * reference_loss


def test_max_features_counts_input_columns_excluding_unpenalized():
    pandas = pytest.importorskip("pandas")
    X, y, *_ = make_gene_study(200, 50)
    site = np.array([*"abcdef"])[3 * y * (X[:, 1] > -1) + np.arange(200) % 3]
    table = (
        pandas.DataFrame(X).add_prefix("g").assign(site=site, noise=np.resize([*"stuvwxyz"], 200))
    )
    model = PreVal(max_features=2, unpenalized="g9").fit(table, y)
    assert table.columns[model.feature_importances_ > 0].tolist() == ["g0", "g9", "site"]


def test_unambiguous_selection_on_tall_data_matches_default_fit():
    X, y, X_test, _ = make_skewed(3000, 3, 3)
    noisy = [
        np.hstack([A, np.random.default_rng(0).normal(size=(len(A), 30))]) for A in (X, X_test)
    ]
    model = PreVal(max_features=3).fit(noisy[0], y)
    assert_same_model(PreVal().fit(X, y), model, X_test, 0.1, noisy[1])
    assert model.logistic_share_ > 0.5
    assert_same_model(PreVal(max_features=99).fit(X, y), PreVal().fit(X, y), X_test)


@pytest.mark.parametrize(
    "options",
    [{"max_features": "auto"}, {"max_features": 2, "unpenalized": [0]}, {"unpenalized": [0, 1, 2]}],
    ids=str,
)
def test_degenerate_data_gives_finite_probabilities(options):
    for X, y in [(np.ones((20, 3)), np.arange(20) % 2), (np.eye(3), np.arange(3))]:
        assert np.isfinite(PreVal(**options).fit(X, y).predict_proba(X)).all()


def test_importances_equal_standard_deviation_of_column_effects():
    pandas = pytest.importorskip("pandas")
    X, y, *_ = make_gene_study(300, 3)
    table = pandas.DataFrame(
        {
            "a": X[:, 0],
            "b": X[:, 1] * 1e4,
            "c": np.array([*"uvw"])[y * (X[:, 2] > 0) + (X[:, 1] > 1)],
        }
    )
    model = PreVal(refine=False).fit(table, y)
    effects = model.to_terms(table) * model.coef_
    expected = [effects[:, columns].sum(axis=1).std() for columns in ([0], [1], [2, 3, 4])]
    np.testing.assert_allclose(model.feature_importances_, expected)
    rescaled = PreVal(refine=False).fit(table.assign(a=table.a * 100, b=table.b / 1e4), y)
    np.testing.assert_allclose(rescaled.feature_importances_, expected, atol=0.1)


def test_importances_work_with_sklearn_selectors():
    selection = pytest.importorskip("sklearn.feature_selection")
    X, y, *_ = make_gene_study(200, 8)
    X[:, 0] *= 1000
    X[::5, 4] = np.nan
    selector_params = {"importance_getter": "feature_importances_"}
    assert selection.SelectFromModel(PreVal(), **selector_params).fit(X, y).get_support()[0]
    assert selection.RFE(PreVal(), n_features_to_select=1, **selector_params).fit(X, y).support_[0]


@pytest.mark.parametrize("max_features", [12, "auto"])
def test_selection_covers_all_classes_when_one_has_many_markers(max_features):
    X, y, X_test, y_test = make_gaussian(400, 700, 5, separation=0)
    markers = [slice(0, 300), slice(300, 303), slice(303, 306), slice(306, 309), slice(309, 312)]
    for features, labels in ((X, y), (X_test, y_test)):
        for label, columns in enumerate(markers):
            features[labels == label, columns] += 2.5 if label else 3.5
    predictions = PreVal(max_features=max_features).fit(X, y).predict(X_test)
    assert min((predictions[y_test == label] == label).mean() for label in range(5)) > 0.8


@pytest.mark.parametrize("duplicate_count", [0, 5])
def test_selection_finds_markers_with_dense_signal_and_grouped_rows(duplicate_count):
    """Few-shot groups and a few near-duplicates do not explain a large median statistic."""
    shape = (150, 400, 5) if duplicate_count else (180, 400, 30)
    X, y, X_test, y_test = make_gaussian(*shape, separation=25)
    X, y = np.r_[X, X[:duplicate_count] + 1e-3], np.r_[y, y[:duplicate_count]]
    assert PreVal(max_features="auto").fit(X, y).score(X_test, y_test) > 0.95
