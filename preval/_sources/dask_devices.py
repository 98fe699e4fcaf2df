"""Assign a separate GPU to each Dask worker.

An array is allocated on the device that is current when it is unpickled. Tasks and results are
therefore sent as bytes, and deserialized only after the worker has acquired its device.
"""

import os
import socket
import sys
from collections import Counter
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from cloudpickle import dumps as pack
from cloudpickle import loads as unpack
from dask.base import get_scheduler

from preval._sources.arrays import ArraySource
from preval.backend import Backend

__all__ = ["Devices", "pack", "unpack"]


class Devices(NamedTuple):
    backend: Backend
    worker_ranks: dict[str, int]
    """For each worker address, its rank among the workers that see the same devices."""

    @classmethod
    def from_backend(cls, backend: Backend) -> "Devices":
        client = getattr(get_scheduler(), "__self__", None)  # bound only for a cluster
        device_keys: dict[str, str] = {} if client is None else client.run(_get_device_key)
        worker_counts: Counter[str] = Counter()
        worker_ranks = {}
        for address, device_key in sorted(device_keys.items()):
            worker_ranks[address] = worker_counts[device_key]
            worker_counts[device_key] += 1
        return cls(backend, worker_ranks)

    def run(self, task: bytes, chunk: ArraySource, argument: bytes) -> bytes:
        with self._acquire_device(chunk.X):
            return bytes(pack(unpack(task)(chunk, unpack(argument))))

    def merge(self, merge: Any, left: bytes, right: bytes) -> bytes:
        with self._acquire_device(None):
            return bytes(pack(merge(unpack(left), unpack(right))))

    def _acquire_device(self, block: Any) -> AbstractContextManager[Any]:
        address = sys.modules["distributed"].get_worker().address if self.worker_ranks else ""
        return self.backend.on_worker(block, self.worker_ranks.get(address))


def _get_device_key() -> str:
    return f"{socket.gethostname()} {os.environ.get('CUDA_VISIBLE_DEVICES')}"
