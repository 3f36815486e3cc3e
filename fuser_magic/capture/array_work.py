"""Tells whether a step that Python ran was array work, which the report then lists."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fuser_magic.capture.abstract.table import name_of
from fuser_magic.capture.source.steps import InPlace, Reread, Step
from fuser_magic.capture.tracing.expressions import numpys_name, operator_of

_LIBRARIES = ("numpy", "scipy", "cupy", "cupyx", "pandas", "xarray", "dask")
_BUILTINS = sum, min, max, abs, any, all, pow, divmod, round, sorted
_ONLY_ASK = frozenset(
    [
        "shape",
        "ndim",
        "size",
        "item",
        "result_type",
        "can_cast",
        "isscalar",
        "iscomplexobj",
        "isrealobj",
        "shares_memory",
        "may_share_memory",
        "setflags",
        "get_array_module",
    ]
)


class Suspect(NamedTuple):
    """A step that may turn out to be array work."""

    op: str
    is_certain: bool
    has_arrays: bool = True
    owners: frozenset[int] = frozenset()  # the `id` of whatever owns an operand's memory

    def was_work(self, result: Any) -> bool:
        if self.is_certain:
            return True
        arrays = [value for value in _flattened([result]) if is_array(value)]
        if not arrays:
            return self.has_arrays and self.op != "getitem"
        return any(id(_owner(array)) not in self.owners for array in arrays)


def is_array(value: Any) -> bool:
    return getattr(type(value), "__array_ufunc__", None) is not None and getattr(value, "ndim", 1) > 0


def _owner(array: Any) -> Any:
    while (base := getattr(array, "base", None)) is not None:
        array = base
    return array


def _flattened(values: Sequence[Any]) -> list[Any]:
    return [item for value in values for item in (value[:64] if type(value) in (tuple, list) else [value])]


def suspect(step: Step, operands: Sequence[Any], is_foreign: bool = False) -> Suspect | None:
    """`is_foreign` marks a call to a function of the user's that cannot be entered."""
    node = step.node.target if isinstance(step.node, Reread) else step.node
    if isinstance(node, ast.BinOp | ast.UnaryOp | ast.Compare):
        function = operator_of(node.ops[0] if isinstance(node, ast.Compare) else node.op, isinstance(node, InPlace))
        return Suspect(numpys_name(function), True) if function and any(map(is_array, operands)) else None
    if isinstance(node, ast.Subscript) and is_array(operands[0]):
        is_labelled = not hasattr(operands[0], "base")  # picking a column or a coordinate is a view
        return (
            None
            if is_labelled and isinstance(operands[1], str)
            else Suspect("getitem", False, True, _owners(operands[:1]))
        )
    if isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Subscript) and len(operands) == 3:
        holder, key = (operands[step.operands.index(part)] for part in (target.value, target.slice))
        if isinstance(key, str) and not hasattr(holder, "base"):  # it adds a column or a coordinate
            return None
        indices = key if type(key) is tuple else [key]
        if is_array(holder) and not (
            len(indices) == holder.ndim and all(isinstance(i, int | np.integer) for i in indices)
        ):
            return Suspect("setitem", True)
    if isinstance(node, ast.Call) and operands:
        function, receiver = operands[0], getattr(operands[0], "__self__", None) if callable(operands[0]) else None
        arrays = [value for value in _flattened([receiver, *operands[1:]]) if is_array(value)]
        modules = (getattr(function, "__module__", None), type(function).__module__, type(receiver).__module__)
        is_numeric = any(str(module).partition(".")[0] in _LIBRARIES for module in modules)
        if (is_numeric or (arrays and (is_foreign or any(function is known for known in _BUILTINS)))) and name_of(
            function
        ) not in _ONLY_ASK:
            writes = isinstance(function, np.ufunc) or any(keyword.arg == "out" for keyword in node.keywords)
            return Suspect(name_of(function), bool(arrays and writes), bool(arrays), _owners(arrays))
    return None


def _owners(arrays: Sequence[Any]) -> frozenset[int]:
    return frozenset(id(_owner(array)) for array in arrays)
