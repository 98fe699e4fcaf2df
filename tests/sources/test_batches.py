import numpy as np
import pytest
from scipy import sparse

from preval import PreVal
from preval.backend import ArrayBackend
from tests.support import assert_same_model, import_torch, make_gaussian

SHAPES = [(9000, 20), (300, 10), (70, 400)]


class MultiPassIterable:
    """Calls `make_batches(pass_number)` for each pass, counting from 1."""

    def __init__(self, make_batches):
        self._make_batches, self.count = make_batches, 0

    def __iter__(self):
        self.count += 1
        return iter(self._make_batches(self.count))


def split_batches(*arrays, size=64):
    return [
        tuple(array[start : start + size] for array in arrays)
        for start in range(0, len(arrays[1]), size)
    ]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_uneven_class_sorted_batches_with_large_offset_match_array(backend, shape, container):
    X, y, *_ = make_gaussian(*shape, 3, separation=5)
    order = np.argsort(-y)
    X, y = X[order] + 1e7, np.array(["a", "bb", "ccc"])[y[order]]
    boundaries = [1, 1, 3, len(y) // 2, len(y) - 5]
    parts = [
        (container(X_batch), y_batch.tolist() or y_batch)
        for X_batch, y_batch in zip(np.split(X, boundaries), np.split(y, boundaries), strict=True)
    ]
    batches = MultiPassIterable(lambda _: parts)
    model, expected = PreVal(backend=backend).fit_batches(batches), PreVal().fit(X, y)
    assert_same_model(model, expected, X, 1e-5)
    np.testing.assert_allclose(model.loo_proba_, expected.loo_proba_, atol=1e-5)
    assert model.classes_.tolist() == ["a", "bb", "ccc"]
    assert batches.count <= 5


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("class_weight", [None, "balanced"])
@pytest.mark.parametrize("is_low_cardinality", [False, True])
def test_shuffled_passes_with_weights_and_duplicates_match_array(
    backend, shape, class_weight, is_low_cardinality
):
    X, y, *_ = make_gaussian(*shape, 3, separation=5)
    rng = np.random.default_rng(0)
    rows = rng.integers(len(y), size=len(y))
    X, y, weights = (
        np.sign(X[rows, :5]) if is_low_cardinality else X[rows],
        y[rows],
        rng.integers(3, size=len(y)),
    )
    orders = [rng.permutation(len(y)) for _ in range(12)]
    batches = MultiPassIterable(
        lambda pass_number: split_batches(
            X[orders[pass_number]], y[orders[pass_number]], weights[orders[pass_number]]
        )
    )
    model = PreVal(backend=backend, class_weight=class_weight, max_memory=2e7).fit_batches(batches)
    expected = PreVal(class_weight=class_weight).fit(X, y, weights)
    assert_same_model(model, expected, X, 1e-6)
    np.testing.assert_allclose(
        model.loo_proba_, expected.loo_proba_[orders[batches.count]], atol=1e-6
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_rounding_differences_between_passes_are_tolerated(shape):
    X, y, *_ = make_gaussian(*shape, 3, separation=5)

    def recompute_batches(pass_number):
        rng = np.random.default_rng(pass_number)
        order = rng.permutation(len(y))
        return split_batches((X * (1 + 1e-7 * rng.normal(size=X.shape)))[order], y[order])

    model = PreVal(refine=False).fit_batches(MultiPassIterable(recompute_batches))
    assert_same_model(model, PreVal(refine=False).fit(X, y), X, 1e-3)


@pytest.mark.parametrize("shape", SHAPES)
def test_reused_buffers_are_copied(shape):
    X, y, *_ = make_gaussian(*shape, 3)
    buffers = X[:10].copy(), y[:10].copy()

    def overwrite_buffers(_):
        for buffers[0][:], buffers[1][:] in split_batches(X, y, size=10):
            yield buffers

    assert_same_model(
        PreVal().fit_batches(MultiPassIterable(overwrite_buffers)), PreVal().fit(X, y), X, 1e-6
    )


def test_shuffling_data_loader_matches_array():
    torch = import_torch()
    X, y, *_ = make_gaussian(8000, 20, 3)
    rows = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(y))
    loader = torch.utils.data.DataLoader(rows, 256, shuffle=True)
    assert_same_model(PreVal().fit_batches(loader), PreVal().fit(X, y), X, 1e-6)


def test_parquet_files_keep_their_column_names(tmp_path):
    pandas = pytest.importorskip("pandas")
    pytest.importorskip("pyarrow")
    X, y, *_ = make_gaussian(600, 4, 3)
    table = pandas.DataFrame(X, columns=[*"abcd"]).assign(label=y.astype(str))
    for index in range(3):
        table[index::3].to_parquet(tmp_path / f"{index}.parquet")

    def read_files(_):
        for part in map(pandas.read_parquet, sorted(tmp_path.iterdir())):
            yield part.drop(columns="label"), part["label"]

    model = PreVal().fit_batches(MultiPassIterable(read_files))
    assert model.feature_names_in_.tolist() == [*"abcd"]
    assert_same_model(model, PreVal().fit(X, y), X)
    table[[*"bacd", "label"]].to_parquet(tmp_path / "3.parquet")
    with pytest.raises(ValueError, match="another order"):
        PreVal().fit_batches(MultiPassIterable(read_files))


@pytest.mark.parametrize("shape", [(300, 10), (70, 400)])
def test_invalid_batches_are_rejected(shape):
    X, y, *_ = make_gaussian(*shape)
    parts, one_shot_iterator = split_batches(X, y, size=20), iter(split_batches(X, y))
    cases = {
        "one-shot iterator": (part for part in parts),
        "but 0 on a later": MultiPassIterable(lambda _: one_shot_iterator),
        "but 40 on a later": MultiPassIterable(
            lambda pass_number: parts if pass_number == 1 else parts[:2]
        ),
        "but more on a later": MultiPassIterable(lambda pass_number: parts * pass_number),
        "different rows": MultiPassIterable(lambda pass_number: split_batches(X * pass_number, y)),
        "different rows, labels": MultiPassIterable(
            lambda pass_number: split_batches(X, y * pass_number)
        ),
        "different rows, labels or weights": MultiPassIterable(
            lambda pass_number: split_batches(X, y, np.full(len(y), pass_number))
        ),
        "empty": [],
        "must be iterable": 3,
        r"must be \(X, y\)": [X],
        "A batch has 3 features": [*parts, (X[:, :3], y)],
        "mixes values": [*parts, (X, y.astype(str))],
        f"row {len(y)}, column 0": [*parts, (X * np.inf, y)],
    }
    for message, batches in cases.items():
        with pytest.raises((ValueError, TypeError), match=message):
            PreVal().fit_batches(batches)


def test_wide_sparse_batches_are_densified_per_block():
    sizes = []

    class DensifyingBackend(ArrayBackend):
        xp, block_bytes = np, 1 << 18

        def load(self, block):
            sizes.append(block.shape[0] * block.shape[1])
            return super().load(block)

    X = sparse.random_array((200, 5000), density=0.005, format="csr", random_state=0)
    PreVal(backend=DensifyingBackend()).fit_batches([(X, np.arange(200) % 2)])
    assert max(sizes) <= 200 * 5000 / 3
