"""Fit time and test log-loss on data that can falsely trigger a heuristic of the default fit."""

import warnings

import numpy as np

from preval import PreVal

from .data import compute_log_loss
from .fit import Warm

TRAIN_COUNT, ROW_COUNT = 2000, 6000


def generate_data(kind):
    rng = np.random.default_rng(0)
    if kind in ("subclusters", "profiles"):
        clusters = rng.integers(100, size=ROW_COUNT)
        noise = rng.normal(size=(ROW_COUNT, 200)) * (0.2 if kind == "subclusters" else 0)
        return rng.normal(size=(100, 200))[clusters] + noise, clusters % 2
    X = rng.normal(size=(ROW_COUNT, 20))
    if kind == "ordered bands":
        return X, np.digitize(X[:, 0], np.linspace(-1.5, 1.5, 6))
    y = (2 * X[:, 0] + rng.logistic(size=ROW_COUNT) > 0).astype(int)
    return X * np.where(rng.random((ROW_COUNT, 1)) < 0.1, 1000, 1), y


class Rules(Warm):
    params = (["subclusters", "profiles", "ordered bands", "outlier tail"],)
    param_names = ("data",)

    def setup(self, kind):
        warnings.filterwarnings("ignore", "X has")
        X, y = generate_data(kind)
        self.test = X[TRAIN_COUNT:], y[TRAIN_COUNT:]
        self.prepare(lambda: PreVal().fit(X[:TRAIN_COUNT], y[:TRAIN_COUNT]))

    def time_fit(self, _):
        self.fit()

    def track_log_loss(self, _):
        return compute_log_loss(self.fit(), *self.test)

    track_log_loss.unit = "nats"


def track_accuracy_on_noise():
    """The mean of ``loo_accuracy_``, which should be 0.5."""
    rng, y = np.random.default_rng(0), np.arange(40) % 2
    return np.mean([PreVal().fit(rng.normal(size=(40, 30)), y).loo_accuracy_ for _ in range(400)])


track_accuracy_on_noise.unit = "fraction"
