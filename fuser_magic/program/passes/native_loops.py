"""Takes the remaining iterations of a loop natively, where the region is the loop's whole body.

    launch kernel1(v1) -> o0        c0 = v1.copy()
                                    taken = for up to bound iterations, swapping c0 and o0:
                                        launch kernel1(c0) -> o0
                                    v1 = c0

The effects then run once, on the arrays of the last iteration.
"""

from __future__ import annotations

import operator
from dataclasses import replace
from typing import Any

from fuser_magic.program.ir import CALLER, Block, Call, Do, For, If, Launch, Let, Program, Var, leaves_of, renamed, walk
from fuser_magic.program.printer import printed_as

FEWEST_ITERATIONS = 4
_BOUND, _TAKEN = Var("bound"), Var("taken")


def loop_natively(program: Program) -> Program:
    launches = [statement for statement in program.body if isinstance(statement, Launch)]
    if not (program.recurrence and launches):
        return program
    carried, exchanged, store_index, _ = program.recurrence
    if exchanged and program.options.device != "cpu":  # only the written one would be copied back from the GPU
        return program
    copies = {source: Var(f"c{number}") for number, (source, _) in enumerate(carried)}  # the user's must not change
    after_several: Block = [*map(Let, copies, copies.values()), Do(store_index(Call(_advance, (CALLER, _TAKEN))))]
    pairs = [(copies[source], result) for source, result in carried] + list(exchanged)
    used = {variable for effect in walk(program.effects) for variable in leaves_of(tuple(effect), Var)}
    natively: Block = [
        *(Let(copy, Call(copy_of, (source,))) for source, copy in copies.items()),
        For(
            _BOUND,
            renamed(launches, copies),
            pairs,
            _TAKEN,
            keeps_previous=bool(exchanged) or not used.isdisjoint(copies),
        ),
        If(Call(operator.gt, (_TAKEN, 1)), after_several),
    ]
    choice = If(Call(operator.gt, (_BOUND, FEWEST_ITERATIONS - 1)), natively, launches)
    before = [statement for statement in program.body if not isinstance(statement, Launch)]
    return replace(program, body=[*before, Let(_BOUND, Call(_iterations_left, (CALLER,))), choice], is_atomic=True)


@printed_as("{0}.copy(order='K')")
def copy_of(array: Any) -> Any:
    return array.copy(order="K")


@printed_as("{0}.iterations_left()")
def _iterations_left(caller: Any) -> Any:
    return caller.iterations_left()


@printed_as("{0}.advance({1})")
def _advance(caller: Any, taken: int) -> Any:
    return caller.advance(taken)
