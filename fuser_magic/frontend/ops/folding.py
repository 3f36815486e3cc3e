"""The one fold that every reduction is composed of. It may leave out elements by a mask."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fuser_magic.frontend.ops.operands import as_axes, converted, laid_out, quietly, remasked
from fuser_magic.frontend.trace.breaks import GraphBreak
from fuser_magic.frontend.trace.trace import Trace
from fuser_magic.frontend.trace.values import Array, Selection, Value
from fuser_magic.graph.layout import kept_order
from fuser_magic.graph.nodes import BOOL, FLOAT16, FLOAT32, INT64, TINY, DType, Node, Shape
from fuser_magic.graph.primitives import identity

_ON_BOOLS = {"minimum": "bitwise_and", "maximum": "bitwise_or"}


@dataclass(frozen=True)
class Folding:
    """What is reduced, along which axes, and which elements take part."""

    t: Trace
    array: Array
    axes: tuple[int, ...]
    keepdims: bool
    mask: Node | None = None
    selection: Selection | None = None  # if the result is one too, since the masked axes are kept
    skips_nan: bool = False

    def fold(self, op: str, dtype: DType, terms: Array | None = None) -> Array:
        """The totals, with the reduced axes kept at extent 1."""
        builder, totals = self.t.builder, []
        if dtype.kind == "c" and op != "add":
            raise GraphBreak("of the reductions, only sums and averages fuse for complex numbers")
        op, mask = _ON_BOOLS.get(op, op) if dtype == BOOL else op, self.taking_part
        for node in converted(self.t, self.array if terms is None else terms, dtype, mask):
            wide = builder.cast(node, FLOAT32) if dtype == FLOAT16 else node
            if mask is not None:
                wide = builder.apply("where", mask, wide, builder.constant(identity(op, wide.dtype), wide.dtype))
            if self.axes:
                wide = builder.restore_axes(builder.reduce(op, wide, self.axes), self.axes)
            elif op == "add" and dtype.kind in "fc":  # even a sum of one term starts from zero, so -0.0 becomes 0.0
                wide = builder.apply("add", wide, 0)
            totals.append(builder.cast(wide, node.dtype))
        return self.t.new(tuple(totals))

    @property
    def taking_part(self) -> Node | None:
        """The elements that NumPy would see. No other may give a warning."""
        return self.mask if self.selection is None else self.selection.chosen

    def count(self, less: Any = 0) -> Value:
        """How many terms each total has. Where there are too few, NumPy has a warning to give."""
        if self.mask is None:
            count = math.prod(self.array.shape[axis] for axis in self.axes) - less
            if count <= 0:
                raise GraphBreak("there are too few elements")
            return count if count <= TINY else self.t.guards.fixed(count)
        axes = tuple(axis for axis in self.axes if self.mask.shape[axis] > 1)
        repeats = math.prod(self.array.shape[axis] for axis in self.axes if axis not in axes)
        counts = Folding(self.t, self.t.new(self.mask), axes, True).fold("add", INT64)
        counts = counts if (repeats, less) == (1, 0) else counts * self.t.guards.fixed(repeats) - less
        return self.t.new(self.t.checked(self.t.builder.apply("less", 0, counts.node), counts.node))

    def average(self, dtype: DType, terms: Array | None = None, less: Any = 0) -> Array:
        total, count = self.fold("add", dtype, terms), self.count(less)
        with quietly(self.t.builder, self.skips_nan):  # NumPy's `nan` functions divide with the warnings off
            quotient: Array = self.t.apply(np.divide, total, count, dtype=np.promote_types(dtype, FLOAT32))
        return quotient if quotient.dtype == dtype else self.t.new(converted(self.t, quotient, dtype))

    def result(self, totals: Array) -> Value:
        kept = [axis for axis in range(self.array.ndim) if self.keepdims or axis not in self.axes]
        shape = tuple(totals.shape[axis] for axis in kept)
        parts = tuple(_without_unit_axes(self.t, part, shape) for part in totals.parts)
        order = [kept.index(axis) for axis in _loop_order(self.array) if axis in kept]
        return remasked(self.t.new(parts, order=order, scalar=True), self.selection)

    def without_nan(self) -> Folding:
        if self.array.dtype.kind not in "fc":
            return self
        if self.taking_part is not None:
            raise GraphBreak("it skips NaN in a masked selection")
        # NumPy reduces a copy, whose order differs from the original's where that has a stride of zero.
        copy = laid_out(self.t, self.array.parts, self.array, "K")
        return replace(self, array=copy, mask=(~self.t.apply(np.isnan, self.array)).node, skips_nan=True)


def _loop_order(array: Array) -> list[int]:
    return kept_order(array.ndim, [(array.shape, array.meta.strides)])


def _without_unit_axes(t: Trace, node: Node, shape: Shape) -> Node:
    """Drops the axes before the last operations rather than after, so that the result needs no copy."""
    if node.label in ("cast", "divide", "sqrt", "checked") and node.shape != shape:
        operands = [_without_unit_axes(t, o, shape) if o.shape == node.shape else o for o in node.operands]
        if all(operand.shape in (shape, ()) for operand in operands):
            return t.replace(node, t.builder.apply(node.label, *operands, dtype=node.dtype))
    return t.builder.reshape(node, shape)


def folding(t: Trace, a: Value, axis: Any, keepdims: bool) -> Folding:
    if not isinstance(keepdims, bool):
        raise GraphBreak("`keepdims` is not True or False")
    if not isinstance(a, Selection):
        array = t.array(a)
        return Folding(t, array, tuple(sorted(as_axes(axis, array.ndim))), keepdims)
    masked = len(a.mask.shape)  # NumPy sees these axes as one
    axes = sorted(as_axes(axis, 1 + len(a.trailing)))
    trailing = tuple(axis + masked - 1 for axis in axes if axis)
    if 0 not in axes:
        return Folding(t, a.values, trailing, keepdims, selection=a)
    if keepdims and masked > 1:
        raise GraphBreak("it keeps the axis of a masked selection")
    return Folding(t, a.values, (*range(masked), *trailing), keepdims, a.chosen)
