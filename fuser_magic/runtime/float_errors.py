"""Reproduces NumPy's handling of floating-point errors, according to `np.errstate` and the warning filters."""

from __future__ import annotations

import contextvars
import functools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fuser_magic.loops.ir import Fault
from fuser_magic.runtime.own_warnings import filters_in_force

_MESSAGES = {"divide": "divide by zero", "over": "overflow", "invalid": "invalid value"}
_SPELLED_OTHERWISE = {"sum": "reduce", "prod": "reduce", "mean": "reduce", "astype": "cast", "setitem": "cast"}


@dataclass(frozen=True, slots=True)
class FloatMode:
    actions: dict[str, Any]
    is_quiet: bool  # no fault matters
    interrupts: bool  # some fault does more than warn
    checks_underflow: bool

    def may_raise(self) -> bool:
        return not self.is_quiet and (self.interrupts or warnings_raise())


def _numpys_variable() -> contextvars.ContextVar[Any]:
    """`np.geterr` is too slow to call before every launch, so find where NumPy keeps its settings."""

    def find() -> contextvars.ContextVar[Any]:
        with np.errstate(all="ignore"):
            return next(iter(contextvars.copy_context()))

    return contextvars.Context().run(find)


settings = _numpys_variable().get


@functools.lru_cache(maxsize=16)
def mode_of(current_settings: object) -> FloatMode:
    actions = dict(np.geterr())
    others = {actions[kind] for kind in _MESSAGES}
    return FloatMode(actions, others == {"ignore"}, not others <= {"ignore", "warn"}, actions["under"] != "ignore")


def float_mode() -> FloatMode:
    return mode_of(settings(None))


_last_answer: list[tuple[list[Any], str, bool]] = [([], "", False)]  # replaced whole, since threads share it


def _may_raise(filters: Sequence[Any], default: str) -> bool:
    for action, message, category, module, line in filters:
        if issubclass(RuntimeWarning, category) and (action == "error" or not (message or module or line)):
            return bool(action == "error")
    return default == "error"


def warnings_raise() -> bool:
    """Whether the filters may turn one of NumPy's warnings into an error."""
    seen, default, raises = _last_answer[0]
    if filters_in_force() != seen or warnings.defaultaction != default:  # type: ignore[attr-defined]
        seen, default = list(filters_in_force()), warnings.defaultaction  # type: ignore[attr-defined]
        _last_answer[0] = seen, default, (raises := _may_raise(seen, default))
    return raises


def is_for_numpy_to_raise(faults: Sequence[Fault]) -> bool:
    actions = {float_mode().actions.get(fault.kind, "raise") for fault in faults} - {"ignore"}
    return bool(actions) and (actions != {"warn"} or warnings_raise())


class WarningLine(NamedTuple):
    """The line that Python would attribute an operation's warnings to. It may be in an inlined function."""

    line: int
    namespace: int  # among those that the region passes to `warn_of`


def warn_of(
    faults: Sequence[Fault],
    lines: Sequence[WarningLine],
    namespaces: Sequence[tuple[dict[str, Any], Any]],
    filename: str,
) -> None:
    """Issues each of NumPy's warnings once, in the order in which NumPy would first have."""
    in_order = sorted(faults, key=lambda f: (f.iteration, f.origin.warning_index, list(_MESSAGES).index(f.kind)))
    for kind, origin in dict.fromkeys(fault[:2] for fault in in_order):
        if float_mode().actions[kind] == "warn":
            place, op = lines[origin.warning_index], origin.warns_as or _SPELLED_OTHERWISE.get(origin.op, origin.op)
            (namespace, code), message = namespaces[place.namespace], f"{_MESSAGES[kind]} encountered in {op}"
            module, registry = namespace.get("__name__", "<string>"), namespace.setdefault("__warningregistry__", {})
            warnings.warn_explicit(
                message, RuntimeWarning, code.co_filename if code else filename, place.line, module, registry
            )
