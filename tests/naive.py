"""Naive float64 reference implementations, used as test oracles."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax


def scale_columns(X, w, uses_penalty_factors=False):
    """Center and scale X. Penalty factors rescale columns of scaled variance < 0.5 to variance 1.

    The kurtosis correction for rarely non-zero columns is not implemented.
    """
    mean = np.average(X, axis=0, weights=w)
    variance = np.average((X - mean) ** 2, axis=0, weights=w)
    squared_divisors = np.minimum((variance + np.median(variance)) / 2, 100 * variance)
    if uses_penalty_factors and (variance / squared_divisors).min() < 0.2:
        squared_divisors = np.where(variance / squared_divisors < 0.5, variance, squared_divisors)
    return (X - mean) / np.sqrt(squared_divisors)


def fit_ridge(Z, Y, w, penalty):
    """Return the mean of Z and the coefficients, with an unpenalized intercept."""
    mean = np.average(Z, axis=0, weights=w)
    weighted = (Z - mean).T * w
    return mean, np.linalg.solve(weighted @ (Z - mean) + penalty * np.eye(len(mean)), weighted @ Y)


def compute_held_out_scores(
    X, y, w, penalty, groups=None, held_out_weights=None, uses_penalty_factors=False
):
    """Return (n, k) scores of refits without each group, or without its `held_out_weights`."""
    Z, Y = scale_columns(X, w, uses_penalty_factors), np.eye(y.max() + 1)[y]
    groups = np.arange(len(y)) if groups is None else groups
    scores = np.empty(Y.shape)
    for group in np.unique(groups):
        is_held_out = groups == group
        train_weights = w - is_held_out * (w if held_out_weights is None else held_out_weights)
        mean, coefficients = fit_ridge(Z, Y, train_weights, penalty)
        scores[is_held_out] = (Z[is_held_out] - mean) @ coefficients
    return scores


def compute_probabilities(X, y, w, penalty, X_test, groups=None, uses_penalty_factors=False):
    """Return held-out and test probabilities, without class mixing or bias correction."""
    n, k, effective_size = len(y), y.max() + 1, w.sum() ** 2 / (w**2).sum()
    scores, Y = (
        compute_held_out_scores(
            X, y, w, penalty, groups, uses_penalty_factors=uses_penalty_factors
        ),
        np.eye(k)[y],
    )
    deviation = np.sqrt(np.average(scores**2, axis=0, weights=w).mean())
    prior, smoothing = np.average(Y, axis=0, weights=w), 0.03 / (effective_size + 0.03)
    targets = (1 - smoothing) * Y + smoothing * prior

    def compute_log_proba(point, scores):
        return log_softmax(point[0] * scores / deviation + np.log(prior) + point[1:], axis=1)

    def compute_loss(point):
        losses = -(targets * compute_log_proba(point, scores)).sum(axis=1)
        return (
            effective_size * np.average(losses, weights=w)
            + ((point / prior_deviations) ** 2).sum() / 2
        )

    # Regress the standardized scores on the centered indicators to estimate their margin.
    standardized, sqrt_weights = scores / deviation, np.sqrt(w / w.sum())[:, None]
    products = ((targets - prior) * standardized).sum(axis=1)
    margin = np.average(products, weights=w) / (((Y - prior) * sqrt_weights) ** 2).sum()
    residual_variance = (k - margin**2 * (((Y - prior) * sqrt_weights) ** 2).sum()) / (k - 1)
    prior_deviations = np.append(max(2, margin / (2 * residual_variance) - 2), np.full(k, 2))

    bounds = [(0.01, None)] + [(None, None)] * k
    point = minimize(compute_loss, np.eye(k + 1)[0], bounds=bounds, tol=1e-13).x
    Z_all = scale_columns(
        np.vstack([X, X_test]), np.append(w, np.zeros(len(X_test))), uses_penalty_factors
    )
    coefficients = fit_ridge(Z_all[:n], Y, w, penalty)[1]
    if groups is not None:
        held_out_fraction = ((np.bincount(groups, w) ** 2).sum() - (w**2).sum()) / w.sum() ** 2
        explained = (w[:, None] * Y * (Z_all[:n] @ coefficients)).sum()
        shrinkage = penalty * (coefficients**2).sum() / explained
        coefficients /= 1 + shrinkage * held_out_fraction / (1 - held_out_fraction)
    test_scores = Z_all[n:] @ coefficients
    return np.exp(compute_log_proba(point, scores)), np.exp(compute_log_proba(point, test_scores))


def compute_paper_probabilities(X, y, X_test):
    """Return the published algorithm's test probabilities, computed by explicit refits."""
    n, is_varying = len(y), X.std(axis=0) >= 1e-6
    A, A_test = (np.column_stack([part[:, is_varying], np.ones(len(part))]) for part in (X, X_test))
    Y = 2 * np.eye(y.max() + 1)[y] - 1
    means = Y.mean(axis=0)

    def fit_coefficients(rows, penalty):
        gram = A[rows].T @ A[rows] + penalty * np.eye(A.shape[1])
        return np.linalg.solve(gram, A[rows].T @ (Y[rows] - means))

    def compute_log_proba(logits):
        return log_softmax((logits + means).clip(-15.9424, 15.9424), axis=1)

    fits = []
    for penalty in np.logspace(-3, 3, 10):
        held_out = np.array([A[i] @ fit_coefficients(np.arange(n) != i, penalty) for i in range(n)])
        fit = minimize(
            lambda c, s=held_out: -compute_log_proba(c * s)[np.arange(n), y].mean(), [1.0]
        )
        fits.append((fit.fun, penalty, fit.x[0]))
    _, penalty, scale = min(fits)
    return np.exp(compute_log_proba(scale * A_test @ fit_coefficients(slice(None), penalty)))


def fit_class_mixing(scores, y, w, unmixed, folds):
    """Mix standardized (n, k) scores. Return the final map, and the cross-fitted logits."""
    (n, k), w, effective_size = scores.shape, w / w.mean(), w.sum() ** 2 / (w**2).sum()
    inputs, deviations = np.c_[scores, np.ones(n)], np.append(np.full(k, 0.6 * unmixed[0, 0]), 2)

    def fit_map(rows):
        def compute_objective(flat):
            delta = flat.reshape(k, k + 1)
            log_proba = log_softmax(inputs[rows] @ (unmixed + delta).T, axis=1)
            loss = -(w[rows, None] * np.eye(k)[y[rows]] * log_proba).sum() * effective_size / n
            return loss + ((delta / deviations) ** 2).sum() / 2

        optimum = minimize(compute_objective, np.zeros(k * (k + 1)), tol=1e-10).x
        return unmixed + optimum.reshape(k, k + 1)

    logits = [inputs @ fit_map(folds != fold).T for fold in range(2)]
    return fit_map(np.ones(n, bool)), np.where(folds[:, None], logits[1], logits[0])


def compute_logistic_loss(X, y, penalty, X_test, y_test):
    """Fit multinomial logistic regression to standardized columns, and return its test loss."""
    Z, Z_test = (np.c_[(A - X.mean(0)) / X.std(0), np.ones(len(A))] for A in (X, X_test))
    Y, is_penalized = np.eye(y.max() + 1)[y], (np.arange(Z.shape[1]) < X.shape[1])[:, None]

    def compute_objective(flat):
        B = flat.reshape(Z.shape[1], -1)
        log_proba, penalty_gradient = log_softmax(Z @ B, axis=1), penalty * B * is_penalized
        gradient = Z.T @ (np.exp(log_proba) - Y) + penalty_gradient
        return (penalty_gradient * B).sum() / 2 - (Y * log_proba).sum(), gradient.ravel()

    optimum = minimize(
        compute_objective, np.zeros(Z.shape[1] * Y.shape[1]), jac=True, method="L-BFGS-B"
    ).x
    log_proba = log_softmax(Z_test @ optimum.reshape(Z.shape[1], -1), axis=1)
    return -log_proba[np.arange(len(y_test)), y_test].mean()
