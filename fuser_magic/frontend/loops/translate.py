"""Translates one loop statement, from the state that it is in now, to LLVM IR and the guards that it needs."""

from __future__ import annotations

import ast
import functools
import math
import operator
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fuser_magic.frontend.loops.arithmetic import constant
from fuser_magic.frontend.loops.expressions import Activation, not_compiled
from fuser_magic.frontend.loops.flow import Flow
from fuser_magic.frontend.loops.function import RESULT, Checks, Exit, Facts
from fuser_magic.frontend.loops.inputs import LoopPlaces
from fuser_magic.frontend.loops.memory import SHAPES_VARY
from fuser_magic.frontend.loops.state import StateMap
from fuser_magic.frontend.loops.values import ANY_COUNT, ANY_INT, Composite, Number
from fuser_magic.frontend.loops.vectorising import Vectoriser
from fuser_magic.frontend.source.liveness import names_bound, names_read
from fuser_magic.frontend.source.rewrite import DEEPEST_LOOPS
from fuser_magic.frontend.source.steps import Statement
from fuser_magic.frontend.trace.breaks import GraphBreak
from fuser_magic.frontend.trace.places import Scope
from fuser_magic.frontend.trace.trace import Trace
from fuser_magic.frontend.trace.values import Guarded, Value
from fuser_magic.frontend.tracer.tracer import Running, guarded_cells
from fuser_magic.program.ir import NAMESPACE, VALUES, Call, Do, Program
from fuser_magic.runtime.collector import collector_paused

REMAINDER, OBJECTS = "remainder", "objects"
"""Keys of a translation's `values`. Its program takes what is left to iterate over, and gives the loop's objects."""

_NEVER_COMPILED = ast.Dict, ast.DictComp, ast.SetComp, ast.Lambda, ast.JoinedStr
_USUAL_STARTS = 2, 1, 0
_PER_AXIS = 0.4  # the power of a size by which one extent may change
_SMALL, _BRIEF = 1500, 3000  # instructions
_MOST_PASSES = 12
_LARGE_FOR_ONE_REGION, _LARGE_FOR_MANY_REGIONS = 16, 20_000  # elements
_WRITES_OF_MANY_REGIONS = 3  # as in a stencil with boundary conditions


class _OutOfTime(Exception):
    pass


class LoopRefusal(NamedTuple):
    line: int
    reason: str  # empty where a region does better
    effort: int = 0  # the instructions that were emitted to find it

    @property
    def is_brief(self) -> bool:
        """Whether no deadline could have cut it short."""
        return self.effort <= _BRIEF


UNFINISHED = "there was no time to translate it in this run"


class Translation(NamedTuple):
    """It holds none of the user's objects."""

    source: str
    converts_ifs: bool  # it is worth LLVM's slower pipeline, which turns branches into selects
    state: StateMap
    exits: list[Exit]
    with_helpers: frozenset[Statement]
    work: float  # of one iteration, in units of one simple Python operation
    calls_python: bool
    recurses: bool
    vectorised: Sequence[int]  # the lines of loops
    partitions: list[tuple[int, int]]  # where iterations are independent, each written object and the axis they divide


@collector_paused()
def translate(
    running: Running, loop: Statement, remainder: Any, checks: Checks, patience: Callable[[float], float]
) -> tuple[Program, Translation | LoopRefusal]:
    """`patience` gives the seconds that it may take, from the work of one iteration as far as that is known."""
    if node := _never_compiled_in(loop):
        return Program(()), LoopRefusal(node.lineno, str(not_compiled(node)))
    started, work = time.perf_counter(), 0.0
    t, facts = Trace({}, False), Facts()
    guards, cells = t.guards, guarded_cells(t, running)
    places = LoopPlaces(t, {*cells.values()})
    scope = Scope(places, guards.parameter(NAMESPACE, running.namespace), cells, is_running=True)
    values = guards.parameter(VALUES, {REMAINDER: remainder})
    around = sum(isinstance(each.node, ast.For | ast.While) for each in running.body.enclosing(loop.start))
    effort = 0

    def check_time(f: Flow) -> None:
        if effort + f.effort > _BRIEF and time.perf_counter() > started + patience(work):
            raise _OutOfTime

    try:
        for _ in range(_MOST_PASSES):
            facts.begin_pass()
            places.begin_pass(f := Flow(facts, checks))
            f.resume, statements = Exit(loop, True), Vectoriser(places, Activation(scope), DEEPEST_LOOPS - around)
            f.before_statement = functools.partial(check_time, f)
            is_for = isinstance(loop.node, ast.For)
            iterable = _iterable(places, guards.load(operator.getitem, values, REMAINDER)) if is_for else None
            work = statements.loop(loop, iterable, is_outermost=True)
            effort += f.effort
            is_for_regions = not statements.repeats and f.headroom < 1 and not facts.knows(SHAPES_VARY)
            if is_for_regions or not facts.has_grown:
                break
        else:
            raise GraphBreak("the types of its variables do not settle")
        _guard_sizes(places, f, most := _large_for_regions(loop, f))
        if not statements.repeats:
            statement, reason = f.breaks[-1] if f.breaks else (loop, "it never repeats")
            return guards.program(), LoopRefusal(statement.steps[-1].node.lineno, reason, effort)
        if f.largest > most:
            return guards.program(), LoopRefusal(loop.node.lineno, "", effort)
        state = StateMap(f, loop, places.locks)
        assigned = {key for key, variable in f.variables.items() if variable.is_assigned}
        f.finish()
        if partitions := [(f.place_of(a), axis) for a, axis in (f.dependences.partitions(assigned) or {}).items()]:
            f.define_tasks()
        giving = Do(guards.operand(Call(operator.setitem, (values, OBJECTS, tuple(f.objects[RESULT + 1 :])))))
        traits = f.calls_python, bool(f.callees), sorted(f.vectorised), partitions
        converts_ifs = f.chooses_values and f.effort < _SMALL
        translation = Translation(
            str(f.module), converts_ifs, state, list(f.exits), frozenset(f.has_helpers), work, *traits
        )
        return replace(guards.program(), effects=[giving]), translation
    except GraphBreak as graph_break:
        return guards.program(), LoopRefusal(loop.node.lineno, str(graph_break), effort + f.effort)
    except _OutOfTime:
        _guard_sizes(places, f, math.inf)
        return guards.program(), LoopRefusal(loop.node.lineno, UNFINISHED, effort + f.effort)
    finally:
        places.scopes.append(scope)
        places.release()
        vars(guards).clear()  # a reference to an array would make its `resize` raise


def _never_compiled_in(loop: Statement) -> ast.expr | None:
    """An expression that every iteration would leave to Python, whatever the types. Finding it saves translating."""
    for statement in loop.blocks[0]:
        if statement.blocks and any(isinstance(part, ast.Continue) for part in ast.walk(statement.node)):
            break
        nodes = () if isinstance(statement.node, ast.Assert) else (step.node for step in statement.steps)
        if found := next((node for node in nodes if isinstance(node, _NEVER_COMPILED)), None):
            return found
    return None


def _iterable(places: LoopPlaces, remainder: Guarded) -> Value:
    guards = places.guards
    if remainder.kind is not tuple:
        raise GraphBreak("it iterates over something other than a range, an array, a list or a tuple")
    make, *parts = (guards.load(operator.getitem, remainder, place) for place in range(guards.ask(len, remainder)))
    if (maker := guards.identify(make, callable)) is None:
        return parts[0] if parts[0].kind is tuple else _with_bounds(places, parts[0])
    return Composite(maker, tuple(_iterable(places, part) for part in parts))


def _with_bounds(places: LoopPlaces, guarded: Guarded) -> Value:
    """Specialises on a step of 1, and on a start that later entries will not go below."""
    guards, value = places.guards, places.lifted(guarded)

    def bounded(number: Number, source: Guarded) -> Number:
        least = next((n for n in _USUAL_STARTS if guards.sample(source) >= n), None)
        is_bounded = least is not None and guards.ask(operator.ge, source, least)
        return replace(number, bounds=(least, ANY_INT[1])) if is_bounded and least is not None else number

    if isinstance(value, Number):
        return replace(value, bounds=ANY_COUNT) if guards.ask(operator.ge, guarded, 0) else value
    if getattr(value, "make", None) is range and guards.ask(operator.eq, guards.load(getattr, guarded, "step"), 1):
        start, stop, _ = value.parts
        return Composite(range, (bounded(start, guards.load(getattr, guarded, "start")), stop, constant(places.f, 1)))
    return value


def _guard_sizes(places: LoopPlaces, f: Flow, large_for_regions: float) -> None:
    """Sizes are not compiled in, but they decide what is left to regions, and that must not depend on earlier runs."""
    headroom = min(f.headroom, large_for_regions / max(f.largest, 1))
    if headroom < 1:
        places.guard_sizes(headroom**_PER_AXIS, math.inf)
    elif headroom < math.inf:
        places.guard_sizes(0, headroom**_PER_AXIS)


def _large_for_regions(loop: Statement, f: Flow) -> float:
    """The size of arrays from which regions do better. They have vector math and threads, but each takes a dispatch."""
    body = loop.blocks[0]
    if not isinstance(loop.node, ast.For) or any(statement.blocks for statement in body) or f.is_beyond_regions:
        return math.inf
    if names_bound([loop.node.target]).intersection(names_read(each.node for each in body)):
        return math.inf
    return _LARGE_FOR_MANY_REGIONS if f.slice_writes >= _WRITES_OF_MANY_REGIONS else _LARGE_FOR_ONE_REGION
