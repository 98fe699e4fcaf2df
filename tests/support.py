"""Data generators, metrics and assertions shared by the tests."""

import importlib
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from numba.core import event
from scipy import sparse

from preval import PreVal

ROOT = Path(__file__).parents[1]
CONTAINERS = ["array", "sparse", "batches", "dask"]
SHAPES = {"tall": (240, 12), "wide": (60, 150)}


def make_gaussian(n, p, k=2, *, separation=2.0, seed=0, n_test=1000, prior=None):
    """Return X, y, X_test, y_test for Gaussian classes with centers about `separation` apart."""
    rng = np.random.default_rng(seed)
    centers = rng.normal(size=(k, p)) * separation / np.sqrt(2 * p)
    y = rng.permutation(n) % k if prior is None else rng.choice(k, n, p=prior)
    y_test = rng.choice(k, n_test, p=prior)
    X, X_test = (centers[labels] + rng.normal(size=(len(labels), p)) for labels in (y, y_test))
    return X, y, X_test, y_test


def make_skewed(n, p, k=3, *, seed=0, n_test=2000, strength=3.0):
    """Return log-normal columns and logistic-model labels, which least squares fits poorly."""
    rng = np.random.default_rng(seed)
    X = rng.lognormal(size=(n + n_test, p))
    logits = (X - X.mean()) @ rng.normal(size=(p, k)) * strength / np.sqrt(p)
    y = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    return X[:n], y[:n], X[n:], y[n:]


def make_documents(n, vocabulary_size, k, words_per_row=40):
    """Return sparse Zipf-distributed word counts and labels. Six words per row depend on y."""
    rng = np.random.default_rng(0)
    y = rng.permutation(n) % k
    terms = np.floor(vocabulary_size ** rng.random((n, words_per_row))).astype(int) - 1
    terms[:, :6] = (terms[:, :6] * k + y[:, None] + 50) % vocabulary_size
    coordinates = np.arange(n).repeat(words_per_row), terms.ravel()
    return sparse.csr_array((np.ones(terms.size), coordinates), (n, vocabulary_size)), y


def make_shaped(shape, k=3, seed=0):
    return make_gaussian(
        *SHAPES[shape], k, separation=3 if shape == "tall" else 5, seed=seed, n_test=200
    )


def fit_from_container(container, X, y, backend="numpy", weights=None, **options):
    """Convert X to `container`, one of CONTAINERS, and fit a model on it."""
    model = PreVal(backend=backend, **options)
    if container == "batches":
        arrays = (X, y) if weights is None else (X, y, weights)
        starts = range(0, len(y), 97)
        return model.fit_batches(
            [[array[start : start + 97] for array in arrays] for start in starts]
        )
    if container == "dask":
        X = pytest.importorskip("dask.array").from_array(X, (len(y) // 3, -1))
    return model.fit(sparse.csr_array(X) if container == "sparse" else X, y, weights)


def import_torch():
    """Import torch. If it is not installed, skip the test, or fail if CI is set."""
    return (
        importlib.import_module("torch") if os.environ.get("CI") else pytest.importorskip("torch")
    )


def compute_log_loss(model, X, y):
    return -model.predict_log_proba(X)[np.arange(len(y)), y].mean()


def assert_same_model(a, b, X, atol=1e-7, X_b=None):
    proba_b = b.predict_proba(X if X_b is None else X_b)
    np.testing.assert_allclose(a.predict_proba(X), proba_b, rtol=0, atol=atol)


def measure_peak_bytes(action):
    """Return the peak traced allocation of `action`, rerun if it compiled or imported code."""
    module_count = len(sys.modules)
    with event.install_recorder("numba:compiler_lock") as compilations:
        peak = _trace_peak(action)
    return _trace_peak(action) if compilations.buffer or len(sys.modules) > module_count else peak


def _trace_peak(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def run_python(code, *, path=(), cwd=None, **environment):
    """Run `code` in a subprocess that imports this source tree, and return its stdout."""
    python_path = os.pathsep.join(map(str, [*path, ROOT, ROOT / "backends"]))
    process = subprocess.run(
        [sys.executable, "-c", code],
        env={**os.environ, "PYTHONPATH": python_path, **environment},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()
