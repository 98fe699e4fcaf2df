"""Install ``fake_cupy`` in ``sys.modules`` as CuPy."""

import sys
from types import ModuleType

from preval.backend import ArrayBackend
from preval_cupy import CupyBackend
from tests.preval_cupy import fake_cupy, host_cuda

_CUDA_KERNELS = [
    "add_logistic_gradient",
    "calibration_derivatives",
    "loo_scores",
    "multiply_compressed",
    "shifted_triangle",
    "softmax_residuals",
    "squared_norms",
    "standardize",
    "summarize",
]


def install(monkeypatch, reduce_thresholds=True):
    cupyx, scipy, linalg = map(ModuleType, ["cupyx", "cupyx.scipy", "cupyx.scipy.linalg"])
    cupyx.errstate, cupyx.scipy, scipy.linalg = fake_cupy.errstate, scipy, linalg
    cupyx.empty_pinned = fake_cupy.empty_pinned
    linalg.solve_triangular = fake_cupy.solve_triangular
    monkeypatch.setitem(sys.modules, "cupy", fake_cupy)
    for module in (cupyx, scipy, linalg):
        monkeypatch.setitem(sys.modules, module.__name__, module)
    if reduce_thresholds:  # so that small test data takes the code paths of large data
        monkeypatch.setattr(CupyBackend, "leaf_order", 48)
        monkeypatch.setattr(CupyBackend, "panel_rows", 100)
        monkeypatch.setattr(CupyBackend, "block_bytes", 2 << 20)
        monkeypatch.setattr("preval_cupy._backend._MAX_SUM_LENGTH", 500)
        monkeypatch.setattr("preval_cupy._backend._MAX_HOST_SORT_SIZE", 1000)
        monkeypatch.setattr("preval._fit.losses._MAX_HOST_ENTRIES", 0)
    if not host_cuda.COMPILER:
        for kernel in _CUDA_KERNELS:
            monkeypatch.setattr(CupyBackend, kernel, getattr(ArrayBackend, kernel))
    fake_cupy.reset_costs()
    return fake_cupy
