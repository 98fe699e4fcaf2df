"""The λ search, compared with dense grids."""

import numpy as np
import pytest

from preval import PreVal
from preval._fit.penalty.search import AdaptiveSearch, Spectrum
from tests.support import compute_log_loss, make_gaussian


def make_random_spectrum(seed):
    """Return rotated data with variances over up to six decades and signal in one subrange."""
    rng = np.random.default_rng(seed)
    n, p, k = rng.integers(80, 400), int(np.exp(rng.uniform(1.5, 5.7))), rng.choice([2, 3, 5])
    decades = rng.uniform(0, 3, 3)
    exponents = rng.choice(decades, p) if seed % 2 else rng.uniform(0, decades[0], p)
    first, last = np.sort(rng.integers(p, size=2))
    has_signal = (np.arange(p) >= first) & (np.arange(p) <= last)
    centers = rng.normal(size=(k, p)) * has_signal * rng.uniform(0.5, 3) / np.sqrt(has_signal.sum())
    y, rotation = np.arange(n) % k, np.linalg.qr(rng.normal(size=(p, p)))[0]
    return ((centers[y] + rng.normal(size=(n, p))) * 10 ** -np.sort(exponents)) @ rotation, y


@pytest.mark.parametrize("seed", range(60))
def test_search_loss_is_within_3_percent_of_dense_grid(seed):
    X, y = make_random_spectrum(seed)
    grid = PreVal(max(X.shape) * np.logspace(-8, 3, 45), calibration="scale").fit(X, y)
    searched = PreVal(calibration="scale").fit(X, y)
    assert searched.path_[:, 1].min() <= 1.03 * grid.path_[:, 1].min()
    assert len(searched.path_) <= 14


def make_latent_factor_data(n, p, strength, seed=0):
    X, y, X_test, y_test = make_gaussian(n, p, separation=5, seed=seed)
    rng = np.random.default_rng(seed + 1)
    loadings = strength * rng.normal(size=(6, p))
    X, X_test = (
        features + rng.normal(size=(len(features), 6)) @ loadings for features in (X, X_test)
    )
    return X, y, X_test, y_test


@pytest.mark.parametrize("shape", [(700, 40), (150, 500), (8000, 90)])
@pytest.mark.parametrize("strength", [20, 3000])
def test_search_finds_signal_under_strong_latent_factors(fit, shape, strength):
    X, y, X_test, y_test = make_latent_factor_data(*shape, strength)
    grid = PreVal(np.logspace(-7, 3, 11), dtype="float64").fit(X, y)
    assert compute_log_loss(fit(X, y), X_test, y_test) < min(
        1.15 * compute_log_loss(grid, X_test, y_test), 0.2
    )


def test_near_interpolating_fit_is_not_selected_on_noise():
    losses = []
    for seed in range(40):
        X, y, X_test, y_test = make_gaussian(60, 59, separation=0, seed=seed, n_test=300)
        losses.append(compute_log_loss(PreVal(np.logspace(-6, 3, 10)).fit(X, y), X_test, y_test))
    assert max(losses) < 1.1


@pytest.mark.parametrize("shape", [(3000, 100), (200, 3000)])
def test_well_conditioned_data_needs_few_evaluations(shape):
    assert len(PreVal().fit(*make_gaussian(*shape, 3, separation=5)[:2]).path_) <= 4


def test_search_matches_wide_grid_on_weak_signal(backend):
    X, y, X_test, y_test = make_gaussian(60, 20_000, separation=9, n_test=300)
    searched, grid = PreVal(backend=backend).fit(X, y), PreVal(np.logspace(-3, 9, 37)).fit(X, y)
    assert (
        compute_log_loss(searched, X_test, y_test) < compute_log_loss(grid, X_test, y_test) + 0.02
    )
    assert searched.path_[:, 1].min() < grid.path_[:, 1].min() + 0.01
    assert len(searched.path_) <= 5
    assert grid.lambda_ == grid.path_[grid.path_[:, 1].argmin(), 0]


@pytest.mark.parametrize("optimal_exponent", [-7, -4.4, -2, -0.9, 0.3, 2.2, 5])
def test_search_finds_minimum_anywhere_in_range(optimal_exponent):
    losses, search = {}, AdaptiveSearch(Spectrum(100, 100, 7.0, lambda _: True), lambda _: 1e-3)
    while proposals := search.ask():
        for proposal in proposals:
            exponent = np.log10(proposal.penalty / 7)
            losses[exponent] = np.log1p((exponent - optimal_exponent) ** 2)
            search.tell(proposal, losses[exponent], 0)
    # The tolerance is half a search step.
    assert min(losses, key=losses.get) == pytest.approx(np.clip(optimal_exponent, -10, 3), abs=0.19)


@pytest.mark.parametrize("shape", [(600, 2000), (600, 600)])
def test_search_stops_at_minimum_above_noise_eigenvalues(shape):
    (n, p), rng = shape, np.random.default_rng(0)
    factors, y, *_ = make_gaussian(n, 30, 10, separation=3, n_test=1)
    X = (factors * np.geomspace(1, 0.1, 30)) @ rng.normal(size=(30, p)) + rng.normal(size=shape)
    assert len(PreVal().fit(X / X.std(axis=0), y).path_) <= 5
