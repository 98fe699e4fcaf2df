"""``permutation_test`` and ``added_value``."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asv_bench.benchmarks.simulations import compute_added_p_value
from preval import PreVal, evidence
from preval.evidence._shuffling import Shuffler
from tests.support import make_gaussian, make_shaped


def compute_held_out_correlation(X, y, groups, penalty):
    """Return the reference statistic, from explicit leave-one-group-out ridge fits."""
    Y, scores = np.eye(y.max() + 1)[y], np.empty((len(y), y.max() + 1))
    for group in np.unique(groups):
        is_training = groups != group
        Z = X - X[is_training].mean(axis=0)
        gram = Z[is_training].T @ Z[is_training] + penalty * np.eye(X.shape[1])
        scores[~is_training] = Z[~is_training] @ np.linalg.solve(
            gram, Z[is_training].T @ Y[is_training]
        )
    Y -= Y.mean(axis=0)
    return (Y * scores).sum() / np.sqrt((Y**2).sum() * (scores**2).sum())


@pytest.mark.parametrize("shape", ["tall", "wide"])
@pytest.mark.parametrize("size", [1, 3, 30])
def test_the_statistic_is_the_best_held_out_correlation(shape, size, backend):
    X, y, *_ = make_shaped(shape)
    groups, lambdas = np.arange(len(y)) // size, [3000.0, 100.0]
    model = PreVal(lambdas, standardize=False, backend=backend)
    test = evidence.permutation_test(model, X, y, groups if size > 1 else None, 19)
    expected = max(compute_held_out_correlation(X, y, groups, penalty) for penalty in lambdas)
    assert test.statistic == pytest.approx(expected)
    assert (test.p_value, len(test.null)) == (0.05, 19)


@pytest.mark.parametrize("shape", ["tall", "wide"])
def test_null_distribution_is_independent_of_max_memory(shape):
    X, y, *_ = make_shaped(shape)
    models = PreVal(), PreVal(max_memory=2e6)
    first, second = (evidence.permutation_test(model, X, y, None, 199) for model in models)
    np.testing.assert_allclose(first.null, second.null, atol=1e-9)


@pytest.mark.parametrize("options", [{"solver": "cg"}, {"max_features": 5}, {"unpenalized": [0]}])
def test_other_fit_options_distinguish_signal_from_noise(options):
    X, y, *_ = make_gaussian(60, 100, separation=6)
    assert evidence.permutation_test(PreVal(**options), X, y, None, 19).p_value == 0.05
    noise = np.random.default_rng(1).normal(size=X.shape)
    assert evidence.permutation_test(PreVal(**options), noise, y, None, 19).p_value > 0.1


def test_one_informative_column_among_thousands_is_detected():
    rng, y = np.random.default_rng(0), np.arange(100) % 2
    X = rng.normal(size=(100, 5000))
    X[:, 7] += 1.6 * y
    assert evidence.permutation_test(PreVal(), X, y).p_value < 0.01
    assert evidence.added_value(PreVal(), X, y, rng.normal(size=100)).p_value < 0.01


def test_signal_is_detected_under_high_variance_factors():
    X, y, *_ = make_gaussian(300, 600, separation=3)
    rng = np.random.default_rng(1)
    X += 100 * rng.normal(size=(300, 5)) @ rng.normal(size=(5, 600))
    assert evidence.permutation_test(PreVal(), X.astype("f4"), y, None, 99).statistic > 0.5


def test_oversampling_does_not_change_the_p_value():
    rng, y = np.random.default_rng(0), np.arange(60) < 12
    rows = np.arange(60).repeat(np.where(y, 4, 1))
    X = rng.normal(size=(60, 200))
    expected = evidence.permutation_test(PreVal(), X, y, None, 99)
    for test in (
        evidence.permutation_test(PreVal(), X[rows], y[rows], None, 99),
        evidence.permutation_test(PreVal(), X, y, None, 99, sample_weight=np.bincount(rows)),
    ):
        assert test.p_value == expected.p_value > 0.1


def test_frequency_weights_of_low_cardinality_rows_add_power():
    X, y = [[0], [0], [1], [1]], [0, 1, 0, 1]
    weak, strong = (
        evidence.permutation_test(PreVal(), X, y, None, 99, sample_weight=counts)
        for counts in ([6, 4, 4, 6], [600, 400, 400, 600])
    )
    assert weak.p_value > 0.1
    assert strong.p_value == 0.01


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.integers(1, 5), st.integers(2, 8), st.booleans(), st.integers(0, 99))
def test_equal_sized_units_only_exchange_their_labels(size, count, is_pure, seed):
    rng = np.random.default_rng(seed)
    units = rng.permutation(size * count) // size
    labels = rng.integers(3, size=count)[units] if is_pure else rng.integers(3, size=len(units))
    permuted = Shuffler(labels, units).permute_labels(rng)
    before, after = (
        [sorted(v[units == unit]) for unit in range(count)] for v in (labels, permuted)
    )
    assert sorted(before) == sorted(after)


def draw_cohort(effect, n=300):
    """X depends on age and a latent factor, and ``effect`` is that factor's coefficient in y."""
    rng = np.random.default_rng(0)
    age, latent = rng.normal(size=(2, n))
    y = 2 * age + effect * latent + rng.logistic(size=n) > 0
    X = rng.normal(size=(n, 100)) + np.column_stack([age, latent]) @ rng.normal(size=(2, 100))
    return X, y, age


def test_correlation_with_the_covariates_is_not_added_value(backend):
    X, y, age = draw_cohort(0)
    model = PreVal(backend=backend)
    assert evidence.permutation_test(model, X, y, None, 99).p_value == 0.01
    test = evidence.added_value(model, X, y, age, draws=99)
    assert test.p_value > 0.1
    assert test.low < 0 < test.high


def test_gain_matches_cross_validation_of_both_models():
    X, y, age = draw_cohort(2)
    test = evidence.added_value(PreVal(), X, y, age, draws=99)
    baseline_loss = evidence.evaluate(PreVal(), age[:, None], y).log_loss.value
    combined_loss = evidence.evaluate(PreVal(unpenalized=[0]), np.c_[age, X], y).log_loss.value
    assert test.covariates_loss == pytest.approx(baseline_loss)
    assert test.gain == pytest.approx(baseline_loss - combined_loss, abs=0.03)
    assert (test.p_value, 0 < test.low < test.gain < test.high) == (0.01, True)
    assert f"a gain of {test.gain:.3f}" in str(test)


def test_covariates_accept_frames_series_and_lists():
    pandas = pytest.importorskip("pandas")
    X, y, age = draw_cohort(2, 120)
    frame = pandas.DataFrame({"age": age, "double_age": 2 * age, "sex": ["f", "m", None] * 40})
    frame.loc[::9, "age"] = np.nan
    for covariates in (frame, frame["sex"], frame["sex"].tolist(), age.tolist()):
        assert evidence.added_value(PreVal(), X, y, covariates, draws=19).p_value == 0.05
    with pytest.raises(ValueError, match="covariates has X's index in another order"):
        evidence.added_value(PreVal(), pandas.DataFrame(X), y, frame[::-1])


def test_no_added_value_if_the_covariates_determine_y():
    X, y, _ = draw_cohort(2, 120)
    test = evidence.added_value(PreVal(), X, y, y.astype(float), draws=99)
    assert test.p_value > 0.1
    assert abs(test.gain) < 0.01


def test_invalid_arguments_raise():
    X, y, age = draw_cohort(0, 60)
    with pytest.raises(ValueError, match="permutations must be an integer"):
        evidence.permutation_test(PreVal(), X, y, permutations=0)
    with pytest.raises(ValueError, match="tests one target"):
        evidence.permutation_test(PreVal(), X, np.c_[y, ~y])
    with pytest.raises(ValueError, match=r"covariates cannot be fitted.*59 rows"):
        evidence.added_value(PreVal(), X, y, age[1:])
    with pytest.raises(ValueError, match="covariates has 100 terms for 60 rows"):
        evidence.added_value(PreVal(), X, y, X)


def draw_sites(site_count, site_size, effect, seed=0):
    """Sites differ in combined_loss X and the prevalence of y."""
    rng, sites = np.random.default_rng(seed), np.arange(site_count).repeat(site_size)
    y = rng.normal(size=site_count)[sites] + rng.logistic(size=len(sites)) > 0
    X = rng.normal(size=(len(y), 4)) + rng.normal(size=(site_count, 4))[sites]
    return X + effect * y[:, None], y, sites


def test_many_large_groups_can_be_permuted():
    X, y, sites = draw_sites(40, 75, 0.3)
    assert evidence.permutation_test(PreVal(), X, y, sites, 19).p_value == 0.05


def test_added_value_has_power_and_controls_type_one_error_with_three_sites():
    def compute_p_value(effect, seed):
        X, y, sites = draw_sites(3, 50, effect, seed)
        covariate = np.random.default_rng(seed + 100).normal(size=len(y)) + y
        return compute_added_p_value(X, y, covariate, sites, 99, seed)

    assert compute_p_value(1, 0) == 0.01
    assert np.mean([compute_p_value(0, seed) <= 0.05 for seed in range(30)]) <= 0.1
