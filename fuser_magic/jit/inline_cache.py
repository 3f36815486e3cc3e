"""Inline caches. Each step at which regions start has one, and the first region whose guards pass is run."""

from __future__ import annotations

import math
import time
from dataclasses import replace
from functools import cached_property
from typing import Any

from fuser_magic.frontend.trace.region import Region
from fuser_magic.frontend.tracer.tracer import Running, Tracer
from fuser_magic.fusion.costs import LEAST_INEXACT_GAIN, estimate_tracing
from fuser_magic.jit.background import Job
from fuser_magic.jit.trial import Trial
from fuser_magic.program.kernels import KernelOptions
from fuser_magic.program.passes import optimised
from fuser_magic.program.python import CompiledProgram, Run, guards_only
from fuser_magic.program.relaxing import relaxed
from fuser_magic.report.records import Source
from fuser_magic.runtime.collector import collector_paused

_MOST_REGIONS = 12
FREE_TRACES = 2
_TIME_PER_TRACE, _MOST_TIME_PER_TRACE = 10, 1000  # after the free traces, tracing gets one part in so many of the time


class CompiledRegion:
    """An entry of an inline cache. Only its guards are compiled, until a policy admits its kernels."""

    compiled: CompiledProgram | None = None
    job: Job | None = None  # which compiles it
    optimising: Job | None = None  # replaces code that was compiled quickly
    trial: Trial | None = None  # while it is measured against NumPy
    refusal = ""  # why it never will be run
    tracing_seconds = 0.0  # as estimated
    hotness = 0.0  # the seconds that it would have saved so far

    def __init__(self, region: Region, cache: InlineCache, source: Source, fast_math: bool) -> None:
        self.region, self.start, self.source, self.limit = region, cache.start, source, cache.limit
        self.is_one_of_many = cache.traces >= FREE_TRACES  # its step has had many regions
        self.has_work = bool(region.work or region.program.effects)
        self.is_exact = region.is_exact and not (fast_math and region.graph and cache.limit is None)
        self.is_looping = bool(region.program.recurrence)
        self.is_small = bool(region.graph) and region.estimate.gain < LEAST_INEXACT_GAIN and not self.is_looping
        self.run = self.guards = guards_only(region.program, self.has_work)

    def compile(self, options: KernelOptions, is_dry: bool, quickly: bool = False) -> None:
        compiled = CompiledProgram(optimised(replace(self.region.program, options=options)), is_dry)
        if not is_dry:
            compiled.load(quickly)
        self.compiled = compiled

    @property
    def is_setup(self) -> bool:
        """Whether it only creates small arrays, such as `np.zeros(5)`, and reads none."""
        graph = self.region.graph
        return bool(graph and not graph.inputs and self.is_small)

    @cached_property
    def covers(self) -> Run:
        """Guards that pass wherever a new trace would also be exact, or would also be too small."""
        headroom = LEAST_INEXACT_GAIN / max(self.region.estimate.unfused_seconds, 1e-9)
        return guards_only(relaxed(self.region.program, math.inf if self.is_exact else max(headroom**0.4, 1)), False)


class InlineCache:
    def __init__(self, start: int, limit: int | None = None) -> None:
        """With a `limit`, its regions are exact, and end by that step."""
        self.start, self.limit = start, limit
        self.regions: list[CompiledRegion] = []  # the newest first
        self.traces = 0
        self.pace = self.hotness = 0.0  # the seconds that Python took over its statement: lately, and in all
        self.tried: dict[str, set[Any]] = {}
        self._not_before = 0.0

    def may_trace(self) -> bool:
        return time.perf_counter() > self._not_before

    @collector_paused()
    def trace(
        self, running: Running, source: Source, generalises: bool, is_dry: bool = False, fast_math: bool = False
    ) -> CompiledRegion:
        """Traces and caches a region. If it `generalises`, it ends before a constant that keeps changing."""
        started, tried = time.perf_counter(), self.tried if generalises else {}
        region, outputs = (tracer := Tracer(running, self.start, tried, is_dry, self.limit)).region()
        if outputs:
            outputs.places.release()
        new = CompiledRegion(region, self, source, fast_math)
        new.tracing_seconds = estimate_tracing(tracer.operations, len(region.program.guards))
        self.regions = [new, *self.regions[: _MOST_REGIONS - 1]]
        self.note_trace(started)
        return new

    def note_trace(self, started: float) -> None:
        self.traces, now = self.traces + 1, time.perf_counter()
        self._not_before = now + min(_TIME_PER_TRACE << min(self.traces, 10), _MOST_TIME_PER_TRACE) * (now - started)
