"""How many threads to use when the user does not say."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def default_threads() -> int:
    """The cores that this process may use, within its container's quota and OMP_NUM_THREADS."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    limits = [cores, *_quotas(_CGROUPS, _MEMBERSHIP)]
    return min([*limits, int(asked)] if asked.isdecimal() and int(asked) else limits)


@functools.cache
def _quotas(root: Path, membership: Path) -> list[int]:
    """In cores, for each control group that encloses this process and has one."""
    quotas = []
    for folder in _groups(root, membership):
        words = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
            quotas.append(math.ceil(int(words[0]) / int(words[1])))
    return quotas


def _groups(root: Path, membership: Path) -> Iterator[Path]:
    for line in _words(membership):
        controllers, _, name = line.partition(":")[2].partition(":")
        if not controllers or "cpu" in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (root / controllers / part for part in (group, *group.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except (OSError, ValueError):
        return []
