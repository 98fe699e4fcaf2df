"""Print log-loss, error and time on real data against baselines, as Markdown tables."""

import argparse
import warnings
from functools import partial

import numpy as np
import pandas as pd
from aeon.classification.sklearn import PrevalidatedRidgeClassifier
from aeon.transformations.collection.convolution_based import MiniRocket
from benchmarks.peers import create_untuned_peers
from benchmarks.timing import measure_best_times, print_header, print_row
from matplotlib import pyplot
from real_sets import DATASETS
from scipy import sparse
from scipy.stats import gmean
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegressionCV, RidgeClassifierCV
from sklearn.model_selection import KFold, StratifiedKFold
from sklearn.multioutput import MultiOutputClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from preval import PreVal

METHOD_NAMES = [
    "PreVal",
    "Tuned logistic",
    "Fastest untuned logistic",
    "Ridge + temperature",
    "Paper's code",
]
TUNED_INDEX = METHOD_NAMES.index("Tuned logistic")
LOSS_OFFSET = 0.01  # added to losses, so that those near 0 do not give huge ratios
MIN_SINGLE_SPLIT_ROWS = 150  # with fewer rows one test fold is too small, so all three are used
RATIO_LIMITS = 0.6, 2  # the chart clips loss ratios to this range
EXTRACTORS = {
    "Time series": partial(MiniRocket, random_state=0),
    "Text": partial(TfidfVectorizer, sublinear_tf=True, min_df=2, max_features=10_000),
}


def create_baselines(X, y):
    """Return the solvers of each method after PreVal. The fastest one represents it."""
    min_class_count = np.bincount(y).min() if y.ndim == 1 else y.sum(axis=0).min()
    folds = StratifiedKFold(min(5, int(min_class_count)), shuffle=True, random_state=0)
    ridge = RidgeClassifierCV(np.logspace(-3, 3, 10))
    methods = [
        [LogisticRegressionCV(cv=folds, scoring="neg_log_loss", max_iter=1000)],
        [*create_untuned_peers(X, y).values()],
        [CalibratedClassifierCV(ridge, method="temperature", cv=folds, ensemble=False)],
        [PrevalidatedRidgeClassifier()],
    ]
    return methods if y.ndim == 1 else [[*map(MultiOutputClassifier, each)] for each in methods]


def preprocess_features(X, X_test):
    """Impute, encode and standardise features for the baselines. TF-IDF is unchanged."""
    if sparse.issparse(X):
        return X, X_test
    steps = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    if isinstance(X, pd.DataFrame):
        encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
        numeric_selector = make_column_selector(dtype_include="number")
        transformer = make_column_transformer(("passthrough", numeric_selector), remainder=encoder)
        steps = make_pipeline(transformer, steps)
    return steps.fit_transform(X), steps.transform(X_test)


def evaluate_model(model, X, y, X_test, y_test):
    """Return the log-loss, the error and the seconds of a fit."""
    repeat_below_seconds = 20 if isinstance(model, PreVal) else 1  # baselines compile nothing
    (seconds,) = measure_best_times(
        partial(model.fit, X, y),
        seconds=0.5,
        max_rounds=3,
        repeat_below_seconds=repeat_below_seconds,
    )
    proba = model.predict_proba(X_test)
    if y.ndim == 1:
        true_class_proba = proba[np.arange(len(y_test)), y_test]
        errors = proba.argmax(axis=1) != y_test
    else:
        if type(proba) is list:
            proba = np.column_stack([label_proba[:, 1] for label_proba in proba])
        true_class_proba = np.where(y_test, proba, 1 - proba)
        errors = true_class_proba < 0.5
    return -np.log(np.maximum(true_class_proba.astype(float), 1e-15)).mean(), errors.mean(), seconds


def measure_dataset(kind, load):
    """Return the shape of the training features, and (methods, 3) results."""
    raw_X, labels = load()
    y = np.asarray(labels)
    y = np.unique(y, return_inverse=True)[1] if y.ndim == 1 else y
    folds = (StratifiedKFold if y.ndim == 1 else KFold)(3, shuffle=True, random_state=0)
    splits, results = list(folds.split(y, y)), []
    for train, test in splits if len(y) < MIN_SINGLE_SPLIT_ROWS else splits[:1]:
        X, X_test = (getattr(raw_X, "iloc", raw_X)[row_indices] for row_indices in (train, test))
        if kind in EXTRACTORS:
            extractor = EXTRACTORS[kind]()
            X, X_test = extractor.fit_transform(X), extractor.transform(X_test)
        results.append([evaluate_model(PreVal(), X, y[train], X_test, y[test])])
        Z, Z_test = preprocess_features(X, X_test)
        for name, models in zip(METHOD_NAMES[1:], create_baselines(Z, y[train]), strict=True):
            if name == "Paper's code" and sparse.issparse(Z):  # it takes only dense features
                Z, Z_test = Z.toarray(), Z_test.toarray()
            by_solver = [evaluate_model(model, Z, y[train], Z_test, y[test]) for model in models]
            results[-1].append(min(by_solver, key=lambda result: result[-1]))
    return X.shape, np.mean(results, axis=0)


def compute_ratios(results):
    """Return each method's loss over tuned logistic regression's, and its time over PreVal's."""
    losses, times = results[..., 0] + LOSS_OFFSET, results[..., 2]
    return losses / losses[:, TUNED_INDEX, None], times / times[:, :1]


def print_summary(kinds, results):
    losses, times = compute_ratios(results)
    print_header("Kind", "Sets", "PreVal's log-loss", "Sets where tuned logistic wins")
    for kind in [*dict.fromkeys(kinds), "All"]:
        kind_losses = losses[np.isin(kinds, [kind]) | (kind == "All"), 0]
        print_row(kind, len(kind_losses), f"{gmean(kind_losses):.2f}", (kind_losses > 1).sum())
    print_header("Method", "Log-loss", "Mean error", "Time")
    for index, name in enumerate(METHOD_NAMES):
        error = results[:, index, 1].mean()
        print_row(
            name, f"{gmean(losses[:, index]):.2f}", f"{error:.3f}", f"{gmean(times[:, index]):.1f}×"
        )


def plot_results(results, path):
    ax = pyplot.figure(figsize=(7.5, 4.2), layout="constrained").add_subplot()
    for index, (name, losses, times) in enumerate(
        zip(METHOD_NAMES, *map(np.transpose, compute_ratios(results)), strict=True)
    ):
        ax.scatter(times, losses.clip(*RATIO_LIMITS), 14, f"C{index}", alpha=0.4, linewidths=0)
        ax.scatter(
            gmean(times), gmean(losses), 110, f"C{index}", "D", edgecolors="k", label=name, zorder=3
        )
    ax.set(xscale="log", yscale="log", xlabel="Fit time, as a multiple of PreVal's")
    ax.set_ylabel("Log-loss / tuned logistic regression's")
    ax.set_title(
        "Dots are data sets, kept within the axes; diamonds are geometric means", fontsize="medium"
    )
    ax.xaxis.set_major_formatter("{x:,g}×")
    ax.set_yticks([RATIO_LIMITS[0], 0.8, 1, 1.25, 1.6, RATIO_LIMITS[1]])
    ax.yaxis.set_major_formatter("{x:g}")
    ax.minorticks_off()
    ax.legend()
    ax.figure.savefig(path, dpi=110)


def main(names, chart_path):
    kinds, results = [], []
    print_header("Data", "Training rows × features", *METHOD_NAMES)
    for kind, datasets in DATASETS.items():
        for name in [name for name in datasets if not names or name in names]:
            shape, result = measure_dataset(kind, datasets[name])
            cells = (f"{loss:.3f}, {error:.0%}, {1e3 * t:,.0f}" for loss, error, t in result)
            print_row(name, "{:,} × {:,}".format(*shape), *cells)
            kinds.append(kind)
            results.append(result)
    print_summary(kinds, np.array(results))
    if chart_path:
        plot_results(np.array(results), chart_path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    dataset_names = [name for datasets in DATASETS.values() for name in datasets]
    parser.add_argument("names", nargs="*", help=", ".join(dataset_names))
    parser.add_argument("--chart", help="also draw time against log-loss in this file")
    args = parser.parse_args()
    if unknown := set(args.names) - set(dataset_names):
        parser.error(f"unknown data sets: {sorted(unknown)}")
    warnings.simplefilter("ignore")
    main(args.names, args.chart)
