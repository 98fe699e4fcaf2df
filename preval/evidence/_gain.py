"""Cross-validate the covariates' model, alone and joined with that of X."""

from typing import Any, NamedTuple

import numpy as np

from preval._estimators.estimators import PreVal
from preval._estimators.held_out import get_scored_row_indices
from preval._fit.losses import build_loss
from preval._fit.stacking import Blend, fit_stacking_weights
from preval._utils.softmax import normalize, shift_to_zero
from preval._utils.types import Host
from preval.backend import get_backend
from preval.evidence._folds import Folds, JackknifeVariance, fit_folds, predict_fold_proba
from preval.evidence._intervals import Metric, Sampling, compute_interval
from preval.evidence._metrics import compute_mean_error, compute_row_losses
from preval.evidence._study import Study


class _Join(NamedTuple):
    classes: Host
    """Those that could be held out. The others keep the covariates' probabilities."""
    blend: Blend

    def apply(self, base_proba: Host, proba: Host) -> Host:
        first, second = (_compute_logits(P[:, self.classes]) for P in (base_proba, proba))
        logits = self.blend.combine(first, second)[0] + self.blend.offsets.T
        joined = base_proba.copy()
        logits = np.vstack([0 * logits, logits]) if len(logits) == 1 else logits
        totals = joined[:, self.classes].sum(axis=1, keepdims=True)
        joined[:, self.classes] = normalize(np, shift_to_zero(logits))[0].T * totals
        return joined


def estimate_held_out_gain(
    study: Study, X: Any, base: Study, covariates: Any, folds: Folds
) -> tuple[float, Metric]:
    """Return the covariates' loss, and by how much X lowers it."""
    (rows, weights, units, *_), jackknife = study.observations, JackknifeVariance(folds)
    labels, (base_losses, gains) = study.labels[rows], np.empty((2, len(rows)))
    models, joins = fit_folds([study, base], folds, _fit_join)
    for fold, ((first, second), join) in enumerate(zip(models, joins, strict=True)):
        is_held_out = folds.indices == fold
        pair = predict_fold_proba(study, first, X), predict_fold_proba(base, second, covariates)
        fold_losses = compute_row_losses(pair[1], labels)
        fold_gains = fold_losses - compute_row_losses(
            pair[1] if join is None else join.apply(pair[1], pair[0]), labels
        )
        base_losses[is_held_out] = fold_losses[is_held_out]
        gains[is_held_out] = fold_gains[is_held_out]
        jackknife.add(fold_gains)
    tested = folds.is_tested
    loss = float(np.average(base_losses[tested], weights=weights[tested]))
    gain = compute_mean_error(gains[tested], weights[tested], loss)  # X could explain a further row
    sampling = Sampling.from_influence(units[tested], weights[tested], gain.influence)
    return loss, compute_interval(
        gain, sampling, 1 + jackknife.compute_excess_variance(gains, weights)
    )


def _fit_join(first: PreVal, second: PreVal) -> _Join | None:
    """Stack two models by their held-out logits, or return None if no rows can."""
    _, own, other = np.intersect1d(
        get_scored_row_indices(first), get_scored_row_indices(second), return_indices=True
    )
    is_used = (first.loo_weights_[own] > 0) & (second.loo_weights_[other] > 0)
    own, other = own[is_used], other[is_used]
    present, labels = np.unique(first.loo_labels_[own], return_inverse=True)
    if len(present) < 2 or np.isnan(first.loo_log_loss_ + second.loo_log_loss_):
        return None
    weights = first.loo_weights_[own].astype(float)
    size = weights.sum() ** 2 / (weights**2).sum()
    priors = np.bincount(labels, weights)[None] / weights.sum()
    loss = build_loss(get_backend("numpy"), labels[None], weights, priors, weights.dtype)
    base_logits = _compute_logits(second.loo_proba_[np.ix_(other, present)])
    logits = _compute_logits(first.loo_proba_[np.ix_(own, present)])
    blend, _, gains = fit_stacking_weights(loss, base_logits, logits, size, is_complementary=True)
    return _Join(present, blend) if gains[0] > 0 else None


def _compute_logits(proba: Host) -> Host:
    """Return (1, m, n)."""
    logits = np.log(np.fmax(proba.T, 1e-30), dtype=np.float64, order="C")
    return np.asarray((logits[1:] - logits[0] if len(logits) == 2 else logits)[None])
