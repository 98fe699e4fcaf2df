"""Impute the missing values of a dense block, in any NumPy-like namespace."""

from typing import Any

from preval._utils.types import Device


def fill_gaps(xp: Any, block: Device, fill_values: Device, indicator_columns: Device) -> Device:
    """Return an imputed copy of ``block``, followed by the indicators of ``indicator_columns``."""
    is_missing = xp.isnan(block)
    imputed = xp.where(is_missing, fill_values.astype(block.dtype), block)
    if not len(indicator_columns):
        return imputed
    return xp.concatenate([imputed, is_missing[:, indicator_columns].astype(block.dtype)], axis=1)
