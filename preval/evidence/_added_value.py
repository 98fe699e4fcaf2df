"""Test whether X predicts y conditionally on covariates."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from preval._estimators.estimators import PreVal
from preval._inputs.row_order import align_rows
from preval._utils.types import Host
from preval.evidence._association import measure_associations
from preval.evidence._folds import assign_folds
from preval.evidence._gain import estimate_held_out_gain
from preval.evidence._residuals import Residuals
from preval.evidence._study import Study, check_count
from preval.evidence._tables import Displayable, Table


@dataclass(frozen=True, repr=False, eq=False)
class AddedValue(Displayable):
    """The result of :func:`added_value`.

    Attributes
    ----------
    p_value : float
        For the null hypothesis that X is independent of y, given the covariates.
    gain : float
        How much X lowers the cross-validated log-loss. It is negative if X raises it.
    low, high : float
        A 95% interval for the gain.
    covariates_loss : float
        The cross-validated log-loss of the covariates alone.
    statistic : float
        The correlation of the covariate model's residuals with their held-out scores from X.
    null : ndarray of shape (draws,)
        The statistic for each draw of labels from the covariates' model.
    """

    p_value: float
    gain: float
    low: float
    high: float
    covariates_loss: float
    statistic: float
    null: Host

    def _build_sections(self) -> Sequence[str | Table]:
        return [
            f"p = {self.p_value:.3g} from {len(self.null):,} draws. Log-loss is "
            f"{self.covariates_loss:.3f} with the covariates alone, and "
            f"{self.covariates_loss - self.gain:.3f} with X too: a gain of {self.gain:.3f} "
            f"(95% interval {self.low:.3f} to {self.high:.3f})."
        ]


def added_value(
    model: PreVal,
    X: Any,
    y: Any,
    covariates: Any,
    groups: Any = None,
    *,
    draws: int = 999,
    sample_weight: Any = None,
    seed: Any = 0,
) -> AddedValue:
    """Test whether X predicts y beyond the covariates, and estimate the log-loss gain.

    The statistic measures how well X predicts the residuals of the covariates' model on held-out
    rows. Null labels are drawn from that model, so X may be correlated with the covariates.

    Parameters
    ----------
    model : PreVal
        Supplies the parameters. It need not be fitted, and is not modified.
    X, y, groups
        As for ``PreVal.fit``, with one target.
    covariates : array-like of shape (n,) or (n, q)
        The baseline predictors. They may have missing values and categorical columns.
    draws : int, default 999
        The p-value is a multiple of 1/(draws + 1).
    sample_weight : array-like of shape (n,), optional
        Weights for the gain. The test treats them as :func:`permutation_test` does.
    seed : int or numpy.random.Generator, default 0
        Seeds the draws and the folds.

    Returns
    -------
    AddedValue
        The ``p_value`` and the ``gain``.
    """
    count, rng = check_count("draws", draws, 1) + 1, np.random.default_rng(seed)
    X, y, covariates, groups, sample_weight = align_rows(
        X, y=y, covariates=covariates, groups=groups, sample_weight=sample_weight
    )
    study = Study(model, X, y, groups, sample_weight, class_weight=None)
    study.check_single_target("added_value")
    covariates = _convert_to_2d(covariates)
    study.check_index_alignment(covariates=covariates)
    overrides = {"lambdas": None, "unpenalized": None, "max_features": None, "standardize": True}
    try:
        baseline = Study(
            model, covariates, y, groups, sample_weight, class_weight=None, **overrides
        )
    except (TypeError, ValueError) as error:
        error_type = TypeError if isinstance(error, TypeError) else ValueError
        raise error_type(f"covariates cannot be fitted in place of X. {error}") from None
    study.split_dependent_rows()
    study.check_confounding()
    baseline.observations, baseline.segments = study.observations, study.segments
    folds, analysis_set = assign_folds(study, None, rng), study.build_analysis_set()
    residuals = Residuals(baseline, covariates, analysis_set)
    statistics = measure_associations(
        study, analysis_set, partial(residuals.generate_draws, count, rng.integers(2**63)), count
    )
    loss, gain = estimate_held_out_gain(study, X, baseline, covariates, folds)
    return AddedValue(
        statistics.compute_p_value(),
        *gain,
        loss,
        float(statistics.correlation[0]),
        statistics.correlation[1:],
    )


def _convert_to_2d(covariates: Any) -> Any:
    if covariates is None:
        raise ValueError("covariates is None. To test without covariates, use permutation_test.")
    if hasattr(covariates, "to_frame"):
        return covariates.to_frame()
    if isinstance(covariates, list | tuple):
        covariates = np.array(covariates, object)
    return covariates[:, None] if getattr(covariates, "ndim", 2) == 1 else covariates
