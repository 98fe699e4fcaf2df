"""The estimators' base class: prediction, export, and assignment of fitted attributes."""

import os
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from importlib import import_module
from types import MappingProxyType
from typing import IO, TYPE_CHECKING, Any, Self
from weakref import WeakKeyDictionary

import numpy as np

from preval._estimators import predict as _predict
from preval._estimators.attributes import build_fitted_attributes, to_builtin_labels
from preval._estimators.label_names import ClassesDescriptor
from preval._estimators.saving import get_saved_state, restore_model
from preval._estimators.sklearn import SklearnClassifier, make_not_fitted_error
from preval._estimators.storage import VersionedStateMixin
from preval._estimators.terms import Imputation, Terms
from preval._inputs.encoding import Encoding, get_table
from preval._inputs.features import Features, check_features, check_same_columns, read_block
from preval._inputs.label_matrix import compute_exact_matches
from preval._inputs.labels import check_index_order, check_labels, check_weights, get_pandas_index
from preval._inputs.missing_values import NonFiniteValueError
from preval._inputs.options import Options, resolve_column_options
from preval._inputs.row_order import align_rows
from preval._inputs.tables.expansions import Expansions, deserialize_expansions
from preval._utils.types import Host
from preval.backend._devices import to_host

if TYPE_CHECKING:
    from preval._fit.outputs.model import FittedModel
    from preval._fit.pipeline import Method, Reader

_ONNX_MODULE = "preval._estimators.onnx"  # it imports skl2onnx, which is optional
# Each model's serialized and deserialized expansions. Their lookup tables are slow to build.
_EXPANSION_CACHE: WeakKeyDictionary[Any, tuple[Any, Expansions]] = WeakKeyDictionary()


class LinearClassifier(VersionedStateMixin, SklearnClassifier):
    classes_: Host = ClassesDescriptor()  # type: ignore[assignment]
    coef_: Host
    intercept_: Host
    n_features_in_: int
    feature_names_in_: Host
    feature_std_: Host
    feature_importances_: Host
    ignored_features_: dict[Any, str]
    lambda_: float
    scale_: float
    path_: Host
    # The defaults apply to a model that was rebuilt from its coefficients.
    _columns: list[Any] | None = None
    _expansions: Mapping[int, Any] = MappingProxyType({})
    _filling: tuple[Host, Host, Host] | None = None
    _float32_is_safe: bool = False
    _is_multilabel: bool = False
    _clip: float | None = None

    @property
    def term_names_(self) -> Host:
        """One name for each column of ``coef_``."""
        return np.array(self._get_terms().get_names(), object)

    def decision_function(self, X: Any) -> Any:
        """Return the logits.

        Parameters
        ----------
        X : array-like of shape (n, p)
            Features of any type that ``fit`` accepts.

        Returns
        -------
        array of shape (n, k), or (n,) for two classes
            With two classes, the log-odds of ``classes_[1]``. Like every prediction, it is
            computed on X's device: on the host, on X's GPU, or lazily for a Dask array.
        """
        return self._apply_link(_predict.get_decision_scores, X)

    def predict(self, X: Any) -> Any:
        """Return the most probable class of each row.

        Parameters
        ----------
        X : array-like of shape (n, p)
            Features of any type that ``fit`` accepts.

        Returns
        -------
        array of shape (n,)
            Values of ``classes_``.
        """
        return self._apply_link(_predict.predict_class_indices, X, as_labels=True)

    def predict_proba(self, X: Any) -> Any:
        """Return each class's probability.

        Parameters
        ----------
        X : array-like of shape (n, p)
            Features of any type that ``fit`` accepts.

        Returns
        -------
        array of shape (n, k)
            In float64, with columns in the order of ``classes_``.
        """
        return self._apply_link(_predict.softmax, X)

    def predict_log_proba(self, X: Any) -> Any:
        """Return the logarithms of the probabilities, which stay finite where those round to 0.

        Parameters
        ----------
        X : array-like of shape (n, p)
            Features of any type that ``fit`` accepts.

        Returns
        -------
        array of shape (n, k)
            In float64, with columns in the order of ``classes_``.
        """
        return self._apply_link(_predict.log_softmax, X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy.

        Parameters
        ----------
        X : array-like of shape (n, p)
            Features of any type that ``fit`` accepts.
        y : array-like of shape (n,)
            True labels.
        sample_weight : array-like of shape (n,), optional
            Row weights.

        Returns
        -------
        float
            The weighted fraction of rows predicted correctly. For multilabel y, subset accuracy.
        """
        X, y, sample_weight = align_rows(X, y=y, sample_weight=sample_weight)
        check_index_order(get_pandas_index(X), y=y, sample_weight=sample_weight)
        predictions = np.asarray(to_host(self.predict(X)))
        is_correct = (
            compute_exact_matches(y, predictions, self.classes_)
            if self._is_multilabel
            else _compare_labels(y, predictions)
        )
        weights = check_weights(sample_weight, len(predictions))
        if not weights.any():
            raise ValueError("All weights are zero; sample_weight must have a positive entry.")
        return float(np.average(is_correct, weights=weights))

    def to_terms(self, X: Any) -> Any:
        """Return the matrix that ``coef_`` multiplies, whose columns ``term_names_`` names.

        Parameters
        ----------
        X : array-like of shape (n, p)
            Features of any type that ``fit`` accepts.

        Returns
        -------
        ndarray or sparse matrix of shape (n, terms)
            The full matrix, in host memory, with missing values imputed.
        """
        terms, features = self._check_input(X)
        matrix = to_host(read_block(terms.encoding.build_matrix(features, np.inf), slice(None)))
        return matrix if terms.imputation is None else terms.impute(np, matrix)

    def to_sklearn(self) -> Any:
        """Return a fitted ``LogisticRegression`` with these coefficients, as SHAP needs.

        Returns
        -------
        sklearn.linear_model.LogisticRegression or sklearn.pipeline.Pipeline
            It gives the same probabilities, and shares no arrays with this model. If X had missing
            values, categories or a column of vectors, it is a pipeline whose first step is
            ``to_terms``. For a label matrix, the classifier is a ``OneVsRestClassifier``.
        """
        self._check_fitted()
        from preval._estimators.export import export_to_sklearn

        return export_to_sklearn(restore_model(deepcopy(get_saved_state(self))))

    def onnx_parser(self) -> Callable[..., Any]:
        """skl2onnx calls the three ``onnx_`` hooks to convert the model, alone or in a pipeline."""
        import_module(_ONNX_MODULE).register_converter(type(self))
        return partial(import_module(_ONNX_MODULE).declare_outputs, self)

    def onnx_shape_calculator(self) -> Any:
        return import_module(_ONNX_MODULE).set_label_type

    def onnx_converter(self) -> Any:
        return import_module(_ONNX_MODULE).convert

    def save(self, path: str | os.PathLike[str] | IO[bytes]) -> None:
        """Write the model to one ``.npz`` file, which :func:`preval.load` opens.

        The file contains no pickle and no per-row training data. An existing file is replaced
        atomically.

        Parameters
        ----------
        path : str, path or binary file object
            The file's name, to which no suffix is added, or an open file, which stays open.
        """
        from preval._estimators.npz import write_state

        self._check_fitted()
        write_state(path, get_saved_state(self))

    def _run(
        self,
        X: Any,
        encoding: Encoding,
        read: "Reader",
        method: "Method[FittedModel]",
        options: Options,
        label_names: Host | None = None,
    ) -> Self:
        """Fit, and replace the fitted state atomically, so that a failure leaves it unchanged."""
        from preval._fit.pipeline import run_pipeline

        try:
            model = run_pipeline(X, read, method, resolve_column_options(options, encoding))
            fitted = build_fitted_attributes(model, encoding)
        except NonFiniteValueError as error:
            raise encoding.locate_error(error) from None
        if label_names is not None:
            fitted |= {"classes_": label_names, "_is_multilabel": True}
        retained = {name: value for name, value in vars(self).items() if not name.endswith("_")}
        self.__dict__ = retained | fitted
        return self

    def _check_fitted(self) -> None:
        if "coef_" not in self.__dict__:
            raise make_not_fitted_error(
                f"This {type(self).__name__} is not fitted yet. Call fit first."
            )

    def _get_terms(self) -> Terms:
        self._check_fitted()
        columns = self._columns
        if columns is None and "feature_names_in_" in self.__dict__:
            columns = list(self.feature_names_in_)
        expansions: Expansions = {}
        if self._expansions:
            stored, expansions = _EXPANSION_CACHE.get(self, (None, {}))
            if stored is not self._expansions:
                expansions = deserialize_expansions(self._expansions)
                _EXPANSION_CACHE[self] = self._expansions, expansions
        imputation = None if self._filling is None else Imputation(*self._filling)
        return Terms(
            Encoding(self.n_features_in_, columns, expansions, imputation is not None), imputation
        )

    def _names_out(self, *_: Any) -> Host:
        """Pickles of ``to_sklearn`` pipelines refer to this method by name."""
        return self.term_names_

    def _check_input(self, X: Any) -> tuple[Terms, Features]:
        terms, features = self._get_terms(), check_features(X)
        expected, columns = terms.encoding.columns, features.columns
        if columns and expected and columns != expected:
            check_same_columns(expected, to_builtin_labels(columns) or [])
        if (width := features.values.shape[1]) != self.n_features_in_:
            raise ValueError(
                f"X has {width} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input."
            )
        if terms.imputation is not None and not features.is_matrix:
            empty_columns = terms.find_empty_columns(self.feature_std_)
            terms = terms._replace(encoding=terms.encoding._replace(empty_columns=empty_columns))
        return terms, features

    def _apply_link(self, link: _predict.Link, X: Any, as_labels: bool = False) -> Any:
        terms, features = self._check_input(X)
        if self._is_multilabel:
            link, as_labels = _predict.MULTILABEL_LINKS.get(link, link), False
        model = _predict.LinearModel(
            self.coef_, self.intercept_, self._float32_is_safe, self._clip, terms
        )
        classes = self.classes_ if as_labels else None
        if features.is_matrix and not self._expansions:
            return _predict.predict(model, link, features.values, classes)
        return _predict.predict_table(model, link, get_table(features), classes)


def _compare_labels(y: Any, predictions: Host) -> Host:
    labels = check_labels(y, len(predictions))
    if isinstance(labels[0], str) != isinstance(predictions[0], str):
        raise ValueError(
            f"y holds labels like {labels[0]!r}, but the classes are like {predictions[0]!r}."
        )
    return np.asarray(predictions == labels)
