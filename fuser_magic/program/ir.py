"""The program IR: all that one compiled region does, from its guards to its stores.

An *operand* is a `Var`, a `Call`, a `Weak`, any other constant, or a tuple, list or slice of operands. Variables may be
assigned more than once, and stay in scope after the `If` that assigns them.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

from fuser_magic.graph.nodes import DType, Graph, Node, Scalar, Shape
from fuser_magic.program.kernels import KernelOptions, Placement, PlannedKernel, Reach
from fuser_magic.runtime.float_errors import WarningLine

Operand: TypeAlias = Any


class Var(NamedTuple):
    name: str


NAMESPACE, CELLS, VALUES, CALLER = PARAMETERS = tuple(map(Var, ("namespace", "cells", "values", "caller")))
"""The running code's globals, its variables' cells, the values of its pending steps, and the frame that runs it."""

LOCKS = Var("locks")
"""Holds the locks that the guards acquire, until the program ends."""


@dataclass(frozen=True, eq=False)
class Call:
    function: Callable[..., Any]
    args: tuple[Operand, ...]
    kwargs: Mapping[str, Operand] = field(default_factory=dict)


class Weak(weakref.ref[Any]):
    """A constant that the program must not keep alive, such as the user's class. It is None once that is gone."""


class Let(NamedTuple):
    target: Var
    value: Operand
    may_warn: bool = False  # it computes with NumPy, so it must raise rather than warn ahead of its time


class Guard(NamedTuple):
    """Unless the value is the expected one, the program ends with nothing done."""

    value: Operand
    expected: Any  # a bool is compared by truth, and a class or None by identity


class Do(NamedTuple):
    call: Call


class Alloc(NamedTuple):
    target: Var
    shape: tuple[Operand, ...]
    dtype: DType
    strides: Shape | None = None  # in bytes; None for C order
    is_zeroed: bool = False


class Compute(NamedTuple):
    """A whole graph, before fusion. The array of each placement is a `Var`."""

    graph: Graph
    placements: Mapping[Node, Placement]
    scalars: Mapping[Scalar, Operand]


class Launch(NamedTuple):
    """One kernel. An array with no placement is a temporary, which lasts for a run of adjacent launches."""

    kernel: PlannedKernel
    placements: Mapping[Node, Placement]
    scalars: Mapping[Scalar, Operand]


class If(NamedTuple):
    condition: Operand
    then: Block
    otherwise: Block = ()


class For(NamedTuple):
    """Runs natively, at least once and at most `bound` times. It ends early on an interrupt, or if it takes long.

    Between two iterations the variables of each `carried` pair swap, so afterwards they are as the last one had them.
    On a GPU, the second of a pair starts as a copy of the first, or with any contents.
    """

    bound: Var
    body: Sequence[Launch]
    carried: Sequence[tuple[Var, Var]]
    taken: Var  # gets the number of iterations
    is_interchanged: bool = False  # each tile of tasks takes many iterations in a row
    keeps_previous: bool = True  # later code reads what the last iteration took from the one before
    reach: Reach | None = None  # if it may be tiled in time


Statement: TypeAlias = Let | Guard | Do | Alloc | Compute | Launch | If | For
Block: TypeAlias = Sequence[Statement]


class Recurrence(NamedTuple):
    """Says that the region is the whole body of a loop, and how one iteration leads to the next."""

    carried: Sequence[tuple[Var, Var]]  # an input, and the result that takes its place
    exchanged: Sequence[tuple[Var, Var]]  # two arrays of the user's that change places, of which the second is written
    store_index: Callable[[Operand], Call]  # assigns to the loop's variable
    exclusive: Mapping[Var, int]  # the bytes of each written, contiguous array that shares memory with no other


@dataclass(frozen=True)
class Program:
    guards: Block
    late_guards: Block = ()  # too slow to run before the region is known to be worth compiling
    body: Block = ()  # an error here leaves nothing changed
    effects: Block = ()
    locks: int = 0  # how many the guards acquire
    on_gpu: bool = False  # its arrays are CuPy's
    writes: bool = False  # in place
    discards: bool = False  # it skips some arithmetic whose results are not used, and which NumPy might warn of
    is_atomic: bool = False  # an interrupt between its body and its effects would leave a state that Python never has
    warning_lines: Sequence[WarningLine] = ()  # for each `Origin.warning_index`
    namespaces: Sequence[tuple[Var, Var | None]] = ()  # those lines' globals, and the code of any inlined function
    recurrence: Recurrence | None = None
    options: KernelOptions = field(default_factory=KernelOptions)

    @property
    def kernels(self) -> list[PlannedKernel]:
        """In the order of one plain run, which launches them all."""
        launches = [statement.kernel for statement in walk(self.body) if isinstance(statement, Launch)]
        return list(dict.fromkeys(reversed(launches)))[::-1]

    def with_loops(self, rewrite: Callable[[For], Block]) -> Program:
        """The program with each loop replaced."""

        def rewritten(block: Block) -> Iterator[Statement]:
            for statement in block:
                if isinstance(statement, If):
                    yield If(statement.condition, [*rewritten(statement.then)], [*rewritten(statement.otherwise)])
                else:
                    yield from rewrite(statement) if isinstance(statement, For) else [statement]

        return replace(self, body=[*rewritten(self.body)])

    def with_kernels(self, replacements: Mapping[PlannedKernel, PlannedKernel]) -> Program:
        def rewritten(statement: Any) -> Any:
            match statement:
                case Launch(kernel):
                    return statement._replace(kernel=replacements.get(kernel, kernel))
                case If(condition, then, otherwise):
                    return If(condition, [*map(rewritten, then)], [*map(rewritten, otherwise)])
                case For():
                    return statement._replace(body=[*map(rewritten, statement.body)])
            return statement

        return replace(self, body=[*map(rewritten, self.body)]) if replacements else self


def walk(block: Block) -> Iterator[Statement]:
    for statement in block:
        yield statement
        if isinstance(statement, If | For):
            yield from walk([*statement.then, *statement.otherwise] if isinstance(statement, If) else statement.body)


def substituted(operand: Operand, leaf: Callable[[Any], Any], call: Callable[..., Any] = Call) -> Operand:
    """The operand with each leaf mapped. `call` gets each call's function, arguments and keywords."""
    kind = type(operand)
    if kind is Call:
        keywords = {key: substituted(value, leaf, call) for key, value in operand.kwargs.items()}
        return call(operand.function, substituted(operand.args, leaf, call), keywords)
    if kind is slice:
        return slice(*substituted((operand.start, operand.stop, operand.step), leaf, call))
    return kind(substituted(item, leaf, call) for item in operand) if kind is tuple or kind is list else leaf(operand)


def evaluated(operand: Operand, leaf: Callable[[Any], Any]) -> Any:
    return substituted(operand, leaf, lambda function, args, kwargs: function(*args, **kwargs))


def leaves_of(operand: Operand, kind: type) -> list[Any]:
    """The leaves of exactly that type."""
    found: list[Any] = []
    substituted(operand, lambda leaf: type(leaf) is kind and found.append(leaf))  # type: ignore[func-returns-value]
    return found


def renamed(launches: Sequence[Launch], names: Mapping[Any, Var]) -> list[Launch]:
    """Adjacent launches, with some of their arrays under other names."""
    placements = {node: Placement(names.get(array, array), at) for node, (array, at) in launches[0].placements.items()}
    return [launch._replace(placements=placements) for launch in launches]
