"""The loss kernels leave their results on the device, and host results remain valid."""

import numpy as np
import pytest

from preval import testing
from preval.backend import ArrayBackend, LogisticModel, Targets
from preval_cupy import CupyBackend

LOSS_KERNELS = ("softmax_residuals", "add_logistic_gradient", "sigmoid_residuals")


class UnfusedBackend(CupyBackend):
    softmax_residuals = ArrayBackend.softmax_residuals
    add_logistic_gradient = ArrayBackend.add_logistic_gradient


class HostLossBackend(UnfusedBackend):
    def softmax_residuals(self, *arguments):
        return float(super().softmax_residuals(*arguments))

    def sigmoid_residuals(self, *arguments):
        return self.to_host(super().sigmoid_residuals(*arguments))


@pytest.fixture
def check_only_loss_kernels(monkeypatch):
    checks = [
        (name, check)
        for name, check in testing._generate_kernel_checks()
        if name.startswith(LOSS_KERNELS)
    ]
    monkeypatch.setattr(testing, "_generate_kernel_checks", lambda: checks)
    monkeypatch.setattr(testing, "_generate_fit_checks", tuple)


@pytest.mark.parametrize("backend_class", [CupyBackend, UnfusedBackend])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("block_bytes", [1 << 10, 1 << 20], ids=["many chunks", "one chunk"])
def test_loss_kernels_do_not_synchronize(fake_cupy, backend_class, dtype, block_bytes):
    n, p, k = 100, 4, 3
    backend = backend_class()
    backend.block_bytes, xp = block_bytes, backend.xp
    weights = xp.ones(n, dtype)
    targets = Targets(xp.zeros(n, np.int32), weights, np.zeros(k))
    model = LogisticModel(xp.zeros(p), xp.ones(p), xp.zeros((k, p + 1), dtype))
    gradient, X = xp.zeros((k, p + 1), dtype), xp.ones((n, p), dtype)
    fake_cupy.reset_costs()

    losses = [
        backend.softmax_residuals(xp.zeros((k, n), dtype), targets),
        backend.add_logistic_gradient(gradient, model, X, xp.arange(n), targets),
        backend.sigmoid_residuals(xp.zeros((k, n), dtype), xp.ones((k, n), np.uint8), weights),
    ]

    assert fake_cupy.costs.synchronizations == 0
    expected_losses = n * np.log(k), n * np.log(k), np.full(k, n * np.log(2))
    for loss, expected in zip(losses, expected_losses, strict=True):
        assert isinstance(loss, xp.ndarray)
        assert (loss.shape, loss.dtype) == (expected.shape, np.float64)
        np.testing.assert_allclose(backend.to_host(loss), expected, rtol=1e-6)


@pytest.mark.usefixtures("cupy", "check_only_loss_kernels")
@pytest.mark.parametrize("backend_class", [CupyBackend, UnfusedBackend, HostLossBackend])
def test_check_backend_accepts_device_and_host_losses(backend_class):
    testing.check_backend(backend_class())


@pytest.mark.usefixtures("cupy", "check_only_loss_kernels")
@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda loss: loss.astype(np.float32), r"float64 scalar loss, got float32 \(\)"),
        (lambda loss: loss.reshape(1), r"float64 scalar loss, got float64 \(1,\)"),
        (lambda loss: loss + 1, r"expected \S+, got \S+"),
    ],
    ids=["dtype", "shape", "value"],
)
def test_check_backend_rejects_an_invalid_device_loss(transform, message):
    class InvalidLossBackend(CupyBackend):
        def softmax_residuals(self, *arguments):
            return transform(super().softmax_residuals(*arguments))

    with pytest.raises(AssertionError, match=f"softmax_residuals .*{message}"):
        testing.check_backend(InvalidLossBackend())
