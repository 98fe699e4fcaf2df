"""Memory budgeting, progress reporting and interruption."""

import os
import sys

import numpy as np
import pytest

from preval import PreVal
from preval._runtime.host_memory import get_available_host_bytes
from tests.support import (
    assert_same_model,
    compute_log_loss,
    make_gaussian,
    measure_peak_bytes,
    run_python,
)

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.mark.parametrize(("shape", "k"), [((1_000_000, 1), 2), ((5000, 256), 500)])
def test_peak_memory_is_proportional_to_score_count(shape, k):
    X, y, *_ = make_gaussian(*shape, k, separation=5, n_test=1)
    assert (
        measure_peak_bytes(lambda: PreVal().fit(X, y))
        < shape[0] * (128 + 24 * k) + 300 * k * k + 2e7
    )


@pytest.mark.parametrize(
    ("shape", "k", "max_memory"),
    [
        ((100_000, 50), 3, 3e7),
        ((900, 9000), 4, 2.5e7),
        ((12_000, 900), 2, 9e7),
        ((60_000, 20), 60, 3e7),
    ],
)
@pytest.mark.parametrize("is_grouped", [False, True])
def test_max_memory_bounds_peak_memory(shape, k, max_memory, is_grouped):
    X, y, X_test, y_test = make_gaussian(*shape, k, separation=5)
    model, groups = PreVal(max_memory=max_memory), np.arange(len(y)) // 5 if is_grouped else None
    assert measure_peak_bytes(lambda: model.fit(X, y, groups=groups)) < max_memory
    unlimited = PreVal().fit(X, y, groups=groups)
    assert compute_log_loss(model, X_test, y_test) == pytest.approx(
        compute_log_loss(unlimited, X_test, y_test), abs=0.02
    )


@pytest.mark.parametrize("input_kind", ["array", "batches"])
def test_scores_exceeding_max_memory_are_sampled(backend, input_kind):
    X, y, *_ = make_gaussian(60_000, 30, 40, separation=5)
    model, unlimited = PreVal(backend=backend, max_memory=2.5e7), PreVal().fit(X, y)
    model.fit(X, y) if input_kind == "array" else model.fit_batches([(X, y)])
    rows = model.loo_rows_
    assert 3000 < len(rows) == len(model.loo_proba_) < 30_000
    np.testing.assert_array_equal(model.loo_labels_, y[rows])
    assert np.ptp(np.bincount(y[rows])) <= 2
    assert np.abs(model.loo_proba_ - unlimited.loo_proba_[rows]).mean() < 0.003
    assert model.loo_log_loss_ == pytest.approx(unlimited.loo_log_loss_, abs=0.03)


def test_insufficient_max_memory_raises_memory_error():
    X, y, *_ = make_gaussian(2000, 2000, n_test=1)
    message = r"needs [\d,]+ bytes.* but 10,000,000 bytes.*raise max_memory"
    with pytest.raises(MemoryError, match=message):
        PreVal(max_memory=1e7).fit(X, y)
    with pytest.raises(MemoryError, match=message):
        PreVal(max_memory=1e7).fit_batches([(X, y)])


@linux_only
@pytest.mark.parametrize("solver", ["gram", "auto"])
def test_oversized_fit_raises_memory_error_under_rlimits(solver):
    code = f"""
import resource
import numpy as np
from preval import PreVal
resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
try:
    X = np.broadcast_to(np.float32(1), (400_000, 300_000))
    PreVal(solver="{solver}").fit(X, np.arange(400_000) % 2)
except MemoryError as error:
    print(error)
"""
    message = run_python(code, OPENBLAS_NUM_THREADS="1")
    assert all(part in message for part in ("needs 72", "are available", "fewer features"))


@linux_only
@pytest.mark.parametrize(
    ("cgroups", "files", "expected"),
    [
        ("0::/", {"memory.max": "max", "memory.stat": "anon 5"}, 1_024_000),
        ("0::/", {"memory.max": "9000", "memory.stat": "anon 2000\nfile 6000"}, 7000),
        ("0::/", {"memory.max": "9000"}, 9000),
        ("0::/job/step", {"job/memory.max": "9000", "job/memory.stat": "anon 1000"}, 8000),
        (
            "4:memory:/host",
            {"memory/memory.limit_in_bytes": "600", "memory/memory.stat": "total_rss 100"},
            500,
        ),
    ],
)
def test_available_memory_respects_cgroup_limit(tmp_path, cgroups, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files |= {"proc/meminfo": "MemAvailable: 1000 kB", "proc/self/cgroup": cgroups}
    files["proc/self/status"] = "VmSize: 1 kB"
    assert get_available_host_bytes(write_files(tmp_path, files)) == expected


@linux_only
@pytest.mark.parametrize(
    "files",
    [
        {},
        {"proc/meminfo": "MemTotal: 9000 kB\nMemFree: 1 kB", "proc/self/status": "Name: python"},
        {"proc/meminfo": "MemAvailable:", "proc/self/status": "", "proc/self/cgroup": "none"},
        {"proc/meminfo/x": "", "proc/self/status/x": "", "proc/self/cgroup/x": ""},
    ],
    ids=["no files", "lines missing", "malformed", "unreadable"],
)
def test_incomplete_proc_files_fall_back_to_known_limits(tmp_path, monkeypatch, files):
    root = write_files(tmp_path, files)
    monkeypatch.setattr("resource.getrlimit", lambda _: (1 << 60, 1 << 60))
    assert get_available_host_bytes(root) == os.sysconf("SC_PHYS_PAGES") * os.sysconf(
        "SC_PAGE_SIZE"
    )
    monkeypatch.setattr("resource.getrlimit", lambda _: (5000, 5000))
    assert get_available_host_bytes(root) == 5000


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def test_progress_is_shown_only_if_verbose(capfd):
    pytest.importorskip("tqdm")
    X, y, *_ = make_gaussian(7000, 10, 3)
    silent = PreVal().fit(X, y)
    assert capfd.readouterr() == ("", "")
    assert_same_model(PreVal(verbose=True).fit(X, y), silent, X, 0)
    out, err = capfd.readouterr()
    assert not out
    for stage in (
        "moments: 100%",
        "Gram matrix: 100%",
        "λ search",
        "held-out scores",
        "calibration",
    ):
        assert stage in err


def test_verbose_without_tqdm_raises_import_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "tqdm", None)
    with pytest.raises(ImportError, match="pip install tqdm"):
        PreVal(verbose=True).fit([[0], [1]], [0, 1])


@linux_only
def test_sigint_interrupts_long_fit():
    code = """
import os, resource, signal, threading
import numpy as np
from preval import PreVal
values = np.random.default_rng(0).random(3_005_000, "f4")
X, y = np.lib.stride_tricks.sliding_window_view(values, 5000), np.arange(3_000_001) % 2
PreVal().fit(X[:7000, :100], y[:7000])
resource.setrlimit(resource.RLIMIT_CPU, (90, 90))
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    PreVal().fit(X, y)
except KeyboardInterrupt:
    print([thread.name for thread in threading.enumerate() if "preval" in thread.name])
"""
    assert run_python(code) == "[]"
