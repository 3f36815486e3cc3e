"""The frame of a timed run. It adds up the time spent in fuser_magic, and times each region at its first launch."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from types import SimpleNamespace
from typing import Any

from fuser_magic.jit.frame import Frame
from fuser_magic.program.kernels import Executable
from fuser_magic.report.records import RunTiming
from fuser_magic.timing.regions import time_region

# What rewritten code calls. None of these calls another, or the user's code.
_ENTRY_POINTS = "__init__", "as_written", "finished", "runs", "gives", "begin_loop", "has_iterations", "end_loop"


class TimedFrame(Frame):
    def counters_for(self, executable: Executable) -> Any:
        if self._running not in (timings := self.session.recorder.timings):
            timings[self._running] = time_region(self, self._running)
        return super().counters_for(executable)


def _metered(method: Callable[..., Any], unseen: float, added: float) -> Callable[..., Any]:
    def measured(frame: Any, *args: Any) -> Any:
        started = perf_counter()
        result = method(frame, *args)
        timing = frame.session.recorder.timing
        timing.own_seconds += perf_counter() - started + unseen
        timing.added_seconds += added
        return result

    return measured


def _cost_of_metering() -> tuple[float, float]:
    """For one call: the seconds that fall outside the two readings of the clock, and those that metering adds."""

    def bare(frame: Any, index: int) -> None:
        pass

    def seconds(method: Callable[..., Any], calls: int = 200) -> tuple[float, float]:
        frame, started = (
            SimpleNamespace(session=SimpleNamespace(recorder=SimpleNamespace(timing=RunTiming()))),
            perf_counter(),
        )
        for index in range(calls):
            method(frame, index)
        return (perf_counter() - started) / calls, frame.session.recorder.timing.own_seconds / calls

    (whole, seen), (plain, _) = (min(seconds(each) for _ in range(5)) for each in (_metered(bare, 0.0, 0.0), bare))
    return whole - seen, whole - plain


_COSTS = _cost_of_metering()
for _name in _ENTRY_POINTS:
    setattr(TimedFrame, _name, _metered(getattr(Frame, _name), *_COSTS))
