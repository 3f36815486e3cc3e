"""An array compiler that lives in a notebook: `%load_ext fuser_magic`, then put `%%fuse` above NumPy code."""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

from fuser_magic.errors import FuseError, ScheduleError, UnfusedError

if TYPE_CHECKING:
    from fuser_magic.decorator import fuse
    from fuser_magic.draws import rand_like
    from fuser_magic.frontend.trace.dry_arrays import meta
    from fuser_magic.notebook.extension import load_ipython_extension, unload_ipython_extension
    from fuser_magic.report.report import Report

__version__ = "0.1.0"
__all__ = [
    "FuseError",
    "Report",
    "ScheduleError",
    "UnfusedError",
    "fuse",
    "last_report",
    "load_ipython_extension",
    "meta",
    "rand_like",
    "unload_ipython_extension",
]

# Imported on first use, so that loading the package costs next to nothing and needs no IPython.
_MODULES = {
    "Report": "report.report",
    "fuse": "decorator",
    "load_ipython_extension": "notebook.extension",
    "meta": "frontend.trace.dry_arrays",
    "rand_like": "draws",
    "unload_ipython_extension": "notebook.extension",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def last_report() -> Report | None:
    """The report of the latest fused cell or call, or None if there has been none."""
    recorder = sys.modules.get(f"{__name__}.jit.recorder")
    report: Report | None = recorder.latest_report() if recorder else None
    return report
