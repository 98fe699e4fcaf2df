"""The register-tiled matrix products, whose edge tiles and thread chunks depend on every size."""

from contextlib import closing
from unittest.mock import patch

import numpy as np
import pytest

from preval_numpy import _threads, _tiles

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies


@hypothesis.settings(max_examples=150, deadline=None, derandomize=True, database=None)
@hypothesis.given(
    sizes=st.tuples(st.integers(1, 230), st.integers(1, 2500), st.integers(1, 700)),
    dtype=st.sampled_from(["f4", "f8"]),
    order=st.sampled_from("CF"),
    upper=st.booleans(),
    worker_count=st.integers(1, 7),
)
def test_products_are_exact_on_small_integers(sizes, dtype, order, upper, worker_count):
    (row_count, depth, width), rng = sizes, np.random.default_rng(0)
    A = rng.integers(-3, 4, (row_count, depth)).astype(dtype, order)
    B = A.T if upper else rng.integers(-3, 4, (depth, width)).astype(dtype, order)
    padded = np.ones((row_count + 2, B.shape[1] + 2), dtype)
    expected = padded.copy()
    expected[1:-1, 1:-1] -= 2 * (np.triu(A @ B) if upper else A @ B)

    with (
        patch.object(_threads, "MIN_WORK_PER_THREAD", 1),
        closing(_threads.ThreadPool(worker_count)) as threads,
    ):
        _tiles.add_product(A, B, padded[1:-1, 1:-1], threads, -2.0, upper)

    np.testing.assert_array_equal(padded, expected)
