import os
import pickle
from pathlib import Path

import numpy as np
import pytest

from preval import PreVal
from tests.support import ROOT, assert_same_model, make_gaussian, run_python

da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")

CASES = [
    ((9000, 20), (1300, 20)),
    ((9000, 20), (2000, 7)),
    ((400, 20), ((0, 100, 0, 300), 20)),
    ((80, 2000), (80, 300)),
    ((80, 2000), (13, 2000)),
]


@pytest.fixture(autouse=True)
def use_small_tasks(monkeypatch):
    monkeypatch.setattr("preval._runtime.memory.READ_CHUNK_BYTES", 60_000)


@pytest.fixture(scope="module")
def client():
    path = os.pathsep.join(map(str, [ROOT, ROOT / "backends"]))
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "env": {"PYTHONPATH": path}}
    with (
        # By default, a worker retries connecting to a failed worker for 30 s.
        pytest.importorskip("dask").config.set({"distributed.comm.timeouts.connect": "5s"}),
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


def assert_matches_in_memory_fit(shape, chunks, **options):
    X, y, *_ = make_gaussian(*shape, 3, separation=5)
    rng, X_dask = np.random.default_rng(0), da.from_array(X, chunks)
    weights, groups = rng.integers(3, size=len(y)), np.arange(len(y)) // 4
    for fit_arguments in ({}, {"sample_weight": da.from_array(weights, 50)}, {"groups": groups}):
        model = PreVal(**options).fit(X_dask, da.from_array(y, 33), **fit_arguments)
        expected = PreVal().fit(X, y, **fit_arguments)
        assert_same_model(model, expected, X, 1e-6)
        np.testing.assert_allclose(model.loo_proba_, expected.loo_proba_, atol=1e-6)


@pytest.mark.parametrize(("shape", "chunks"), CASES)
def test_default_scheduler_matches_in_memory_fit(backend, shape, chunks):
    assert_matches_in_memory_fit(shape, chunks, backend=backend)


@pytest.mark.parametrize(("shape", "chunks"), CASES[1:4])
def test_cluster_matches_in_memory_fit(client, shape, chunks):
    with client.as_current():
        assert_matches_in_memory_fit(shape, chunks)


def record_process_id(block, output_directory):
    (Path(output_directory) / str(os.getpid())).touch()
    return block


def test_workers_read_x_and_client_receives_only_a_sample(client, tmp_path, monkeypatch):
    X, y, *_ = make_gaussian(60_000, 20)
    X_dask = da.from_array(X, (5000, 20)).map_blocks(record_process_id, str(tmp_path), meta=X[:0])
    received_bytes, gather = [], distributed.Client.gather

    def gather_and_record_size(*args, **kwargs):
        result = gather(*args, **kwargs)
        received_bytes.append(len(pickle.dumps(result)))
        return result

    monkeypatch.setattr(distributed.Client, "gather", gather_and_record_size)
    with client.as_current():
        model = PreVal().fit(X_dask, y)
    assert 0 < sum(received_bytes) < 0.4 * X.nbytes  # 40 of 160 bytes per row, plus the sample
    assert {int(path.name) for path in tmp_path.iterdir()} == set(client.run(os.getpid).values())
    assert_same_model(model, PreVal().fit(X, y), X, 1e-6)


def exit_on_second_read(block, output_directory, block_id=None):
    if block_id == (3, 0):
        read_count = len(list(Path(output_directory).iterdir()))
        (Path(output_directory) / f"{read_count}-{os.getpid()}").touch()
        if read_count == 1:
            os._exit(1)
    return block


def test_fit_recovers_from_worker_failure(client, tmp_path):
    X, y, *_ = make_gaussian(12_000, 20, 3)
    X_dask = da.from_array(X, (1500, 20)).map_blocks(exit_on_second_read, str(tmp_path), meta=X[:0])
    with client.as_current():
        model = PreVal().fit(X_dask, y)
    assert len(list(tmp_path.iterdir())) >= 4  # three passes and one retry
    assert_same_model(model, PreVal().fit(X, y), X, 1e-6)


@pytest.mark.parametrize("k", [2, 3])
@pytest.mark.parametrize("chunks", [(70, 10), (70, 3), ((0, 300), 10)])
def test_prediction_is_lazy(k, chunks, tmp_path):
    X, y, *_ = make_gaussian(300, 10, k)
    model = PreVal().fit(X, y.astype(str))
    X_dask = da.from_array(X, chunks).map_blocks(record_process_id, str(tmp_path), meta=X[:0])
    methods = [model.predict, model.predict_proba, model.predict_log_proba, model.decision_function]
    results = [method(X_dask) for method in methods]
    assert not list(tmp_path.iterdir())
    for method, result in zip(methods, results, strict=True):
        assert (result.shape, result.dtype) == (method(X).shape, method(X).dtype)
        compare = np.testing.assert_allclose if result.dtype == float else np.testing.assert_equal
        compare(result.compute(), method(X))
    assert model.score(X_dask, y.astype(str)) == model.score(X, y.astype(str))


def test_unknown_chunk_sizes_are_accepted_and_infinity_is_located():
    X, y, *_ = make_gaussian(500, 10)
    X_dask = da.from_array(X, (100, 10))
    mask = X[:, 0] > -1
    assert_same_model(
        PreVal().fit(X_dask[X_dask[:, 0] > -1], y[mask]), PreVal().fit(X[mask], y[mask]), X
    )
    X[432, 1] = np.inf
    with pytest.raises(ValueError, match="row 432, column 1"):
        PreVal().fit(da.from_array(X, (100, 10)), y)


def test_fit_preserves_distributed_config_defaults():
    code = """
import dask.array, numpy, preval
preval.PreVal().fit(dask.array.from_array(numpy.eye(6, 2), -1, name=False), [0, 1] * 3)
import distributed
print(dask.config.get("distributed.admin.large-graph-warning-threshold"))
"""
    assert run_python(code) == "10MB"


@pytest.mark.parametrize("group_count", [9, 30])
def test_read_count_is_independent_of_group_count(backend, group_count):
    X, y, *_ = make_gaussian(18_000, 5, 3)
    groups, reads = np.random.default_rng(0).integers(group_count, size=len(y)), []
    X_dask = da.from_array(X, (6000, -1)).map_blocks(
        lambda block: reads.append(1) or block, meta=X[:0]
    )
    model = PreVal(backend=backend).fit(X_dask, y, groups=groups)
    assert len(reads) <= 6 * 3
    expected = PreVal().fit(X, y, groups=groups)
    np.testing.assert_allclose(model.loo_proba_, expected.loo_proba_, atol=1e-6)


def test_merged_frame_on_cluster_matches_in_memory_fit(client):
    pd, dd = map(pytest.importorskip, ["pandas", "dask.dataframe"])
    X, y, *_ = make_gaussian(300, 3, separation=4)
    features = pd.DataFrame(X, columns=list("abc")).assign(key=np.arange(300))
    labels = pd.DataFrame({"key": np.arange(300), "label": y})[::-1].reset_index(drop=True)
    with client.as_current():
        merged = dd.from_pandas(features, 3).merge(dd.from_pandas(labels, 3), on="key")
        model = PreVal(refine=False).fit(merged[list("abc")], merged.label)
    assert_same_model(model, PreVal(refine=False).fit(X, y), X, 1e-6)
