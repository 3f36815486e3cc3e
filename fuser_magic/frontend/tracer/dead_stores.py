"""Dead-store elimination: finds the variables whose arrays a region need not make."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import TYPE_CHECKING

from fuser_magic.frontend.source.liveness import own_parts
from fuser_magic.frontend.source.steps import Statement, statements_in
from fuser_magic.frontend.trace.effects import Action
from fuser_magic.frontend.trace.places import Scope
from fuser_magic.frontend.trace.region import Unneeded, is_made_by_region
from fuser_magic.frontend.trace.values import ExpectedError, GraphBreak, ResumableBreak, leaves
from fuser_magic.frontend.tracer.reflection import may_look
from fuser_magic.jit.instrumented import InstrumentedCode

if TYPE_CHECKING:
    from fuser_magic.jit.frame import Frame

_LOOPS = ast.For, ast.AsyncFor, ast.While
_RUN_CODE_ON_EXIT = ast.With, ast.AsyncWith, ast.Try, ast.TryStar


def unneeded_variables(
    frame: Frame, start: int, statement: Statement, end: int, scope: Scope, stop: type[GraphBreak]
) -> Unneeded:
    """For the region of the steps from `start` to `end`, which is in or just after `statement`."""
    code_unit, host, is_function = frame.code_unit, scope.places.host, bool(frame.source.function)
    dead, calls_follow = code_unit.dead_at(statement, end)
    if not dead or stop is ExpectedError:  # a debugger will look
        return Unneeded()
    if code_unit.read_by_sums and not _is_builtin_sum(scope):
        dead -= code_unit.read_by_sums
    enclosing = code_unit.enclosing(start)
    if _only_returns(code_unit, statement, end) and not any(isinstance(s.node, _RUN_CODE_ON_EXIT) for s in enclosing):
        return Unneeded(dead, is_returning=is_function)

    stores = scope.places.stores.items()
    dead &= {place.variable for place, value in stores if any(map(is_made_by_region, leaves(value)))}
    is_in_loop = any(isinstance(each.node, _LOOPS) for each in enclosing)
    if is_in_loop:  # the next iteration reads these again, perhaps in an inlined function
        dead -= {place.name for place in scope.places.log.latest(Action.LOAD)}
    if not dead or (is_function and not is_in_loop and stop is not ResumableBreak and end < code_unit.block[-1].end):
        return Unneeded()  # what Python takes next may raise, and one store is a small price for the debugger's view
    if not frame.session.options.dry_run and may_look(_later_code(code_unit, enclosing, start, end), scope):
        return Unneeded()
    if calls_follow and not is_function:
        dead -= frame.names_that_functions_read
        host.ask(_none_is_read, host.parameter("frame", frame), tuple(sorted(dead)))
    return Unneeded(dead)


def _is_builtin_sum(scope: Scope) -> bool:
    try:
        return scope.places.host.same(scope.load("sum"), sum)
    except GraphBreak:
        return False


def _none_is_read(frame: Frame, names: tuple[str, ...]) -> bool:
    return frame.names_that_functions_read.isdisjoint(names)


def _only_returns(code_unit: InstrumentedCode, statement: Statement, end: int) -> bool:
    """Whether the next step is a `return` whose value, if it has one, the region has made."""
    block, place = code_unit.homes[statement.start]
    return any(isinstance(s.node, ast.Return) and s.steps[-1].index == end for s in block[place : place + 2])


def _later_code(code_unit: InstrumentedCode, enclosing: list[Statement], start: int, end: int) -> Iterator[ast.AST]:
    """All that may run after the region, apart from the region's own statements that always run."""
    own_block, _ = code_unit.homes[start]
    first = next((each.start for each in enclosing if isinstance(each.node, _LOOPS)), end)
    for each in enclosing:
        yield from own_parts(each.node)
    for block, place in statements_in(code_unit.block):
        each = block[place]
        has_branch = any(isinstance(node, ast.IfExp | ast.BoolOp) for node in ast.walk(each.node))
        is_covered = block is own_block and start <= each.start and each.end <= end and not has_branch
        if each.steps[-1].index >= first and not is_covered:
            yield from own_parts(each.node)
