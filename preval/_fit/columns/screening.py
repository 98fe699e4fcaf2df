"""Rank the columns by their relation to the label, without the rows of each fold in turn."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from operator import add
from typing import Any, NamedTuple

import numpy as np

from preval._problem.holdout import Holdout
from preval._problem.problem import Problem
from preval._problem.scaling import Scaler
from preval._runtime.runtime import Runtime
from preval._sources.blocks import RowBlock
from preval._sources.sizing import compute_block_length
from preval._utils.types import Device, Host

_CUTOFF_WIDTH = 4.0  # of χ²: a column this far above the cut is nearly certain
_MIN_VARIANCE = 0.05
_FALSE_DISCOVERY_RATE = 0.25  # of the discoveries
_MIN_NULL_COLUMNS = 30  # most of so many columns are noise


class Ranking(NamedTuple):
    """Each array has a row for each fold, and a last one for all the rows."""

    order: Host
    """The user's columns, best first."""
    statistics: Host
    """For each of those, in χ² of one degree of freedom."""
    source_columns: Host
    """Each term's column, numbered as in ``order``. It is −1 if the term cannot be selected."""
    is_unpenalized: Host
    """True for the terms that every fold keeps."""

    def find_terms(self, count: int) -> Host:
        """Return those that any fold selects, or all the rows do, and the unpenalized ones."""
        return np.flatnonzero(
            np.isin(self.source_columns, self.order[:, :count]) | self.is_unpenalized
        )

    def compute_prior_variances(self, count: int) -> Host:
        """Return (folds + 1, terms): 0 unless a term is selected, and near 1 if it clearly is."""
        cutoff = (
            self.statistics[:, count : count + 1] if count < self.statistics.shape[1] else -np.inf
        )
        confidence = 1 - np.exp((cutoff - self.statistics[:, :count]) / _CUTOFF_WIDTH)
        variances = np.zeros(
            (len(self.order), max(self.source_columns.max(), self.order.max(initial=0)) + 2)
        )
        np.put_along_axis(
            variances, self.order[:, :count], np.maximum(confidence, _MIN_VARIANCE), axis=1
        )
        return np.where(self.is_unpenalized, 1.0, variances.take(self.source_columns, axis=1))

    def count_discoveries(self) -> int:
        """Count the ranked columns that stand out from noise, as Benjamini and Hochberg do."""
        from scipy.special import chdtrc  # which most fits need not import

        p_values = chdtrc(1, self.statistics[-1].clip(0)) * (self.source_columns.max() + 1)
        ranks = np.arange(1, len(p_values) + 1)
        return int(ranks[p_values <= _FALSE_DISCOVERY_RATE * ranks].max(initial=0))

    def select(self, terms: Host) -> "Ranking":
        return self._replace(
            source_columns=self.source_columns[terms], is_unpenalized=self.is_unpenalized[terms]
        )


def rank_columns(
    problem: Problem,
    holdout: Holdout,
    folds: Host,
    source_columns: Host,
    max_count: int,
    runtime: Runtime,
    dtype: np.dtype[Any],
) -> Ranking:
    """``folds`` has an entry for each distinct row. The best ``max_count`` + 1 are ranked."""
    from scipy.special import chdtri

    design, k, count = problem.design, problem.k, int(folds.max()) + 1
    source, rows = design.source, design.distinct
    # Part of a row that stands for several observations stays in, and is summed apart.
    held_weights = holdout.weights.take(rows.index)
    cells = (folds * k + problem.distinct_labels).astype(np.int32)
    task = partial(_sum_classes, Scaler.from_scaling(design.scaling, runtime.backend, dtype))
    runtime.progress.set_stage("ranking of columns")
    length = compute_block_length(runtime, source, source.shape[1], count * k)

    def sum_cells(labels: Host, weights: Host, size: int) -> tuple[Host, Host]:
        labeled = replace(rows, labels=labels, weights=weights)
        total = source.reduce_rows(partial(task, size), add, labeled, length)
        return runtime.backend.to_host(total), np.bincount(labels, weights, size)

    parts, part_weights = sum_cells(cells, held_weights, count * k)
    parts, part_weights = parts.reshape(count, k, -1), part_weights.reshape(count, k)
    total_sums, total_weights = parts.sum(axis=0), part_weights.sum(axis=0)
    if not np.array_equal(held_weights, rows.weights):
        total_sums, total_weights = sum_cells(problem.distinct_labels, rows.weights, k)

    variance = np.maximum(design.scaled_variances, 1e-300)
    is_candidate = (source_columns >= 0) & (design.scaling.scale > 0)
    is_unpenalized = source_columns < 0
    candidates, column_indices = np.unique(source_columns[is_candidate], return_inverse=True)
    source_columns = np.full(len(source_columns), -1)
    source_columns[is_candidate] = column_indices
    # Dependent rows inflate every statistic, by at most the mean size of a row's group.
    max_inflation = 1.0
    if design.groups is not None and design.grouping == "dependent":
        max_inflation = float(np.bincount(design.groups).take(design.groups).mean())

    order, statistics, kept = [], [], min(max_count + 1, len(candidates))
    for part, fold_weights in [*zip(parts, part_weights, strict=True), (0, 0)]:
        class_sums, class_weights = total_sums - part, total_weights - fold_weights
        explained = _compute_explained_variances(class_sums, class_weights) / variance
        own = _compute_statistics(explained[is_candidate], column_indices, holdout.size, k - 1)
        if max_inflation > 1 and len(own) >= _MIN_NULL_COLUMNS:
            own /= np.clip(np.median(own) / chdtri(1, 0.5), 1, max_inflation)
        if k > 2:
            marker_classes = _find_marker_classes(
                class_sums[:, is_candidate] / np.sqrt(variance[is_candidate]),
                class_weights,
                column_indices,
            )
            own = _discount_redundant_markers(own, marker_classes)
        best = np.argpartition(-own, kept - 1)[:kept] if kept else column_indices
        order.append(best[np.argsort(-own[best], kind="stable")])
        statistics.append(own[order[-1]])
    return Ranking(np.array(order), np.array(statistics), source_columns, is_unpenalized)


def _sum_classes(scaler: Scaler, size: int, blocks: Iterable[RowBlock]) -> Device:
    backend, total = scaler.backend, scaler.backend.xp.zeros((size, len(scaler.center)))
    for X, rows in blocks:
        labels, weights = backend.to_device(rows.labels), backend.to_device(rows.weights)
        total += backend.class_sums(scaler.apply(X), labels, weights, size)
    return total


def _compute_explained_variances(sums: Host, part_weights: Host) -> Host:
    """Return the variance of the classes' means of each term."""
    total, inverse = part_weights.sum(), (part_weights > 1e-9) / np.maximum(part_weights, 1e-9)
    return np.asarray(
        np.einsum("k,kp->p", inverse, sums * sums) / total - (sums.sum(0) / total) ** 2
    )


def _find_marker_classes(sums: Host, class_weights: Host, columns: Host) -> Host:
    """Return for each column the class that it separates best from the others.

    ``sums`` is (k, terms), of standardized terms, and ``columns`` has each term's column.
    """
    fractions = class_weights / class_weights.sum()
    contrasts = sums - np.outer(fractions, sums.sum(axis=0))
    statistics = contrasts**2 / np.maximum(fractions * (1 - fractions), 1e-9)[:, None]
    return np.asarray(np.argmax([np.bincount(columns, row) for row in statistics], axis=0))


def _discount_redundant_markers(statistics: Host, marker_classes: Host) -> Host:
    """Divide the evidence beyond the noise level by the column's rank among its class's markers.

    Otherwise, a class with many markers would take every selected column.
    """
    noise_level = 2 * np.log(max(len(statistics), 1))  # about the largest χ² among so many
    markers = np.flatnonzero(statistics > noise_level)
    markers = markers[np.lexsort((-statistics[markers], marker_classes[markers]))]
    classes = marker_classes[markers]
    ranks = 1 + np.arange(len(markers)) - np.searchsorted(classes, classes)
    discounted = statistics.copy()
    discounted[markers] = noise_level + (statistics[markers] - noise_level) / ranks
    return discounted


def _compute_statistics(
    explained: Host, columns: Host, size: float, degrees_of_freedom: int
) -> Host:
    """Sum each column's likelihood ratios, and allow for how many terms and classes it has."""
    ratios = -size * np.log1p(-explained.clip(0, 1 - 1e-9))
    if len(columns) == columns.max(initial=-1) + 1 and degrees_of_freedom == 1:
        return np.bincount(columns, ratios)
    sums, freedoms = np.bincount(columns, ratios), degrees_of_freedom * np.bincount(columns)
    # Their p-values underflow, so convert them through Wilson and Hilferty's normal cube root.
    variances = 2 / (9 * freedoms)
    z_scores = (np.cbrt(sums / freedoms) - 1 + variances) / np.sqrt(variances)
    return np.asarray((7 / 9 + np.sqrt(2 / 9) * z_scores) ** 3)
