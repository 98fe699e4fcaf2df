import numpy as np
import pytest

import preval
from asv_bench.benchmarks.simulations import flipped
from preval import NotFittedError, PreVal, evidence
from tests.support import make_gaussian

X, y, *_ = make_gaussian(600, 30, 4, separation=6)
NOISY_LABELS, IS_FLIPPED = flipped(y, 0)


def test_flipped_labels_rank_first_and_are_corrected(backend):
    names = np.array(list("abcd"))
    issues = evidence.label_issues(PreVal(backend=backend).fit(X, names[NOISY_LABELS]))
    top_rows = issues.rows[: IS_FLIPPED.sum()]
    assert IS_FLIPPED[top_rows].mean() > 0.9
    assert (issues.suggested == names[y[issues.rows]])[IS_FLIPPED[issues.rows]].mean() > 0.9
    assert (issues.given == names[NOISY_LABELS[issues.rows]]).all()
    assert (issues.given != issues.suggested).all()
    assert (np.diff(issues.doubts[issues.rows]) <= 0).all()


def test_correct_labels_are_not_listed():
    issues = evidence.label_issues(PreVal().fit(*make_gaussian(100, 5, separation=20)[:2]))
    assert (len(issues.rows), len(issues.suggested)) == (0, 0)
    assert "0 rows" in str(issues)


def test_row_without_held_out_probabilities_is_not_listed():
    issues = evidence.label_issues(PreVal().fit(X, np.append(NOISY_LABELS[:-1], 9)))
    assert len(y) - 1 not in issues.rows
    assert np.isnan(issues.doubts).nonzero()[0].tolist() == [len(y) - 1]


def test_multilabel_errors_are_listed_and_missing_labels_are_not():
    Y = np.eye(4)[y]
    Y[5], Y[6, y[6]] = Y[5] + np.eye(4)[y[5] - 1], np.nan
    issues = evidence.label_issues(PreVal().fit(X, Y))
    assert 5 in issues.rows[:2]
    assert issues.suggested[issues.rows == 5].tolist() == [np.eye(4)[y[5]].tolist()]
    assert 6 not in issues.rows
    assert "Suggested" in str(issues)


def test_unfitted_and_loaded_models_raise(tmp_path):
    with pytest.raises(NotFittedError):
        evidence.label_issues(PreVal())
    PreVal().fit(X, y).save(tmp_path / "model")
    with pytest.raises(ValueError, match="a saved one keeps none"):
        evidence.label_issues(preval.load(tmp_path / "model"))


def draw_rare_class(separation, seed=0):
    X, y, *_ = make_gaussian(4000, 6, prior=[0.93, 0.07], separation=0, seed=seed, n_test=1)
    return X + separation * np.eye(6)[0] * y[:, None], y


@pytest.mark.parametrize("separation", [0, 0.7, 1.3, 2.5])
def test_most_of_a_correctly_labeled_rare_class_is_not_listed(separation):
    X, y = draw_rare_class(separation)
    issues = evidence.label_issues(PreVal().fit(X, y))
    assert y[issues.rows].sum() < 0.34 * y.sum()
    issues = evidence.label_issues(PreVal().fit(X, np.column_stack([y, X[:, 1] > 0])))
    assert (issues.given > issues.suggested)[:, 0].sum() < 0.34 * y.sum()


@pytest.mark.parametrize("is_multilabel", [False, True])
def test_false_positives_and_negatives_of_a_rare_class_are_listed(is_multilabel):
    X, y = draw_rare_class(4)
    false_positives, false_negatives = np.flatnonzero(y == 0)[:50], np.flatnonzero(y == 1)[:20]
    y[false_positives], y[false_negatives] = 1, 0
    labels = np.column_stack([y, X[:, 1] > 0]) if is_multilabel else y
    rows = evidence.label_issues(PreVal().fit(X, labels)).rows
    assert np.isin(false_positives, rows).mean() > 0.9
    assert np.isin(false_negatives, rows).mean() > 0.7


def test_a_suggestion_keeps_the_labels_that_are_not_suspect():
    X, y = draw_rare_class(1)
    Y = np.column_stack([y, X[:, 1] > 0])
    row = np.argmax(y * np.minimum(X[:, 0], X[:, 1]))
    Y[row, 1] = 0
    model = PreVal().fit(X, Y)
    issues = evidence.label_issues(model)
    assert model.loo_proba_[row, 0] < 0.5
    assert issues.suggested[issues.rows == row].tolist() == [[1, 1]]
