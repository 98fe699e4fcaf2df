"""An emitter of LLVM instructions on masked vectors, and an intrinsic that standardizes a row."""

import re
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.core.registry import cpu_target

from preval_numpy._jit import intrinsic

_PROBE_IR = """
define <16 x i32> @add(<16 x i32> %a, <16 x i32> %b) {
  %sum = add <16 x i32> %a, %b
  ret <16 x i32> %sum
}
"""


def _find_vector_registers() -> set[str]:
    """Return the registers in which Numba's target adds integers: ymm (AVX2) or zmm (AVX-512).

    The target can differ from the host, and its CPU name implies features that no setting lists.
    """
    target_machine = cpu_target.target_context.codegen()._tm
    assembly = target_machine.emit_assembly(binding.parse_assembly(_PROBE_IR))
    return set(re.findall(r"vpaddd.*([yz]mm)", assembly))


_REGISTERS = _find_vector_registers()
IS_SUPPORTED = bool(_REGISTERS)  # without AVX2, masked loads are done lane by lane
VECTOR_BYTES = 64 if "zmm" in _REGISTERS else 32


class VectorEmitter:
    """Emits operations on vectors of one element type and lane count."""

    def __init__(self, context: Any, builder: Any, element: Any, lane_count: int) -> None:
        self.builder, self.lane_count = builder, lane_count
        self.vector = ir.VectorType(context.get_value_type(element), lane_count)
        self._suffix = f"v{lane_count}f{element.bitwidth}"

    def add_constant(self, index: Any, count: int) -> Any:
        return self.builder.add(index, index.type(count))

    def clamp(self, index: Any, stop: Any) -> Any:
        return self.builder.select(self.is_less(index, stop), index, self.add_constant(stop, -1))

    def is_less(self, a: Any, b: Any) -> Any:
        return self.builder.icmp_signed("<", a, b)

    def get_address(self, array: Any, row: Any, column: Any) -> Any:
        builder = self.builder
        row_stride, column_stride = cgutils.unpack_tuple(builder, array.strides)
        offset = builder.add(builder.mul(row, row_stride), builder.mul(column, column_stride))
        return cgutils.pointer_add(builder, array.data, offset)

    def splat(self, value: Any) -> Any:
        vector_type, int32 = ir.VectorType(value.type, self.lane_count), ir.IntType(32)
        single = self.builder.insert_element(vector_type(None), value, int32(0))
        return self.builder.shuffle_vector(
            single, single, ir.VectorType(int32, self.lane_count)(None)
        )

    def build_mask(self, start: Any, stop: Any) -> Any:
        """Return the mask ``start + lane < stop``."""
        builder, int32 = self.builder, ir.IntType(32)
        count = self.splat(builder.trunc(builder.sub(stop, start), int32))
        return self.is_less(count.type([int32(lane) for lane in range(self.lane_count)]), count)

    def emit_loop(self, start: Any, stop: Any, emit_body: Callable[[Any, Any], None]) -> None:
        """Call ``emit_body(index, mask)`` for the whole vectors, with no mask, and for the rest."""
        builder, step = self.builder, start.type(self.lane_count)
        whole_stop = builder.sub(stop, builder.urem(builder.sub(stop, start), step))
        with cgutils.for_range_slice(builder, start, whole_stop, step) as (index, _):
            emit_body(index, None)
        with builder.if_then(self.is_less(whole_stop, stop)):
            emit_body(whole_stop, self.build_mask(whole_stop, stop))

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        function_type = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(
            self.builder.module, function_type, name.format(self._suffix)
        )
        return self.builder.call(function, arguments)

    def load(self, address: Any, mask: Any = None) -> Any:
        address = self.builder.bitcast(address, self.vector.as_pointer())
        if mask is None:
            return self.builder.load(address, align=1)
        unaligned, zeros = ir.IntType(32)(1), self.vector(None)
        return self.call("llvm.masked.load.{}.p0", self.vector, address, unaligned, mask, zeros)

    def store(self, value: Any, address: Any, mask: Any = None) -> None:
        """Avoid the mask where it is all true: on AMD's AVX2, it makes a store 20 times slower."""
        builder, bits = self.builder, ir.IntType(self.lane_count)
        address = builder.bitcast(address, self.vector.as_pointer())
        if mask is None:
            builder.store(value, address, align=1)
            return
        is_full = builder.icmp_signed("==", builder.bitcast(mask, bits), bits(-1))
        with builder.if_else(is_full, likely=True) as (unmasked, masked):
            with unmasked:
                builder.store(value, address, align=1)
            with masked:
                alignment = ir.IntType(32)(1)
                self.call("llvm.masked.store.{}.p0", ir.VoidType(), value, address, alignment, mask)


@intrinsic
def standardize_row(
    _: Any, X: Any, row: Any, center: Any, scale: Any, Z: Any, i: Any, next_row: Any
) -> Any:
    """``Z[i] = (X[row] - center) * scale``, while prefetching ``X[next_row]``.

    Hardware prefetchers cannot predict gathered rows, and Numba's loops are slow on short rows.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        input_emitter, float64_emitter, output_emitter = (
            VectorEmitter(context, builder, element, VECTOR_BYTES // 8)
            for element in (X.dtype, types.float64, Z.dtype)
        )
        source, shifts, factors, target = (
            context.make_array(signature.args[index])(context, builder, values[index])
            for index in (0, 2, 3, 4)
        )
        width = builder.extract_value(target.shape, 1)
        zero, int32, byte_pointer = width.type(0), ir.IntType(32), ir.IntType(8).as_pointer()
        rows = [input_emitter.get_address(source, values[index], zero) for index in (1, 6)]
        target_row = output_emitter.get_address(target, values[5], zero)

        def emit_vector(j: Any, mask: Any) -> None:
            prefetch_pointer = builder.bitcast(builder.gep(rows[1], [j]), byte_pointer)
            input_emitter.call(
                "llvm.prefetch.p0", ir.VoidType(), prefetch_pointer, int32(0), int32(3), int32(1)
            )
            value = builder.fpext(
                input_emitter.load(builder.gep(rows[0], [j]), mask), float64_emitter.vector
            )
            value = builder.fsub(value, float64_emitter.load(builder.gep(shifts.data, [j]), mask))
            value = builder.fmul(value, float64_emitter.load(builder.gep(factors.data, [j]), mask))
            output_emitter.store(
                builder.fptrunc(value, output_emitter.vector), builder.gep(target_row, [j]), mask
            )

        input_emitter.emit_loop(zero, width, emit_vector)

    return types.void(X, types.intp, center, scale, Z, types.intp, types.intp), generate
