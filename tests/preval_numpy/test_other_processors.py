"""The CPU backend without its register tiles, and on processors with narrower vectors."""

import numpy as np
import pytest
from llvmlite import binding

from preval import PreVal
from preval.testing import check_backend
from preval_numpy import NumpyBackend, _tiles
from tests.support import make_gaussian, run_python


def test_backend_conforms_with_tiles_disabled(monkeypatch):
    for name in ("add_product", "invert_cholesky"):
        monkeypatch.setattr(_tiles, name, lambda *_, **__: pytest.fail("a tile ran"))
    check_backend(NumpyBackend(tiles=False))


@pytest.mark.skipif(not _tiles.IS_SUPPORTED, reason="this processor has no AVX2")
@pytest.mark.parametrize("name", ["add_product", "invert_cholesky"])
def test_tiles_are_enabled_by_default(name, monkeypatch):
    monkeypatch.setattr(_tiles, name, lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        PreVal().fit(*make_gaussian(100, 2000)[:2])


@pytest.mark.parametrize(("cpu", "expected"), [("generic", "False 32"), ("haswell", "True 32")])
def test_an_older_numba_target_selects_its_tiles_and_gives_the_same_model(cpu, expected, tmp_path):
    if cpu == "haswell" and not binding.get_host_cpu_features().get("avx2"):
        pytest.skip("this processor cannot run that code")
    code = f"""
import numpy as np
from preval import PreVal
from preval_numpy import NumpyBackend
from preval_numpy._tiles.vectors import VECTOR_BYTES
from tests.support import make_gaussian
for shape in (2000, 130), (150, 2000):
    np.save(rf"{tmp_path}/{{shape[0]}}.npy", PreVal().fit(*make_gaussian(*shape, 3)[:2]).loo_proba_)
print(NumpyBackend().tiles, VECTOR_BYTES)
"""
    target = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": str(tmp_path)}
    assert run_python(code, **target) == expected
    for shape in (2000, 130), (150, 2000):
        host_proba = PreVal().fit(*make_gaussian(*shape, 3)[:2]).loo_proba_
        np.testing.assert_allclose(np.load(tmp_path / f"{shape[0]}.npy"), host_proba, atol=1e-3)


@pytest.mark.skipif(not _tiles.IS_SUPPORTED, reason="this processor has no AVX2")
def test_vector_width_follows_a_target_that_is_wider_than_the_host():
    code = "from preval_numpy._tiles.vectors import VECTOR_BYTES; print(VECTOR_BYTES)"
    assert run_python(code, NUMBA_CPU_NAME="skylake-avx512", NUMBA_CPU_FEATURES="") == "64"
