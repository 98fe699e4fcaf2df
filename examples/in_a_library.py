"""A library function built on preval, and a custom backend for it to run on."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from matplotlib import pyplot
from sklearn.base import clone
from sklearn.datasets import load_digits

from preval import PreVal
from preval.backend import ArrayBackend
from preval.testing import check_backend


def searchlight(images, y, estimator=None, width=3):
    """Return the held-out accuracy of each square window of the images."""
    estimator = PreVal(n_jobs=1) if estimator is None else estimator
    windows = np.lib.stride_tricks.sliding_window_view(images, (width, width), axis=(1, 2))
    grid_shape = windows.shape[1:3]

    def compute_accuracy(index):
        X = windows[:, *index].reshape(len(y), -1)
        return clone(estimator).fit(X, y).loo_accuracy_

    with ThreadPoolExecutor() as pool:
        return np.reshape(list(pool.map(compute_accuracy, np.ndindex(grid_shape))), grid_shape)


class EinsumBackend(ArrayBackend):
    xp = np

    def squared_norms(self, A):
        return np.einsum("ij,ij->i", A, A, dtype=np.float64)


check_backend(EinsumBackend())

digits = load_digits()
default = searchlight(digits.images, digits.target)
custom = searchlight(digits.images, digits.target, PreVal(backend=EinsumBackend()))
print("the backends agree:", np.allclose(default, custom, atol=0.005))
print(f"best window's accuracy {default.max():.2f}")

figure, ax = pyplot.subplots(figsize=(5, 4), layout="constrained")
figure.colorbar(ax.imshow(default, extent=(0.5, 6.5, 6.5, 0.5)), label="Held-out accuracy")
ax.set(xlabel="Column of the window's centre", ylabel="Row of the window's centre")
figure.savefig("in_a_library.png", dpi=90)
