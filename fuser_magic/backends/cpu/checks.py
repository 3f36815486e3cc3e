"""Loop rerolling for the checked variant's fault checks.

Every operation gets the same few checks, and in line they take ten times as long to compile as the operations. So the
checked values are spilled to the stack, and one loop runs each check over a table of their offsets.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from typing import NamedTuple, TypeAlias

from fuser_magic.backends.cpu import operations
from fuser_magic.backends.cpu.arguments import status_bit
from fuser_magic.backends.cpu.builder import INDEX, DType, Function, Register
from fuser_magic.backends.cpu.memory import from_stored, stored_dtype
from fuser_magic.backends.cpu.pointers import Pointer
from fuser_magic.backends.cpu.scattered import BYTE
from fuser_magic.loops import ir

_FEWEST_ROWS = 3


class Predicate(NamedTuple):
    """A condition with its inputs left out: they are the nodes with no `op`."""

    dtype: DType
    op: str = ""
    operands: tuple[Predicate, ...] = ()


class CheckRow(NamedTuple):
    flag: ir.Flag
    inputs: list[ir.Value]


CheckTables: TypeAlias = dict[tuple[Predicate, int], list[CheckRow]]  # by predicate and lane count


def tabulate(block: ir.Block) -> tuple[ir.Block, CheckTables]:
    """Returns the statements that stay in line, and tables for the checks that recur."""
    if not all(isinstance(statement, ir.Value | ir.Flag) for statement in block):
        return block, {}
    inside = {statement for statement in block if type(statement) is ir.Apply}
    tables: CheckTables = {}
    for flag in block:
        if isinstance(flag, ir.Flag):
            row = CheckRow(flag, [])
            key = _predicate(flag.condition, inside, row.inputs), flag.condition.lanes
            tables.setdefault(key, []).append(row)
    chosen = {key: rows for key, rows in tables.items() if len(rows) >= _FEWEST_ROWS}
    tabulated = {row.flag for rows in chosen.values() for row in rows}
    needed = {value for rows in chosen.values() for row in rows for value in row.inputs}
    left: ir.Block = []
    for statement in reversed(block):
        if statement in needed or (isinstance(statement, ir.Flag) and statement not in tabulated):
            assert isinstance(statement, ir.Value | ir.Flag)
            needed.update([statement.condition] if isinstance(statement, ir.Flag) else statement.uses)
            left.append(statement)
    return left[::-1], chosen


def _predicate(value: ir.Value, inside: Container[ir.Value], inputs: list[ir.Value]) -> Predicate:
    if isinstance(value, ir.Apply) and value in inside:
        return Predicate(
            value.dtype, value.op, tuple(_predicate(operand, inside, inputs) for operand in value.operands)
        )
    inputs.append(value)
    return Predicate(value.dtype)


def run_checks(function: Function, tables: CheckTables, value_of: Callable[[ir.Value, int], Register]) -> Register:
    """The status bits of the flags whose conditions hold."""
    offsets, size = {}, 0
    for key in dict.fromkeys((v, lanes) for (_, lanes), rows in tables.items() for row in rows for v in row.inputs):
        offsets[key], size = size, size + key[0].dtype.itemsize * key[1]
    saved = Pointer.on_stack(function, BYTE, size).address
    for (value, lanes), offset in offsets.items():
        dtype = stored_dtype(value.dtype)
        # Left free to reorder these stores, LLVM takes time that grows with the square of their number.
        Pointer.at(saved + offset, dtype).store(value_of(value, lanes).convert(dtype), volatile=True)

    status = function.variable(zero := function.constant(0, INDEX))
    for (predicate, lanes), rows in tables.items():
        words = [[flag.fault, *(offsets[value, lanes] for value in inputs)] for flag, inputs in rows]
        table = Pointer.to_constants(function, [word for row in words for word in row])
        with function.count(zero, len(rows)) as number:
            fault, *places = ((table + (number * len(words[0]) + column)).load() for column in range(len(words[0])))
            holds = _evaluate(predicate, (saved + place for place in places), lanes)
            status.set(status.get() | holds.any().select(zero.like(status_bit(0)) << fault, 0))
    return status.get()


def _evaluate(predicate: Predicate, addresses: Iterator[Register], lanes: int) -> Register:
    if not predicate.op:
        return from_stored(Pointer.at(next(addresses), stored_dtype(predicate.dtype)).load(lanes), predicate.dtype)
    operands = [_evaluate(operand, addresses, lanes) for operand in predicate.operands]
    return operations.apply(predicate.op, operands, predicate.operands[-1].dtype, predicate.dtype)
