"""Fit each column of a label matrix on the rows that it labels, and gather one model."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from preval._fit.export import Fit
from preval._fit.losses import MAX_LOSS
from preval._fit.method import fit_targets
from preval._fit.outliers import is_outlier_tail
from preval._fit.outputs.label_mixing import fit_label_mixing, mask_unknown_labels
from preval._fit.outputs.model import (
    FitSummary,
    FittedModel,
    HeldOut,
    build_fitted_model,
    order_like_last_pass,
)
from preval._fit.targets import TargetSet
from preval._inputs.label_matrix import split_label_keys
from preval._inputs.options import Options
from preval._problem.dataset import Dataset, select_indicators
from preval._problem.holdout import choose_holdout
from preval._problem.outliers import mark_outliers, measure_rows
from preval._problem.preparation import prepare_problem
from preval._problem.problem import Problem
from preval._problem.ties import break_ties
from preval._runtime.runtime import Runtime
from preval._utils.arrays import split_range
from preval._utils.indicators import UNPACKED_ENTRIES, pack_indicators, unpack_columns
from preval._utils.types import Host

_PSEUDOCOUNT = 0.1  # rows: the base rate of a label that never occurs
_LOGIT_BYTES, _MIXING_BYTES = 6, 40  # for each row and label, with temporaries
_MIN_ROWS = 100
_MAX_MIXING_ROWS, _MAX_MIXING_LABELS = 20_000, 200  # more would add little


def fit_label_matrix(given: Dataset, options: Options, runtime: Runtime) -> FittedModel:
    data = break_ties(given, runtime)
    problem, inliers = prepare_problem(data, options.standardize), data
    squared_norms = measure_rows(problem, data.imputation, runtime)
    if (is_outlier := mark_outliers(problem.design, squared_norms, 0 * data.labels)) is not None:
        inliers = data.reweight(data.weights * ~is_outlier, runtime)
    # One model holds all the labels, so they must all impute X alike.
    if data.imputation is not None and inliers is not data:
        data = replace(inliers, has_fixed_imputation=True).reweight(data.weights, runtime)
    data, results = replace(data, has_fixed_imputation=True), _Results(data, problem, runtime)

    # Labels that are missing in the same rows still share a Gram matrix.
    patterns: dict[bytes, list[int]] = defaultdict(list)
    for index in range(data.indicator_count):
        labels = results.get_labels(np.r_[index])[0]
        if min(np.count_nonzero(data.weights[labels == value]) for value in (0, 1)) < 2:
            results.add_base_rate(index, labels, data.weights * (labels >= 0))
        else:
            patterns[np.packbits(labels < 0).tobytes()].append(index)
    for members in map(np.array, patterns.values()):
        assert data.indicators is not None
        indicators, is_known = data.indicators, results.get_labels(members[:1])[0] >= 0
        if len(members) < data.indicator_count:
            indicators = pack_indicators(unpack_columns(indicators, members))
        subset = select_indicators(data, indicators, len(members), is_known, runtime)
        for fit in fit_targets(
            subset, TargetSet(subset, [np.arange(2)] * len(members)), options, runtime
        ):
            results.add_fit(members[fit.indices], fit)

    # Mixing would bring in other labels' columns, and the intercepts of their class weights.
    if options.calibration == "auto" and options.max_features is None and not options.class_weight:
        with runtime.progress.report_stage("mixing of labels"):
            results.mix_labels(problem.design.rows.weights * (inliers.weights > 0), is_outlier)
    return results.build_model(given, inliers.statistics.columns.mean)


class _Results:
    """Keeps every row's held-out log-odds or, if memory is short, a sample's."""

    def __init__(self, data: Dataset, problem: Problem, runtime: Runtime) -> None:
        p, k = data.source.shape[1], data.indicator_count
        self._data, self._problem, self._runtime = data, problem, runtime
        missing = split_label_keys(data.y.values, k)[1]
        self._missing = None if missing is None else missing[data.y.codes]
        self._coef, self._intercept = np.zeros((k, p)), np.zeros(k)
        self._penalties = np.full(k, np.inf)
        self._scales = np.zeros(k)
        self._logistic_weights = np.zeros(k)
        self._paths, self._solver = [np.zeros((0, 2))] * k, "gram"
        self._has_estimates, self._imbalances = np.ones(k, bool), np.zeros(k)
        max_rows = max(runtime.memory.get_auxiliary_bytes() / (_LOGIT_BYTES * k), _MIN_ROWS)
        self._rows = np.flatnonzero(self._mark_sample(max_rows))
        self._logits = np.empty((k, len(self._rows)), np.float32)

    def get_labels(self, indices: Host, rows: Host | slice = slice(None)) -> Host:
        """Return zeros and ones, and −1 where a label is missing."""
        assert self._data.indicators is not None
        labels = unpack_columns(self._data.indicators[rows], indices).view(np.int8)
        if self._missing is None:
            return labels
        return labels - unpack_columns(self._missing[rows], indices).view(np.int8)

    def add_fit(self, indices: Host, fit: Fit) -> None:
        self._coef[indices], self._intercept[indices] = fit.coefficients[:, 0], fit.intercepts[:, 0]
        self._penalties[indices], self._scales[indices] = fit.penalties, fit.scales
        self._logistic_weights[indices] = fit.logistic_weights
        self._imbalances[indices] = fit.priors.max(axis=1)
        self._has_estimates[indices], self._solver = fit.has_estimates, fit.solver
        for index, path in zip(indices, fit.paths, strict=True):
            self._paths[index] = path
        logits, n = fit.backend.to_host(fit.logits)[:, 0], len(self._data.labels)
        if len(fit.row_indices) < n:
            sampled, logits = logits, np.full((len(logits), n), np.nan, np.float32)
            logits[:, fit.row_indices] = sampled
        logits = logits if len(self._rows) == n else logits.take(self._rows, axis=1)
        self._logits[indices] = logits if fit.holdout.testable.any() else np.nan

    def add_base_rate(self, index: int, labels: Host, weights: Host) -> None:
        bound = _PSEUDOCOUNT / max(int(np.count_nonzero(weights)), 1)
        rate = (
            np.clip(np.average(labels, weights=weights), bound, 1 - bound) if weights.any() else 0.5
        )
        self._logits[index] = self._intercept[index] = np.log(rate / (1 - rate))

    def mix_labels(self, weights: Host, is_outlier: Host | None) -> None:
        """Add to each fitted label a combination of the most balanced ones."""
        backend = self._runtime.backend
        rows = self._rows
        is_finite = np.isfinite(self._logits.sum(axis=1))
        fitted = np.flatnonzero(np.isfinite(self._penalties) & self._has_estimates & is_finite)
        # Mixing on the inliers would undo the shrinkage for a tail of outliers.
        if len(fitted) < 2 or is_outlier_tail(is_outlier):
            return
        inputs = fitted[np.argsort(self._imbalances[fitted], kind="stable")[:_MAX_MIXING_LABELS]]
        max_rows = self._runtime.memory.get_auxiliary_bytes() / (_MIXING_BYTES * len(inputs))
        weights = (weights * self._mark_sample(np.clip(max_rows, _MIN_ROWS, _MAX_MIXING_ROWS)))[
            rows
        ]
        used = np.flatnonzero(weights)
        input_logits = self._logits[np.ix_(inputs, used)]
        size = min(choose_holdout(self._problem, None).size, len(used))
        input_models = backend.to_device(
            np.column_stack([self._coef[inputs], self._intercept[inputs]])
        )
        for indices in (fitted[span] for span in split_range(len(fitted), _MAX_MIXING_LABELS)):
            own = self._logits[np.ix_(indices, used)], self.get_labels(indices, rows[used])
            changes = fit_label_mixing(backend, input_logits, *own, weights[used], size)
            added = backend.to_host(
                backend.multiply(backend.to_device(changes[:, :-1]), input_models)
            )
            self._coef[indices] += added[:, :-1]
            self._intercept[indices] += added[:, -1] + changes[:, -1]

    def build_model(self, given: Dataset, means: Host) -> FittedModel:
        paths = np.full((len(self._paths), max(map(len, self._paths)), 2), np.nan)
        for padded, path in zip(paths, self._paths, strict=True):
            padded[: len(path)] = path
        summary = FitSummary(
            self._penalties, self._scales, paths, self._logistic_weights, self._solver, means
        )
        classes, held_out = np.arange(len(self._coef)), self._build_estimates(given)
        return build_fitted_model(given, classes, self._coef, self._intercept, summary, held_out)

    def _mark_sample(self, size: float) -> Host:
        """A smaller sample lies within a larger one. Zero-weight rows are in none but the whole."""
        problem, n = self._problem, len(self._data.labels)
        if size >= n:
            return np.ones(n, bool)
        keys = 1 - problem.design.duplicates.expand(
            1 - problem.row_splitter.compute_sampling_keys()
        )
        return np.asarray(keys * n < size)

    def _build_estimates(self, given: Dataset) -> HeldOut:
        """Overwrite the log-odds with probabilities. A row is correct if all its labels are."""
        order = order_like_last_pass(given, self._rows)
        k = len(self._logits)
        backend = self._runtime.backend
        rows, labels = self._rows[order], np.empty(self._logits.shape, np.int8)
        weights = given.given_weights[rows] / given.given_weights.mean()
        is_wrong = np.zeros(len(rows), bool)
        total_loss = 0.0
        total_weight = 0.0
        device_weights = backend.to_device(weights.astype(np.float32))
        for span in split_range(k, UNPACKED_ENTRIES // (4 * len(rows))):
            logits = self._logits[span][:, order]
            labels[span] = self.get_labels(np.arange(k)[span], rows)
            is_known = (labels[span] >= 0) & (logits == logits)
            is_wrong |= (is_known & ((logits > 0) != labels[span])).any(axis=0)
            masked = mask_unknown_labels(backend, logits, labels[span])
            total_loss += float(backend.sigmoid_residuals(*masked, device_weights).sum())
            total_weight += np.einsum("kn,n->", is_known, weights)
            self._logits[span] = 1 / (1 + np.exp(-logits.clip(-2 * MAX_LOSS)))
        loss = accuracy = np.nan
        if total_weight and self._has_estimates.all():
            loss = float(total_loss / total_weight)
            accuracy = float(np.average(~is_wrong, weights=weights))
        sample = None if len(rows) == len(given.labels) else rows
        return HeldOut(self._logits.T, labels.T, weights, sample, loss, accuracy)
