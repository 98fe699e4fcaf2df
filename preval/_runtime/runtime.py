"""The resources that one fit holds."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from preval._inputs.options import Options
from preval._runtime.memory import Memory, limit_block_bytes
from preval._runtime.progress import Progress
from preval._utils.arrays import is_gpu_sparse, is_on_gpu
from preval.backend import Backend, get_backend


class Runtime(NamedTuple):
    backend: Backend
    memory: Memory
    progress: Progress


@contextmanager
def open_runtime(options: Options, X: Any) -> Iterator[Runtime]:
    """Acquire the threads or the device for X and ``options``, for the duration of the fit."""
    requested_backend = options.backend
    if isinstance(requested_backend, str) and requested_backend == "auto":
        requested_backend = "cupy" if is_on_gpu(X) or is_gpu_sparse(X) else "numpy"
    progress = Progress(options.verbose)
    limited_backend = limit_block_bytes(get_backend(requested_backend), options.max_memory)
    with limited_backend.activate(X, options.n_jobs) as backend, np.errstate(under="ignore"):
        yield Runtime(
            backend, Memory(backend, options.max_memory, options.solver == "gram"), progress
        )
    if not options.is_refit:
        progress.emit_warnings()
