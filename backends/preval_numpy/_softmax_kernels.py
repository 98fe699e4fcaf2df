"""The fused softmax log-loss. Inner loops run over a tile's rows, so they vectorize for any k."""

import numpy as np

from preval._utils.types import Host
from preval_numpy._jit import cast_like, helper, kernel, slice_row, slice_vector
from preval_numpy._math import exp, log


def allocate_scratch(scores: Host) -> Host:
    """Return a cache-sized buffer for a tile's k exponentials and 3 accumulators."""
    k = len(scores)
    return np.empty((k + 3, min(max(1024 // k, 4), 32) * 16), scores.dtype)


@helper
def _exponentiate_tile(
    scores: Host,
    scale: float,
    intercepts: Host,
    labels: Host,
    weights: Host,
    floor: Host,
    label_mass: float,
    scratch: Host,
    tile_start: int,
    size: int,
) -> float:
    """Return a tile's loss. Write 1/Σ to ``scratch[0]``, exp(logit − max) to ``scratch[3:]``."""
    total, max_logit = slice_row(scratch, 0, 0, size), slice_row(scratch, 1, 0, size)
    target_logit = slice_row(scratch, 2, 0, size)
    tile_labels = slice_vector(labels, tile_start, size)
    factor, mass = cast_like(scores, scale), cast_like(scores, label_mass)
    for i in range(size):
        total[i], max_logit[i], target_logit[i] = 0, -np.inf, 0
    for j in range(scores.shape[0]):
        row, intercept = slice_row(scores, j, tile_start, size), cast_like(scores, intercepts[j])
        for i in range(size):
            logit = factor * row[i] + intercept
            max_logit[i] = logit if logit > max_logit[i] else max_logit[i]
    for j in range(scores.shape[0]):
        row, intercept = slice_row(scores, j, tile_start, size), cast_like(scores, intercepts[j])
        exponentials = slice_row(scratch, j + 3, 0, size)
        class_floor = cast_like(scores, floor[j])
        label = cast_like(labels, j)
        for i in range(size):
            logit = factor * row[i] + intercept - max_logit[i]
            target_logit[i] += (
                mass + class_floor if tile_labels[i] == label else class_floor
            ) * logit
            exponentials[i] = exp(logit)
            total[i] += exponentials[i]
    loss, row_weights = 0.0, slice_vector(weights, tile_start, size)
    for i in range(size):
        loss += row_weights[i] * (log(total[i]) - target_logit[i])
        total[i] = cast_like(scores, 1) / total[i]
    return loss


@helper
def compute_tile_residuals(
    logits: Host,
    intercepts: Host,
    labels: Host,
    weights: Host,
    floor: Host,
    label_mass: float,
    scratch: Host,
    tile_start: int,
    size: int,
) -> float:
    """Return a tile's loss, and overwrite its logits with the gradient."""
    loss = _exponentiate_tile(
        logits, 1.0, intercepts, labels, weights, floor, label_mass, scratch, tile_start, size
    )
    inverse, mass = slice_row(scratch, 0, 0, size), cast_like(logits, label_mass)
    tile_labels = slice_vector(labels, tile_start, size)
    row_weights = slice_vector(weights, tile_start, size)
    for j in range(logits.shape[0]):
        exponentials = slice_row(scratch, j + 3, 0, size)
        row = slice_row(logits, j, tile_start, size)
        class_floor = cast_like(logits, floor[j])
        label = cast_like(labels, j)
        for i in range(size):
            target = mass + class_floor if tile_labels[i] == label else class_floor
            row[i] = row_weights[i] * (exponentials[i] * inverse[i] - target)
    return loss


@kernel
def compute_residuals(
    logits: Host,
    intercepts: Host,
    labels: Host,
    weights: Host,
    floor: Host,
    label_mass: float,
    scratch: Host,
    start: int,
    stop: int,
) -> float:
    loss = 0.0
    for tile_start in range(start, stop, scratch.shape[1]):
        size = min(scratch.shape[1], stop - tile_start)
        loss += compute_tile_residuals(
            logits, intercepts, labels, weights, floor, label_mass, scratch, tile_start, size
        )
    return loss


@kernel
def compute_derivatives(
    scores: Host,
    scale: float,
    intercepts: Host,
    labels: Host,
    weights: Host,
    floor: Host,
    label_mass: float,
    scaled_proba: Host,
    sums: Host,
    scratch: Host,
    start: int,
    stop: int,
) -> float:
    """Return the loss, add to the ``sums`` of ``assemble``, and write √w·p to ``scaled_proba``."""
    loss, mass, zero = 0.0, cast_like(scores, label_mass), cast_like(scores, 0)
    for tile_start in range(start, stop, scratch.shape[1]):
        size = min(scratch.shape[1], stop - tile_start)
        loss += _exponentiate_tile(
            scores, scale, intercepts, labels, weights, floor, label_mass, scratch, tile_start, size
        )
        inverse, mean = slice_row(scratch, 0, 0, size), slice_row(scratch, 1, 0, size)
        sqrt_weights = slice_row(scratch, 2, 0, size)
        tile_labels = slice_vector(labels, tile_start, size)
        row_weights = slice_vector(weights, tile_start, size)
        for i in range(size):
            mean[i], sqrt_weights[i] = 0, np.sqrt(row_weights[i])
        for j in range(scores.shape[0]):
            row = slice_row(scores, j, tile_start, size)
            exponentials = slice_row(scratch, j + 3, 0, size)
            for i in range(size):
                mean[i] += exponentials[i] * inverse[i] * row[i]
        for j in range(scores.shape[0]):
            row = slice_row(scores, j, tile_start, size)
            exponentials = slice_row(scratch, j + 3, 0, size)
            out = slice_row(scaled_proba, j, tile_start, size)
            class_floor = cast_like(scores, floor[j])
            label = cast_like(labels, j)
            intercept_gradient = scale_gradient = cross_hessian = scale_hessian = zero
            for i in range(size):
                proba, deviation = exponentials[i] * inverse[i], row[i] - mean[i]
                residual = row_weights[i] * (
                    proba - (mass + class_floor if tile_labels[i] == label else class_floor)
                )
                intercept_gradient += residual
                scale_gradient += residual * row[i]
                cross_hessian += row_weights[i] * proba * deviation
                scale_hessian += row_weights[i] * proba * deviation * deviation
                out[i] = proba * sqrt_weights[i]
            sums[0, j] += intercept_gradient
            sums[1, j] += scale_gradient
            sums[2, j] += cross_hessian
            sums[3, j] += scale_hessian
    return loss
