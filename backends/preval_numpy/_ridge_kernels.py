"""Kernels for the ridge solve and the held-out scores. Each call processes ``start:stop``."""

import numpy as np

from preval._utils.types import Host
from preval_numpy._jit import cast_like, helper, kernel, slice_row, slice_vector


@kernel
def add_class_sums(Z: Host, labels: Host, weights: Host, sums: Host, start: int, stop: int) -> None:
    size = Z.shape[1]
    for i in range(start, stop):
        row = slice_row(Z, i, 0, size)
        total = slice_row(sums, labels[i], 0, size)
        weight = cast_like(Z, weights[i])
        for j in range(size):
            total[j] += weight * row[j]


@kernel
def copy_triangle(gram: Host, shift: float, out: Host, start: int, stop: int) -> None:
    order = gram.shape[0]
    for i in range(start, stop):
        lower_part, size = slice_row(out, i, 0, i), order - i
        source, target = slice_row(gram, i, i, size), slice_row(out, i, i, size)
        for j in range(i):
            lower_part[j] = 0
        for j in range(size):
            target[j] = source[j]
        target[0] += shift


@kernel
def add_squared_norms(A: Host, transposed: bool, out: Host, start: int, stop: int) -> None:
    """Add each row's squares to ``out``. If ``transposed``, the rows are A's columns."""
    if transposed:
        size = stop - start
        totals = slice_vector(out, start, size)
        for j in range(A.shape[0]):
            column = slice_row(A, j, start, size)
            for i in range(size):
                totals[i] += column[i] * column[i]
    else:
        size = A.shape[1]
        for i in range(start, stop):
            row, total = slice_row(A, i, 0, size), cast_like(A, 0)
            for j in range(size):
                total += row[j] * row[j]
            out[i] += total


@kernel
def compute_loo_scores(
    values: Host, gain: Host, label_gain: Host, labels: Host, prior: Host, start: int, stop: int
) -> None:
    size = stop - start
    gains = slice_vector(gain, start, size)
    label_gains = slice_vector(label_gain, start, size)
    chunk_labels = slice_vector(labels, start, size)
    for j in range(values.shape[0]):
        scores, class_prior = slice_row(values, j, start, size), prior[j]
        for i in range(size):
            scores[i] = (
                scores[i] * gains[i] + ((chunk_labels[i] == j) - class_prior) * label_gains[i]
            )


@kernel
def solve_groups(
    V: Host,
    u: Host,
    group_rows: Host,
    rhs: Host,
    diagonal: float,
    sign: float,
    system: Host,
    start: int,
    stop: int,
) -> None:
    """Solve each group's positive definite system by Gaussian elimination.

    Row a·(size + k) + b of the scratch ``system`` holds entry (a, b) for a batch of groups, so
    that loops vectorize for any group size.
    """
    group_size, k, width = group_rows.shape[1], rhs.shape[0], V.shape[1]
    row_stride = group_size + k
    for batch_start in range(start, stop, system.shape[1]):
        batch_size = min(system.shape[1], stop - batch_start)
        for g in range(batch_size):
            rows = slice_row(group_rows, batch_start + g, 0, group_size)
            for a in range(group_size):
                left = slice_row(V, rows[a], 0, width)
                for b in range(a, group_size):
                    right, dot = slice_row(V, rows[b], 0, width), cast_like(V, 0)
                    for j in range(width):
                        dot += left[j] * right[j]
                    entry = sign * np.float64(dot) - u[rows[a]] * u[rows[b]]
                    system[a * row_stride + b, g] = entry + diagonal if a == b else entry
                for j in range(k):
                    system[a * row_stride + group_size + j, g] = rhs[j, rows[a]]
        for a in range(group_size):
            pivots = slice_row(system, a * row_stride + a, 0, batch_size)
            for g in range(batch_size):
                pivots[g] = 1 / pivots[g]
            for b in range(a + 1, group_size):
                for j in range(b, row_stride):
                    _subtract_product(
                        system, b * row_stride + j, a * row_stride + b, a * row_stride + j, pivots
                    )
        for a in range(group_size - 1, -1, -1):
            pivots = slice_row(system, a * row_stride + a, 0, batch_size)
            for j in range(group_size, row_stride):
                for b in range(a):
                    _subtract_product(
                        system, b * row_stride + j, b * row_stride + a, a * row_stride + j, pivots
                    )
                values = slice_row(system, a * row_stride + j, 0, batch_size)
                for g in range(batch_size):
                    rhs[j - group_size, group_rows[batch_start + g, a]] = values[g] * pivots[g]


@helper
def _subtract_product(system: Host, target: int, left: int, right: int, factors: Host) -> None:
    count = len(factors)
    out = slice_row(system, target, 0, count)
    a = slice_row(system, left, 0, count)
    b = slice_row(system, right, 0, count)
    for g in range(count):
        out[g] -= a[g] * b[g] * factors[g]
