"""The loop IR. A block is a list of statements; a value is a statement that later ones may use.

There are no vector loops: an index that depends on a `Lane` makes a vector value. A guard is an index that
must be positive, and a mask is a tuple of guards.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from fuser_magic.domains import Parallel
from fuser_magic.graph.nodes import DType, Node, Origin, Scalar
from fuser_magic.symbolic import Index, Size, Thread, Variable

Mask: TypeAlias = tuple[Index, ...]
Block: TypeAlias = list["Statement"]

NON_FINITE = 1
"""The status bit that `CheckFinite` sets. Bit `n + 1` stands for the kernel's fault `n`."""


@dataclass(eq=False)
class Buffer:
    name: str
    dtype: DType
    # The last three are scratch: for all threads, for those of one GPU block, or for each.
    role: Literal["input", "output", "shared", "tile", "private"]
    size: Index | None = None  # of scratch, in elements
    node: Node | None = None  # of an argument; the array of a `Write` may share memory with inputs


@dataclass(eq=False)
class Value:
    dtype: DType
    lanes: int
    name: str = field(default="", kw_only=True)  # the user's, if any
    origin: Origin | None = field(default=None, kw_only=True)  # None for arithmetic that the user did not write
    valid: Mask = field(default=(), kw_only=True)  # the other lanes are undefined
    # In a float sum: a term with its masked lanes cleared, the addition of one, or the finished total.
    part_in_sum: Literal["term", "step", "total"] | None = field(default=None, kw_only=True)

    @property
    def uses(self) -> Sequence[Value]:
        return ()


@dataclass(eq=False)
class Immediate(Value):
    value: np.generic


@dataclass(eq=False)
class Argument(Value):
    scalar: Scalar


@dataclass(eq=False)
class Load(Value):
    """Masked lanes touch no memory, and are zero."""

    buffer: Buffer
    index: Index
    mask: Mask


@dataclass(eq=False)
class IndexedLoad(Value):
    """A load from `index + offset`, where `offset` is an int64 value, scalar or vector.

    A lane touches no memory, and is zero, unless both the mask and the bool value `in_range` hold for it.
    """

    buffer: Buffer
    index: Index
    mask: Mask
    offset: Value
    in_range: Value

    @property
    def uses(self) -> Sequence[Value]:
        return self.offset, self.in_range


@dataclass(eq=False)
class IndexedStore(Value):
    """Combines `value` by `op` into the elements that an `IndexedLoad` would read, one lane after another.

    "copy" only stores. So does "pack", whose lanes go to consecutive elements, from the first lane's offset on. For
    another `op`, the lanes that store get what they found there, and the others are undefined.
    """

    buffer: Buffer
    index: Index
    mask: Mask
    offset: Value
    in_range: Value
    value: Value
    op: str

    @property
    def uses(self) -> Sequence[Value]:
        return self.offset, self.in_range, self.value


@dataclass(eq=False)
class Position(Value):
    """An index as an int64 value."""

    index: Index


@dataclass(eq=False)
class Holds(Value):
    """A mask as a bool value."""

    mask: Mask


@dataclass(eq=False)
class Apply(Value):
    """A primitive. Scalar operands are repeated across the lanes."""

    op: str
    operands: tuple[Value, ...]

    @property
    def uses(self) -> Sequence[Value]:
        return self.operands


@dataclass(eq=False)
class Fold(Apply):
    """Combines the `count` lanes of its one operand, each half with the other, down to a scalar."""

    count: int


@dataclass(eq=False)
class Prefix(Apply):
    """An exclusive scan of the `count` lanes of its second operand, from its first, which is a scalar.

    Each lane holds the total of those before it, taken in order. With one lane, it is the total of all.
    """

    count: int


@dataclass(eq=False)
class AcrossThreads(Apply):
    """Combines its one operand along a side of the GPU block, lane by lane. Every thread gets the total."""

    thread: Thread


@dataclass(eq=False)
class Barrier:
    """Waits for all the threads of the GPU block."""


@dataclass(eq=False)
class Store:
    buffer: Buffer
    index: Index
    mask: Mask
    value: Value


@dataclass(eq=False)
class Sample:
    """Fills `buffer` with `count` random numbers, as a `Draw` does. It leaves `before` alone, so it can run again."""

    buffer: Buffer
    count: Index
    distribution: str
    before: Buffer
    after: Buffer
    parameters: Buffer


@dataclass(eq=False)
class Loop:
    variable: Variable
    start: Index
    stop: Index
    body: Block
    parallel: Parallel = Parallel.SERIAL


@dataclass(eq=False)
class When:
    """Runs `body` if the condition holds in any lane."""

    condition: Value
    body: Block
    is_rare: bool = True


@dataclass(eq=False)
class CheckFinite:
    """The fast variant's only check: sets `NON_FINITE` if the value is not finite, and may if it is near overflow."""

    value: Value


@dataclass(eq=False)
class Flag:
    """Sets the status bit of a fault if the condition holds in any lane."""

    condition: Value
    fault: int


Statement: TypeAlias = Value | Store | Sample | Loop | When | CheckFinite | Flag | Barrier


class Fault(NamedTuple):
    kind: Literal["divide", "over", "invalid", "error"]  # as in np.errstate; "error" is an exception
    origin: Origin
    iteration: int = 0  # the first that raised it, in a native loop


BEGIN, END = Size("begin", 0, least=0), Size("end", 0, least=0)


@dataclass(eq=False)
class Phase:
    """Work cut into `tasks` independent parts. One call does those from `BEGIN` up to `END`."""

    tasks: Index
    body: Block
    overlap: int = 0  # how far past `END` a call repeats some of the work of later tasks


@dataclass(eq=False)
class Kernel:
    """Phases run in order, each to its end."""

    arrays: list[Buffer]
    scratch: list[Buffer]
    scalars: list[Scalar]
    phases: list[Phase]
    faults: list[Fault] = field(default_factory=list)
    threads: Sequence[Thread] = ()  # the sides of a GPU block, x first. All its threads run each task together
    is_tiled_in_time: bool = False  # a few tasks at a time take many iterations, so their data stays in the cache

    def statements(self) -> Iterator[Statement]:
        for phase in self.phases:
            yield from walk(phase.body)

    def sizes(self) -> list[Size]:
        """The integer arguments."""
        indices = [index for statement in self.statements() for index in indices_of(statement)]
        indices += [buffer.size for buffer in self.scratch if buffer.size is not None]
        atoms = {atom for index in set(indices) for atom in index.atoms() if isinstance(atom, Size)}
        return sorted(atoms - {BEGIN, END}, key=repr)


def walk(block: Block) -> Iterator[Statement]:
    for statement in block:
        yield statement
        if isinstance(statement, Loop | When):
            yield from walk(statement.body)


def indices_of(statement: Statement) -> Sequence[Index]:
    match statement:
        case Load() | IndexedLoad() | Store() | IndexedStore():
            return statement.index, *statement.mask
        case Position():
            return (statement.index,)
        case Holds():
            return statement.mask
        case Sample():
            return (statement.count,)
        case Loop():
            return statement.start, statement.stop
    return ()
