"""Quick, seeded runs of the simulations in ``asv_bench/guarantees.py``."""

import numpy as np
import pytest

from asv_bench.benchmarks.simulations import (
    Population,
    even,
    interval_trial,
    p_value_trial,
    set_trial,
)
from preval import PreVal, evidence

POPULATIONS = [
    Population(60, 100, 3),
    Population(200, 5, 2, (0.85, 0.15)),
    Population(120, 60, 3, even(3), group_size=3),
    Population(120, 10, 2, group_size=10, are_groups_mixed=True),
]


def test_intervals_cover_and_are_not_wide():
    trials = np.array(
        [interval_trial(population, seed) for population in POPULATIONS for seed in range(25)]
    )
    value, low, high, truth = trials.T
    assert ((low <= truth) & (truth <= high)).mean(axis=1).min() >= 0.89
    assert ((high - low).mean(axis=1) < 1.6 * 4 * (value - truth).std(axis=1)).all()


def test_both_tests_control_type_one_error_and_have_power():
    def compute_rejection_rates(strength, seed_count):
        scaled = [
            population._replace(separation=strength * population.separation)
            for population in POPULATIONS
        ]
        trials = [
            p_value_trial(population, seed, 39)
            for population in scaled
            for seed in range(seed_count)
        ]
        return (np.array(trials) <= 0.05).mean(axis=0)

    np.testing.assert_allclose(compute_rejection_rates(0, 100), 0.05, atol=0.028)
    assert compute_rejection_rates(1, 10).min() > 0.8


@pytest.mark.parametrize("population", POPULATIONS, ids=str)
def test_sets_cover_each_class_and_are_no_larger_than_split_conformal(population):
    trials = [set_trial(population, seed) for seed in range(40)]
    size, split_size, coverage, *by_class = np.mean(trials, axis=0)
    assert 0.88 <= coverage <= 0.94
    assert min(by_class) >= 0.85
    assert size <= split_size


@pytest.mark.parametrize("options", [{}, {"max_features": 5}])
def test_auc_of_noise_is_unbiased(options):
    rng, y = np.random.default_rng(0), np.arange(45) % 3 == 0
    aucs = [
        evidence.evaluate(PreVal(**options), rng.normal(size=(45, 200)), y, folds=5).auc.value
        for _ in range(40)
    ]
    assert np.mean(aucs) == pytest.approx(0.5, abs=0.05)
