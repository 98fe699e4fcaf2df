"""Integration with host programs: threads, processes, imports and pickling."""

import copy
import inspect
import os
import pickle
import re
import shutil

import numpy as np
import pytest

import preval
from preval import PreVal
from preval._estimators.storage import FORMAT
from tests.support import ROOT, assert_same_model, make_gaussian, run_python

SETUP = """
import numpy as np
from preval import PreVal
from tests.support import make_gaussian
def fit_coef(seed):
    shape = [(8000, 150), (200, 5000)][seed % 2]
    X, y, *_ = make_gaussian(*shape, 3, separation=5, seed=seed, n_test=1)
    return PreVal().fit(X, y).coef_
"""


@pytest.mark.parametrize("layer", ["default", "workqueue"])
def test_concurrent_fits_match_sequential_fits(layer):
    code = """
from concurrent.futures import ThreadPoolExecutor
concurrent_coefs = list(ThreadPoolExecutor(4).map(fit_coef, range(8)))
print(all(np.array_equal(coef, fit_coef(seed)) for seed, coef in enumerate(concurrent_coefs)))
"""
    assert run_python(SETUP + code, NUMBA_THREADING_LAYER=layer) == "True"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_fit_then_fork_then_fit():
    code = """
import multiprocessing
first = fit_coef(0)
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(all(np.allclose(first, coef) for coef in pool.map_async(fit_coef, [0, 0]).get(120)))
"""
    assert run_python(SETUP + code) == "True"


def test_joblib_workers_do_not_oversubscribe():
    pytest.importorskip("joblib")
    code = """
import joblib
def run_job(seed):
    from preval_numpy._threads import resolve_thread_count
    return fit_coef(seed).shape[0], resolve_thread_count(None)
jobs = max(joblib.cpu_count(), 2)
print(set(joblib.Parallel(jobs)(joblib.delayed(run_job)(seed) for seed in range(2))))
"""
    assert run_python(SETUP + code) == "{(3, 1)}"


def test_thread_limits_are_read_when_backend_loads():
    code = """
import os
os.environ.update(NUMBA_NUM_THREADS="8", OMP_NUM_THREADS="3")
from preval_numpy import _threads
_threads.get_blas_thread_counts = list
os.environ["OMP_NUM_THREADS"] = "1"
print([_threads.resolve_thread_count(n_jobs) for n_jobs in (None, 5, -1, -2)])
"""
    assert run_python(code) == "[3, 5, 8, 7]"


def test_n_jobs_changes_only_thread_count(monkeypatch):
    from preval_numpy._threads import ThreadPool

    X, y, *_ = make_gaussian(20_000, 100, 3)
    counts = []
    monkeypatch.setattr(
        "preval_numpy._backend.ThreadPool",
        lambda n, **options: counts.append(n) or ThreadPool(n, **options),
    )
    assert_same_model(PreVal(n_jobs=1).fit(X, y), PreVal(n_jobs=5).fit(X, y), X, 1e-4)
    assert counts == [1, 5]


def test_no_writable_cache_directory(tmp_path):
    package = shutil.copytree(
        ROOT / "backends/preval_numpy", tmp_path / "preval_numpy", ignore=lambda *_: ["__pycache__"]
    )
    blocked = package / "__pycache__"
    for path in (blocked, package / "_tiles/__pycache__"):
        path.touch()  # a regular file blocks mkdir even for root
    code = """
import preval, preval_numpy
print(preval_numpy.__file__, preval.PreVal().fit([[0], [1], [5], [6]], [0, 0, 1, 1]).predict([[7]]))
"""
    homes = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked))
    assert run_python(code, path=[tmp_path], **homes) == f"{package / '__init__.py'} [1]"
    assert not list(tmp_path.rglob("*.nb?"))


def test_fit_leaves_global_state_unchanged():
    pytest.importorskip("threadpoolctl")
    code = """
import os, random, threading, warnings, numba, scipy.linalg, scipy.special, threadpoolctl
def get_state():
    limits = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
    return repr((limits, warnings.filters, np.geterr(), np.random.get_state(), random.getstate(),
                 threading.active_count(), dict(os.environ)))
before = get_state()
fit_coef(0), fit_coef(1)
print(get_state() == before)
"""
    assert run_python(SETUP + code) == "True"


def test_fit_and_predict_under_strict_errstate():
    X, y, X_test, _ = make_gaussian(3000, 120, 3, separation=30)
    with np.errstate(all="raise"):
        assert PreVal().fit(X, y).predict_proba(1e3 * X_test).max() == 1


def test_dependencies_are_imported_lazily():
    code = """
import sys
def list_imported():
    return sorted({"numba", "scipy", "sklearn", "cupy", "pandas", "dask"} & set(sys.modules))
from preval import PreVal
print(list_imported())
PreVal().fit([[0], [1], [5], [6]], [0, 0, 1, 1]).predict([[7]])
print(list_imported())
"""
    assert run_python(code).splitlines() == ["[]", "['numba', 'scipy']"]


def test_core_imports_no_accelerator():
    source = "\n".join(path.read_text() for path in (ROOT / "preval").rglob("*.py"))
    assert not re.findall(r"(?:import|from) (?:numba|cupy|preval_numpy|preval_cupy)", source)


def test_public_names():
    assert preval.__all__ == ["NotFittedError", "PaperPreVal", "PreVal", "fit_many", "load"]


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_stored_models_load_with_only_numpy(version):
    code = f"""
import pickle, sys
sys.modules.update(dict.fromkeys(["numba", "scipy", "sklearn", "pandas"]))
import numpy as np
with open("tests/data/format_{version}.pickle", "rb") as file:
    stored = pickle.load(file)
for model, X, proba, attributes in stored:
    np.testing.assert_allclose(model.predict_proba(X), proba, atol=1e-12)
    np.testing.assert_equal({{name: getattr(model, name) for name in attributes}}, attributes)
print([repr(model) for model, *_ in stored])
"""
    options = (
        "refine=False, " * (version < 2)
        + "missing='error', " * (version < 4)
        + "class_weight='balanced'"
    )
    assert run_python(code, cwd=ROOT) == f"""["PreVal({options})", 'PaperPreVal()']"""


def test_format_1_model_reports_no_refinement():
    model, *_ = pickle.loads((ROOT / "tests/data/format_1.pickle").read_bytes())[0]
    assert (model.refine, model.logistic_share_, model.solver_) == (False, 0, "gram")


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_stored_model_has_all_current_attributes(version):
    stored = pickle.loads((ROOT / f"tests/data/format_{version}.pickle").read_bytes())
    for model, X, *_ in stored:
        assert set(vars(type(model)().fit(X, np.arange(len(X)) % 2))) <= set(dir(model))


def test_pickle_references_no_private_module():
    X, y, *_ = make_gaussian(60, 5)
    for model in (PreVal(class_weight="balanced"), preval.PaperPreVal()):
        stored = pickle.dumps(model.fit(X, y))
        assert b"preval._" not in stored
        for restored in (pickle.loads(stored), copy.copy(model), copy.deepcopy(model)):
            assert type(restored) is type(model)
            np.testing.assert_equal(vars(restored), vars(model))


class Subclass(PreVal):
    def __init__(self, required):
        super().__init__()


def test_pickle_preserves_user_subclass():
    assert type(pickle.loads(pickle.dumps(Subclass(1)))) is Subclass


def test_inspect_finds_estimator_source():
    assert "def fit_batches" in inspect.getsource(PreVal)
    assert "def fit" in inspect.getsource(preval.PaperPreVal)


def test_newer_format_is_rejected(monkeypatch):
    with monkeypatch.context() as future:
        future.setattr("preval._estimators.storage.FORMAT", FORMAT + 1)
        stored = pickle.dumps(PreVal())
    with pytest.raises(ValueError, match=f"format {FORMAT + 1}.*Upgrade"):
        pickle.loads(stored)


def test_model_retains_no_training_rows():
    X, y, *_ = make_gaussian(300, 2000)
    assert len(pickle.dumps(PreVal().fit(X, y))) < X.nbytes / 50
