"""The result of ``evaluate``."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from preval._estimators.estimators import PreVal
from preval._utils.types import Host
from preval.evidence._intervals import Metric
from preval.evidence._metrics import Predictions, compute_auc_error
from preval.evidence._tables import Displayable, Table, format_display_name

_MAX_DISPLAYED_CLASSES = 30


class ClassResult(NamedTuple):
    """One-vs-rest metrics of one class or label. An undefined metric is NaN."""

    rows: int
    recall: float
    precision: float
    auc: float


@dataclass(frozen=True, repr=False, eq=False)
class Evaluation(Displayable):
    """The results of cross-validation. Print it, or show it in a notebook.

    Attributes
    ----------
    log_loss, auc, accuracy, brier : Metric
        Each has a ``value``, and a 95% interval from ``low`` to ``high``. With more than two
        classes, ``auc`` is the unweighted mean of the one-vs-rest AUCs.
    calibration_slope : float
        1 if the probabilities are calibrated, and less if they are overconfident.
    by_class : dict
        Each class's ``rows``, ``recall``, ``precision`` and ``auc``.
    proba : ndarray of shape (n, k)
        Each row's probabilities, from a model not trained on it. Columns follow ``classes``.
    classes : ndarray of shape (k,)
        The sorted labels.
    folds : ndarray of shape (n,)
        Each row's fold, or −1 for a row of weight 0.
    model : PreVal
        The model that is fitted on all the rows, which the intervals describe.
    """

    log_loss: Metric
    auc: Metric
    accuracy: Metric
    brier: Metric
    calibration_slope: float
    by_class: dict[Any, ClassResult]
    proba: Host
    classes: Host
    folds: Host
    model: PreVal
    _predictions: Predictions
    _untested_count: int
    _has_segments: bool = False

    def _build_sections(self) -> Sequence[str | Table]:
        metrics = {
            "Log-loss": self.log_loss,
            "AUC": self.auc,
            "Accuracy": self.accuracy,
            "Brier score": self.brier,
        }
        summary = [
            [name, f"{metric.value:.3f}", f"{metric.low:.3f} to {metric.high:.3f}"]
            for name, metric in metrics.items()
        ]
        summary.append(["Calibration slope", f"{self.calibration_slope:.3f}", ""])
        classes = [
            [format_display_name(name), f"{rows:,}", *(f"{value:.3f}" for value in values)]
            for name, (rows, *values) in islice(self.by_class.items(), _MAX_DISPLAYED_CLASSES)
        ]
        folds = self._predictions.folds
        sections: list[str | Table] = [
            f"Cross-validation of {len(folds):,} rows in {folds.max() + 1} folds",
            [["Metric", "Value", "95% interval"], *summary],
            [["Class", "Rows", "Recall", "Precision", "AUC"], *classes],
        ]
        if (omitted_count := len(self.by_class) - len(classes)) > 0:
            sections.append(f"by_class has {omitted_count:,} more.")
        if self._has_segments:
            sections.append("The rows are serially dependent, so folds hold contiguous segments.")
        if self._untested_count:
            sections.append(
                f"Rows left out, since no other fold has their class: {self._untested_count:,}."
            )
        return sections


def compute_class_results(predictions: Predictions, classes: Host) -> dict[Any, ClassResult]:
    results, strata, proba = {}, predictions.get_auc_strata(), predictions.proba
    top_classes = proba.argmax(axis=1) if predictions.labels.ndim == 1 else None
    for index, name in enumerate(classes.tolist()):
        is_positive, weights = predictions.binarize_labels(index)
        is_predicted = proba[:, index] > 0.5 if top_classes is None else top_classes == index
        true_positives, positives, predicted_positives = (
            float(weights[mask].sum())
            for mask in (is_positive & is_predicted, is_positive, is_predicted)
        )
        auc_error = compute_auc_error(
            predictions.compute_ranking_scores(index), is_positive, weights, strata
        )
        results[name] = ClassResult(
            int(np.count_nonzero(is_positive)),
            true_positives / positives if positives else np.nan,
            true_positives / predicted_positives if predicted_positives else np.nan,
            np.nan if auc_error is None else 1 - auc_error.value,
        )
    return results
