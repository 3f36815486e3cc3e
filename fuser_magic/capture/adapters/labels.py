"""Labels are never worked out here. On each run the library does the operation itself, on stand-ins with no data."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

import numpy as np

from fuser_magic.capture.abstract.host import is_plain
from fuser_magic.capture.abstract.table import name_of, operation
from fuser_magic.capture.abstract.trace import Trace
from fuser_magic.capture.abstract.values import Array, Boundary, Foreseen, Host, Stop, Value, current
from fuser_magic.capture.adapters.wrapper import Spell, Wrapper, check_is_settled


class NeedsAligning(Exception):
    """The library wants to move a stand-in's elements."""


ALIGNING = "the operands' labels differ, and the library must align them"


class Labelled(Wrapper):
    """An array with labels. `data` has its values, and `shadow` is the library's object that has everything else."""

    @cached_property
    def data(self) -> Any:
        data = self.existing_data()
        if not data.label:
            data.label = self.label
        return data

    @cached_property
    def shadow(self) -> Host:
        return self.existing_shadow()

    def existing_data(self) -> Any:
        raise NotImplementedError

    def existing_shadow(self) -> Host:
        raise NotImplementedError

    def filled(self, data: str) -> str:
        """An expression for the real object, given one for its data."""
        raise NotImplementedError

    def rebuild(self, spell: Spell) -> str:
        data = spell(self.data)
        return data if self.trace.dry and isinstance(self.data, Array) else self.filled(data)

    def take_name(self, name: str, is_inner: bool) -> None:
        super().take_name(name, is_inner)
        if not self.host:
            self.trace.name(self.data, name, is_inner=is_inner)

    def check_arguments(
        self, rule: Callable[..., Value] | None, function: Any, /, *args: Value, **kwargs: Value
    ) -> None:
        """Refuses a function that has no rule, and an argument that its rule has no parameter for."""
        try:
            inspect.signature(rule or self.refuse(function)).bind(self.trace, *args, **kwargs)
        except TypeError:
            self.refuse(function)


def data_of(value: Value) -> Value:
    return value.data if isinstance(value, Labelled) else value


def rehearse(t: Trace, summary: Callable[[Any], Hashable], function: Any, *args: Value, **kwargs: Value) -> Host:
    """Calls a function on stand-ins, now and whenever the plan is about to run. `summary` of the result must hold."""
    check_is_settled(t)
    if t.accesses.writes and any(t.host.truth(t.host.call(_has_rich_attrs, each)) for each in t.wrappers):
        raise Boundary("the work before it writes to an array, which `attrs` may hold")
    host, name = t.host, f"s{len(t.host.lines)}_{len(t.preparations)}"
    keywords = "".join(f"{key!r}: {host.spell(value)}, " for key, value in kwargs.items())
    call = f"{host.constant(_outcome)}({host.constant(function)}, {host.spell(args)}, {{{keywords}}})"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = _outcome(function, current(args), {key: current(value) for key, value in kwargs.items()})
    if isinstance(result, Exception):
        rehearse_early(t)  # so that the refusal lasts only as long as its cause
        host.require(f"isinstance({call}, Exception)")
    if isinstance(result, NeedsAligning):
        raise Stop(ALIGNING)
    if isinstance(result, TypeError | AttributeError):  # the fault may be the stand-ins' own
        raise Stop(f"the library cannot do `{name_of(function)}` here without the data")
    if isinstance(result, Exception) or caught:
        complaint = type(result if isinstance(result, Exception) else caught[0].message).__name__
        raise Foreseen(f"the library has a complaint of its own about `{name_of(function)}` ({complaint})")
    t.preparations.append(f"{name} = {call}")
    t.preparations.append(f"if {host.constant(summary)}({name}) != {host.constant(summary(result))}: return False")
    return Host(name, result)


def rehearse_early(t: Trace) -> None:
    """Moves the rehearsals so far among the guards, which may then use their results."""
    t.host.lines += t.preparations
    t.preparations.clear()


def _has_rich_attrs(labelled: Any) -> bool:
    return not all(map(is_plain, getattr(labelled, "attrs", {}).values()))


def _outcome(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        with np.errstate(all="raise"):
            return function(*args, **kwargs)
    except Exception as error:
        return error.with_traceback(None)


def provided(condition: Any, value: Any) -> Any:
    """`value`. A kernel that finds the condition false anywhere leaves the work to the library."""
    return value


@operation("", provided)
def _provided(t: Trace, condition: Array, value: Array) -> Array:
    return t.new(t.checked(condition.node, value.node), [value], scalar=value.is_scalar)
