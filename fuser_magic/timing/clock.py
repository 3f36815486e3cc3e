"""The clock of every measurement."""

from __future__ import annotations

import functools
import sys
from time import perf_counter
from types import ModuleType


def now() -> float:
    """The time once the GPU has done the work queued so far."""
    if (cupy := sys.modules.get("cupy")) and _has_a_gpu(cupy) and _is_in_use(cupy):
        cupy.cuda.get_current_stream().synchronize()
    return perf_counter()


@functools.cache
def _has_a_gpu(cupy: ModuleType) -> bool:
    try:
        return bool(cupy.cuda.runtime.getDeviceCount())
    except RuntimeError:
        return False


def _is_in_use(cupy: ModuleType) -> bool:
    """Libraries such as xarray import CuPy themselves, and synchronising would create a context on an idle GPU."""
    return "fuser_magic.backends.cuda.executable" in sys.modules or bool(cupy.get_default_memory_pool().total_bytes())
