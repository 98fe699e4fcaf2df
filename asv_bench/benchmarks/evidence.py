"""Cross-validation, the two significance tests, and prediction sets."""

import numpy as np

from preval import PreVal

from .data import generate_named_data
from .fit import Warm
from .simulations import Population, interval_trial, p_value_trial, set_trial


def require_evidence():
    """Return ``preval.evidence``, or make asv skip the benchmark on commits without it."""
    try:
        from preval import evidence
    except ImportError:
        raise NotImplementedError from None
    return evidence


class Evidence(Warm):
    params = (["tiny", "omics", "frame"], ["evaluate", "permutation_test", "added_value", "sets"])
    param_names = ("shape", "function")

    def setup(self, shape, function):
        evidence, (X, y, X_test, _) = require_evidence(), generate_named_data(shape)
        model = PreVal().fit(X, y)
        actions = {
            "evaluate": lambda: evidence.evaluate(model, X, y),
            "permutation_test": lambda: evidence.permutation_test(model, X, y),
            "added_value": lambda: evidence.added_value(model, X, y, X[:, :3]),
            "sets": lambda: model.predict_set(X_test),
        }
        self.prepare(actions[function])

    def time_call(self, *_):
        self.fit()


class Guarantees:
    """Each benchmark tracks a failure rate, on 100 rows of wide data."""

    def setup(self):
        require_evidence()

    def track_missed_by_intervals(self):
        trials = np.array([interval_trial(Population(100, 300, 3), seed) for seed in range(40)])
        _, low, high, true_value = trials.T
        return float(((true_value < low) | (high < true_value)).mean())

    def track_false_rejections(self):
        trials = [p_value_trial(Population(100, 300, 0), seed, 99) for seed in range(40)]
        return float((np.array(trials) <= 0.05).mean())

    def track_missed_by_sets(self):
        return float(1 - np.mean([set_trial(Population(100, 300, 3), s)[2] for s in range(40)]))
