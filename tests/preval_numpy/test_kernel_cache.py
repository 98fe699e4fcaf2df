"""Compiled kernels are cached on disk, and recompiled if the cache is corrupt or stale."""

import shutil
import sys

import pytest

from tests.support import ROOT, run_python

SCRIPT_TEMPLATE = """
import numpy as np
from numba.core import event
from preval.backend import Targets
from preval_numpy import NumpyBackend
with event.install_recorder("numba:compile") as compilations:
    result = {}
print("compiled" if compilations.buffer else "loaded", result)
"""
NORMS_SCRIPT = SCRIPT_TEMPLATE.format(
    "[NumpyBackend().squared_norms(np.full((1, 2), 3, kind)).item() for kind in 'fd']"
)
LOSS_SCRIPT = SCRIPT_TEMPLATE.format(
    "round(NumpyBackend().softmax_residuals(np.array([[0.0], [-9]]), "
    "Targets(np.zeros(1, 'i4'), np.ones(1), np.zeros(2))), 2)"
)


def flip_middle_bit(data):
    """Corrupt the machine code in the middle of the file, which unpickling does not detect."""
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


@pytest.fixture(scope="module")
def warm_cache(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    assert run_python(NORMS_SCRIPT, NUMBA_CACHE_DIR=str(cache)) == "compiled [18.0, 18.0]"
    return cache


@pytest.mark.parametrize(
    "corrupt",
    [lambda data: b"", lambda data: data[:40], flip_middle_bit],
    ids=["emptied", "truncated", "one bit flipped"],
)
def test_corrupt_cache_is_rebuilt(warm_cache, tmp_path, corrupt):
    cache = shutil.copytree(warm_cache, tmp_path / "cache")
    for file in cache.rglob("*.nbc"):
        file.write_bytes(corrupt(file.read_bytes()))
    assert run_python(NORMS_SCRIPT, NUMBA_CACHE_DIR=str(cache)) == "compiled [18.0, 18.0]"
    assert run_python(NORMS_SCRIPT, NUMBA_CACHE_DIR=str(cache)) == "loaded [18.0, 18.0]"


@pytest.mark.skipif(sys.platform == "win32", reason="limits the size of files")
def test_kernel_runs_when_the_cache_write_fails(tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    environment = {"NUMBA_CACHE_DIR": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
    assert run_python(limit + NORMS_SCRIPT, **environment) == "compiled [18.0, 18.0]"


def test_change_in_a_callee_module_invalidates_the_cache(tmp_path):
    package_copy = shutil.copytree(
        ROOT / "backends/preval_numpy", tmp_path / "preval_numpy", ignore=lambda *_: ["__pycache__"]
    )
    environment = {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "PYTHONDONTWRITEBYTECODE": "1"}
    assert run_python(LOSS_SCRIPT, path=[tmp_path], **environment) == "compiled 0.0"
    files, math_path = set(tmp_path.rglob("*.nb?")), package_copy / "_math.py"
    math_path.write_bytes(math_path.read_bytes().replace(b"EXPONENT = -36.0", b"EXPONENT = -1.00"))
    assert (
        run_python(LOSS_SCRIPT, path=[tmp_path], **environment) == "compiled 0.31"
    )  # log(1 + 1/e)
    assert set(tmp_path.rglob("*.nb?")) == files
