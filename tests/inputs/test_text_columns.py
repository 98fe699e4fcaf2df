"""Whether text is read as numbers or as categories."""

import numpy as np
import pytest

from preval import PreVal
from tests.support import assert_same_model

pd, pl, pa = map(pytest.importorskip, ["pandas", "polars", "pyarrow"])

ROW_COUNT = 240
RNG = np.random.default_rng(7)
NOISE = RNG.normal(size=ROW_COUNT)
LABELS = NOISE + RNG.normal(size=ROW_COUNT) > 0


def make_dask_frame(columns):
    return pytest.importorskip("dask.dataframe").from_pandas(pd.DataFrame(columns), 2)


def fit_column(values, library=pd.DataFrame):
    return PreVal().fit(library({"c": np.resize(values, ROW_COUNT).tolist(), "x": NOISE}), LABELS)


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame, pa.table, make_dask_frame])
@pytest.mark.parametrize(
    "markers", [["NA"], [" n/a", "NULL", "?", "-", ".", "#N/A", "Unknown", ""]]
)
def test_markers_among_numbers_are_missing_values(library, markers):
    numbers = (NOISE * 9).round(2)
    texts = numbers.astype(str).astype(object)
    texts[:130], numbers[:130] = np.resize(markers, 130), np.nan  # all of the first partition
    table, expected = library({"c": texts.tolist()}), pd.DataFrame({"c": numbers})
    model = PreVal().fit(table, LABELS)
    assert model.term_names_.tolist() == ["c", "c is missing"]
    assert_same_model(PreVal().fit(expected, LABELS), model, expected, X_b=table)
    with pytest.raises(ValueError, match="missing value at row 0"):
        PreVal(missing="error").fit(table, LABELS)


@pytest.mark.parametrize(
    "levels",
    [
        ["75008", "69002", "13001"],
        ["8001", "3011", "1204"],
        ["212", "415", "617"],
        ["2.9", "2.10", "2.1", "2.11"],
        ["1.2.10", "1.2.11", "1.3", "2"],
        ["581483", "581484", "C581485", "C581490"],
        ["+", "-"],
    ],
)
def test_codes_and_versions_are_levels(levels):
    assert fit_column(levels).term_names_[:-1].tolist() == [
        f"c={level}" for level in sorted(levels)
    ]


@pytest.mark.parametrize(
    "values",
    [
        np.arange(1995, 2015),
        np.arange(150, 190),
        [20000, 35000, 50000],
        RNG.integers(10_000, 99_999, ROW_COUNT),
        ["2.50", "2.75", "3.10"],
        ["0.5", "0.25", "1"],
    ],
)
def test_quantities_are_numbers(values):
    assert fit_column([*map(str, values)]).term_names_.tolist() == ["c", "x"]


@pytest.mark.parametrize(
    ("values", "inferred_type"),
    [
        ([str(10_007 + 911 * index) for index in range(80)], "codes"),
        (["1299", "4799", "NA"], "quant"),
    ],
)
def test_ambiguous_digits_warn(values, inferred_type):
    with pytest.warns(UserWarning, match=f"Column 'c'.*{values[0]}.*read as {inferred_type}"):
        assert ("c" in fit_column(values).term_names_) == (inferred_type != "codes")


@pytest.mark.parametrize("template", ["A/5 {}", "inv-{}", "{}B"])
def test_mostly_numeric_identifiers_are_ignored(template):
    serials = [
        (template if index % 9 == 0 else "{}").format(7 * index) for index in range(ROW_COUNT)
    ]
    with pytest.warns(UserWarning, match=r"'c' \(identifiers"):
        assert fit_column(serials).term_names_.tolist() == ["c is rare", "x"]


@pytest.mark.parametrize("invalid", ["1200kg", "<1000", "1,200", "refused"])
def test_distinct_quantities_with_other_text_are_rejected(invalid):
    with pytest.raises(ValueError, match=f"Column 'c'.*'{invalid}'"):
        fit_column([*map(str, range(900, 1139)), invalid])


@pytest.mark.parametrize("empty", [np.nan, None, "NA"])
def test_empty_training_column_accepts_any_value_at_prediction(empty):
    with pytest.warns(UserWarning, match=r"'c' \(every value is missing"):
        model = fit_column([empty])
    before, later = (pd.DataFrame({"c": value, "x": NOISE}) for value in (empty, "call back"))
    assert_same_model(model, model, before, 0, later)


def test_text_in_rows_of_zero_weight_is_not_read():
    table = pd.DataFrame({"c": ["call back"] + [None] * (ROW_COUNT - 1), "x": NOISE})
    with pytest.warns(UserWarning, match="every value is missing"):
        model = PreVal().fit(table, LABELS, np.arange(ROW_COUNT) > 0)
    assert model.term_names_.tolist() == ["c", "x"]
