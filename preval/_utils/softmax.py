"""The softmax, for (k, n) logits in any NumPy-like namespace. Backends may fuse their own."""

from typing import Any

from preval._utils.types import Device


def shift_to_zero(logits: Device) -> Device:
    """Subtract each row's largest logit in place, so that no exponential overflows."""
    logits -= logits.max(axis=0)
    return logits


def normalize(xp: Any, shifted: Device) -> tuple[Device, Device]:
    """Overwrite shifted logits with probabilities. Return those, and what they were divided by."""
    proba = xp.exp(shifted, out=shifted)
    total = proba.sum(axis=0)
    proba /= total
    return proba, total


def sigmoid_losses(xp: Any, logits: Device, goals: Device) -> tuple[Device, Device]:
    """Return the log-loss of each log-odds against its target, and its probability."""
    small = xp.exp(-xp.abs(logits))
    losses = xp.log(1 + small) + xp.maximum(logits, 0) - logits * goals
    return losses, xp.where(logits < 0, small, 1) / (1 + small)
