"""Residuals of the covariates' model: the observed ones, and draws from their null distribution."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.linalg import orth

from preval._utils.arrays import is_sparse
from preval._utils.types import Host
from preval.evidence._analysis_set import AnalysisSet
from preval.evidence._association import build_contrasts
from preval.evidence._folds import predict_host_proba
from preval.evidence._study import Study

_COLLINEARITY_TOLERANCE = 1e-7
_MIN_FLIPPED_GROUPS = 8  # fewer have too few sign patterns for a p-value of 0.01


class Residuals:
    """Residuals that are orthogonal to the covariates' terms.

    The covariates' model is penalized, so X could predict its raw residuals merely by being
    correlated with the covariates.
    """

    def __init__(self, baseline: Study, covariates: Any, analysis_set: AnalysisSet) -> None:
        rows, self._units, weights, *_ = analysis_set
        model = baseline.fit(baseline.observations.weights)
        self._has_pure_units = analysis_set.has_pure_units
        if 2 * model.coef_.shape[1] > len(rows):
            raise ValueError(
                f"covariates has {model.coef_.shape[1]:,} terms for {len(rows):,} rows, which "
                "leaves too few degrees of freedom. Use at most half as many terms as rows."
            )
        classes, self._labels = np.unique(baseline.labels[rows], return_inverse=True)
        proba = predict_host_proba(model, covariates)[np.ix_(rows, classes)]
        self._proba = proba / proba.sum(axis=1, keepdims=True)
        self._contrasts, self._sqrt_weights = build_contrasts(len(classes)), np.sqrt(weights)
        terms = model.to_terms(covariates)[rows]
        terms = np.column_stack([terms.toarray() if is_sparse(terms) else terms, self._proba])
        terms = terms - np.average(terms, axis=0, weights=weights)
        intercepts, unit_count = np.ones(len(rows)), self._units.max() + 1
        has_mixed_groups = baseline.groups is not None and not self._has_pure_units
        if has_mixed_groups and unit_count < _MIN_FLIPPED_GROUPS:
            # Remove each group's mean instead, and flip rows or blocks within the groups.
            intercepts, self._units = np.eye(unit_count)[self._units], np.arange(len(rows))
            if baseline.segments is not None:
                self._units = baseline.segments.blocks[analysis_set.is_included]
        terms = np.column_stack([terms, intercepts]) * self._sqrt_weights[:, None]
        terms /= np.linalg.norm(terms, axis=0).clip(1e-300)
        self._basis = orth(terms, _COLLINEARITY_TOLERANCE)

    def generate_draws(self, count: int, seed: Any) -> Iterator[Host]:
        """Yield the observed (k − 1, n) residuals, and then ``count`` − 1 null draws."""
        rng, units = np.random.default_rng(seed), self._units
        expected = self._contrasts @ self._proba.T
        yield (observed := self._orthogonalize(self._contrasts[:, self._labels] - expected))
        sizes = np.bincount(units)
        # A pure unit draws its one label from the mean of its rows' probabilities.
        cdf = np.array([np.bincount(units, p) / sizes for p in self._proba.T]).cumsum(axis=0)
        for _ in range(count - 1):
            if self._has_pure_units:
                labels = (rng.random(len(sizes)) > cdf[:-1]).sum(axis=0)
                yield self._orthogonalize(self._contrasts[:, labels.take(units)] - expected)
            else:  # one sign flip for each unit preserves the correlation within it
                yield self._orthogonalize(observed * rng.choice([-1, 1], len(sizes)).take(units))

    def _orthogonalize(self, residuals: Host) -> Host:
        residuals = residuals * self._sqrt_weights
        residuals -= residuals @ self._basis @ self._basis.T
        # If the covariates determine y, a correlation would magnify the rounding errors.
        is_nonzero = np.abs(residuals).max() > _COLLINEARITY_TOLERANCE
        return np.asarray(residuals * is_nonzero / self._sqrt_weights)
