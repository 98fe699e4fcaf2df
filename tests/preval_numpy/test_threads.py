import threading
import weakref

import numpy as np

from preval_numpy._threads import ThreadPool


def test_cancelled_task_does_not_retain_its_arrays():
    """On a busy machine, each such task would add a block of X to the peak memory."""
    threads, release = ThreadPool(2), threading.Event()
    threads.map(lambda start, stop: None, 2, 10**6)
    threads._pool.submit(release.wait)

    def run_task():
        block = np.ones(10)
        assert threads.map(lambda start, stop: block[start:stop].sum(), 10, 10**6) == [5, 5]
        return weakref.ref(block)

    try:
        assert run_task()() is None
    finally:
        release.set()
        threads.close()
