"""The log-loss of a batch of targets. Logits are (T, m, n) device arrays."""

from abc import ABC, abstractmethod
from copy import copy
from typing import Any, Self

import numpy as np

from preval._optimize.newton import Derivatives
from preval._utils.softmax import normalize, shift_to_zero, sigmoid_losses
from preval._utils.types import Device, Host
from preval.backend import Backend, Targets, get_backend

MAX_LOSS = float(-np.log(np.finfo(np.float64).eps))  # as in scikit-learn's log_loss
LOSS_FLOOR = 0.01  # added to a loss, so that one near 0 does not make every gain look large
# The host processes this many scores in about the time of one wait for a GPU.
_MAX_HOST_ENTRIES = 1 << 17
_HESSIAN_ENTRIES = np.array([[3, 4], [4, 5]])  # among the sums of ``sigmoid_derivatives``


class Loss(ABC):
    """Holds the labels and the row weights on the device. The weights are scaled to a mean of 1."""

    logit_factor: int
    """The number of class logits that one output combines: log-odds are the difference of 2."""
    label_dtype: type

    def __init__(
        self, backend: Backend, labels: Host, weights: Host, priors: Host, dtype: np.dtype[Any]
    ) -> None:
        self._owner, self.priors, self.row_count = backend, priors, len(weights)
        log_priors = np.log(priors)
        self.base_logits = (
            log_priors if self.logit_factor == 1 else log_priors[:, 1:] - log_priors[:, :1]
        )
        """(T, m): those of the priors."""
        is_small = backend.xp is not np and labels.size * priors.shape[1] <= _MAX_HOST_ENTRIES
        self.backend = get_backend("numpy") if is_small else backend
        self.labels = self.backend.to_device(labels.astype(self.label_dtype, copy=False))
        self.weights = self.backend.to_device(
            (weights * (len(weights) / weights.sum())).astype(dtype)
        )

    @abstractmethod
    def compute_residuals(self, logits: Device) -> Device:
        """Return each target's summed loss, and replace ``logits`` with its gradient."""

    @abstractmethod
    def compute_calibration_derivatives(
        self, scores: Device, targets: Host, points: Host, smoothing: float
    ) -> Derivatives:
        """Differentiate the summed loss of ``scores[targets]`` by their slope and intercepts.

        Each of ``points`` holds those. A fraction ``smoothing`` of each label is the priors.
        """

    @abstractmethod
    def compute_row_losses(self, logits: Device) -> Device:
        """Return (T, n), unweighted."""

    @abstractmethod
    def center_labels(self) -> Device:
        """Return (T, m, n): the indicators less their priors."""

    def select(self, positions: Host) -> Self:
        """Return the loss of some of its targets, which may repeat."""
        if positions.tolist() == [*range(len(self.priors))]:
            return self
        subset = copy(self)
        subset.labels = self.labels[self.backend.to_device(positions)]
        subset.priors, subset.base_logits = self.priors[positions], self.base_logits[positions]
        return subset

    def place(self, array: Device) -> Device:
        """Move an array of the fit to this loss's backend."""
        is_placed = self.backend is self._owner or isinstance(array, np.ndarray)
        return self.backend.to_device(array if is_placed else self._owner.to_host(array))

    def upload(self, values: Host) -> Device:
        """Return (T,) or (T, m) values in a shape and type that broadcast with logits."""
        return self.backend.to_device(values.astype(self.weights.dtype).reshape(len(values), -1, 1))

    def compute_mean_losses(self, logits: Device) -> Host:
        return self.backend.to_host(self.compute_residuals(logits.copy())) / self.row_count


class SigmoidLoss(Loss):
    logit_factor, label_dtype = 2, np.uint8

    def compute_residuals(self, logits: Device) -> Device:
        losses = self.backend.sigmoid_residuals(logits[:, 0], self.labels, self.weights)
        return self.backend.to_device(losses)

    def compute_calibration_derivatives(
        self, scores: Device, targets: Host, points: Host, smoothing: float
    ) -> Derivatives:
        settings = np.empty((len(targets), 4))
        settings[:, :2] = points
        settings[:, 2], settings[:, 3] = smoothing * self.priors[targets, 1], 1 - smoothing
        sums = self.backend.sigmoid_derivatives(
            scores[:, 0], self.labels, self.weights, targets, settings
        )
        return Derivatives(sums[:, 0], sums[:, 1:3], sums.take(_HESSIAN_ENTRIES, axis=1))

    def compute_row_losses(self, logits: Device) -> Device:
        return sigmoid_losses(self.backend.xp, logits[:, 0], self.labels)[0]

    def center_labels(self) -> Device:
        return self.labels[:, None] - self.upload(self.priors[:, 1])


class SoftmaxLoss(Loss):
    logit_factor, label_dtype = 1, np.int32

    def compute_residuals(self, logits: Device) -> Device:
        losses = self.backend.xp.zeros(len(logits))
        for index in range(len(logits)):
            losses[index] = self.backend.softmax_residuals(logits[index], self._smooth(index, 0.0))
        return losses

    def compute_calibration_derivatives(
        self, scores: Device, targets: Host, points: Host, smoothing: float
    ) -> Derivatives:
        count, width = points.shape
        values = np.empty(count)
        gradients = np.empty(points.shape)
        hessians = np.empty((count, width, width))
        for index, target in enumerate(targets.tolist()):
            values[index], gradients[index], hessians[index] = self.backend.calibration_derivatives(
                scores[target],
                float(points[index, 0]),
                points[index, 1:],
                self._smooth(target, smoothing),
            )
        return Derivatives(values, gradients, hessians)

    def compute_row_losses(self, logits: Device) -> Device:
        xp, shifted = self.backend.xp, logits - logits.max(axis=1, keepdims=True)
        own = (shifted * self._expand_labels()).sum(axis=1)
        return xp.log(xp.exp(shifted, out=shifted).sum(axis=1)) - own

    def center_labels(self) -> Device:
        return self._expand_labels() - self.upload(self.priors)

    def _expand_labels(self) -> Device:
        return self.labels[:, None] == self.backend.xp.arange(self.priors.shape[1])[:, None]

    def _smooth(self, index: int, smoothing: float) -> Targets:
        return Targets(self.labels[index], self.weights, smoothing * self.priors[index])


def build_loss(
    backend: Backend, labels: Host, weights: Host, priors: Host, dtype: np.dtype[Any]
) -> Loss:
    """``labels`` is (T, n), ``weights`` is (n,) and ``priors`` is (T, k)."""
    loss_type = SigmoidLoss if priors.shape[1] == 2 else SoftmaxLoss
    return loss_type(backend, labels, weights, priors, dtype)


def compute_curvatures(backend: Backend, logits: Device) -> Host:
    """Return (T, n): the mean nonzero eigenvalue of each row's Hessian. This overwrites logits."""
    xp = backend.xp
    count, m, _ = logits.shape
    if m == 1:
        odds = xp.exp(-xp.abs(logits[:, 0]))
        return np.maximum(backend.to_host(odds / (1 + odds) ** 2), 5e-7)
    proba = (normalize(xp, shift_to_zero(logits[index]))[0] for index in range(count))
    squares = np.array([backend.to_host(backend.squared_norms(P.T)) for P in proba])
    return np.asarray(np.maximum(1 - squares, 1e-6) / (m - 1))


def center_outputs(values: Host) -> Host:
    """Subtract the mean of (T, m, ...) values over the classes. Log-odds stay as they are."""
    return (
        values if values.shape[1] == 1 else np.asarray(values - values.mean(axis=1, keepdims=True))
    )
