"""The conjugate gradient solver, compared with explicit refits and with the Gram solvers."""

import numpy as np
import pytest
from scipy import sparse

from preval import PreVal
from preval._ridge.cg.solver import ConjugateGradientSolver
from preval._ridge.factor import Penalty
from tests import naive
from tests.ridge.support import open_solver
from tests.support import (
    CONTAINERS,
    assert_same_model,
    compute_log_loss,
    fit_from_container,
    make_documents,
    make_gaussian,
    make_skewed,
    measure_peak_bytes,
)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(("shape", "k"), [((90, 200), 2), ((120, 20), 3), ((150, 160), 14)])
@pytest.mark.parametrize("is_grouped", [False, True])
@pytest.mark.parametrize("uses_penalty_factors", [False, True])
def test_scores_match_refits_without_each_fold(
    backend, convert, shape, k, is_grouped, uses_penalty_factors, monkeypatch
):
    monkeypatch.setattr("preval._ridge.cg.iteration.TOLERANCE", 1e-10)
    monkeypatch.setattr("preval._problem.scaling._TYPICAL_KURTOSIS", np.inf)
    monkeypatch.setattr("preval._problem.preparation._SEARCH_ROWS", 30)
    monkeypatch.setattr("preval._problem.preparation._SEARCH_ROWS_PER_CLASS", 1)
    X, y, *_ = make_gaussian(*shape, k, separation=5)
    X[:, 0] += 1e4
    X[:, 1:4] *= 1e-3
    X[:, 4:] *= X[:, 4:] > 0.5
    w = np.random.default_rng(0).uniform(0.2, 3, len(y))
    w, groups = w / w.mean(), np.arange(len(y)) // 3 if is_grouped else None
    with open_solver(ConjugateGradientSolver, convert(X), y, w, groups, backend) as (
        solver,
        responses,
    ):
        state = solver.prepare(responses, w)
        result = solver.finish(state, solver.solve(state, Penalty(7.0, uses_penalty_factors)), None)
        to_host = solver.problem.design.backend.to_host
        scores, coefficients = to_host(result.scores.values), to_host(result.coefficients)
    folds = solver.problem.assign_folds({2: 16, 3: 16, 14: 4}[k])
    expected = naive.compute_held_out_scores(
        X, y, w, 7.0, folds, uses_penalty_factors=uses_penalty_factors
    )
    np.testing.assert_allclose(scores.T, expected, atol=1e-7)
    Z, Y = naive.scale_columns(X, w, uses_penalty_factors), np.eye(k)[y]
    fits = [
        naive.fit_ridge(Z[is_train], Y[is_train], w[is_train], 7.0)[1]
        for is_train in folds != np.unique(folds)[:, None]
    ]
    np.testing.assert_allclose(
        naive.scale_columns(X, w) @ coefficients.T, Z @ np.mean(fits, axis=0), atol=1e-7
    )
    assert not is_grouped or (folds.reshape(-1, 3) == folds[::3, None]).all()


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("shape", [(150, 300), (400, 20)])
def test_model_is_independent_of_container_and_backend(backend, container, shape):
    X, y, X_test, _ = make_gaussian(*shape, 3, separation=5)
    weights = np.random.default_rng(0).integers(4, size=len(y))
    model = fit_from_container(container, X, y, backend, weights, solver="cg")
    row_indices = np.random.default_rng(0).permutation(np.repeat(np.arange(len(y)), weights))
    assert model.solver_ == "cg"
    # Sparse X uses a different preconditioner.
    X = sparse.csr_array(X) if container == "sparse" else X
    assert_same_model(model, PreVal(solver="cg").fit(X[row_indices], y[row_indices]), X_test, 1e-6)


@pytest.mark.parametrize("container", CONTAINERS)
def test_tall_data_is_refined(backend, container):
    X, y, *test = make_skewed(1500, 8)
    model = fit_from_container(container, X, y, backend, solver="cg")
    assert model.logistic_share_ > 0.8
    assert compute_log_loss(model, *test) < 1.03 * compute_log_loss(PreVal().fit(X, y), *test)


def make_ill_conditioned(kind):
    X, y = make_documents(4000, 3000, 4)
    rng = np.random.default_rng(0)
    if kind == "raw counts":
        X = sparse.csr_array(X.multiply(np.ceil(rng.lognormal(1, 1, (len(y), 1)))))
    elif kind == "dense column":
        X = sparse.hstack([X, 2000 + 50 * (y + 2 * rng.normal(size=len(y)))[:, None]], "csr")
    elif kind == "strong factors":
        X, y, *_ = make_gaussian(4000, 1000, 4, separation=4)
        X += 30 * rng.normal(size=(4000, 12)) @ rng.normal(size=(12, 1000))
    return X[:1500], y[:1500], X[1500:], y[1500:]


@pytest.mark.parametrize("kind", ["text", "raw counts", "dense column", "strong factors"])
def test_log_loss_matches_gram_solver(kind):
    X, y, *test = make_ill_conditioned(kind)
    exact, model = (PreVal(solver=solver).fit(X, y) for solver in ("gram", "cg"))
    assert compute_log_loss(model, *test) < 1.03 * compute_log_loss(exact, *test)
    assert 0.95 < model.loo_log_loss_ / exact.loo_log_loss_ < 1.15


def test_model_is_invariant_to_row_order_label_names_and_thread_count():
    X, y = make_documents(3000, 20_000, 5)
    X.data *= np.random.default_rng(0).uniform(1, 2, X.nnz)
    order, model = np.random.default_rng(0).permutation(len(y)), PreVal(n_jobs=1).fit(X, y)
    other = PreVal(n_jobs=3).fit(X[order], 4 - y[order])
    assert model.solver_ == "cg"
    np.testing.assert_allclose(other.predict_proba(X)[:, ::-1], model.predict_proba(X), atol=1e-3)
    np.testing.assert_array_equal(PreVal(n_jobs=1).fit(X, y).coef_, model.coef_)


@pytest.mark.parametrize("kind", ["groups", "near-duplicates", "weights"])
def test_held_out_predictions_do_not_leak_labels(kind):
    X, y, *_ = make_gaussian(300, 600, separation=0)
    rng, source_rows = np.random.default_rng(1), np.arange(900) // 3
    model = PreVal(solver="cg")
    if kind == "weights":
        model.fit(X, y, rng.integers(1, 9, len(y)))
    else:
        noise = rng.normal(size=(900, 600)) * (1 if kind == "groups" else 0.1)
        model.fit(
            X[source_rows] + noise, y[source_rows], groups=source_rows if kind == "groups" else None
        )
    assert model.loo_accuracy_ < 0.6


def test_fit_handles_one_row_per_class():
    X = np.random.default_rng(0).normal(size=(12, 50))
    model = PreVal(solver="cg").fit(X, np.arange(12))
    assert model.score(X, np.arange(12)) == 1
    assert np.isnan(model.loo_log_loss_)


@pytest.mark.parametrize("limit", ["_SEARCH_ITERATIONS", "MAX_ITERATIONS"])
def test_non_convergence_raises_value_error(limit, monkeypatch):
    monkeypatch.setattr(f"preval._ridge.cg.solver.{limit}", 1)
    with pytest.raises(ValueError, match="Conjugate gradients did not converge"):
        PreVal(1.0, solver="cg").fit(*make_documents(4000, 3000, 4))


def test_int32_and_int64_indices_give_same_model(backend):
    X, y = make_documents(500, 800, 3)
    models = []
    for index_dtype in (np.int32, np.int64):
        X.indices, X.indptr = X.indices.astype(index_dtype), X.indptr.astype(index_dtype)
        models.append(PreVal(solver="cg", backend=backend).fit(X, y))
    assert_same_model(*models, X, 1e-9)


def test_auto_solver_selection_depends_on_shape():
    assert PreVal().fit(*make_documents(500, 20_000, 3)).solver_ == "gram"
    assert PreVal().fit(*make_documents(20_000, 300, 3)).solver_ == "gram"
    assert PreVal().fit(*make_documents(5000, 20_000, 3)).solver_ == "cg"


def test_sparse_text_memory_is_proportional_to_nonzero_count():
    X, y = make_documents(30_000, 60_000, 4)
    assert measure_peak_bytes(lambda: PreVal().fit(X, y)) < 30_000**2 * 4 / 25


@pytest.mark.parametrize("solver", ["gram", "cg"])
def test_empty_columns_do_not_change_model(solver):
    X, y = make_documents(900, 300, 3)
    X = X[:, np.unique(X.indices)]
    column_indices = np.sort(np.random.default_rng(0).choice(2**20, X.shape[1], replace=False))
    hashed = sparse.csr_array((X.data, column_indices[X.indices], X.indptr), (len(y), 2**20))
    model, expected = PreVal(solver=solver).fit(hashed, y), PreVal(solver=solver).fit(X, y)
    assert (model.n_features_in_, model.coef_.shape[1], len(model.feature_std_)) == (2**20,) * 3
    assert_same_model(model, expected, hashed, 1e-12, X)
    hashed.data[-1] = np.nan
    with pytest.raises(ValueError, match=f"row 899, column {hashed.indices[-1]}"):
        model.set_params(missing="error").fit(hashed, y)


def test_dense_fit_uses_cg_when_gram_matrix_exceeds_max_memory(tmp_path):
    X, y, *test = make_gaussian(3000, 3000, separation=4)
    np.save(tmp_path / "X.npy", X.astype("f4"))
    X, model = np.load(tmp_path / "X.npy", mmap_mode="r"), PreVal(max_memory=6e7)
    assert measure_peak_bytes(lambda: model.fit(X, y)) < 6e7
    assert model.solver_ == "cg"
    assert compute_log_loss(model, *test) < 1.03 * compute_log_loss(PreVal().fit(X, y), *test)
    with pytest.raises(MemoryError, match="solver='auto'"):
        PreVal(max_memory=6e7, solver="gram").fit(X, y)
    with pytest.raises(MemoryError, match="raise max_memory"):
        PreVal(max_memory=5e6).fit(X, y)


def test_coincidental_duplicates_are_held_out_individually(backend):
    rng = np.random.default_rng(0)
    categories = rng.integers(30, size=6000)
    X, y = sparse.csr_array(np.eye(30)[categories]), rng.random(6000) < rng.random(30)[categories]
    exact, model = (PreVal(solver=s, backend=backend).fit(X, y) for s in ("gram", "cg"))
    assert model.loo_log_loss_ == pytest.approx(exact.loo_log_loss_, rel=0.01)
    assert_same_model(model, exact, X, 0.05)


@pytest.mark.parametrize("solver", ["gram", "cg"])
def test_fit_handles_duplicates_in_merged_few_shot_groups(solver):
    X, y, *_ = make_gaussian(60, 200, 12, separation=8)
    rows = np.arange(120) // 2
    groups = np.random.default_rng(0).permutation(120) // 2
    assert PreVal(solver=solver).fit(X[rows], y[rows], groups=groups).score(X, y) > 0.9
