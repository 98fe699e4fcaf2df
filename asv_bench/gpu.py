"""Time fits on a GPU against the CPU backend, the bare Gram product and a PyTorch probe.

The targets on an H100: 20 times the CPU's speed, 3 times the Gram product's time, a log-loss
within 1% of the CPU's, and 10 times the probe's speed.
"""

from importlib.util import find_spec

from benchmarks.data import compute_log_loss, generate_factor_data
from benchmarks.timing import compute_gram, measure_best_times, print_header, print_row

from preval import PreVal

SIZES = [(20_000, 50_000, 100), (1_000_000, 2_048, 100)]


def measure(n, p, k):
    import cupy

    X, y, *test = generate_factor_data(n, p, k)
    X_device, gpu_model, cpu_model = cupy.asarray(X), PreVal(), PreVal()
    cpu_model.fit(X[:9000, :600], y[:9000])  # compiles most of the kernels
    gpu_time, gram_time, cpu_time = measure_best_times(
        lambda: gpu_model.fit(X_device, y),
        lambda: float(compute_gram(X_device)[0, 0]),
        lambda: cpu_model.fit(X, y),
        seconds=12,
        max_rounds=3,
    )
    ratios = (
        cpu_time / gpu_time,
        gpu_time / gram_time,
        compute_log_loss(gpu_model, *test) / compute_log_loss(cpu_model, *test),
    )
    print_row(f"{n:,} × {p:,}", f"{gpu_time:.2f}", *(f"{ratio:.3f}" for ratio in ratios))


def beside_probe(n, p, k):
    """The probe is logistic regression with C = 1, after 100 iterations of L-BFGS."""
    import cupy
    import torch
    from torch.nn.functional import cross_entropy

    data = generate_factor_data(n, p, k)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    X, y, X_test, y_test = (torch.as_tensor(array, device=device) for array in data)
    X_device, model, losses = cupy.asarray(data.X), PreVal(), []

    def fit_probe():
        layer = torch.nn.Linear(p, k, device=device)
        optimizer = torch.optim.LBFGS(
            layer.parameters(), max_iter=100, line_search_fn="strong_wolfe"
        )

        def compute_loss():
            optimizer.zero_grad()
            loss = cross_entropy(layer(X), y) + layer.weight.square().sum() / (2 * n)
            loss.backward()
            return loss

        optimizer.step(compute_loss)
        losses.append(cross_entropy(layer(X_test), y_test).item())
        torch.cuda.empty_cache()  # CuPy cannot use memory that PyTorch has cached

    preval_time, probe_time = measure_best_times(
        lambda: model.fit(X_device, data.y), fit_probe, seconds=12, max_rounds=2
    )
    values = preval_time, probe_time / preval_time, compute_log_loss(model, *data[2:]), losses[-1]
    print_row(f"{n:,} × {p:,}, {k:,} classes", *(f"{value:.3f}" for value in values))


if __name__ == "__main__":
    print_header("Shape", "GPU, s", "CPU / GPU", "GPU / Gram product", "Log-loss: GPU / CPU")
    for size in SIZES:
        measure(*size)
    if find_spec("torch"):
        print_header("Shape", "GPU, s", "Probe / PreVal", "Log-loss", "The probe's")
        beside_probe(1_000_000, 1_024, 1_000)
