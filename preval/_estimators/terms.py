"""A fitted model's mapping from the columns of X to its terms."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from preval._inputs.encoding import Encoding
from preval._inputs.missing_values import impute_sparse, warn_if_all_missing
from preval._utils.arrays import get_float_dtype, is_sparse
from preval._utils.imputation import fill_gaps
from preval._utils.types import Host


class Imputation(NamedTuple):
    """Indices refer to the terms of the encoding, which precede the missing-value indicators."""

    means: Host
    indicator_columns: Host
    """The terms that have a missing-value indicator."""
    incomplete_columns: Host
    """The terms that had a missing value in training."""


class Terms(NamedTuple):
    encoding: Encoding
    imputation: Imputation | None
    """None if the model rejects missing values."""

    @property
    def width(self) -> int:
        return int(self.encoding.get_term_starts()[-1]) + (
            len(self.imputation.indicator_columns) if self.imputation else 0
        )

    def get_names(self, labels: Sequence[Any] | None = None) -> list[str]:
        names = self.encoding.get_term_names(labels)
        indicator_columns = () if self.imputation is None else self.imputation.indicator_columns
        return names + [f"{names[term]} is missing" for term in indicator_columns]

    def find_empty_columns(self, stds: Host) -> frozenset[int]:
        """Return the numeric columns that had no value in training, or none but 0."""
        if self.imputation is None:
            return frozenset()
        means, indicator_columns, incomplete = self.imputation
        terms = incomplete[(means[incomplete] == 0) & (stds[incomplete] == 0)]
        if not len(terms):
            return frozenset()
        columns = self.encoding.find_source_columns(np.setdiff1d(terms, indicator_columns)).tolist()
        return frozenset(columns).difference(self.encoding.expansions)

    def impute(self, xp: Any, block: Any) -> Any:
        """Return ``block`` with missing values imputed and missing-value indicators appended."""
        assert self.imputation is not None
        means, indicator_columns, _ = self.imputation
        if is_sparse(block):
            return impute_sparse(block, means, indicator_columns)
        block = block.astype(get_float_dtype(block.dtype), copy=False)
        return fill_gaps(xp, block, xp.asarray(means), xp.asarray(indicator_columns))

    def warn_about_missing_terms(self, term_indices: Host, row_count: int) -> None:
        """``term_indices`` lists the terms that are missing in all ``row_count`` rows."""
        assert self.imputation is not None
        newly_missing = np.setdiff1d(term_indices, self.imputation.incomplete_columns)
        indices = np.unique(self.encoding.find_source_columns(newly_missing)).tolist()
        names = self.encoding.columns
        warn_if_all_missing([names[index] for index in indices] if names else indices, row_count)
