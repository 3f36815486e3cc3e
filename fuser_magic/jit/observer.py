"""Observes the steps that Python takes: it notes array work for the report, and enters the user's functions."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from time import perf_counter
from types import FunctionType
from typing import Any

from fuser_magic.frontend.source.body import Body
from fuser_magic.frontend.source.functions import undecorated
from fuser_magic.frontend.source.steps import Statement, Step
from fuser_magic.fusion.costs import INSTRUMENTING_PER_STEP
from fuser_magic.graph.nodes import Origin
from fuser_magic.jit.array_work import Candidate, array_operands, candidate_of
from fuser_magic.jit.callbacks import Handover, handover_of, with_function
from fuser_magic.jit.instrumented import function_of
from fuser_magic.jit.session import Session
from fuser_magic.report.records import Source

_MOST_TIMED_CALLS = 8  # of one step; the sampler accounts for the rest


class Observer:
    def __init__(self, session: Session, body: Body, source: Source) -> None:
        self._session, self._body, self._source = session, body, source
        self._reason, self._expects_error, self._started = "", False, 0.0
        self._declined: Sequence[Origin] = ()
        self._statement: Statement | None = None
        self._candidate: Candidate | None = None
        self._handover: Handover | None = None
        self._step = 0

    def explain(self, reason: str, declined: Sequence[Origin] = (), expects_error: bool = False) -> None:
        """Why the coming steps are Python's. `declined` is array work among them that could have been fused."""
        self._reason, self._declined, self._expects_error = reason, declined, expects_error
        if declined and self._session.options.strict and not expects_error:
            self._session.recorder.note_unfused(None, self._source, declined[0].line, declined[0].op, reason, 0.0)

    def before_statement(self, statement: Statement) -> None:
        self._statement, self._started = statement, perf_counter()

    def after_statement(self) -> None:
        if not (self._declined and (statement := self._statement)):
            return
        seconds, node, op = perf_counter() - self._started, statement.node, ""
        if statement not in self._session.recorder.unfused:
            first, last = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
            if not (op := ", ".join(dict.fromkeys(work.op for work in self._declined if first <= work[:2] <= last))):
                return
        self._session.recorder.note_unfused(statement, self._source, node.lineno, op, self._reason, seconds)

    def before_step(self, index: int, values: dict[int, Any], is_understood: bool) -> None:
        self._candidate, step = None, self._body.steps[index]
        if (is_understood and not self._declined) or not step.operands:
            return
        is_call = isinstance(step.node, ast.Call)
        if not (is_call or self._is_due(step)):
            return
        indices = list(map(self._body.statement(index).indices.__getitem__, step.operands))
        operands = [values[place] for place in indices]
        entered = self._entered(operands[0]) if is_call else None
        if entered and not isinstance(entered, str):
            values[indices[0]] = entered
            return
        try:
            if handover := handover_of(step.node, operands, self._session):
                values.update(zip(indices, handover.operands))
            elif is_call and not self._is_due(step):
                return
            self._step, self._handover = index, handover
            self._candidate = candidate_of(step, operands, is_foreign=bool(entered or handover))
            if self._candidate and step not in self._session.recorder.operands:
                self._session.recorder.operands[step] = array_operands(step, operands)
        except Exception as error:  # the report's bookkeeping must never fail the user's code
            self._session.handle_error(error)
        if self._candidate and self._candidate.is_certain and self._session.options.strict and not self._expects_error:
            self._note(self._candidate, 0.0)
        self._started = perf_counter()

    def _is_due(self, step: Step) -> bool:
        """A step that has been no array work so far is looked at less and less often."""
        recorder = self._session.recorder
        if known := recorder.unfused.get(step):
            return known.calls < _MOST_TIMED_CALLS and self._session.policy.may_probe
        count = recorder.sightings[step] = recorder.sightings.get(step, 0) + 1
        return recorder.options.strict or count == 1 or (not count & (count - 1) and self._session.policy.may_probe)

    def after_step(self, result: Any) -> None:
        if self._candidate:
            seconds = perf_counter() - self._started - (self._handover.seconds_inside if self._handover else 0)
            if self._candidate.was_work(result):
                self._note(self._candidate, seconds)

    def _note(self, found: Candidate, seconds: float) -> None:
        step = self._body.steps[self._step]
        reason = self._handover.explained(self._reason) if self._handover else self._reason
        self._session.recorder.note_unfused(step, self._source, step.node.lineno, found.op, reason, seconds)

    def _entered(self, function: Any) -> Callable[..., Any] | str | None:
        """The instrumented form of a function of the user's, which fuses inside, or why it has none."""
        entered: Callable[..., Any] | str | None = with_function(function, self._instrumented)
        return entered

    def _instrumented(self, function: FunctionType) -> FunctionType | str | None:
        if not self._session.instruments(code := undecorated(function.__code__)):
            return None
        started, prepared = perf_counter(), function_of(code)
        self._session.recorder.capture_seconds += perf_counter() - started
        if not isinstance(prepared, str):
            self._session.charge_once(code, INSTRUMENTING_PER_STEP * len(prepared.function.body.steps))
        return prepared if isinstance(prepared, str) else prepared.like(function)
