"""BLAS products that are split among the fit's threads, and the limits on BLAS's own threads."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest.mock import patch

import numpy as np
import pytest

from preval import PreVal
from preval_numpy import _blas_panels, _threads
from preval_numpy._blas_threads import find_blas_libraries, limit_blas_threads
from tests.support import make_gaussian, run_python

hypothesis = pytest.importorskip("hypothesis")
threadpoolctl = pytest.importorskip("threadpoolctl", "3.0")
st = hypothesis.strategies


def read_blas_counts():
    return {library.get_num_threads() for library in find_blas_libraries()}


@pytest.fixture
def three_blas_threads():
    if not find_blas_libraries():
        pytest.skip("threadpoolctl cannot control this BLAS")
    with threadpoolctl.threadpool_limits(3):
        yield


@hypothesis.settings(max_examples=60, deadline=None, derandomize=True, database=None)
@hypothesis.given(
    sizes=st.tuples(st.integers(1, 600), st.integers(1, 500), st.integers(1, 100)),
    dtype=st.sampled_from(["f4", "f8"]),
    order=st.sampled_from("CF"),
    transpose=st.booleans(),
    thread_count=st.sampled_from([1, 2, 3, 16]),
)
@hypothesis.example(sizes=(531, 200, 3), dtype="f4", order="C", transpose=False, thread_count=3)
def test_products_are_exact_on_small_integers(sizes, dtype, order, transpose, thread_count):
    (row_count, depth, width), rng = sizes, np.random.default_rng(0)
    A = rng.integers(-3, 4, (row_count, depth)).astype(dtype, order)
    B = rng.integers(-3, 4, (depth, width)).astype(dtype, order)
    U = np.triu(rng.integers(-3, 4, (depth, depth))).astype(dtype)
    gram, triangular_product = np.ones((row_count, row_count), dtype), A.copy(order)

    with (
        patch.object(_threads, "MIN_WORK_PER_THREAD", 1),
        closing(_threads.ThreadPool(thread_count, controls_blas=True)) as threads,
    ):
        product = _blas_panels.multiply(A, B, threads)
        _blas_panels.add_gram(gram, A, -2.0, threads)
        _blas_panels.multiply_triangular(triangular_product, U, transpose, threads)

    np.testing.assert_array_equal(product, A @ B)
    np.testing.assert_array_equal(gram, 1 - 2 * np.triu(A @ A.T))
    np.testing.assert_array_equal(triangular_product, A @ (U.T if transpose else U))


@pytest.mark.usefixtures("three_blas_threads")
@pytest.mark.parametrize(("n_jobs", "expected"), [(1, 1), (2, 2), (8, 3)])
def test_n_jobs_bounds_blas_during_the_fit(n_jobs, expected):
    X, y, *_ = make_gaussian(200, 5)
    counts = []

    class Batches:
        def __iter__(self):
            counts.append(read_blas_counts())
            yield X, y

    PreVal(n_jobs=n_jobs).fit_batches(Batches())
    assert counts[-1] == {expected}
    assert read_blas_counts() == {3}


@pytest.mark.usefixtures("three_blas_threads")
def test_overlapping_limits_restore_the_original_count():
    first, second = limit_blas_threads(1), limit_blas_threads(2)
    first.__enter__(), second.__enter__()
    assert read_blas_counts() == {1}
    first.__exit__(None, None, None)
    assert read_blas_counts() == {2}
    second.__exit__(None, None, None)
    assert read_blas_counts() == {3}


@pytest.mark.usefixtures("three_blas_threads")
def test_concurrent_and_failed_fits_restore_the_original_count():
    X, y, *_ = make_gaussian(300, 2000)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda n_jobs: PreVal(n_jobs=n_jobs).fit(X, y), [1, 2, 4] * 2))
    X[7, 3] = np.inf
    with pytest.raises(ValueError, match="inf"):
        PreVal(n_jobs=1).fit(X, y)
    assert read_blas_counts() == {3}


def test_fit_without_threadpoolctl_gives_the_same_model(tmp_path):
    code = f"""
import sys
sys.modules["threadpoolctl"] = None
import numpy as np
from preval import PreVal
X = np.random.default_rng(0).normal(size=(9000, 200))
np.save(r"{tmp_path}/coef.npy", PreVal(n_jobs=3).fit(X, X[:, :9].sum(axis=1) > X[:, 9] ** 3).coef_)
"""
    run_python(code)
    X = np.random.default_rng(0).normal(size=(9000, 200))
    expected = PreVal(n_jobs=3).fit(X, X[:, :9].sum(axis=1) > X[:, 9] ** 3).coef_
    np.testing.assert_allclose(np.load(tmp_path / "coef.npy"), expected, atol=1e-3)
