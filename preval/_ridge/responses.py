"""What ridge regresses: class indicators, packed 0/1 columns, or real values."""

from typing import NamedTuple

import numpy as np

from preval._utils.indicators import pack_indicators, unpack_columns, unpack_indicators
from preval._utils.types import Device, Host
from preval.backend import Backend


class Responses(NamedTuple):
    values: Host
    """By row index: (n,) class codes, (n, bytes) packed indicators, or (n, count) floats."""
    means: Host
    output_count: int
    """The number of adjacent responses that belong to one target."""
    sums: dict[int, Device] | None = None
    """What ``sum_by_response`` gives on subsets of the rows, once a solver has projected them."""

    def select(self, backend: Backend, columns: Host, output_count: int) -> "Responses":
        """Return some of the packed indicators."""
        if len(columns) == len(self.means):
            return self._replace(output_count=output_count)
        values, sums = pack_indicators(unpack_columns(self.values, columns)), self.sums
        if sums is not None:
            selected = backend.to_device(np.append(columns, len(self.means)))
            sums = {part: part_sums[selected] for part, part_sums in sums.items()}
        return Responses(values, self.means[columns], output_count, sums)


def unpack_responses(values: Host, count: int) -> Host:
    """Return (n,) class codes, or else a (count, n) matrix."""
    is_packed = values.ndim == 2 and values.dtype.kind != "f"
    return unpack_indicators(values, count) if is_packed else values.T


def add_responses(
    backend: Backend, values: Device, gain: Device, own: Device, responses: Device, means: Device
) -> Device:
    """Return ``values * gain + (responses - means[:, None]) * own``, and overwrite ``values``."""
    if responses.ndim == 1:
        return backend.loo_scores(values, gain, own, responses, means)
    centered = responses - means.astype(values.dtype, copy=False)[:, None]
    centered *= own.astype(values.dtype, copy=False)
    values *= gain.astype(values.dtype, copy=False)
    values += centered
    return values


def sum_by_response(backend: Backend, Z: Device, values: Host, weights: Device, k: int) -> Device:
    """Return (k + 1, p): the weighted sum of Z's rows times each response, and then times 1."""
    xp, responses = backend.xp, backend.to_device(unpack_responses(values, k))
    if k == 1 and responses.dtype.kind != "f":  # the kernel for classes is faster
        sums = backend.class_sums(Z, responses[0].astype(np.int32), weights, 2)
    elif responses.ndim == 1:
        sums = backend.class_sums(Z, responses, weights, k)
    else:
        weights = weights.astype(Z.dtype)
        return backend.multiply(xp.concatenate([responses * weights, weights[None]]), Z)
    return xp.concatenate([sums[-k:], sums.sum(axis=0, dtype=np.float64)[None]])


def sum_by_group(values: Host, k: int, weights: Host, groups: Host, group_count: int) -> Host:
    """Return (k, group_count): the weighted sum of each response in each group."""
    responses = unpack_responses(values, k)
    if responses.ndim == 2:
        return np.array([np.bincount(groups, row * weights, group_count) for row in responses])
    cells = responses * np.intp(group_count) + groups
    return np.bincount(cells, weights, k * group_count).reshape(k, group_count)
