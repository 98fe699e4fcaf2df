"""Seeded data for every benchmark."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from preval.backend import get_backend

SHAPES = {  # rows, features, classes
    "tiny": (500, 30, 2),
    "narrow": (100_000, 20, 5),
    "omics": (100, 20_000, 4),
    "frame": (800, 5_000, 3),
    "wide": (400, 10_000, 20),
    "wide-large": (3_000, 10_000, 5),
    "square": (2_000, 2_000, 10),
    "tall": (60_000, 784, 10),
    "many-classes": (20_000, 512, 100),
}


class Data(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray


def generate_factor_data(n, p, k, n_test=2000, seed=0, out=None):
    """Standardised float32 features: noise, plus shared factors whose means depend on the class."""
    rng, rank = np.random.default_rng(seed), min(p, 96)
    loadings = (
        rng.standard_normal((rank, p), "f4") * np.geomspace(1, 0.1, rank, dtype="f4")[:, None]
    )
    means = rng.standard_normal((k, rank), "f4") * np.float32(np.sqrt((2 + np.log(k)) / rank))
    std = np.sqrt(1 + (loadings**2).sum(axis=0) + (means @ loadings).var(axis=0))

    def fill_rows(X):
        y, chunk_size = rng.permutation(len(X)) % k, max(2**22 // p, 1)
        for start in range(0, len(X), chunk_size):
            labels = y[start : start + chunk_size]
            factors = (
                means[labels] - means.mean(axis=0) + rng.standard_normal((len(labels), rank), "f4")
            )
            X[start : start + chunk_size] = (
                factors @ loadings + rng.standard_normal((len(labels), p), "f4")
            ) / std
        return X, y

    train = np.empty((n, p), "f4") if out is None else out
    return Data(*fill_rows(train), *fill_rows(np.empty((n_test, p), "f4")))


def generate_named_data(shape, seed=0):
    return generate_factor_data(*SHAPES[shape], seed=seed)


SKEWED_SHAPES = {  # rows, features, classes
    "small table": (5_000, 12, 3),
    "table": (40_000, 100, 2),
    "long table": (500_000, 40, 4),
    "activations": (30_000, 512, 10),
    "many classes": (15_000, 256, 60),
}


def generate_skewed_data(name):
    """Rectified features, and labels that follow a logistic model of them."""
    n, p, k = SKEWED_SHAPES[name]
    rng = np.random.default_rng(2)
    X = np.maximum(generate_factor_data(n + 10_000, p, k, n_test=1).X, 0) ** 2
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    logits = X @ (X[:p].T @ rng.standard_normal((p, k), "f4"))
    y = (6 * logits / logits.std(axis=0) + rng.gumbel(size=logits.shape)).argmax(axis=1)
    return Data(X[:n], y[:n], X[n:], y[n:])


FLAWS = ["wild rows", "small units", "strong factors", "near copies", "interpolated", "votes"]


def generate_flawed_data(shape, flaw):
    """Generate data of a named ``shape`` with one of ``FLAWS``, which a fit must detect."""
    X, y, X_test, y_test = generate_named_data(shape)
    rng, (n, p), half_count = np.random.default_rng(1), X.shape, len(X) // 2
    if flaw == "wild rows":
        X[:3] *= 1000
    elif flaw == "small units":
        for split in (X, X_test):
            split[:, : p // 3] *= 1e-3
            split[:, p // 3 :] = rng.standard_normal((len(split), p - p // 3), "f4")
    elif flaw == "strong factors":
        loadings = 10 * rng.standard_normal((5, p), "f4")
        for split in (X, X_test):
            split += rng.standard_normal((len(split), 5), "f4") @ loadings
    elif flaw == "interpolated":
        order = np.argsort(y[:half_count], kind="stable")
        a, b = order[:-1][np.diff(y[order]) == 0], order[1:][np.diff(y[order]) == 0]
        interpolated = X[a] + rng.random((len(a), 1), "f4") * (X[b] - X[a])
        X[n - len(a) :], y[n - len(a) :] = interpolated, y[a]
    else:
        X[-half_count:], y[-half_count:] = X[:half_count], y[:half_count]
        if flaw == "votes":
            y[-half_count::3] = rng.permutation(y[-half_count::3])
        else:
            X[-half_count:] += 0.05 * rng.standard_normal((half_count, p), "f4")
    return Data(X, y, X_test, y_test)


def generate_documents(n, vocabulary_size, k, word_count=150):
    """Unit-length term counts with Zipf frequencies, and some class-specific terms."""
    rng = np.random.default_rng(0)
    y = rng.permutation(n) % k
    terms = np.floor(vocabulary_size ** rng.random((n, word_count))).astype(int) - 1
    terms[:, :8] = (terms[:, :8] * k + y[:, None] + 50) % vocabulary_size
    X = sparse.csr_array(
        (np.ones(terms.size), (np.arange(n).repeat(word_count), terms.ravel())),
        (n, vocabulary_size),
    )
    X.data = np.log1p(X.data)
    return sparse.csr_array(X.multiply(1 / np.sqrt(X.power(2).sum(axis=1))[:, None])), y


def compute_log_loss(model, X, y):
    return float(-np.log(model.predict_proba(X)[np.arange(len(y)), y].clip(1e-15)).mean())


def require_backend(backend):
    """Make asv skip a benchmark if ``backend`` is unavailable."""
    try:
        with get_backend(backend).activate(None, None):
            pass
    except (ImportError, RuntimeError) as error:
        raise NotImplementedError(error) from None
