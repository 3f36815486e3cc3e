"""Inline caches. Each step at which regions start has one, and the first region whose guards pass is run."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Any

from fuser_magic.frontend.trace.region import Region
from fuser_magic.frontend.tracer.tracer import Running, Tracer
from fuser_magic.program.kernels import KernelOptions
from fuser_magic.program.passes import optimised
from fuser_magic.program.python import CompiledProgram, guards_only
from fuser_magic.report.records import Source

_MOST_REGIONS = 12
FREE_TRACES = 3
_TIME_PER_TRACE = 50  # after the free traces, tracing gets one part in this many of the time


class CompiledRegion:
    """An entry of an inline cache. Only its guards are compiled, until the policy admits its kernels."""

    def __init__(self, region: Region, start: int, source: Source, is_one_of_many: bool) -> None:
        self.region, self.start, self.source = region, start, source
        self.is_one_of_many = is_one_of_many  # its step has had many regions
        self.has_work = bool(region.work or region.program.effects)
        self.run = guards_only(region.program, self.has_work)
        self.compiled: CompiledProgram | None = None
        self.refusal = ""  # why it never will be compiled
        self.hotness = 0.0  # the seconds that it would have saved so far

    def compile(self, options: KernelOptions, is_dry: bool) -> None:
        compiled = CompiledProgram(optimised(replace(self.region.program, options=options)), is_dry)
        if not is_dry:
            compiled.load()
        self.compiled, self.run = compiled, compiled.run


class InlineCache:
    def __init__(self, start: int) -> None:
        self.start = start
        self.regions: list[CompiledRegion] = []  # the newest first
        self.traces = 0
        self.tried: dict[str, set[Any]] = {}
        self._not_before = 0.0

    def may_trace(self, free: int) -> bool:
        return self.traces < free or time.perf_counter() > self._not_before

    def trace(self, running: Running, source: Source, is_repeated: bool, is_dry: bool) -> CompiledRegion:
        """Traces and caches a region. A step that is not repeated may be specialised on any number of constants."""
        started = time.perf_counter()
        region, outputs = Tracer(running, self.start, self.tried if is_repeated else {}, is_dry).region()
        if outputs:
            outputs.places.release()
        new = CompiledRegion(region, self.start, source, self.traces >= FREE_TRACES)
        self.regions = [new, *self.regions[: _MOST_REGIONS - 1]]
        self.note_trace(started)
        return new

    def note_trace(self, started: float) -> None:
        self.traces, now = self.traces + 1, time.perf_counter()
        self._not_before = now + _TIME_PER_TRACE * (now - started)
