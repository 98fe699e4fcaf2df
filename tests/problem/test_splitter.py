"""Stratified samples and folds."""

import numpy as np

from preval._problem.splitter import Splitter
from preval.backend import get_backend


def test_sample_oversamples_rare_strata_and_preserves_stratum_weights():
    rng = np.random.default_rng(0)
    strata, weights = rng.choice(3, 20_000, p=[0.9, 0.09, 0.01]), rng.uniform(0.5, 2, 20_000)
    hashes = rng.integers(2**64, size=20_000, dtype=np.uint64)
    sample = Splitter(strata, rng.normal(size=20_000), hashes, 0.0, get_backend("numpy")).sample(
        weights, 600
    )
    assert abs(np.count_nonzero(sample) - 600) <= 1
    assert np.count_nonzero(sample[strata == 2]) > 90
    np.testing.assert_allclose(np.bincount(strata, sample), np.bincount(strata, weights), rtol=0.02)


def test_folds_are_balanced_in_each_stratum_and_nested():
    rng = np.random.default_rng(0)
    strata, hashes = (
        rng.choice(3, 500, p=[0.8, 0.17, 0.03]),
        rng.integers(2**64, size=500, dtype="u8"),
    )
    splitter = Splitter(strata, rng.normal(size=500), hashes, 0.0, get_backend("numpy"))
    folds = splitter.assign_folds(4)
    assert np.ptp(np.bincount(4 * strata + folds).reshape(3, 4), axis=1).max() <= 1
    np.testing.assert_array_equal(folds % 2, splitter.assign_folds(2))
