"""Check the guarantees of ``preval.evidence`` and ``predict_set`` by simulation."""

import argparse
import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import numpy as np
from benchmarks.data import generate_named_data
from benchmarks.simulations import (
    Population,
    Series,
    even,
    flipped,
    interval_trial,
    p_value_trial,
    run_serial_trial,
    set_trial,
)
from benchmarks.timing import measure_best_times, print_header, print_row

from preval import PreVal, evidence

POPULATIONS = [
    Population(60, 300, 3),
    Population(60, 5, 1.5),
    Population(120, 300, 4, even(4)),
    Population(300, 500, 3, (0.88, 0.12)),
    Population(400, 20, 2, (0.8, 0.12, 0.08)),
    Population(600, 700, 2),
    Population(200, 300, 3, group_size=4),
    Population(240, 30, 2, group_size=24, are_groups_mixed=True),
]
SERIES = [
    Series(240, 40, 2.5, 0.6, 10, recordings=6),
    Series(240, 40, 2.5, 0.6, 10),
    Series(200, 1000, 5, 0.5, 10),
    Series(400, 8, 3, 0.9, 15, has_uneven_runs=True),
    Series(400, 30, 2, 0.4, 200),
    Series(200, 30, 3, 0.95, 100),
    Series(100, 50, 1.3, 0, 50),
]


def run_trials(trial, population, count):
    """Run ``trial`` for ``count`` seeds. Trials are small, so each process uses one thread."""
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        return np.array([*pool.map(partial(trial, population), range(count), chunksize=10)])


def measure_interval_coverage(args):
    """Coverage, and width over that of the narrowest fixed interval. Target: 90% or more."""
    print_header("Data", "Log-loss", "AUC", "Accuracy", "Brier score")
    for population in [Population(60, 300, 0), Population(80, 10, 4), *POPULATIONS]:
        value, low, high, true_value = run_trials(interval_trial, population, args.trials).T
        min_width = np.ptp(np.quantile(value - true_value, [0.025, 0.975], axis=1), axis=0)
        coverages = ((low <= true_value) & (true_value <= high)).mean(axis=1)
        pairs = zip(coverages, (high - low).mean(axis=1) / min_width, strict=True)
        print_row(population, *(f"{coverage:.0%}, {width:.1f}" for coverage, width in pairs))


def measure_rejection_rates(args):
    """Rejections at the 5% level. Target: 3 to 7% of true nulls. Power is at 0.6 of the signal."""
    print_header("Data", "Permutation: null", "Power", "Added value: null", "Power")
    for population in POPULATIONS:
        null, alternative = (
            (run_trials(p_value_trial, population._replace(separation=s), n) <= 0.05).mean(axis=0)
            for s, n in ((0, 3 * args.trials), (0.6 * population.separation, args.trials // 3))
        )
        print_row(
            population,
            f"{null[0]:.1%}",
            f"{alternative[0]:.0%}",
            f"{null[1]:.1%}",
            f"{alternative[1]:.0%}",
        )


def measure_serial_rejection_rates(args):
    """Rejections at the 5% level on autocorrelated rows. Target: at most 7% of true nulls."""
    print_header("Data", "Refused", "Permutation: null", "Power", "Added value: null", "Power")
    for series in SERIES:
        null = run_trials(run_serial_trial, series._replace(separation=0), 2 * args.trials)
        alternative = run_trials(run_serial_trial, series, args.trials // 3)
        levels, powers = (null <= 0.05).mean(axis=0), (alternative <= 0.05).mean(axis=0)
        cells = f"{levels[0]:.1%}", f"{powers[0]:.0%}", f"{levels[1]:.1%}", f"{powers[1]:.0%}"
        print_row(series, f"{np.isnan(null).mean():.0%}", *cells)


def measure_set_coverage(args):
    """90% sets. Targets: 88 to 94%, 85% of each class, and no larger than split conformal's."""
    print_header("Data", "Coverage", "Worst class", "Size", "Split conformal's")
    for population in [*POPULATIONS, Population(120, 100, 4.5, even(15))]:
        trials = run_trials(set_trial, population, args.trials)
        size, split_size, coverage, *class_coverages = trials.mean(axis=0)
        print_row(
            population,
            f"{coverage:.1%}",
            f"{min(class_coverages):.1%}",
            f"{size:.2f}",
            f"{split_size:.2f}",
        )


def measure_label_issues(_):
    """Average precision at finding 5% of flipped labels, in the mean of five draws."""
    from cleanlab.filter import find_label_issues
    from cleanlab.rank import get_label_quality_scores
    from real_sets import DATASETS
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import average_precision_score
    from sklearn.model_selection import StratifiedKFold, cross_val_predict

    def compute_rank_scores(row_indices, n):
        return np.bincount(row_indices, np.arange(len(row_indices), 0, -1), n)

    print_header("Data", "`rows`", "cleanlab's issues", "`doubts`", "cleanlab's scores")
    for name, load in DATASETS["Embeddings"].items():
        X, y = load()
        results, folds = [], StratifiedKFold(shuffle=True, random_state=0)
        for seed in range(5):
            noisy_labels, is_flipped = flipped(np.unique(y, return_inverse=True)[1], seed)
            issues = evidence.label_issues(PreVal().fit(X, noisy_labels))
            baseline = LogisticRegression()
            proba = cross_val_predict(baseline, X, noisy_labels, cv=folds, method="predict_proba")
            cleanlab_issues = find_label_issues(
                noisy_labels, proba, return_indices_ranked_by="self_confidence"
            )
            scores = [
                compute_rank_scores(row_indices, len(y))
                for row_indices in (issues.rows, cleanlab_issues)
            ]
            scores += [np.nan_to_num(issues.doubts), -get_label_quality_scores(noisy_labels, proba)]
            results.append([average_precision_score(is_flipped, score) for score in scores])
        print_row(name, *(f"{value:.3f}" for value in np.mean(results, axis=0)))


def measure_speed(_):
    """Time in units of one fit. Targets: 5 for evaluate on frame, and 50 for the test on omics."""
    print_header("Shape", "One fit, ms", "`evaluate`", "999 permutations", "`added_value`")
    for shape in ("tiny", "omics", "frame", "wide"):
        X, y, *_ = generate_named_data(shape)
        fit_time, *other_times = measure_best_times(
            partial(PreVal().fit, X, y),
            partial(evidence.evaluate, PreVal(), X, y),
            partial(evidence.permutation_test, PreVal(), X, y),
            partial(evidence.added_value, PreVal(), X, y, X[:, :3]),
        )
        size = "{:,} × {:,}, {} classes".format(*X.shape, y.max() + 1)
        print_row(
            size, f"{1e3 * fit_time:.1f}", *(f"{time / fit_time:.1f}" for time in other_times)
        )


TABLES = {  # by command-line name
    "speed": measure_speed,
    "labels": measure_label_issues,
    "intervals": measure_interval_coverage,
    "tests": measure_rejection_rates,
    "serial": measure_serial_rejection_rates,
    "sets": measure_set_coverage,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(TABLES), help=", ".join(TABLES))
    parser.add_argument("--trials", type=int, default=300)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in args.names:
        print(f"\n{name}: {TABLES[name].__doc__}")
        TABLES[name](args)
