"""The CPU backend of preval: NumPy arrays, SciPy's BLAS and Numba kernels."""

from preval_numpy._backend import NumpyBackend

__all__ = ["NumpyBackend"]
