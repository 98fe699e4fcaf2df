"""Unpenalized columns get the coefficients of a logistic model that does not penalize them."""

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import log_softmax

from preval import PreVal, fit_many
from tests.support import compute_log_loss, make_gaussian


def simulate_cohort(row_count, class_count=2, seed=0):
    """Column 2 is a treatment that lowers the risk and is more frequent in high-risk rows."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 6)) * [1, 10, 1, 0.5, 1, 1]
    risk = 0.8 * X[:, 0] + 0.08 * X[:, 1] + 1.2 * X[:, 3]
    X[:, 2] = 1.2 * risk + rng.logistic(size=row_count) > 0.5
    logits = np.outer(risk - 0.5 * X[:, 2], np.linspace(0, 1, class_count))
    return X, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


def fit_maximum_likelihood(X, y, weights=1.0):
    """Return the last class's coefficients minus the first class's."""
    inputs, indicators = np.c_[X / X.std(axis=0), np.ones(len(X))], np.eye(y.max() + 1)[y]

    def compute_loss(flat):
        log_proba = log_softmax(inputs @ flat.reshape(inputs.shape[1], -1), axis=1)
        gradient = (inputs.T * weights) @ (np.exp(log_proba) - indicators)
        return -(weights * (indicators * log_proba).sum(axis=1)).sum(), gradient.ravel()

    start = np.zeros(inputs.shape[1] * indicators.shape[1])
    optimum = minimize(compute_loss, start, jac=True).x.reshape(inputs.shape[1], -1)
    return (optimum[:-1, -1] - optimum[:-1, 0]) / X.std(axis=0)


def get_contrast(model):
    return model.coef_[0] if len(model.coef_) == 1 else model.coef_[-1] - model.coef_[0]


@pytest.mark.parametrize(
    "options",
    [{}, {"solver": "cg"}, {"refine": False}, {"dtype": "float32"}, {"max_features": 4}],
    ids=str,
)
def test_confounded_treatment_coefficient_matches_adjusted_effect(fit, options):
    X, y = simulate_cohort(2500)
    expected = fit_maximum_likelihood(X, y)[2]
    assert expected < -0.3 < 0.5 < fit_maximum_likelihood(X[:, 2:3], y)[0]
    assert fit(X, y, unpenalized=[2], **options).coef_[0, 2] == pytest.approx(expected, abs=0.04)


@pytest.mark.parametrize("group_size", [1, 5, 700])
def test_adjusted_effect_holds_with_three_classes_weights_and_groups(group_size):
    X, y = simulate_cohort(3500, 3)
    weights, groups = 1 + np.arange(len(y)) % 3 / 2, np.arange(len(y)) // group_size
    model = PreVal(unpenalized=[2]).fit(X, y, weights, groups)
    expected = fit_maximum_likelihood(X, y, weights)[2]
    assert get_contrast(model)[2] == pytest.approx(expected, abs=0.06)


def test_adjusted_effect_holds_for_many_targets():
    X, y = simulate_cohort(2500)
    expected, model = fit_maximum_likelihood(X, y)[2], PreVal(unpenalized=[2])
    assert fit_many(X, [y], model)[0].coef_[0, 2] == pytest.approx(expected, abs=0.04)
    actual = model.fit(X, np.c_[y, 1 - y]).coef_[:, 2]
    np.testing.assert_allclose(actual, [expected, -expected], atol=0.04)


@pytest.mark.parametrize("class_count", [2, 4])
def test_all_unpenalized_columns_give_maximum_likelihood_fit(class_count):
    X, y = simulate_cohort(600, class_count)
    actual = get_contrast(PreVal(unpenalized=range(6)).fit(X, y))
    np.testing.assert_allclose(actual, fit_maximum_likelihood(X, y), rtol=0.02, atol=0.005)


@pytest.mark.parametrize("solver", ["gram", "cg"])
def test_correlated_genes_do_not_attenuate_covariate_effect(solver):
    errors = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        age = rng.normal(size=(200, 1))
        y = (1.5 * age[:, 0] + rng.logistic(size=200) > 0).astype(int)
        X = np.c_[age, age * rng.normal(size=1500) + rng.normal(size=(200, 1500))]
        model = PreVal(unpenalized=[0], solver=solver).fit(X, y)
        # The effect of age includes its path through the genes.
        total_effect = np.polyfit(age[:, 0], model.decision_function(X), 1)[0]
        errors.append(total_effect / fit_maximum_likelihood(age, y)[0] - 1)
    assert np.abs(errors).max() < 0.1


def test_estimates_account_for_unpenalized_coefficients():
    differences = []
    for seed in range(8):
        X, y, X_test, y_test = make_gaussian(120, 200, separation=0, seed=seed)
        model = PreVal(unpenalized=range(12)).fit(X, y)
        differences.append(model.loo_log_loss_ - compute_log_loss(model, X_test, y_test))
    assert abs(np.mean(differences)) < 0.04
