"""Rank the training rows whose labels the held-out probabilities contradict."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from preval._estimators.estimators import PreVal
from preval._estimators.held_out import get_held_out_arrays
from preval._utils.types import Host
from preval.evidence._tables import Displayable, Table, format_display_name

_MAX_DISPLAYED_ROWS = 10
# With Gaussian classes of any separation, these list at most 30% of a class's correct rows.
_PRIOR_ODDS_RATIO, _MEAN_ODDS_RATIO = 1.2, 4.0


@dataclass(frozen=True, repr=False, eq=False)
class LabelIssues(Displayable):
    """The result of :func:`label_issues`. ``given`` and ``suggested`` follow ``rows``.

    Attributes
    ----------
    rows : ndarray of shape (m,)
        Indices of the rows for which another label is more probable, and whose own label is
        improbable even for its class, in decreasing order of ``doubts``.
    given, suggested : ndarray of shape (m,), or (m, labels) for a label matrix
        Their labels, and the same with each suspect label replaced by the most probable one.
    doubts : ndarray of shape (n,)
        For every training row, the held-out probability that its label is wrong, or that its most
        doubtful label is. It is NaN where the row could not be held out.
    """

    rows: Host
    given: Host
    suggested: Host
    doubts: Host
    _classes: Host

    def _build_sections(self) -> Sequence[str | Table]:
        rows = self.rows[:_MAX_DISPLAYED_ROWS].tolist()
        table = [
            [str(row), *map(self._format_label, labels), f"{self.doubts[row]:.3f}"]
            for row, *labels in zip(rows, self.given, self.suggested, strict=False)
        ]
        summary = f"Held-out probabilities contradict the labels of {len(self.rows):,} rows."
        return [summary, [["Row", "Given", "Suggested", "Doubt"], *table]] if table else [summary]

    def _format_label(self, label: Host) -> str:
        return format_display_name(
            ", ".join(map(str, self._classes[label > 0])) if self.given.ndim > 1 else label
        )


def label_issues(model: PreVal) -> LabelIssues:
    """Find training rows that may have the wrong label. This needs no further fit.

    Parameters
    ----------
    model : PreVal
        A fitted model, with its ``loo_proba_``.

    Returns
    -------
    LabelIssues
        The suspect ``rows``, and a ``suggested`` label for each.
    """
    proba, labels, weights = get_held_out_arrays(model)
    if model.loo_rows_ is not None:
        raise ValueError(
            "model.loo_proba_ covers only a sample of the rows, because of the memory limit. To "
            "check every label, refit with a larger max_memory."
        )
    if model._is_multilabel:
        is_known = (labels >= 0) & np.isfinite(proba)
        given_proba = np.where(is_known, np.where(labels > 0, proba, 1 - proba), 1)
        is_suspect = given_proba < 0.5
        for column, known in enumerate(is_known.T):
            is_suspect[:, column] &= _find_atypical(
                given_proba[:, column], labels[:, column].clip(0), weights * known
            )
        given_proba, is_issue = given_proba.min(axis=1), is_suspect.any(axis=1)
    else:
        given_proba = proba[np.arange(len(labels)), labels]
        is_issue = (given_proba < proba.max(axis=1)) & _find_atypical(given_proba, labels, weights)
    rows = np.flatnonzero(is_issue & (weights > 0))
    rows = rows[np.argsort(given_proba[rows], kind="stable")]
    if model._is_multilabel:
        given = labels[rows]
        suggested = np.where(is_suspect[rows] | (given < 0), proba[rows] > 0.5, given)
    else:
        given, suggested = model.classes_[labels[rows]], model.classes_[proba[rows].argmax(axis=1)]
    doubts = np.where(weights > 0, 1 - given_proba.astype(float), np.nan)
    return LabelIssues(rows, given, suggested, doubts, model.classes_)


def _find_atypical(given_proba: Host, labels: Host, weights: Host) -> Host:
    """Return a mask of the rows whose label is improbable relative to its own class.

    Most correct rows of a rare class have a low probability. A row is atypical if its odds are
    below the class's prior odds, so that X is evidence against the label, or far below the odds of
    the class's mean probability.
    """
    totals = np.bincount(labels, weights).clip(1e-300)
    means = np.bincount(labels, np.where(weights > 0, given_proba, 0) * weights) / totals
    thresholds = np.maximum(
        _divide_odds(totals / totals.sum(), _PRIOR_ODDS_RATIO),
        _divide_odds(means, _MEAN_ODDS_RATIO),
    )
    return np.asarray(given_proba < thresholds.take(labels))


def _divide_odds(proba: Host, ratio: float) -> Host:
    return np.asarray(proba / (proba + ratio * (1 - proba)))
