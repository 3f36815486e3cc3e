"""A step at which regions start, with the plans that it has had."""

from __future__ import annotations

import ast
import copy
import functools
import time
from typing import TYPE_CHECKING, Any

from fuser_magic.frontend.source.liveness import names_bound
from fuser_magic.frontend.trace.region import Ending, Region
from fuser_magic.frontend.tracer.dead_stores import unneeded_variables
from fuser_magic.frontend.tracer.tracer import Tracer
from fuser_magic.jit.compiled_region import CompiledRegion
from fuser_magic.jit.instrumented import InstrumentedCode

if TYPE_CHECKING:
    from fuser_magic.jit.frame import Frame

_MOST_PLANS = 12
_FREE_TRACES, _FREE_TRACES_IF_FORCED = 3, 64
_PATIENCE = 50  # past those, tracing gets one part in this many of the time


class InlineCache:
    def __init__(self, index: int) -> None:
        self.index = index
        self.plans: list[CompiledRegion] = []  # the newest first
        self._traces = 0
        self._not_before = 0.0
        self._tried: dict[str, set[Any]] = {}

    def may_trace(self, frame: Frame) -> bool:
        free = _FREE_TRACES_IF_FORCED if frame.session.options.forces else _FREE_TRACES
        if frame.session.loops and self.plans and self.plans[0].region.work and not self.plans[0].is_ready:
            free = 0  # the work was too small, and the next turn's will hardly be larger
        return self._traces < free or frame.runs_once or time.perf_counter() > self._not_before

    def retrace(self, frame: Frame) -> tuple[Region, Ending | None]:
        """For --time: the region that starts here now. It changes nothing, and the caller releases the ending."""
        return self._region(frame, copy.deepcopy(self._tried))

    def _region(self, frame: Frame, tried: dict[str, set[Any]]) -> tuple[Region, Ending | None]:
        code_unit, dry = frame.code_unit, frame.session.options.dry_run
        block, place = code_unit.homes[self.index]
        cells = dict(zip(frame.variables, frame.cells))
        tried = tried if frame.session.loops or frame.code_unit is not frame.session.root else {}
        empty = code_unit.unbound_at_start if not self.index else ()
        unneeded_at = functools.partial(unneeded_variables, frame, self.index)
        return Tracer(
            block[place:], self.index, frame.namespace, cells, frame.values, unneeded_at, empty, tried, dry
        ).region()

    def trace(self, frame: Frame) -> CompiledRegion:
        started, code_unit, options = time.perf_counter(), frame.code_unit, frame.session.options
        block, place = code_unit.homes[self.index]
        region, ending = self._region(frame, self._tried)
        plan = CompiledRegion(region, frame.source, self._loop_variable(code_unit, region))
        plan.is_one_of_many = self._traces >= _FREE_TRACES
        if ending:
            ending.places.release()
        covered = [statement.node for statement in block[place:] if statement.start < region.end]
        if options.schedule:
            plan.elsewhere = names_bound(statement.node for statement in code_unit.block) - names_bound(covered)

        self.plans = [plan, *self.plans[: _MOST_PLANS - 1]]
        self._traces += 1
        now = time.perf_counter()
        self._not_before = now + _PATIENCE * (now - started)
        return plan

    def _loop_variable(self, code_unit: InstrumentedCode, body: Region) -> str | None:
        """If the region is the whole body of a `for`, does not read its variable, and can be repeated natively."""
        block, _ = code_unit.homes[self.index]
        if body.swaps is None or (block[0].start, block[-1].end) != (self.index, body.end) or not self.index:
            return None
        match (loop := code_unit.statement(self.index - 1)).node:
            case ast.For(ast.Name(name)) if loop.blocks[0] is block and name not in body.reads:
                return None if name in names_bound(each.node for each in block) else name
        return None
