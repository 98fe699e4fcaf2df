"""Dask collections whose row order differs between computations."""

import gc
import itertools

import numpy as np
import pytest

from preval import PaperPreVal, PreVal, evidence, fit_many
from tests.support import assert_same_model

pd = pytest.importorskip("pandas")
dd = pytest.importorskip("dask.dataframe")
dask = pytest.importorskip("dask")

FEATURES = ["width", "depth", "finish"]
SEEDS = itertools.count()


def make_orders(row_count=240):
    rng = np.random.default_rng(5)
    orders = pd.DataFrame(rng.normal(size=(row_count, 2)), columns=FEATURES[:2])
    return orders.assign(
        key=rng.permutation(row_count),
        finish=rng.choice(["matt", "gloss"], row_count),
        is_wide=orders.width + rng.normal(size=row_count) / 4 > 0,
        is_deep=orders.depth + rng.normal(size=row_count) / 4 > 0,
        weight=rng.integers(1, 4, row_count),
        batch=rng.integers(12, size=row_count),
    )


ORDERS = make_orders()


def permute_rows(partition):
    """Return a different row order on each call, as a shuffle may."""
    order = np.random.default_rng(next(SEEDS)).permutation(len(partition))
    return partition.iloc[order].reset_index(drop=True)


def permute_frame(frame):
    return frame.map_partitions(permute_rows, meta=frame._meta)


def merge_frame(frame, **options):
    left, right = frame[["key", *FEATURES]], frame.drop(columns=FEATURES).repartition(npartitions=2)
    return left.merge(right, on="key", **options)


REORDERINGS = {
    "merge": merge_frame,
    "broadcast merge": lambda frame: permute_frame(merge_frame(frame, broadcast=True)),
    "sort with ties": lambda frame: frame.sort_values("batch"),
    "shuffle": lambda frame: permute_frame(frame.shuffle("batch")),
    "user function": permute_frame,
}


@pytest.fixture
def frame():
    return dd.from_pandas(ORDERS, 3)


def assert_same_fit(model, label="is_wide", features=FEATURES, **vectors):
    vectors = {name: ORDERS[column] for name, column in vectors.items()}
    expected = PreVal(refine=False).fit(ORDERS[features], ORDERS[label], **vectors)
    assert_same_model(model, expected, ORDERS[features], 1e-5)


@pytest.mark.parametrize("reordering", REORDERINGS)
def test_labels_weights_and_groups_stay_aligned(frame, reordering):
    frame = REORDERINGS[reordering](frame)
    model = PreVal(refine=False).fit(frame[FEATURES], frame.is_wide, frame.weight, frame.batch)
    assert_same_fit(model, sample_weight="weight", groups="batch")


def test_every_entry_point_aligns_rows(frame):
    frame, labels = permute_frame(frame), ["is_wide", "is_deep"]
    X, template = frame[FEATURES], PreVal(refine=False)
    for targets in (frame[labels], {"is_deep": frame.is_deep}):
        assert fit_many(X, targets, template)["is_deep"].loo_accuracy_ > 0.85
    assert template.fit(X, frame[labels]).score(X, frame[labels]) > 0.75
    model = PaperPreVal().fit(X, frame.is_wide)
    expected = model.score(ORDERS[FEATURES], ORDERS.is_wide, ORDERS.weight)
    assert model.score(X, frame.is_wide, frame.weight) == pytest.approx(expected)
    assert expected > 0.85
    assert_same_fit(template.fit_batches([(X, frame.is_wide)]))


@pytest.mark.parametrize("reordering", ["shuffle", "user function"])
def test_slices_of_one_array_are_aligned(frame, reordering, backend):
    array = REORDERINGS[reordering](frame)[["width", "depth", "is_wide"]].astype(float).values
    model = PreVal(refine=False, backend=backend).fit(array[:, :2], array[:, 2])
    assert_same_fit(model, features=FEATURES[:2])


@pytest.mark.parametrize("reordering", ["merge", "sort with ties", "user function"])
def test_separate_computations_are_rejected(frame, reordering):
    frame = REORDERINGS[reordering](frame)
    X, y = frame[FEATURES[:2]], frame.is_wide
    for arguments in [(X, y.compute().to_numpy()), (X.values, y.values)]:
        with pytest.raises(ValueError, match=r"X and y cannot be paired.*persist"):
            PreVal().fit(*arguments)
    frame = frame.persist()
    model = PreVal(refine=False).fit(frame[FEATURES[:2]].values, frame.is_wide.compute().to_numpy())
    assert_same_fit(model, features=FEATURES[:2])


def test_unique_sorted_index_aligns_in_memory_labels(frame):
    y = ORDERS.sort_values("key").is_wide.to_numpy()
    assert_same_fit(PreVal(refine=False).fit(frame.set_index("key")[FEATURES], y))


def test_row_order_change_between_passes_is_rejected(frame):
    calls = itertools.count()

    def reverse_after_first_call(partition, partition_info=None):
        is_reversed = partition_info["number"] == 2 and next(calls) > 0
        return partition[::-1] if is_reversed else partition

    X = frame[FEATURES].map_partitions(reverse_after_first_call, meta=frame[FEATURES]._meta)
    with pytest.raises(ValueError, match="another row order"):
        PreVal().fit(X, ORDERS.is_wide)


def test_only_shuffled_frames_are_stored_and_only_during_the_fit(frame, tmp_path, monkeypatch):
    from preval._inputs.dask_alignment import _PartitionStore

    written, write = [], _PartitionStore.write
    monkeypatch.setattr(_PartitionStore, "write", lambda *args: written.append(write(*args)))
    with dask.config.set({"temporary-directory": str(tmp_path)}):
        PreVal().fit(frame[FEATURES], frame.is_wide)
        assert not written
        frame = frame.shuffle("batch", shuffle_method="tasks")
        PreVal().fit(frame[FEATURES], frame.is_wide)
    gc.collect()
    assert (len(written), list(tmp_path.iterdir())) == (6, [])


def test_evidence_aligns_rows(frame):
    shuffled, model = permute_frame(frame), PreVal(refine=False)
    X, y = shuffled[FEATURES[:2]], shuffled.is_wide
    assert evidence.evaluate(model, X, y, folds=2).auc.value > 0.9
    assert evidence.permutation_test(model, X, y, permutations=19).statistic > 0.5
    assert evidence.added_value(model, X, y, shuffled.weight, draws=19).gain > 0.2
