"""Dates, times of day and durations."""

import datetime

import numpy as np
import pytest

from preval import PreVal
from tests.support import assert_same_model

pd, pl, pa = map(pytest.importorskip, ["pandas", "polars", "pyarrow"])


def draw_timestamps(row_count, day_count):
    minutes = np.random.default_rng(4).integers(day_count * 1440, size=row_count)
    return pd.Series(pd.Timestamp("2018-02-01") + pd.to_timedelta(minutes, "min"))


def to_frame(values):
    return pd.DataFrame({"t": values})


TIMESTAMPS = draw_timestamps(300, 500).mask(np.arange(300) % 20 == 3)
LABELS = ((TIMESTAMPS.dt.weekday > 4) | (TIMESTAMPS.dt.year > 2018)).to_numpy()
CONVERTERS = {
    "seconds": lambda s: to_frame(s.astype("M8[s]")),
    "time zone": lambda s: to_frame(s.dt.tz_localize("UTC").dt.tz_convert(datetime.timezone.max)),
    "objects": lambda s: to_frame(s.astype(object)),
    "periods": lambda s: to_frame(s.dt.to_period("min")),
    "arrow in pandas": lambda s: to_frame(s.astype(pd.ArrowDtype(pa.timestamp("ms")))),
    "polars": lambda s: pl.from_pandas(to_frame(s)),
    "polars time zone": lambda s: pl.from_pandas(
        to_frame(s.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"))
    ),
    "arrow": lambda s: pa.table({"t": pa.array(s).cast(pa.timestamp("us", "UTC"))}),
    "numpy": lambda s: s.to_numpy("M8[ns]")[:, None],
    "records": lambda s: to_frame(s.astype("M8[ns]")).to_records(index=False),
    "dask": lambda s: pytest.importorskip("dask.dataframe").from_pandas(to_frame(s), 3),
    "text": lambda s: to_frame(s.dt.strftime(" %Y-%m-%d %H:%M").fillna("N/A")),
    "offset": lambda s: to_frame(
        (s + pd.Timedelta(hours=2)).dt.strftime("%Y-%m-%dT%H:%M:%S+02:00")
    ),
    "slashes": lambda s: to_frame(s.dt.strftime("%Y/%m/%d %H:%M:%S UTC").str.replace("/0", "/")),
}


@pytest.mark.parametrize("container", CONVERTERS)
def test_each_container_gives_the_same_model(container):
    table, expected = CONVERTERS[container](TIMESTAMPS), PreVal().fit(to_frame(TIMESTAMPS), LABELS)
    assert_same_model(expected, PreVal().fit(table, LABELS), to_frame(TIMESTAMPS), 1e-6, table)
    assert expected.loo_accuracy_ > 0.9


def test_batches_with_an_empty_batch_and_zero_weights(backend):
    texts = to_frame(TIMESTAMPS.sort_values().dt.strftime("%Y-%m-%dT%H:%M"))
    labels, weights = LABELS[texts.index], np.arange(300) >= 40
    parts = [slice(0, 150), slice(150, 290), slice(290, 300)]
    batches = [(texts[part].infer_objects(), labels[part], weights[part]) for part in parts]
    expected = PreVal().fit(texts[40:], labels[40:])
    assert_same_model(PreVal(backend=backend).fit_batches(batches), expected, texts, 1e-5)


@pytest.mark.parametrize(
    ("rule", "term"),
    [
        (lambda t: t.month == 12, "t month=12"),
        (lambda t: t.weekday == 0, "t weekday=Mon"),
        (lambda t: t.hour == 23, "t hour=23"),
    ],
)
def test_calendar_effects_generalize_to_later_dates(rule, term):
    timestamps = draw_timestamps(2000, 730)
    model = PreVal().fit(to_frame(timestamps), rule(timestamps.dt))
    assert model.term_names_[model.coef_.argmax()] == term
    later = timestamps + pd.Timedelta(days=1000, hours=5)
    assert model.score(to_frame(later), rule(later.dt)) > 0.99


@pytest.mark.parametrize(
    ("timestamps", "cycles"),
    [
        (pd.date_range("2021-01-04", periods=200, freq="min"), []),
        (pd.date_range("2021-01-04", periods=200, freq="20min"), ["hour"]),
        (pd.date_range("2021-01-04", periods=200, freq="D"), ["weekday"]),
        (pd.date_range("2001-01-01", periods=200, freq="MS"), ["quarter"]),
    ],
)
def test_only_covered_cycles_get_terms(timestamps, cycles):
    names = PreVal().fit(to_frame(timestamps), np.arange(200) > 90).term_names_
    assert names[0] == "t in days"
    assert sorted({name[2:].split("=")[0] for name in names[1:]}) == cycles


def test_the_trend_is_constant_outside_the_training_range():
    days = [datetime.date(2015, 1, 1) + datetime.timedelta(index) for index in range(60)]
    model = PreVal().fit(to_frame([*days, *[datetime.date.max] * 20]), np.arange(80) > 30)
    probes = ["1815-06-18", "2015-01-01", "2015-01-31", "2015-03-02", "2400-01-01"]
    trend = model.to_terms(pl.DataFrame({"t": [*map(datetime.date.fromisoformat, probes)]}))[:, 0]
    assert trend[0] == trend[1] == 0
    assert trend[3] == trend[4]
    np.testing.assert_allclose(trend[2:4], [30, 59], atol=0.5)


def test_times_of_day_and_durations():
    timestamps = draw_timestamps(400, 1)
    is_midday = timestamps.dt.hour.between(6, 17)
    model = PreVal().fit(to_frame(timestamps.dt.time), is_midday)
    texts = timestamps.dt.strftime("%H:%M").str.removeprefix("0")
    assert model.score(pl.DataFrame({"t": texts.tolist()}), is_midday) == 1
    durations = timestamps - timestamps.min()
    model = PreVal().fit(to_frame(durations), is_midday)
    for table in (
        pl.from_pandas(to_frame(9 * durations)),
        to_frame((9 * durations).astype(object)),
    ):
        np.testing.assert_allclose(
            model.to_terms(table)[:, 0], 9 * durations / pd.Timedelta(days=1)
        )


@pytest.mark.parametrize("invalid", ["05/06/2018", "2018-02-30", "soon", 7.5])
def test_other_values_among_dates_are_rejected(invalid):
    table = to_frame(TIMESTAMPS.dt.strftime("%Y-%m-%d").astype(object))
    model = PreVal().fit(table, LABELS)
    table.loc[250, "t"] = invalid
    batches = [(table[:200], LABELS[:200]), (table[200:], LABELS[200:])]
    for action in (lambda: model.predict(table), lambda: model.fit_batches(batches)):
        with pytest.raises(ValueError, match=f"Column 't'.*'{invalid}'.*ISO 8601"):
            action()
