"""Test whether a model predicts the labels better than chance."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from preval._estimators.estimators import PreVal
from preval._inputs.row_order import align_rows
from preval._utils.types import Host
from preval.evidence._analysis_set import AnalysisSet
from preval.evidence._association import (
    build_contrasts,
    compute_tail_fraction,
    measure_associations,
)
from preval.evidence._shuffling import Shuffler
from preval.evidence._study import Study, check_count
from preval.evidence._tables import Displayable, Table


@dataclass(frozen=True, repr=False, eq=False)
class PermutationTest(Displayable):
    """The result of :func:`permutation_test`.

    Attributes
    ----------
    p_value : float
        For the null hypothesis that X and y are independent. It is at least
        1/(permutations + 1).
    statistic : float
        The correlation of the labels with their held-out scores.
    null : ndarray of shape (permutations,)
        The statistic for each permutation.
    """

    p_value: float
    statistic: float
    null: Host
    _has_blocks: bool = False

    def _build_sections(self) -> Sequence[str | Table]:
        return [
            f"p = {self.p_value:.3g} from {len(self.null):,} permutations. Held-out scores "
            f"correlate with the labels at {self.statistic:.3f}; 95% of permutations stay under "
            f"{np.quantile(self.null, 0.95):.3f}."
            + " The rows are serially dependent, so runs of labels were permuted."
            * self._has_blocks
        ]


def permutation_test(
    model: PreVal,
    X: Any,
    y: Any,
    groups: Any = None,
    permutations: int = 999,
    *,
    sample_weight: Any = None,
    seed: Any = 0,
) -> PermutationTest:
    """Test whether X predicts y better than chance.

    Each permutation of the labels gets its own ridge fit and its own λ, and is scored on held-out
    rows. All share one Gram matrix, unless ``max_features`` or ``unpenalized`` is set: then each
    is a full refit.

    Parameters
    ----------
    model : PreVal
        Supplies the parameters. It need not be fitted, and is not modified.
    X, y, groups
        As for ``PreVal.fit``, with one target. Whole groups exchange their labels. Without groups,
        duplicates and near-duplicates keep a common label. If the rows are serially dependent,
        runs of equal labels are permuted as blocks.
    permutations : int, default 999
        The p-value is a multiple of 1/(permutations + 1).
    sample_weight : array-like of shape (n,), optional
        A weight of 0 excludes a row, and weights of low-cardinality rows are frequencies. Other
        weights add no observations, so the test ignores them.
    seed : int or numpy.random.Generator, default 0
        Seeds the permutations.

    Returns
    -------
    PermutationTest
        The ``p_value``, the ``statistic`` and its ``null`` distribution.

    Raises
    ------
    ValueError
        If X is strongly autocorrelated and y has too few runs for a valid test.
    """
    count = check_count("permutations", permutations, 1) + 1
    X, y, groups, sample_weight = align_rows(X, y=y, groups=groups, sample_weight=sample_weight)
    study, rng = Study(model, X, y, groups, sample_weight), np.random.default_rng(seed)
    study.check_single_target("permutation_test")
    study.split_dependent_rows()
    study.check_confounding()
    analysis_set = study.build_analysis_set()
    classes, labels, permute_labels = _prepare_permutations(study, analysis_set)
    contrast_matrix, permutation_seed = build_contrasts(len(classes)), rng.integers(2**63)

    def generate_labels() -> Iterator[Host]:
        """Yield the observed labels, and then the same permutations on every call."""
        yield labels
        permutation_rng = np.random.default_rng(permutation_seed)
        for _ in range(count - 1):
            yield permute_labels(permutation_rng)

    def generate_responses() -> Iterator[Host]:
        return (contrast_matrix.take(draw, axis=1) for draw in generate_labels())

    if study.options.max_features is None and study.options.unpenalized is None:
        statistics = measure_associations(study, analysis_set, generate_responses, count)
        values, p_value = statistics.correlation, statistics.compute_p_value()
    else:
        draws = study.track("permutations", generate_labels())
        values = np.array(
            [_compute_refit_correlation(study, analysis_set, classes[draw]) for draw in draws]
        )
        p_value = compute_tail_fraction(values)
    return PermutationTest(p_value, float(values[0]), values[1:], study.segments is not None)


def _prepare_permutations(
    study: Study, analysis_set: AnalysisSet
) -> tuple[Host, Host, Callable[[np.random.Generator], Host]]:
    """Return the classes, the analysis set's indices into them, and a function to permute those."""
    if study.segments is None:
        classes, labels = np.unique(study.labels[analysis_set.rows], return_inverse=True)
        return classes, labels, Shuffler(labels, analysis_set.units).permute_labels
    # Blocks move with their buffers and, without groups, across segments.
    (rows, _, units, *_), is_included = study.observations, analysis_set.is_included
    classes, labels = np.unique(study.labels[rows], return_inverse=True)
    shuffler = Shuffler(labels, units * (study.groups is not None), study.segments.blocks)
    return classes, labels[is_included], lambda rng: shuffler.permute_labels(rng)[is_included]


def _compute_refit_correlation(study: Study, analysis_set: AnalysisSet, labels: Host) -> float:
    """Return the correlation of ``labels`` with the held-out probabilities of a full refit."""
    model = study.fit_labels(analysis_set, labels)
    is_scored = model.loo_weights_ > 0
    if not is_scored.any() or np.isnan(model.loo_proba_[is_scored]).any():
        return 0.0
    weights = model.loo_weights_[is_scored]
    indicators = np.eye(len(model.classes_))[model.loo_labels_]
    proba, indicators = (
        (A - np.average(A, axis=0, weights=weights)) * np.sqrt(weights)[:, None]
        for A in (model.loo_proba_[is_scored], indicators[is_scored])
    )
    norm_product = np.sqrt((proba**2).sum() * (indicators**2).sum())
    return float((proba * indicators).sum() / (norm_product or 1.0))
