"""The CuPy backend: fused CUDA kernels, and workarounds for CuPy's silent failures."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from typing import Any

import numpy as np

from preval._utils.arrays import get_float_dtype, is_instance, is_on_gpu
from preval._utils.types import Device, Host
from preval.backend import (
    ArrayBackend,
    Backend,
    CompressedRows,
    Derivatives,
    LogisticModel,
    Summary,
    Targets,
)
from preval.backend._devices import to_host
from preval_cupy import _kernels, _transfers

_MAX_SUM_LENGTH = 1 << 16  # float32 terms per partial sum, to bound the rounding error
_MAX_HOST_SORT_SIZE = 1 << 15  # sorting this many keys on the host costs one GPU round trip


class CupyBackend(ArrayBackend):
    """The GPU backend. It uses the device that holds X, or else the current one."""

    block_bytes = 256 << 20
    leaf_order = 2048
    panel_rows = 512
    pads_groups = True
    _device_id: int | None = None
    _n_jobs: int | None = 1

    @property
    def xp(self) -> Any:
        try:
            import cupy
        except ImportError as error:
            raise ImportError(
                "The 'cupy' backend needs CuPy. Install preval's cuda12 or cuda13 extra, to match "
                'the CUDA version that nvidia-smi shows, or use backend="numpy".'
            ) from error
        return cupy

    @contextmanager
    def activate(self, X: Any, n_jobs: int | None) -> Iterator[Backend]:
        cupy = self.xp
        _require_cuda(cupy)
        with cupy.cuda.Device(int(X.__dlpack_device__()[1]) if is_on_gpu(X) else None) as device:
            active = copy(self)
            active._device_id = device.id
            active._n_jobs = n_jobs
            active.block_bytes = min(self.block_bytes, max(self.free_memory() // 64, 1 << 20))
            try:
                yield active
            except cupy.cuda.memory.OutOfMemoryError as error:
                raise MemoryError(
                    f"The GPU ran out of memory ({error}). Keep X on the host, from where it is "
                    'uploaded in blocks; set max_memory lower; or use backend="numpy".'
                ) from None

    def on_worker(self, block: Any, worker_index: int | None) -> AbstractContextManager[Any]:
        cuda = self.xp.cuda
        device_id = (
            self._device_id
            if worker_index is None
            else worker_index % cuda.runtime.getDeviceCount()
        )
        device: AbstractContextManager[Any] = cuda.Device(
            block.device.id if is_on_gpu(block) else device_id
        )
        return device

    def free_memory(self) -> int:
        """Include the cached blocks of CuPy's memory pool, and respect the pool's limit."""
        pool = self.xp.get_default_memory_pool()
        (available_bytes, _) = self.xp.cuda.runtime.memGetInfo()
        available_bytes += pool.free_bytes()
        return int(
            min(available_bytes, pool.get_limit() - pool.used_bytes())
            if pool.get_limit()
            else available_bytes
        )

    def to_device(self, array: Any) -> Device:
        cupy = self.xp
        if isinstance(array, cupy.ndarray):
            return array
        if is_on_gpu(array):
            with cupy.cuda.Device(int(array.__dlpack_device__()[1])):
                if is_instance(array, "torch", "Tensor"):
                    is_bfloat16 = "bfloat" in str(array.dtype)
                    array = array.detach().float() if is_bfloat16 else array.detach()
                return cupy.from_dlpack(array)
        array = np.asarray(to_host(array))
        is_unsupported = not array.dtype.isnative or (
            array.dtype.kind == "f" and array.itemsize > 8
        )
        dtype = get_float_dtype(array.dtype) if is_unsupported else array.dtype
        return _transfers.upload(cupy, array, dtype, self._transfer_limits)

    def to_host(self, array: Device) -> Host:
        return _transfers.download(self.xp, array, self._transfer_limits)

    def sort(self, keys: Host) -> Host:
        if len(keys) <= _MAX_HOST_SORT_SIZE:
            return super().sort(keys)
        return self.to_host(self.xp.sort(self.to_device(keys)))

    def argsort(self, keys: Host) -> Host:
        if len(keys) <= _MAX_HOST_SORT_SIZE:
            return super().argsort(keys)
        return self.to_host(self.xp.argsort(self.to_device(keys)))

    def summarize(self, block: Device, weights: Host, keys: Host) -> Summary:
        (n, p), shift = block.shape, block[int(weights.argmax())].astype(np.float64)
        vectors = map(self.to_device, (weights, keys))
        moments, hashes, sums = _kernels.compute_shifted_sums(self.xp, block, shift, *vectors)
        # Each device-to-host copy synchronizes, so pack all results into one uint64 array.
        parts = [part.view(np.uint64) for part in (shift, moments.reshape(-1), sums, hashes)]
        *floats, host_hashes = np.split(
            self.to_host(self.xp.concatenate(parts)), [p, 5 * p, 5 * p + n]
        )
        host_shift, host_moments, host_sums = (part.view(np.float64) for part in floats)
        return Summary.about(
            host_shift, weights.sum(), host_moments.reshape(4, p), host_hashes, host_sums
        )

    def standardize(
        self, block: Device, center: Device, scale: Device, row_scale: Device, dtype: np.dtype[Any]
    ) -> Device:
        return _kernels.standardize(self.xp, block, center, scale, row_scale, dtype)

    def multiply(self, A: Device, B: Device) -> Device:
        if os.environ.get("CUPY_TF32", "0") not in ("", "0"):  # TF32 has a 10-bit mantissa
            product = A.astype(np.float64, copy=False) @ B.astype(np.float64, copy=False)
            return self.xp.ascontiguousarray(product, A.dtype)
        (row_count, depth), chunk_count = A.shape, A.shape[1] // _MAX_SUM_LENGTH
        if (
            A.dtype != np.float32
            or chunk_count < 2
            or chunk_count * row_count * B.shape[1] > self.block_bytes // 4
        ):
            return super().multiply(A, B)
        # One batched product gives the partial sums, which are then added in float64.
        divisible_depth = depth - depth % chunk_count
        left = A[:, :divisible_depth].reshape(row_count, chunk_count, -1).transpose(1, 0, 2)
        total = (left @ B[:divisible_depth].reshape(chunk_count, -1, B.shape[1])).sum(
            axis=0, dtype=np.float64
        )
        if divisible_depth < depth:
            total += A[:, divisible_depth:] @ B[divisible_depth:]
        return self.xp.ascontiguousarray(total, A.dtype)

    def multiply_compressed(self, A: CompressedRows, B: Device) -> Device:
        return _kernels.multiply_compressed(self.xp, A, B)

    def squared_norms(self, A: Device) -> Device:
        return _kernels.compute_squared_norms(self.xp, A)

    def shifted_triangle(self, gram: Device, shift: float) -> Device:
        return _kernels.copy_shifted_triangle(self.xp, gram, shift)

    def loo_scores(
        self, values: Device, gain: Device, label_gain: Device, labels: Device, prior: Device
    ) -> Device:
        return _kernels.compute_loo_scores(self.xp, values, gain, label_gain, labels, prior)

    def softmax_residuals(self, logits: Device, targets: Targets) -> Device:
        return _kernels.compute_softmax_residuals(self.xp, logits, targets)

    def calibration_derivatives(
        self, scores: Device, scale: float, intercepts: Host, targets: Targets
    ) -> Derivatives:
        k, parts = len(scores), []
        for rows, chunk_targets in self._split_targets(targets, k):
            sums, scaled_proba = _kernels.compute_softmax_sums(
                self.xp, scores[:, rows], scale, intercepts, chunk_targets
            )
            parts.append(self.xp.concatenate([sums, self.multiply(scaled_proba, scaled_proba.T)]))
            parts = [sum(parts[1:], parts[0])]
        total = self.to_host(parts[0])
        return self.assemble(float(total[4, 0]), total[:4], np.triu(total[5:]))

    def add_logistic_gradient(
        self,
        gradient: Device,
        model: LogisticModel,
        block: Device,
        row_indices: Device,
        targets: Targets,
    ) -> Device:
        losses = []
        for chunk, chunk_targets in self._split_targets(targets, sum(gradient.shape) / 2):
            Z = _kernels.gather_design_rows(
                self.xp, block, row_indices[chunk], *model[:2], gradient.dtype
            )
            logits = self.multiply(model.coefficients, Z.T)
            losses.append(_kernels.compute_softmax_residuals(self.xp, logits, chunk_targets))
            gradient += self.multiply(logits, Z)
        return sum(losses[1:], losses[0])

    def invert_leaf(self, M: Device) -> bool:
        import cupyx
        from cupyx.scipy.linalg import solve_triangular

        cupy = self.xp
        try:
            with cupyx.errstate(linalg="raise"):  # by default a failure passes silently
                lower = cupy.linalg.cholesky(M.T)  # it reads only the lower triangle
        except np.linalg.LinAlgError:
            return False
        M[...] = solve_triangular(lower, cupy.eye(M.shape[0], dtype=M.dtype), lower=True).T
        return True

    @property
    def _transfer_limits(self) -> _transfers.TransferLimits:
        return _transfers.TransferLimits(self.block_bytes, self._n_jobs)


def _require_cuda(cupy: Any) -> None:
    try:
        cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise RuntimeError(
            f"CuPy found no usable GPU ({error}). Install an NVIDIA driver that supports CuPy's "
            'CUDA version and check it with nvidia-smi, or use backend="numpy".'
        ) from error
    try:
        import cupyx.scipy.linalg  # noqa: F401
    except ImportError as error:
        raise ImportError(
            "CuPy cannot load the CUDA libraries. Install the CUDA Toolkit, or run "
            'pip install "cupy-cuda12x[ctk]" or "cupy-cuda13x[ctk]" to match your CuPy.'
        ) from error
