"""Labels are never worked out here. On each run the library does the operation itself, on stand-ins with no data."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from fuser_magic.frontend.interop.wrapper import Wrapper, check_is_settled
from fuser_magic.frontend.trace.breaks import ExpectedError, GraphBreak, ResumableBreak
from fuser_magic.frontend.trace.classes import class_of, is_plain
from fuser_magic.frontend.trace.foreign import Realise
from fuser_magic.frontend.trace.table import name_of, operation
from fuser_magic.frontend.trace.trace import Trace
from fuser_magic.frontend.trace.values import Array, Guarded, Value
from fuser_magic.program.ir import Call


class NeedsAligning(Exception):
    """The library wants to move a stand-in's elements."""


ALIGNING = "the operands' labels differ, and the library must align them"


class Labelled(Wrapper):
    """An array with labels. `data` has its values, and `template` is the library's object that has everything else."""

    @cached_property
    def data(self) -> Any:
        data = self.existing_data()
        if not data.label:
            data.label = self.label
        return data

    @cached_property
    def template(self) -> Guarded:
        return self.existing_template()

    def existing_data(self) -> Any:
        raise NotImplementedError

    def existing_template(self) -> Guarded:
        raise NotImplementedError

    def filled(self, data: Value) -> Call:
        """An operand for the real object, given one for its data."""
        raise NotImplementedError

    def rebuild(self, real: Realise) -> Value:
        data = real(self.data)
        return data if self.trace.dry and isinstance(self.data, Array) else self.filled(data)

    def take_name(self, name: str, is_inner: bool) -> None:
        super().take_name(name, is_inner)
        if not self.guarded:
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


def rehearse(t: Trace, function: Any, *args: Value, **kwargs: Value) -> Guarded:
    """Calls a function on stand-ins, now and whenever the plan is about to run."""
    check_is_settled(t)
    guards = t.guards
    if t.accesses.writes and any(guards.ask(_has_rich_attrs, each) for each in t.wrappers):
        raise ResumableBreak("the work before it writes to an array, which `attrs` may hold")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = guards.call_late(_outcome, function, args, tuple(kwargs.items()))
    if issubclass(result.kind, Exception):
        guards.hoist_late_guards()  # so that the refusal lasts only as long as its cause
    if result.kind is NeedsAligning:
        raise GraphBreak(ALIGNING)
    if issubclass(result.kind, TypeError | AttributeError):  # the fault may be the stand-ins' own
        raise GraphBreak(f"the library cannot do `{name_of(function)}` here without the data")
    if issubclass(result.kind, Exception) or caught:
        complaint = (result.kind if issubclass(result.kind, Exception) else caught[0].category).__name__
        raise ExpectedError(f"the library has a complaint of its own about `{name_of(function)}` ({complaint})")
    return result


def _has_rich_attrs(labelled: Any) -> bool:
    return not all(is_plain(class_of(value)) for value in getattr(labelled, "attrs", {}).values())


def _outcome(function: Any, args: tuple[Any, ...], kwargs: tuple[tuple[str, Any], ...]) -> Any:
    try:
        with np.errstate(all="raise"):
            return function(*args, **dict(kwargs))
    except Exception as error:
        return error.with_traceback(None)


def provided(condition: Any, value: Any) -> Any:
    """`value`. A kernel that finds the condition false anywhere leaves the work to the library."""
    return value


@operation("", provided)
def _provided(t: Trace, condition: Array, value: Array) -> Array:
    return t.new(t.checked(condition.node, value.node), [value], scalar=value.is_scalar)
