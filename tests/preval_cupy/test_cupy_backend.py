import pickle
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from threading import current_thread
from types import SimpleNamespace

import numpy as np
import pytest

from preval import PaperPreVal, PreVal, testing
from preval.testing import check_backend
from preval_cupy import CupyBackend, _kernels
from tests.preval_cupy import host_cuda
from tests.support import (
    ROOT,
    SHAPES,
    assert_same_model,
    make_documents,
    make_gaussian,
    make_shaped,
    run_python,
)


@pytest.mark.parametrize("estimator", [PreVal, PaperPreVal])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("order", "CF")
def test_device_data_matches_the_cpu_model_and_predicts_on_the_device(
    cupy, estimator, shape, order
):
    X, y, X_test, y_test = make_shaped(shape)
    cpu_model = estimator().fit(X, y)
    model = estimator().fit(cupy.asarray(np.asarray(X, order=order)), cupy.asarray(y))
    for method in ("predict", "predict_proba", "predict_log_proba", "decision_function"):
        result = getattr(model, method)(cupy.asarray(X_test))
        assert isinstance(result, cupy.ndarray)
        np.testing.assert_allclose(
            cupy.asnumpy(result), getattr(cpu_model, method)(X_test), atol=1e-5
        )
    assert model.score(cupy.asarray(X_test), cupy.asarray(y_test)) == cpu_model.score(
        X_test, y_test
    )


def test_string_labels_are_returned_on_the_host(cupy):
    X, y, *_ = make_shaped("tall")
    names = np.array(["a", "b", "c"])[y]
    predicted = PreVal().fit(cupy.asarray(X), names).predict(cupy.asarray(X))
    np.testing.assert_array_equal(predicted, PreVal().fit(X, names).predict(X))


def test_numpy_backend_accepts_device_data(cupy):
    X, y, *_ = make_shaped("tall")
    assert_same_model(PreVal(backend="numpy").fit(cupy.asarray(X), y), PreVal().fit(X, y), X)


@pytest.mark.parametrize("shape", [(7000, 30), (60, 150)])
def test_fit_batches_accepts_device_arrays(cupy, shape):
    X, y, *_ = make_gaussian(*shape, 3)
    batches = [(cupy.asarray(X[i : i + 25]), y[i : i + 25]) for i in range(0, len(y), 25)]
    assert_same_model(PreVal().fit_batches(batches), PreVal().fit(X, y), X, 1e-6)


def test_nan_error_reports_row_and_column_of_device_data(cupy):
    X, y, *_ = make_shaped("tall")
    model = PreVal(missing="error").fit(X, y)
    X[7, 3] = np.nan
    for action in (lambda X: model.fit(X, y), model.predict):
        with pytest.raises(ValueError, match="row 7, column 3"):
            action(cupy.asarray(X))


def test_gpu_model_unpickles_with_only_numpy(cupy, tmp_path):
    X, y, *_ = make_shaped("wide")
    model = PreVal(backend="cupy").fit(cupy.asarray(X), cupy.asarray(y))
    (tmp_path / "model").write_bytes(pickle.dumps((model, X, model.predict_proba(X))))
    code = """
import pickle, sys
sys.modules.update(dict.fromkeys(["cupy", "numba", "scipy", "sklearn", "tests"]))
model, X, proba = pickle.load(open("model", "rb"))
print(abs(model.predict_proba(X) - proba).max())
"""
    assert float(run_python(code, cwd=tmp_path)) < 1e-12


def test_device_sparse_matrix_selects_the_cupy_backend(cupy, monkeypatch):
    X, y = make_documents(600, 900, 3)
    if cupy.__name__ == "cupy":
        from cupyx.scipy.sparse import csr_matrix
    else:
        csr_matrix = type("spmatrix", (), {"__init__": lambda *_: None, "get": lambda _: X})
        monkeypatch.setitem(sys.modules, "cupyx.scipy.sparse", SimpleNamespace(spmatrix=csr_matrix))
    expected, on_device = PreVal(solver="cg").fit(X, y), csr_matrix(X)
    monkeypatch.setattr("preval_numpy.NumpyBackend.activate", None)
    assert_same_model(expected, PreVal(solver="cg").fit(on_device, y), X, 1e-6, on_device)


class Tensor:
    """Another library's array on the second GPU."""

    def __init__(self, values):
        self.values = values

    def __dlpack_device__(self):
        return 2, 1

    def __dlpack__(self):
        return self.values


def test_a_dlpack_tensor_is_used_in_place_on_its_own_device(fake_cupy):
    X, y, *_ = make_gaussian(2000, 100, 3)
    model = PreVal().fit(Tensor(X), Tensor(y))
    assert max(fake_cupy.uploads) < X.size / 10
    assert max(fake_cupy.downloads) < X.size / 10
    assert model.predict_proba(Tensor(X)).device.id == 1
    assert_same_model(model, PreVal().fit(X, y), X)


def test_a_cuda_tensor_fits_and_predicts_without_cupy(monkeypatch):
    class CudaTensor(Tensor):
        dtype = None

        def detach(self):
            return self

        def numpy(self, force):
            assert force
            return self.values

    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(Tensor=CudaTensor, bfloat16=0))
    monkeypatch.setitem(sys.modules, "cupy", None)
    X, y, *_ = make_shaped("tall")
    model = PreVal(backend="numpy").fit(CudaTensor(X), CudaTensor(y))
    np.testing.assert_array_equal(
        model.predict_proba(CudaTensor(X)), PreVal().fit(X, y).predict_proba(X)
    )


@pytest.mark.parametrize("shape", [(3000, 20), (150, 400)])
def test_groups_of_different_sizes_match_the_cpu_model(cupy, shape):
    X, y, *_ = make_gaussian(*shape, 3)
    groups = np.sqrt(np.arange(len(y)) * 4).astype(int)
    actual, expected = (PreVal(backend=name).fit(X, y, groups=groups) for name in ("cupy", "numpy"))
    np.testing.assert_allclose(actual.loo_proba_, expected.loo_proba_, atol=1e-7)


def test_long_float32_sums_are_accurate(cupy, monkeypatch):
    def multiply_sequentially(A, B):
        terms = A.values[..., :, None, :] * np.swapaxes(B.values, -1, -2)[..., None, :, :]
        return cupy.ndarray(terms.cumsum(axis=-1)[..., -1])

    if cupy.__name__ != "cupy":  # the host's BLAS sums in blocks, which a GPU's need not
        monkeypatch.setattr(cupy.ndarray, "__matmul__", multiply_sequentially)
    Z = np.random.default_rng(0).integers(1, 3, (2, 1_000_003)).astype("f4") / 10
    with CupyBackend().activate(None, None) as backend:
        gram = backend.to_host(backend.multiply(cupy.asarray(Z), cupy.asarray(Z.T)))
    np.testing.assert_allclose(gram, Z.astype(float) @ Z.T, rtol=2e-5)


def test_dask_workers_use_distinct_devices(fake_cupy, monkeypatch):
    da, distributed = map(pytest.importorskip, ("dask.array", "distributed"))
    devices_by_worker, standardize = {}, CupyBackend.standardize

    def record_standardize(self, block, *arguments):
        if "Dask" in current_thread().name:
            devices_by_worker.setdefault(distributed.get_worker().address, set()).add(
                block.device.id
            )
        return standardize(self, block, *arguments)

    monkeypatch.setattr(CupyBackend, "standardize", record_standardize)
    monkeypatch.setattr("preval._runtime.memory.READ_CHUNK_BYTES", 60_000)
    X, y, *_ = make_gaussian(9000, 20, 3)
    options = {"processes": False, "dashboard_address": "127.0.0.1:0"}
    with distributed.Client(n_workers=2, threads_per_worker=1, **options):
        model = PreVal(backend="cupy").fit(da.from_array(X, (1000, 20)), y)
    assert sorted(map(sorted, devices_by_worker.values())) == [[0], [1]]
    assert_same_model(model, PreVal().fit(X, y), X, 1e-6)


def test_tf32_does_not_change_the_model(fake_cupy, monkeypatch):
    X, y, *_ = make_shaped("wide")
    expected = PreVal(dtype="float32").fit(X, y)
    monkeypatch.setenv("CUPY_TF32", "1")
    assert_same_model(PreVal(backend="cupy", dtype="float32").fit(X, y), expected, X, 2e-5)


def simulate_missing_driver(fake_cupy, monkeypatch):
    def fail():
        raise fake_cupy.CUDARuntimeError("cudaErrorInsufficientDriver")

    monkeypatch.setattr(fake_cupy.cuda.runtime, "getDeviceCount", fail)


@pytest.mark.parametrize(
    ("inject_fault", "error", "message"),
    [
        (lambda _, m: m.setitem(sys.modules, "cupy", None), ImportError, "cuda12 or cuda13 extra"),
        (simulate_missing_driver, RuntimeError, "NVIDIA driver"),
        (lambda _, m: m.setitem(sys.modules, "cupyx.scipy.linalg", None), ImportError, r"\[ctk\]"),
        (
            lambda s, m: m.setattr(s.settings, "max_allocation_bytes", 999),
            MemoryError,
            "max_memory",
        ),
    ],
)
def test_gpu_failures_raise_actionable_errors(fake_cupy, monkeypatch, inject_fault, error, message):
    inject_fault(fake_cupy, monkeypatch)
    with pytest.raises(error, match=message):
        PreVal(backend="cupy").fit(*make_shaped("tall")[:2])


def invert_without_error_check(self, M):
    from cupyx.scipy.linalg import solve_triangular

    lower = self.xp.linalg.cholesky(self.xp.triu(M) + self.xp.triu(M, 1).T)
    M[...] = solve_triangular(lower, self.xp.eye(len(M)), lower=True).T
    return True


INJECTED_FAULTS = {
    "a host operand": ("squared_norms", lambda s, A: (A * np.ones(A.shape) * A).sum(axis=1)),
    "implicit conversion": ("to_host", lambda s, array: np.asarray(array)),
    "a missing upload": ("to_device", lambda s, array: array),
    "NumPy on device data": ("squared_norms", lambda s, A: np.square(A).sum(axis=1)),
    "a function CuPy lacks": ("squared_norms", lambda s, A: s.xp.vecdot(A, A)),
    "a keyword CuPy lacks": ("squared_norms", lambda s, A: (A * A).sum(axis=1, initial=0)),
    "a float32 sum": ("squared_norms", lambda s, A: (A * A).sum(axis=1)),
    "an unchecked Cholesky": ("invert_leaf", invert_without_error_check),
    "uninitialized memory": ("shifted_triangle", lambda s, G, _: G + 0 * s.xp.empty(G.shape)),
}


def assert_kernel_check_fails(kernel, monkeypatch):
    """Run only one kernel's checks, since the whole suite takes seconds for each fault."""
    checks = [
        check for check in testing._generate_kernel_checks() if check[0].startswith(f"{kernel} (")
    ]
    monkeypatch.setattr(testing, "_generate_kernel_checks", lambda: checks)
    monkeypatch.setattr(testing, "_generate_fit_checks", tuple)
    with pytest.raises(AssertionError, match=f"fails these checks:\n{kernel} "):
        check_backend("cupy")


@pytest.mark.parametrize("fault_name", INJECTED_FAULTS)
def test_fake_cupy_detects_injected_faults(fake_cupy, monkeypatch, fault_name):
    method, replacement = INJECTED_FAULTS[fault_name]
    monkeypatch.setattr(CupyBackend, method, replacement)
    is_factorization = method in ("invert_leaf", "shifted_triangle")
    assert_kernel_check_fails(
        "inverse_factor" if is_factorization else "squared_norms", monkeypatch
    )


@pytest.mark.skipif(not host_cuda.COMPILER, reason="running CUDA source on the host needs g++")
@pytest.mark.parametrize(
    ("kernel", "original", "mutated"),
    [
        ("standardize", "X[i * row_stride + j * column_stride]", "X[i * p + j]"),
        ("standardize", "const double* center", "const float* center"),
        ("summarize", "mixed >> 32", "mixed >> 31"),
    ],
)
def test_host_emulation_detects_mutated_cuda_source(
    fake_cupy, monkeypatch, kernel, original, mutated
):
    source = _kernels.source
    monkeypatch.setattr(
        _kernels, "source", lambda *types: source(*types).replace(original, mutated)
    )
    monkeypatch.setattr(_kernels, "_compile_kernel", cache(_kernels._compile_kernel.__wrapped__))
    assert_kernel_check_fails(kernel, monkeypatch)


def test_transfers_obey_the_thread_limits(fake_cupy, monkeypatch):
    thread_counts = []
    monkeypatch.setattr("preval_numpy._threads._OMP_LIMIT", "1")
    monkeypatch.setattr("preval_cupy._transfers._MIN_BYTES_PER_THREAD", 1000)
    monkeypatch.setattr(
        "preval_cupy._transfers.ThreadPoolExecutor",
        lambda count, name: thread_counts.append(count) or ThreadPoolExecutor(count, name),
    )
    for n_jobs in (None, 3):
        with CupyBackend().activate(None, n_jobs) as backend:
            backend.to_device(np.ones((100, 50)))
    assert thread_counts == [1, 3]


def test_the_gpu_benchmark_runs(cupy, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "asv_bench")
    runpy.run_path(str(ROOT / "asv_bench/gpu.py"))["measure"](400, 50, 5)
    assert capsys.readouterr().out.endswith("| 1.000 |\n")


def test_benchmark_linear_probe_reaches_a_similar_loss(cupy, monkeypatch, capsys):
    pytest.importorskip("torch")
    monkeypatch.syspath_prepend(ROOT / "asv_bench")
    runpy.run_path(str(ROOT / "asv_bench/gpu.py"))["beside_probe"](4000, 20, 5)
    preval_loss, probe_loss = map(float, capsys.readouterr().out.split("|")[-3:-1])
    assert preval_loss == pytest.approx(probe_loss, rel=0.05)
