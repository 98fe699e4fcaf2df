"""Query the operating system for the memory that this process can still allocate."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from preval._utils.cgroups import iterate_cgroups

# In a sandbox, some of these files are absent and others are incomplete.
_READ_ERRORS = (OSError, ValueError, IndexError)
# By controller, for cgroup v2 and v1: the file with the limit, and the fields of memory.stat.
_CGROUP_FILES = {
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


def get_available_host_bytes(root: Path = Path("/")) -> float:
    """Return the minimum of the bytes available to the system, the cgroup and ``ulimit -v``."""
    if sys.platform == "win32":
        return float("inf")
    available_bytes = [
        _read_system_headroom(root),
        *_read_ulimit_headroom(root),
        *_read_container_headroom(root),
    ]
    return max(min(available_bytes), 0)


def _read_system_headroom(root: Path) -> int:
    """Fall back to the total memory, since ``MemFree`` would reject feasible fits."""
    try:
        return 1024 * _read_field(root / "proc/meminfo", "MemAvailable:")
    except _READ_ERRORS:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _read_ulimit_headroom(root: Path) -> list[int]:
    import resource

    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space == resource.RLIM_INFINITY:
        return []
    with suppress(*_READ_ERRORS):
        address_space -= 1024 * _read_field(root / "proc/self/status", "VmSize:")
    return [address_space]


def _read_container_headroom(root: Path) -> list[int]:
    """The page cache counts as free, except shared memory and tmpfs, which cannot be evicted."""
    headroom = []
    for controller, directory in iterate_cgroups(root, _CGROUP_FILES):
        limit_file, usage_fields = _CGROUP_FILES[controller]
        with suppress(*_READ_ERRORS):  # not mounted here, or "max"
            headroom.append(int((directory / limit_file).read_text()))
            # The limit applies even if the usage is not reported.
            for name in usage_fields:
                headroom[-1] -= _read_field(directory / "memory.stat", name)
    return headroom


def _read_field(file: Path, name: str) -> int:
    tokens = file.read_text().split()
    return int(tokens[tokens.index(name) + 1])
