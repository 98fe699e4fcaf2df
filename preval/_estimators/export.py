"""Build scikit-learn's own estimators from a fitted model."""

from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer, LabelBinarizer

from preval._utils.types import Host


def export_to_sklearn(model: Any) -> Any:
    """The result shares the arrays of ``model``."""
    (encoding, imputation), coef, intercept = model._get_terms(), model.coef_, model.intercept_
    if model._is_multilabel:
        classifier = OneVsRestClassifier(LogisticRegression())
        classifier.label_binarizer_ = LabelBinarizer(sparse_output=True).fit(
            np.eye(2, len(coef), dtype=int)
        )
        classifier.classes_, classifier.n_features_in_ = model.classes_, coef.shape[1]
        classifier.estimators_ = [
            _make_logistic_regression(np.arange(2), *parameters)
            for parameters in zip(coef[:, None], intercept[:, None], strict=True)
        ]
    else:
        classifier = _make_logistic_regression(model.classes_, coef, intercept)
    needs_no_encoding = not encoding.expansions and (
        imputation is None or not len(imputation.incomplete_columns)
    )
    first_step = (
        classifier
        if needs_no_encoding
        else FunctionTransformer(model.to_terms, feature_names_out=model._names_out)
    )
    for step in [first_step, *getattr(first_step, "estimators_", ())]:
        step.n_features_in_ = model.n_features_in_
        if hasattr(model, "feature_names_in_"):
            step.feature_names_in_ = model.feature_names_in_
    if needs_no_encoding:
        return classifier
    return Pipeline([("terms", first_step), ("logistic", classifier)])


def _make_logistic_regression(classes: Host, coef: Host, intercept: Host) -> Any:
    model = LogisticRegression()
    model.classes_, model.coef_, model.intercept_ = classes, coef, intercept
    model.n_features_in_, model.n_iter_ = coef.shape[1], np.zeros(1, np.int32)
    return model
