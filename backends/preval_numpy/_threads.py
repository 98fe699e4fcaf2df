"""A thread pool per fit. Numba's ``parallel=True`` is neither fork-safe nor thread-safe."""

import math
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

import numba
import numpy as np

from preval._utils.cgroups import iterate_cgroups
from preval_numpy._blas_threads import (
    find_blas_libraries,
    get_blas_thread_counts,
    limit_blas_threads,
)

Result = TypeVar("Result")

MIN_WORK_PER_THREAD = 400_000  # elements; comparable to the cost of waking a thread
# By controller, for cgroup v2 and v1: the files that hold the quota and its period.
_QUOTA_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}
# Read once, as BLAS does: starting a local Dask cluster later sets it to 1 in this process too.
# The first value of a list such as "4,2" is for the outermost level of parallelism.
_OMP_LIMIT = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()


def resolve_thread_count(n_jobs: int | None) -> int:
    """Resolve ``n_jobs``. None also obeys the limits that joblib, Dask and threadpoolctl set."""
    if n_jobs is not None:
        return n_jobs if n_jobs > 0 else max(_count_cpus() + 1 + n_jobs, 1)
    limits = [_count_cpus(), *([int(_OMP_LIMIT)] if _OMP_LIMIT.isdigit() else [])]
    return max(min(limits + get_blas_thread_counts()), 1)


def read_cpu_quota(root: Path = Path("/")) -> float:
    """Return the smallest CPU quota of this process's cgroups and their ancestors, in CPUs."""
    cgroups = iterate_cgroups(root, _QUOTA_FILES)
    quotas = (_read_quota_files(directory, _QUOTA_FILES[name]) for name, directory in cgroups)
    return min(quotas, default=math.inf)


def _read_quota_files(directory: Path, names: list[str]) -> float:
    try:
        quota, period = map(int, " ".join((directory / name).read_text() for name in names).split())
    except (OSError, ValueError):  # not mounted, or "max"
        return math.inf
    return quota / period if quota > 0 else math.inf


@cache
def _count_cpus() -> int:
    """Numba's default follows the affinity mask but not the quota. An explicit value is kept."""
    count: int = numba.config.NUMBA_NUM_THREADS
    return count if "NUMBA_NUM_THREADS" in os.environ else math.ceil(min(count, read_cpu_quota()))


class _ThreadState(threading.local):
    is_in_task = False


class ThreadPool:
    """Runs kernels and, if it ``controls_blas``, the panels of single-threaded BLAS products.

    BLAS's own threads spin long after a product, and would take the cores from the next kernel.
    """

    def __init__(self, count: int = 1, controls_blas: bool = False) -> None:
        self._count, self._controls_blas = count, controls_blas and bool(find_blas_libraries())
        self._pool: ThreadPoolExecutor | None = None  # a small fit never needs one
        self._lock = threading.Lock()  # Dask's own threads share this object
        self._state = _ThreadState()

    @property
    def count(self) -> int:
        """The threads that the caller can use. A task has only its own."""
        return 1 if self._state.is_in_task else self._count

    @property
    def blas_count(self) -> int:
        """The threads that can call BLAS at once."""
        return self.count if self._controls_blas else 1

    def map(
        self,
        task: Callable[[int, int], Result],
        item_count: int,
        item_cost: int,
        grain_size: int = 1,
    ) -> list[Result]:
        """Run ``task(start, stop)`` on chunks of ``range(item_count)``, and return the results.

        Each item costs ``item_cost`` elements. Chunks start at multiples of ``grain_size``.
        """
        chunk_count = item_count * item_cost // MIN_WORK_PER_THREAD
        if chunk_count < 2 or self.count < 2 or item_count <= grain_size:
            return [task(0, item_count)]
        grain_count = -(-item_count // grain_size)
        chunk_count = min(chunk_count, self.count, grain_count)
        bounds = [grain_count * index // chunk_count * grain_size for index in range(chunk_count)]
        return self._run_chunks(task, [*pairwise([*bounds, item_count])])

    def map_blas(
        self,
        task: Callable[[int, int], Result],
        item_count: int,
        item_cost: int,
        grain_size: int = 1,
    ) -> list[Result]:
        """Like ``map``, for a task that calls BLAS."""
        if self.blas_count < 2:
            return [task(0, item_count)]
        with limit_blas_threads(1):
            return self.map(task, item_count, item_cost, grain_size)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)

    def _run_chunks(
        self, task: Callable[[int, int], Result], chunks: list[tuple[int, int]]
    ) -> list[Result]:
        with self._lock:
            pool = self._pool = self._pool or ThreadPoolExecutor(self._count - 1, "preval")
        error_settings = np.geterr()  # which other threads do not inherit

        def run_chunk(start: int, stop: int) -> Result:
            self._state.is_in_task = True
            try:
                with np.errstate(**error_settings):
                    return task(start, stop)
            finally:
                self._state.is_in_task = False

        # A cancelled item stays queued until a worker wakes, and must not retain its arrays.
        weak_task = weakref.proxy(run_chunk)
        futures = [pool.submit(weak_task, *chunk) for chunk in chunks[1:]]
        results = [run_chunk(*chunks[0])]
        for chunk, future in zip(chunks[1:], futures, strict=True):  # run unstarted chunks here
            results.append(run_chunk(*chunk) if future.cancel() else future.result())
        return results
