"""Launchers for ``kernels.cu``. ``RawKernel`` does not check types, so arguments are cast here."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from preval._utils.types import Device, Host
from preval.backend import CompressedRows, Targets

_THREADS_PER_BLOCK = 256
_TARGET_THREAD_COUNT = 1 << 19  # enough to saturate any current GPU
_SECTOR_ENTRIES = 8  # entries per memory transaction
_C_TYPES = {"float32": "float", "float64": "double", "int32": "int", "int64": "long long"}


def source(input_type: str, output_type: str, column_type: str = "int32") -> str:
    names = {"Input": input_type, "Output": output_type, "Column": column_type}
    types = "".join(f"typedef {_C_TYPES[dtype]} {name};\n" for name, dtype in names.items())
    return types + Path(__file__).with_name("kernels.cu").read_text()


def compute_shifted_sums(
    cupy: Any, X: Device, shift: Device, weights: Device, keys: Device
) -> tuple[Device, Device, Device]:
    n, p = X.shape
    lane_count = _count_lanes(X.T)
    moments = cupy.empty((4, lane_count, p), np.float64)
    vectors = _as_float64(cupy, shift, weights)
    _launch_on_matrix(
        cupy, "column_sums", p * lane_count, X, X.dtype, np.int64(lane_count), *vectors, moments
    )
    lane_count = _count_lanes(X)
    hashes, sums = cupy.empty((lane_count, n), np.uint64), cupy.empty((lane_count, n), np.float64)
    keys = cupy.ascontiguousarray(keys, np.uint64)
    _launch_on_matrix(
        cupy, "row_sums", n * lane_count, X, X.dtype, np.int64(lane_count), keys, hashes, sums
    )
    return moments.sum(axis=1), hashes.sum(axis=0), sums.sum(axis=0)


def standardize(
    cupy: Any, X: Device, center: Device, scale: Device, row_scale: Device, dtype: np.dtype[Any]
) -> Device:
    Z = cupy.empty(X.shape, dtype, order="F" if X.strides[0] == X.itemsize else "C")
    _launch_on_matrix(
        cupy, "standardize", X.size, X, dtype, *_as_float64(cupy, center, scale, row_scale), Z
    )
    return Z


def gather_design_rows(
    cupy: Any, X: Device, row_indices: Device, center: Device, scale: Device, dtype: Any
) -> Device:
    Z = cupy.empty((len(row_indices), X.shape[1] + 1), dtype)
    inputs = cupy.ascontiguousarray(row_indices, np.int64), *_as_float64(cupy, center, scale)
    _launch_on_matrix(
        cupy, "gather_design_rows", Z.size, X, dtype, np.int64(len(row_indices)), *inputs, Z
    )
    return Z


def multiply_compressed(cupy: Any, A: CompressedRows, B: Device) -> Device:
    starts, indices = cupy.ascontiguousarray(A.starts, np.int64), cupy.ascontiguousarray(A.indices)
    values, B = cupy.ascontiguousarray(A.values, B.dtype), cupy.ascontiguousarray(B)
    product = cupy.empty((len(starts) - 1, B.shape[1]), B.dtype)
    arguments = starts, indices, values, *map(np.int64, product.shape), B, product
    kernel = _compile_kernel(
        cupy, "multiply_compressed", B.dtype.name, B.dtype.name, indices.dtype.name
    )
    _launch(kernel, product.size, *arguments)
    return product


def compute_squared_norms(cupy: Any, A: Device) -> Device:
    lane_count = _count_lanes(A)
    sums = cupy.empty((lane_count, len(A)), np.float64)
    _launch_on_matrix(cupy, "row_squares", sums.size, A, A.dtype, np.int64(lane_count), sums)
    return sums[0] if lane_count == 1 else sums.sum(axis=0)


def copy_shifted_triangle(cupy: Any, gram: Device, shift: float) -> Device:
    triangle = cupy.empty(gram.shape, gram.dtype)
    _launch_on_matrix(
        cupy, "shifted_triangle", gram.size, gram, gram.dtype, np.float64(shift), triangle
    )
    return triangle


def compute_loo_scores(
    cupy: Any, values: Device, gain: Device, label_gain: Device, labels: Device, prior: Device
) -> Device:
    inputs = *_as_float64(cupy, gain, label_gain, prior), cupy.ascontiguousarray(labels, np.int32)
    _launch_on_matrix(cupy, "loo_scores", values.size, values, values.dtype, *inputs)
    return values


def compute_softmax_residuals(cupy: Any, logits: Device, targets: Targets) -> Device:
    (k, n), dtype = logits.shape, logits.dtype
    inputs = _prepare_softmax_inputs(cupy, np.zeros(k), targets, dtype)
    losses = cupy.empty(n, np.float64)
    _launch_on_matrix(cupy, "softmax_residuals", n, logits, dtype, *inputs, losses)
    return losses.sum()


def compute_softmax_sums(
    cupy: Any, scores: Device, scale: float, intercepts: Host, targets: Targets
) -> tuple[Device, Device]:
    """Return (5, k) sums, whose last row holds the loss, and (k, n) probabilities times √w."""
    (k, n), dtype, lane_count = scores.shape, scores.dtype, _count_lanes(scores)
    arrays = _prepare_softmax_inputs(cupy, intercepts, targets, dtype)
    arrays += cupy.empty((k, n), dtype), cupy.empty((2, n), dtype)
    _launch_on_matrix(cupy, "softmax_rows", n, scores, dtype, np.float64(scale), *arrays)
    sums = cupy.empty((lane_count, 5, k), np.float64)
    _launch_on_matrix(
        cupy, "softmax_sums", k * lane_count, scores, dtype, np.int64(lane_count), *arrays, sums
    )
    return sums.sum(axis=0), arrays[3]


def _launch(kernel: Any, thread_count: int, *arguments: Any) -> None:
    kernel((-(-thread_count // _THREADS_PER_BLOCK),), (_THREADS_PER_BLOCK,), arguments)


def _count_lanes(X: Device) -> int:
    """Return the threads per row of ``X`` that coalesce reads and saturate the GPU."""
    (row_count, column_count) = X.shape
    min_lane_count = _SECTOR_ENTRIES if X.strides[1] == X.itemsize else 1
    return int(
        min(
            max(min_lane_count, min(_TARGET_THREAD_COUNT // row_count, column_count // 64)),
            column_count,
        )
    )


def _prepare_softmax_inputs(
    cupy: Any, intercepts: Host, targets: Targets, dtype: Any
) -> list[Device]:
    parameters = np.concatenate([intercepts, targets.floor, [1 - targets.floor.sum()]]).astype(
        dtype
    )
    labels = cupy.ascontiguousarray(targets.labels, np.int32)
    return [cupy.asarray(parameters), labels, cupy.ascontiguousarray(targets.weights, dtype)]


def _as_float64(cupy: Any, *vectors: Device) -> list[Device]:
    return [cupy.ascontiguousarray(vector, np.float64) for vector in vectors]


def _launch_on_matrix(
    cupy: Any, name: str, thread_count: int, X: Device, output_dtype: np.dtype[Any], *arguments: Any
) -> None:
    layout = map(np.int64, (*X.shape, *(stride // X.itemsize for stride in X.strides)))
    kernel = _compile_kernel(cupy, name, X.dtype.name, output_dtype.name)
    _launch(kernel, thread_count, X, *layout, *arguments)


@cache
def _compile_kernel(cupy: Any, name: str, *types: str) -> Any:
    return cupy.RawKernel(source(*types), name)
