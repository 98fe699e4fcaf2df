"""CSR times dense product. One thread sums each row, so results are the same for any n_jobs."""

from typing import Any

import numpy as np
from numba.core import cgutils, types

from preval._utils.types import Host
from preval_numpy._jit import intrinsic, kernel
from preval_numpy._threads import ThreadPool
from preval_numpy._tiles.vectors import VECTOR_BYTES, VectorEmitter

_ACCUMULATOR_COUNT = 3  # accumulator registers: 48 float32 columns with AVX-512


def multiply_compressed(
    starts: Host, indices: Host, values: Host, B: Host, threads: ThreadPool
) -> Host:
    """Return the CSR matrix times ``B``, whose rows must be contiguous."""
    product, entry_count = np.empty((len(starts) - 1, B.shape[1]), B.dtype), int(starts[-1])

    def process_chunk(first: int, last: int) -> None:
        """Partition by nonzeros instead of rows, since a few rows can hold most of them."""
        start, stop = (
            int(starts.searchsorted(starts.dtype.type(entry))) for entry in (first, last)
        )
        _multiply(
            starts, indices, values, B, product, start, stop if last < entry_count else len(product)
        )

    threads.map(process_chunk, entry_count, 6 + B.shape[1] // 8)
    return product


@kernel
def _multiply(
    starts: Host, indices: Host, values: Host, B: Host, product: Host, start: int, stop: int
) -> None:
    for i in range(start, stop):
        for j in range(0, B.shape[1], _ACCUMULATOR_COUNT * VECTOR_BYTES // B.itemsize):
            _sum_rows(indices, values, B, product, i, j, starts[i], starts[i + 1])


@intrinsic
def _sum_rows(
    _: Any, indices: Any, values: Any, B: Any, out: Any, i: Any, j: Any, first: Any, last: Any
) -> Any:
    """Write ``values[first:last] @ B[indices[first:last]]`` to the tile at ``out[i, j]``."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        emitter = VectorEmitter(context, builder, B.dtype, VECTOR_BYTES * 8 // B.dtype.bitwidth)
        rows, factors, source, target = (
            context.make_array(array_type)(context, builder, value)
            for array_type, value in zip(signature.args, arguments[:4], strict=False)
        )
        (row, column, start, stop), width = arguments[4:], builder.extract_value(source.shape, 1)
        offsets = [width.type(slot * emitter.lane_count) for slot in range(_ACCUMULATOR_COUNT)]
        masks = [emitter.build_mask(builder.add(column, offset), width) for offset in offsets]
        sums = [cgutils.alloca_once_value(builder, emitter.vector(None)) for _ in offsets]
        with cgutils.for_range(builder, stop, start) as loop:
            index, factor = (
                builder.load(builder.gep(A.data, [loop.index])) for A in (rows, factors)
            )
            row_pointer = emitter.get_address(source, builder.sext(index, width.type), column)
            factor = emitter.splat(factor)
            for offset, mask, total in zip(offsets, masks, sums, strict=True):
                terms = (
                    factor,
                    emitter.load(builder.gep(row_pointer, [offset]), mask),
                    builder.load(total),
                )
                builder.store(emitter.call("llvm.fmuladd.{}", emitter.vector, *terms), total)
        row_pointer = emitter.get_address(target, row, column)
        for offset, mask, total in zip(offsets, masks, sums, strict=True):
            emitter.store(builder.load(total), builder.gep(row_pointer, [offset]), mask)

    return types.void(indices, values, B, out, *[types.intp] * 4), generate
