"""The speed targets, as a time over that of a reference in the same run. Lower is better."""

import timeit
import warnings
from functools import partial

import numpy as np
from sklearn.linear_model import RidgeClassifierCV
from threadpoolctl import threadpool_limits

from preval import PaperPreVal, PreVal

from .data import generate_factor_data, generate_named_data, generate_skewed_data
from .peers import create_untuned_peers
from .tables import add_missing_values
from .timing import compute_gram, measure_best_times

SMALL_SHAPES = [(100, 10), (500, 30), (200, 300)]


def measure_ratio(action, *references):
    """Return the action's time over that of the fastest reference."""
    with warnings.catch_warnings(action="ignore"):
        seconds, *reference_seconds = measure_best_times(action, *references, max_rounds=3)
    return seconds / min(reference_seconds)


class UntunedLogistic:
    params = ("small table", "table")
    param_names = ("shape",)

    def track_time_ratio(self, shape):
        X, y, *_ = generate_skewed_data(shape)
        models = PreVal(), *create_untuned_peers(X, y).values()
        return measure_ratio(*(partial(model.fit, X, y) for model in models))


class PapersCode:
    params = (["omics", "wide"], ["PreVal", "PaperPreVal"])
    param_names = ("shape", "estimator")

    def setup(self, *_):
        try:
            from aeon.classification.sklearn import PrevalidatedRidgeClassifier
        except ImportError as error:  # asv's own environments cannot install it beside Numba
            raise NotImplementedError(error) from None
        self.peer = PrevalidatedRidgeClassifier()

    def track_time_ratio(self, shape, estimator):
        X, y, *_ = generate_named_data(shape)
        model = PreVal() if estimator == "PreVal" else PaperPreVal()
        return measure_ratio(partial(model.fit, X, y), partial(self.peer.fit, X, y))


class SmallFits:
    params = (SMALL_SHAPES,)
    param_names = ("shape",)

    def track_time_ratio(self, shape):
        X, y, *_ = generate_factor_data(*shape, 2)
        models = PreVal(), RidgeClassifierCV(np.logspace(-3, 3, 10))
        fits = (partial(model.fit, X, y) for model in models)
        return measure_ratio(*(partial(timeit.timeit, fit, number=20) for fit in fits))


class LargeFits:
    params = ("frame", "many-classes")
    param_names = ("shape",)

    def setup(self, shape):
        self.X, y, *_ = generate_named_data(shape)
        self.fit = partial(PreVal().fit, self.X, y)

    def track_over_gram_product(self, _):
        return measure_ratio(self.fit, partial(compute_gram, self.X))

    def track_two_threads_over_one(self, _):
        return measure_ratio(*(threadpool_limits.wrap(count)(self.fit) for count in (2, 1)))


class MissingValues:
    params = ("narrow", "frame")
    param_names = ("shape",)

    def track_prediction_over_complete(self, shape):
        X, y, *_ = generate_named_data(shape)
        X_missing = add_missing_values(X)
        predict = PreVal().fit(X_missing, y).predict_proba
        return measure_ratio(partial(predict, X_missing), partial(predict, X))
