"""Many targets, covariates and feature selection."""

import numpy as np

import preval
from preval import PreVal

from .fit import Warm
from .memory import measure_peak_bytes


def tagged(n, p, label_count):
    """Features with 64 shared factors, and labels of uneven frequency that depend on those."""
    rng = np.random.default_rng(0)
    factors = rng.standard_normal((n, 64), "f4")
    X = factors @ rng.standard_normal((64, p), "f4") / 6 + rng.standard_normal((n, p), "f4")
    logits = factors @ (rng.normal(size=(64, label_count)) * rng.uniform(0.1, 0.4, label_count))
    return X, (logits + rng.logistic(size=logits.shape) > rng.uniform(0, 3, label_count)).astype(
        "i1"
    )


def few_useful(shift, n=150, p=10_000, n_test=2000):
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal((n + n_test, p), "f4"), np.arange(n + n_test) % 2
    X[:, :10] += shift * y[:, None]
    return X[:n], y[:n], X[n:], y[n:]


def require_fit_many():
    """Make asv skip the benchmark on commits without ``fit_many``."""
    if not hasattr(preval, "fit_many"):
        raise NotImplementedError


class Many(Warm):
    params = (["tall", "wide"], ["matrix", "fit_many"])
    param_names = ("shape", "interface")

    def setup(self, shape, interface):
        require_fit_many()
        X, Y = tagged(*{"tall": (10_000, 384, 40), "wide": (300, 5000, 300)}[shape])
        fits = {
            "matrix": lambda: PreVal().fit(X, Y),
            "fit_many": lambda: preval.fit_many(X, [*Y.T]),
        }
        self.prepare(fits[interface])

    def time_fit(self, *_):
        self.fit()

    def track_allocated(self, *_):
        return measure_peak_bytes(self.fit)

    track_allocated.unit = "bytes"


class Columns(Warm):
    params = ("unpenalized", "10", "auto")
    param_names = ("option",)

    def setup(self, option):
        require_fit_many()
        X, y, *_ = few_useful(1.0, n_test=1)
        options = {"unpenalized": {"unpenalized": [0, 1]}, "10": {"max_features": 10}}
        model = PreVal(**options.get(option, {"max_features": option}))
        self.prepare(lambda: model.fit(X, y))

    def time_fit(self, _):
        self.fit()
