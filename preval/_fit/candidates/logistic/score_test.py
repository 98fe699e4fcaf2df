"""Test whether a logistic fit could beat the current model, at the cost of one gradient.

If the ridge model is correct, as it is for Gaussian classes, the gradient of the log-loss there is
only noise. Least squares has already fitted the part of that noise which its own residuals share.
A gradient that is longer than the rest explains shows a bias, as in Hausman's test.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from operator import iadd

import numpy as np

from preval._fit.calibration import clip_scores
from preval._fit.context import Model, RidgeFit
from preval._fit.losses import LOSS_FLOOR, center_outputs
from preval._fit.penalty.selection_bias import is_signal_weak
from preval._fit.stacking import select_targets
from preval._problem.scaling import Scaler
from preval._problem.splitter import SearchSample
from preval._ridge.factor import multiply_factor
from preval._ridge.leverages import LeverageSketch
from preval._sources.blocks import RowBlock
from preval._sources.sizing import compute_block_length
from preval._utils.types import Device, Host

_MIN_GAIN = 0.012  # of the loss: Gaussian classes can show nearly this, and gain nothing
_NOISE_MARGIN = 1.2  # the noise's length is only known roughly
# A sample decides if its standard error is under this fraction of the loss, or at this z-score.
_MAX_SAMPLE_ERROR, _DECISIVE_Z = 0.006, 2.5
_MAX_UNTESTED_PRODUCTS = 2e6  # for each pass over the rows
# Ridge's degrees of freedom give the gain under its own penalty. Counting every column allows for a
# weaker one, but passes more false positives, which are slow on larger data.
_MAX_LENIENT_ENTRIES = 5e6
_SEPARATED_FRACTION = 0.5  # of the base rate's loss


def screen_targets(ridge: RidgeFit, model: Model, losses: Host) -> Host:
    """Return the positions of the targets that are worth refining. ``losses`` include the floor."""
    is_selected = _is_test_skipped(ridge, losses - LOSS_FLOOR)
    if len(tested := np.flatnonzero(~is_selected)):
        is_selected[tested] = _test_targets(ridge, model, tested, losses[tested])
    return np.flatnonzero(is_selected & (model.score_slopes > 0))


def _is_test_skipped(ridge: RidgeFit, losses: Host) -> Host:
    """Return where refinement is cheap, and the test would lack power.

    It is a local approximation, which fails where two classes are well separated, or more mask each
    other. On a weak signal, refinement would often win by chance.
    """
    design = ridge.problem.design
    k = ridge.targets.class_count
    entropies = ridge.targets.entropies
    is_cheap = len(design.distinct) * design.source.shape[1] * k <= _MAX_UNTESTED_PRODUCTS
    lacks_power = (k > 2) | (losses < _SEPARATED_FRACTION * entropies)
    return np.asarray(is_cheap & lacks_power & ~is_signal_weak(losses, entropies, ridge.holdout))


def _test_targets(ridge: RidgeFit, model: Model, targets: Host, losses: Host) -> Host:
    """Use the rows of the λ search, which are in memory. Read X only where they are indecisive."""
    assert ridge.inverse is not None
    sample, design = ridge.inverse.sample, ridge.problem.design
    is_large = len(design.distinct) * design.varying_columns > _MAX_LENIENT_ENTRIES
    freedom = ridge.inverse.degrees_of_freedom if is_large else design.varying_columns
    coefficient_count = (ridge.targets.class_count - 1) * freedom
    gain_units = coefficient_count / (2 * ridge.holdout.size * losses)
    is_undecided, passes = np.ones(len(targets), bool), np.zeros(len(targets), bool)
    is_complete = sample is not None and len(sample.rows) == len(design.distinct)
    # A sample would separate the cells of a table of counts, whose residuals cancel.
    is_usable = is_complete or ridge.holdout.observations is None
    if sample is not None and is_usable and ridge.sample_weights is None:
        surplus = _compute_excess(ridge, model, targets, sample) * gain_units - _MIN_GAIN
        errors = (not is_complete) * (coefficient_count / 2) ** 0.5 / (len(sample.rows) * losses)
        passes = surplus > errors
        is_undecided = (errors >= _MAX_SAMPLE_ERROR) & (np.abs(surplus) <= _DECISIVE_Z * errors)
    if is_undecided.any():
        sample = SearchSample(design.source, ridge.rows, ridge.rows.index)
        excess = _compute_excess(ridge, model, targets[is_undecided], sample)
        passes[is_undecided] = excess * gain_units[is_undecided] > _MIN_GAIN
    return passes


def _compute_excess(ridge: RidgeFit, model: Model, targets: Host, sample: SearchSample) -> Host:
    """Return how far each gradient's squared length exceeds that of noise.

    The unit is the squared length that noise would have if none of it had been fitted.
    """
    assert ridge.inverse is not None
    runtime, design, U = ridge.context.runtime, ridge.problem.design, ridge.inverse.U
    residuals, noise, correlations = _compute_residuals(ridge, model, targets, sample)
    noise *= ridge.inverse.degrees_of_freedom / len(design.distinct)
    is_sampled = len(sample.rows) < len(design.distinct)
    task = partial(_sum_gradients, ridge.scaler, U if is_sampled else None, ridge.inverse.sketch)
    residuals = runtime.backend.to_device(residuals.reshape(-1, len(sample.rows)))
    rows = replace(sample.rows, groups=None, residuals=residuals.T)
    length = compute_block_length(runtime, design.source, len(U), len(residuals), is_for_gram=False)
    runtime.progress.set_stage("test of refinement")
    sums = sample.source.reduce_rows(task, iadd, rows, length)

    # Remove the part of the gradient that some penalty on the coefficients would balance.
    backend, coefficients = runtime.backend, center_outputs(model.coefficients[targets])
    shrinkage = (coefficients * ridge.penalty.get_factors(design.scaling)).astype(U.dtype)
    both = backend.xp.concatenate([sums[:, :-1], backend.to_device(shrinkage.reshape(-1, len(U)))])
    both = backend.to_host(multiply_factor(backend, both, U)).reshape(2, len(targets), -1)
    (lengths, products), (_, norms) = np.einsum("atd,btd->abt", both, both, dtype=float)
    lengths = lengths - np.minimum(products, 0) ** 2 / np.maximum(norms, 1e-300)
    if is_sampled:  # a sample inflates the rows' products with themselves, but not with each other
        lengths += noise - backend.to_host(sums[:, -1]).reshape(len(targets), -1).sum(axis=1)
    excess = lengths / np.maximum(noise, 1e-300) - _NOISE_MARGIN * (1 - correlations)
    return np.where(noise > 0, excess, 0)


def _compute_residuals(
    ridge: RidgeFit, model: Model, targets: Host, sample: SearchSample
) -> tuple[Device, Host, Host]:
    """Return the probabilities' held-out residuals, and their squared norm with squared weights.

    Also return their squared correlation with the residuals of least squares.
    """
    positions, weights = ridge.find_positions(sample.row_indices), sample.rows.weights
    loss = ridge.build_loss(positions, np.ones(len(positions))).select(targets)
    backend, indices = loss.backend, ridge.loss.backend.to_device(positions)
    residuals, linear = (
        loss.place(select_targets(ridge.loss, A, targets).take(indices, axis=2))
        for A in (model.logits, ridge.scores)
    )
    loss.compute_residuals(residuals)
    linear = clip_scores(loss, linear)
    linear -= loss.center_labels()
    weights = np.column_stack([weights, weights * ridge.holdout.weights.take(sample.row_indices)])
    weights = backend.to_device(weights.astype(linear.dtype))

    def sum_products(A: Device, B: Device) -> Host:
        sums = backend.to_host(backend.multiply((A * B).reshape(-1, len(positions)), weights))
        return np.asarray(sums.reshape(len(targets), -1, 2).sum(axis=1, dtype=float).T)

    squares, noise = sum_products(residuals, residuals)
    denominators = np.maximum(squares * sum_products(linear, linear)[0], 1e-300)
    return residuals, noise, sum_products(residuals, linear)[0] ** 2 / denominators


def _sum_gradients(
    scaler: Scaler, U: Device, sketch: LeverageSketch | None, blocks: Iterable[RowBlock]
) -> Device:
    """Return (outputs, p + 1): the gradients, and then the rows' own terms in their lengths."""
    backend, sums = scaler.backend, None
    for X, rows in blocks:
        Z, residuals = scaler.apply(X, backend.to_device(rows.weights)), rows.residuals.T
        if sums is None:
            sums = backend.xp.zeros((len(residuals), len(scaler.center) + 1), scaler.dtype)
        sums[:, :-1] += backend.multiply(residuals, Z)
        if U is not None:
            leverages = (
                backend.squared_norms(multiply_factor(backend, Z, U))
                if sketch is None
                else sketch.estimate(backend, Z)
            ).astype(scaler.dtype)
            sums[:, -1:] += backend.multiply(residuals * residuals, leverages[:, None])
    return sums
