"""The state that all frames share during one run of a cell or of a `@fuse` function."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable, Hashable
from functools import partial
from time import perf_counter

from fuser_magic.backends.cpu.recycling import Recycling
from fuser_magic.errors import DeviceError, ScheduleError
from fuser_magic.frontend.trace.exactness import NOT_REPAID
from fuser_magic.fusion.costs import estimate_compiling
from fuser_magic.jit.background import Job
from fuser_magic.jit.batches import LoopBatches
from fuser_magic.jit.inline_cache import CompiledRegion, InlineCache
from fuser_magic.jit.instrumented import InstrumentedCode
from fuser_magic.jit.options import Options
from fuser_magic.jit.policy import NOT_HOT, NOT_READY, TOO_SMALL, Policy, has_stack_left
from fuser_magic.jit.recorder import Recorder
from fuser_magic.jit.repeatable import RepeatablePolicy
from fuser_magic.jit.trial import Trial
from fuser_magic.program.kernels import KernelOptions, backend_for
from fuser_magic.runtime.interrupts import reraise_if_interrupt

_SHALLOW_CALLS = 3  # these are entered even when the run has no time left, since they may hold long loops
_WORTH_OPTIMISING = 50e-6  # seconds that NumPy would take over straight-line code of a cell
_MARGIN = 1.4  # on an estimate of compiling, since a wait that is given up gains nothing
_SHARE_IN_PYTHON = 0.5  # of compiling, for which the compiler's thread needs the GIL


class Session:
    root: InstrumentedCode | None = None  # the cell, or the function that was called
    is_exact = False  # the step under way, and whatever it calls, must give NumPy's bits
    expected_calls = 1  # of the function that a solver is calling back, which keeps its shapes

    def __init__(self, options: Options) -> None:
        if options.device == "cuda" and not options.dry_run:
            backend_for("cuda").prepare()
        self.options, self.recorder, self.thread = options, Recorder(options), threading.get_ident()
        self.loops: list[LoopBatches] = []  # the running loops, the innermost last
        self.policy, self.repeatable = Policy(self.recorder), RepeatablePolicy()
        self.admitted: set[CompiledRegion] = set()  # the regions that this run has been seen to use
        self.private_caches: dict[InstrumentedCode, dict[Hashable, InlineCache]] = {}  # caches that no other run shares
        self._charged: set[Hashable] = set()
        self._sightings: dict[CompiledRegion, tuple[LoopBatches | None, int]] = {}
        self._recycling = Recycling()
        self._postponed: dict[Job, None] = {}
        self._waited: dict[Job, float] = {}
        self._quick: dict[CompiledRegion, float] = {}  # the work that each may yet do before it is optimised

    def begin(self) -> None:
        self._recycling.begin()
        if self.root:
            self.policy.begin(self.root)

    def end(self, seconds: float) -> None:
        self.thread = 0
        self._recycling.end()
        self.recorder.end(seconds)
        if self.root:
            self.policy.end(self.root)
        for job in self._postponed:
            job.start()

    def caches_of(self, code: InstrumentedCode) -> dict[Hashable, InlineCache]:
        key = self.options.cache_key
        return self.private_caches.setdefault(code, {}) if key is None else code.caches.setdefault(key, {})

    def instruments(self, place: Hashable) -> bool:
        """Whether to look inside a function or a loop on this entry. It also decides whether the inside is exact."""
        if not (self.options.forces or self.is_exact):
            self.is_exact = not self.repeatable.enters(place)
        is_deep = self.repeatable.depth > _SHALLOW_CALLS
        return (
            self.policy.instruments(place, is_deep) or not (self.options.forces or self.is_exact)
        ) and has_stack_left()

    def charge_once(self, work: Hashable, seconds: float) -> None:
        """For work of the compiler's that a search for inexact kernels needs, whether or not it is cached."""
        if not (self.is_exact or work in self._charged):
            self._charged.add(work)
            self.repeatable.charge(seconds)

    @property
    def expected_runs(self) -> int:
        """Of the step under way, with this one."""
        return self.expected_calls * math.prod(loop.expected_iterations for loop in self.loops)

    def note_launches(self, region: CompiledRegion, count: int) -> None:
        estimate = region.region.estimate
        self.policy.saved += estimate.gain * count
        if region in self._quick:
            self._quick[region] -= estimate.unfused_seconds * count
            if self._quick[region] < 0 and self._quick.pop(region) and region.optimising:
                region.optimising.start()
        if not region.is_exact:
            self.repeatable.note_launches(region, count)

    def refusal_of(self, region: CompiledRegion, code: InstrumentedCode, is_asked_for: bool) -> str:
        """Why a region whose guards have just passed is not to run now. If it is to, it has been compiled."""
        options, graph, on_gpu = self.options, region.region.graph, region.region.program.on_gpu
        if on_gpu and options.device == "cpu":
            return "its arrays are on a GPU, and the device asked for is the CPU"
        is_wanted = bool(options.forces or is_asked_for or not graph or region.job or region in self.admitted)
        if region.job and not region.job.is_done:
            self._proven_runs(region, note=True)
        if refusal := region.refusal or (
            "" if is_wanted else self._weigh(region, code is self.root and not self.loops)
        ):
            return refusal
        if region.run is region.guards:
            may_go_on = graph and region.is_exact and not (options.forces or is_asked_for or self._uses_gpu(region))
            if refusal := self._compile(region, code, may_go_on=bool(may_go_on)):
                return refusal
            assert region.compiled
            is_tried = graph and region.is_exact and not (options.forces or self._uses_gpu(region))
            region.trial = Trial(region.region.estimate.unfused_seconds) if is_tried and not region.is_looping else None
            region.run = region.compiled.run
        elif (job := region.optimising) and graph and self.has_finished(job, estimate_compiling(graph) / 2, 0):
            region.optimising = None
        self.admitted.add(region)
        return ""

    def _weigh(self, region: CompiledRegion, is_root: bool) -> str:
        runs = self._proven_runs(region, note=True)
        if region.is_exact:
            return self.policy.refusal_of(region, max(runs, self.policy.latest_entries * (runs > 1)), is_root)
        if region.is_small and not (self.is_among_kernels and region.region.estimate.gain > 0):
            return TOO_SMALL
        is_likely_to_recur = (
            all(loop.is_over_a_range for loop in self.loops) and not region.region.estimate.has_variable_views
        )
        if self.repeatable.admits(
            region, runs, self.expected_runs if is_likely_to_recur else runs, is_root or self.is_among_kernels
        ):
            return ""
        return NOT_REPAID if self.repeatable.has_seen_before(region) or not self.is_repeated else NOT_HOT

    def _proven_runs(self, region: CompiledRegion, note: bool = False) -> int:
        """Shapes may change in every iteration, so a region counts on those to come only once it has matched in two."""
        loop = next((loop for loop in reversed(self.loops) if not loop.is_short), None)
        latest, count = self._sightings.get(region, (None, 0))
        count = count * (latest is loop) + note
        self._sightings[region] = loop, count
        return max(self.expected_runs, count) if count > 1 or region.is_looping else self.expected_calls

    @property
    def is_repeated(self) -> bool:
        return bool(self.loops or self.repeatable.depth > 1)

    @property
    def is_among_kernels(self) -> bool:
        """Whether a loop is under way that inexact kernels keep instrumented. Small work then costs nothing to find."""
        return bool(self.loops) and self.loops[-1].has_progressed

    def _uses_gpu(self, region: CompiledRegion) -> bool:
        return self.options.device == "cuda" or region.region.program.on_gpu

    def _compile(self, region: CompiledRegion, code: InstrumentedCode, may_go_on: bool) -> str:
        """Unless the run `may_go_on` without the region, it compiles it at once."""
        options, steps = self.options, (region.start, region.region.ending.step)
        elsewhere = code.body.names_bound_outside(*steps) if options.schedule and code is self.root else None
        device, fast_math = "cuda" if self._uses_gpu(region) else "cpu", options.fast_math and not region.is_exact
        work = partial(region.compile, KernelOptions(device, fast_math, options.schedule, elsewhere), options.dry_run)
        estimate, runs = region.region.estimate, self.expected_runs
        cost = estimate_compiling(region.region.graph) if region.region.graph else 0
        if may_go_on:
            job = region.job = region.job or Job(partial(work, False))
            if not self.has_finished(job, cost, estimate.gain * self._proven_runs(region)):
                return NOT_READY
            self.count_compiled(job)
        else:
            is_brief = estimate.unfused_seconds * runs < cost and not (options.forces or options.time or fast_math)
            job = self.run_now(partial(work, quickly := is_brief and device == "cpu"))
            runs_once = code is self.root and not (self.loops or code.body.is_function)
            if quickly and region.compiled and not (runs_once and estimate.unfused_seconds < _WORTH_OPTIMISING):
                region.optimising, self._quick[region] = Job(region.compiled.load), cost
                self._postponed[region.optimising] = None
        region.refusal = self.handle_error(job.error) if job.error else ""
        return region.refusal

    def run_now(self, work: Callable[[], object]) -> Job:
        started = perf_counter()
        (job := Job(work)).run()
        self.recorder.compiled += job.compiled
        self.recorder.compile_seconds += perf_counter() - started
        self.policy.spent_until_a_find = self.policy.spent
        return job

    def count_compiled(self, job: Job) -> None:
        """A job that was done before this run began is, to this run, a cache."""
        self.recorder.compiled += job.compiled * (job in self._waited)

    def has_finished(self, job: Job, cost: float, gain: float) -> bool:
        """Waits for the job if the run can afford to. Otherwise it leaves it to the background, now or afterwards."""
        if job.is_done:
            return True
        started, patience = perf_counter(), self.policy.patience(gain) - self._waited.get(job, 0)
        if cost * _MARGIN <= patience:
            job.wait(patience)
            self._waited[job] = self._waited.get(job, 0) + (seconds := perf_counter() - started)
            self.recorder.compile_seconds += seconds
        elif job not in self._waited and cost * _SHARE_IN_PYTHON <= patience:
            self._waited[job] = 0.0
            self.policy.saved -= cost * _SHARE_IN_PYTHON
            job.start()
        else:
            self._postponed[job] = None
        self.policy.spent_until_a_find = self.policy.spent
        return job.is_done

    def handle_error(self, error: Exception) -> str:
        """Gives the reason for running the original code after an internal error. Re-raises the user's errors."""
        reraise_if_interrupt(error)
        if isinstance(error, DeviceError):
            return str(error)
        is_users = isinstance(error, ScheduleError) or self.options.schedule is not None
        if isinstance(error, RecursionError) and not is_users:
            return "the code nests too deeply to be compiled"
        if is_users or self.options.strict or os.environ.get("FUSER_MAGIC_RAISE"):
            raise error
        return f"an internal error of fuser_magic ({type(error).__name__}: {error})"
