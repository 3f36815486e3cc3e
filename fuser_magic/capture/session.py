"""One run of a cell or of a `@fuse` function: the policy for when fusing pays, and what the report will say."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Hashable
from types import FunctionType
from typing import Any

from fuser_magic.capture.frame import Frame
from fuser_magic.capture.options import Options
from fuser_magic.capture.plan import Plan
from fuser_magic.capture.routine import Routine
from fuser_magic.capture.site import Site
from fuser_magic.capture.tracing.gain import estimate_compiling
from fuser_magic.capture.turns import Loop
from fuser_magic.errors import ScheduleError, UnfusedError
from fuser_magic.report.records import Launched, RunRecord, Source, Timing, Unfused
from fuser_magic.report.report import Report
from fuser_magic.runtime import kernel_cache
from fuser_magic.runtime.program import Program, ProgramOptions

TOO_SMALL = "the work is too small to gain from a kernel (--force fuses it anyway)"
NOT_HOT = "it has not run often enough to repay compiling (--force fuses it anyway)"
_WORTH_A_KERNEL = 0.5e-3  # seconds saved by one run
_PLANNING = 5e-3
_ALWAYS_WATCHED = 4


class Session:
    last: Session | None = None

    # Defaults live on the class, since a call of a `@fuse` function makes a session and has microseconds to spare.
    progress = 0  # counts launches, so that loops can tell whether watching them is of use
    root: Routine | None = None
    source = Source("", ())
    capture_seconds = compile_seconds = seconds = 0.0
    compiled = 0
    note = ""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.tallies: dict[Plan, Any] = {}
        self.loops: list[Loop] = []
        self.unfused: dict[Hashable, Unfused] = {}
        self.timings: dict[Plan, Timing] = {}
        self._own: dict[Hashable, Any] = {}  # plans that no other run shares, visits, and refusals

    def frame_for(self, routine: Routine, variables: FunctionType) -> Frame:
        return Frame(self, routine, variables.__globals__, variables.__code__.co_freevars, variables.__closure__ or ())

    def sites_of(self, routine: Routine) -> dict[int, Site]:
        key = self.options.plan_key
        sites: dict[int, Site] = self._own.setdefault(routine, {}) if key is None else routine.sites.setdefault(key, {})
        return sites

    def visit(self, place: Hashable) -> int:
        """How often in a row a function or a loop has been entered with no launch between. 0 if it is to be left alone."""
        visits, progress = self._own.get(("visits", place), (0, 0))
        visits = visits + 1 if progress == self.progress else 1
        self._own["visits", place] = visits, self.progress
        return visits if visits <= _ALWAYS_WATCHED or not visits & (visits - 1) or self.options.strict else 0

    def refusal_of(self, plan: Plan, frame: Frame) -> str:
        """Why the plan is not to run now, if so. Otherwise it is ready."""
        region, options = plan.region, self.options
        if plan.refusal:
            return plan.refusal
        if region.graph and not (options.forces or (frame.runs_once and not options.only_where_it_pays)):
            turns = max(frame.visits, math.prod(loop.expected_turns for loop in self.loops))
            gain = region.gain + _REPEAT_GAIN * (plan.loop is not None)
            if gain <= 0:
                return TOO_SMALL
            plan.heat += gain if ("cold", plan) in self._own else gain * turns
            self._own["cold", plan] = True
            is_asked_for = frame.routine is self.root and not self.loops and not options.only_where_it_pays
            is_large = (
                gain > (_PLANNING if frame.site_is_unsteady else _WORTH_A_KERNEL) and not options.only_where_it_pays
            )
            if not (is_asked_for or is_large or max(plan.heat, gain * turns) > estimate_compiling(region.graph)):
                return NOT_HOT
        try:
            self._prepare(plan, frame)
        except Exception as error:
            plan.refusal = self.excuse(error)
        return plan.refusal

    def _prepare(self, plan: Plan, frame: Frame) -> None:
        started, compiled, options = time.perf_counter(), kernel_cache.compiled_so_far(), self.options
        if plan.region.graph:
            schedule = options.schedule if frame.routine is self.root else None
            chosen = ProgramOptions("cpu", options.fast_math, schedule, plan.elsewhere)
            plan.program = Program(plan.region.graph, plan.region.placements, chosen)
            if not options.dry_run:
                plan.program.load(for_repeat=plan.loop is not None)
        plan.is_ready = True
        self.compiled += kernel_cache.compiled_so_far() - compiled
        self.compile_seconds += time.perf_counter() - started

    def excuse(self, error: Exception) -> str:
        """The reason to give for a fault of ours, after which the original code runs. Raises what must not be hidden."""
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
        if "report" not in self._own:
            self._own["report"] = Report(self._record())
        report: Report = self._own["report"]
        return report

    def _record(self) -> RunRecord:
        launched = [
            Launched(
                plan.source,
                plan.region.graph,
                plan.program,
                plan.program.read(tally),
                plan.region.work,
                self.timings.get(plan),
            )
            for plan, tally in self.tallies.items()
            if plan.program and plan.region.graph
        ]
        times = self.seconds, self.capture_seconds, self.compile_seconds
        return RunRecord(
            self.source, launched, list(self.unfused.values()), self.compiled, *times, self.options.dry_run, self.note
        )


_REPEAT_GAIN = 2e-6  # a turn taken natively saves the plan's own time too
