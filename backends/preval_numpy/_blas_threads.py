"""Bound BLAS's threads through threadpoolctl, where that is installed."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

# A BLAS has one setting for the whole process, so concurrent fits share these.
_lock = threading.Lock()
_active_limits: list[int] = []
_original_counts: list[int] = []


@cache
def find_blas_libraries() -> list[Any]:
    """The search takes milliseconds. Reading or setting a library's thread count does not."""
    try:
        from threadpoolctl import ThreadpoolController
    except ImportError:
        return []
    libraries = ThreadpoolController().select(user_api="blas").lib_controllers
    return [library for library in libraries if library.get_num_threads()]


def get_blas_thread_counts() -> list[int]:
    """Return each library's count, without the limits of any running fits."""
    with _lock:
        return [*_original_counts] if _active_limits else _read_counts()


@contextmanager
def limit_blas_threads(count: int) -> Iterator[None]:
    """The least active limit applies. The last to end restores the original counts."""
    with _lock:
        if not _active_limits:
            _original_counts[:] = _read_counts()
        _set_limits([*_active_limits, count])
    try:
        yield
    finally:
        with _lock:
            remaining = _active_limits.copy()
            remaining.remove(count)
            _set_limits(remaining)


def _read_counts() -> list[int]:
    return [library.get_num_threads() for library in find_blas_libraries()]


def _set_limits(limits: list[int]) -> None:
    for library, original in zip(find_blas_libraries(), _original_counts, strict=True):
        if (count := min([original, *limits])) != min([original, *_active_limits]):
            library.set_num_threads(count)
    _active_limits[:] = limits
