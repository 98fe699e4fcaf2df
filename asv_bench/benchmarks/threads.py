"""How much of a fit can run in parallel, on a machine that need not have the cores.

The chunks that the thread pool would distribute run one after another, and each is timed.
"""

import time
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from pkgutil import resolve_name
from unittest.mock import patch

from threadpoolctl import threadpool_limits

from preval import PreVal

from .data import SHAPES, generate_named_data, generate_skewed_data

STAGES = {
    "Statistics": "preval._problem.reading.compute_statistics",
    "Gram matrix": "preval._fit.method.build_system",
    "λ search": "preval._fit.method.select_all_penalties",
    "Held-out scores": "preval._fit.ridge.finish_ridge",
    "Calibration": "preval._fit.method.calibrate_ridge",
    "Candidates": "preval._fit.method.stack_candidates",
}
LONG_FITS = ["wide-large", "tall", "long table", "activations"]


@dataclass
class StageTimes:
    total: float = 0.0
    parallel: float = 0.0
    divided: float = 0.0
    """The parallel time, with each call's divided by its number of chunks."""

    @property
    def serial(self):
        return self.total - self.parallel

    @property
    def thread_count(self):
        return self.parallel / self.divided if self.divided else 1.0


def generate_long_fit(name):
    return (generate_named_data if name in SHAPES else generate_skewed_data)(name)[:2]


def profile_stages(X, y, n_jobs):
    """Return the times of each stage, and of the whole fit under "Fit"."""
    times, running = defaultdict(StageTimes), []

    def time_stage(name, function):
        def run_stage(*arguments):
            running.append(times[name])
            start = time.perf_counter()
            result = function(*arguments)
            running.pop().total += time.perf_counter() - start
            return result

        return run_stage

    def run_chunks(pool, task, chunks):
        pool._state.is_in_task, start = True, time.perf_counter()
        results = [task(*chunk) for chunk in chunks]
        pool._state.is_in_task, seconds = False, time.perf_counter() - start
        for stage in running:
            stage.parallel += seconds
            stage.divided += seconds / len(chunks)
        return results

    with ExitStack() as stack:
        stack.enter_context(threadpool_limits(1))
        stack.enter_context(patch("preval_numpy._threads.ThreadPool._run_chunks", run_chunks))
        for name, target in STAGES.items():
            stack.enter_context(patch(target, time_stage(name, resolve_name(target))))
        time_stage("Fit", PreVal(n_jobs=n_jobs).fit)(X, y)
    return times


class Parallelism:
    params = (["tall", "activations"], [16, 64])
    param_names = ("shape", "n_jobs")

    def setup(self, shape, n_jobs):
        X, y = generate_long_fit(shape)
        PreVal().fit(X, y)
        try:
            self.times = profile_stages(X, y, n_jobs)["Fit"]
        except (AttributeError, ImportError) as error:  # a commit with other stages
            raise NotImplementedError(error) from None

    def track_serial_fraction(self, *_):
        return self.times.serial / self.times.total

    def track_inverse_thread_count(self, *_):
        return 1 / self.times.thread_count
