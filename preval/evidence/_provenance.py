"""Detect that a model passed for its parameters was fitted on other data."""

import numpy as np

from preval._estimators.estimators import PreVal

_STD_TOLERANCE = 1e-4  # covers a cast to float32
_STRICT_DISTANCE, _LOSS_TOLERANCE = 0.1, 0.005  # cover rounding, row order and the backend
_LOOSE_DISTANCE = 0.8  # also covers another penalty, as other groups or another release can give


def is_fitted_on_other_data(model: PreVal, refitted: PreVal) -> bool:
    """Compare a model with a fit of its parameters to the given data, by stored attributes only.

    The terms' standard deviations identify X, unless they are all equal, as after standardization.
    The direction of the coefficients and the held-out loss identify y, and X in that case.
    """
    if not hasattr(model, "feature_std_"):
        return False
    std = refitted.feature_std_
    if model.coef_.shape != refitted.coef_.shape or not np.allclose(
        model.feature_std_, std, _STD_TOLERANCE, 1e-9 * std.max()
    ):
        return True
    varying = std[std > 1e-9 * std.max()]
    identifies_x = not np.allclose(varying, varying[:1], _STD_TOLERANCE, 0)
    first, second = (fit.coef_ * std for fit in (model, refitted))
    first, second = (coef / (np.linalg.norm(coef) or 1.0) for coef in (first, second))
    distance = np.linalg.norm(first - second)
    labels = getattr(model, "loo_labels_", refitted.loo_labels_)  # a saved model has none
    if identifies_x and np.array_equal(labels, refitted.loo_labels_):
        return bool(distance > _LOOSE_DISTANCE)
    loss_difference = abs(model.loo_log_loss_ - refitted.loo_log_loss_)
    return bool(distance > _STRICT_DISTANCE or loss_difference > _LOSS_TOLERANCE)
