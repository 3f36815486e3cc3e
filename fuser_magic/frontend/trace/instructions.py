"""The host's half of a region as data: calls, guards on their results, and how they are printed as Python.

    Let(v0, Call(getitem, (namespace, "x")))          v0 = namespace['x']
    Guard(Call(type, (v0,)), np.ndarray)              if type_0(v0) is not ndarray_1: return False
    Do(Call(setitem, (namespace, "y", o0)))           namespace['y'] = o0

Capture evaluates the same calls as it records them, so a guard cannot disagree with the fact that it stands for.
"""

from __future__ import annotations

import keyword
import operator
import re
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from fuser_magic.frontend.trace.classes import is_immutable
from fuser_magic.frontend.trace.values import Guarded, Value

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True, eq=False)
class Call:
    """An operand is a `Guarded`, a `Call`, a constant, or a tuple, list or slice of operands."""

    function: Callable[..., Any]
    args: tuple[Value, ...]
    kwargs: Mapping[str, Value] = field(default_factory=dict)


@dataclass(frozen=True)
class Let:
    target: Guarded
    value: Value
    may_warn: bool = False  # it computes with NumPy, so it must raise rather than warn ahead of its time


@dataclass(frozen=True)
class Guard:
    value: Value
    expected: Any  # a bool is compared by truth, and a class or None by identity


@dataclass(frozen=True)
class Do:
    call: Call


Instruction: TypeAlias = Let | Guard | Do

_TEMPLATES: dict[int, str] = {
    id(operator.getitem): "{0}[{1}]",
    id(operator.setitem): "{0}[{1}] = {2}",
    id(operator.delitem): "del {0}[{1}]",
    id(operator.contains): "({1} in {0})",
    id(operator.is_): "({0} is {1})",
    id(operator.truth): "{0}",
    id(dict.get): "{0}.get({1})",
}
_ATTRIBUTE_TEMPLATES = {(id(getattr), 2): "{0}.{1}", (id(setattr), 3): "{0}.{1} = {2}", (id(delattr), 2): "del {0}.{1}"}


def printed_as(template: str) -> Callable[[F], F]:
    """Declares a faster spelling of a function. `{0}` is its first operand, and `{call}` the ordinary call."""

    def declare(function: F) -> F:
        _TEMPLATES[id(function)] = template
        return function

    return declare


class Printer:
    def __init__(self, fixed: Mapping[Guarded, Any]) -> None:
        self.constants: dict[str, Any] = {}  # the globals that the printed lines need
        self._fixed = fixed
        self._names: dict[int, str] = {}

    def lines(self, instructions: Iterable[Instruction]) -> list[str]:
        return list(map(self._line, instructions))

    def _line(self, instruction: Instruction) -> str:
        match instruction:
            case Let(target, value):
                return f"{target.name} = {self.operand(value)}"
            case Do(call):
                return self.operand(call)
            case Guard(value, bool(holds)):
                return f"if {'not ' * holds}{self.operand(value)}: return False"
        by_identity = instruction.expected is None or issubclass(type(instruction.expected), type)
        value, expected = map(self.operand, (instruction.value, instruction.expected))
        return f"if {value} {'is not' if by_identity else '!='} {expected}: return False"

    def operand(self, value: Value) -> str:
        kind = type(value)
        if kind is Guarded:
            return self.operand(self._fixed[value]) if value.fixed else str(value.name)
        if kind is Call:
            return self._call(value)
        if kind is tuple or kind is list:
            items = "".join(f"{self.operand(item)}, " for item in value)
            return f"[{items}]" if kind is list else f"({items})"
        if kind is slice:
            return self._call(Call(slice, (value.start, value.stop, value.step)))
        return self._constant(value)

    def _call(self, call: Call) -> str:
        function, args = call.function, list(map(self.operand, call.args))
        if (template := _ATTRIBUTE_TEMPLATES.get((id(function), len(args)))) and _is_identifier(call.args[1]):
            return template.format(f"({args[0]})" if args[0].isdigit() else args[0], call.args[1], *args[2:])
        if "{call}" not in (template := _TEMPLATES.get(id(function), "{call}")):
            return template.format(*args)
        keywords = [f"**{{{key!r}: {self.operand(value)}}}" for key, value in call.kwargs.items()]
        return template.format(*args, call=f"{self._constant(function)}({', '.join([*args, *keywords])})")

    def _constant(self, value: Any) -> str:
        kind = type(value)
        if kind is bool or kind is types.NoneType or kind is str or (kind is int and 0 <= value < 1 << 64):
            return repr(value)
        if id(value) not in self._names:
            is_class = issubclass(kind, type)
            has_name = is_class or kind is types.FunctionType or kind is types.BuiltinFunctionType
            stem = vars(type)["__name__"].__get__(value) if is_class else value.__name__ if has_name else "constant"
            name = f"{re.sub('[^a-zA-Z_]', '', stem)}_{len(self.constants)}"
            # A compiled region must not keep the user's classes alive, nor the code that holds the region.
            is_weak = (is_class and not is_immutable(value)) or kind is types.CodeType
            self.constants[name] = weakref.ref(value) if is_weak else value
            self._names[id(value)] = f"{name}()" if is_weak else name
        return self._names[id(value)]


def _is_identifier(name: Value) -> bool:
    return type(name) is str and name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
