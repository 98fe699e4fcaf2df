"""A model's parameters and validated data, prepared for repeated fits."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from numbers import Integral
from typing import Any, TypeVar

import numpy as np

from preval._estimators.diagnostics import warn_about_data
from preval._estimators.estimators import PreVal, encode_features
from preval._fit.pipeline import run_pipeline
from preval._inputs.encoding import Encoding
from preval._inputs.features import check_features
from preval._inputs.label_matrix import is_label_matrix, read_label_matrix, unpack_label_matrix
from preval._inputs.labels import check_index_order, check_labels, encode_groups, encode_labels
from preval._inputs.missing_values import NonFiniteValueError
from preval._inputs.options import Options, check_options, resolve_column_options
from preval._problem.dataset import Dataset
from preval._problem.reading import from_arrays
from preval._runtime.progress import Progress
from preval._runtime.runtime import Runtime
from preval._utils.types import Host, Matrix
from preval.evidence._analysis_set import AnalysisSet, select_analysis_set
from preval.evidence._segments import GROUPS_ADVICE, Segments, find_segments
from preval.evidence._units import find_observations

Item = TypeVar("Item")


class Study:
    segments: Segments | None = None

    def __init__(
        self, model: PreVal, X: Any, y: Any, groups: Any, sample_weight: Any, **overrides: Any
    ) -> None:
        """``overrides`` replace parameters of ``model``."""
        if not isinstance(model, PreVal):
            raise TypeError(
                f"model must be a PreVal, not {type(model).__name__}. Apply any steps that ignore "
                "y to X first, and select columns with max_features."
            )
        options = check_options(model.get_params() | overrides)
        self._model, self._progress = model, Progress(options.verbose)
        self.options, self._features = replace(options, verbose=False), check_features(X)
        self._encoding, self.matrix = encode_features(
            self._features, options, y=y, sample_weight=sample_weight, groups=groups
        )
        self.row_count = n = self.matrix.shape[0]
        self.groups, self.is_multilabel = encode_groups(groups, n), is_label_matrix(y)
        if self.is_multilabel:
            self._y, self.classes = label_matrix = read_label_matrix(y)
            self.labels = unpack_label_matrix(label_matrix)
            options = replace(self.options, indicator_count=len(self.classes))
        else:
            self._y = check_labels(y, n)
            self.classes, self.labels = encode_labels(self._y)
            options = self.options

        def read_dataset(options: Options, runtime: Runtime) -> Dataset:
            return from_arrays(self.matrix, self._y, sample_weight, self.groups, options, runtime)

        try:
            self.observations, self._shared_gram = run_pipeline(
                self.matrix,
                read_dataset,
                find_observations,
                resolve_column_options(options, self._encoding),
            )
        except NonFiniteValueError as error:
            raise self._encoding.locate_error(error) from None

    @property
    def scores_zero_weight_rows(self) -> bool:
        """Whether a fit's ``loo_proba_`` holds its final predictions for zero-weight rows.

        That is so for a wide fit of one target, and saves a pass over X for each fold.
        """
        return self._shared_gram is not None and not self.is_multilabel

    @property
    def has_groups(self) -> bool:
        """Whether the units are the user's groups or segments, and not sets of duplicates."""
        return self.groups is not None or self.segments is not None

    @property
    def has_mixed_groups(self) -> bool:
        """Whether some group or segment has several classes."""
        return self.has_groups and not self.has_pure_units()

    def split_dependent_rows(self) -> None:
        """Set ``segments`` if the rows are serially dependent, and make them the units."""
        labels = encode_labels(self._y).codes if self.is_multilabel else self.labels
        self.segments = find_segments(
            self.matrix, labels, self.observations, self.groups is not None, self.options.max_memory
        )
        if self.segments is not None:
            self.observations = self.observations._replace(units=self.segments.units)

    def check_confounding(self) -> None:
        """Raise or warn if the row order rules out a valid p-value."""
        if self.segments is None or not self.segments.is_confounded:
            return
        cause = self.segments.describe()
        if self.segments.is_untestable:
            raise ValueError(f"{cause} No valid test exists. {GROUPS_ADVICE}")
        warnings.warn(f"{cause} The p-value is unreliable. {GROUPS_ADVICE}", stacklevel=3)

    def fit_all(self) -> PreVal:
        """Fit a new model on all the observations, and warn about the data as ``fit`` does."""
        model = self.fit(self.observations.weights, is_refit=False)
        warn_about_data([model], self._encoding, self.matrix)
        return model

    def fit(self, weights: Host, is_refit: bool = True) -> PreVal:
        """Fit a new model on the observations, with these weights."""
        weights = np.bincount(self.observations.rows, weights, self.row_count)
        groups, encoding, matrix = self.groups, self._encoding, self.matrix
        if groups is not None and np.ptp(groups[weights > 0]) == 0:
            groups = None
        if encoding.expansions:  # the category levels depend on the training rows
            encoding, matrix = encode_features(self._features, self.options, sample_weight=weights)
        return self._fit(encoding, matrix, self._y, weights, groups, is_refit)

    def fit_labels(self, analysis_set: AnalysisSet, labels: Host) -> PreVal:
        """Fit a new model on the analysis set. ``labels`` are indices into ``classes``."""
        X, rows, weights, groups = analysis_set.fit_inputs
        row_labels = np.full(len(weights), labels[0])
        row_labels[rows] = labels
        return self._fit(self._encoding, X, self.classes[row_labels], weights, groups, True)

    def build_analysis_set(self) -> AnalysisSet:
        has_pure_units = self.segments is None and self.has_pure_units()
        return select_analysis_set(
            self.matrix, self.observations, has_pure_units, self.groups, self.segments
        )

    def has_pure_units(self) -> bool:
        """Return whether all the rows of a unit have the same labels."""
        rows, _, units, *_ = self.observations
        representatives = np.empty(units.max() + 1, np.intp)
        representatives[units] = rows
        return np.array_equal(self.labels[rows], self.labels[representatives[units]])

    def track(self, stage: str, steps: Iterable[Item]) -> Iterable[Item]:
        self._progress.set_stage(stage)
        return self._progress.track(steps)

    def check_index_alignment(self, **vectors: Any) -> None:
        check_index_order(self._features.index, **vectors)

    def check_single_target(self, function_name: str) -> None:
        if self.is_multilabel:
            raise ValueError(f"{function_name} tests one target. Pass each column of y in turn.")

    def _fit(
        self, encoding: Encoding, X: Matrix, y: Host, weights: Host, groups: Any, is_refit: bool
    ) -> PreVal:
        options = replace(self.options, is_refit=is_refit)
        shared = self._shared_gram if X is self.matrix else None
        if shared is not None and options.max_memory is not None:
            shared_bytes = sum(
                A.size * A.itemsize for A in (*shared.products, shared.Z) if A is not None
            )
            options = replace(options, max_memory=options.max_memory - shared_bytes)

        def read_dataset(options: Options, runtime: Runtime) -> Dataset:
            return replace(from_arrays(X, y, weights, groups, options, runtime), shared=shared)

        names = self.classes if self.is_multilabel else None
        return self._model.__sklearn_clone__()._fit(X, encoding, read_dataset, options, names)


def check_count(name: str, value: Any, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
    return int(value)
