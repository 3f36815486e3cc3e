"""A step at which regions start, with the plans that it has had."""

from __future__ import annotations

import ast
import time
from typing import TYPE_CHECKING, Any

from fuser_magic.capture.plan import Plan
from fuser_magic.capture.source.liveness import names_bound
from fuser_magic.capture.source.steps import Statement
from fuser_magic.capture.tracing.places import Places
from fuser_magic.capture.tracing.region import Region
from fuser_magic.capture.tracing.tracer import Tracer

if TYPE_CHECKING:
    from fuser_magic.capture.frame import Frame

_MOST_PLANS = 12
_FREE_TRACES, _FREE_TRACES_IF_FORCED = 3, 64
_PATIENCE = 50  # past those, tracing gets one part in this many of the time


class Site:
    def __init__(self, index: int) -> None:
        self.index = index
        self.plans: list[Plan] = []  # the newest first
        self._traces = 0
        self._not_before = 0.0
        self._tried: dict[str, set[Any]] = {}

    def may_trace(self, frame: Frame) -> bool:
        free = _FREE_TRACES_IF_FORCED if frame.session.options.forces else _FREE_TRACES
        if frame.session.loops and self.plans and self.plans[0].region.work and not self.plans[0].is_ready:
            free = 0  # the work was too small, and the next turn's will hardly be larger
        return self._traces < free or frame.runs_once or time.perf_counter() > self._not_before

    def trace(self, frame: Frame) -> Plan:
        started, routine, options = time.perf_counter(), frame.routine, frame.session.options
        block, place = routine.homes[self.index]

        def dead_at(statement: Statement, index: int, places: Places) -> frozenset[str]:
            dead, calls_follow = routine.dead_at(statement, index)
            dead &= {stored.variable for stored, _ in places.stores.values()}
            if dead and calls_follow and not routine.source.function:
                dead -= frame.names_that_functions_read
                places.host.require(f"frame.names_that_functions_read.isdisjoint({places.host.constant(dead)})")
            return dead

        cells = dict(zip(frame.variables, frame.cells))
        tried = self._tried if frame.session.loops or frame.routine is not frame.session.root else {}
        tracer = Tracer(
            block[place:], self.index, frame.namespace, cells, frame.values, dead_at, tried, options.dry_run
        )
        region, ending = tracer.region()
        plan = Plan(region, frame.source)
        plan.is_one_of_many = self._traces >= _FREE_TRACES
        if options.time and region.graph and not options.dry_run:
            plan.ending = ending
            frame.session.untimed.append(plan)
        elif ending:
            ending.places.release()
        covered = [statement.node for statement in block[place:] if statement.start < region.end]
        if options.schedule:
            plan.elsewhere = names_bound(statement.node for statement in routine.block) - names_bound(covered)
        if region.swaps is not None and (block[0].start, block[-1].end) == (self.index, region.end) and self.index:
            loop = routine.statement(self.index - 1)
            if isinstance(loop.node, ast.For) and loop.blocks[0] is block and _only_counts(loop.node, region):
                plan.loop = self.index - 1

        self.plans = [plan, *self.plans[: _MOST_PLANS - 1]]
        self._traces += 1
        now = time.perf_counter()
        self._not_before = now + _PATIENCE * (now - started)
        return plan


def _only_counts(loop: ast.For, body: Region) -> bool:
    return isinstance(loop.target, ast.Name) and loop.target.id not in body.reads
