"""``exp`` and ``log`` as polynomials, which vectorize, unlike calls into libm."""

import math
from typing import Any

from llvmlite import ir

from preval_numpy._jit import intrinsic

_MANTISSA_BITS = {32: 23, 64: 52}
_EXPONENT_BIAS = {32: 127, 64: 1023}
_EXP_TERM_COUNT = {32: 7, 64: 13}
_LOG_TERM_COUNT = {32: 5, 64: 11}
# exp(−36) is about float64's machine epsilon, and its square is still a normal float32.
_MIN_EXPONENT = -36.0


def _emit_polynomial(builder: Any, x: Any, coefficients: list[float]) -> Any:
    value = x.type(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        value = builder.fadd(builder.fmul(value, x), x.type(coefficient))
    return value


@intrinsic
def exp(_: Any, x_type: Any) -> Any:
    """``exp(max(x, −36))`` for x ≤ 0, as 2ⁿ·exp(r) with |r| ≤ ln(2)/2."""
    bit_width = x_type.bitwidth

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        float_type, int_type = values[0].type, ir.IntType(bit_width)
        min_exponent = float_type(_MIN_EXPONENT)
        x = builder.select(
            builder.fcmp_ordered("<", values[0], min_exponent), min_exponent, values[0]
        )
        scaled = builder.fsub(builder.fmul(x, float_type(1 / math.log(2))), float_type(0.5))
        n = builder.fptosi(scaled, ir.IntType(32))
        r = builder.fsub(x, builder.fmul(builder.sitofp(n, float_type), float_type(math.log(2))))
        exponent = builder.add(builder.sext(n, int_type), int_type(_EXPONENT_BIAS[bit_width]))
        power = builder.bitcast(
            builder.shl(exponent, int_type(_MANTISSA_BITS[bit_width])), float_type
        )
        series = [1 / math.factorial(term) for term in range(_EXP_TERM_COUNT[bit_width])]
        return builder.fmul(_emit_polynomial(builder, r, series), power)

    return x_type(x_type), generate


@intrinsic
def log(_: Any, x_type: Any) -> Any:
    """``log(x)`` for x ≥ 1, as n·ln(2) + 2·atanh((m − 1)/(m + 1)) with x = 2ⁿ·m and m near 1."""
    bit_width = x_type.bitwidth

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        x, float_type, int_type = values[0], values[0].type, ir.IntType(bit_width)
        shift = int_type(_MANTISSA_BITS[bit_width])
        rounded = builder.bitcast(builder.fmul(x, float_type(math.sqrt(2))), int_type)
        n = builder.sub(builder.lshr(rounded, shift), int_type(_EXPONENT_BIAS[bit_width]))
        m = builder.bitcast(
            builder.sub(builder.bitcast(x, int_type), builder.shl(n, shift)), float_type
        )
        t = builder.fdiv(builder.fsub(m, float_type(1)), builder.fadd(m, float_type(1)))
        series = [2 / (2 * term + 1) for term in range(_LOG_TERM_COUNT[bit_width])]
        log_mantissa = builder.fmul(t, _emit_polynomial(builder, builder.fmul(t, t), series))
        exponent = builder.sitofp(builder.trunc(n, ir.IntType(32)), float_type)
        return builder.fadd(log_mantissa, builder.fmul(exponent, float_type(math.log(2))))

    return x_type(x_type), generate


@intrinsic
def hash_entry(_: Any, x_type: Any, key: Any) -> Any:
    """``ArrayBackend.hash_entries`` for one float64."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        int_type = values[1].type
        bits = builder.bitcast(builder.fadd(values[0], values[0].type(0.0)), int_type)
        mixed = builder.mul(builder.xor(bits, builder.lshr(bits, int_type(32))), values[1])
        return builder.xor(mixed, builder.lshr(mixed, int_type(32)))

    return key(x_type, key), generate
