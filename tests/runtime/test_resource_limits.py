"""Limits on memory and threads that a container, the environment or threadpoolctl sets."""

import math
import runpy
import sys

import pytest

from preval import PreVal
from preval._runtime.host_memory import get_available_host_bytes
from preval_numpy import _threads
from tests.support import make_gaussian


def create_root(root, cgroups, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": cgroups}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups exist only on Linux")
@pytest.mark.parametrize(
    ("cgroups", "files"),
    [
        (
            "0::/pod",
            {"pod/memory.max": "8000", "pod/memory.stat": "anon 500\nfile 7000\nshmem 6000"},
        ),
        (
            "7:memory:/pod",
            {
                "memory/memory.limit_in_bytes": "8000",
                "memory/memory.stat": "shmem 1\ntotal_cache 7000\ntotal_rss 500\ntotal_shmem 6000",
            },
        ),
    ],
    ids=["v2", "v1"],
)
def test_shared_memory_is_not_free_but_the_page_cache_is(tmp_path, cgroups, files):
    assert get_available_host_bytes(create_root(tmp_path, cgroups, files)) == 1500


@pytest.mark.parametrize(
    ("cgroups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000\n"}, 2.5),
        ("0::/", {"cpu.max": "max 100000\n"}, math.inf),
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "400000 100000"}, 0.5),
        ("3:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": "300", "cpu/cpu.cfs_period_us": "100"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, math.inf),
        ("3:cpuset:/", {"cpu/cpu.cfs_quota_us": "3", "cpu/cpu.cfs_period_us": "1"}, math.inf),
        ("malformed", {}, math.inf),
    ],
)
def test_cpu_quota_is_the_smallest_in_the_hierarchy(tmp_path, cgroups, files, expected):
    assert _threads.read_cpu_quota(create_root(tmp_path, cgroups, files)) == expected


@pytest.mark.parametrize(
    ("quota", "environment", "expected"),
    [
        (math.inf, {}, [16, 16, 5]),
        (2.5, {}, [3, 3, 5]),
        (0.2, {}, [1, 1, 5]),
        (2.5, {"NUMBA_NUM_THREADS": "16"}, [16, 16, 5]),
        (math.inf, {"OMP_NUM_THREADS": "1,1"}, [1, 16, 5]),
        (math.inf, {"OMP_NUM_THREADS": " 6 , 2"}, [6, 16, 5]),
        (math.inf, {"OMP_NUM_THREADS": "many"}, [16, 16, 5]),
    ],
)
def test_thread_count_obeys_the_quota_and_environment(quota, environment, expected, monkeypatch):
    monkeypatch.setattr("numba.config.NUMBA_NUM_THREADS", 16)
    monkeypatch.setattr("os.environ", environment)
    resolve_thread_count = runpy.run_path(_threads.__file__)["resolve_thread_count"]
    resolve_thread_count.__globals__["read_cpu_quota"] = lambda: quota
    resolve_thread_count.__globals__["get_blas_thread_counts"] = list
    assert [resolve_thread_count(n_jobs) for n_jobs in (None, -1, 5)] == expected


def test_each_fit_obeys_the_current_threadpool_limits(monkeypatch):
    threadpoolctl, counts = pytest.importorskip("threadpoolctl", "3.0"), []
    X, y, *_ = make_gaussian(50, 4)
    PreVal().fit(X, y)
    if not threadpoolctl.ThreadpoolController().select(user_api="blas").info():
        pytest.skip("threadpoolctl cannot control this BLAS")
    monkeypatch.setattr(_threads, "_count_cpus", lambda: 16)
    monkeypatch.setattr(_threads, "_OMP_LIMIT", "")
    monkeypatch.setattr(
        "preval_numpy._backend.ThreadPool",
        lambda count, **_: counts.append(count) or _threads.ThreadPool(),
    )
    for limit, n_jobs in ((1, None), (2, None), (1, 4)):
        with threadpoolctl.threadpool_limits(limit):
            PreVal(n_jobs=n_jobs).fit(X, y)
    assert counts == [1, 2, 4]
