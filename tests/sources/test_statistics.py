"""The column moments that the first pass over X merges from its blocks."""

import numpy as np
import pytest
from scipy import sparse, stats

from preval._inputs.options import Options
from preval._runtime.runtime import open_runtime
from preval._sources.arrays import ArraySource
from preval._sources.statistics import compute_statistics


@pytest.mark.parametrize("shape", [(20_000, 7), (30, 4000)])
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_moments_merged_from_blocks_are_exact(backend, shape, container):
    rng = np.random.default_rng(0)
    X = np.sort(rng.lognormal(size=shape), axis=0) + 1e4  # so that the blocks' means differ
    counts = rng.integers(3, size=len(X))
    with open_runtime(Options(backend=backend, max_memory=1e6), X) as runtime:
        columns = compute_statistics(ArraySource(container(X)), counts * 1.0, runtime).columns
    repeated = X.repeat(counts, axis=0)
    expected = repeated.mean(axis=0), repeated.var(axis=0), stats.kurtosis(repeated, fisher=False)
    np.testing.assert_allclose(columns, expected, rtol=1e-8)
