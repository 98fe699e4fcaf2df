"""GPU launches, synchronizations and memory of a fit, counted at the default block sizes."""

import numpy as np
import pytest

from preval import PreVal
from preval_cupy import CupyBackend
from tests.preval_cupy import emulation, host_cuda
from tests.support import CONTAINERS, assert_same_model, fit_from_container, make_gaussian

pytestmark = pytest.mark.skipif(not host_cuda.COMPILER, reason="the fused kernels need g++")


@pytest.fixture
def gpu(monkeypatch):
    return emulation.install(monkeypatch, reduce_thresholds=False)


def measure_costs(gpu, X, y, groups=None, **options):
    gpu.reset_costs()
    PreVal(backend="cupy", **options).fit(X, y, groups=groups)
    return type(gpu.costs)(**vars(gpu.costs))


@pytest.mark.parametrize("shape", [(400, 2500, 5), (20_000, 60, 2), (20_000, 60, 5)])
def test_ridge_fit_bounds_launches_and_synchronizations(gpu, shape):
    X, y, *_ = make_gaussian(*shape)
    costs = measure_costs(gpu, gpu.asarray(X), y, refine=False)
    assert 50 < costs.launches < 200
    assert 5 < costs.synchronizations < 25


def test_groups_of_different_sizes_are_solved_in_one_batch(gpu, monkeypatch):
    (X, y, *_), batches = make_gaussian(400, 900, 3), []
    monkeypatch.setattr(gpu.linalg, "solve", lambda a, b: batches.append(a.shape) or b)
    sizes = np.arange(1, 28)
    measure_costs(gpu, X[:378], y[:378], sizes.repeat(sizes), lambdas=[900])
    assert batches == [(27, 27, 27)]


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(8000, 400), (300, 12_000)])
def test_host_data_is_uploaded_once(gpu, monkeypatch, shape, order):
    monkeypatch.setattr(CupyBackend, "block_bytes", 2 << 20)
    X, y, *_ = make_gaussian(*shape, 3)
    assert (
        X.nbytes
        <= measure_costs(gpu, np.asarray(X, order=order), y).uploaded_bytes
        < 1.3 * X.nbytes
    )


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("shape", [(900, 30), (60, 500)])
def test_every_container_matches_the_cpu_model(gpu, container, shape):
    X, y, *_ = make_gaussian(*shape, 3)
    assert_same_model(
        fit_from_container(container, X, y, backend="cupy"), PreVal().fit(X, y), X, 1e-6
    )


def test_host_data_larger_than_the_gpu_is_uploaded_in_blocks(gpu, monkeypatch):
    X, y, *_ = make_gaussian(40_000, 200, 3)
    available_bytes = X.nbytes // 2
    monkeypatch.setattr(gpu.cuda.runtime, "memGetInfo", lambda: (available_bytes, available_bytes))
    monkeypatch.setattr("preval._runtime.memory.READ_CHUNK_BYTES", 1 << 18)
    assert_same_model(PreVal(backend="cupy").fit(X, y), PreVal().fit(X, y), X, 1e-3)
    assert gpu.costs.peak_bytes < available_bytes


@pytest.mark.parametrize("has_groups", [False, True])
@pytest.mark.parametrize("shape", [(30_000, 150, 8), (700, 6000, 8)])
def test_peak_device_memory_is_within_max_memory(gpu, shape, has_groups):
    X, y, *_ = make_gaussian(*shape)
    groups = np.random.default_rng(0).integers(len(y) // 9, size=len(y)) if has_groups else None
    assert measure_costs(gpu, np.exp(X / 2), y, groups, max_memory=25e6).peak_bytes < 25e6


def test_gram_matrices_use_no_host_memory(gpu, monkeypatch):
    X, y, *_ = make_gaussian(1200, 1500, 3)
    monkeypatch.setattr("preval._runtime.memory._MIN_CHECKED_BYTES", 0)
    monkeypatch.setattr("preval._runtime.memory.get_available_host_bytes", lambda: 3e6)
    assert PreVal(backend="cupy", solver="gram").fit(X, y).loo_rows_ is None
    with pytest.raises(MemoryError):
        PreVal(solver="gram").fit(X, y)


def test_lambda_search_downloads_no_matrices(gpu, monkeypatch):
    monkeypatch.setattr("preval._fit.losses._MAX_HOST_ENTRIES", 0)
    X, y, *_ = make_gaussian(500, 900, 3)
    large_download_counts = []
    for lambda_count in (1, 9):
        measure_costs(gpu, X, y, lambdas=np.logspace(1, 4, lambda_count), calibration="scale")
        large_download_counts.append(sum(size > len(X) for size in gpu.downloads))
    assert large_download_counts[0] == large_download_counts[1]
