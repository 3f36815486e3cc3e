"""The kinds of node, and how each one's axes line up with those of its operands."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]
BOOL, INT64, FLOAT16, FLOAT32, FLOAT64 = map(np.dtype, ("bool", "int64", "float16", "float32", "float64"))

TINY = 16
"""Extents and offsets up to this are compiled in as constants; larger ones are kernel arguments."""


class Origin(NamedTuple):
    """Where in the user's source a node came from, and what NumPy calls the operation."""

    line: int = 0
    column: int = 0
    end_line: int = 0
    end_column: int = 0
    op: str = ""


class Link(NamedTuple):
    """Says that an operand's axis is read at `start + step * i`, as `i` runs along the reader's `axis`."""

    axis: int
    start: int = 0
    step: int = 1
    whole: bool = True  # the two axes are one and the same


Links: TypeAlias = tuple[Link | None, ...]
"""One entry per axis of an operand; None where it follows no single axis of the reader."""


@dataclass(frozen=True, eq=False)
class Node:
    shape: Shape
    dtype: DType
    operands: tuple[Node, ...]
    origin: Origin

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def space(self) -> Shape:
        """The extents that computing this node loops over."""
        return self.shape

    @property
    def label(self) -> str:
        return type(self).__name__.lower()

    def links(self, operand: Node) -> Links:
        return tuple(Link(axis, whole=extent == self.space[axis]) for axis, extent in enumerate(operand.shape))

    def __repr__(self) -> str:
        return f"<{self.label} {self.dtype}{list(self.shape)}>"


@dataclass(frozen=True, eq=False, repr=False)
class Input(Node):
    """An array that exists before the graph runs. Strides count elements."""

    strides: Shape


@dataclass(frozen=True, eq=False, repr=False)
class Scalar(Node):
    """A number passed to the kernel, so that a new value compiles nothing."""


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Node):
    value: np.generic


@dataclass(frozen=True, eq=False, repr=False)
class Elementwise(Node):
    """A primitive on operands that have its rank or none. Their axes of extent 1 broadcast."""

    op: str

    @property
    def label(self) -> str:
        return self.op


class Pick(NamedTuple):
    """How a view reads one axis of its operand: along its own `axis`, or only at `start` if that is None."""

    axis: int | None
    start: int = 0
    step: int = 1


@dataclass(frozen=True, eq=False, repr=False)
class View(Node):
    """Any mix of slicing, transposing, and adding or broadcasting axes."""

    picks: tuple[Pick, ...]

    def links(self, operand: Node) -> Links:
        return tuple(
            None if axis is None else Link(axis, start, step, (start, step, extent) == (0, 1, self.shape[axis]))
            for (axis, start, step), extent in zip(self.picks, operand.shape)
        )


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Node):
    """Folds `axes` away with the primitive `op`."""

    op: str
    axes: tuple[int, ...]

    @property
    def space(self) -> Shape:
        return self.operands[0].shape

    @property
    def label(self) -> str:
        return {"add": "sum", "multiply": "prod", "bitwise_or": "any", "bitwise_and": "all"}.get(self.op, self.op[:3])


def result_axes(node: Node) -> list[int]:
    """The axes of the node's loop space that its result keeps."""
    return [axis for axis in range(len(node.space)) if not (isinstance(node, Reduce) and axis in node.axes)]


@dataclass(frozen=True, eq=False)
class Output:
    """A node that is stored to a new array with these strides."""

    node: Node
    strides: Shape


@dataclass(frozen=True)
class Graph:
    inputs: tuple[Input, ...]
    scalars: tuple[Scalar, ...]
    outputs: tuple[Output, ...]
    names: Mapping[Node, tuple[str, ...]] = field(default_factory=dict)  # the user's names for nodes

    @property
    def nodes(self) -> list[Node]:
        """What the outputs need, operands first. Dead values are simply never reached."""
        return upstream(output.node for output in self.outputs)


def upstream(roots: Iterable[Node], is_leaf: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """`roots` and all they depend on, operands first, without looking behind leaves. Uses no recursion."""
    done: dict[Node, None] = {}
    for root in roots:
        pending = [(root, iter(root.operands))]
        while pending:
            node, operands = pending[-1]
            operand = next((operand for operand in operands if operand not in done), None)
            if operand is None:
                done[pending.pop()[0]] = None
            else:
                pending.append((operand, iter(() if is_leaf(operand) else operand.operands)))
    return list(done)


def compose(outer: Links, inner: Links) -> Links:
    """Links to an operand of an operand: `outer` leads to the one between, and `inner` on from there."""

    def follow(link: Link | None) -> Link | None:
        if link is None or (via := outer[link.axis]) is None:
            return None
        return Link(via.axis, link.start + link.step * via.start, link.step * via.step, link.whole and via.whole)

    return tuple(map(follow, inner))


def without_broadcasts(links: Links, shape: Shape) -> Links:
    """An axis of extent 1 is always read at 0, whatever it is lined up with."""
    return tuple(link if extent > 1 else None for link, extent in zip(links, shape))


def operand_links(node: Node) -> list[tuple[Node, Links]]:
    return [(operand, without_broadcasts(node.links(operand), operand.shape)) for operand in node.operands]
