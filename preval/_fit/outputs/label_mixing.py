"""Regress each label on the others' held-out log-odds, as class mixing does for classes.

Related labels share directions, which a common one has learned better than a rare one could. A
tight prior makes this nearly harmless where labels are unrelated. Folds cannot test it, because
each fold's held-out log-odds were fitted to the other fold's labels.
"""

import numpy as np
from scipy.linalg import eigh

from preval._fit.losses import MAX_LOSS
from preval._optimize.lbfgs import minimize_lbfgs
from preval._utils.types import Device, Host
from preval.backend import Backend

_DEVIATION = 0.06  # of the prior on the weight of each standardized input
_TOLERANCE, _MAX_EVALUATIONS = 2e-5, 8
_CONSTANT_INPUT = 5.0  # an input of this size gives the intercepts a wide prior
_UNKNOWN_LOGIT = -1e4  # at which a label of 0 has no loss and no gradient


def mask_unknown_labels(backend: Backend, logits: Host, labels: Host) -> tuple[Device, Device]:
    """Return both for the sigmoid kernels. A label of −1, or a logit of NaN, has no effect."""
    is_known = (labels >= 0) & (logits == logits)
    logits = np.where(is_known, logits.clip(-MAX_LOSS, MAX_LOSS), _UNKNOWN_LOGIT)
    return backend.to_device(logits), backend.to_device((is_known & (labels > 0)).view(np.uint8))


def fit_label_mixing(
    backend: Backend, inputs: Host, logits: Host, labels: Host, weights: Host, size: float
) -> Host:
    """Return (labels, inputs + 1): weights on the inputs and then an intercept, for each label.

    The arrays have a column for each row, and there are ``size`` observations.
    """
    xp, dtype, count = backend.xp, logits.dtype, len(logits)

    def upload(values: Host) -> Device:
        return backend.to_device(values.astype(dtype))

    weights, inputs = weights / weights.sum(), inputs.clip(-MAX_LOSS, MAX_LOSS)
    means = np.einsum("kn,n->k", inputs, weights)
    centered, gram = upload(inputs) - upload(means)[:, None], xp.zeros((len(inputs),) * 2, dtype)
    backend.add_gram(gram, centered * upload(np.sqrt(weights)))
    covariance = backend.to_host(gram).astype(float)
    scales = np.maximum(covariance.diagonal(), 1e-4) ** -0.5
    # In the inputs' principal directions, each label's Hessian is close to diagonal.
    variances, directions = eigh(covariance * np.outer(scales, scales), lower=False)
    basis, constant = directions.T * scales, xp.ones((1, len(weights)), dtype) * _CONSTANT_INPUT
    rotated = xp.concatenate([backend.multiply(upload(basis), centered), constant])
    logits, labels = mask_unknown_labels(backend, logits, labels)
    weights = upload(weights)
    identity, precision = np.tile([1.0, 0, 0, 1], (count, 1)), 1 / (_DEVIATION**2 * size)
    curvatures = backend.sigmoid_derivatives(logits, labels, weights, np.arange(count), identity)[
        :, 5
    ]
    variances = np.append(variances.clip(0), _CONSTANT_INPUT**2)
    units = upload((np.outer(curvatures, variances) + precision) ** -0.5)

    def evaluate(steps: Device, targets: Host) -> tuple[Device, Device]:
        own = slice(None) if len(targets) == count else backend.to_device(targets)
        changes = steps * units[own]
        residuals = backend.multiply(changes, rotated)
        residuals += logits[own]
        losses = backend.to_device(backend.sigmoid_residuals(residuals, labels[own], weights))
        gradients = backend.multiply(residuals, rotated.T) + precision * changes
        return losses + precision / 2 * backend.squared_norms(changes), gradients * units[own]

    steps, _ = minimize_lbfgs(
        backend, evaluate, units * 0, np.full(count, _TOLERANCE), _MAX_EVALUATIONS
    )
    changes = backend.to_host(steps * units).astype(float)
    coefficients = np.einsum("kd,di->ki", changes[:, :-1], basis)
    intercepts = changes[:, -1] * _CONSTANT_INPUT - (coefficients * means).sum(axis=1)
    return np.column_stack([coefficients, intercepts])
