import gc
from functools import partial

import pytest

from tests.preval_cupy import emulation
from tests.support import CONTAINERS, fit_from_container


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="use a real GPU instead of the fake CuPy")


def pytest_collection_finish():
    gc.freeze()  # otherwise every full collection would traverse all the imported libraries


@pytest.fixture
def cupy(request, monkeypatch):
    """Return real CuPy with --gpu, and otherwise the strict fake."""
    if request.config.getoption("--gpu"):
        import cupy

        return cupy
    return emulation.install(monkeypatch)


@pytest.fixture
def fake_cupy(monkeypatch):
    return emulation.install(monkeypatch)


@pytest.fixture(params=["numpy", "cupy"])
def backend(request):
    if request.param == "cupy":
        request.getfixturevalue("cupy")
    return request.param


@pytest.fixture(params=[*CONTAINERS, "cupy"])
def fit(request):
    """Return `fit(X, y, weights=None)` for each input container and for the CuPy backend."""
    if request.param == "cupy":
        request.getfixturevalue("cupy")
        return partial(fit_from_container, "array", backend="cupy")
    return partial(fit_from_container, request.param)
