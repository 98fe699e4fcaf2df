"""Keep each row of a Dask collection aligned with its label, weight and group."""

from typing import Any

from preval._utils.arrays import is_dask_collection


def align_rows(X: Any, **vectors: Any) -> tuple[Any, ...]:
    """Return X and the ``vectors``, in one row order that every later pass reproduces.

    Call this before any of them is read. Only Dask collections are replaced.
    """
    arguments = {"X": X, **vectors}
    if not any(map(is_dask_collection, arguments.values())):
        return tuple(arguments.values())
    from preval._inputs.dask_alignment import align_collections

    return tuple(align_collections(arguments).values())
