"""Which levels get a term, how they are matched, and which are stored."""

import io

import numpy as np
import pytest
from scipy import sparse

from preval import PreVal
from tests.support import assert_same_model

pd, pl = map(pytest.importorskip, ["pandas", "polars"])


def make_sales(row_count=900, seller_count=300):
    rng = np.random.default_rng(2)
    sellers = rng.integers(seller_count, size=row_count)
    table = pd.DataFrame({"seller": [f"s{seller}" for seller in sellers]})
    table["price"] = np.where(rng.random(row_count) < 0.1, np.nan, rng.normal(size=row_count))
    return table, (sellers % 2 == 0) ^ (rng.random(row_count) < 0.05)


SALES, LABELS = make_sales()


def test_every_recurring_level_gets_a_term(backend):
    model = PreVal(backend=backend).fit(SALES[:600], LABELS[:600])
    counts = SALES[:600].seller.value_counts()
    expected = [f"seller={seller}" for seller in sorted(counts.index[counts > 1])]
    assert model.term_names_[:-2].tolist() == [*expected, "seller is rare"]
    is_known = SALES.seller.isin(counts.index[counts > 1]) & (SALES.index >= 600)
    assert model.score(SALES[is_known], LABELS[is_known]) > 0.85
    logits = model.to_terms(SALES) @ model.coef_[0] + model.intercept_
    np.testing.assert_allclose(model.decision_function(SALES), logits, atol=1e-12)


def test_many_levels_in_batches_and_dask():
    expected = PreVal().fit(SALES, LABELS)
    batches = [(SALES[start : start + 300], LABELS[start : start + 300]) for start in (0, 300, 600)]
    assert_same_model(PreVal().fit_batches(batches), expected, SALES, 1e-5)
    dask_frame = pytest.importorskip("dask.dataframe").from_pandas(SALES, 3)
    model = PreVal().fit(dask_frame, LABELS)
    assert_same_model(expected, model, SALES, 1e-6, dask_frame)
    assert sparse.issparse(model.to_terms(dask_frame))
    np.testing.assert_array_equal(model.predict(dask_frame).compute(), expected.predict(SALES))


def test_a_level_within_one_group_does_not_predict_that_group():
    model = PreVal().fit(SALES, LABELS, groups=SALES.seller)
    assert model.loo_accuracy_ < 0.6


def test_saved_file_contains_no_singleton_level():
    rng = np.random.default_rng(0)
    phones = [f" tel {index:04} " if index % 3 else "withheld" for index in range(60)]
    table = pd.DataFrame({"phone": phones, "declared": pd.Categorical(phones)})
    weights = np.where(np.arange(60) == 1, 40.5, rng.random(60) + 1)
    PreVal().fit(table, rng.integers(2, size=60), weights).save(file := io.BytesIO())
    header = np.load(io.BytesIO(file.getvalue()))["model"].tobytes()
    assert b"withheld" in header
    assert b"tel" not in header


@pytest.mark.parametrize("training_type", ["f4", "f8"])
def test_fractional_levels_match_in_either_precision(training_type):
    rates = np.random.default_rng(0).choice([0.15, 0.6, 3.3, 1e-7], 200)
    labels = np.isin(rates, [0.6, 1e-7])
    noise = np.random.default_rng(1).normal(size=200)
    table = pd.DataFrame({"rate": pd.Categorical(rates.astype(training_type)), "x": noise})
    model = PreVal().fit(table, labels)
    assert model.term_names_[:-1].tolist() == ["rate=0.15", "rate=0.6", "rate=1e-07", "rate=3.3"]
    for values in (rates, rates.astype("f4"), rates.astype(str)):
        assert model.score(pl.DataFrame({"rate": values, "x": noise}), labels) == 1


def test_a_marker_among_categories_matches_across_libraries():
    regions = np.resize(["EU", "NA", "APAC"], 90)
    content = pd.DataFrame({"region": regions, "size": np.arange(90) % 7}).to_csv(index=False)
    tables = pd.read_csv(io.StringIO(content)), pl.read_csv(content.encode())
    for table in tables:
        model = PreVal().fit(table, regions == "NA")
        assert_same_model(model, model, tables[0], 0, tables[1])
        assert model.score(table, regions == "NA") == 1
