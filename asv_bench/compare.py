"""Print Markdown tables of fit time and test log-loss on generated data, against baselines."""

import argparse
import warnings
from functools import partial

import numpy as np
from aeon.classification.sklearn import PrevalidatedRidgeClassifier
from benchmarks.data import SHAPES, compute_log_loss, generate_named_data
from benchmarks.timing import compute_gram, measure_best_times, print_header, print_row
from scipy.stats import gmean
from sklearn.calibration import CalibratedClassifierCV
from sklearn.linear_model import RidgeClassifierCV

from preval import PreVal


def create_ridge():
    return RidgeClassifierCV(alphas=np.logspace(-3, 3, 10))


METHODS = {
    "PreVal": PreVal,
    "Paper's code": PrevalidatedRidgeClassifier,
    "RidgeClassifierCV": create_ridge,
    "Ridge + temperature": lambda: CalibratedClassifierCV(
        create_ridge(), method="temperature", ensemble=False
    ),
}


def measure_methods(shape, seed):
    X, y, *test = generate_named_data(shape, seed)
    models = [create_model() for create_model in METHODS.values()]
    times = measure_best_times(
        *(partial(model.fit, X, y) for model in models), partial(compute_gram, X)
    )
    losses = [compute_log_loss(m, *test) if hasattr(m, "predict_proba") else np.nan for m in models]
    return times, losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES), help=", ".join(SHAPES))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    warnings.simplefilter("ignore")

    print_header("Shape", "PreVal, ms", *list(METHODS)[1:], "PreVal / Gram product")
    results = []
    for shape in args.shapes:
        results.append(measure_methods(shape, args.seed))
        preval_time, *baseline_times, gram_time = results[-1][0]
        title = "{}: {:,} × {:,}, {} classes".format(shape, *SHAPES[shape])
        print_row(
            title,
            f"{1e3 * preval_time:.1f}",
            *(f"{t / preval_time:,.1f}×" for t in baseline_times),
            f"{preval_time / gram_time:.1f}",
        )
    times, losses = map(np.array, zip(*results, strict=True))
    print_row(
        "Geometric mean", "", *(f"{r:,.1f}×" for r in gmean(times[:, 1:-1] / times[:, :1])), ""
    )

    has_proba = np.isfinite(losses[0])
    print_header("Shape", *np.array(list(METHODS))[has_proba])
    for shape, values in zip(args.shapes, losses, strict=True):
        print_row(shape, *(f"{value:.3f}" for value in values[has_proba]))
