"""The records that Python, the driver and the pool exchange. Every field is a 64-bit word."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fuser_magic.backends.cpu.builder import Operand, Value
from fuser_magic.backends.cpu.pointers import Pointer

WORD = 8
CACHE_LINE = 64


class Request(NamedTuple):
    """One call of the driver. The bits of the program's scalars follow it, and then the slots to swap."""

    plan: int
    arrays: int  # the id of a tuple of arrays
    array_count: int
    arena: int  # the id of the array that holds intermediates, scratch and workspaces
    counters: int
    threads: int
    alarm: int  # the status bit that ends the run, if any
    can_cancel: int  # 1 for a single run, which an interrupt may abandon before it writes in place
    iterations: int
    in_tiles: int  # 1 if the plan has one step, whose tasks can take their turns apart
    swapped: int  # how many slots are exchanged after each turn, in pairs


class TableHeader(NamedTuple):
    """A program. Its steps follow it. Its slots hold zero, the arena's address, the scalars, and array addresses."""

    steps: int
    scalars: int
    longest_frame: int
    nanoseconds: int
    interrupts: int  # the address of the `Interrupts`
    workspaces: int  # where in the arena they begin
    workspace_bytes: int


class PhaseRecord(NamedTuple):
    """One phase of a kernel."""

    function: int
    tasks: int
    chunk: int  # how many tasks a thread takes at a time
    tile: int  # the same, if it takes them through many turns
    tile_iterations: int  # and through how many
    nanoseconds: int
    frame: int  # where its recipe is, in bytes from the step: for each word, a slot and what to add to it
    frame_words: int
    account: int  # where its kernel's is, in bytes from the tally
    launches: int  # 1 for a kernel's first phase
    errors: int  # the status bits that end the run
    can_cancel: int  # 1 if neither it nor a step before it writes in place


class Account(NamedTuple):
    """What a tally holds for each kernel."""

    launches: int
    nanoseconds: int
    status: int


ZERO_SLOT, ARENA_SLOT, FIRST_SCALAR_SLOT = range(3)


class Record:
    """Reads and writes named words at an address, in generated code."""

    def __init__(self, fields: Sequence[str], address: Value) -> None:
        self._fields, self.address, self._words = fields, address, Pointer.at(address)

    def pointer(self, field: str) -> Pointer:
        return self._words + self._fields.index(field)

    def __getitem__(self, field: str) -> Value:
        return self.pointer(field).load()

    def __setitem__(self, field: str, value: Operand) -> None:
        self.pointer(field).store(self.address.like(value))

    @property
    def end(self) -> Pointer:
        return self._words + len(self._fields)
