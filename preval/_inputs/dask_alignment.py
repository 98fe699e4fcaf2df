"""Give Dask collections one row order.

A shuffle concatenates rows in order of arrival, and Dask optimizes each collection into a graph of
its own. So X and y of one merged frame differ in row order, and so do two passes over X.
"""

import pickle
import re
import shutil
import tempfile
import weakref
from itertools import islice
from numbers import Real
from pathlib import Path
from typing import Any

import dask
import dask.array
import numpy as np
from dask.base import get_scheduler
from dask.delayed import Delayed
from dask.optimization import cull

from preval._inputs.labels import get_pandas_index
from preval._inputs.tables.dask import DaskTable
from preval._inputs.tables.signatures import compute_row_signatures, have_same_signatures
from preval._utils.arrays import is_dask, is_dask_collection, is_dask_frame, is_instance

# Task names of the disk and peer-to-peer shuffles, whose row order depends on timing.
_UNORDERED_SHUFFLE = re.compile(r"(shuffle-)?barrier-")
# These are deterministic, but their row order depends on the optimizer's partition count.
_ORDERED_SHUFFLE = re.compile(r"split-\w*shuffle-|inter-broadcastjoin-")


def align_collections(arguments: dict[str, Any]) -> dict[str, Any]:
    """Compute the collections once and together, unless their row order is reproducible."""
    row_aligned = [name for name, value in arguments.items() if not isinstance(value, Real | None)]
    collections = {name: value for name, value in arguments.items() if is_dask_collection(value)}
    graph, keys = _merge_graphs(collections)
    shuffles = {name: _find_tasks(graph, keys[name], _UNORDERED_SHUFFLE) for name in collections}
    unpaired = [
        name for name in row_aligned if shuffles.get(name, set()) != shuffles.get("X", set())
    ]
    is_reproducible = not any(map(_is_shuffle_task, graph))
    if is_reproducible and "X" in collections and (len(keys) > 1 or is_dask_frame(arguments["X"])):
        is_reproducible, unpaired = _probe_first_partition(graph, keys, collections, row_aligned)
    stored = {} if is_reproducible else _materialize(graph, keys)
    aligned = arguments | {
        name: _open_collection(collection, stored.get(name), name == "X")
        for name, collection in collections.items()
    }
    for name in unpaired:
        if not _is_paired_by_index(aligned["X"], aligned[name]):
            raise ValueError(
                f"The rows of X and {name} cannot be paired: they come from separate Dask "
                "computations, and a merge, sort, shuffle or random step can return rows in "
                "another order each time. Pass both as columns of one Dask DataFrame, or call "
                "persist() on the collection that they come from before selecting them."
            )
    return aligned


def _is_shuffle_task(key: Any) -> bool:
    return _matches_task_name(key, _UNORDERED_SHUFFLE) or _matches_task_name(key, _ORDERED_SHUFFLE)


def _matches_task_name(key: Any, pattern: re.Pattern[str]) -> bool:
    return pattern.match(str(key[0] if isinstance(key, tuple) else key)) is not None


def _merge_graphs(collections: dict[str, Any]) -> tuple[dict[Any, Any], dict[str, list[Any]]]:
    """Return one graph, and each collection's output keys. Unoptimized graphs share their tasks."""
    graph: dict[Any, Any] = {}
    keys = {}
    for name, collection in collections.items():
        partitions = collection.to_delayed(optimize_graph=False)
        partitions = partitions.ravel() if is_dask(collection) else partitions
        graph.update(partitions[0].dask)
        keys[name] = [partition.key for partition in partitions]
    return graph, keys


def _find_tasks(graph: dict[Any, Any], keys: list[Any], pattern: re.Pattern[str]) -> set[Any]:
    """Return the ancestors of ``keys`` whose names match ``pattern``."""
    matches = {key for key in graph if _matches_task_name(key, pattern)}
    return matches and matches.intersection(cull(graph, keys)[0])


def _probe_first_partition(
    graph: dict[Any, Any], keys: dict[str, list[Any]], collections: dict[str, Any], names: list[str]
) -> tuple[bool, list[str]]:
    """Compute the first partitions twice, since a user's function may also reorder rows.

    Return whether X's order was reproduced and, if not, the ``names`` no longer aligned with X.
    """
    tasks = {
        name: dask.delayed(compute_row_signatures)(Delayed(output_keys[0], graph))
        for name, output_keys in keys.items()
    }
    first, second = (dict(zip(tasks, dask.compute(*tasks.values()), strict=True)) for _ in range(2))
    if have_same_signatures(first["X"], second["X"]):
        return True, []

    def is_paired(name: str) -> bool:
        if is_dask_frame(collections["X"]) and is_dask_frame(collections.get(name)):
            return True
        if name not in collections or any(
            len(run[name]) != len(run["X"]) for run in (first, second)
        ):
            return False
        return have_same_signatures(
            *(run["X"][np.lexsort((run["X"], run[name]))] for run in (first, second))
        )

    return False, [name for name in names if name != "X" and not is_paired(name)]


def _materialize(graph: dict[Any, Any], keys: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """Compute all partitions in one run, and return delayed reads of the stored results."""
    partitions = [Delayed(key, graph) for output_keys in keys.values() for key in output_keys]
    if hasattr(get_scheduler(), "__self__"):  # a cluster, whose workers spill to local disk
        stored = dask.persist(*partitions)
    else:
        store = _PartitionStore()
        dask.compute(*map(dask.delayed(store.write), range(len(partitions)), partitions))
        stored = map(dask.delayed(store.read), range(len(partitions)))
    remaining = iter(stored)
    return {name: list(islice(remaining, len(output_keys))) for name, output_keys in keys.items()}


def _open_collection(collection: Any, partitions: list[Any] | None, is_features: bool) -> Any:
    """Return the collection, or its equivalent on the stored ``partitions``."""
    if is_features and is_instance(collection, "dask.dataframe", "DataFrame"):
        return DaskTable(collection, partitions, verify_order=True)
    if is_dask_frame(collection):  # into pandas, so that its index is checked against X's
        from dask.dataframe.dispatch import concat

        return concat(list(dask.compute(*partitions))) if partitions else collection.compute()
    if partitions is None:
        return collection
    # A filter after a shuffle changes the chunk sizes too.
    shapes = dask.compute(*(partition.shape for partition in partitions))
    chunks = np.empty(len(partitions), object)
    for index, (partition, shape) in enumerate(zip(partitions, shapes, strict=True)):
        chunks[index] = dask.array.from_delayed(partition, shape, meta=collection._meta)
    return dask.array.block(chunks.reshape(collection.numblocks).tolist())


class _PartitionStore:
    """A temporary directory of partitions, which is removed with the last graph that reads it."""

    def __init__(self) -> None:
        self._directory = Path(tempfile.mkdtemp(dir=dask.config.get("temporary-directory", None)))
        weakref.finalize(self, shutil.rmtree, self._directory, ignore_errors=True)

    def write(self, index: int, partition: Any) -> None:
        with (self._directory / str(index)).open("wb") as file:
            pickle.dump(partition, file, pickle.HIGHEST_PROTOCOL)

    def read(self, index: int) -> Any:
        with (self._directory / str(index)).open("rb") as file:
            return pickle.load(file)


def _is_paired_by_index(X: Any, vector: Any) -> bool:
    """Return whether X's index identifies its rows, and fixes their order or equals ``vector``'s.

    One partition's index proves nothing, since a merge numbers each partition's rows from 0.
    """
    if not (isinstance(X, DaskTable) and X.partition_count > 1 and X.index.is_unique):
        return False
    index = get_pandas_index(vector)
    return bool(X.index.is_monotonic_increasing if index is None else X.index.equals(index))
