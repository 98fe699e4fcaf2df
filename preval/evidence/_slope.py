"""The calibration slope: the logit scale that maximizes the held-out likelihood."""

import numpy as np
from scipy.optimize import minimize

from preval._utils.softmax import normalize, shift_to_zero, sigmoid_losses
from preval._utils.types import Host
from preval.evidence._metrics import Predictions, compute_log_losses

_MAX_ENTRIES = 1 << 21  # a subsample of this size estimates one slope accurately
_PSEUDOCOUNT = 0.1  # label smoothing, in rows: keeps the slope finite on separable data


def compute_calibration_slope(predictions: Predictions, rng: np.random.Generator) -> float:
    """Fit slope · logits + one intercept for each class, by maximum likelihood."""
    if (size := predictions.proba.size) > _MAX_ENTRIES:
        predictions = predictions.select_rows(
            rng.random(len(predictions.weights)) < _MAX_ENTRIES / size
        )
    (n, k), is_multilabel = predictions.proba.shape, predictions.labels.ndim == 2
    indicators, weights = map(
        np.array, zip(*map(predictions.binarize_labels, range(k)), strict=True)
    )
    weights = weights / predictions.weights.sum()
    totals = weights.sum(axis=1, keepdims=True).clip(1e-300)
    base_rates = (indicators * weights).sum(axis=1, keepdims=True) / totals
    targets = indicators + (base_rates - indicators) * _PSEUDOCOUNT / (n + _PSEUDOCOUNT)
    logits = -compute_log_losses(predictions.proba.T)
    logits -= -compute_log_losses(1 - predictions.proba.T) if is_multilabel else logits.mean(axis=0)
    means = (logits * weights).sum(axis=1, keepdims=True) / totals
    logits -= means
    if not (logit_std := float(np.sqrt((logits**2 * weights).sum() / k))) > 1e-9:
        return np.nan

    def compute_loss_and_gradient(parameters: Host) -> tuple[float, Host]:
        fitted = logits * (parameters[0] / logit_std) + parameters[1:, None]
        if is_multilabel:
            losses, proba = sigmoid_losses(np, fitted, targets)
        else:
            proba, total = normalize(np, shift_to_zero(fitted).copy())
            losses = targets * (np.log(total) - fitted)
        residuals = (proba - targets) * weights
        gradient = np.append((residuals * logits).sum() / logit_std, residuals.sum(axis=1))
        return float((losses * weights).sum()), gradient

    initial = np.append(logit_std, means)
    result = minimize(compute_loss_and_gradient, initial, jac=True, method="L-BFGS-B", tol=1e-10)
    return float(result.x[0] / logit_std)
