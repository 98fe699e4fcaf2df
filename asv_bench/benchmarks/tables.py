"""Raw tables, missing values and storage."""

import tempfile
import warnings
from pathlib import Path

import numpy as np

import preval
from preval import PreVal

from .data import generate_named_data
from .fit import Warm

TABLE_ROW_COUNTS = [2_000, 40_000, 400_000]


def generate_raw_table(row_count, n_test=10_000):
    """Eight skewed columns, two with missing values, and six of text with 2 to 60 uneven levels."""
    import pandas

    rng, n = np.random.default_rng(0), row_count + n_test
    numeric_values = rng.lognormal(sigma=0.5, size=(n, 8))
    logits = (numeric_values - 1.1) @ rng.normal(size=8) / 2
    numeric_values[:, :2][rng.random((n, 2)) < 0.1] = np.nan
    frame = pandas.DataFrame(numeric_values * np.logspace(-1, 4, 8)).add_prefix("number ")
    for level_count in (2, 4, 8, 15, 30, 60):
        codes = ((level_count + 1) ** rng.random(n)).astype(int) - 1
        levels = np.array([f"level {index}" for index in range(level_count)], object)
        frame[f"text {level_count}"] = levels[codes]
        logits += rng.normal(size=level_count)[codes] / 2
    y = (logits + rng.logistic(size=n) > 0).astype(int)
    return frame[:row_count], y[:row_count], frame[row_count:], y[row_count:]


def add_missing_values(X):
    X_missing = X.copy(order="K")
    X_missing[np.random.default_rng(0).random(X.shape) < 0.05] = np.nan
    return X_missing


def require_tables():
    """Make asv skip the benchmark on commits without support for tables and missing values."""
    if not hasattr(preval, "load"):
        raise NotImplementedError


class Tables(Warm):
    params = (TABLE_ROW_COUNTS[:2], [False, True])
    param_names = ("rows", "identifiers")

    def setup(self, row_count, identifiers):
        require_tables()
        self.X, y, *_ = generate_raw_table(row_count)
        if identifiers:
            warnings.filterwarnings("ignore", "These columns of X got no useful term")
            self.X = self.X.assign(patient=[f"P{index}" for index in range(row_count)])
        self.model, self.directory = PreVal(), tempfile.TemporaryDirectory()
        self.prepare(lambda: self.model.fit(self.X, y))

    def teardown(self, *_):
        self.directory.cleanup()

    def time_fit(self, *_):
        self.fit()

    def time_predict_proba(self, *_):
        self.model.predict_proba(self.X)

    def time_predict_one_row(self, *_):
        self.model.predict_proba(self.X[:1])

    def time_save_and_load(self, *_):
        self.model.save(Path(self.directory.name, "model.npz"))
        preval.load(Path(self.directory.name, "model.npz"))


def make_column(kind, row_count):
    import pandas

    rng = np.random.default_rng(1)
    if kind in ("many levels", "identifiers"):
        level_count = row_count // 5 if kind == "many levels" else 10**12
        return [f"key {code}" for code in rng.integers(level_count, size=row_count)]
    if kind == "numbers as text":
        return np.where(rng.random(row_count) < 0.1, "NA", rng.normal(size=row_count).astype(str))
    dates = pandas.to_datetime(1_500_000_000 + rng.integers(10**8, size=row_count), unit="s")
    return dates if kind == "dates" else dates.astype(str)


class ColumnKinds(Warm):
    """The raw table with one more column."""

    params = (
        TABLE_ROW_COUNTS[:2],
        ["many levels", "identifiers", "numbers as text", "dates", "dates as text"],
    )
    param_names = ("rows", "kind")

    def setup(self, row_count, kind):
        if "ignored_features_" not in PreVal.__doc__:  # asv also runs older commits
            raise NotImplementedError
        warnings.filterwarnings("ignore", "These columns of X got no useful term")
        table, y, *_ = generate_raw_table(row_count)
        self.X, self.model = table.assign(extra=make_column(kind, row_count)), PreVal()
        self.prepare(lambda: self.model.fit(self.X, y))

    def time_fit(self, *_):
        self.fit()

    def time_predict_proba(self, *_):
        self.model.predict_proba(self.X)

    def time_predict_one_row(self, *_):
        self.model.predict_proba(self.X[:1])


class Gaps(Warm):
    params = ("narrow", "omics", "tall")
    param_names = ("shape",)

    def setup(self, shape):
        require_tables()
        X, y, *_ = generate_named_data(shape)
        X_missing = add_missing_values(X)
        self.prepare(lambda: PreVal().fit(X_missing, y))

    def time_fit(self, _):
        self.fit()
