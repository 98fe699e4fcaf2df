import numpy as np
import pytest
from scipy import sparse

from preval import PaperPreVal, PreVal, evidence
from tests.support import make_gaussian, make_shaped


def refit_fold_proba(report, X, y, weights=None, groups=None, **options):
    """Return the reference probabilities, from a separate ``PreVal.fit`` for each fold."""
    proba = np.empty_like(report.proba)
    for fold in range(report.folds.max() + 1):
        is_training = report.folds != fold
        fit_arguments = (
            None if vector is None else vector[is_training] for vector in (weights, groups)
        )
        proba[~is_training] = (
            PreVal(**options)
            .fit(X[is_training], y[is_training], *fit_arguments)
            .predict_proba(X[~is_training])
        )
    return proba


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ("tall", {}),
        ("wide", {"standardize": False}),
        ("wide", {"standardize": False, "class_weight": "balanced"}),
        ("wide", {"max_features": 5}),
        ("wide", {"standardize": False, "unpenalized": [0, 1]}),
    ],
)
@pytest.mark.parametrize("is_grouped", [False, True])
def test_probabilities_match_separate_fits(shape, options, is_grouped, backend, monkeypatch):
    # Selection solves by conjugate gradients. Rounding can decide at which step they stop early.
    monkeypatch.setattr("preval._ridge.cg.iteration.TOLERANCE", 1e-7)
    X, y, *_ = make_shaped(shape)
    weights = np.random.default_rng(0).uniform(0.5, 2, len(y))
    groups = np.arange(len(y)) // 2 if is_grouped else None
    model = PreVal(backend=backend, **options)
    report = evidence.evaluate(model, X, y, groups, sample_weight=weights, folds=3)
    expected = refit_fold_proba(report, X, y, weights, groups, **options)
    np.testing.assert_allclose(report.proba, expected, atol=1e-5)
    assert vars(model) == vars(PreVal(backend=backend, **options))


def test_wide_folds_share_one_gram_matrix(monkeypatch):
    from preval._ridge import row_gram

    X, y, *_ = make_shaped("wide")
    X[:, :40] *= 0.01  # so that the fit also evaluates penalty factors
    calls, grams = [], row_gram._compute_grams
    monkeypatch.setattr(row_gram, "_compute_grams", lambda *args: calls.append(1) or grams(*args))
    report = evidence.evaluate(PreVal(), X, y)
    assert len(calls) == 1
    np.testing.assert_allclose(report.model.coef_, PreVal().fit(X, y).coef_, atol=1e-8)
    assert np.abs(report.proba - refit_fold_proba(report, X, y)).mean() < 0.03


@pytest.mark.parametrize("k", [2, 3])
def test_metrics_agree_with_scikit_learn(k):
    metrics = pytest.importorskip("sklearn.metrics")
    X, y, *_ = make_gaussian(240, 8, k)
    report = evidence.evaluate(PreVal(), X, y)
    proba, indicators = report.proba, np.eye(k)[y]
    fold_aucs = [
        metrics.roc_auc_score(indicators[report.folds == fold], proba[report.folds == fold])
        for fold in range(10)
    ]
    assert report.auc.value == pytest.approx(np.mean(fold_aucs))
    assert report.log_loss.value == pytest.approx(metrics.log_loss(y, proba))
    assert report.accuracy.value == pytest.approx((proba.argmax(axis=1) == y).mean())
    assert report.brier.value == pytest.approx(((proba - indicators) ** 2).sum(1).mean() / (4 - k))
    precision, recall, _, rows = metrics.precision_recall_fscore_support(y, proba.argmax(axis=1))
    table = np.array([*report.by_class.values()])
    np.testing.assert_allclose(table[:, :3].T, [rows, recall, precision])
    for metric in (report.log_loss, report.auc, report.accuracy, report.brier):
        assert metric.low < metric.value < metric.high


def test_calibration_slope_matches_logistic_regression():
    linear = pytest.importorskip("sklearn.linear_model")
    X, y, *_ = make_gaussian(300, 30, separation=1)
    report = evidence.evaluate(PreVal(), X, y)
    log_odds = np.log(report.proba[:, 1:] / report.proba[:, :1])
    expected = linear.LogisticRegression(C=1e9).fit(log_odds, y).coef_[0, 0]
    assert report.calibration_slope == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("kind", ["duplicates", "near-duplicates", "groups"])
def test_dependent_rows_share_a_fold_and_count_once(kind):
    rng = np.random.default_rng(0)
    X, y, groups = rng.normal(size=(60, 200)), np.arange(60) % 2, np.arange(60).repeat(4)
    noise = {"duplicates": 0, "near-duplicates": 0.05, "groups": 1}[kind] * rng.normal(
        size=(240, 200)
    )
    fit_groups = groups if kind == "groups" else None
    report = evidence.evaluate(PreVal(), X[groups] + noise, y[groups], fit_groups)
    assert not np.ptp(report.folds.reshape(60, 4), axis=1).any()
    assert report.auc.low < 0.5 < report.auc.high
    assert report.accuracy.high - report.accuracy.low > 0.2


def test_frequency_weights_match_repeated_rows():
    X, y = np.arange(4.0).repeat(2)[:, None], np.arange(8) % 2
    counts = np.array([90, 10, 70, 30, 40, 60, 20, 80])
    aggregated = evidence.evaluate(PreVal(), X, y, sample_weight=counts)
    expanded = evidence.evaluate(PreVal(), X.repeat(counts, axis=0), y.repeat(counts))
    np.testing.assert_allclose(aggregated.log_loss, expanded.log_loss, atol=1e-3)
    assert aggregated.log_loss.high - aggregated.log_loss.low < 0.15
    np.testing.assert_allclose(aggregated.proba[::2, 1], [0.1, 0.3, 0.6, 0.8], atol=0.06)


def test_zero_weight_rows_are_excluded_but_predicted():
    X, y, *_ = make_shaped("tall")
    weights = np.arange(len(y)) >= 40
    report = evidence.evaluate(PreVal(), X, y, sample_weight=weights)
    np.testing.assert_allclose(report.auc, evidence.evaluate(PreVal(), X[40:], y[40:]).auc)
    np.testing.assert_allclose(report.proba[:40], report.model.predict_proba(X[:40]))
    assert (report.folds[:40] == -1).all()


@pytest.mark.parametrize("shape", ["tall", "wide"])
@pytest.mark.parametrize("kind", ["sparse", "dask", "disk", "frame", "gpu"])
def test_results_are_independent_of_the_container(shape, kind, tmp_path, request):
    X, y, *_ = make_shaped(shape)
    np.save(tmp_path / "X.npy", X)
    container = {
        "sparse": lambda: sparse.csr_array(X),
        "dask": lambda: pytest.importorskip("dask.array").from_array(X, (len(y) // 2, -1)),
        "disk": lambda: np.load(tmp_path / "X.npy", mmap_mode="r"),
        "frame": lambda: pytest.importorskip("pandas").DataFrame(X),
        "gpu": lambda: request.getfixturevalue("cupy").asarray(X),
    }[kind]()
    first, second = (evidence.evaluate(PreVal(), data, y, folds=2) for data in (X, container))
    np.testing.assert_allclose(first.proba, second.proba, atol=1e-6)
    first, second = (
        evidence.permutation_test(PreVal(), data, y, None, 9) for data in (X, container)
    )
    np.testing.assert_allclose(first.null, second.null, atol=1e-6)


def test_encoding_and_imputation_are_fitted_per_fold():
    X, y, *_ = make_shaped("tall")
    table = X.astype(object)
    table[:, 0], table[::7, 1] = [f"site {row % 40}" for row in range(len(y))], None
    report = evidence.evaluate(PreVal(), table, y, folds=3)
    np.testing.assert_allclose(report.proba, refit_fold_proba(report, table, y), atol=1e-6)


def test_multilabel_metrics_ignore_missing_labels():
    X, y, *_ = make_gaussian(400, 10, 3, separation=3)
    Y = np.column_stack([np.eye(3)[y], np.zeros(400)])
    Y[:50, 0] = np.nan
    report = evidence.evaluate(PreVal(), X, Y, folds=3)
    true_proba = np.where(Y == 1, report.proba, 1 - report.proba)[Y == Y]
    assert report.log_loss.value == pytest.approx(-np.log(true_proba).mean())
    assert report.auc.value == pytest.approx(np.nanmean([r.auc for r in report.by_class.values()]))
    assert report.calibration_slope == pytest.approx(1, abs=0.2)
    assert report.by_class[1].rows == Y[:, 1].sum()


def test_perfect_score_has_nonzero_interval_width():
    X, y, *_ = make_gaussian(60, 5, separation=20)
    report = evidence.evaluate(PreVal(), X, y)
    assert report.accuracy.value == report.accuracy.high == 1
    assert 0.9 < report.accuracy.low < 0.96
    assert 0.85 < report.auc.low < 0.99


def test_class_with_one_unit_is_excluded_or_raises():
    X, y, *_ = make_gaussian(100, 5)
    report = evidence.evaluate(PreVal(), X, np.append(y[1:], 2))
    assert report.log_loss.value < 1
    assert "no other fold has their class: 1." in str(report)
    with pytest.raises(ValueError, match="Class 1 has no two independent rows"):
        evidence.evaluate(PreVal(), X, y, np.where(y, -1, np.arange(100)))
    assert evidence.evaluate(PreVal(), X, y, np.arange(100) // 50).folds.max() == 1


def test_labels_are_escaped_in_text_and_html():
    X, y, *_ = make_shaped("tall")
    names = np.array(["<script>$x$", "\x1b[2Jline\nbreak", "long" * 50])
    report = evidence.evaluate(PreVal(), X, names[y], folds=2)
    for result in (report, evidence.label_issues(report.model)):
        text, html = str(result), result._repr_html_()
        assert "<script>$x$" in text
        assert r"\x1b[2Jline\nbreak" in text
        assert max(map(len, text.splitlines())) < 100
        assert "<code>&lt;script&gt;$x$</code>" in html
        assert "<script>" not in html


def test_seed_determines_the_folds():
    X, y, *_ = make_shaped("tall")
    folds = [evidence.evaluate(PreVal(), X, y, folds=2, seed=seed).folds for seed in (1, 1, 2)]
    assert (folds[0] == folds[1]).all()
    assert (folds[0] != folds[2]).any()


def test_invalid_arguments_raise():
    X, y, *_ = make_shaped("tall")
    with pytest.raises(TypeError, match="must be a PreVal, not PaperPreVal"):
        evidence.evaluate(PaperPreVal(), X, y)
    with pytest.raises(ValueError, match="folds must be an integer of at least 2"):
        evidence.evaluate(PreVal(), X, y, folds=1)
    with pytest.raises(ValueError, match="at most 100,000,000"):
        evidence.evaluate(
            PreVal(), [[0], [0], [1], [1]], [0, 1, 0, 1], sample_weight=[9e9, 1, 1, 9]
        )
    X[200, 3] = np.inf
    with pytest.raises(ValueError, match="infinity at row 200, column 3"):
        evidence.evaluate(PreVal(), X, y)


def test_every_class_that_spans_mixed_groups_is_tested():
    for seed in range(8):
        rng = np.random.default_rng(seed)
        y = np.concatenate([rng.permutation(12), rng.permutation(12)]).repeat(5)
        X, groups = rng.normal(size=(120, 3)), np.arange(120) // 15
        folds = evidence.evaluate(PreVal(), X, y, groups, folds=3, seed=seed).folds
        assert min(len(set(folds[y == label])) for label in range(12)) == 2
        assert not np.ptp(folds.reshape(8, 15), axis=1).any()


def test_the_auc_interval_covers_chance_with_three_positive_rows():
    rng, y = np.random.default_rng(0), np.arange(150) % 50 == 0
    intervals = [evidence.evaluate(PreVal(), rng.normal(size=(150, 8)), y).auc for _ in range(30)]
    assert np.mean([interval.low < 0.5 < interval.high for interval in intervals]) >= 0.9
