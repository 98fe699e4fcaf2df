"""The binary log-loss, with one row per target. Each call processes targets ``start:stop``."""

from preval._utils.types import Host
from preval_numpy._jit import cast_like, kernel, slice_row, slice_vector
from preval_numpy._math import exp, log

_TILE_SIZE = 2048  # float32 terms per partial sum, to bound the rounding error


@kernel
def compute_residuals(
    logits: Host, indicators: Host, weights: Host, losses: Host, start: int, stop: int
) -> None:
    n, zero, one = logits.shape[1], cast_like(logits, 0), cast_like(logits, 1)
    for j in range(start, stop):
        losses[j] = 0
        for tile_start in range(0, n, _TILE_SIZE):
            size, loss = min(_TILE_SIZE, n - tile_start), zero
            row = slice_row(logits, j, tile_start, size)
            tile_indicators = slice_row(indicators, j, tile_start, size)
            row_weights = slice_vector(weights, tile_start, size)
            for i in range(size):
                logit, target = row[i], cast_like(logits, tile_indicators[i])
                exp_negative = exp(-abs(logit))
                loss += row_weights[i] * (
                    log(one + exp_negative) + logit * ((one if logit > 0 else zero) - target)
                )
                row[i] = row_weights[i] * (
                    (exp_negative if logit < 0 else one) / (one + exp_negative) - target
                )
            losses[j] += loss


@kernel
def compute_derivatives(
    scores: Host,
    indicators: Host,
    weights: Host,
    target_indices: Host,
    parameters: Host,
    sums: Host,
    start: int,
    stop: int,
) -> None:
    n, zero, one = scores.shape[1], cast_like(scores, 0), cast_like(scores, 1)
    for j in range(start, stop):
        a, b = cast_like(scores, parameters[j, 0]), cast_like(scores, parameters[j, 1])
        floor, label_mass = cast_like(scores, parameters[j, 2]), cast_like(scores, parameters[j, 3])
        for tile_start in range(0, n, _TILE_SIZE):
            size = min(_TILE_SIZE, n - tile_start)
            row = slice_row(scores, target_indices[j], tile_start, size)
            tile_indicators = slice_row(indicators, target_indices[j], tile_start, size)
            row_weights = slice_vector(weights, tile_start, size)
            loss = gradient_a = gradient_b = hessian_aa = hessian_ab = hessian_bb = zero
            for i in range(size):
                score, weight = row[i], row_weights[i]
                logit = a * score + b
                target = floor + label_mass * cast_like(scores, tile_indicators[i])
                exp_negative = exp(-abs(logit))
                inverse = one / (one + exp_negative)
                loss += weight * (
                    log(one + exp_negative) + logit * ((one if logit > 0 else zero) - target)
                )
                residual = weight * ((exp_negative if logit < 0 else one) * inverse - target)
                curvature = weight * exp_negative * inverse * inverse
                gradient_a += residual * score
                gradient_b += residual
                hessian_aa += curvature * score * score
                hessian_ab += curvature * score
                hessian_bb += curvature
            sums[j, 0] += loss
            sums[j, 1] += gradient_a
            sums[j, 2] += gradient_b
            sums[j, 3] += hessian_aa
            sums[j, 4] += hessian_ab
            sums[j, 5] += hessian_bb
