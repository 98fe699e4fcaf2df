import numpy as np
import pytest
from scipy import sparse

from preval import PreVal
from tests.support import assert_same_model, make_gaussian, measure_peak_bytes

anndata, pandas = map(pytest.importorskip, ["anndata", "pandas"])


def make_anndata(X):
    names = (pandas.Index([f"n{position}" for position in range(size)], object) for size in X.shape)
    return anndata.AnnData(X, *(pandas.DataFrame(index=index) for index in names))


@pytest.fixture
def write_backed(tmp_path):
    open_files = []

    def write(X):
        make_anndata(X).write_h5ad(tmp_path / "cells.h5ad")
        open_files.append(anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r"))
        return open_files[0]

    yield write
    open_files[0].file.close()


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
@pytest.mark.parametrize("shape", [(300, 20), (50, 200)])
def test_in_memory_and_backed_anndata_match_array(
    container, shape, is_streamed, write_backed, monkeypatch
):
    if is_streamed:
        monkeypatch.setattr("preval._runtime.memory.Memory.can_allocate", lambda *_: False)
        monkeypatch.setattr("preval._runtime.memory.READ_CHUNK_BYTES", 8000)
        monkeypatch.setattr("preval._inputs.stores._PART_ENTRIES", 500)
    X, y, *_ = make_gaussian(*shape, 3, separation=6)
    X, groups = X.clip(0.5) - 0.5, np.arange(len(y)) % 11
    X[::5, 3] = np.nan
    expected, on_disk = PreVal().fit(X, y, groups=groups), write_backed(container(X))
    for data in (make_anndata(container(X)), on_disk.X, on_disk):
        model = PreVal().fit(data, y, groups=groups)
        assert_same_model(expected, model, X, 1e-6, data)
    assert model.feature_names_in_.tolist() == on_disk.var_names.tolist()


def test_sparse_file_larger_than_max_memory_is_streamed(write_backed, monkeypatch):
    monkeypatch.setattr("preval._inputs.stores._PART_ENTRIES", 100_000)
    X, y, *_ = make_gaussian(20_000, 200, n_test=1)
    X = sparse.csr_matrix(X.clip(-0.5) + 0.5)
    on_disk, model = write_backed(X), PreVal(max_memory=2e7, refine=False)
    assert X.data.nbytes + X.indices.nbytes > 3e7
    assert measure_peak_bytes(lambda: model.fit(on_disk, y)) < 2e7
    assert_same_model(PreVal(refine=False).fit(X, y), model, X[:100], 0.01)


def test_labels_misaligned_with_obs_are_rejected():
    X, y, *_ = make_gaussian(50, 5)
    data = make_anndata(X)
    data.obs["type"] = pandas.Categorical(y)
    assert_same_model(PreVal().fit(data, data.obs["type"]), PreVal().fit(X, y), X)
    with pytest.raises(ValueError, match="another order"):
        PreVal().fit(data, data.obs["type"].sort_values())


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
def test_backed_view_matches_array(container, write_backed, monkeypatch):
    X, y, *_ = make_gaussian(200, 14, 3, separation=6)
    X = X.clip(0.2) - 0.2
    on_disk, rng = write_backed(container(X)), np.random.default_rng(0)
    monkeypatch.setattr("preval._inputs.stores._SUBSET_PART_ENTRIES", 300)
    for rows, columns in [(rng.permutation(200)[:150], slice(2, 11)), (X[:, 0] == 0, [9, 1, 4])]:
        view, expected = on_disk[rows, columns], X[rows][:, columns]
        model = PreVal().fit(view, y[rows])
        assert_same_model(PreVal().fit(expected, y[rows]), model, expected, 1e-6, view)
        assert model.feature_names_in_.tolist() == view.var_names.tolist()


def test_backed_view_is_streamed(write_backed):
    X, y, *_ = make_gaussian(40_000, 120, n_test=1)
    view, model = write_backed(X)[1000:], PreVal(max_memory=2.5e7, refine=False)
    assert measure_peak_bytes(lambda: model.fit(view, y[1000:])) < 2.5e7 < 0.7 * X.nbytes
