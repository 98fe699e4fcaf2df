"""Measure each register-tiled kernel of the CPU backend by disabling only that kernel.

Run `python asv_bench/tiles.py [shape ...]` on an idle machine. Each cell is the median ratio of a
fit's time without the kernel to that with it, so a value above 1 means that the kernel is faster. A
fit that never calls the kernel gives 1 up to noise.
"""

import argparse
import time

import numpy as np
from benchmarks.data import (
    generate_documents,
    generate_factor_data,
    generate_named_data,
    generate_skewed_data,
)
from benchmarks.timing import print_header, print_row

from preval import PreVal
from preval.backend import ArrayBackend
from preval_numpy import NumpyBackend

TIME_BUDGET_SECONDS = 300
TURN_SECONDS = 0.15
MIN_ROUND_COUNT = 3  # the first round may compile kernels
BLAS_IDLE_SECONDS = 0.15  # until the previous fit's BLAS threads stop spinning


class WithoutCholesky(NumpyBackend):
    def invert_leaf(self, M):
        return NumpyBackend(tiles=False).invert_leaf(M)


class WithoutCompressed(NumpyBackend):
    def multiply_compressed(self, A, B):
        return NumpyBackend(tiles=False).multiply_compressed(A, B)


class WithoutLogistic(NumpyBackend):
    def add_logistic_gradient(self, gradient, model, block, *arguments):
        base = ArrayBackend if isinstance(block, np.ndarray) else NumpyBackend
        return base.add_logistic_gradient(self, gradient, model, block, *arguments)


class WithoutProducts(NumpyBackend):
    def _prefers_tiles(self, A, B, upper=False):
        return False


VARIANTS = {
    "cholesky": WithoutCholesky,
    "compressed": WithoutCompressed,
    "logistic": WithoutLogistic,
    "products": WithoutProducts,
}
CASES = {  # data generator, estimator parameters
    "small": (lambda: generate_named_data("tiny"), {}),
    "small square": (lambda: generate_factor_data(200, 300, 2, n_test=1), {}),
    "wide": (lambda: generate_named_data("omics"), {}),
    "wide, 20 classes": (lambda: generate_named_data("wide"), {}),
    "square": (lambda: generate_factor_data(1_500, 1_000, 5, n_test=1), {}),
    "narrow tall": (lambda: generate_named_data("narrow"), {}),
    "refined dense": (lambda: generate_skewed_data("table"), {"refine": True}),
    "refined, 60 classes": (lambda: generate_skewed_data("many classes"), {"refine": True}),
    "sparse text, cg": (
        lambda: generate_documents(4_000, 30_000, k=10, word_count=50),
        {"solver": "cg"},
    ),
}


def measure_times(models, X, y, deadline):
    """Return (rounds, models) fit times. Rounds interleave the models, so load affects all."""
    rounds, round_seconds = [], 0.0
    while len(rounds) < MIN_ROUND_COUNT or time.perf_counter() + round_seconds < deadline:
        round_start = time.perf_counter()
        rounds.append([measure_best_time(model, X, y) for model in models])
        round_seconds = time.perf_counter() - round_start
    return np.array(rounds)


def measure_best_time(model, X, y):
    time.sleep(BLAS_IDLE_SECONDS)
    times = []
    while sum(times) < TURN_SECONDS:
        start = time.perf_counter()
        model.fit(X, y)
        times.append(time.perf_counter() - start)
    return min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", help=f"any of {list(CASES)}; by default, all")
    parser.add_argument("--seconds", type=float, default=TIME_BUDGET_SECONDS, help="time budget")
    arguments = parser.parse_args()
    names = arguments.shapes or list(CASES)
    if unknown := [name for name in names if name not in CASES]:
        parser.error(f"unknown shapes {unknown}; expected any of {list(CASES)}")
    if not NumpyBackend().tiles:
        parser.error("the register tiles require AVX2, which Numba's target does not have")

    start = time.perf_counter()
    print_header("Shape", "Rows × columns × classes", "With all tiles, ms", *VARIANTS)
    for case_number, name in enumerate(names, start=1):
        generate_data, parameters = CASES[name]
        X, y, *_ = generate_data()
        models = [PreVal(backend=cls(), **parameters) for cls in (NumpyBackend, *VARIANTS.values())]
        deadline = start + arguments.seconds * case_number / len(names)
        times = measure_times(models, X, y, deadline)
        dimensions = f"{X.shape[0]:,} × {X.shape[1]:,} × {len(np.unique(y))}"
        ratios = [f"{ratio:.2f}" for ratio in np.median(times[:, 1:] / times[:, :1], axis=0)]
        print_row(name, dimensions, f"{1000 * times[:, 0].min():.1f}", *ratios)


if __name__ == "__main__":
    main()
