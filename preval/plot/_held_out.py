"""Get predictions for rows that the model was not trained on."""

from typing import Any, NamedTuple

import numpy as np

from preval._estimators.estimators import PaperPreVal, PreVal
from preval._estimators.held_out import get_held_out_arrays
from preval._inputs.label_matrix import check_same_labels, read_label_matrix, unpack_label_matrix
from preval._inputs.labels import check_index_order, check_labels, encode_labels, get_pandas_index
from preval._inputs.row_order import align_rows
from preval._utils.types import Host
from preval.evidence import Evaluation
from preval.evidence._folds import predict_host_proba
from preval.evidence._metrics import Predictions
from preval.plot._pipeline import split_pipeline


class HeldOutPredictions(NamedTuple):
    cases: Predictions
    classes: Host
    source: str


def get_held_out_predictions(model: Any, X: Any, y: Any) -> HeldOutPredictions:
    if (X is None) != (y is None):
        raise ValueError("A test set needs both X and y.")
    if isinstance(model, Evaluation):
        if X is None:
            return HeldOutPredictions(model._predictions, model.classes, "cross-validation")
        model = model.model
    transformers, classifier = split_pipeline(model)
    if X is None:
        proba, labels, weights = get_held_out_arrays(classifier)
        labels = np.where(np.isnan(proba), -1, labels) if labels.ndim == 2 else labels
        cases = Predictions(
            np.nan_to_num(proba).astype(float), labels, weights, np.zeros(len(proba), int)
        )
        # The transformers saw every row, so a supervised one makes these estimates optimistic.
        source = "last step's leave-one-out" if transformers else "leave-one-out"
        return HeldOutPredictions(cases.select_rows(weights > 0), classifier.classes_, source)
    X, y = align_rows(X, y=y)
    check_index_order(get_pandas_index(X), y=y)
    proba = predict_host_proba(model, X)
    ones = np.ones(len(proba))
    cases = Predictions(
        proba, _encode_test_labels(classifier, y, proba), ones, np.zeros(len(proba), int)
    )
    return HeldOutPredictions(cases, classifier.classes_, "test set")


def _encode_test_labels(model: PreVal | PaperPreVal, y: Any, proba: Host) -> Host:
    if model._is_multilabel:
        matrix = read_label_matrix(y)
        check_same_labels(matrix, proba.shape, model.classes_)
        return unpack_label_matrix(matrix)
    values, codes = encode_labels(check_labels(y, len(proba)))
    class_indices = {name: index for index, name in enumerate(model.classes_.tolist())}
    if unknown := [value for value in values.tolist() if value not in class_indices]:
        raise ValueError(f"y holds {unknown[0]!r}, which is not among the model's classes.")
    return np.array([class_indices[value] for value in values.tolist()]).take(codes)
