"""The fit falls back to float64 only when float32 rounding error would be significant."""

import numpy as np
import pytest

from preval import PreVal
from tests.support import make_gaussian

ROW_COUNT = 6000


def make_ill_conditioned(cause):
    """Return X, y, a penalty and groups that are ill-conditioned in float32 due to `cause`."""
    X, y, *_ = make_gaussian(ROW_COUNT, 80, n_test=1)
    if cause == "near-duplicate columns":
        X[:, 1] = X[:, 0] + 1e-3 * X[:, 1]
        return X, y, ROW_COUNT / 40_000, None
    if cause == "column non-zero in one row":
        X[:, 0] = np.sqrt(ROW_COUNT) * (np.arange(ROW_COUNT) == 0)
        return X, y, ROW_COUNT / 1e6, None
    groups = np.arange(ROW_COUNT) % 3
    X[:, 0] *= groups == 0
    return X, y, ROW_COUNT / 40_000, groups


@pytest.mark.parametrize(
    "cause",
    ["near-duplicate columns", "column non-zero in one row", "column non-zero in one group"],
)
def test_significant_rounding_error_restarts_fit_in_float64(cause, monkeypatch):
    monkeypatch.setattr("preval._fit.outliers.measure_rows", lambda *_: None)
    X, y, penalty, groups = make_ill_conditioned(cause)
    assert PreVal(penalty).fit(X, y, groups=groups).loo_proba_.dtype == np.float64
    assert PreVal(ROW_COUNT / 100).fit(X, y, groups=groups).loo_proba_.dtype == np.float32
