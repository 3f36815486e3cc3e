"""Finds the longest region that starts at a step. Tracing has no effects, so on a stop it simply starts over."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from types import CellType
from typing import Any

import fuser_magic.frontend.ops  # noqa: F401  (fills the table)
from fuser_magic.frontend.source.steps import Statement, Step
from fuser_magic.frontend.trace.effects import Action
from fuser_magic.frontend.trace.places import Places, Scope
from fuser_magic.frontend.trace.region import Ending, Region, Unneeded, region_of
from fuser_magic.frontend.trace.trace import Trace
from fuser_magic.frontend.trace.values import EscapingValue, ExpectedError, GraphBreak, ResumableBreak, ScalarBreak
from fuser_magic.frontend.tracer.calls import Calls
from fuser_magic.frontend.tracer.statements import Evaluator


@dataclass
class Tracer:
    statements: Sequence[Statement]  # from the one that holds `start` to the end of its block
    start: int
    namespace: dict[str, Any]
    cells: Mapping[str, CellType]
    values: Mapping[int, Any]  # of the steps before `start`
    unneeded_at: Callable[[Statement, int, Scope, type[GraphBreak]], Unneeded]
    empty: Container[str] = ()  # the variables that hold nothing yet, on any run
    tried: dict[str, set[Any]] = field(default_factory=dict)
    dry: bool = False

    def region(self) -> tuple[Region, Ending | None]:
        """The caller releases the ending's places."""
        self._limit = self.statements[-1].end
        self._stop: type[GraphBreak] = ScalarBreak  # why the region ends
        self._nothing: Region | None = None  # what to say if there is no array work, so that later runs need not trace
        while True:
            scope, found = self._new_scope(), None
            try:
                if found := self._end(scope, *self._evaluate(scope)):
                    return found
                if not self._nothing:
                    self._nothing = region_of(scope.places.host, self._limit)
                    self._nothing.clear_until = self._limit
                return self._nothing, None
            except GraphBreak as stop:
                self._cut(stop, scope.places.trace)
            finally:
                if not found:
                    scope.places.release()

    def _new_scope(self) -> Scope:
        t = Trace(self.tried, self.dry)
        cells = {name: t.host.parameter(f"cells[{n}]", cell) for n, (name, cell) in enumerate(self.cells.items())}
        places = Places(t, set(cells.values()), {cell for name, cell in cells.items() if name in self.empty})
        return Scope(places, t.host.parameter("namespace", self.namespace), cells, is_running=True)

    def _cut(self, stop: GraphBreak, t: Trace) -> None:
        limit = stop.step if isinstance(stop, EscapingValue) else t.step
        if isinstance(stop, ResumableBreak):
            # What comes after the last write does better in the next region, with the work that uses it.
            starts = [statement.start for statement in self.statements if self.start < statement.start <= t.step]
            last_write = max((write.step for write in t.log.latest(Action.WRITE).values()), default=math.inf)
            after_writes = (start for start in starts if start > last_write)
            limit = next(after_writes, starts[-1] if starts else t.step)
        is_stuck = not isinstance(stop, ResumableBreak) or limit == self.start
        self._limit, self._stop, self._nothing = limit, type(stop), region_of(t.host, limit + is_stuck)
        self._nothing.reason, self._nothing.clear_until = str(stop), limit + isinstance(stop, ScalarBreak)
        self._nothing.expects_error = isinstance(stop, ExpectedError)

    def _evaluate(self, scope: Scope) -> tuple[Statement, Evaluator]:
        """Goes as far as the limit, and returns the statement that it got to."""
        host, calls = scope.places.host, Calls(Evaluator)
        values = host.parameter("values", self.values)
        for statement in self.statements:
            evaluator = calls.evaluator(scope)
            for step in statement.steps:
                if self.start <= step.index < self._limit:
                    self._visit(evaluator, step)
                elif step.index in self.values:
                    evaluator.values[step.node] = host.load(operator.getitem, values, step.index)
            if statement.end >= self._limit:
                break
        return statement, evaluator

    def _visit(self, evaluator: Evaluator, step: Step) -> None:
        t = evaluator.t
        t.log.step, position, size = step.index, len(t.log), (len(t.performed), len(t.builder))
        try:
            evaluator.visit(step.node)
        except GraphBreak as stop:
            has_effects = any(effect.action is not Action.LOAD for effect in t.log.since(position))
            if has_effects or size != (len(t.performed), len(t.builder)) or isinstance(stop, ResumableBreak):
                raise
            self._cut(stop, t)  # the step has changed nothing, so there is no need to start over

    def _end(self, scope: Scope, statement: Statement, evaluator: Evaluator) -> tuple[Region, Ending] | None:
        limit, places = self._limit, scope.places
        if limit == self.start or not (self.dry or any(performed.is_work for performed in places.trace.performed)):
            return None
        needed = {operand for step in statement.steps if step.index >= limit for operand in step.operands}
        waiting = {step.index: step.node for step in statement.steps if step.index < limit and step.node in needed}
        pending = {index: evaluator.values[node] for index, node in waiting.items() if index not in self.values}
        consumed = [index for index in self.values if index not in waiting]
        ending = Ending(places)
        region = ending.region(limit, self.unneeded_at(statement, limit, scope, self._stop), pending, consumed)
        region.reason = self._nothing.reason if self._nothing else ""
        return region, ending
