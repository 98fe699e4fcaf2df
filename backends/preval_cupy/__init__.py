"""The GPU backend of preval. Importing it does not import CuPy."""

from preval_cupy._backend import CupyBackend

__all__ = ["CupyBackend"]
