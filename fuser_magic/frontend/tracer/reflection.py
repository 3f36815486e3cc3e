"""Whether the code that follows a region could look at variables that it does not name.

Any function can, through its caller's frame, as `DataFrame.query` and debuggers do. So a variable is left unstored only
if that code works on nothing but arrays and numbers, with functions of libraries that are known not to look.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, TypeAlias

import numpy as np

from fuser_magic.frontend.trace import classes
from fuser_magic.frontend.trace.classes import class_of, defines, is_plain, library_of, package_of
from fuser_magic.frontend.trace.places import Scope
from fuser_magic.frontend.trace.values import Bound, Guarded, leaves
from fuser_magic.frontend.tracer.expressions import Closure
from fuser_magic.program.ir import Call

Path: TypeAlias = tuple[str, ...]
"""The attributes that are taken of a variable, one after another."""

_LIBRARIES = frozenset({*classes.ARRAY_LIBRARIES, "tqdm", "math", "time", "fuser_magic"})
# The libraries' other objects, such as a solver or a Dask graph, may hold a function of the user's.
_DATA = "ndarray", "Series", "DataFrame", "DataArray", "Generator", "RandomState", "_ArrayFunctionDispatcher"
_FUNCTIONS_THAT_LOOK = "eval", "query", "bmat", "r_", "c_"
_RUN_ANY_CODE = ast.Lambda, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom, ast.Await
_END_IN_A_DEBUGGER = ast.Raise, ast.Assert
_MOST_ITEMS, _DEEPEST = 32, 2


def may_look(later: Iterable[ast.AST], scope: Scope) -> bool:
    """Whether that code may use reflection. Only the answer no is guarded."""
    if (paths := _paths_in(later)) is None:
        return True
    if not paths:
        return False
    places, subjects = scope.places, []
    stores = places.stores
    for name, own in paths.items():
        place = places.resolved(scope.place(name))
        subjects += [(value, tuple(own)) for value in leaves(stores[place] if place in stores else place.contents())]
    subjects += [(value, ((),)) for place in stores if not place.is_variable for value in leaves(stores[place])]
    if any(isinstance(value, Closure | Bound) for value, _ in subjects):
        return True
    return not places.guards.ask(_are_inert, tuple(pair for pair in subjects if isinstance(pair[0], Guarded | Call)))


def _paths_in(roots: Iterable[ast.AST]) -> dict[str, dict[Path, None]] | None:
    """The attribute paths of each variable that is read, or None if the code may use reflection regardless."""
    found: dict[str, dict[Path, None]] = {}
    pending: list[tuple[ast.AST, Path]] = [(root, ()) for root in roots]
    while pending:
        match pending.pop():
            case ast.Attribute(value, name), path if name not in _FUNCTIONS_THAT_LOOK:
                pending.append((value, (name, *path)))
            case (ast.Name(name, ast.Load()), path) | (ast.AugAssign(ast.Name(name)), path) as pair:
                found.setdefault(name, {})[path] = None
                pending += [(pair[0].value, ())] if isinstance(pair[0], ast.AugAssign) else []
            case node, _ if isinstance(node, (ast.Attribute, *_RUN_ANY_CODE, *_END_IN_A_DEBUGGER)):
                return None
            case node, _:
                pending += [(child, ()) for child in ast.iter_child_nodes(node)]
    return found


def _are_inert(subjects: tuple[tuple[Any, tuple[Path, ...]], ...]) -> bool:
    return all(_is_inert(value) or all(_leads_to_inert(value, path) for path in paths) for value, paths in subjects)


def _leads_to_inert(value: Any, path: Path) -> bool:
    if not path:
        return False
    kind, (name, *rest) = class_of(value), path
    if kind is list:
        return name == "append"
    if not classes.sets_plainly(kind) or defines(kind, name, "__getattr__") or not defines(kind, "__dict__"):
        return False
    found = dict.get(vars(value), name)
    return _is_inert(found) or _leads_to_inert(found, tuple(rest))


def _is_inert(value: Any, depth: int = _DEEPEST) -> bool:
    """Whether every operation on the value runs only the code of Python and of `_LIBRARIES`."""
    kind = class_of(value)
    if kind is np.ndarray:
        return not value.dtype.hasobject
    if kind is ModuleType:
        return package_of(vars(value).get("__name__")) in _LIBRARIES
    if kind in classes.METACLASSES:
        return library_of(value) in _LIBRARIES or is_plain(value)
    if kind in (tuple, list, dict):
        items = (*value, *value.values()) if kind is dict and len(value) <= _MOST_ITEMS else value
        return depth > 0 and len(value) <= _MOST_ITEMS and all(_is_inert(item, depth - 1) for item in items)
    if kind is FunctionType or kind is BuiltinFunctionType:
        return package_of(value.__module__) in _LIBRARIES and value.__name__ not in _FUNCTIONS_THAT_LOOK
    if kind is np.ufunc:
        return "vectorized" not in value.__name__  # as `np.frompyfunc` names its own
    return is_plain(kind) or (library_of(kind) in _LIBRARIES and kind.__name__ in _DATA)
