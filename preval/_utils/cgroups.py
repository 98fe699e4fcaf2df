"""Locate the Linux control groups that limit this process."""

from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path


def iterate_cgroups(root: Path, controllers: Container[str]) -> Iterator[tuple[str, Path]]:
    """Yield each of ``controllers`` with the directories of its cgroup and that one's ancestors.

    The controller of cgroup v2 is the empty string.
    """
    with suppress(OSError, ValueError):  # not Linux, or a sandbox
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, names, path = line.split(":", 2)
            cgroup = Path(path.lstrip("/"))
            for name in filter(controllers.__contains__, names.split(",")):
                for level in (cgroup, *cgroup.parents):
                    yield name, root / "sys/fs/cgroup" / name / level
