"""Sketched leverages, against the exact ones of a float64 fit."""

import numpy as np
import pytest

from preval import PaperPreVal, PreVal
from preval._ridge.leverages import LeverageSketch
from tests.support import make_gaussian


@pytest.fixture
def sketch_widths(monkeypatch):
    widths, estimate = [], LeverageSketch.estimate

    def record_width(self, backend, Z):
        widths.append(len(self.matrix))
        return estimate(self, backend, Z)

    monkeypatch.setattr(LeverageSketch, "estimate", record_width)
    return widths


def fit_both_precisions(X, y, backend="numpy", **arguments):
    options = {"backend": backend, "refine": False, "calibration": "scale"}
    return [
        PreVal([1.0], dtype=d, **options).fit(X, y, **arguments) for d in ("float32", "float64")
    ]


def test_sketch_hardly_changes_the_estimates(backend, sketch_widths):
    X, y, X_test, _ = make_gaussian(8000, 260, 3)
    sketched, exact = fit_both_precisions(X, y, backend)
    assert sketch_widths
    assert sketched.loo_log_loss_ == pytest.approx(exact.loo_log_loss_, rel=2e-3)
    assert np.abs(sketched.loo_proba_ - exact.loo_proba_).mean() < 3e-3
    np.testing.assert_allclose(sketched.predict_proba(X_test), exact.predict_proba(X_test), 0, 3e-3)


@pytest.mark.parametrize("cause", ["rare columns", "weights"])
def test_high_leverages_are_exact(cause, backend, sketch_widths):
    X, y, *_ = make_gaussian(8000, 260, 3)
    weights = np.ones(len(y))
    if cause == "weights":
        weights[:20] = 40
    else:  # each of the first rows has a column almost to itself
        X[:, :20] *= 0.05
        X[:20, :20] += 9 * np.eye(20)
    sketched, exact = fit_both_precisions(X, y, backend, sample_weight=weights)
    assert sketch_widths
    np.testing.assert_allclose(sketched.loo_proba_[:20], exact.loo_proba_[:20], atol=5e-3)


def test_float64_and_the_paper_use_no_sketch(sketch_widths):
    X, y, *_ = make_gaussian(8000, 260, 3)
    PreVal(dtype="float64").fit(X, y), PaperPreVal().fit(X, y)
    assert not sketch_widths
