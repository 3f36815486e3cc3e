"""Turns numbers into nodes. A literal is compiled in, and any other number is an argument of the kernel."""

from __future__ import annotations

import math

import numpy as np

from fuser_magic.frontend.trace.breaks import GraphBreak
from fuser_magic.frontend.trace.classes import NUMBERS
from fuser_magic.frontend.trace.foreign import Foreign
from fuser_magic.frontend.trace.guards import Guards
from fuser_magic.frontend.trace.values import Guarded, Parts, Value, kind_of
from fuser_magic.graph.builder import GraphBuilder
from fuser_magic.graph.nodes import FLOAT64, DType, Scalar
from fuser_magic.program.printer import printed_as


def dtype_of(number: Value) -> DType:
    """The dtype that a number has on its own."""
    if kind_of(number) not in NUMBERS:
        noun = number.noun if isinstance(number, Foreign) else f"a {kind_of(number).__name__}"
        raise GraphBreak(f"an operand is {noun}, and only plain arrays and numbers fuse")
    return np.dtype(kind_of(number))


class Scalars:
    def __init__(self, builder: GraphBuilder, guards: Guards) -> None:
        self._builder, self._guards = builder, guards
        self.nodes: dict[tuple[Guarded, DType], Scalar] = {}

    def parts(self, value: Value, dtype: DType) -> Parts:
        builder, own = self._builder, dtype_of(value)
        if dtype.kind == "c":
            parts = (self._guards.call(getattr, value, part) for part in ("real", "imag"))
            return tuple(self.parts(part, np.dtype(dtype.char.lower()))[0] for part in parts)
        if own.kind == "c":
            raise GraphBreak("a complex number would lose its imaginary part")
        if (issubclass(kind := kind_of(value), np.generic) and own != dtype) or (kind is float and dtype.kind != "f"):
            return (builder.cast(self.parts(value, own)[0], dtype),)
        is_sure_to_fit = kind not in (int, float) or dtype.kind == "b" or (kind is float and dtype == FLOAT64)
        if not is_sure_to_fit and not self._guards.ask(_fits, value, *_limits_of(dtype)):
            raise GraphBreak(f"a Python number does not fit in {dtype}")
        if not isinstance(value, Guarded):
            return (builder.constant(value, dtype),)
        return (self.nodes.setdefault((value, dtype), Scalar((), dtype, (), builder.origin)),)


def _limits_of(dtype: DType) -> tuple[float, float]:
    if dtype.kind == "f":
        return float(np.finfo(dtype).min), float(np.finfo(dtype).max)
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


@printed_as("({1} <= {0} <= {2} or {call})")
def _fits(number: float, low: float, high: float) -> bool:
    return low <= number <= high or (type(number) is float and not math.isfinite(number))
