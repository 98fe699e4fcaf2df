"""Validated training data, with its column statistics."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from preval._inputs.labels import (
    EncodedLabels,
    compute_class_weights,
)
from preval._problem.shared_gram import SharedGram
from preval._problem.strata import stratify_by_rarest_label
from preval._runtime.runtime import Runtime
from preval._sources.arrays import ArraySource
from preval._sources.batches import BatchSource
from preval._sources.blocks import Source
from preval._sources.imputed import Imputation, ImputedSource
from preval._sources.missing_values import impute_with_statistics, update_imputation
from preval._sources.statistics import DataStatistics, compute_statistics
from preval._utils.types import Host
from preval.backend import Backend


@dataclass(frozen=True)
class Dataset:
    """Each vector but ``classes`` has an entry for each row."""

    backend: Backend
    source: Source
    statistics: DataStatistics
    y: EncodedLabels
    """The user's labels, including any that have no weight."""
    classes: Host
    """The positions in ``y.values`` of the classes that have weight. Only they are fitted."""
    labels: Host
    """Positions in ``classes``."""
    weights: Host
    """For the fit. They include the class weights, and are 0 for excluded outliers."""
    given_weights: Host
    """For the estimates: the same, before outliers were excluded."""
    sample_weights: Host
    """Without the class weights, which never count observations."""
    groups: Host | None = None
    has_few_shot_groups: bool = False
    """Whether the groups join unrelated rows of small classes."""
    originals: Host | None = None
    """For each row itself or, if it was interpolated from others, the row that took its weight."""
    projections: Host | None = None
    """Sort keys for rows whose sums are equal, if many are."""
    nonempty_columns: Host | None = None
    """True for the user's columns that the source has, if empty ones were dropped."""
    imputation: Imputation | None = None
    """How ``source`` is imputed, if X has missing values."""
    has_fixed_imputation: bool = False
    """Whether ``reweight`` keeps the imputed values."""
    indicators: Host | None = None
    """The packed indicators of many targets. ``y`` then holds each row's as one value, and
    ``labels`` only stratify."""
    indicator_count: int = 0
    shared: SharedGram | None = None
    """From a fit to more of the same rows."""

    @property
    def given_source(self) -> Source:
        return self.source if self.imputation is None else self.imputation.source

    @property
    def last_order(self) -> Host | None:
        """The row indices in the order of the last pass, if X comes in batches."""
        return getattr(self.given_source, "last_order", None)

    @property
    def indicator_columns(self) -> Host:
        """The columns that have a missing-value indicator."""
        return (
            np.zeros(0, np.intp) if self.imputation is None else self.imputation.indicator_columns
        )

    def enable_random_access(self, runtime: Runtime) -> "Dataset":
        """Copy batches to an array, so that rows can be read group by group."""
        if not isinstance(batches := self.given_source, BatchSource):
            return self
        source = ArraySource(batches.random_access_copy, runtime)
        if self.imputation is None:
            return replace(self, source=source)
        imputation = self.imputation._replace(source=source)
        return replace(self, source=ImputedSource(imputation, runtime), imputation=imputation)

    def reweight(self, weights: Host, runtime: Runtime) -> "Dataset":
        """Return the data with other weights for the fit. This reads X for its moments again."""
        source, imputation = self.source, self.imputation
        if imputation is not None and not self.has_fixed_imputation:
            imputation = update_imputation(imputation, weights, runtime)
        if imputation is None:
            columns = compute_statistics(source, weights, runtime).columns
        else:
            source, (columns, *_) = impute_with_statistics(imputation, weights, runtime)
        statistics = self.statistics._replace(columns=columns)
        return replace(
            self, source=source, statistics=statistics, weights=weights, imputation=imputation
        )


def select_target(data: Dataset, y: EncodedLabels, class_weight: Any, runtime: Runtime) -> Dataset:
    """Return the data for one of its many targets."""
    classes, labels, weights = apply_class_weights(y, data.given_weights, class_weight)
    data = replace(data, y=y, classes=classes, labels=labels, given_weights=weights)
    data = replace(data, indicators=None, indicator_count=0)
    return data if np.array_equal(weights, data.weights) else data.reweight(weights, runtime)


def select_indicators(
    data: Dataset, indicators: Host, indicator_count: int, is_known: Host, runtime: Runtime
) -> Dataset:
    """Return the data for some of its indicators, with weight only where they are known."""
    if indicator_count == data.indicator_count and is_known.all():
        return data
    weights = data.weights * is_known
    labels = stratify_by_rarest_label(indicators, indicator_count, weights)
    data = replace(
        data,
        classes=np.arange(labels.max() + 1),
        labels=labels,
        given_weights=data.given_weights * is_known,
        sample_weights=data.sample_weights * is_known,
        indicators=indicators,
        indicator_count=indicator_count,
    )
    return data if is_known.all() else data.reweight(weights, runtime)


def check_total_weight(weight: float) -> None:
    if weight == 0:
        raise ValueError("All weights are zero, which leaves nothing to fit.")
    if not np.isfinite(weight):
        raise ValueError("The weights are so large that their sum overflows. Rescale them.")


def apply_class_weights(
    y: EncodedLabels, weights: Host, class_weight: Any
) -> tuple[Host, Host, Host]:
    """Return the classes that have any weight, the rows' labels among them, and their weights."""
    values, codes = y
    totals = np.bincount(codes, weights, len(values))
    if class_weight is not None and totals.any():
        factors = compute_class_weights(class_weight, values, totals)
        weights, totals = weights * factors[codes], totals * factors
    has_weight = totals > 0
    check_total_weight(float(totals.max()) * len(totals))
    if has_weight.sum() < 2:
        name = values[has_weight].tolist()[0]
        raise ValueError(f"y has only one class with any weight ({name!r}); 2 or more are needed.")
    if not has_weight.all():  # rows with no weight take a neighboring label, which is never used
        codes = np.maximum(has_weight.cumsum(dtype=np.int32) - 1, 0)[codes]
    return np.flatnonzero(has_weight), codes, weights
