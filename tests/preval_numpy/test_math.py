"""The polynomial exp and log, against NumPy's."""

import numba
import numpy as np
import pytest

from preval_numpy._math import exp, log


@numba.njit
def apply_exp(values):
    return np.array([exp(value) for value in values])


@numba.njit
def apply_log(values):
    return np.array([log(value) for value in values])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_exp_is_accurate_above_its_cutoff(dtype):
    # Odd multiples of ln(2)/2 are where the range reduction switches, and the error peaks.
    x = np.r_[np.linspace(-36, 0, 50_001), -np.arange(103) * np.log(2) / 2, -1e-30].astype(dtype)
    actual, eps = apply_exp(x), np.finfo(dtype).eps
    assert actual.dtype == dtype
    errors = np.abs(actual / np.exp(x.astype(np.longdouble)) - 1)
    assert (errors < eps * (3 + np.abs(x))).all()  # x itself is only known to eps·|x|


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_exp_is_exact_at_zero_and_constant_below_its_cutoff(dtype):
    zero, at_cutoff, *below = apply_exp(np.array([0, -36, -37, -1e4, -1e30, -np.inf], dtype))
    assert zero == 1
    assert below == [at_cutoff] * 4


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_log_is_accurate_for_arguments_of_at_least_one(dtype):
    eps = np.finfo(dtype).eps
    reduction_boundaries = np.sqrt(2) * 2.0 ** np.arange(20)[:, None] * [1 - eps, 1, 1 + eps]
    x = np.r_[
        1 + eps * np.arange(50), np.geomspace(1, 1e7, 50_001), reduction_boundaries.ravel()
    ].astype(dtype)
    actual = apply_log(x)
    assert actual.dtype == dtype
    np.testing.assert_allclose(actual, np.log(x.astype(np.longdouble)), rtol=4 * eps, atol=0)
