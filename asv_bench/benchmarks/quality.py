"""Held-out log-loss, to detect changes that trade predictive quality for speed."""

from sklearn import datasets
from sklearn.preprocessing import PolynomialFeatures

from preval import PreVal

from .data import FLAWS, SHAPES, compute_log_loss, generate_flawed_data, generate_named_data

REAL_DATASETS = ["breast_cancer", "wine", "digits", "digits, pixel pairs"]


class Quality:
    params = (*SHAPES, *REAL_DATASETS)
    param_names = ("data",)

    def track_log_loss(self, name):
        if name in SHAPES:
            X, y, *test = generate_named_data(name)
        else:
            X, y = getattr(datasets, f"load_{name.split(',')[0]}")(return_X_y=True)
            X = PolynomialFeatures().fit_transform(X) if "pairs" in name else X
            X, y, *test = X[::2], y[::2], X[1::2], y[1::2]
        return compute_log_loss(PreVal().fit(X, y), *test)

    track_log_loss.unit = "nats"


class Flaws:
    params = (["frame", "square"], FLAWS)
    param_names = ("shape", "flaw")

    def track_log_loss(self, shape, flaw):
        X, y, *test = generate_flawed_data(shape, flaw)
        return compute_log_loss(PreVal().fit(X, y), *test)

    track_log_loss.unit = "nats"
