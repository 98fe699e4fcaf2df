"""Populations with known distributions, and one trial of each guarantee on them."""

import warnings
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from scipy.signal import lfilter

from preval import PreVal


class Population(NamedTuple):
    """Gaussian classes. Half of the noise is shared within a group."""

    rows: int
    features: int
    separation: float
    prior: tuple = (0.5, 0.5)
    group_size: int = 1
    are_groups_mixed: bool = False

    def __str__(self):
        parts = [f"{self.rows:,} × {self.features:,}"]
        parts += [f"{len(self.prior)} classes"] * (len(self.prior) > 2)
        parts += [f"{min(self.prior):.0%} rare"] * (min(self.prior) < max(self.prior))
        kind = "sites" if self.are_groups_mixed else "patients"
        parts += [f"{self.rows // self.group_size} {kind}"] * (self.group_size > 1)
        return ", ".join(parts + ["noise"] * (not self.separation))

    def draw(self, seed, n_test=3000):
        """Return X, y, the groups or None, and a test set from other groups."""
        rng, k, p = np.random.default_rng(seed), len(self.prior), self.features
        centers = rng.normal(size=(k, p))
        centers *= self.separation / np.linalg.norm(centers[0] - centers[1])

        def sample_rows(n, size):
            groups = np.arange(n) // size
            y = rng.choice(k, n, p=self.prior)
            y = y if self.are_groups_mixed else y[groups]
            noise = rng.standard_normal((n, p), "f4")
            if size > 1:
                noise = (noise + rng.standard_normal((n, p), "f4")[groups]) / np.sqrt(2)
            return centers[y] + noise, y, groups

        while True:
            X, y, groups = sample_rows(self.rows, self.group_size)
            if min(len(set(groups[y == label])) for label in range(k)) > 2:
                return X, y, groups if self.group_size > 1 else None, *sample_rows(n_test, 1)[:2]


class Series(NamedTuple):
    """Recordings with AR(1) noise, whose label changes after each run of rows."""

    rows: int
    features: int
    separation: float
    autocorrelation: float
    run_length: int
    has_uneven_runs: bool = False
    recordings: int = 1

    def __str__(self):
        runs = f"runs of {'about ' * self.has_uneven_runs}{self.run_length}"
        groups = f", {self.recordings} groups" * (self.recordings > 1)
        return f"{self.rows} × {self.features:,}, {runs}, ρ = {self.autocorrelation}{groups}"

    def draw(self, seed):
        """Return X, y, and the recordings as groups or None."""
        rng, n, rho = np.random.default_rng(seed), self.rows, self.autocorrelation
        innovations = rng.normal(size=(self.recordings, n // self.recordings, self.features))
        innovations[:, 1:] *= np.sqrt(1 - rho**2)
        noise = lfilter([1], [1, -rho], innovations, axis=1).reshape(n, -1)
        y = np.arange(n) // self.run_length % 2
        if self.has_uneven_runs:
            y = (rng.random(n) < 1 / self.run_length).cumsum() % 2
        effect = rng.normal(size=self.features)
        X = noise + np.outer(y, effect * self.separation / np.linalg.norm(effect))
        return X, y, np.arange(n) * self.recordings // n if self.recordings > 1 else None


def even(k):
    return (1 / k,) * k


def compute_true_metrics(proba, y):
    """Return log-loss, AUC, accuracy and Brier score, by a naive reference implementation."""
    indicators, aucs = np.eye(proba.shape[1])[y], []
    for scores, is_true in zip(proba.T, indicators.T > 0, strict=True):
        positives, negatives = scores[is_true], np.sort(scores[~is_true])
        ranks = negatives.searchsorted(positives) + negatives.searchsorted(positives, "right")
        aucs.append(ranks.mean() / 2 / len(negatives))
    brier = ((proba - indicators) ** 2).sum(axis=1).mean() / (2 if proba.shape[1] == 2 else 1)
    loss = -np.log(proba[indicators > 0].clip(1e-15)).mean()
    return loss, np.mean(aucs), (proba.argmax(axis=1) == y).mean(), brier


def interval_trial(population, seed):
    """Return (4 metrics, 4): the estimate, its interval's bounds, and the model's true value."""
    from preval import evidence

    X, y, groups, X_test, y_test = population.draw(seed)
    report = evidence.evaluate(PreVal(), X, y, groups, seed=seed)
    true_values = compute_true_metrics(report.model.predict_proba(X_test), y_test)
    return np.column_stack(
        [[report.log_loss, report.auc, report.accuracy, report.brier], true_values]
    )


def p_value_trial(population, seed, draws=199):
    """Return both tests' p-values. For ``added_value``, X also depends on three covariates."""
    from preval import evidence

    X, y, groups, *_ = population.draw(seed, n_test=1)
    rng, n = np.random.default_rng([seed, 1]), len(y)
    units = np.arange(n) // (1 if population.are_groups_mixed else population.group_size)
    covariates = rng.normal(size=(n, 3))[units] + rng.normal(size=(y.max() + 1, 3))[y] * 0.7
    X_confounded = X + covariates @ rng.normal(size=(3, X.shape[1])) * 0.5
    permuted = evidence.permutation_test(PreVal(), X, y, groups, draws, seed=seed)
    return permuted.p_value, compute_added_p_value(X_confounded, y, covariates, groups, draws, seed)


def compute_added_p_value(X, y, covariates, groups, draws, seed):
    from preval import evidence
    from preval.evidence import _added_value

    name = "estimate_held_out_gain"
    if not hasattr(_added_value, name):  # asv also runs this on older commits
        name = "held_out_gain"
    # The gain takes nine tenths of the time, and the p-value does not depend on it.
    with patch.object(_added_value, name, return_value=(0, (0, 0, 0))):
        test = evidence.added_value(PreVal(), X, y, covariates, groups, draws=draws, seed=seed)
    return test.p_value


def run_serial_trial(series, seed, draws=199):
    """Return both tests' p-values on a ``Series``, or NaN if no valid test exists."""
    from preval import evidence

    X, y, groups = series.draw(seed)
    covariate = np.random.default_rng([seed, 1]).normal(size=len(y)) + 0.5 * y
    with warnings.catch_warnings(action="ignore"):
        try:
            permuted = evidence.permutation_test(PreVal(), X, y, groups, draws, seed=seed)
        except ValueError as error:
            if "No valid test" not in str(error):
                raise
            return np.nan, np.nan
        return permuted.p_value, compute_added_p_value(X, y, covariate, groups, draws, seed)


def set_trial(population, seed):
    """Return the 90% sets' size, that of split conformal sets, their coverage, and each class's."""
    X, y, groups, X_test, y_test = population.draw(seed)
    sets = PreVal().fit(X, y, groups=groups).predict_set(X_test)
    is_covered, k = sets[np.arange(len(y_test)), y_test], len(population.prior)
    # Split conformal baseline: fit on one fold, and set each class's threshold on the other.
    units = np.arange(len(y)) if groups is None else groups
    labels = y[np.unique(units, return_index=True)[1]]
    is_train = (np.argsort(np.argsort(labels, kind="stable")) % 2 == 0)[units]
    split_model = PreVal().fit(X, y, is_train.astype(float), groups)
    true_class_proba = split_model.predict_proba(X)[np.arange(len(y)), y]
    proba, thresholds = split_model.predict_proba(X_test), []
    for label in range(k):
        scores = np.sort(np.append(true_class_proba[~is_train & (y == label)], 0))
        thresholds.append(scores[len(scores) // 10])
    split_size = np.maximum((proba >= thresholds).sum(axis=1), 1).mean()
    class_coverages = np.bincount(y_test, is_covered, k) / np.bincount(y_test, minlength=k)
    return np.array([sets.sum(axis=1).mean(), split_size, is_covered.mean(), *class_coverages])


def flipped(y, seed, fraction=0.05):
    """Flip the labels of ``fraction`` of the rows. Return the labels, and a mask of those rows."""
    rng, k = np.random.default_rng(seed), y.max() + 1
    is_flipped = rng.random(len(y)) < fraction
    return np.where(is_flipped, (y + rng.integers(1, k, len(y))) % k, y), is_flipped
