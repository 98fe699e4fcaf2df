"""Transfer large arrays through pinned staging buffers, which several threads copy to or from.

A single-threaded copy reaches a fraction of the PCIe bandwidth, and CuPy would pin the whole array.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from preval._utils.arrays import split_range
from preval._utils.types import Device, Host

_MIN_BYTES_PER_THREAD = 4 << 20  # a smaller copy does not justify starting a thread
_MAX_THREAD_COUNT = 8  # about enough to saturate the PCIe bandwidth


class TransferLimits(NamedTuple):
    chunk_bytes: int
    n_jobs: int | None


def upload(cupy: Any, array: Host, dtype: np.dtype[Any], limits: TransferLimits) -> Device:
    """Copy ``array`` to the GPU, staging each chunk while the GPU runs earlier work."""
    if array.nbytes <= min(2 * _MIN_BYTES_PER_THREAD, limits.chunk_bytes):
        return cupy.asarray(array.astype(dtype, copy=False))
    if array.ndim == 2 and 0 < array.strides[0] < array.strides[1]:
        return upload(cupy, array.T, dtype, limits).T
    import cupyx

    def upload_chunk(chunk: Host) -> Device:
        pinned = cupyx.empty_pinned(chunk.shape, dtype)
        _copy_parallel(pinned, chunk, limits.n_jobs)
        cupy.cuda.get_current_stream().synchronize()  # bounds the pinned memory in use
        return cupy.asarray(pinned)

    chunks = _split_rows(array, limits.chunk_bytes)
    if len(chunks) == 1:
        return upload_chunk(array)
    result = cupy.empty(array.shape, dtype)
    for rows in chunks:
        result[rows] = upload_chunk(array[rows])
    return result


def download(cupy: Any, array: Device, limits: TransferLimits) -> Host:
    if array.nbytes <= min(2 * _MIN_BYTES_PER_THREAD, limits.chunk_bytes):
        return np.asarray(cupy.asnumpy(array))
    import cupyx

    result = np.empty(array.shape, array.dtype)
    for rows in _split_rows(array, limits.chunk_bytes):
        pinned = cupyx.empty_pinned(result[rows].shape, array.dtype)
        _copy_parallel(result[rows], cupy.asnumpy(array[rows], out=pinned), limits.n_jobs)
    return result


def _split_rows(array: Any, chunk_bytes: int) -> list[slice]:
    return list(split_range(len(array), chunk_bytes * len(array) // array.nbytes))


def _copy_parallel(target: Host, source: Host, n_jobs: int | None) -> None:

    from preval_numpy._threads import resolve_thread_count  # deferred because it imports Numba

    worker_count = max(
        min(
            resolve_thread_count(n_jobs), _MAX_THREAD_COUNT, source.nbytes // _MIN_BYTES_PER_THREAD
        ),
        1,
    )
    chunks = split_range(len(source), -(-len(source) // worker_count))
    with ThreadPoolExecutor(worker_count, "preval") as pool:
        list(pool.map(lambda rows: np.copyto(target[rows], source[rows]), chunks))
