"""One run of a cell or of a `@fuse` function, and what its report will say."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Hashable, Mapping
from types import FunctionType
from typing import Any

from fuser_magic.backends import Program, ProgramOptions, prepare
from fuser_magic.errors import ScheduleError, UnfusedError
from fuser_magic.jit.batches import LoopBatches
from fuser_magic.jit.compiled_region import CompiledRegion
from fuser_magic.jit.frame import Frame
from fuser_magic.jit.inline_cache import InlineCache
from fuser_magic.jit.instrumented import InstrumentedCode, InstrumentedFunction
from fuser_magic.jit.options import Options
from fuser_magic.jit.policy import Policy, Vigilant
from fuser_magic.report.records import Launched, RunRecord, RunTiming, Source, Timing, Unfused
from fuser_magic.report.report import Report
from fuser_magic.runtime import kernel_cache
from fuser_magic.runtime.interrupts import reraise_if_interrupt


class Session:
    last: Session | tuple[Options, CompiledRegion, Any] | None = None  # a shortcut leaves only what a report needs

    root: InstrumentedCode | None = None
    source = Source("", ())
    capture_seconds = compile_seconds = seconds = 0.0
    compiled = 0
    note = ""
    deferred: Mapping[Hashable, Launched] = {}  # work that another library will run later

    def __init__(self, options: Options) -> None:
        if options.device == "cuda" and not options.dry_run:
            prepare("cuda")
        self.options = options
        self.policy = Vigilant() if options.strict else Policy()
        self.on_timing: Callable[[str, float], None] = _ignore_progress
        self.counters: dict[CompiledRegion, Any] = {}
        self.loops: list[LoopBatches] = []
        self.unfused: dict[Hashable, Unfused] = {}
        self.timings: dict[CompiledRegion, Timing] = {}
        self.private_sites: dict[InstrumentedCode, dict[int, InlineCache]] = {}  # those that no other run shares
        self.timing = RunTiming() if options.time and not options.dry_run else None
        self._report: Report | None = None
        self._thread: int | None = threading.get_ident()

    @property
    def is_open_here(self) -> bool:
        """A copy of the context may outlive the run, or go to another thread."""
        return self._thread == threading.get_ident()

    def end(self, seconds: float) -> None:
        self._thread = None
        self.seconds += seconds
        Session.last = self

    def frame_for(self, code_unit: InstrumentedFunction, variables: FunctionType) -> Frame:
        return Frame.of(self, code_unit, variables)

    def sites_of(self, code_unit: InstrumentedCode) -> dict[int, InlineCache]:
        key = self.options.plan_key
        return self.private_sites.setdefault(code_unit, {}) if key is None else code_unit.sites.setdefault(key, {})

    def make_ready(self, plan: CompiledRegion, frame: Frame) -> str:
        """Plans and compiles the kernels, or gives the reason why not."""
        if plan.region.on_gpu and self.options.device == "cpu":
            return "its arrays are on a GPU, and the device asked for is the CPU"
        if refusal := plan.refusal or self.policy.refusal_of(plan, frame, self):
            return refusal
        try:
            self._prepare(plan, frame)
        except Exception as error:
            plan.refusal = self.excuse(error)
        return plan.refusal

    def _prepare(self, plan: CompiledRegion, frame: Frame) -> None:
        started, compiled, options = time.perf_counter(), kernel_cache.compiled_so_far(), self.options
        if plan.region.graph:
            schedule = options.schedule if frame.code_unit is self.root else None
            chosen = ProgramOptions(
                "cuda" if options.device == "cuda" or plan.region.on_gpu else "cpu",
                options.fast_math,
                schedule,
                plan.elsewhere,
            )
            plan.program = Program(plan.region.graph, plan.region.placements, chosen)
            if not options.dry_run:
                plan.program.load()
        plan.is_ready = True
        self.compiled += kernel_cache.compiled_so_far() - compiled
        self.compile_seconds += time.perf_counter() - started

    def excuse(self, error: Exception) -> str:
        """What to say of a fault of ours, after which the original code runs. Raises what must not be hidden."""
        reraise_if_interrupt(error)
        is_users = isinstance(error, ScheduleError) or self.options.schedule is not None
        if isinstance(error, RecursionError) and not is_users:
            return "the code nests too deeply to be compiled"
        if is_users or self.options.strict or os.environ.get("FUSER_MAGIC_RAISE"):
            raise error
        return f"an internal error of fuser_magic ({type(error).__name__}: {error})"

    def note_unfused(self, key: Hashable, source: Source, line: int, op: str, reason: str, seconds: float) -> None:
        if self.options.strict:
            where = f"line {line}" + (f" of `{source.function}`" if source.function else "")
            raise UnfusedError(f"{where}: `{op}` is not fused, since {reason}")
        if key not in self.unfused:
            self.unfused[key] = Unfused(source, line, op, reason)
        self.unfused[key].seconds += seconds
        self.unfused[key].calls += 1

    def report(self) -> Report:
        self._report = self._report or Report(self.record())
        return self._report

    def record(self) -> RunRecord:
        launched = [
            Launched(
                plan.source,
                plan.region.graph,
                plan.program.kernels,
                plan.program.read(counters),
                plan.region.work,
                self.timings.get(plan),
                plan.region.reason,
            )
            for plan, counters in self.counters.items()
            if plan.program and plan.region.graph
        ]
        launched += self.deferred.values()
        times = self.seconds, self.capture_seconds, self.compile_seconds
        copies = sum(
            getattr(counters, "copy_seconds", 0.0) for plan, counters in self.counters.items() if not plan.region.on_gpu
        )
        return RunRecord(
            self.source,
            launched,
            list(self.unfused.values()),
            self.compiled,
            *times,
            self.options.dry_run,
            self.note,
            copies,
            self.timing,
        )


def _ignore_progress(label: str, fraction: float) -> None:
    pass


def latest_report() -> Report | None:
    if isinstance(last := Session.last, tuple):
        options, plan, counters = last
        last = Session.last = Session(options)
        last.source, last.counters = plan.source, {plan: counters}
    return last.report() if last else None
