"""A few outlier rows or entries do not degrade the fit, and informative outliers are kept."""

from itertools import product

import numpy as np
import pytest

from preval import PreVal, fit_many
from tests.support import assert_same_model, compute_log_loss, make_gaussian

SHAPES = [(500, 25), (90, 300)]


def add_outliers(X, kind):
    X, (n, p), rng = X.copy(), X.shape, np.random.default_rng(1)
    if kind == "one row in other units":
        X[11] *= 1000
    elif kind == "a batch in other units":
        X[: n // 16] *= 60
    elif kind == "a row of sentinels":
        X[4] = -999
    elif kind == "sentinel entries":
        X[rng.integers(n, size=5), rng.integers(p, size=5)] = [-999, -999, 9999, -99, 1e8]
    elif kind == "fill values":
        X[rng.integers(n, size=3), rng.integers(p, size=3)] = 9.97e36
    return X


OUTLIER_KINDS = [
    "one row in other units",
    "a batch in other units",
    "a row of sentinels",
    "sentinel entries",
    "fill values",
]


@pytest.mark.parametrize("kind", OUTLIER_KINDS)
@pytest.mark.parametrize("shape", SHAPES)
def test_inlier_loss_matches_fit_on_clean_data(fit, shape, kind):
    X, y, X_test, y_test = make_gaussian(*shape, 3, separation=5)
    model = fit(add_outliers(X, kind), y)
    assert compute_log_loss(model, X_test, y_test) < 1.15 * compute_log_loss(
        PreVal().fit(X, y), X_test, y_test
    )
    assert np.isfinite(model.loo_proba_).all()


@pytest.mark.parametrize(
    ("backend", "kind", "group_size"),
    [
        *product(["numpy"], OUTLIER_KINDS, [0, 4, 3000]),
        *zip(["cupy"] * len(OUTLIER_KINDS), OUTLIER_KINDS, [0, 4, 3000, 0, 4], strict=True),
    ],
    indirect=["backend"],
)
def test_outliers_are_handled_in_float32_and_with_groups(backend, kind, group_size):
    X, y, X_test, y_test = make_gaussian(9000, 70, 3, separation=4)
    groups = np.arange(len(y)) // group_size if group_size else None
    model = PreVal(backend=backend).fit(add_outliers(X, kind).astype("f4"), y, groups=groups)
    assert compute_log_loss(model, X_test, y_test) < 1.03 * compute_log_loss(
        PreVal().fit(X, y), X_test, y_test
    )


def add_outlier_tail(X, kind, seed):
    rng = np.random.default_rng(seed)
    if kind == "sentinels":
        return np.where(rng.random(X.shape) < 0.01, -999, X)
    return X * np.where(rng.random((len(X), 1)) < 0.1, 3000, 1)


@pytest.mark.filterwarnings("ignore:X holds recurring values")
def test_a_tail_of_sentinels_lowers_the_confidence_and_keeps_the_ranking(fit):
    X, y, X_test, y_test = make_gaussian(2000, 30, separation=3)
    with pytest.warns(UserWarning, match=r"X has \d+ outlier rows, such as rows \[\d"):
        model = fit(add_outlier_tail(X, "sentinels", 1), y)
    assert model.loo_log_loss_ < 1.001 * np.log(2)
    assert compute_log_loss(
        model, add_outlier_tail(X_test, "sentinels", 2), y_test
    ) < 1.01 * np.log(2)
    logits = [each.decision_function(X_test) for each in (model, PreVal().fit(X, y))]
    assert np.corrcoef(logits)[0, 1] > 0.99


@pytest.mark.filterwarnings("ignore:X has .* outlier rows", "ignore:X holds recurring values")
@pytest.mark.parametrize("kind", ["sentinels", "other units"])
@pytest.mark.parametrize("solver", ["gram", "cg"])
def test_no_target_is_worse_than_its_base_rate_under_a_tail_of_outliers(kind, solver):
    X, y, X_test, y_test = make_gaussian(1500, 12, 3, separation=1.5, n_test=4000)
    X, X_test = add_outlier_tail(X, kind, 1), add_outlier_tail(X_test, kind, 2)
    model = PreVal(solver=solver)
    for fitted in (*fit_many(X, [y], model), model.fit(X, y)):
        assert compute_log_loss(fitted, X_test, y_test) < 1.02 * np.log(3)
    logits = model.fit(X, np.eye(3)[y]).decision_function(X_test)
    losses = np.logaddexp(0, (1 - 2 * np.eye(3)[y_test]) * logits).mean(axis=0)
    assert losses.max() < 1.03 * 0.637  # the entropy of a label with a mean of 1/3


def test_outlier_is_excluded_from_fit_but_included_in_estimates():
    X, y, X_test, _ = make_gaussian(300, 8, separation=4)
    X[0], y[0] = 500 * (X[y == 1].mean(0) - X[y == 0].mean(0)), 0
    model, expected = PreVal().fit(X, y), PreVal().fit(X[1:], y[1:])
    assert_same_model(model, expected, X_test)
    assert model.loo_accuracy_ == pytest.approx(expected.loo_accuracy_ * 299 / 300)
    assert model.loo_log_loss_ == pytest.approx(expected.loo_log_loss_ + 36 / 300, abs=1e-3)
    np.testing.assert_allclose(model.feature_std_, X.std(axis=0))


@pytest.mark.parametrize("shape", SHAPES)
def test_distant_rare_class_is_learned(fit, shape):
    X, y, X_test, y_test = make_gaussian(*shape, separation=5)
    clean_loss = compute_log_loss(PreVal().fit(X, y), X_test, y_test)
    X[:3], y[:3] = X[:3] + 60, 2
    model = fit(X, y)
    assert (model.predict(X_test + 60) == 2).all()
    assert compute_log_loss(model, X_test, y_test) < clean_loss + 0.08


@pytest.mark.parametrize("magnitude", [1, 30])
def test_informative_outliers_are_kept(fit, magnitude):
    """A rare binary feature makes its rows outliers, in both classes."""
    rng = np.random.default_rng(0)
    flag = rng.random(8000) < 0.004
    X = np.c_[magnitude * flag, rng.normal(size=8000)]
    y = rng.random(8000) < np.where(flag, 0.8, 0.02)
    assert fit(X, y).predict_proba([[magnitude, 0]])[0, 1] == pytest.approx(y[flag].mean(), abs=0.2)


def test_shuffled_batches_with_outliers_are_reported_in_last_pass_order():
    X, y, *_ = make_gaussian(400, 10, separation=3)
    X, orders = add_outliers(X, "a batch in other units"), []

    class ShuffledBatches:
        def __iter__(self):
            orders.append(np.random.default_rng(len(orders)).permutation(len(y)))
            yield X[orders[-1]], y[orders[-1]]

    model = PreVal().fit_batches(ShuffledBatches())
    expected = PreVal().fit(X, y).loo_proba_[orders[-1]]
    np.testing.assert_allclose(model.loo_proba_, expected, atol=1e-7)
