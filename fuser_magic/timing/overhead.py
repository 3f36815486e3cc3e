"""Adds up the time that a run spends in fuser_magic, which the plain code would not."""

from __future__ import annotations

import functools
from collections.abc import Callable
from time import perf_counter
from types import SimpleNamespace
from typing import Any, TypeVar

from fuser_magic.report.records import RunTiming

T = TypeVar("T")

# What rewritten code calls. None of these calls another, or the user's code.
_ENTRY_POINTS = "__init__", "as_written", "finished", "runs", "gives", "begin_loop", "has_iterations", "end_loop"


@functools.cache
def metered(frame_type: type[T]) -> type[T]:
    """A subclass whose entry points add their time to `session.timing`."""
    methods = {name: _metered(getattr(frame_type, name), *_cost_of_metering()) for name in _ENTRY_POINTS}
    return type(frame_type.__name__, (frame_type,), methods)


def _metered(method: Callable[..., Any], unseen: float, added: float) -> Callable[..., Any]:
    def measured(frame: Any, *args: Any) -> Any:
        started = perf_counter()
        result = method(frame, *args)
        timing = frame.session.timing
        timing.own_seconds += perf_counter() - started + unseen
        timing.added_seconds += added
        return result

    return measured


@functools.cache
def _cost_of_metering() -> tuple[float, float]:
    """For one call: the seconds that fall outside the two readings of the clock, and those that metering adds."""

    def bare(frame: Any, index: int) -> None:
        pass

    def seconds(method: Callable[..., Any], calls: int = 200) -> tuple[float, float]:
        frame, started = SimpleNamespace(session=SimpleNamespace(timing=RunTiming())), perf_counter()
        for index in range(calls):
            method(frame, index)
        return (perf_counter() - started) / calls, frame.session.timing.own_seconds / calls

    (whole, seen), (plain, _) = (min(seconds(each) for _ in range(5)) for each in (_metered(bare, 0.0, 0.0), bare))
    return whole - seen, whole - plain
