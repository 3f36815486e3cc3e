"""Rolls the flags of a rare block into loops over tables.

A diagnosis asks the same few questions of every operation. Written out, they take ten times as long to compile as
the operations do. A loop asks each question of many, which leaves one store for each value.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from typing import NamedTuple

from fuser_magic.backends.cpu import operations
from fuser_magic.backends.cpu.builder import INDEX, DType, Function, Value
from fuser_magic.backends.cpu.memory import from_stored, stored_dtype
from fuser_magic.backends.cpu.pointers import Pointer
from fuser_magic.backends.cpu.scattered import BYTE
from fuser_magic.loops import ir

_FEWEST_ROWS = 3


class Question(NamedTuple):
    """A condition with its inputs left out: they are the nodes with no `op`."""

    dtype: DType
    op: str = ""
    operands: tuple[Question, ...] = ()


class Row(NamedTuple):
    flag: ir.Flag
    inputs: list[ir.Value]


class Table(NamedTuple):
    question: Question
    lanes: int
    rows: list[Row]


def tabulate(block: ir.Block) -> tuple[ir.Block, list[Table]]:
    """What is left of the block, and the tables that stand for the rest of it."""
    if not all(isinstance(statement, ir.Value | ir.Flag) for statement in block):
        return block, []
    inside = {statement for statement in block if type(statement) is ir.Apply}
    tables: dict[tuple[Question, int], Table] = {}
    for flag in block:
        if isinstance(flag, ir.Flag):
            row = Row(flag, [])
            key = _question(flag.condition, inside, row.inputs), flag.condition.lanes
            tables.setdefault(key, Table(*key, [])).rows.append(row)
    chosen = [table for table in tables.values() if len(table.rows) >= _FEWEST_ROWS]
    tabulated = {row.flag for table in chosen for row in table.rows}
    needed = {value for table in chosen for row in table.rows for value in row.inputs}
    left: ir.Block = []
    for statement in reversed(block):
        if statement in needed or (isinstance(statement, ir.Flag) and statement not in tabulated):
            assert isinstance(statement, ir.Value | ir.Flag)
            needed.update([statement.condition] if isinstance(statement, ir.Flag) else statement.uses)
            left.append(statement)
    return left[::-1], chosen


def _question(value: ir.Value, inside: Container[ir.Value], inputs: list[ir.Value]) -> Question:
    if isinstance(value, ir.Apply) and value in inside:
        return Question(value.dtype, value.op, tuple(_question(operand, inside, inputs) for operand in value.operands))
    inputs.append(value)
    return Question(value.dtype)


def answer(function: Function, tables: list[Table], value_of: Callable[[ir.Value, int], Value]) -> Value:
    """The status bits of the flags whose conditions hold."""
    offsets, size = {}, 0
    for key in dict.fromkeys((value, table.lanes) for table in tables for row in table.rows for value in row.inputs):
        offsets[key], size = size, size + key[0].dtype.itemsize * key[1]
    saved = Pointer.on_stack(function, BYTE, size).address
    for (value, lanes), offset in offsets.items():
        dtype = stored_dtype(value.dtype)
        # Left free to reorder these stores, LLVM takes time that grows with the square of their number.
        Pointer.at(saved + offset, dtype).store(value_of(value, lanes).convert(dtype), volatile=True)

    status = function.variable(zero := function.constant(0, INDEX))
    for question, lanes, rows in tables:
        words = [[flag.fault, *(offsets[value, lanes] for value in inputs)] for flag, inputs in rows]
        table = Pointer.to_constants(function, [word for row in words for word in row])
        with function.count(zero, len(rows)) as number:
            fault, *places = ((table + (number * len(words[0]) + column)).load() for column in range(len(words[0])))
            holds = _ask(question, (saved + place for place in places), lanes)
            status.set(status.get() | holds.any().select(zero.like(status_bit(0)) << fault, 0))
    return status.get()


def status_bit(fault: int) -> int:
    return ir.ALARM << (fault + 1)


def _ask(question: Question, addresses: Iterator[Value], lanes: int) -> Value:
    if not question.op:
        return from_stored(Pointer.at(next(addresses), stored_dtype(question.dtype)).load(lanes), question.dtype)
    operands = [_ask(operand, addresses, lanes) for operand in question.operands]
    return operations.apply(question.op, operands, question.operands[-1].dtype, question.dtype)
