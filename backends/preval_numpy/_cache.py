"""A disk cache of compiled kernels that rejects corrupt and stale entries.

Numba's cache tracks a kernel's source file but not its callees' files, and does not verify what it
loads. This subclass reuses Numba's cache directory and serialization. Each signature has one file,
which starts with a checksum of the backend's source and the compiled code.
"""

import hashlib
import pickle
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

_SOURCE_HASH = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
).hexdigest()
_CHECKSUM_BYTES = 32


class KernelCache(FunctionCache):  # type: ignore[misc]
    """The cache of one kernel. It raises ``RuntimeError`` if no directory is writable."""

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        # Numba's stamp covers a frozen application, which has no source files.
        self._source_version = (
            _SOURCE_HASH,
            self._impl.locator.get_source_stamp(),
            numba.__version__,
        )

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Return the compiled kernel, or None to have it compiled and saved again."""
        context.refresh()
        path = self._get_path(signature, context.codegen())
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        checksum, payload = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if checksum != self._compute_checksum(path, payload):
            return None
        return self._impl.rebuild(context, pickle.loads(payload))

    def save_overload(self, signature: Any, result: Any) -> None:
        """Write non-atomically: the checksum detects a truncated or concurrent write."""
        if self._impl.check_cachable(result):
            path = self._get_path(signature, result.codegen)
            payload = dumps(self._impl.reduce(result))
            with suppress(OSError):  # a full disk must not stop the fit
                self._impl.locator.ensure_cache_path()
                path.write_bytes(self._compute_checksum(path, payload) + payload)

    def _get_path(self, signature: Any, codegen: Any) -> Path:
        """Return a path without the source hash, so that a new kernel overwrites a stale one."""
        target = repr((signature, codegen.magic_tuple(), sys.implementation.cache_tag))
        name = f"{self._py_func.__module__}.{self._py_func.__qualname__}"
        digest = hashlib.sha256(target.encode()).hexdigest()
        return Path(self.cache_path, f"{name}.{digest[:16]}.nbc")

    def _compute_checksum(self, path: Path, payload: bytes) -> bytes:
        return hashlib.sha256(repr((self._source_version, path.name)).encode() + payload).digest()
