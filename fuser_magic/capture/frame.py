"""What rewritten code asks before each step. There is one frame for each run of a cell or call of a function."""

from __future__ import annotations

import ast
import operator
import time
from collections.abc import Iterable, Sequence
from types import CellType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from fuser_magic.capture import float_errors
from fuser_magic.capture.observation import Suspect, suspect
from fuser_magic.capture.plan import Plan
from fuser_magic.capture.reachable import names_that_functions_read
from fuser_magic.capture.routine import RUNNING, Routine, function_of
from fuser_magic.capture.site import Site
from fuser_magic.capture.source.functions import is_users, undecorated
from fuser_magic.capture.timing import time_against_numpy
from fuser_magic.capture.tracing.expressions import OPERATORS
from fuser_magic.capture.turns import ENDLESS, Loop
from fuser_magic.report.records import Source

if TYPE_CHECKING:
    from fuser_magic.capture.session import Session

_UNSTEADY = "its shapes or types keep changing"


class Frame:
    next = 0  # the steps before this one are done
    result: Any = None
    visits = 1
    watching = True
    turn: None = None
    site_is_unsteady = False
    _native_until = 0  # the steps before this one are Python's...
    _clear_until = 0  # ...and those before this one hold no surprise
    _reason = ""
    _declined: Plan | None = None
    _step = 0
    _suspect: Suspect | None = None
    _started = 0.0
    _read_by_functions: frozenset[str] | None = None

    def __init__(
        self,
        session: Session,
        routine: Routine,
        namespace: dict[str, Any],
        variables: Sequence[str],
        cells: Sequence[CellType],
    ) -> None:
        self.session, self.routine, self.sites = session, routine, session.sites_of(routine)
        self.namespace, self.variables, self.cells = namespace, variables, cells
        self.source: Source = routine.source
        self.values: dict[int, Any] = {}  # of steps, until the step that uses each takes it
        self.take = self.values.pop

    # What rewritten code calls.

    def as_written(self, index: int) -> bool:
        """At the start of a statement: whether to run it whole, with no look at its steps."""
        if self.next > index:
            return False
        self.values.clear()  # an exception may have left some
        if index >= self._native_until and self._attempt(index):
            return False
        statement = self.routine.statement(index)
        if statement.steps[-2 if statement.blocks else -1].index >= self._clear_until:
            return False
        self._step, self._started = index, time.perf_counter()
        return True

    def finished(self) -> None:
        if self._declined:
            seconds, node = time.perf_counter() - self._started, self.routine.statement(self._step).node
            self._note_declined(self._declined, node, seconds)

    def runs(self, index: int) -> bool:
        """Whether Python is to take this step."""
        if self.next > index or (index >= self._native_until and self._attempt(index)):
            return False
        self._step, self._suspect = index, None
        if self._declined or index >= self._clear_until:
            self._observe(index)
        return True

    def gives(self, value: Any) -> None:
        if self._suspect:
            seconds = time.perf_counter() - self._started
            if self._suspect.was_work(value):
                self._note_step(self._suspect, seconds)
        if isinstance(self.routine.steps[self._step].node, ast.expr):
            self.values[self._step] = value

    def holds(self, index: int, value: Any) -> None:
        self.values[index] = value

    def peek(self, index: int) -> Any:
        return self.values[index]

    def deferred(self, number: int, part: FunctionType) -> FunctionType:
        if RUNNING.get(None) is not self.session or not self.session.visit((self.routine, number)):
            return part
        return self.routine.deferred(number, part.__code__).like(part)

    def begin_loop(self, index: int, iterable: Any = ENDLESS) -> bool:
        session = self.session
        session.loops.append(
            Loop(session, index, iterable, watching=bool(session.visit((self.routine, "loop", index))))
        )
        return True

    def has_turns(self) -> bool:
        loop = self.session.loops[-1]
        if loop.is_done:
            self.new_turn()
            return False
        loop.next_batch()
        self.watching = loop.watching
        return True

    def batch(self) -> Iterable[Any]:
        return self.session.loops[-1].batch

    def new_turn(self) -> None:
        self.next = self._native_until = 0

    def leave_loop(self) -> None:
        self.session.loops[-1].leave()

    def end_loop(self) -> None:
        self.session.loops.pop().close()

    # What plans call.

    def admits(self, plan: Plan) -> bool:
        mode = float_errors.float_mode()
        if mode.watches_underflow:
            reason = "np.errstate watches for underflow, which kernels do not report"
        elif plan.writes and not mode.is_quiet and (mode.interrupts or float_errors.warnings_raise()):
            reason = "it writes in place, and a floating-point error is set to raise"
        elif plan.is_ready or not (reason := self.session.refusal_of(plan, self)):
            return True
        self.leave_to_python(plan, reason)
        return False

    def launch(self, plan: Plan, arrays: tuple[Any, ...], scalars: tuple[Any, ...]) -> bool:
        session, program, mode = self.session, plan.program, float_errors.float_mode()
        assert program
        if (tally := session.tallies.get(plan)) is None:
            tally = session.tallies[plan] = program.new_tally()
            if session.options.dry_run:
                return True
            if plan.ending:
                session.timings[plan] = time_against_numpy(plan, arrays, scalars, session)
        session.progress += 1
        try:
            if plan.loop is None or mode.interrupts or float_errors.warnings_raise():
                faults = program.run(arrays, scalars, tally, session.options.threads, mode.is_quiet)
            else:
                faults = self._repeat(plan, arrays, scalars, tally, mode.is_quiet)
        except MemoryError:
            self.leave_to_python(plan, "there is not enough memory")
            return False
        if faults:
            if float_errors.is_for_numpy_to_raise(faults):
                self.leave_to_python(plan, "the data holds an error that NumPy reports itself", may_be_strict=False)
                return False
            float_errors.warn_of(faults, self.source.filename, self.namespace)
        return True

    def leave_to_python(self, plan: Plan, reason: str = "", *, may_be_strict: bool = True) -> None:
        region = plan.region
        self._native_until, self._clear_until = region.end, region.end if reason else region.clear_until
        self._reason, self._declined = reason or region.reason, plan if reason and may_be_strict else None
        if self._declined and self.session.options.strict and region.work:
            self.session.note_unfused(plan, self.source, region.work[0].line, region.work[0].op, reason, 0.0)

    def names_that_functions_read(self) -> frozenset[str]:
        if self._read_by_functions is None:
            self._read_by_functions = names_that_functions_read(self.namespace)
        return self._read_by_functions

    @property
    def runs_once(self) -> bool:
        return not (self.source.function or self.session.loops)

    def _repeat(self, plan: Plan, arrays: tuple[Any, ...], scalars: tuple[Any, ...], tally: Any, quiet: bool) -> Any:
        assert plan.program and plan.region.swaps is not None
        swaps, own = plan.region.swaps, list(arrays)
        turns = self.session.loops[-1].take_turns()
        for source, result in swaps if turns > 1 else ():  # the first input is the user's, and must stay as it is
            own[source] = arrays[result].copy(order="K")
            own[source][...] = arrays[source]
        return plan.program.repeat(tuple(own), scalars, tally, turns, swaps, self.session.options.threads, quiet)

    def _attempt(self, index: int) -> bool:
        """Runs a region from this step, or else says how far Python is to go."""
        site = self.sites.get(index) or self.sites.setdefault(index, Site(index))
        for plan in site.plans:
            if plan.run(self):
                return self.next > index
        reason, started = _UNSTEADY, time.perf_counter()
        if site.may_trace(self):
            try:
                plan = site.trace(self)
            except Exception as error:
                reason = self.session.excuse(error)
            else:
                self.session.capture_seconds += time.perf_counter() - started
                self.site_is_unsteady = len(site.plans) > 3
                if plan.run(self):
                    return self.next > index
                reason = plan.region.reason or reason
        statement = self.routine.statement(index)
        self._native_until, self._clear_until = statement.steps[-1].index + 1, 0
        self._reason, self._declined = reason, None
        return False

    def _observe(self, index: int) -> None:
        step, statement = self.routine.steps[index], self.routine.statement(index)
        if not step.operands or isinstance(step.node, ast.Expr | ast.Return | ast.If | ast.For):
            return
        indices = [statement.indices[operand] for operand in step.operands]
        operands, reason = [self.values[place] for place in indices], ""
        if isinstance(step.node, ast.Call) and isinstance(
            entered := self._entered(operands[0]), str | FunctionType | MethodType
        ):
            if not isinstance(entered, str):
                self.values[indices[0]] = entered
                return
            reason = entered
        self._suspect = suspect(step, operands, is_foreign=bool(reason))
        if (
            self._suspect
            and self._suspect.is_certain
            and self.session.options.strict
            and "complaint" not in self._reason
        ):
            self._note_step(self._suspect, 0.0)
        self._started = time.perf_counter()

    def _entered(self, function: Any) -> FunctionType | MethodType | str | None:
        """The twin of a function of the user's, which fuses inside, or why it has none."""
        if type(function) is MethodType:
            twin = self._entered(function.__func__)
            return MethodType(twin, function.__self__) if isinstance(twin, FunctionType) else twin
        if type(function) is not FunctionType or not is_users((function := undecorated(function)).__code__):
            return None
        if not self.session.visit(function.__code__):
            return None
        prepared = function_of(function.__code__)
        return prepared if isinstance(prepared, str) else prepared.like(function)

    def _note_step(self, found: Suspect, seconds: float) -> None:
        key, line = (self.routine, self._step), self.routine.steps[self._step].node.lineno
        self.session.note_unfused(key, self.source, line, found.op, self._reason, seconds)

    def _note_declined(self, plan: Plan, node: ast.stmt, seconds: float) -> None:
        key = self.routine, self._step, "whole"
        if key in self.session.unfused:
            self.session.note_unfused(key, self.source, 0, "", "", seconds)
            return
        first, last = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
        if ops := dict.fromkeys(origin.op for origin in plan.region.work if first <= origin[:2] <= last):
            self.session.note_unfused(key, self.source, node.lineno, ", ".join(ops), self._reason, seconds)


for _node, _name in OPERATORS.items():
    setattr(Frame, f"in_place_{_node}", staticmethod(getattr(operator, f"__i{_name}__")))
