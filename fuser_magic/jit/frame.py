"""The object that instrumented code calls before each step. Each run of a cell or call of a function has one."""

from __future__ import annotations

import ast
import operator
import threading
from collections.abc import Hashable, Iterable
from time import perf_counter
from types import FunctionType, TracebackType
from typing import Any, Self

from fuser_magic.errors import hide_our_frames
from fuser_magic.frontend.tracer.expressions import OPERATORS
from fuser_magic.jit.batches import ENDLESS, LoopBatches
from fuser_magic.jit.instrumented import InstrumentedFunction
from fuser_magic.jit.loop_dispatch import LoopDispatcher
from fuser_magic.jit.session import Session
from fuser_magic.report.records import NotCompiled

LOST_THE_RACE = "it was measured to be faster as written than with kernels"


class Frame(LoopDispatcher):
    result: Any = None
    is_instrumented = True  # whether the current batch of a loop's iterations is instrumented
    iteration: None = None  # the dummy target of the `for` that runs a batch of a `while` loop
    _step = _statement_end = _launches = 0

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.take, self.peek, self.holds = self.values.pop, self.values.__getitem__, self.values.__setitem__
        self._outside: list[tuple[bool, int]] = []  # how far the code around each running loop is exact

    @classmethod
    def of_call(cls, session: Session, function: InstrumentedFunction, variables: FunctionType) -> Self:
        """`variables` is a closure over all variables of the call."""
        names, cells = variables.__code__.co_freevars, variables.__closure__ or ()
        frame = cls(session, function, variables.__globals__, names, cells)
        if (filename := variables.__code__.co_filename) != frame.source.filename:
            frame.source = frame.source._replace(filename=filename)
        return frame

    def for_call(self, function: InstrumentedFunction, variables: FunctionType) -> Self:
        return self.of_call(self.session, function, variables)

    def __enter__(self) -> None:
        assert isinstance(self.code, InstrumentedFunction)
        self._token, self._was_exact = self.code.running.set(self), self.is_exact
        self.session.repeatable.depth += 1

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._profiled:  # it was a `return`
            self.end_profile()
        self._token.var.reset(self._token)
        self.values.clear()
        self.session.repeatable.depth -= 1
        self.session.is_exact = self._was_exact
        if error is not None:
            hide_our_frames(error)

    # Steps

    def as_written(self, index: int) -> bool:
        """Whether to run the statement that starts here whole, rather than step by step."""
        if self.next > index:
            return False
        self.values.clear()  # an exception may have left values behind
        started, statement, policy = perf_counter(), self.body.statement(index), self.session.policy
        last = statement.steps[-2 if statement.blocks else -1].index
        if (self.is_exact or statement.steps[-1].index < self._exact_until) and policy.passes_over(statement):
            self.pass_over(statement)
        elif index >= self._python_until and self.dispatch(index):
            return False
        policy.is_promising.setdefault(statement, False)
        policy.note_probe(started)
        if last >= self._understood_until:
            return False
        self.session.is_exact = self.is_exact or index < self._exact_until
        self._statement_end = statement.end
        self._observer.before_statement(statement)
        return True

    def finished(self) -> None:
        if self._profiled:
            self.end_profile()
        self._observer.after_statement()
        if self._timed and (end := self._timed[0].region.ending.step) == self._statement_end:
            self.end_trial(end)

    def runs(self, index: int) -> bool:
        """Whether Python is to take this step."""
        if self.next > index:
            return False
        started = perf_counter()
        if index >= self._python_until and self.dispatch(index):
            return False
        self._step, self.session.is_exact = index, self.is_exact or index < self._exact_until
        self._launches = self.session.recorder.launches
        self._observer.before_step(index, self.values, is_understood=index < self._understood_until)
        if self._path and isinstance(self._path[-1].statement.node, ast.If):
            self._path.pop()
            self.follow_path()
        self.session.policy.note_probe(started)
        return True

    def gives(self, value: Any) -> None:
        self._observer.after_step(value)
        if self.session.recorder.launches > self._launches:  # in a function that the step called
            self.session.policy.is_promising[self.body.statement(self._step)] = True
        if isinstance(self.body.steps[self._step].node, ast.expr):
            self.values[self._step] = value

    # Deferred parts of expressions

    def instruments(self, place: Hashable) -> bool:
        """A generator may run after the session has ended, or on another thread."""
        return self.session.thread == threading.get_ident() and self.session.instruments(place)

    def defers(self, number: int, variables: FunctionType) -> bool:
        return self.code.defers(number, variables)

    def deferred(self, number: int, part: FunctionType) -> FunctionType:
        return self.code.deferred(number, part)

    # Loops

    def begin_loop(self, index: int, iterable: Any = ENDLESS) -> bool:
        session = self.session
        self._timed, session.is_exact = None, self.is_exact or index < self._exact_until
        mode = session.instruments((self.code, "loop", index)), session.is_exact
        session.loops.append(loop := LoopBatches(session.policy, session.repeatable, index, iterable, *mode))
        self._outside.append((self.is_exact, self._exact_until))
        if self._path:
            self.resumed(loop)
        return True

    def has_iterations(self) -> bool:
        session, loop = self.session, self.session.loops[-1]
        if loop.is_resumed:
            loop.is_resumed = False
        elif not (loop.is_done or (loop.may_be_compiled and self.enter_compiled(loop))):
            loop.next_batch()
            session.policy.expected_seconds = session.loops[0].seconds_left
        session.is_exact = self.is_exact = loop.is_exact
        if loop.is_done:
            self.new_iteration()
            return False
        self.is_instrumented = loop.is_instrumented
        return True

    def is_scalar_loop(self) -> bool:
        return self.session.loops[-1].is_scalar

    def batch(self) -> Iterable[Any]:
        return self.session.loops[-1].batch

    def new_iteration(self) -> None:
        self.next = self._python_until = self._exact_until = 0
        self._timed = None
        if self._path:
            self.follow_path()

    def leave_loop(self) -> None:
        self.session.loops[-1].leave()

    def end_loop(self) -> None:
        loop, self._path = self.session.loops.pop(), ()
        loop.close()
        (self.is_exact, self._exact_until), self.session.policy.expected_seconds = self._outside.pop(), 0.0
        self.session.policy.leaves(place := (self.code, "loop", loop.index))
        if not (self.is_exact or loop.index < self._exact_until):  # whether exact code gets here depends on the clock
            self.session.repeatable.leaves(place)
        if loop.race.has_lost:
            loop.refusal = self.body.statement(loop.index).node.lineno, LOST_THE_RACE
        if loop.refusal and loop.refusal[1]:
            loop_line = self.body.statement(loop.index).node.lineno
            self.session.recorder.not_compiled[NotCompiled(self.source, loop_line, *loop.refusal)] += loop.seconds


for _node, _name in OPERATORS.items():
    setattr(Frame, f"in_place_{_node}", staticmethod(getattr(operator, f"__i{_name}__")))
