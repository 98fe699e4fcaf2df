"""Blocks of an in-memory X that run on several threads."""

import threading
from operator import add

import numpy as np
import pytest
from scipy import sparse

from preval import PreVal
from preval._inputs.options import check_options
from preval._runtime.runtime import open_runtime
from preval._sources.arrays import ArraySource
from preval._sources.blocks import Rows
from preval_numpy import NumpyBackend
from preval_numpy._blas_threads import find_blas_libraries
from tests.support import assert_same_model, make_gaussian, make_skewed

pytestmark = pytest.mark.skipif(not find_blas_libraries(), reason="needs threadpoolctl")


class SmallBlocks(NumpyBackend):
    block_bytes = 40_000


def create_model(n_jobs, **options):
    return PreVal(backend=SmallBlocks(), n_jobs=n_jobs, dtype="float64", **options)


def make_problem(kind):
    X, y, X_test, _ = make_gaussian(80, 900, 3) if "wide" in kind else make_skewed(2500, 20)
    rng, arguments = np.random.default_rng(0), {}
    if "missing" in kind:
        X[(rng.random(X.shape) < 0.4) & (y == 0)[:, None] & (np.arange(X.shape[1]) < 5)] = np.nan
    if "sparse" in kind:
        X = sparse.csr_array(X * (rng.random(X.shape) < 0.3))
    if "groups" in kind:
        arguments["groups"] = rng.integers(0, 4 if "large" in kind else 500, len(y))
    if "weights" in kind:
        arguments["sample_weight"] = rng.integers(0, 3, len(y))
    return X, np.eye(3)[y] if "matrix" in kind else y, X_test, arguments


@pytest.mark.parametrize(
    "kind",
    ["tall", "wide", "missing", "wide missing", "sparse", "wide sparse", "groups", "large groups",
     "weights", "label matrix"],
)  # fmt: skip
def test_model_does_not_depend_on_the_thread_count(kind):
    X, y, X_test, arguments = make_problem(kind)
    expected = create_model(1).fit(X, y, **arguments)
    for n_jobs in (3, 16):
        model = create_model(n_jobs).fit(X, y, **arguments)
        assert_same_model(model, expected, X_test)
        np.testing.assert_allclose(model.loo_proba_, expected.loo_proba_, atol=1e-7)
    np.testing.assert_array_equal(create_model(16).fit(X, y, **arguments).coef_, model.coef_)


@pytest.mark.parametrize(("max_memory", "expected_workers"), [(None, 5), (1e9, 1)])
def test_workers_take_consecutive_blocks_at_once(max_memory, expected_workers):
    X, barrier = np.zeros((1000, 3)), threading.Barrier(expected_workers, timeout=60)

    def list_rows(blocks):
        barrier.wait()
        return [np.concatenate([rows.index for _, rows in blocks])]

    options = check_options(PreVal(n_jobs=5, max_memory=max_memory).get_params())
    with open_runtime(options, X) as runtime:
        rows = Rows(np.arange(1000), np.ones(1000))
        parts = ArraySource(X, runtime).reduce_rows(list_rows, add, rows, 100)
    assert len(parts) == expected_workers
    np.testing.assert_array_equal(np.concatenate(parts), rows.index)


def test_error_names_the_first_bad_row():
    X, y, *_ = make_gaussian(4000, 20)
    X[[1500, 3900], 2] = np.inf
    with pytest.raises(ValueError, match=r"1,?500"):
        create_model(4).fit(X, y)
