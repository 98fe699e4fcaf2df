"""Tables with text, categories and vectors, in each supported library."""

import io
import pickle

import numpy as np
import pytest
from scipy import sparse

from preval import PaperPreVal, PreVal
from preval._inputs.tables import matrix
from tests.support import assert_same_model, compute_log_loss, make_gaussian, measure_peak_bytes

pd, pl, pa = map(pytest.importorskip, ["pandas", "polars", "pyarrow"])

SITES = ["Bath", "Leeds", "São Paulo", "York"]
TERMS = [
    "age",
    *(f"site={site}" for site in SITES),
    "site is missing",
    "bmi",
    "smokes",
    "bmi is missing",
]


def make_clinic_data(n=400, seed=0):
    rng = np.random.default_rng(seed)
    site = rng.choice(5, n, p=[0.4, 0.25, 0.15, 0.1, 0.1])
    frame = pd.DataFrame(
        {
            "age": rng.integers(20, 80, n),
            "site": np.array([*SITES, None])[site],
            "bmi": np.where(rng.random(n) < 0.2, np.nan, rng.normal(25, 4, n).round(1)),
            "smokes": rng.random(n) < 0.3,
        }
    )
    logits = (frame.age - 50) / 20 + np.array([1, -2, 2, 0, -1])[site] + frame.bmi.isna()
    return frame, (logits + rng.logistic(size=n) > 0).to_numpy().astype(int)


def encode_reference(frame, train):
    levels = [frame.site.isin([site]) for site in SITES]
    bmi, is_missing = frame.bmi.fillna(train.bmi.mean()), frame.isna()
    return np.column_stack([frame.age, *levels, is_missing.site, bmi, frame.smokes, is_missing.bmi])


def to_csv_buffer(frame):
    return io.BytesIO(frame.to_csv(index=False).encode())


def to_arrow_via_csv(frame):
    return pytest.importorskip("pyarrow.csv").read_csv(to_csv_buffer(frame))


def to_arrow_dictionaries(frame):
    """Each chunk has a different dictionary."""
    parts = [frame[:7], frame[7:]]
    tables = [pa.Table.from_pandas(part.astype({"site": "category"})) for part in parts]
    return pa.concat_tables(tables)


def to_dask_frame(frame):
    return pytest.importorskip("dask.dataframe").from_pandas(frame, 3)


class ArrowStream:
    """A container that exposes only the Arrow C stream."""

    def __init__(self, frame):
        self.table = pa.Table.from_pandas(frame)

    def __arrow_c_stream__(self, requested_schema=None):
        return self.table.__arrow_c_stream__(requested_schema)


CONVERTERS = {
    "pandas": lambda frame: frame,
    "pandas csv": lambda frame: pd.read_csv(to_csv_buffer(frame)),
    "all text": lambda frame: pd.read_csv(to_csv_buffer(frame), dtype=str, keep_default_na=False),
    "nullable": lambda frame: frame.convert_dtypes(),
    "arrow types": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "arrow dictionary": lambda frame: to_arrow_dictionaries(frame).to_pandas(
        types_mapper=pd.ArrowDtype
    ),
    "categorical": lambda frame: frame.astype({"site": pd.CategoricalDtype(["Ely", *SITES[::-1]])}),
    "padded": lambda frame: frame.assign(site=" " + frame.site.str.normalize("NFD") + "\t"),
    "spelling variants": lambda frame: frame.assign(
        site=frame.site.mask(
            frame.index % 5 == 0, frame.site.str.upper().str.replace(" ", "  ") + "."
        )
    ),
    "bytes": lambda frame: frame.assign(site=frame.site.str.encode("utf-8")),
    "polars csv": lambda frame: pl.read_csv(to_csv_buffer(frame)),
    "polars categorical": lambda frame: pl.read_csv(to_csv_buffer(frame)).cast(
        {"site": pl.Categorical}
    ),
    "polars enum": lambda frame: pl.read_csv(to_csv_buffer(frame)).cast(
        {"site": pl.Enum(SITES[::-1])}
    ),
    "arrow csv": to_arrow_via_csv,
    "arrow chunks": to_arrow_dictionaries,
    "arrow with an index": lambda frame: pa.Table.from_pandas(frame, preserve_index=True),
    "arrow batch": pa.RecordBatch.from_pandas,
    "arrow stream": ArrowStream,
    "records": lambda frame: frame.to_records(index=False),
    "dask": to_dask_frame,
    "dask categorical": lambda frame: to_dask_frame(frame).astype({"site": "category"}),
}
UNNAMED_CONVERTERS = {
    "objects": lambda frame: frame.to_numpy(),
    "lists": lambda frame: frame.fillna({"site": ""}).to_numpy().tolist(),
    "dask objects": lambda frame: pytest.importorskip("dask.array").from_array(
        frame.to_numpy(), (150, 2)
    ),
}
frame, y = make_clinic_data()
test_frame, _ = make_clinic_data(60, 1)


@pytest.mark.parametrize("container", CONVERTERS | UNNAMED_CONVERTERS)
def test_each_container_matches_fit_on_reference_encoding(container):
    convert = (CONVERTERS | UNNAMED_CONVERTERS)[container]
    model, expected = (
        PreVal().fit(convert(frame), y),
        PreVal().fit(encode_reference(frame, frame), y),
    )
    for converted in (test_frame, convert(test_frame)):
        assert_same_model(expected, model, encode_reference(test_frame, frame), X_b=converted)
    assert_same_model(
        expected,
        PreVal().fit(frame, y),
        encode_reference(test_frame, frame),
        X_b=convert(test_frame),
    )
    assert model.n_features_in_ == 4
    if container in CONVERTERS:
        assert model.term_names_.tolist() == TERMS
        assert model.feature_names_in_.tolist() == list(frame)


@pytest.mark.parametrize("container", ["pandas", "polars csv", "arrow csv"])
@pytest.mark.parametrize("n", [400, 40])
def test_large_table_is_converted_in_chunks(backend, container, n, monkeypatch):
    rng = np.random.default_rng(0)
    wide = frame[:n].assign(**{f"gene {index}": rng.normal(size=n) for index in range(50)})
    wide = wide.assign(text=wide.age.astype(str), again=wide.site)
    fit_params = {"groups": np.arange(n) % 9, "sample_weight": np.arange(n) % 3 + 1}
    expected = PreVal().fit(wide, y[:n], **fit_params)
    monkeypatch.setattr(matrix, "_MAX_EAGER_ENTRIES", 0)
    monkeypatch.setattr("preval._runtime.memory.READ_CHUNK_BYTES", 1000)
    model = PreVal(backend=backend).fit(CONVERTERS[container](wide), y[:n], **fit_params)
    assert_same_model(expected, model, wide)


def test_batches_learn_the_levels_of_all_batches():
    order = frame.sort_values("site").index
    chunks = list(pd.read_csv(to_csv_buffer(frame.loc[order].assign(y=y[order])), chunksize=30))
    assert chunks[-1].site.dtype == float  # all its values are missing
    model = PreVal().fit_batches([(chunk.drop(columns="y"), chunk.y) for chunk in chunks])
    assert model.term_names_.tolist() == TERMS
    assert_same_model(model, PreVal().fit(frame, y), test_frame)


def test_batches_with_conflicting_column_types_are_rejected():
    numbers, text = frame.assign(site=frame.age / 7), frame.assign(site="not done")
    with pytest.raises(ValueError, match=r"'site'.*'not done'"):
        PreVal().fit_batches([(text, y), (numbers, y)])
    with pytest.raises(ValueError, match=r"'site'.*'not done'"):
        PreVal().fit_batches([(numbers, y), (text, y)])


def test_integer_weights_equal_duplicated_rows():
    weights = np.arange(len(y)) % 3
    # Low-cardinality rows would have duplicates by chance.
    continuous = frame.assign(age=frame.age + np.linspace(0, 1, len(y)))
    with_zero_weight_level = continuous.assign(site=continuous.site.where(weights > 0, "Hull"))
    duplicated = continuous.loc[continuous.index.repeat(weights)]
    model = PreVal().fit(with_zero_weight_level, y, weights)
    assert model.term_names_.tolist() == TERMS
    assert_same_model(model, PreVal().fit(duplicated, y.repeat(weights)), test_frame)


def test_singleton_level_with_large_weight_gets_a_term():
    table = pd.DataFrame({"dose": ["low", "low", "mid", "mid", "high"]})
    model = PreVal().fit(table, [0, 1, 0, 1, 1], [90, 10, 50, 50, 100])
    assert "dose=high" in model.term_names_


def test_codes_are_categorical_and_matched_by_value():
    codes = np.random.default_rng(0).choice([2134, 20095, 50667, 80331], 300)
    labels = np.isin(codes, [20095, 80331])
    padded = [f"{code:05}" for code in codes]
    forms = [
        pd.DataFrame({"zip": pd.Categorical(codes)}),
        pd.DataFrame({"zip": pd.Categorical(codes * 1.0, [80331.0, 50667.0, 20095.0, 2134.0])}),
        pl.DataFrame({"zip": codes.astype(str)}).cast(pl.Categorical),
        pa.table({"zip": pa.array(codes).dictionary_encode()}),
    ]
    plain = [pd.DataFrame({"zip": codes}), codes[:, None] * 1.0, sparse.csr_array(codes[:, None])]
    for trained in [*forms, pd.DataFrame({"zip": padded})]:
        model = PreVal().fit(trained, labels)
        assert all(model.score(converted, labels) == 1 for converted in [trained, *forms, *plain])


def test_an_unseen_level_contributes_nothing():
    model = PreVal().fit(frame, y)
    with pytest.warns(UserWarning, match="'site'.*not seen in training in 400 of 400 rows"):
        unseen = model.decision_function(frame.assign(site="Hull"))
    is_other_term = ~np.char.startswith(model.term_names_.astype(str), "site")
    logits = (
        encode_reference(frame, frame)[:, is_other_term] @ model.coef_[0, is_other_term]
        + model.intercept_
    )
    np.testing.assert_allclose(unseen, logits)
    assert unseen.mean() == pytest.approx(model.decision_function(frame).mean())


def test_levels_that_occur_once_share_a_term_with_unseen_levels():
    is_rare = np.arange(len(y)) < 40
    table = frame.assign(site=frame.site.mask(is_rare, "hamlet " + frame.index.astype(str)))
    model = PreVal().fit(table, y | is_rare)
    assert [name for name in model.term_names_ if name not in TERMS] == ["site is rare"]
    rare, unseen, frequent = (table[:9].assign(site=site) for site in ("hamlet 3", "Hull", "Leeds"))
    assert_same_model(model, model, rare, 0, unseen)
    assert (model.decision_function(rare) > model.decision_function(frequent) + 1).all()
    assert b"hamlet" not in pickle.dumps(model)


@pytest.mark.parametrize(
    "format_id",
    ["patient {}".format, "{:07}".format, lambda index: f"{index * 2654435761 % 2**32:08x}"],
)
@pytest.mark.parametrize("count", [20_000, 100])
@pytest.mark.filterwarnings("ignore:These columns of X got no useful term")
def test_identifiers_do_not_leak_and_use_little_memory(format_id, count):
    rng, patient = np.random.default_rng(0), np.arange(count)
    labels = patient >= count // 2
    table = pd.DataFrame({"id": [*map(format_id, patient)], "noise": rng.normal(size=len(patient))})
    model = PreVal()
    assert measure_peak_bytes(lambda: model.fit(table, labels)) < 1e6 + 1000 * len(table)
    assert model.term_names_.tolist() == ["id is rare", "noise"]
    assert list(model.ignored_features_) == ["id"]
    assert model.loo_accuracy_ < 0.62
    assert format_id(count - 1).encode() not in pickle.dumps(model)


def test_high_cardinality_column_is_fitted_as_sparse():
    rng = np.random.default_rng(0)
    shop, effects = rng.integers(600, size=24_000), 2 * rng.normal(size=600)
    table = pd.DataFrame({"shop": pd.Categorical(shop), "spend": rng.normal(size=len(shop))})
    labels = (effects[shop] + table.spend + rng.logistic(size=len(shop)) > 0).to_numpy() * 1
    table.loc[::10, "spend"] = np.nan
    model = PreVal().fit(table[:20_000], labels[:20_000])
    terms = model.to_terms(table)
    assert sparse.issparse(terms)
    np.testing.assert_array_equal(terms[:, -1:].toarray()[:, 0], table.spend.isna())
    dense = np.column_stack([np.eye(600, dtype="f4")[shop], table.spend.astype("f4")])
    expected = compute_log_loss(
        PreVal().fit(dense[:20_000], labels[:20_000]), dense[20_000:], labels[20_000:]
    )
    assert compute_log_loss(model, table[20_000:], labels[20_000:]) == pytest.approx(
        expected, rel=0.01
    )


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize(
    ("values", "reported_value"),
    [
        *(([*map(str, np.arange(99) / 8), invalid], invalid) for invalid in ["<0.01", "1,5", "−2"]),
        (["<0.01"] * 95 + ["0.5", "0.7", "1.1", "2", "3"], "<0.01"),
        (["0", "1"] * 45 + [f"note {index}" for index in range(10)], "note 0"),
        *(
            ([template.format(index) for index in range(1, 101)], template.format(1))
            for template in ["{},5", "${}", "{}%", "{},000.50", "{} kg", "(1{})", "<{}"]
        ),
        *(
            ([template.format(index % 9 + 1) for index in range(100)], template.format(1))
            for template in ["{}/2/2021", "0{}.02.21", "{} Mar 2021", "2021-13-0{}", "{}:30 pm"]
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:These columns of X got no useful term")
def test_ambiguous_text_error_names_column_and_value(library, values, reported_value):
    with pytest.raises(ValueError, match="Column 'dose'") as caught:
        PreVal().fit(library({"age": np.arange(100), "dose": values}), y[:100])
    assert repr(reported_value) in str(caught.value)
    declared = pd.DataFrame({"dose": pd.Categorical(values)})
    assert PreVal().fit(declared, y[:100]).term_names_[0].startswith("dose")


@pytest.mark.parametrize(
    "levels",
    [
        ["<30", "30-50", ">50"],
        ["36 months", "60 months"],
        ["T1", "T2"],
        ["AA", "Aa", "aa", "AaBb", "aaBB"],
        ["May", "June"],
        ["NA", "EU"],
    ],
)
def test_text_resembling_numbers_or_dates_is_categorical(levels):
    model = PreVal().fit(pd.DataFrame({"a": np.resize(levels, len(y))}), y)
    assert model.term_names_.tolist() == [f"a={level}" for level in sorted(levels)]


def test_text_in_numeric_column_is_rejected_at_prediction():
    with pytest.raises(ValueError, match=r"'bmi'.*'high'"):
        PreVal().fit(frame, y).predict(test_frame.astype({"bmi": object}).assign(bmi="high"))


@pytest.mark.parametrize("estimator", [PreVal(missing="error"), PaperPreVal()], ids=repr)
def test_missing_value_error_names_source_column(estimator):
    complete = frame.dropna().reset_index(drop=True)
    model = estimator.fit(complete, y[: len(complete)])
    for index, name in [(1, "site"), (2, "bmi")]:
        incomplete = complete.copy()
        incomplete.loc[9, name] = None
        for action in (model.predict, lambda X: estimator.fit(X, y[: len(X)])):
            with pytest.raises(ValueError, match=rf"row 9, column {index} \('{name}'\)"):
                action(incomplete)


def test_predict_warns_if_categorical_column_is_all_missing():
    model = PreVal().fit(frame.fillna({"site": "Hull"}), y)
    with pytest.warns(UserWarning, match="'site'"):
        model.predict(test_frame.assign(site=np.nan))


@pytest.mark.parametrize("name", ["y", "sample_weight", "groups"])
@pytest.mark.parametrize("convert", [CONVERTERS["pandas"], to_dask_frame])
def test_vector_with_permuted_index_is_rejected(name, convert):
    vector = pd.Series(y + 1)
    with pytest.raises(
        ValueError, match=f"{name} has X's index in another order: its row 0 is 399"
    ):
        PreVal().fit(convert(frame), **{"y": y, name: vector[::-1]})


def test_other_indexes_are_matched_by_position():
    labels, model = pd.Series(y), PreVal().fit(frame, y)
    assert_same_model(PreVal().fit(frame, labels.set_axis(labels.index + 1)), model, test_frame)
    assert_same_model(PreVal().fit(frame[::-1], labels[::-1]), model, test_frame)
    for action in (model.score, lambda *batch: model.fit_batches([batch])):
        with pytest.raises(ValueError, match="another order"):
            action(frame, labels[::-1])


def test_arrow_labels():
    names = np.array(["no", "yes"])[y]
    coded = pa.chunked_array([pa.array(part).dictionary_encode() for part in np.split(names, 2)])
    for labels in (pa.array(names), coded, pa.table({"y": coded})):
        assert PreVal().fit(frame, labels).score(frame, labels) == PreVal().fit(frame, y).score(
            frame, y
        )
    for labels in (pa.array([1, 0, None, 1] * 100), pa.array(["a", "b", None, "a"] * 100)):
        for converted in (labels, pa.chunked_array([labels.dictionary_encode()])):
            with pytest.raises(ValueError, match="missing value at row 2"):
                PreVal().fit(frame, converted)


VECTOR_CONVERTERS = {
    "arrays": lambda rows: pd.Series(rows),
    "tuples": lambda rows: pd.Series([None if row is None else tuple(row) for row in rows]),
    "polars list": lambda rows: pl.Series(pa.array(rows)),
    "polars array": lambda rows: pl.Series(pa.array(rows)).list.to_array(6),
    "arrow": pa.array,
    "arrow fixed": lambda rows: pa.chunked_array([pa.array(rows, pa.list_(pa.float64(), 6))]),
    "arrow in pandas": lambda rows: pd.Series(rows, dtype=pd.ArrowDtype(pa.list_(pa.float64()))),
}


@pytest.mark.parametrize("container", VECTOR_CONVERTERS)
def test_a_column_of_vectors(container):
    X, labels, *_ = make_gaussian(100, 6)
    column = VECTOR_CONVERTERS[container]([None, *X[1:]])
    X[0] = np.nan
    assert_same_model(PreVal().fit(X, labels), PreVal().fit(column, labels), X, X_b=column)

    library = {pd.Series: pd.DataFrame, pl.Series: pl.DataFrame}.get(type(column), pa.table)
    table = library({"text": column, "site": SITES * 25})
    model = PreVal().fit(table, labels)
    assert model.term_names_[[0, 5, 6]].tolist() == ["text[0]", "text[5]", "site=Bath"]
    terms = np.hstack([X, np.eye(4)[np.arange(100) % 4]])
    assert_same_model(PreVal().fit(terms, labels), model, terms, X_b=table)


def test_vectors_of_different_lengths_are_rejected():
    with pytest.raises(ValueError, match=r"'text'.*one length.*\[1, 2, 3\]"):
        PreVal().fit(pd.DataFrame({"text": [[1, 2], [1, 2, 3]] * 5}), y[:10])


@pytest.mark.parametrize("convert", [CONVERTERS["pandas"], CONVERTERS["polars csv"]])
def test_sklearn_export_is_equivalent_pipeline(convert):
    pipelines = pytest.importorskip("sklearn.pipeline")
    model = PreVal().fit(frame, y)
    exported = pickle.loads(pickle.dumps(model.to_sklearn()))
    assert isinstance(exported, pipelines.Pipeline)
    assert_same_model(model, exported, convert(test_frame.replace("York", "Hull")), 1e-12)
    assert exported[:-1].get_feature_names_out().tolist() == TERMS
    assert model.loo_proba_.tobytes() not in pickle.dumps(exported)
