"""Assign observations to cross-validation folds, and fit a model for each fold."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from preval._estimators.estimators import PreVal
from preval._estimators.held_out import has_held_out
from preval._problem.holdout import mark_multigroup_classes
from preval._utils.types import Host
from preval.backend._devices import to_host
from preval.evidence._segments import exempt_rare_classes
from preval.evidence._study import Study, check_count

Summary = TypeVar("Summary")

_MAX_TEN_FOLD_UNITS = 500  # up to this count, fits are fast and each held-out unit matters
_MAX_UNTESTABLE_FRACTION = 0.02  # of the total weight
_MAX_MOVES = 200  # two folds may have no assignment that spreads every class
_TUNING_INFLATION = 2  # in simulations, tuning λ and the scale about doubles the covariances


class Folds(NamedTuple):
    indices: Host
    """Each observation's fold index."""
    is_tested: Host
    """False where the observation's class is in no other fold, and so not in its training set."""
    neighbor_folds: Host | None = None
    """(2, n): the folds of ``Segments.neighbors``, whose fits also exclude the observation."""

    @property
    def fold_count(self) -> int:
        return int(self.indices.max()) + 1


class JackknifeVariance:
    """Accumulates the jackknife variance of each observation's loss across the fold models.

    Each row is used for both training and testing, so the losses are correlated. The covariances
    add about this much to the variance of the mean loss, and at most double it.
    """

    def __init__(self, folds: Folds) -> None:
        self._folds, self._sums = folds, np.zeros((2, len(folds.indices)))

    def add(self, losses: Host) -> None:
        """Add every observation's loss under one fold's model."""
        self._sums += losses, losses**2

    def compute_excess_variance(self, held_out_losses: Host, weights: Host) -> float:
        """Return the variance that the covariances add, as a fraction of the i.i.d. variance."""
        count, weights = self._folds.fold_count, weights * self._folds.is_tested
        mean, mean_square = self._sums / count
        jackknife_variance = np.average(mean_square - mean**2, weights=weights) * (count - 1)
        deviations = held_out_losses - np.average(held_out_losses, weights=weights)
        iid_variance = np.average(deviations**2, weights=weights)
        return float(np.clip(_TUNING_INFLATION * jackknife_variance / (iid_variance or 1.0), 0, 1))


def assign_folds(study: Study, fold_count: int | None, rng: np.random.Generator) -> Folds:
    """Assign whole units to folds, stratified by each unit's rarest class."""
    _, weights, units, strata, _ = study.observations
    totals, unit_count = np.bincount(strata, weights), units.max() + 1
    unit_strata = np.full(unit_count, len(totals))
    np.minimum.at(unit_strata, units, np.argsort(np.argsort(totals)).take(strata))
    if fold_count is None:
        fold_count = 10 if unit_count <= _MAX_TEN_FOLD_UNITS else 5
    # With more folds than the largest class has units, some would have no pair for the AUC.
    # Mixed groups pool the AUC across folds.
    max_count = int(unit_count if study.has_mixed_groups else np.bincount(unit_strata).max())
    fold_count = min(check_count("folds", fold_count, 2), max(max_count, 2))
    order = np.lexsort((rng.random(unit_count), unit_strata))
    unit_folds = np.empty(unit_count, np.intp)
    unit_folds[order] = np.arange(unit_count) % fold_count
    folds = unit_folds.take(units)
    if study.has_mixed_groups and not study.is_multilabel:
        _spread_classes(folds, units, strata, fold_count, rng)
    neighbor_folds = None if study.segments is None else folds[study.segments.neighbors]
    return Folds(folds, _find_testable(study, folds), neighbor_folds)


def fit_folds(
    studies: list[Study], folds: Folds, summarize: Callable[..., Summary]
) -> tuple[list[list[PreVal]], list[Summary]]:
    """Return each fold's models, one for each study, and the result of ``summarize(*models)``.

    ``loo_proba_`` can be large, so it may be deleted after ``summarize``. Predict after all fits:
    NumPy's spinning threads would otherwise compete with those of the next fit.
    """
    models, summaries = [], []
    for fold in studies[0].track("folds", range(folds.fold_count)):
        weights = _compute_training_weights(studies[0], folds, fold)
        models.append([study.fit(weights) for study in studies])
        summaries.append(summarize(*models[-1]))
        for study, model in zip(studies, models[-1], strict=True):
            if not study.scores_zero_weight_rows:
                del model.loo_proba_, model.loo_labels_
    return models, summaries


def predict_fold_proba(study: Study, model: PreVal, X: Any) -> Host:
    """Return a fold model's probabilities for every observation."""
    is_stored = study.scores_zero_weight_rows and has_held_out(model) and model.loo_rows_ is None
    proba = model.loo_proba_ if is_stored else predict_host_proba(model, X)
    return proba[study.observations.rows].astype(float, copy=False)


def predict_host_proba(model: Any, X: Any) -> Host:
    return np.asarray(to_host(model.predict_proba(X)))


def _spread_classes(
    folds: Host, units: Host, labels: Host, fold_count: int, rng: np.random.Generator
) -> None:
    """Move units between ``folds``, in place, until each class in several units is in two folds."""
    class_count = labels.max() + 1
    is_separable = mark_multigroup_classes(labels, units, class_count)
    for _ in range(_MAX_MOVES):
        is_confined = is_separable & ~mark_multigroup_classes(labels, folds, class_count)
        if not is_confined.any():
            return
        index = rng.choice(np.flatnonzero(is_confined.take(labels)))
        folds[units == units[index]] = (folds[index] + rng.integers(1, fold_count)) % fold_count


def _compute_training_weights(study: Study, folds: Folds, fold: int) -> Host:
    """Return the observations' weights, with 0 for the fold and for its buffers."""
    is_training = folds.indices != fold
    if folds.neighbor_folds is not None:
        is_distant = (folds.neighbor_folds[:, is_training] != fold).all(axis=0)
        is_training[is_training.copy()] = exempt_rare_classes(
            is_distant, study.observations.strata[is_training]
        )
    return np.asarray(study.observations.weights * is_training)


def _find_testable(study: Study, folds: Host) -> Host:
    """Return a mask of the observations whose class is in at least two folds."""
    rows, weights, *_ = study.observations
    if study.is_multilabel:  # a label with no positives gets its base rate
        return np.ones(len(rows), bool)
    labels, k = study.labels.take(rows), len(study.classes)
    is_testable, sizes = mark_multigroup_classes(labels, folds, k), np.bincount(labels, minlength=k)
    is_confined = ~is_testable & (sizes > 1) & study.has_groups
    confined_weight = weights[is_confined.take(labels)].sum()
    if is_testable.sum() < 2 or confined_weight > _MAX_UNTESTABLE_FRACTION * weights.sum():
        name = study.classes.tolist()[(~is_testable * sizes).argmax()]
        raise ValueError(
            f"Class {name!r} has no two independent rows: it has one row, its duplicates or one "
            "group, so no fold can both train and test on it. Add data, or remove the class."
        )
    return np.asarray(is_testable.take(labels))
