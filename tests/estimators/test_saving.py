"""``save`` and ``load``, and compatibility with older formats."""

import datetime
import enum
import io
import json
import os
import pickle
from decimal import Decimal

import numpy as np
import pytest

import preval
from preval import NotFittedError, PaperPreVal, PreVal
from preval._estimators.storage import FORMAT
from preval.backend import get_backend
from tests.support import (
    ROOT,
    assert_same_model,
    make_documents,
    make_gaussian,
    make_shaped,
    run_python,
)

X, y, *_ = make_shaped("tall")
PER_ROW_ATTRIBUTES = {"loo_proba_", "loo_labels_", "loo_weights_", "loo_rows_"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


def save_and_load(model, path):
    model.save(path)
    return preval.load(path)


def make_table():
    rows = X.astype(object)
    rows[:, 0] = np.array(["Bath", "Leeds", "$x$ <b>"])[y]
    rows[::7, :2] = None
    return rows


@pytest.mark.parametrize(
    ("model", "features"),
    [
        (PreVal(), make_table()),
        (PreVal(np.array([1.0, 9.0]), class_weight={0: 2, np.int64(1): 1.5}, missing="error"), X),
        (PaperPreVal((1, 2)), X),
    ],
)
def test_round_trip_preserves_all_but_per_row_attributes(model, features, path):
    loaded = save_and_load(model.fit(features, y), path)
    assert type(loaded) is type(model)
    np.testing.assert_equal(
        vars(loaded), {k: v for k, v in vars(model).items() if k not in PER_ROW_ATTRIBUTES}
    )
    assert_same_model(loaded, model, features, 0)
    assert_same_model(loaded.fit(features, y), model, features, 0)
    assert os.listdir(path.parent) == ["model"]


def test_round_trip_preserves_column_names_and_levels(path):
    frame = pytest.importorskip("pandas").DataFrame(make_table()).add_prefix("é ")
    model = PreVal().fit(frame, y)
    loaded = save_and_load(model, path)
    assert loaded.term_names_.tolist() == model.term_names_.tolist()
    with pytest.raises(ValueError, match="another order"):
        loaded.predict(frame.iloc[:, ::-1])


TIMESTAMP = datetime.datetime(2021, 3, 1, tzinfo=datetime.UTC)


@pytest.mark.parametrize(
    "classes",
    [
        *(np.array([0, 1], dtype) for dtype in ["?", "u1", "f4", "U3", "S3", "M8[D]"]),
        np.array(["a", "b"], "T"),
        *(
            np.fromiter(pair, object)
            for pair in [
                ("1", "nan"),
                (1, 2**70),
                (False, True),
                (1.0, 2.0),
                (np.int8(1), np.int8(2)),
                (b"\0", b"\xff"),
                (Decimal("1.0"), Decimal("2")),
                (("a", 1), ("a", 2)),
                (TIMESTAMP, TIMESTAMP.replace(hour=1)),
                (TIMESTAMP.date(), datetime.date.max),
                (datetime.timedelta(0), datetime.timedelta(1, 2, 3)),
            ]
        ),
    ],
    ids=repr,
)
def test_labels_keep_their_type(classes, path):
    loaded = save_and_load(PreVal().fit(X, classes[y % 2]), path)
    np.testing.assert_array_equal(loaded.classes_, classes, strict=True)
    assert [*map(type, loaded.classes_)] == [*map(type, classes)]


def test_file_size_is_independent_of_row_count(path):
    sizes = []
    for n in (200, 50_000):
        PreVal(1.0).fit(*make_gaussian(n, 10)[:2]).save(path)
        sizes.append(path.stat().st_size)
    assert abs(sizes[1] - sizes[0]) < 50


def test_load_and_predict_with_only_numpy(path):
    model = PreVal().fit(make_table(), y)
    model.save(path)
    row = make_table()[7].tolist()
    code = f"""
import sys
sys.modules.update(dict.fromkeys(["numba", "scipy", "sklearn", "pandas"]))
import preval
print(preval.load({str(path)!r}).predict_proba([{row!r}]).tolist())
"""
    assert run_python(code) == str(model.predict_proba([row]).tolist())


class Subclass(PreVal):
    def fit(self, X, y):
        self.secret = object()
        return super().fit(X, y)


def test_subclass_and_backend_object_are_not_saved(path):
    model = Subclass(range(1, 3), backend=get_backend("numpy"), dtype=np.float64)
    loaded = save_and_load(model.fit(X, y), path)
    assert repr(loaded) == "PreVal(lambdas=array([1, 2]), dtype='float64')"


def test_failed_save_preserves_existing_file(path, monkeypatch):
    model = PreVal().fit(X, y)
    model.save(path)
    before = path.read_bytes()
    enum_labels = np.fromiter(enum.IntEnum("Kind", "A B C"), object)
    with pytest.raises(TypeError, match=r"type Kind.*astype"):
        PreVal().fit(X, enum_labels[y]).save(path)
    with pytest.raises(NotFittedError):
        PreVal().save(path)

    def raise_disk_full(file, *_, **__):
        file.write(b"PK")
        raise OSError("No space left")

    monkeypatch.setattr(np, "savez", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        model.save(path)
    assert (path.read_bytes(), os.listdir(path.parent)) == (before, ["model"])


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
def test_save_preserves_permissions_and_symlinks(path):
    path.touch(0o600)
    (link := path.with_name("latest")).symlink_to(path)
    PreVal().fit(X, y).save(link)
    assert (link.is_symlink(), path.stat().st_mode & 0o777) == (True, 0o600)
    assert preval.load(path).n_features_in_ == 12


def test_corrupt_file_is_rejected_or_loads_identically(path):
    model = PreVal().fit(X, y)
    model.save(path)
    original, rejected_count = path.read_bytes(), 0
    flipped = [
        original[:index] + bytes([original[index] ^ 4]) + original[index + 1 :]
        for index in range(0, len(original), 7)
    ]
    for content in [b"", original[:-30], original[:500], pickle.dumps(model), *flipped]:
        path.write_bytes(content)
        try:
            assert_same_model(preval.load(path), model, X, 0)  # a ZIP's dates do not matter
        except ValueError as error:
            rejected_count += "damaged" in str(error)
            assert "model" in str(error)  # noqa: PT017
    assert rejected_count > 0.7 * len(flipped)
    with pytest.raises(FileNotFoundError):
        preval.load(path.with_name("nonexistent"))


class FailOnUnpickle:
    def __reduce__(self):
        return pytest.fail, ("The file ran code.",)


@pytest.mark.parametrize(
    ("modify_file", "message"),
    [
        (lambda state, arrays: state.update(format=FORMAT + 1, new={"tag": 1}), "Upgrade preval"),
        (lambda state, arrays: state.update(estimator="load"), "unknown estimator"),
        (lambda state, arrays: state["attributes"]["dict"].append(["fit", 1]), "unknown attribute"),
        (lambda state, arrays: arrays.update(arr_1=arrays["arr_1"][:, 1:]), "do not match"),
        (lambda state, arrays: arrays.update(arr_1=arrays["arr_1"] * np.nan), "not finite"),
        (lambda state, arrays: arrays.update(arr_0=np.array([FailOnUnpickle()])), "allow_pickle"),
    ],
)
def test_modified_file_is_rejected(path, modify_file, message):
    PreVal().fit(X, y).save(path)
    with np.load(path) as file:
        arrays = dict(file)
    state = json.loads(arrays.pop("model").tobytes())
    modify_file(state, arrays)
    with path.open("wb") as file:
        np.savez(file, model=np.frombuffer(json.dumps(state).encode(), "u1"), **arrays)
    with pytest.raises(ValueError, match=message):
        preval.load(path)


@pytest.mark.parametrize("version", range(4, FORMAT + 1))
def test_each_saved_format_loads(version):
    model = preval.load(ROOT / f"tests/data/format_{version}.npz")
    _, features, proba, _ = pickle.loads(
        (ROOT / f"tests/data/format_{version}.pickle").read_bytes()
    )[0]
    np.testing.assert_allclose(model.predict_proba(features), proba, atol=1e-12)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_old_pickle_can_be_saved_and_rejects_missing_values(version, path):
    for model, features, proba, _ in pickle.loads(
        (ROOT / f"tests/data/format_{version}.pickle").read_bytes()
    ):
        for loaded in (model, save_and_load(model, path)):
            np.testing.assert_allclose(loaded.predict_proba(features), proba, atol=1e-12)
            assert len(loaded.term_names_) == features.shape[1]
            with pytest.raises(ValueError, match="missing value at row 0, column 0"):
                loaded.predict(features * np.nan)


def test_model_rebuilt_from_coefficients(path):
    model, rebuilt = PreVal().fit(X, y), PreVal()
    for name in ("classes_", "coef_", "intercept_", "n_features_in_"):
        setattr(rebuilt, name, getattr(model, name))
    for equivalent in (rebuilt, save_and_load(rebuilt, path), rebuilt.to_sklearn()):
        assert_same_model(model, equivalent, X.astype("f4"), 1e-6)


def test_hashed_feature_model_is_compressed(tmp_path):
    X, y = make_documents(300, 400, 3)
    X.resize(300, 2**18)
    model = PreVal().fit(X, y)
    model.save(tmp_path / "model")
    assert (tmp_path / "model").stat().st_size < model.coef_.nbytes / 50
    np.testing.assert_array_equal(preval.load(tmp_path / "model").coef_, model.coef_)


def test_file_objects(path):
    model, stream = PreVal().fit(make_table(), y), io.BytesIO(b"header")
    stream.seek(6)
    model.save(stream)
    stream.seek(6)
    assert_same_model(preval.load(stream), model, make_table(), 0)
    with path.open("wb") as file:
        model.save(file)
    assert_same_model(preval.load(path), model, make_table(), 0)
    with pytest.raises(ValueError, match="The file is damaged"):
        preval.load(io.BytesIO(stream.getvalue()[6:-40]))


@pytest.mark.parametrize("version", range(5, FORMAT + 1))
def test_stored_tables_keep_their_encoding_and_predictions(version, path):
    stem = ROOT / f"tests/data/format_{version}_table"
    model, rows, proba, names, terms = pickle.loads(stem.with_suffix(".pickle").read_bytes())
    for loaded in (model, preval.load(stem.with_suffix(".npz")), save_and_load(model, path)):
        assert loaded.term_names_.tolist() == names
        np.testing.assert_array_equal(loaded.to_terms(rows), terms)
        np.testing.assert_allclose(loaded.predict_proba(rows), proba, atol=1e-12)


def test_many_levels_and_dates_predict_with_only_numpy(path):
    rows = [[f"stall {index // 2}", f"2022-{index % 12 + 1:02}-05"] for index in range(len(y))]
    model = PreVal().fit(rows, y)
    model.save(path)
    code = f"""
import sys
sys.modules.update(dict.fromkeys(["numba", "scipy", "sklearn", "pandas"]))
import preval
print(preval.load({str(path)!r}).predict_proba({rows[:2]!r}).tolist())
"""
    assert run_python(code) == str(model.predict_proba(rows[:2]).tolist())
