"""Other libraries' arrays. An adapter is imported on meeting one of its values, so its library is loaded by then."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

from fuser_magic.frontend.interop.wrapper import Wrapper, wrapper_among
from fuser_magic.frontend.trace.classes import library_of
from fuser_magic.frontend.trace.effects import Action
from fuser_magic.frontend.trace.values import Guarded, Value

if TYPE_CHECKING:
    from fuser_magic.frontend.trace.trace import Trace

__all__ = ["Wrapper", "declare_library_of", "wrapped", "wrapper_among"]

_ADAPTERS = {  # each has `WRAPPERS`, by the exact type that they stand for
    ("numpy", "memmap"): "memmaps",
    ("pandas", "Series"): "series",
    ("pandas", "DataFrame"): "series",
    ("xarray", "DataArray"): "data_arrays",
    ("xarray", "Dataset"): "data_arrays",
    ("dask", "Array"): "dask_arrays",
}
_WITH_FUNCTIONS = {"xarray.computation": "data_arrays", "xarray.core": "data_arrays", "dask.array": "dask_arrays"}


def wrapped(t: Trace, host: Guarded) -> Value:
    """A wrapper if the value is of an adapted type, and otherwise `host` itself."""
    if not (adapter := _ADAPTERS.get((library_of(host.kind), host.kind.__name__))):
        return host
    if host not in t.wrappers and (wrapper := _imported(adapter).WRAPPERS.get(host.kind)):
        t.wrappers[host] = wrapper(t, host)
        t.log.record(Action.MAKE)
    return t.wrappers.get(host, host)


def declare_library_of(function: Any) -> None:
    """Adds a library's own functions, such as `xarray.where`, to the table of operations."""
    home = function.__module__ if type(function).__name__ == "function" else type(function).__module__
    if adapter := _WITH_FUNCTIONS.get(".".join(str(home).split(".")[:2])):
        _imported(adapter)


def _imported(adapter: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{adapter}")
