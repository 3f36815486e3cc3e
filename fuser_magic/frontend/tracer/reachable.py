"""A bounded breadth-first search of the objects that some values refer to. It runs none of their code."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable, Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from fuser_magic.frontend.source.functions import is_users_file, nested_code
from fuser_magic.frontend.trace.classes import ARRAY_LIBRARIES, class_of, library_of, package_of

_FARTHEST, _LONGEST = 6, 200
_TRANSPARENT = "builtins", "functools", "types", "collections"  # the search enters their objects, and the user's
_HISTORY = "In", "Out", "_ih", "_oh"


def _reachable(values: Iterable[Any], namespace: dict[str, Any]) -> Iterator[Any]:
    seen, level = {id(namespace)}, list(values)
    for _ in range(_FARTHEST):
        opened: list[Any] = []
        for thing in level:
            if id(thing) in seen:
                continue
            seen.add(id(thing))
            yield thing
            kind = class_of(thing)
            if kind is FunctionType:
                named = [dict.get(namespace, name) for name in _globals_of(thing, namespace)]
                opened.append((thing.__closure__, thing.__dict__, thing.__defaults__, *named))
            elif kind in (list, tuple, set) and len(thing) > _LONGEST:
                opened.append([next(iter(thing))])
            elif _is_users(thing) or _is_container(thing):
                opened.append(thing)
        level = gc.get_referents(*opened)


def _is_users(thing: Any) -> bool:
    """Whether it is a class of the user's, or an instance of one. A library's modules are under `site-packages`."""
    path = vars(sys.modules.get(name := _module_of(thing), sys)).get("__file__")
    return is_users_file(path) if type(path) is str else name not in sys.builtin_module_names


def _is_container(thing: Any) -> bool:
    kind = class_of(thing)
    if library_of(kind) not in _TRANSPARENT or kind in (type, ModuleType, BuiltinFunctionType):
        return False
    return not (issubclass(kind, dict) and dict.__len__(thing) > _LONGEST)


def _module_of(thing: Any) -> str:
    name = vars(type)["__module__"].__get__(thing if issubclass(type(thing), type) else type(thing))
    return name if type(name) is str else ""


def _globals_of(function: FunctionType, namespace: dict[str, Any]) -> Iterator[str]:
    if function.__globals__ is namespace:
        yield from (name for code in nested_code(function.__code__) for name in code.co_names)


def names_that_functions_read(namespace: dict[str, Any]) -> frozenset[str]:
    values = [value for name, value in namespace.items() if name not in _HISTORY]
    functions = (thing for thing in _reachable(values, namespace) if type(thing) is FunctionType)
    return frozenset(name for function in functions for name in _globals_of(function, namespace))


def may_lead_to_arrays(names: Iterable[str], namespace: dict[str, Any]) -> bool:
    """Whether code that uses these names could well do array work."""
    for thing in _reachable([namespace.get(name) for name in names], namespace):
        module = vars(thing).get("__name__", "") if type(thing) is ModuleType else _module_of(thing)
        if type(thing) is FunctionType and thing.__globals__ is not namespace:
            module = "numpy" if "np" in thing.__globals__ or "numpy" in thing.__globals__ else ""
        if package_of(module) in ARRAY_LIBRARIES:
            return True
    return False
