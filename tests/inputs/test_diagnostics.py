"""Warnings about ignored columns, sentinels and similar labels."""

import numpy as np
import pytest
from scipy import sparse

from preval import PaperPreVal, PreVal, fit_many
from tests.support import make_gaussian

pd = pytest.importorskip("pandas")

X, y, *_ = make_gaussian(300, 4, separation=3)


def test_ignored_columns_are_listed_in_one_warning():
    table = pd.DataFrame(
        {
            "x": X[:, 0],
            "comment": [f"parcel {index} arrived late" for index in range(300)],
            "embedding": [str(row) for row in X],
            "tier": np.resize(["gold", "basic"], 300),
        }
    )
    fits = [
        lambda: PreVal().fit(table, y),
        lambda: PaperPreVal().fit(table, y),
        lambda: PreVal().fit_batches([(table[:99], y[:99]), (table[99:], y[99:])]),
        lambda: fit_many(table, [y, 1 - y])[1],
    ]
    for fit_model in fits:
        with pytest.warns(UserWarning, match="'comment'.*'embedding'") as caught:
            model = fit_model()
        assert len(caught) == 1
        reasons = {column: reason.split()[0] for column, reason in model.ignored_features_.items()}
        assert reasons == {"comment": "identifiers", "embedding": "vectors"}
    model.predict(table.assign(comment="new"))  # an ignored column is expected to be unseen
    assert model.fit(table[["x", "tier"]], y).ignored_features_ == {}


@pytest.mark.parametrize("sentinels", [[-999], [997, 998, 999], [-9999, 9999]])
def test_warning_names_sentinels(fit, sentinels):
    features = X.copy()
    features[:, 2] = (40 + 5 * X[:, 2]).round()
    features[:90:3, 2] = np.resize(sentinels, 30)
    with pytest.warns(UserWarning, match=f"{', '.join(map(str, sentinels))} in column 2"):
        fit(features, y)


def test_sentinel_warning_names_source_column():
    table = pd.DataFrame(
        {"ward": np.resize(list("abc"), 300), "rating": np.resize([1, 2, 3, 4], 300)}
    )
    table.loc[::11, "rating"] = 99
    with pytest.warns(UserWarning, match="99 in column 'rating'"):
        PreVal().fit(table, y)


def test_skewed_and_discrete_columns_have_no_sentinels():
    rng = np.random.default_rng(0)
    columns = [
        rng.lognormal(3, 2, 300).round(),
        rng.choice([0, 255], 300),
        rng.choice([0, 3, 7, 255], 300, p=[0.9, 0.01, 0.01, 0.08]),
        rng.normal(80, 30, 300).clip(max=100),
        rng.choice([12, 24, 36, 60], 300),
    ]
    for features in (np.column_stack(columns), sparse.csr_array(np.column_stack(columns))):
        assert PreVal().fit(features, y).ignored_features_ == {}  # warnings are errors


@pytest.mark.parametrize("variant", ["née ", "NÉE", "ne\u0301e"])
def test_warning_names_similar_labels(variant):
    labels = np.array(["née", "other"], object)[y]
    labels[:12] = variant
    with pytest.warns(UserWarning, match="differ only in space, case") as caught:
        assert len(PreVal().fit(X, labels).classes_) == 3
    assert ascii(variant) in str(caught[0].message)
    assert "other" not in str(caught[0].message)


def test_warning_names_missing_marker_among_numeric_labels():
    with pytest.warns(UserWarning, match="y holds 'NA' among numbers"):
        PreVal().fit(X, np.where(np.arange(300) < 9, "NA", y.astype(str)))
    assert PreVal().fit(X, np.array(["-", "+"])[y]).classes_.tolist() == ["+", "-"]
