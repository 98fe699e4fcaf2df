"""Metrics of held-out probabilities. Each is expressed as an error, so lower is better."""

from typing import NamedTuple

import numpy as np

from preval._fit.losses import MAX_LOSS
from preval._utils.types import Host

_MIN_PROBABILITY = float(np.exp(-MAX_LOSS))


class ErrorEstimate(NamedTuple):
    value: float
    influence: Host
    """Each observation's weighted, centred contribution to ``value``. They sum to 0."""
    misclassification_cost: float
    """The increase in ``value`` if every observation were a typical misclassification."""


class ErrorEstimates(NamedTuple):
    log_loss: ErrorEstimate
    auc_error: ErrorEstimate
    """1 − AUC."""
    error_rate: ErrorEstimate
    """1 − accuracy."""
    brier: ErrorEstimate


class Predictions(NamedTuple):
    """Held-out predictions, with one entry for each observation."""

    proba: Host
    labels: Host
    """Class indices or, for a label matrix, rows of 0, 1, and −1 for a missing label."""
    weights: Host
    folds: Host
    base_rates: Host | None = None
    """(folds, k): each fold model's mean probabilities, if AUC is pooled across folds."""

    def select_rows(self, mask: Host) -> "Predictions":
        proba, labels, weights, folds = (array[mask] for array in self[:4])
        return Predictions(proba, labels, weights, folds, self.base_rates)

    def get_auc_strata(self) -> list[Host]:
        """Return the index sets within which AUC counts pairs.

        Each fold's model is biased against its held-out rows, so pairs across folds give noise an
        AUC below 0.5. With mixed groups, however, pairs within a fold often share a group and are
        optimistic. Then all pairs count, and ``base_rates`` corrects the bias.
        """
        if self.base_rates is not None:
            return [np.arange(len(self.folds))]
        return [np.flatnonzero(self.folds == fold) for fold in range(self.folds.max() + 1)]

    def compute_ranking_scores(self, class_index: int) -> Host:
        """Return the scores that rank the observations for one class."""
        proba = np.ascontiguousarray(self.proba[:, class_index])
        if self.base_rates is None:
            return proba
        base_log_odds = _compute_log_odds(self.base_rates[:, class_index])
        return _compute_log_odds(proba) - base_log_odds.take(self.folds)

    def binarize_labels(self, class_index: int) -> tuple[Host, Host]:
        """Return one class's or label's indicators, and weights that are 0 for missing labels."""
        if self.labels.ndim == 1:
            return self.labels == class_index, self.weights
        labels = self.labels[:, class_index]
        return labels > 0, self.weights * (labels >= 0)


def compute_errors(predictions: Predictions) -> ErrorEstimates:
    compute = _score_multiclass if predictions.labels.ndim == 1 else _score_multilabel
    log_loss, error_rate, brier = compute(predictions)
    return ErrorEstimates(log_loss, _compute_macro_auc_error(predictions), error_rate, brier)


def compute_log_losses(proba: Host) -> Host:
    return np.asarray(-np.log(np.maximum(proba, _MIN_PROBABILITY)))


def compute_row_losses(proba: Host, labels: Host) -> Host:
    """With a label matrix, a row's loss is the mean over its known labels."""
    if labels.ndim == 1:
        return compute_log_losses(proba[np.arange(len(labels)), labels])
    return _average_known_labels(compute_log_losses(np.where(labels > 0, proba, 1 - proba)), labels)


def compute_mean_error(values: Host, weights: Host, misclassified_value: float) -> ErrorEstimate:
    """``misclassified_value`` is the entry of ``values`` for a typical misclassification."""
    fractions = weights / weights.sum()
    value = float(np.einsum("i,i", fractions, values))
    return ErrorEstimate(value, fractions * (values - value), max(misclassified_value - value, 0))


def compute_auc_error(
    scores: Host, is_positive: Host, weights: Host, strata: list[Host]
) -> ErrorEstimate | None:
    """Return the fraction of discordant pairs (1 − AUC), or None if no stratum has a pair."""
    discordant, pairs = np.zeros((2, len(scores)))
    for indices in strata:
        indices = indices[np.argsort(scores[indices])]
        positives, negatives = indices[is_positive[indices]], indices[~is_positive[indices]]
        below, total = _sum_weights_below(scores, weights, positives, negatives)
        discordant[positives], pairs[positives] = total - below, total
        below, total = _sum_weights_below(scores, weights, negatives, positives)
        discordant[negatives], pairs[negatives] = below, total
    discordant, pairs = discordant * weights, pairs * weights
    if not (total := pairs.sum() / 2):
        return None
    value = float(discordant.sum() / 2 / total)
    prevalence = np.average(is_positive, weights=weights)
    # A typical misclassification gives an observation of the minority class a random rank.
    cost = (0.5 - value) / min(prevalence, 1 - prevalence)
    return ErrorEstimate(value, (discordant - value * pairs) / total, cost)


def _sum_weights_below(
    scores: Host, weights: Host, queries: Host, references: Host
) -> tuple[Host, float]:
    """Return the weight of the sorted ``references`` below each of ``queries``, and their total.

    A tie counts half.
    """
    cumulative = np.append(0, weights[references].cumsum())
    reference_scores, query_scores = scores[references], scores[queries]
    left = reference_scores.searchsorted(query_scores)
    right = reference_scores.searchsorted(query_scores, "right")
    return (cumulative[left] + cumulative[right]) / 2, cumulative[-1]


def _compute_macro_auc_error(predictions: Predictions) -> ErrorEstimate:
    """Return the unweighted mean of the one-vs-rest AUC errors."""
    k, strata = predictions.proba.shape[1], predictions.get_auc_strata()
    values, influence, cost = [], np.zeros(len(predictions.weights)), 0.0
    for index in range(k == 2 and predictions.labels.ndim == 1, k):
        error = compute_auc_error(
            predictions.compute_ranking_scores(index), *predictions.binarize_labels(index), strata
        )
        if error is not None:
            values.append(error.value)
            influence, cost = influence + error.influence, max(cost, error.misclassification_cost)
    count = len(values) or np.nan
    return ErrorEstimate(sum(values) / count, influence / count, cost / count)


def _score_multiclass(
    predictions: Predictions,
) -> tuple[ErrorEstimate, ErrorEstimate, ErrorEstimate]:
    """Return the log-loss, error rate and Brier score."""
    proba, labels, weights, *_ = predictions
    true_proba, max_proba = proba[np.arange(len(labels)), labels], proba.max(axis=1)
    accuracies = (true_proba == max_proba) / (proba == max_proba[:, None]).sum(axis=1)
    squared_errors = np.einsum("nk,nk->n", proba, proba) - 2 * true_proba + 1
    scale = 0.5 if proba.shape[1] == 2 else 1.0  # as in scikit-learn
    confidence = np.average(max_proba, weights=weights)
    misclassified_loss = float(compute_log_losses(1 - confidence))
    return (
        compute_mean_error(compute_log_losses(true_proba), weights, misclassified_loss),
        compute_mean_error(1 - accuracies, weights, 1.0),
        compute_mean_error(scale * squared_errors, weights, 2 * scale * confidence**2),
    )


def _score_multilabel(
    predictions: Predictions,
) -> tuple[ErrorEstimate, ErrorEstimate, ErrorEstimate]:
    """Return the log-loss, subset error rate and Brier score, over the known labels.

    A typical misclassification has one wrong label.
    """
    proba, labels, weights, *_ = predictions
    is_known = labels >= 0
    counts = is_known.sum(axis=1)
    confidence, k = np.maximum(proba, 1 - proba).mean(), proba.shape[1]
    log_loss = compute_mean_error(compute_row_losses(proba, labels), weights * counts, 0)
    brier = compute_mean_error(
        _average_known_labels((proba - labels) ** 2, labels), weights * counts, 0
    )
    return (
        log_loss._replace(misclassification_cost=float(compute_log_losses(1 - confidence)) / k),
        compute_mean_error(
            (is_known & ((proba > 0.5) != labels)).any(axis=1), weights * (counts > 0), 1
        ),
        brier._replace(misclassification_cost=confidence**2 / k),
    )


def _average_known_labels(values: Host, labels: Host) -> Host:
    is_known = labels >= 0
    return np.asarray((values * is_known).sum(axis=1) / np.maximum(is_known.sum(axis=1), 1))


def _compute_log_odds(proba: Host) -> Host:
    return compute_log_losses(1 - proba) - compute_log_losses(proba)
