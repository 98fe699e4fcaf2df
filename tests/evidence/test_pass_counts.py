"""Conjugate gradients read a slow source once if a copy fits in memory."""

import numpy as np
import pytest
from scipy import sparse

from preval import PreVal, evidence
from tests.support import assert_same_model, make_gaussian, measure_peak_bytes


class CountingStore:
    """Behaves as an HDF5 dataset, and counts the passes over it."""

    chunks = None

    def __init__(self, X):
        self._X, self.shape, self.dtype, self.pass_count = X, X.shape, X.dtype, 0.0

    def __getitem__(self, key):
        block = self._X[key].copy()
        self.pass_count += block.size / self._X.size
        return block


def test_permutation_test_computes_a_dask_array_a_few_times():
    da, (X, y, *_), reads = pytest.importorskip("dask.array"), make_gaussian(150, 11, 4), []
    lazy = da.from_array(X, (75, -1)).map_blocks(lambda x: reads.append(1) or x, meta=X[:0])
    actual, expected = (
        evidence.permutation_test(PreVal(solver="cg"), data, y, permutations=39)
        for data in (lazy, X)
    )
    np.testing.assert_allclose(actual.null, expected.null, atol=1e-6)
    assert len(reads) / 2 <= 8


def test_fit_reads_a_store_a_few_times(backend):
    X, y, *_ = make_gaussian(130, 170, 3)
    X[::9, 4], X[5] = np.nan, X[6]
    arguments = y, np.arange(130) % 4, np.arange(130) // 2
    store = CountingStore(X)
    actual, expected = (PreVal(solver="cg", backend=backend).fit(A, *arguments) for A in (store, X))
    assert_same_model(actual, expected, X, 1e-5)
    assert store.pass_count <= 7


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_shuffled_batches_are_cached_in_row_order(convert):
    (X, y, *_), rng, passes = make_gaussian(300, 9, 3), np.random.default_rng(0), []

    class Batches:
        def __iter__(self):
            passes.append(1)
            return ((convert(X[rows]), y[rows]) for rows in np.split(rng.permutation(300), 4))

    model = PreVal(solver="cg", refine=False)
    assert_same_model(model.fit_batches(Batches()), PreVal(**model.get_params()).fit(X, y), X, 1e-4)
    assert len(passes) <= 6


@pytest.mark.parametrize(("memory_ratio", "is_cached"), [(4.1, True), (1.5, False)])
def test_the_cache_stays_within_max_memory(memory_ratio, is_cached):
    X, y, *_ = make_gaussian(400, 3000, separation=6, n_test=1)
    model, store = PreVal(solver="cg", max_memory=memory_ratio * X.nbytes), CountingStore(X)
    assert measure_peak_bytes(lambda: model.fit(store, y)) < model.max_memory
    assert (store.pass_count / 2 <= 4) == is_cached
