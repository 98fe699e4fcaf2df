import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest

from preval import PreVal, testing
from preval.backend import ArrayBackend, Backend, available_backends
from preval.testing import check_backend
from preval_numpy import NumpyBackend, _threads
from tests.support import assert_same_model, make_shaped, run_python


class MinimalBackend(ArrayBackend):
    xp = np


def test_built_in_backends_conform(backend):
    check_backend(backend)


def test_numpy_backend_conforms_when_every_kernel_is_multithreaded(monkeypatch):
    monkeypatch.setattr(_threads, "MIN_WORK_PER_THREAD", 1)
    monkeypatch.setattr("preval_numpy._backend.resolve_thread_count", lambda _: 3)
    monkeypatch.setattr(NumpyBackend, "leaf_order", 32)
    check_backend("numpy")


def test_backend_that_only_sets_xp_matches_the_default():
    X, y, *_ = make_shaped("wide")
    assert_same_model(PreVal(backend=MinimalBackend()).fit(X, y), PreVal().fit(X, y), X)


def test_check_backend_reports_the_failing_kernel():
    class WrongNormsBackend(MinimalBackend):
        def squared_norms(self, A):
            return 1.01 * super().squared_norms(A)

    with pytest.raises(AssertionError, match=r"squared_norms \(float32") as failure:
        check_backend(WrongNormsBackend())
    assert "add_gram" not in str(failure.value)


class IgnoresMemoryOrder(MinimalBackend):
    def softmax_residuals(self, logits, targets):
        return super().softmax_residuals(np.ascontiguousarray(logits), targets)


class IgnoresWeightStride(MinimalBackend):
    def class_sums(self, Z, labels, weights, k):
        if Z.flags.c_contiguous and weights.strides[0] > weights.itemsize:
            weights = np.lib.stride_tricks.as_strided(weights, strides=[weights.itemsize])
        return super().class_sums(Z, labels, weights, k)


class WritesOutsideView(MinimalBackend):
    def softmax_residuals(self, logits, targets):
        if logits.base is not None and logits.base.size > logits.size:
            logits.base[-1, -1] = 0
        return super().softmax_residuals(logits, targets)


@pytest.mark.parametrize(
    ("backend_class", "message"),
    [
        (IgnoresMemoryOrder, "softmax_residuals .*every array in Fortran order"),
        (IgnoresWeightStride, "class_sums .*array 3 strided"),
        (WritesOutsideView, "softmax_residuals .*wrote outside a view"),
    ],
)
def test_check_backend_reports_the_failing_layout(backend_class, message):
    with pytest.raises(AssertionError, match=message):
        check_backend(backend_class())


@pytest.fixture
def skip_numerical_checks(monkeypatch):
    monkeypatch.setattr(testing, "_generate_kernel_checks", tuple)
    monkeypatch.setattr(testing, "_generate_fit_checks", tuple)


@pytest.mark.usefixtures("skip_numerical_checks")
@pytest.mark.parametrize("decorator", [lambda method: method, staticmethod, classmethod])
@pytest.mark.parametrize(
    ("name", "closest"),
    [("squared_norm", "squared_norms"), ("summarise", "summarize"), ("invertLeaf", "invert_leaf")],
)
def test_check_backend_reports_a_misspelled_override(decorator, name, closest):
    backend_class = type("Plugin", (MinimalBackend,), {name: decorator(lambda *_: None)})
    with pytest.raises(AssertionError, match=f"Plugin.{name}: .* closest member is '{closest}'"):
        check_backend(backend_class())


@pytest.mark.usefixtures("skip_numerical_checks")
def test_check_backend_reports_unknown_methods_of_every_plugin_class_once():
    class Mixin:
        def add_grams(self): ...

    class Parent(NumpyBackend):
        def xyz(self): ...

    class Activated(Parent):
        def multipy(self): ...

    class Plugin(Mixin, Parent):
        def activate(self, X, n_jobs):
            return nullcontext(Activated())

    with pytest.raises(AssertionError) as failure:
        check_backend(Plugin())
    reported = [line.partition(":")[0] for line in str(failure.value).splitlines()[1:]]
    assert reported == ["Mixin.add_grams", "Parent.xyz", "Activated.multipy"]


@pytest.mark.usefixtures("skip_numerical_checks")
def test_check_backend_allows_overrides_private_methods_and_attributes():
    class Plugin(MinimalBackend):
        stream_count = 2
        accumulator_type = np.float64

        @property
        def device_name(self): ...

        def invert_leaf(self, M): ...

        def _synchronize(self): ...

    check_backend(Plugin())


def test_array_backend_defines_every_protocol_member():
    members = {*Backend.__annotations__, *vars(Backend)}
    assert {name for name in members if not name.startswith("_")} <= set(dir(ArrayBackend))


@pytest.mark.parametrize(
    ("backend", "error", "message"),
    [
        ("jax", ValueError, "Available: cupy, numpy"),
        (ArrayBackend(), TypeError, "lacks xp\\."),
        (object(), TypeError, "lacks block_bytes.*xp.*add_gram"),
        (MinimalBackend, TypeError, r"try MinimalBackend\(\)"),
    ],
)
def test_invalid_backend_raises_descriptive_error(backend, error, message):
    with pytest.raises(error, match=message):
        PreVal(backend=backend).fit(*make_shaped("tall")[:2])


def test_available_backends_includes_built_in_names():
    assert {"numpy", "cupy"} <= set(available_backends())


PLUGIN_PYPROJECT = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"
[project]
name = "toy"
version = "1"
[project.entry-points."preval.backends"]
toy = "toy:Toy"
broken = "toy.missing:Broken"
"""
PLUGIN_SOURCE = """
import numpy
from preval.backend import ArrayBackend
class Toy(ArrayBackend):
    xp, grams = numpy, []
    def add_gram(self, *arguments):
        self.grams.append(super().add_gram(*arguments))
"""
PLUGIN_CLIENT_SOURCE = """
import sys
from preval import PreVal
from preval.backend import available_backends
from preval.testing import check_backend
print(available_backends(), "toy" in sys.modules)
try:
    PreVal(backend="broken").fit([[0], [1]], [0, 1])
except ImportError as error:
    print("'broken' (toy.missing:Broken) failed" in str(error))
print(PreVal(backend="toy").fit([[0], [1], [5], [6]], [*"aabb"]).predict([[7]]))
print(len(sys.modules["toy"].Toy.grams) > 0, check_backend("toy"))
"""


def test_installed_plugin_loads_lazily_despite_a_broken_entry_point(tmp_path):
    pytest.importorskip("hatchling")
    (tmp_path / "toy").mkdir()
    (tmp_path / "toy/__init__.py").write_text(PLUGIN_SOURCE)
    (tmp_path / "pyproject.toml").write_text(PLUGIN_PYPROJECT)
    install = "-m pip install -q --no-index --no-deps --no-build-isolation --target site ."
    subprocess.run([sys.executable, *install.split()], cwd=tmp_path, check=True)
    assert run_python(PLUGIN_CLIENT_SOURCE, path=[tmp_path / "site"]).splitlines() == [
        "['broken', 'cupy', 'numpy', 'toy'] False",
        "True",
        "['b']",
        "True None",
    ]
