"""Runs regions in the place of a frame's steps: it finds one in an inline cache, or traces and compiles a new one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from time import perf_counter
from types import CellType
from typing import Any

from fuser_magic.frontend.source.steps import Statement
from fuser_magic.frontend.trace.exactness import NOT_REPAID
from fuser_magic.frontend.tracer.reachable import names_that_functions_read
from fuser_magic.jit.inline_cache import FREE_TRACES, CompiledRegion, InlineCache
from fuser_magic.jit.instrumented import InstrumentedCode
from fuser_magic.jit.observer import Observer
from fuser_magic.jit.policy import MEASURED_SLOWER, NO_TIME, NOT_HOT, NOT_READY, TOO_SMALL
from fuser_magic.jit.session import Session
from fuser_magic.jit.trial import Trial
from fuser_magic.program.kernels import Executable
from fuser_magic.program.python import NOT_COMPILED, Decline
from fuser_magic.report.records import Launched
from fuser_magic.runtime.float_errors import float_mode

_FREE_TRACES_IF_FORCED = 64
_GAIN_OF_DEFERRED_WORK = 1e-3  # seconds
_KEEPS_CHANGING = "its shapes or types keep changing"
_ON_TRIAL = Decline("NumPy ran it once, to be timed against its kernels")


class Dispatcher:
    """The state of running code, which the tracer reads and which compiled programs call back into."""

    next = 0  # the steps before this one are done
    _python_until = 0  # Python runs the steps before this one
    _understood_until = 0  # the steps before this one hold no array work that tracing has not seen
    _exact_until = 0  # the steps before this one must give NumPy's bits
    _timed: tuple[CompiledRegion, Trial, float] | None = None  # the region whose steps Python is taking, and since when
    _profiled: tuple[InlineCache, float] | None = None  # the statement that runs as written until it is hot
    latest_with_work: CompiledRegion | None = None  # whose guards have passed
    _running: CompiledRegion

    def __init__(
        self,
        session: Session,
        code: InstrumentedCode,
        namespace: dict[str, Any],
        variables: Sequence[str] = (),
        cells: Sequence[CellType] = (),
    ) -> None:
        self.session, self.code, self.body, self.source = session, code, code.body, code.source
        self.namespace, self.variables, self.cells = namespace, variables, cells
        self.device: str = session.options.device
        self.is_exact = session.is_exact  # all of this call, or of the innermost loop, must give NumPy's bits
        self.values: dict[int, Any] = {}  # the results of steps, until a later step consumes each
        self.caches, self.threads = session.caches_of(code), session.options.threads

    @cached_property
    def _observer(self) -> Observer:
        return Observer(self.session, self.body, self.source)

    @property
    def is_repeated(self) -> bool:
        """Whether a step may run more than once in this run."""
        return bool(self.session.loops) or self.code is not self.session.root

    @property
    def is_asked_for(self) -> bool:
        """Whether it is the straight-line code of a `%%fuse` cell, which the user has asked to see fused."""
        return not (self.is_repeated or self.body.is_function or self.session.options.only_where_it_pays)

    def dispatch(self, index: int) -> bool:
        """Runs a region from this step, or else notes how far Python is to go."""
        session = self.session
        self._profiled = None
        if self._timed:
            self.end_trial(index)
        cache = self.caches.get(index) or self.caches.setdefault(index, InlineCache(index))
        if session.options.forces or self.is_asked_for:
            self._run_any(cache)
        elif self.is_exact or index < self._exact_until or not self._run_repeatably(cache):
            self._run_exact(cache)
        return self.next > index

    def _run_any(self, cache: InlineCache) -> None:
        if not any(map(self.run, cache.regions)):
            may_trace = (
                not (self.body.is_function or self.session.loops)
                or cache.traces < _FREE_TRACES_IF_FORCED
                or cache.may_trace()
            )
            if may_trace:
                self._trace(cache, generalises=self.is_repeated)
            else:
                self._skip(cache.start, _KEEPS_CHANGING)

    def _run_repeatably(self, cache: InlineCache) -> bool:
        """Does just what a new trace would lead to, whatever is cached. False if the steps are to be exact instead."""
        session, index = self.session, cache.start
        known = session.repeatable.found_in(cache)
        if not (any(map(self.run, known)) or (not session.is_among_kernels and self._is_covered_by(known))):
            if not session.repeatable.may_find_another(cache):
                self._exact_until = self.body.positions[index][0][-1].end
                return False
            found = next(filter(self.run, (each for each in cache.regions if each not in known)), None)
            runs_once = (
                not self.is_repeated and cache.traces >= FREE_TRACES
            )  # so a region of an earlier run may cover it
            found = found or (self._is_covered_by(cache.regions) if runs_once else None)
            if found := found or self._trace(cache, generalises=False):
                session.repeatable.note_found(cache, found)
        return self.next > index or self._python_until > index

    def _is_covered_by(self, regions: Sequence[CompiledRegion]) -> CompiledRegion | None:
        """One that shows that a new trace would be exact, or too small."""
        candidates = (each for each in regions if each.is_exact or each.is_small)
        found = next((each for each in candidates if each.covers(self.namespace, self.cells, self.values, self)), None)
        if found and found.has_work and found.is_exact:
            self._exact_until = found.region.ending.step
        elif found:
            self._decline(found, Decline(TOO_SMALL * found.has_work))
        return found

    def _run_exact(self, cache: InlineCache) -> None:
        session, index = self.session, cache.start
        end = self.body.positions[index][0][-1].end
        limit = min(self._exact_until, end) if index < self._exact_until else end
        for region in cache.regions:
            fits = region.region.ending.step <= limit or (self.is_exact and not region.has_work)
            if region.is_exact and fits and self.run(region):
                return
        was_fused = any(region.compiled for region in cache.regions)
        cache = self.caches.get((index, limit)) or self.caches.setdefault((index, limit), InlineCache(index, limit))
        if any(map(self.run, cache.regions)):
            return
        is_new, statement = cache.traces < FREE_TRACES, self.body.statement(index)
        is_whole = index == statement.start and (self.is_exact or statement.steps[-1].index < limit)
        if is_whole and not (was_fused or session.policy.is_hot(cache, session.expected_runs)):
            self.pass_over(statement)
            self._profiled = cache, perf_counter()
        elif not (is_new or (cache.may_trace() and session.policy.may_trace_again)):
            self._skip(index, _KEEPS_CHANGING)
        elif is_new and not session.policy.may_trace:
            self._skip(index, NO_TIME)
        else:
            with session.policy.tracing(is_variant=not is_new):
                self._trace(cache, generalises=True)

    def _trace(self, cache: InlineCache, generalises: bool) -> CompiledRegion | None:
        """Also runs the new region."""
        session, started = self.session, perf_counter()
        try:
            region = cache.trace(self, self.source, generalises, session.options.dry_run, session.options.fast_math)
        except Exception as error:
            self._skip(cache.start, session.handle_error(error))
            return None
        session.recorder.capture_seconds += perf_counter() - started
        if self.run(region):
            return region
        del cache.regions[0]  # its own guards fail, as where another thread has changed a value
        self._skip(cache.start, region.region.ending.reason or _KEEPS_CHANGING)
        return None

    def pass_over(self, statement: Statement) -> None:
        """Leaves the statement to Python, whole and unobserved."""
        end = statement.steps[-1].index + 1
        self._python_until, self._understood_until = max(self._python_until, end), max(self._understood_until, end)
        self._observer.explain("")

    def _skip(self, index: int, reason: str) -> None:
        runs_once = not (self.body.is_function or self.session.loops or reason is NO_TIME)
        self._python_until = index + 1 if runs_once else self.body.statement(index).steps[-1].index + 1
        if index < self._exact_until and not self.is_exact:  # the clock has no say over the steps that follow those
            self._python_until = min(self._python_until, self._exact_until)
        self._understood_until = 0
        self._observer.explain(reason)

    def run(self, region: CompiledRegion) -> bool:
        """False if a guard fails. Otherwise the region's steps are done, or are marked as Python's or as exact."""
        self._running, session = region, self.session
        is_ready = region in session.admitted and not region.trial and (region.is_exact or not self.is_exact)
        outcome = (region.run if is_ready else region.guards)(self.namespace, self.cells, self.values, self)
        if outcome and region.has_work:
            self.latest_with_work = region
        if outcome is NOT_COMPILED and region.has_work:
            outcome = self._run_if_admitted(region)
        if outcome is True:
            self.next = region.region.ending.step
            session.note_launches(region, 1)
        elif outcome:
            self._decline(region, outcome)
        return bool(outcome)

    def _run_if_admitted(self, region: CompiledRegion) -> bool | Decline:
        if self.is_exact and not region.is_exact:
            return Decline(NOT_REPAID)
        is_asked_for = self.is_asked_for and not (region.is_setup and self.body.has_loop)
        refusal = self.session.refusal_of(region, self.code, is_asked_for)
        if region.region.graph and refusal in ("", NOT_HOT, NOT_READY):
            self.session.policy.is_promising[self.body.statement(region.start)] = True
        if refusal:
            return Decline(refusal)
        started, trial = perf_counter(), None if self.session.options.time else region.trial
        if trial and trial.needs_numpy:
            self._timed, region.trial = (region, trial, started), None
            return _ON_TRIAL
        outcome = region.run(self.namespace, self.cells, self.values, self)
        if trial and outcome is True and trial.has_won_by(perf_counter() - started):
            region.trial = None
        return outcome

    def _decline(self, region: CompiledRegion, outcome: Decline) -> None:
        (end, reason, understood_until, expects_error), refusal = region.region.ending, outcome.reason
        self._exact_until = max(self._exact_until, end if refusal else 0)
        if refusal is NOT_REPAID:  # its exact parts may still fuse
            return
        self._python_until, self._understood_until = end, end if refusal else understood_until
        declined = region.region.work if refusal else ()
        self._observer.explain(refusal or reason, declined, expects_error or outcome.expects_error)

    def end_profile(self) -> None:
        assert self._profiled
        (cache, started), self._profiled = self._profiled, None
        cache.pace = perf_counter() - started
        cache.hotness += cache.pace

    def end_trial(self, index: int) -> None:
        """Python has come to this step."""
        assert self._timed
        (region, trial, started), self._timed = self._timed, None
        if index >= region.region.ending.step and trial.has_lost_to(perf_counter() - started):
            region.refusal, region.run = MEASURED_SLOWER, region.guards

    # What programs ask of their caller

    @property
    def filename(self) -> str:
        return self.source.filename

    @cached_property
    def names_that_functions_read(self) -> frozenset[str]:
        return names_that_functions_read(self.namespace)

    def counters_for(self, executable: Executable) -> Any:
        recorder = self.session.recorder
        recorder.launches += 1
        if (counters := recorder.counters.get(self._running)) is None:
            counters = recorder.counters[self._running] = executable.new_counters()
            counters.wants_times = recorder.options.time
        return counters

    def note_deferred(self, launched: Callable[..., Launched]) -> None:
        self.session.recorder.launches += 1
        self.session.repeatable.progress += _GAIN_OF_DEFERRED_WORK  # so that loops stay instrumented
        self.session.recorder.deferred[launched] = launched(self.source)

    def iterations_left(self) -> int:
        """Counts the current iteration. It is 1 if floating-point errors raise, so that they do so at the right one."""
        return 1 if float_mode().may_raise() else self.session.loops[-1].iterations_left + 1

    def advance(self, taken: int) -> int:
        """Passes over the iterations that a program has taken, and returns the loop variable's value in the last."""
        self.session.note_launches(self._running, taken - 1)
        return self.session.loops[-1].skip(taken - 1)
