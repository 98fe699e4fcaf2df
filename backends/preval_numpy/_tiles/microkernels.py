"""Two microkernels that each accumulate one tile of a matrix product in vector registers.

Both take ``(A, B, out, weight, upper, i, j, j_stop, k_start, k_stop)`` and add ``weight * A[i:,
k_start:k_stop] @ B[k_start:k_stop, j:j_stop]`` to the tile of ``out`` at (i, j), or, if ``upper``,
to its part on and above the diagonal. ``sum_tile`` needs contiguous rows in B, and covers
TILE_HEIGHT rows by TILE_WIDTH vectors. ``dot_tile`` takes B transposed, and covers TILE_HEIGHT by
TILE_WIDTH entries.
"""

from collections.abc import Iterable
from itertools import zip_longest
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from preval_numpy._jit import intrinsic
from preval_numpy._tiles.vectors import VECTOR_BYTES, VectorEmitter

TILE_HEIGHT, TILE_WIDTH = (4, 4) if VECTOR_BYTES == 64 else (6, 2)


class _TileEmitter(VectorEmitter):
    """Emits the code for the tile of ``out`` at (i, j), summed over ``k_start:k_stop``.

    Out-of-bounds lanes are masked. Out-of-bounds rows repeat the last row, and are not stored.
    """

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        element = signature.args[0].dtype
        super().__init__(context, builder, element, VECTOR_BYTES * 8 // element.bitwidth)
        self.A, self.B, self.out = (
            context.make_array(array_type)(context, builder, value)
            for array_type, value in zip(signature.args, values[:3], strict=False)
        )
        self.weight, self.upper, self.i, self.j, self.j_stop, self.k_start, self.k_stop = values[3:]
        self.row_count = builder.extract_value(self.A.shape, 0)
        self.rows = [
            self.clamp(self.add_constant(self.i, r), self.row_count) for r in range(TILE_HEIGHT)
        ]
        self.sums = [
            [cgutils.alloca_once_value(builder, self.vector(None)) for _ in range(TILE_WIDTH)]
            for _ in range(TILE_HEIGHT)
        ]

    def accumulate(self, a_operands: Iterable[Any], b_operands: list[Any]) -> None:
        for a_vector, sums in zip(a_operands, self.sums, strict=True):
            for b_vector, total in zip(b_operands, sums, strict=True):
                terms = a_vector, b_vector, self.builder.load(total)
                self.builder.store(self.call("llvm.fmuladd.{}", self.vector, *terms), total)

    def sum_lanes(self, vectors: list[Any]) -> Any:
        """Return a vector whose first lanes hold the horizontal sums of ``vectors``."""
        builder, shuffle_type = self.builder, ir.VectorType(ir.IntType(32), self.lane_count)
        even, odd = (shuffle_type(list(range(parity, 2 * self.lane_count, 2))) for parity in (0, 1))
        for _ in range(self.lane_count.bit_length() - 1):
            pairs = zip_longest(vectors[::2], vectors[1::2], fillvalue=self.vector(None))
            vectors = [
                builder.fadd(builder.shuffle_vector(a, b, even), builder.shuffle_vector(a, b, odd))
                for a, b in pairs
            ]
        return vectors[0]

    def add_to_out(self, r: int, column: Any, value: Any, stop: Any) -> None:
        builder, row = self.builder, self.add_constant(self.i, r)
        diagonal = builder.select(self.upper, row, column)
        mask = builder.and_(
            self.build_mask(column, stop), builder.not_(self.build_mask(column, diagonal))
        )
        with builder.if_then(self.is_less(row, self.row_count), likely=True):
            address = self.get_address(self.out, row, column)
            terms = value, self.splat(self.weight), self.load(address, mask)
            self.store(self.call("llvm.fmuladd.{}", self.vector, *terms), address, mask)


def _build_tile_signature(A: Any, B: Any, out: Any) -> Any:
    return types.void(A, B, out, A.dtype, types.boolean, *[types.intp] * 5)


@intrinsic
def sum_tile(
    _: Any,
    A: Any,
    B: Any,
    out: Any,
    weight: Any,
    upper: Any,
    i: Any,
    j: Any,
    j_stop: Any,
    k_start: Any,
    k_stop: Any,
) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        tile = _TileEmitter(context, builder, signature, values)
        columns = [tile.add_constant(tile.j, c * tile.lane_count) for c in range(TILE_WIDTH)]

        def emit_sum(masks: list[Any]) -> None:
            with cgutils.for_range(builder, tile.k_stop, tile.k_start) as loop:
                entries = (builder.load(tile.get_address(tile.A, r, loop.index)) for r in tile.rows)
                row_pointer = tile.get_address(tile.B, loop.index, tile.j)
                vectors = [
                    tile.load(builder.gep(row_pointer, [tile.j.type(c * tile.lane_count)]), mask)
                    for c, mask in enumerate(masks)
                ]
                tile.accumulate(map(tile.splat, entries), vectors)

        # With AVX2, masked loads would halve the speed of a whole tile.
        tile_stop = tile.add_constant(tile.j, TILE_WIDTH * tile.lane_count)
        with builder.if_else(tile.is_less(tile.j_stop, tile_stop)) as (partial, whole):
            with partial:
                emit_sum([tile.build_mask(column, tile.j_stop) for column in columns])
            with whole:
                emit_sum([None] * TILE_WIDTH)
        for r, sums in enumerate(tile.sums):
            for column, total in zip(columns, sums, strict=True):
                tile.add_to_out(r, column, builder.load(total), tile.j_stop)

    return _build_tile_signature(A, B, out), generate


@intrinsic
def dot_tile(
    _: Any,
    A: Any,
    BT: Any,
    out: Any,
    weight: Any,
    upper: Any,
    i: Any,
    j: Any,
    j_stop: Any,
    k_start: Any,
    k_stop: Any,
) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        tile = _TileEmitter(context, builder, signature, values)
        zero = tile.j.type(0)
        a_operands = [tile.get_address(tile.A, row, zero) for row in tile.rows]
        columns = [tile.clamp(tile.add_constant(tile.j, c), tile.j_stop) for c in range(TILE_WIDTH)]
        b_operands = [tile.get_address(tile.B, column, zero) for column in columns]

        def emit_step(k: Any, mask: Any) -> None:
            tile.accumulate(
                (tile.load(builder.gep(row, [k]), mask) for row in a_operands),
                [tile.load(builder.gep(column, [k]), mask) for column in b_operands],
            )

        tile.emit_loop(tile.k_start, tile.k_stop, emit_step)
        for r, sums in enumerate(tile.sums):
            dots = tile.sum_lanes([builder.load(total) for total in sums])
            tile.add_to_out(r, tile.j, dots, tile.add_constant(columns[-1], 1))

    return _build_tile_signature(A, BT, out), generate
