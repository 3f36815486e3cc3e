"""What `np.errstate` and the warning filters ask for, and the warnings that NumPy would have given."""

from __future__ import annotations

import contextvars
import functools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fuser_magic.loops.ir import Fault

_MESSAGES = {"divide": "divide by zero", "over": "overflow", "invalid": "invalid value"}
_SPELLED_OTHERWISE = {"sum": "reduce", "prod": "reduce", "mean": "reduce", "astype": "cast", "setitem": "cast"}


class FloatMode(NamedTuple):
    actions: dict[str, Any]
    is_quiet: bool  # no fault matters
    interrupts: bool  # some fault does more than warn
    watches_underflow: bool


def _numpys_variable() -> contextvars.ContextVar[Any]:
    """`np.geterr` is too slow to call before every launch, so find where NumPy keeps its settings."""

    def find() -> contextvars.ContextVar[Any]:
        with np.errstate(all="ignore"):
            return next(iter(contextvars.copy_context()))

    return contextvars.Context().run(find)


_settings = _numpys_variable()


@functools.lru_cache(maxsize=16)
def _mode_of(settings: object) -> FloatMode:
    actions = dict(np.geterr())
    others = {actions[kind] for kind in _MESSAGES}
    return FloatMode(actions, others == {"ignore"}, not others <= {"ignore", "warn"}, actions["under"] != "ignore")


def float_mode() -> FloatMode:
    return _mode_of(_settings.get(None))


class _Filters:
    seen: Sequence[Any] = ()
    raises = False


def warnings_raise() -> bool:
    if warnings.filters != _Filters.seen:
        relevant = [rule for rule in warnings.filters if issubclass(RuntimeWarning, rule[2])]
        last = next(
            (place for place, rule in enumerate(relevant) if not (rule[1] or rule[3] or rule[4])), len(relevant)
        )
        _Filters.raises, _Filters.seen = (
            any(rule[0] == "error" for rule in relevant[: last + 1]),
            list(warnings.filters),
        )
    return _Filters.raises


def is_for_numpy_to_raise(faults: Sequence[Fault]) -> bool:
    actions = {float_mode().actions.get(fault.kind, "raise") for fault in faults} - {"ignore"}
    return bool(actions) and (actions != {"warn"} or warnings_raise())


def warn_of(faults: Sequence[Fault], filename: str, namespace: dict[str, Any]) -> None:
    for kind, origin in faults:
        if float_mode().actions[kind] == "warn":
            message = f"{_MESSAGES[kind]} encountered in {_SPELLED_OTHERWISE.get(origin.op, origin.op)}"
            module, registry = namespace.get("__name__", "<string>"), namespace.setdefault("__warningregistry__", {})
            warnings.warn_explicit(message, RuntimeWarning, filename, origin.line, module, registry)
