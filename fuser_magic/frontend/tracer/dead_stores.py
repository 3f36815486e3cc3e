"""Dead-store elimination: finds the variables whose arrays a region need not make."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

from fuser_magic.frontend.source.body import Body
from fuser_magic.frontend.source.liveness import own_parts
from fuser_magic.frontend.source.steps import Statement, statements_in
from fuser_magic.frontend.trace.breaks import ExpectedError, GraphBreak, ResumableBreak
from fuser_magic.frontend.trace.effects import Action
from fuser_magic.frontend.trace.outputs import Unneeded, is_made_by_region
from fuser_magic.frontend.trace.places import Scope
from fuser_magic.frontend.trace.values import leaves
from fuser_magic.frontend.tracer.reflection import may_look
from fuser_magic.program.ir import CALLER

_LOOPS = ast.For, ast.AsyncFor, ast.While
_RUN_CODE_ON_EXIT = ast.With, ast.AsyncWith, ast.Try, ast.TryStar


def unneeded_variables(
    body: Body, caller: Any, start: int, statement: Statement, end: int, scope: Scope, ended_by: type[GraphBreak]
) -> Unneeded:
    """The dead variables after the region from step `start` to step `end`, which is in or just after `statement`."""
    guards, is_function = scope.places.guards, body.is_function
    dead, calls_follow = body.dead_at(statement, end)
    if not dead or ended_by is ExpectedError:  # a post-mortem debugger must see every variable
        return Unneeded()
    if body.read_by_sums and not _is_builtin_sum(scope):
        dead -= body.read_by_sums
    enclosing = body.enclosing(start)
    if _only_returns(body, statement, end) and not any(isinstance(s.node, _RUN_CODE_ON_EXIT) for s in enclosing):
        return Unneeded(dead, is_returning=is_function)

    stores = scope.places.stores.items()
    dead &= {place.variable for place, value in stores if any(map(is_made_by_region, leaves(value)))}
    is_in_loop = any(isinstance(each.node, _LOOPS) for each in enclosing)
    if is_in_loop:  # the next iteration reads these again, perhaps in an inlined function
        dead -= {place.name for place in scope.places.log.latest(Action.LOAD)}
    if not dead or (is_function and not is_in_loop and ended_by is not ResumableBreak and end < body.block[-1].end):
        return Unneeded()  # the next step may raise, and one more store is cheap enough to keep for a debugger
    if not scope.places.trace.dry and may_look(_later_code(body, enclosing, start, end), scope):
        return Unneeded()
    if calls_follow and not is_function:
        dead -= caller.names_that_functions_read
        guards.ask(_none_is_read, guards.parameter(CALLER, caller), tuple(sorted(dead)))
    return Unneeded(dead)


def _is_builtin_sum(scope: Scope) -> bool:
    try:
        return scope.places.guards.same(scope.load("sum"), sum)
    except GraphBreak:
        return False


def _none_is_read(caller: Any, names: tuple[str, ...]) -> bool:
    return bool(caller.names_that_functions_read.isdisjoint(names))


def _only_returns(body: Body, statement: Statement, end: int) -> bool:
    """Whether the next step is a `return` whose value, if it has one, the region has made."""
    block, place = body.positions[statement.start]
    return any(isinstance(s.node, ast.Return) and s.steps[-1].index == end for s in block[place : place + 2])


def _later_code(body: Body, enclosing: list[Statement], start: int, end: int) -> Iterator[ast.AST]:
    """All that may run after the region, apart from the region's own statements that always run."""
    own_block, _ = body.positions[start]
    first = next((each.start for each in enclosing if isinstance(each.node, _LOOPS)), end)
    for each in enclosing:
        yield from own_parts(each.node)
    for block, place in statements_in(body.block):
        each = block[place]
        has_branch = any(isinstance(node, ast.IfExp | ast.BoolOp) for node in ast.walk(each.node))
        is_covered = block is own_block and start <= each.start and each.end <= end and not has_branch
        if each.steps[-1].index >= first and not is_covered:
            yield from own_parts(each.node)
