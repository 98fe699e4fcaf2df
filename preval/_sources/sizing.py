"""Choose the axis along which X is split, and the block size."""

from preval._runtime.runtime import Runtime
from preval._sources.blocks import Source

# Rows per feature. The wide solver needs no product with X for each λ.
_MAX_WIDE_RATIO = 1.2
# Up to this many blocks, processing X at once needs no more memory than splitting it.
_MAX_UNSPLIT_BLOCKS = 5
# In dense entries: the memory of a sparse entry with its indices and copies, and of a sparse row or
# column with its pointer, scale and sums.
_SPARSE_ENTRY_COST = 4
_SPARSE_VECTOR_COST = 32


def is_wide(n: int, p: int) -> bool:
    """Return whether the fit uses the n × n Gram matrix, and so reads X by columns."""
    return n <= _MAX_WIDE_RATIO * p


def is_read_by_rows(source: Source) -> bool:
    """Return whether to read X by rows when both axes work, avoiding a sparse conversion."""
    if source.format is not None:
        return source.format == "csr"
    return source.shape[0] > source.shape[1] or not source.has_columns


def is_one_block(runtime: Runtime, source: Source) -> bool:
    """Return whether X is small enough to process as one block, which is faster."""
    (n, p), max_entries = source.shape, _MAX_UNSPLIT_BLOCKS * runtime.memory.block_entries
    return source.in_memory and source.density == 1 and n * p <= max_entries


def compute_scan_length(runtime: Runtime, source: Source) -> int:
    """Return the block length for a reduction along the axis that ``is_read_by_rows`` chooses."""
    n, p = source.shape
    if is_one_block(runtime, source):
        return max(n, p)
    is_dense = source.density == 1  # sparse reductions gain nothing from longer blocks
    return compute_block_length(
        runtime, source, p if is_read_by_rows(source) else n, is_for_gram=is_dense
    )


def compute_block_length(
    runtime: Runtime, source: Source, width: int, extra_entries: int = 0, is_for_gram: bool = True
) -> int:
    """Return the number of rows or columns, each of ``width`` entries, in a block of X.

    ``extra_entries`` dense entries are allocated for each of them. ``is_for_gram`` requests longer
    blocks, for a Gram matrix that is traversed once for each block that is accumulated into it.
    """
    if runtime.backend.keeps_sparse and source.density < 1:
        entries = _SPARSE_ENTRY_COST * source.density * width + _SPARSE_VECTOR_COST + extra_entries
        # The block may take 1/16 of the memory of the Gram matrix.
        min_length = int(width**2 / 16 / max(entries, 1)) if is_for_gram else 1
        return max(runtime.memory.compute_block_length(entries), min_length)
    return runtime.memory.compute_block_length(
        width + extra_entries, min(source.shape) if is_for_gram else 0
    )
