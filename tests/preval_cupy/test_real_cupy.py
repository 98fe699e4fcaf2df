"""Checks against real CuPy and NVRTC that need no GPU. CI must not skip them."""

import itertools
import os
from importlib.metadata import packages_distributions

import pytest

from preval import PreVal
from preval.testing import check_backend
from preval_cupy import _kernels
from tests.preval_cupy import host_cuda
from tests.support import ROOT, make_shaped, run_python

pytestmark = pytest.mark.skipif(
    "cupy" not in packages_distributions() and not os.environ.get("CI"),
    reason="needs CuPy and NVRTC, though no GPU: run `make cuda-checks` once",
)
IMPORT_BINDING = "from tests.preval_cupy.binding import find_binding_errors"


def test_ci_can_run_the_kernels_on_the_host():
    if not (host_cuda.COMPILER or os.environ.get("CI")):
        pytest.skip("running CUDA source on the host needs g++")
    assert set(host_cuda.parse_signatures(_kernels.source("float32", "float32"))) == {
        "column_sums",
        "gather_design_rows",
        "loo_scores",
        "multiply_compressed",
        "row_squares",
        "row_sums",
        "shifted_triangle",
        "softmax_residuals",
        "softmax_rows",
        "softmax_sums",
        "standardize",
    }
    assert host_cuda.COMPILER


def test_every_call_binds_to_real_cupy(fake_cupy):
    check_backend("cupy")
    X, y, *_ = make_shaped("tall")
    PreVal().fit(fake_cupy.asarray(X), y > 0).predict_log_proba(fake_cupy.asarray(X))
    assert len(fake_cupy.calls) > 30
    calls = [*fake_cupy.calls, *((name, None, ()) for name in fake_cupy.UNRECORDED_NAMES)]
    assert run_python(f"{IMPORT_BINDING}; print(find_binding_errors({calls}))") == "[]"


def test_binding_detects_invalid_calls():
    calls = [("cupy.errstate", 0, ()), ("cupy.triu", 3, ()), ("cupy.ndarray.max", 1, ("initial",))]
    code = f"{IMPORT_BINDING}; print(len(find_binding_errors({calls})))"
    assert run_python(code, cwd=ROOT) == "3"


@pytest.mark.parametrize(
    "types", [*itertools.product(*[["float32", "float64"]] * 2, ["int32", "int64"])]
)
def test_kernels_compile_for_sm_90(types):
    code = f"""
from cupy.cuda import nvrtc
from preval_cupy._kernels import source
program = nvrtc.createProgram(source(*{types}), "kernels.cu", (), ())
nvrtc.compileProgram(program, ["--gpu-architecture=sm_90"])
print(b"standardize" in nvrtc.getCUBIN(program), repr(nvrtc.getProgramLog(program)))
"""
    assert run_python(code) == "True ''"


def test_real_cupy_without_a_gpu_raises_actionable_error():
    code = """
from preval import PreVal
try:
    PreVal(backend="cupy").fit([[0], [1]], [0, 1])
except RuntimeError as error:
    print(error)
"""
    assert "NVIDIA driver" in run_python(code, CUDA_VISIBLE_DEVICES="")
