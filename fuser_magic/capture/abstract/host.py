"""The Python half of a plan: straight-line code that fetches values, computes scalars and checks the guards."""

from __future__ import annotations

import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fuser_magic.capture.abstract.values import Boundary, Host, Stop, Symbolic, Value, current, foreseeing, leaves

NUMBERS = frozenset({bool, int, float, complex, *(np.dtype(code).type for code in "?bBhHiIlLqQefdFD")})
_COMPARED_BY_VALUE = NUMBERS | {str, range, types.NoneType, types.EllipsisType}
_LONGEST_SEQUENCE = 256
_MOST_VALUES_TRIED = 3


def is_plain(value: Any) -> bool:
    """Whether operating on it can have no effect and run none of the user's code."""
    return type(value) in _COMPARED_BY_VALUE or type(value) is type or isinstance(value, np.dtype)


class HostProgram:
    def __init__(self, tried: dict[str, set[Any]]) -> None:
        self._tried = tried  # the values that earlier plans of the same place took as constants
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {}
        self.may_warn = False  # it does arithmetic on NumPy's scalars
        self.lists_change = False  # the region assigns to an item of some list
        self.objects_change = False  # it assigns to an item or an attribute of any object
        self.labels: dict[Host, str] = {}  # how the user spells them
        self._hosts: dict[str, Host] = {}
        self._expressions: dict[Host, str] = {}
        self._required: set[str] = set()
        self._constant_names: dict[int, str] = {}

    def constant(self, value: Any) -> str:
        if type(value) in (bool, types.NoneType) or (type(value) is int and abs(value) < 1 << 64):
            return f"({value!r})"
        name = self._constant_names.setdefault(id(value), f"c{len(self._constant_names)}")
        self.constants[name] = value
        return name

    def spell(self, value: Value) -> str:
        match value:
            case Host():
                return value.name
            case tuple() | list():
                items = "".join(f"{self.spell(item)}, " for item in value)
                return f"[{items}]" if isinstance(value, list) else f"({items})"
            case slice():
                return f"slice{self.spell((value.start, value.stop, value.step))}"
        return self.constant(value)

    def fixed(self, value: Any) -> Host:
        return Host(self.constant(value), value, fixed=True)

    def fetch(self, expression: str, value: Any) -> Host:
        """Later runs evaluate `expression`, and must get the type that `value` has."""
        if expression not in self._hosts:
            host = self._hosts[expression] = Host(f"v{len(self._hosts)}", value)
            self._expressions[host] = expression
            self.lines.append(f"{host.name} = {expression}")
            self.require(f"type({host.name}) is {self.constant(type(value))}")
        return self._hosts[expression]

    def require(self, condition: str) -> None:
        if condition not in self._required:
            self._required.add(condition)
            self.lines.append(f"if not ({condition}): return False")

    def call(self, function: Callable[..., Any], *args: Value, **kwargs: Value) -> Value:
        """Calls a function that has no effects. On constants it gives a constant."""
        with foreseeing():
            result = function(*current(args), **{key: current(value) for key, value in kwargs.items()})
        hosts = [leaf for leaf in leaves((args, tuple(kwargs.values()))) if isinstance(leaf, Host)]
        if not hosts:
            return result
        if all(host.fixed for host in hosts):
            return self.fixed(result)
        self.may_warn |= isinstance(result, np.generic) and function.__name__ not in ("getitem", "float64")
        return self.fetch(self._spell_call(function, args, kwargs), result)

    def call_anew(self, function: Callable[..., Any], *args: Value, **kwargs: Value) -> Host:
        """Calls a function whose result is mutable, and so is neither a constant nor shared with another call."""
        with foreseeing():
            result = function(*current(args), **{key: current(value) for key, value in kwargs.items()})
        self.may_warn = True
        return self.fetch(f"{self._spell_call(function, args, kwargs)}  # {len(self._hosts)}", result)

    def _spell_call(self, function: Any, args: tuple[Value, ...], kwargs: Mapping[str, Value]) -> str:
        keywords = [f"**{{{self.constant(key)}: {self.spell(value)}}}" for key, value in kwargs.items()]
        return f"{self.constant(function)}({', '.join([*map(self.spell, args), *keywords])})"

    def truth(self, value: Value) -> bool:
        """Takes a branch now, and guards that later runs take the same."""
        if isinstance(value, Symbolic):
            raise Stop("the value of an array decides what happens next")
        if isinstance(value, Host) and not (is_plain(value.value) or type(value.value) in (tuple, list)):
            raise Stop("the branch depends on an object whose truth is not known")
        holds = bool(value.value if isinstance(value, Host) else value)
        if isinstance(value, Host) and not value.fixed:
            self.require(value.name if holds else f"not {value.name}")
        return holds

    def items(self, value: Host) -> list[Value]:
        """The items of a tuple or a list, whose length is then guarded."""
        if len(value.value) > _LONGEST_SEQUENCE:
            raise Stop(f"it takes more than {_LONGEST_SEQUENCE} items")
        if self.lists_change and type(value.value) is list:
            raise Boundary("it reads a whole list, and the work before it changes one")
        if value.fixed:
            return list(map(self.fixed, value.value))
        self.require(f"len({value.name}) == {len(value.value)}")
        return [self.fetch(f"{value.name}[{place}]", item) for place, item in enumerate(value.value)]

    def known(self, value: Value) -> Any:
        """The constant that `value` is now. Later runs must agree."""
        match value:
            case tuple() | list():
                return type(value)(map(self.known, value))
            case slice():
                return slice(*self.known((value.start, value.stop, value.step)))
            case Symbolic():
                raise Stop("an argument that must be known beforehand is an array or is computed from one")
            case Host(fixed=True):
                return value.value
            case Host() if type(value.value) in (tuple, list):
                return type(value.value)(map(self.known, self.items(value)))
            case Host() if type(value.value) is slice:
                return slice(*(self.known(self.call(getattr, value, part)) for part in ("start", "stop", "step")))
            case Host() if is_plain(value.value) or callable(value.value):
                by_value = is_plain(value.value) and not isinstance(value.value, type)
                if type(value.value) in NUMBERS | {str}:
                    self._check_is_steady(value)
                self.require(f"{value.name} {'==' if by_value else 'is'} {self.constant(value.value)}")
                if isinstance(value.value, float | complex | np.inexact):  # 0.0 == -0.0
                    self.require(f"repr({value.name}) == {self.constant(repr(value.value))}")
                return value.value
            case Host():
                raise Stop(f"an argument is a {type(value.value).__name__}")
        return value

    def _check_is_steady(self, value: Host) -> None:
        tried = self._tried.setdefault(self._expressions.get(value, value.name), set())
        if value.value not in tried and len(tried) >= _MOST_VALUES_TRIED:
            raise Stop("a number that the kernel would be planned for keeps changing")
        tried.add(value.value)
