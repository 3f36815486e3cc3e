"""Times a whole cell or call, plain and fused in alternation, on copies of the state from before the real run.

snapshot = before_cell(...)  # or before_call(...)
...                          # the real run, under `session`
after(session.recorder, snapshot)
"""

from __future__ import annotations

import ast
import contextlib
import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from time import perf_counter
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from fuser_magic.frontend.source.functions import compiled_again
from fuser_magic.frontend.source.liveness import names_bound, names_read_first
from fuser_magic.jit.cell import Cell
from fuser_magic.jit.entry import Entry, Invocation
from fuser_magic.jit.frame import Frame
from fuser_magic.jit.instrumented import OUTERMOST, function_of
from fuser_magic.jit.options import Options
from fuser_magic.jit.recorder import LATEST, Recorder
from fuser_magic.jit.session import Session
from fuser_magic.report.comparison import estimate
from fuser_magic.report.records import RunTiming
from fuser_magic.timing.arrays import MOST_BYTES
from fuser_magic.timing.clock import now
from fuser_magic.timing.copies import NotRepeatable
from fuser_magic.timing.isolation import OverBudget, silence, time_limit
from fuser_magic.timing.regions import TimedFrame as TimedFrame
from fuser_magic.timing.results import checksums, difference_between, results_in
from fuser_magic.timing.sandbox import Sandbox
from fuser_magic.timing.tasks import TaskLog

BUDGET = 8.0  # seconds for all the reruns
_ENOUGH_SECONDS, _ENOUGH_PAIRS, _MOST_PAIRS = 1.0, 3, 100
_TOO_LONG = "it takes too long to run again"
_VALUE = "<value>"  # the variable that takes the last expression of the plain cell


@dataclass
class _Reruns:
    sandbox: Sandbox
    arguments: Any  # each run gets a fresh copy
    plain: Callable[[Any], Any]
    fused: Callable[[Any, Session], Any]
    schedule: Any = None  # a copy of the user's schedule


class Snapshot(NamedTuple):
    reruns: _Reruns | str  # a string is the reason why the code cannot be run again
    tasks: TaskLog


def before_cell(
    options: Options, cell: Cell, module: ast.Module, flags: int, namespace: dict[str, Any], filename: str
) -> Snapshot:
    def prepare(sandbox: Sandbox) -> _Reruns:
        if cell.is_async:
            raise NotRepeatable("it awaits")
        body = list(module.body)
        if body and isinstance(last := body[-1], ast.Expr):
            body[-1] = ast.copy_location(ast.Assign([ast.Name(_VALUE, ast.Store())], last.value), last)
        code = compiled_again(list(map(ast.fix_missing_locations, body)), filename, flags)
        own = sandbox.namespace_for(code, namespace, names_bound(module.body) - names_read_first(module.body, set()))

        def plain(_: None) -> Any:
            exec(code, own)
            return own.pop(_VALUE, None)

        return _Reruns(sandbox, None, plain, lambda _, session: cell.run(cell.frame(session, own, filename)))

    return Snapshot(_prepared(prepare, options), TaskLog())


def before_call(options: Options, code: CodeType, variables: FunctionType) -> Snapshot:
    """`code` is the original function's code, and `variables` is a closure over the variables of the new call."""
    cells = dict(zip(variables.__code__.co_freevars, variables.__closure__ or ()))
    function = FunctionType(code, variables.__globals__, closure=tuple(cells[name] for name in code.co_freevars))

    def prepare(sandbox: Sandbox) -> _Reruns:
        copied, names = sandbox.copy(function), iter(code.co_varnames)
        args = [cells[name].cell_contents for name in itertools.islice(names, code.co_argcount)]
        kwargs = {name: cells[name].cell_contents for name in itertools.islice(names, code.co_kwonlyargcount)}
        args += cells[next(names)].cell_contents if code.co_flags & inspect.CO_VARARGS else ()
        kwargs |= cells[next(names)].cell_contents if code.co_flags & inspect.CO_VARKEYWORDS else {}
        if isinstance(instrumented := function_of(code), str):
            raise NotRepeatable(instrumented)
        rewritten = instrumented.like(copied)

        def fused(given: Any, session: Session) -> Any:
            session.root = instrumented.function
            token = OUTERMOST.set(Frame(session, instrumented.function, {}))
            try:
                return rewritten(*given[0], **given[1])
            finally:
                OUTERMOST.reset(token)

        return _Reruns(sandbox, sandbox.copy((args, kwargs)), lambda given: copied(*given[0], **given[1]), fused)

    return Snapshot(_prepared(prepare, options), TaskLog())


class TimedEntry(Entry):
    def invocation(self, variables: FunctionType) -> Invocation:
        invocation = _TimedInvocation(self, TimedFrame.of_call(Session(self.options), self, variables))
        invocation.snapshot = before_call(self.options, self.original, variables)
        return invocation


class _TimedInvocation(Invocation):
    snapshot: Snapshot

    def returned(self) -> None:
        after(self.frame.session.recorder, self.snapshot)


def _prepared(prepare: Callable[[Sandbox], _Reruns], options: Options) -> _Reruns | str:
    try:
        if {"call", "log", "print"} & {*np.geterr().values()}:
            raise NotRepeatable("floating-point errors are set to have effects")
        with silence():
            reruns = prepare(Sandbox())
            reruns.schedule = reruns.sandbox.copy(options.schedule)
            reruns.sandbox.seal()
        return reruns
    except NotRepeatable as refusal:
        return str(refusal)
    except Exception as error:  # such as data that nests too deeply, or a module that the real run will fail to import
        return f"what it uses cannot be copied ({type(error).__name__})"
    finally:
        now()  # the real run must not pay for work that is still queued on the GPU


def after(recorder: Recorder, snapshot: Snapshot) -> None:
    """Fills in `recorder.timing`. It must be called as soon as the real run has ended without an error."""
    timing, last = recorder.timing, LATEST.run
    assert timing
    ended = perf_counter()
    recorder.seconds += now() - ended  # the GPU may still be at work
    with silence():
        timing.tasks = snapshot.tasks.finish()
        if isinstance(reruns := snapshot.reruns, str):
            timing.why_estimated = reruns
            return
        try:
            _rerun(recorder, reruns, timing)
        except NotRepeatable as refusal:
            timing.why_estimated = str(refusal)
        except Exception as error:
            timing.why_estimated = f"running it again on copies raised {type(error).__name__}"
        finally:
            LATEST.run = last
            reruns.sandbox.close()


def _rerun(recorder: Recorder, reruns: _Reruns, timing: RunTiming) -> None:
    sandbox, started = reruns.sandbox, now()
    options = replace(recorder.options, time=False, recompiles=True, schedule=reruns.schedule)
    caches: dict[Any, Any] = {}  # the reruns share regions with one another, and with no real run

    def timed(run: Callable[[Any], Any], samples: list[float], limit: float | None = None) -> Any:
        arguments = sandbox.reset(reruns.arguments)
        with contextlib.nullcontext() if limit is None else time_limit(limit):
            began = now()
            value = run(arguments)
            samples.append(now() - began)
        return value, arguments, sandbox.namespaces

    def fused(arguments: Any) -> Any:
        warm = Session(options)
        warm.private_caches = {} if recorder.options.recompiles else caches
        return reruns.fused(arguments, warm)

    def first_plain(limit: float) -> Any:
        """The first plain run has a time limit, since its duration is only estimated so far."""
        try:
            return timed(reruns.plain, timing.baseline, limit)
        except OverBudget:
            timing.least_baseline = limit
            raise NotRepeatable(_TOO_LONG) from None

    warm_seconds, plain_seconds = estimate(recorder.record())
    recorder.on_timing("Timing the whole run", 0.0)
    if plain_seconds + 2 * warm_seconds > BUDGET:
        if plain_seconds < BUDGET / 2:  # then only the warm time need be an estimate
            first_plain(BUDGET)
        raise NotRepeatable(_TOO_LONG)
    first = results_in(timed(fused, []))  # this run traces, so its time does not count
    if first and sum(array.nbytes for array in first.values()) > 2 * MOST_BYTES:
        raise NotRepeatable("its results are too large to hold again")
    sums = checksums(first or {})
    del first
    theirs = results_in(first_plain(max(BUDGET - (now() - started) - warm_seconds, plain_seconds)))
    if (ours := results_in(timed(fused, timing.fused))) is not None and theirs is not None:
        timing.difference = difference_between(ours, theirs, sums)
    del ours, theirs

    began, pair = now(), timing.baseline[0] + timing.fused[0]
    while (pairs := len(timing.fused)) < _MOST_PAIRS and now() + pair < started + BUDGET:
        progress = min(pairs / _ENOUGH_PAIRS, (now() - began) / _ENOUGH_SECONDS)
        if progress >= 1:
            break
        recorder.on_timing("Timing the whole run", progress)
        timed(reruns.plain, timing.baseline)
        timed(fused, timing.fused)
        pair = (now() - began) / pairs
