"""The contract between the core and a backend."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np

from preval._utils.types import Device, Host


class Summary(NamedTuple):
    """Column moments and row hashes of an (n, p) block, on the host.

    Attributes
    ----------
    mean, squares : ndarray of shape (p,)
        Weighted column means, and weighted sums of squared deviations from them.
    hashes : ndarray of shape (n,)
        The wrapping uint64 sum of :meth:`ArrayBackend.hash_entries` along each row.
    sums : ndarray of shape (n,)
        Row sums, in float64.
    tails : ndarray of shape (2, p), optional
        Weighted sums of the deviations' third and fourth powers. If they show that no column
        is heavy-tailed, the fit skips the outlier detection pass.
    """

    mean: Host
    squares: Host
    hashes: Host
    sums: Host
    tails: Host | None = None

    @classmethod
    def about(
        cls, shift: Host, weight: float, moments: Host, hashes: Host, sums: Host
    ) -> "Summary":
        """Build a summary from (4, p) weighted sums of the powers of deviations from any ``shift``.

        ``moments`` is overwritten.
        """
        first, second, third, fourth = moments
        mean_offset = first / (weight or 1.0)
        correction = mean_offset * first
        fourth -= mean_offset * (4 * third - mean_offset * (6 * second - 3 * correction))
        third -= mean_offset * (3 * second - 2 * correction)
        second -= correction
        return cls(shift + mean_offset, second, hashes, sums, moments[2:])


class GapSummary(NamedTuple):
    """Column statistics of an (n, p) block with missing values (NaN), on the host, in float64.

    Attributes
    ----------
    sums : ndarray of shape (p,)
        The weighted sum of each column's observed values.
    lacking : ndarray of shape (k, p)
        The total weight of the rows with a missing value, by class and column.
    """

    sums: Host
    lacking: Host


class Targets(NamedTuple):
    """Smoothed one-hot targets: ``floor``, plus ``1 - floor.sum()`` at class ``labels[i]``.

    Attributes
    ----------
    labels : device array of shape (n,)
        Class indices, int32.
    weights : device array of shape (n,)
        Row weights, in the dtype of the scores.
    floor : ndarray of shape (k,)
        The minimum target probability of each class.
    """

    labels: Device
    weights: Device
    floor: Host


class Derivatives(NamedTuple):
    """A log-loss and its derivatives with respect to (scale, k intercepts), on the host."""

    loss: float
    gradient: Host
    hessian: Host


class CompressedRows(NamedTuple):
    """A sparse matrix in CSR form, as device arrays. Its indices may have 32 or 64 bits."""

    starts: Device
    indices: Device
    values: Device


class LogisticModel(NamedTuple):
    """Logits are ``coefficients @ append((x - center) * scale, 1)``.

    Attributes
    ----------
    center, scale : device array of shape (p,)
        In float64.
    coefficients : device array of shape (k, p + 1)
        The last column holds the intercepts. Their dtype is the working precision.
    """

    center: Device
    scale: Device
    coefficients: Device


class Backend(Protocol):
    """An array namespace and the compute kernels of a fit.

    Arrays belong to ``xp`` unless annotated ``Host``. Scores have classes on the first
    axis. Matrices and vectors, outputs included, may be transposed or sliced views with any
    stride. Only the upper triangle of a symmetric matrix is meaningful.

    Attributes
    ----------
    block_bytes : int
        The preferred size of a block of X.
    keeps_sparse : bool
        Whether ``load`` keeps sparse blocks sparse, so that their size depends on their nonzeros.
    pads_groups : bool
        Whether ``solve_groups`` takes groups of different sizes in one padded batch.
    """

    block_bytes: int
    keeps_sparse: bool
    pads_groups: bool

    @property
    def xp(self) -> Any:
        """A NumPy-like namespace."""

    def activate(self, X: Any, n_jobs: int | None) -> AbstractContextManager["Backend"]:
        """Acquire the threads or the device for ``X``, and yield the backend to use."""

    def on_worker(self, block: Any, worker_index: int | None) -> AbstractContextManager[Any]:
        """Select a device for a Dask task.

        Workers that share the same devices have different values of ``worker_index``.
        """

    def count_workers(self) -> int:
        """Return the number of blocks that ``map_chunks`` can process at once."""

    def map_chunks(self, task: Callable[[int, int], Any], item_count: int) -> list[Any]:
        """Return ``task(start, stop)`` for each chunk of ``range(item_count)``, in order."""

    def free_memory(self) -> int | None:
        """Return the device's free bytes, or None if it uses the host's memory."""

    def to_device(self, array: Any) -> Device:
        """Return a host or device array as a device array, copying only if necessary."""

    def to_host(self, array: Device) -> Host:
        """Return a device array as a NumPy array."""

    def sort(self, keys: Host) -> Host:
        """Return uint64 keys in increasing order."""

    def argsort(self, keys: Host) -> Host:
        """Return the indices that sort uint64 keys. The sort need not be stable."""

    def load(self, block: Any) -> Device:
        """Return a dense or SciPy sparse block of any real type as float32 or float64."""

    def summarize(self, block: Device, weights: Host, keys: Host) -> Summary:
        """Summarize a loaded block in one pass. ``keys`` holds a uint64 hash key per column."""

    def summarize_gaps(self, block: Device, weights: Host, labels: Host, k: int) -> GapSummary:
        """Summarize a dense loaded block in one pass. ``labels`` holds int32 class indices."""

    def fill_gaps(self, block: Device, fill_values: Device, indicator_columns: Device) -> Device:
        """Copy a dense loaded block, imputing each NaN from the (p,) float64 ``fill_values``.

        A missing-value indicator is appended for each of ``indicator_columns``.
        """

    def standardize(
        self, block: Device, center: Device, scale: Device, row_scale: Device, dtype: np.dtype[Any]
    ) -> Device:
        """Return ``(block - center) * scale * row_scale[:, None]``, rounded to ``dtype`` last.

        The core only transposes the result and passes it to the next four kernels and to
        ``squared_norms``.
        """

    def add_gram(self, gram: Device, Z: Device, weight: float = 1.0) -> None:
        """Add ``weight * Z @ Z.T`` to the upper triangle of ``gram``, and only to that."""

    def multiply(self, A: Device, B: Device) -> Device:
        """Return ``A @ B`` in C order."""

    def multiply_compressed(self, A: CompressedRows, B: Device) -> Device:
        """Return ``A @ B`` in C order. ``A.values`` has the dtype of ``B``."""

    def class_sums(self, Z: Device, labels: Device, weights: Device, k: int) -> Device:
        """Return the (k, p) weighted sums of the rows of ``Z`` by class."""

    def multiply_triangular(self, B: Device, U: Device, transpose: bool = False) -> Device:
        """Return ``B @ U`` or ``B @ U.T`` for upper triangular U, overwriting a dense B with it."""

    def inverse_factor(self, gram: Device, shift: float) -> Device | None:
        """Return upper triangular U with ``U @ U.T == inv(gram + shift * I)``, or None."""

    def squared_norms(self, A: Device) -> Device:
        """Return each row's sum of squares, in float64."""

    def loo_scores(
        self, values: Device, gain: Device, label_gain: Device, labels: Device, prior: Device
    ) -> Device:
        """Return ``values * gain + (one_hot(labels) - prior[:, None]) * label_gain``.

        ``values`` is (k, n) and sets the result's dtype; the vectors are float64.
        """

    def solve_groups(
        self, V: Device, u: Device, group_rows: Device, rhs: Device, diagonal: float, sign: float
    ) -> None:
        """Solve ``(diagonal * I + sign * V[g] @ V[g].T - outer(u[g], u[g])) x = rhs[:, g].T``.

        This is done for each row g of ``group_rows``, and x replaces ``rhs[:, g]``. With
        ``pads_groups``, a row may be padded with its first entry. Padding is ignored.
        """

    def softmax_residuals(self, logits: Device, targets: Targets) -> Device | float:
        """Return the weighted log-loss, and replace the (k, n) logits with its gradient.

        The loss is a float64 scalar: a 0-d device array, which needs no synchronization, or a
        Python float. ``float(loss)`` reads either.
        """

    def calibration_derivatives(
        self, scores: Device, scale: float, intercepts: Host, targets: Targets
    ) -> Derivatives:
        """Return the weighted log-loss of ``scale * scores + intercepts[:, None]``."""

    def sigmoid_residuals(self, logits: Device, indicators: Device, weights: Device) -> Device:
        """Return the weighted log-loss per target, and replace the logits with its gradient.

        ``logits`` is (k, n), with one row per binary target. ``indicators`` is a (k, n) uint8 array
        of zeros and ones, and ``weights`` has the dtype of ``logits``.

        The losses are a (k,) float64 device array. A plugin may return a host array instead, so
        callers pass the result through ``to_device``.
        """

    def sigmoid_derivatives(
        self,
        scores: Device,
        indicators: Device,
        weights: Device,
        target_indices: Host,
        parameters: Host,
    ) -> Host:
        """Return (len(target_indices), 6) sums for the logits ``a * scores + b``.

        ``parameters`` has a row (a, b, floor, label_mass) for each of ``target_indices``. The
        smoothed target is ``floor + label_mass * indicators``. The sums are the weighted log-loss
        L, ∂L/∂a, ∂L/∂b, ∂²L/∂a², ∂²L/∂a∂b and ∂²L/∂b².
        """

    def add_logistic_gradient(
        self,
        gradient: Device,
        model: LogisticModel,
        block: Device,
        row_indices: Device,
        targets: Targets,
    ) -> Device | float:
        """Return the weighted log-loss of ``block[row_indices]``, and add its gradient in place.

        ``block`` is a result of ``load``. ``targets`` has an entry for each of ``row_indices``, and
        ``gradient`` has the shape and dtype of ``model.coefficients``. The loss is a float64
        scalar, as in ``softmax_residuals``.
        """
