"""The records that Python, the driver and the pool exchange. Every field is a 64-bit word."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fuser_magic.backends.cpu.builder import Operand, Register
from fuser_magic.backends.cpu.pointers import Pointer

WORD = 8
CACHE_LINE = 64


class Request(NamedTuple):
    """One call of the driver. The bits of the program's scalars follow it, and then the slots to swap."""

    table: int  # the address of the `TableHeader`
    arrays: int  # the id of a tuple of arrays
    array_count: int
    arena: int  # the id of the array that holds intermediates, scratch and workspaces
    counters: int
    threads: int
    exit_bit: int  # the status bit that ends the run, if any
    can_cancel: int  # 1 for a single run, which an interrupt may abandon before it writes in place
    iterations: int
    in_tiles: int  # 1 if tasks are independent across iterations, so each can run many in a row
    reach: int  # with the next five, a `TimeTiling`
    depth: int
    width: int
    height: int
    strip: int
    skew: int
    swapped: int  # how many slots are exchanged after each iteration, in pairs


class TableHeader(NamedTuple):
    """The start of a launch table. Its phases follow. Slots hold zero, the arena, the scalars and the arrays."""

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
    tile: int  # the chunk, when tasks run many iterations in a row
    tile_iterations: int  # the most iterations in a row
    nanoseconds: int
    frame: int  # the byte offset from this record to a (slot, addend) pair for each word of the frame
    frame_words: int
    account: int  # the byte offset of its kernel's `Account` in the counters
    launches: int  # 1 for a kernel's first phase
    errors: int  # the status bits that end the run
    can_cancel: int  # 1 if neither this phase nor an earlier one writes in place


class Account(NamedTuple):
    """The counters of one kernel.

    A word for each status bit follows. It holds how many iterations were left when the bit was first set.
    """

    launches: int
    nanoseconds: int
    status: int


STATUS_BITS = 64
ACCOUNT_WORDS = len(Account._fields) + STATUS_BITS

ZERO_SLOT, ARENA_SLOT, FIRST_SCALAR_SLOT = range(3)


class Record:
    """Reads and writes named words at an address, in generated code."""

    def __init__(self, fields: Sequence[str], address: Register) -> None:
        self._fields, self.address, self._words = fields, address, Pointer.at(address)

    def pointer(self, field: str) -> Pointer:
        return self._words + self._fields.index(field)

    def __getitem__(self, field: str) -> Register:
        return self.pointer(field).load()

    def __setitem__(self, field: str, value: Operand) -> None:
        self.pointer(field).store(self.address.like(value))

    @property
    def end(self) -> Pointer:
        return self._words + len(self._fields)
