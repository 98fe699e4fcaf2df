"""The log-loss of linear models on some rows of X. Models are (T, m, p + 1) device arrays."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from operator import add
from typing import Any, NamedTuple

import numpy as np

from preval._fit.context import RidgeFit
from preval._fit.folds import Folds, sample_rows
from preval._fit.plan import estimate_memory
from preval._problem.scaling import Scaler
from preval._ridge.scores import Scores, concatenate_scores
from preval._sources.arrays import ArraySource
from preval._sources.blocks import RowBlock
from preval._sources.sizing import compute_block_length
from preval._utils.arrays import get_float_dtype, is_sparse
from preval._utils.types import Device, Host
from preval.backend import LogisticModel, Targets
from preval.backend._devices import to_host

# Fitting d coefficients on n rows costs about d/2n nats. This many make that 2% of a fold's loss.
_MIN_ROWS, _ROWS_PER_COEFFICIENT = 20_000, 50
_SPARSE_COPIES, _SCALED_SPARSE_COPIES = 2, 10  # of a value: its index, and copies by row and column

Term = Callable[[Device, Host, Device, Device], None]
"""Takes models and the indices of their targets, and adds to their summed losses and gradients."""


class LogLoss(NamedTuple):
    terms: list[Term]

    def join(self, other: "LogLoss") -> "LogLoss":
        return LogLoss(self.terms + other.terms)

    def add_to(self, models: Device, targets: Host, losses: Device, gradients: Device) -> None:
        for term in self.terms:
            term(models, targets, losses, gradients)


class CachedRows(NamedTuple):
    """The rows that the optimizer reads dozens of times."""

    blocks: list[RowBlock]
    """Loaded by the backend."""
    weights: Host
    """For each scored row. They represent all the rows, and are 0 outside the blocks."""
    fraction: float
    """Of the distinct rows."""


def cache_rows(ridge: RidgeFit, losses: Host) -> CachedRows:
    """Take as many rows as the number of coefficients needs, within the available memory."""
    runtime = ridge.context.runtime
    design = ridge.problem.design
    count, k = ridge.targets.priors.shape
    source, p = design.source, design.source.shape[1]
    # Rounding the size keeps the same rows in the sample when the loss has a rounding error.
    size = 2 ** math.ceil(math.log2(_ROWS_PER_COEFFICIENT * (k - 1) * p / losses.min()))
    weights = sample_rows(ridge, ridge.rows.weights, max(size, _MIN_ROWS))
    size = int(np.count_nonzero(weights))
    is_in_place = (
        count == 1
        and size == len(design.distinct)
        and isinstance(source, ArraySource)
        and source.is_usable_in_place(runtime.backend)
    )
    if not is_in_place and (max_size := _limit_rows(ridge, size)) < size:
        weights = sample_rows(ridge, ridge.rows.weights, max_size, leeway=1)
    rows = replace(ridge.rows, weights=weights)
    if is_in_place:  # with its duplicates, at zero weight
        rows = replace(design.rows, weights=design.scatter_to_rows(weights))
        length = source.shape[0]
    else:
        rows = rows if weights.all() else rows[weights > 0]
        length = compute_block_length(runtime, source, p, count * k, is_for_gram=False)
    runtime.progress.set_stage("rows for refinement")
    blocks = source.reduce_rows(
        partial(_keep_blocks, source.in_memory, is_in_place), add, rows, length
    )
    for index, (X, block_rows) in enumerate(blocks):  # one at a time, so that each copy is freed
        blocks[index] = RowBlock(runtime.backend.load(X), block_rows)
    return CachedRows(blocks, weights, np.count_nonzero(weights) / len(design.distinct))


def bind_folds(ridge: RidgeFit, rows: CachedRows, folds: Folds) -> list[LogLoss]:
    """Return the loss of each fold's cached rows."""
    objectives, k = [LogLoss([]) for _ in folds.weights], ridge.targets.class_count
    for X, block_rows in rows.blocks:
        members = np.flatnonzero(block_rows.weights)
        positions = ridge.find_positions(block_rows.index.take(members))
        for objective, weights in zip(objectives, folds.weights, strict=True):
            weights = weights.take(positions)
            if len(used := np.flatnonzero(weights)):
                labels = ridge.labels.take(positions.take(used), axis=1)
                term = _bind_block(
                    ridge.scaler, k, X, members.take(used), labels, weights.take(used)
                )
                objective.terms.append(term)
    return objectives


def bind_source(ridge: RidgeFit) -> LogLoss:
    """Return the loss of all the rows. Each evaluation reads X, wherever it is."""
    runtime, design, k = ridge.context.runtime, ridge.problem.design, ridge.targets.class_count
    source = design.source

    def add_loss(models: Device, targets: Host, losses: Device, gradients: Device) -> None:
        runtime.progress.set_stage("refinement on all rows")
        rows = replace(design.rows, labels=ridge.targets.labels[targets].T)
        length = compute_block_length(
            runtime, source, source.shape[1], len(targets) * k, is_for_gram=False
        )
        task = partial(_evaluate_blocks, ridge.scaler, k, models)
        new_losses, new_gradients = source.reduce_rows(task, _add_pairs, rows, length)
        losses += new_losses
        gradients += new_gradients

    return LogLoss([add_loss])


def cross_predict(ridge: RidgeFit, models: Device, choices: Host) -> Device:
    """Return (T, m, scored rows) logits, with ``models[choices[i]]`` for row i."""
    runtime = ridge.context.runtime
    source = ridge.problem.design.source
    fold_count, *shape = models.shape
    runtime.progress.set_stage("held-out logits")
    extra = (fold_count + 1) * shape[0] * shape[1]
    length = compute_block_length(runtime, source, shape[2], extra, is_for_gram=False)
    task, rows = partial(_predict_blocks, ridge.scaler, models), replace(ridge.rows, labels=choices)
    scores = concatenate_scores(runtime.backend, source.reduce_rows(task, add, rows, length))
    return scores.select_rows(runtime.backend, rows.index).reshape(*shape[:2], -1)


def compute_logits(scaler: Scaler, models: Device, Z: Device) -> Device:
    """Return (outputs, rows), for models with any leading axes."""
    stacked = models.reshape(-1, models.shape[-1])
    logits = scaler.backend.multiply(scaler.backend.xp.ascontiguousarray(stacked[:, :-1]), Z.T)
    logits += stacked[:, -1:]
    return logits


def _limit_rows(ridge: RidgeFit, size: int) -> int:
    _, (backend, memory, _), plan = ridge.context
    source = ridge.problem.design.source
    is_batch, entries = len(ridge.labels) > 1, float(source.shape[1])
    if backend.keeps_sparse and source.density < 1:
        entries *= source.density * (_SCALED_SPARSE_COPIES if is_batch else _SPARSE_COPIES)
    row_bytes = math.ceil(entries * get_float_dtype(source.dtype).itemsize) * (1 + is_batch)
    estimate = estimate_memory(ridge.problem, memory, plan.dtype).with_refinement()
    scored = len(ridge.rows) * len(ridge.labels)
    return int(memory.limit_copy_bytes(estimate, scored, size * row_bytes) // row_bytes)


def _keep_blocks(in_memory: bool, is_in_place: bool, blocks: Iterable[RowBlock]) -> list[RowBlock]:
    def keep(X: Any) -> Any:
        if in_memory:  # the kernel reads whole rows
            return np.ascontiguousarray(X) if isinstance(X, np.ndarray) and not is_in_place else X
        X = to_host(X)
        return X.copy() if is_sparse(X) else np.array(X, order="C")  # batches may reuse buffers

    return [RowBlock(keep(X), rows) for X, rows in blocks]


def _bind_block(scaler: Scaler, k: int, X: Device, rows: Host, labels: Host, weights: Host) -> Term:
    """One target takes a fused kernel on X itself. A batch takes products with a scaled copy."""
    upload = scaler.backend.to_device
    rows, weights = upload(rows), upload(weights.astype(scaler.dtype))
    if len(labels) > 1:
        return partial(_add_sigmoid_losses, scaler, scaler.apply(X[rows]), upload(labels), weights)
    targets = Targets(upload(labels[0].astype(np.int32, copy=False)), weights, np.zeros(k))
    return partial(_add_softmax_loss, scaler, X, rows, targets)


def _add_softmax_loss(
    scaler: Scaler,
    X: Device,
    rows: Device,
    labels: Targets,
    models: Device,
    _: Host,
    losses: Device,
    gradients: Device,
) -> None:
    """Log-odds are the second of two logits, whose first is 0."""
    backend = scaler.backend
    _, m, width = models.shape
    coefficients, gradient = backend.xp.zeros((2, max(m, 2), width), models.dtype)
    coefficients[-m:] = models[0]
    model = LogisticModel(scaler.center, scaler.scale, coefficients)
    losses += backend.add_logistic_gradient(gradient, model, X, rows, labels)
    gradients += gradient[-m:]


def _add_sigmoid_losses(
    scaler: Scaler,
    Z: Device,
    labels: Device,
    weights: Device,
    models: Device,
    targets: Host,
    losses: Device,
    gradients: Device,
) -> None:
    backend, residuals = scaler.backend, compute_logits(scaler, models, Z)
    labels = labels if len(targets) == len(labels) else labels[backend.to_device(targets)]
    losses += backend.to_device(backend.sigmoid_residuals(residuals, labels, weights))
    gradients[:, 0, :-1] += backend.multiply(residuals, Z)
    gradients[:, 0, -1] += residuals.sum(axis=1)


def _evaluate_blocks(
    scaler: Scaler, k: int, models: Device, blocks: Iterable[RowBlock]
) -> tuple[Device, Device]:
    backend, targets = scaler.backend, np.arange(len(models))
    losses, gradients = backend.xp.zeros(len(models)), backend.xp.zeros(models.shape, models.dtype)
    for X, rows in blocks:
        assert rows.labels is not None
        if len(used := np.flatnonzero(rows.weights)):
            labels, weights = rows.labels.T.take(used, axis=1), rows.weights.take(used)
            term = _bind_block(scaler, k, backend.load(X), used, labels, weights)
            term(models, targets, losses, gradients)
    return losses, gradients


def _add_pairs(a: tuple[Device, Device], b: tuple[Device, Device]) -> tuple[Device, Device]:
    return a[0] + b[0], a[1] + b[1]


def _predict_blocks(scaler: Scaler, models: Device, blocks: Iterable[RowBlock]) -> list[Scores]:
    backend, parts = scaler.backend, []
    for X, rows in blocks:
        by_fold = compute_logits(scaler, models, scaler.apply(X)).reshape(
            len(models), -1, len(rows)
        )
        choices, logits = backend.to_device(rows.labels), by_fold[0]
        for fold in range(1, len(models)):
            logits = backend.xp.where(choices == fold, by_fold[fold], logits)
        parts.append(Scores(rows.index, logits))
    return parts
