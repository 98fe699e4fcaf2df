"""Convert arrays from other libraries and devices to NumPy arrays."""

import sys
from typing import Any

import numpy as np

from preval._utils.arrays import is_instance, is_on_gpu
from preval.backend._registry import get_backend


def to_host(value: Any) -> Any:
    """Return a GPU array or a tensor as a NumPy array, and any other value unchanged."""
    if isinstance(value, np.ndarray):
        return value
    if is_instance(value, "torch", "Tensor"):
        value = value.detach()
        is_bfloat16 = value.dtype == sys.modules["torch"].bfloat16
        return (value.float() if is_bfloat16 else value).numpy(force=True)
    if is_on_gpu(value):
        with get_backend("cupy").activate(value, None) as gpu_backend:
            return gpu_backend.to_host(gpu_backend.to_device(value))
    return value
