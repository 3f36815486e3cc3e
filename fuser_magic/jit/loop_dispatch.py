"""Enters compiled loops between two iterations, and resumes instrumented code wherever they exit.

To resume inside nested statements, the frame follows a path of waypoints. At each it skips to a compound statement, and
supplies the test's value or the iterator in place of evaluating the header again.
"""

from __future__ import annotations

import ast
import math
import time
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

from fuser_magic.backends.cpu.threads import default_threads
from fuser_magic.frontend.loops.function import Cause, Checks, Exit
from fuser_magic.frontend.loops.iteration import advance, remainder_of
from fuser_magic.frontend.loops.state import LoopState
from fuser_magic.frontend.loops.statements import iterable_key, position_key
from fuser_magic.frontend.loops.translate import UNFINISHED, LoopRefusal, Translation, translate
from fuser_magic.frontend.source.steps import Leave, Statement
from fuser_magic.fusion.costs import (
    LOOP_ENTRY_SECONDS,
    LOOP_EXIT_SECONDS,
    WORK_SECONDS,
    estimate_compiling_loop,
    estimate_translating,
)
from fuser_magic.jit.background import Job
from fuser_magic.jit.batches import ENDLESS, LoopBatches
from fuser_magic.jit.compiled_loop import CompiledLoop
from fuser_magic.jit.dispatch import Dispatcher
from fuser_magic.jit.inline_cache import InlineCache
from fuser_magic.jit.policy import EXPECTED_RERUNS, NOT_HOT, NOT_READY
from fuser_magic.report.records import LoopRun
from fuser_magic.runtime.float_errors import float_mode

_FEWEST_ITERATIONS = 64  # with those of the loops around and inside it
_MOST_VERSIONS, _FREE_TRANSLATIONS, _FREE_REFUSALS = 8, 4, 2
_MOST_NON_FINITE_EXITS = 3
_MOST_CREDIT, _MOST_DEBT, _MOST_DEBT_IF_FORCED = 5e-3, 1e-3, 0.1  # seconds
_MOST_UNDONE, _UNDOING_SECONDS = 100, 1e-6  # entries of the undo log, and the time of each
_LOSS_PER_PAUSE = 2e-4  # seconds
_TO_FINISH_TRANSLATING, _REPAYS_ANY_TRANSLATION = 0.06, 1.5  # seconds: of the allowance, and left in the loop
_AROUND_A_BATCH = 1e-3  # seconds that cold caches may add to one
_WORTH_INSTRUMENTING = 1e-4  # seconds that one run saves

_default_threads = lru_cache(default_threads)


class Waypoint(NamedTuple):
    statement: Statement
    header: Any = None  # the truth of an `if`, or the iterator of a loop
    branch: int | None = None  # the block to enter; None for the statement that is to run, or a loop's next iteration


class LoopCache(InlineCache):
    """The versions of one loop statement, the newest first."""

    hotness = 0.0  # the seconds that it has run as written
    is_precise = False  # it often meets infinity or NaN

    def __init__(self, start: int) -> None:
        super().__init__(start)
        self.loops: list[CompiledLoop] = []

    @property
    def has_translated(self) -> bool:
        return self.is_precise or any(isinstance(each.outcome, Translation) for each in self.loops)


class LoopDispatcher(Dispatcher):
    _path: list[Waypoint] | tuple[()] = ()  # the next waypoint last
    _is_rare = False  # the statement at its end is Python's for a rare case, so there is nothing to trace

    def enter_compiled(self, loop: LoopBatches) -> bool:
        """Whether it has chosen the loop's next batch, perhaps after running many iterations natively."""
        session, statement = self.session, self.body.statement(loop.index)
        runs = session.expected_runs
        if not session.options.forces and runs * statement.likely_inner_iterations < _FEWEST_ITERATIONS:
            return False
        cache = self.caches.get(statement) or self.caches.setdefault(statement, LoopCache(loop.index))
        assert isinstance(cache, LoopCache)
        remainder = None if loop.iterator is None else remainder_of(loop.iterator, set())
        compiled, objects = self._version_for(cache, statement, remainder, loop.is_exact)
        if compiled is None or float_mode().checks_underflow:
            return False
        outcome = compiled.outcome
        if not (session.options.forces or (isinstance(outcome, LoopRefusal) and outcome.is_brief)):
            if not loop.is_exact:
                session.repeatable.charge_for_loop(statement)
            loop.is_exact = True  # whether or not it is compiled in time
        if isinstance(outcome, LoopRefusal):
            session.is_exact = loop.is_exact
            session.charge_once(statement, estimate_translating(outcome.effort))
            loop.refusal = outcome[:2]
            if outcome.reason is UNFINISHED:
                loop.run_as_written()
            return outcome.reason is UNFINISHED
        if compiled.pause:
            compiled.pause -= 1
            return False
        if not compiled.is_ready:
            seconds = max(outcome.work * WORK_SECONDS, self._seconds_left / runs)
            if reason := self._compile(compiled, max(cache.hotness, runs * seconds), runs * seconds):
                loop.refusal = statement.node.lineno, reason
                if isinstance(compiled.outcome, LoopRefusal):
                    return False
                cache.hotness += loop.run_as_written() * seconds
                return True
        loop.refusal = None
        reload = partial(compiled.objects_for, self.namespace, self.cells, remainder)
        finish = partial(self._leave, loop, compiled, time.perf_counter())
        compiled.run(objects, remainder, self.threads or _default_threads(), reload, finish)
        if compiled.non_finite_exits > _MOST_NON_FINITE_EXITS and compiled in cache.loops:
            cache.loops.remove(compiled)
            cache.is_precise = True
        return True

    def _version_for(
        self, cache: LoopCache, statement: Statement, remainder: Any, is_exact: bool
    ) -> tuple[CompiledLoop | None, Any]:
        for compiled in cache.loops:
            if (objects := compiled.objects_for(self.namespace, self.cells, remainder)) is not None:
                if not self._is_time_to_finish(compiled):
                    return compiled, objects
                cache.loops.remove(compiled)
                return self._translated(cache, statement, remainder, lambda gain: math.inf)
        policy = self.session.policy
        is_new = cache.traces < (_FREE_TRANSLATIONS if cache.has_translated else _FREE_REFUSALS)
        has_time = policy.may_translate if is_new else cache.may_trace() and policy.may_trace_again
        if (is_exact and not has_time) or float_mode().checks_underflow:
            return None, None
        with policy.tracing(is_variant=not is_new):
            return self._translated(cache, statement, remainder, policy.time_to_translate)

    @property
    def _seconds_left(self) -> float:
        """Of the innermost loop, at the pace of the batch that it has just run as written."""
        return self.session.expected_runs * self.session.loops[-1].seconds_of_an_iteration(_AROUND_A_BATCH)

    def _is_time_to_finish(self, compiled: CompiledLoop) -> bool:
        """A translation that was cut short is tried again once a run can afford it, as the second can."""
        if not (isinstance(compiled.outcome, LoopRefusal) and compiled.outcome.reason is UNFINISHED):
            return False
        return self.session.policy.allowance > _TO_FINISH_TRANSLATING or self._seconds_left > _REPAYS_ANY_TRANSLATION

    def _translated(
        self, cache: LoopCache, statement: Statement, remainder: Any, patience: Callable[[float], float]
    ) -> tuple[CompiledLoop | None, Any]:
        started, is_quiet = time.perf_counter(), float_mode().is_quiet
        checks: Checks = "none" if is_quiet else "precise" if cache.is_precise else "fast"
        per_unit = self.session.expected_runs * WORK_SECONDS
        try:
            translated = translate(self, statement, remainder, checks, lambda work: patience(work * per_unit))
            compiled = CompiledLoop(*translated, is_quiet)
        except Exception as error:
            compiled = CompiledLoop.refusing(
                LoopRefusal(statement.node.lineno, self.session.handle_error(error)), is_quiet
            )
        cache.loops = [compiled, *cache.loops[: _MOST_VERSIONS - 1]]
        cache.note_trace(started)
        self.session.recorder.capture_seconds += time.perf_counter() - started
        objects = compiled.objects_for(self.namespace, self.cells, remainder)
        return (None if objects is None else compiled), objects

    def _compile(self, compiled: CompiledLoop, hotness: float, seconds_left: float) -> str:
        """Why the loop is not compiled yet, if it is not. Python takes so long over it: in all, and in this run."""
        session, translation = self.session, compiled.outcome
        assert isinstance(translation, Translation)
        if session.options.forces:
            job = session.run_now(compiled.compile)
        elif hotness * EXPECTED_RERUNS < (cost := estimate_compiling_loop(translation.source)):
            return NOT_HOT
        elif not session.has_finished(job := compiled.job or Job(compiled.compile), cost, seconds_left):
            compiled.job = job
            return NOT_READY
        session.count_compiled(job)
        if job.error:
            compiled.outcome = LoopRefusal(0, reason := session.handle_error(job.error))
            return reason
        compiled.is_ready = True
        return ""

    def _leave(self, loop: LoopBatches, compiled: CompiledLoop, started: float, state: LoopState, exit: Exit) -> None:
        statement, translation = self.body.statement(loop.index), compiled.outcome
        assert isinstance(translation, Translation)
        has_ended = isinstance(exit.statement.node, Leave)
        iterations = state.iterations - has_ended
        if loop.iterator is not None:
            advance(loop.iterator, iterations)
        loop.count(iterations)
        if has_ended:
            loop.leave()
        elif exit.statement is statement:
            loop.run_instrumented()
            if exit.cause is Cause.POLL:  # Python has nothing to take over, so the loop is entered again at once
                loop.batch = ()
        else:
            self._path = self._path_to(exit, statement, state)
            self._is_rare = exit.cause is not Cause.UNSUPPORTED and exit.statement not in translation.with_helpers
            loop.run_instrumented(self._target_of(statement))
        self._account(statement, compiled, translation, time.perf_counter() - started, iterations, state, exit)

    def _account(
        self,
        statement: Statement,
        compiled: CompiledLoop,
        translation: Translation,
        seconds: float,
        iterations: int,
        state: LoopState,
        exit: Exit,
    ) -> None:
        """A loop that exits too often to gain is paused, for growing intervals."""
        recorder, is_early = self.session.recorder, exit.cause not in (Cause.END, Cause.POLL)
        gain = state.work * WORK_SECONDS - LOOP_ENTRY_SECONDS - LOOP_EXIT_SECONDS * bool(self._path or is_early)
        if state.undone > _MOST_UNDONE:  # much of its work was for nothing
            gain = min(gain / max(iterations, 1) * (iterations - 1) - state.undone * _UNDOING_SECONDS, gain)
        compiled.balance = min(compiled.balance + gain, _MOST_CREDIT)
        compiled.non_finite_exits += exit.cause is Cause.NOT_FINITE
        if compiled.balance < -(debt := _MOST_DEBT_IF_FORCED if recorder.options.forces else _MOST_DEBT):
            pause = max(2 * compiled.paused_for + 1, int(-gain / _LOSS_PER_PAUSE))
            compiled.pause = compiled.paused_for = min(pause, 1024)
            compiled.balance = _MOST_DEBT / 2 - debt
        self.session.policy.saved += gain
        recorder.launches += gain > _WORTH_INSTRUMENTING or recorder.options.forces
        if (run := recorder.loops.get(key := (statement, translation.source))) is None:
            run = recorder.loops[key] = LoopRun(
                self.source, _lines_of(statement), translation.source, translation.converts_ifs, translation.vectorised
            )
        run.add(seconds, iterations, state.work * WORK_SECONDS)
        run.is_threaded |= state.has_used_threads
        if is_early:
            run.exits[exit.statement.steps[-1].node.lineno, exit.reason] += 1

    # Resuming

    def _path_to(self, exit: Exit, outermost: Statement, state: LoopState) -> list[Waypoint]:
        def waypoint(statement: Statement, branch: int | None) -> Waypoint:
            if isinstance(statement.node, ast.If):
                return Waypoint(statement, not branch, branch)
            if isinstance(statement.node, ast.While):
                return Waypoint(statement, ENDLESS, branch)
            iterator = iter(() if branch else state.hidden(iterable_key(statement)))
            advance(iterator, state.hidden(position_key(statement)))
            return Waypoint(statement, iterator, branch)

        start = exit.statement.start
        around = [each for each in self.body.enclosing(start) if each.start > outermost.start]
        path = [waypoint(each, int(not each.blocks[0] or start >= each.blocks[0][-1].end)) for each in around]
        return [waypoint(exit.statement, None) if exit.is_at_head else Waypoint(exit.statement), *path[::-1]]

    def _target_of(self, statement: Statement) -> list[Any]:
        """A batch that assigns to the loop's target what it holds already."""

        def value_of(target: ast.expr) -> Any:
            if not isinstance(target, ast.Name):
                return tuple(map(value_of, target.elts))  # type: ignore[attr-defined]
            if target.id in self.variables:
                return self.cells[self.variables.index(target.id)].cell_contents
            return self.namespace[target.id]

        return [value_of(statement.node.target) if isinstance(statement.node, ast.For) else None]

    def follow_path(self) -> None:
        """Skips to the next waypoint."""
        assert self._path
        statement, header, _ = self._path[-1]
        self._observer.explain("")
        if header is None:
            self._path.pop()
            self.next = statement.start
            self._python_until = self._understood_until = statement.steps[-1].index + 1 if self._is_rare else 0
            return
        last = statement.steps[-1]
        self.next, self._python_until, self._understood_until = last.index, last.index + 1, last.index + 1
        for operand in last.operands:
            self.values[statement.indices[operand]] = header

    def resumed(self, loop: LoopBatches) -> None:
        """Makes a loop that has just begun go on from where the compiled one was."""
        assert self._path
        statement, _, branch = self._path.pop()
        if branch:
            loop.leave()
        else:
            loop.run_instrumented(None if branch is None else self._target_of(statement))
            loop.is_resumed = True


def _lines_of(statement: Statement) -> range:
    node = statement.node
    return range(node.lineno, (node.body[-1].end_lineno or 0) + 1)  # type: ignore[attr-defined]
