"""Evidence on rows whose order matters, and on sorted rows whose order does not."""

import numpy as np
import pytest
from scipy import sparse

from asv_bench.benchmarks.simulations import Series, run_serial_trial
from preval import PreVal, evidence

WINDOWED = Series(160, 24, 0, 0.8, 8)


def uses_blocks(X, y, groups=None, model=None, **options):
    test = evidence.permutation_test(model or PreVal(), X, y, groups, 1, **options)
    return "serially dependent" in str(test)


@pytest.mark.parametrize(
    "series",
    [
        Series(140, 20, 4, 0.7, 7, recordings=5),
        Series(160, 200, 9, 0.6, 8),
        Series(240, 6, 4, 0.8, 10, has_uneven_runs=True),
        Series(240, 12, 3, 0.4, 120),
    ],
    ids=str,
)
def test_both_tests_control_type_one_error_and_have_power(series):
    null = [run_serial_trial(series._replace(separation=0), seed, 19) for seed in range(20)]
    assert not np.isnan(null).any()
    assert (np.array(null) <= 0.05).mean(axis=0).max() <= 0.15
    alternative = [run_serial_trial(series, seed, 39) for seed in range(4)]
    assert (np.array(alternative) <= 0.05).mean(axis=0).min() >= 0.75


def test_one_drifting_column_and_a_weak_drift_are_detected():
    rng, (drift, y, _) = np.random.default_rng(0), Series(600, 4, 0, 0.98, 30).draw(0)
    assert uses_blocks(np.column_stack([rng.normal(size=(600, 150)), drift[:, 0]]), y)
    assert uses_blocks(rng.normal(size=drift.shape) + 0.25 * drift, y)


@pytest.mark.parametrize("kind", ["normal", "log-normal", "counts", "missing", "sort key"])
def test_independent_rows_sorted_by_label_are_permuted_singly(kind):
    y = np.arange(90) // 30
    for seed in range(4):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(90, 120)) + rng.normal(size=(3, 120))[y]
        X = {
            "normal": X,
            "log-normal": np.exp(2 * X),
            "counts": sparse.csr_array(np.floor(X / 2).clip(0)),
            "missing": np.where(rng.random(X.shape) < 0.2 * y[:, None], np.nan, X),
            "sort key": X[np.lexsort((X[:, 5], y))],
        }[kind]
        test = evidence.permutation_test(PreVal(), X, y, permutations=19)
        assert (test.p_value, "serially" in str(test)) == (0.05, False)


def test_sorting_by_label_changes_neither_statistic_nor_power():
    X, y, _ = Series(80, 30, 1.6, 0, 40).draw(1)
    order = np.random.default_rng(0).permutation(80)
    first, second = (evidence.permutation_test(PreVal(), X[i], y[i]) for i in (slice(None), order))
    assert first.statistic == pytest.approx(second.statistic)
    assert max(first.p_value, second.p_value) < 0.01


def test_order_is_ignored_for_independent_labels_or_singleton_groups():
    X, y, _ = WINDOWED.draw(0)
    assert uses_blocks(X, y)
    assert not uses_blocks(X, np.random.default_rng(0).permutation(y))
    assert not uses_blocks(X, y, np.arange(len(y)))


def test_interleaved_groups_are_each_read_in_order():
    X, y, groups = WINDOWED._replace(recordings=4).draw(0)
    order = np.arange(160).reshape(4, 40).T.ravel()
    assert uses_blocks(X[order], y[order], groups[order])


def test_duplicated_rows_stay_in_one_fold():
    X, y, _ = WINDOWED.draw(0)
    rows = np.append(np.arange(160), np.arange(0, 160, 7))
    with pytest.warns(UserWarning, match="contiguous segments"):
        folds = evidence.evaluate(PreVal(), X[rows], y[rows]).folds
    np.testing.assert_array_equal(folds, folds[rows])


@pytest.mark.parametrize("kind", ["sparse", "dask", "disk", "frame", "gpu", "weights", "selection"])
def test_dependence_is_detected_in_every_container(kind, tmp_path, request):
    X, y, _ = WINDOWED.draw(0)
    np.save(tmp_path / "X.npy", X)
    X = {
        "sparse": lambda: sparse.csr_array(X * (X > 0.5)),
        "dask": lambda: pytest.importorskip("dask.array").from_array(X, (70, -1)),
        "disk": lambda: np.load(tmp_path / "X.npy", mmap_mode="r"),
        "frame": lambda: pytest.importorskip("pandas").DataFrame(X).assign(tag=["a", "b"] * 80),
        "gpu": lambda: request.getfixturevalue("cupy").asarray(X),
    }.get(kind, lambda: X)()
    weights = np.arange(160) % 5 / 3 if kind == "weights" else None
    model = PreVal(max_features=3 if kind == "selection" else None)
    assert uses_blocks(X, y, model=model, sample_weight=weights)


def test_dependence_is_detected_in_a_sample_of_a_long_series():
    assert uses_blocks(*Series(9000, 3, 0, 0.5, 40).draw(0), model=PreVal(max_memory=2e7))


def test_too_few_runs_raise_for_a_time_series_and_warn_for_batch_effects():
    X, y, _ = Series(150, 40, 0, 0.97, 50).draw(0)
    with pytest.raises(ValueError, match=r"runs are too few.*Pass groups"):
        evidence.permutation_test(PreVal(), X, y)
    with pytest.raises(ValueError, match=r"runs are too few.*Pass groups"):
        evidence.added_value(PreVal(), X, y, np.arange(150) % 7)
    with pytest.warns(UserWarning, match=r"runs are too few.*Pass groups"):
        evidence.evaluate(PreVal(), X, y, folds=3)
    rng, y = np.random.default_rng(0), np.arange(120) // 60
    X = rng.normal(size=(120, 200)) + 0.4 * rng.normal(size=(4, 200)).repeat(30, axis=0)
    with pytest.warns(UserWarning, match=r"p-value is unreliable.*Pass groups"):
        assert evidence.permutation_test(PreVal(), X + y[:, None], y, None, 99).p_value <= 0.02


def test_evaluate_scores_autocorrelated_noise_at_chance_and_warns():
    reports = []
    for seed in range(6):
        X, y, _ = Series(180, 250, 0, 0.7, 12, has_uneven_runs=True).draw(seed)
        with pytest.warns(UserWarning, match=r"loo_log_loss_=.*Pass groups"):
            reports.append(evidence.evaluate(PreVal(), X, y, folds=5))
    assert min(report.model.loo_accuracy_ for report in reports) > 0.8
    assert np.mean([report.auc.value for report in reports]) == pytest.approx(0.5, abs=0.08)
    assert all(report.auc.low < 0.5 for report in reports)
    assert "contiguous segments" in str(reports[0])


def test_evaluate_does_not_warn_with_groups_or_if_both_estimates_agree():
    report = evidence.evaluate(PreVal(), *WINDOWED._replace(recordings=5).draw(0))
    assert "segments" not in str(report)
    report = evidence.evaluate(PreVal(), *Series(600, 2, 2, 0.5, 10).draw(0), folds=5)
    assert "segments" in str(report)
    assert report.auc.low < 0.92 < report.auc.high  # the Bayes classifier's


@pytest.mark.filterwarnings("ignore:y has runs")
def test_short_classes_and_label_matrices_are_evaluated():
    X, *_ = Series(200, 10, 0, 0.6, 1).draw(0)
    y = np.repeat([0, 1, 2, 0, 3], [70, 6, 60, 54, 10])
    report = evidence.evaluate(PreVal(), X + 6 * np.eye(10)[y], y)
    assert "segments" in str(report)
    assert min(result.recall for result in report.by_class.values()) > 0.6
    Y = np.column_stack([np.arange(200) // 10 % 2, np.arange(200) // 25 % 2])
    assert "segments" in str(evidence.evaluate(PreVal(), X, Y, folds=2))
