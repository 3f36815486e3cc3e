"""Draws NumPy's own random stream inside kernels. The generator advances only after the kernels have succeeded."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np

from fuser_magic.draws import rand_like
from fuser_magic.frontend.ops import pcg64
from fuser_magic.frontend.ops.operands import as_dtype, as_shape
from fuser_magic.frontend.trace.breaks import GraphBreak, ScalarBreak
from fuser_magic.frontend.trace.effects import Action
from fuser_magic.frontend.trace.table import operation
from fuser_magic.frontend.trace.trace import Trace
from fuser_magic.frontend.trace.values import Array, Guarded, Method, Value, kind_of
from fuser_magic.frontend.trace.view_paths import slice_along
from fuser_magic.graph.builder import GraphBuilder
from fuser_magic.graph.nodes import FLOAT32, FLOAT64, INT64, DType, Node, Shape
from fuser_magic.program.ir import Call

FAMILY = "Random numbers"
UINT32, UINT64 = np.dtype(np.uint32), np.dtype(np.uint64)
_MOST_DRAWS = 1 << 32  # in one call, since each block needs a start state computed in Python


@operation(FAMILY, Method(np.random.Generator, "random"))
def random(t: Trace, generator: Value, size: Any = None, dtype: Any = np.float64) -> Array:
    if size is None:
        raise ScalarBreak("it draws a single number")
    shape, dtype = as_shape(size), as_dtype(dtype)
    if dtype not in (FLOAT32, FLOAT64) or not shape or math.prod(shape) > _MOST_DRAWS:
        raise GraphBreak(f"draws fuse for arrays of float32 and float64, with up to {_MOST_DRAWS:,} elements")
    return t.new(_drawn(t, generator, shape, dtype))


@operation(FAMILY, Method(np.random.Generator, "uniform"))
def uniform(t: Trace, generator: Value, low: Value = 0.0, high: Value = 1.0, size: Any = None) -> Value:
    if not all(kind_of(bound) in (int, float, np.float64) for bound in (low, high)):
        raise GraphBreak("its bounds are not plain numbers")
    guards, low = t.guards, t.guards.call(float, low)
    width = guards.call(operator.sub, guards.call(float, high), low)
    if not (guards.truth(guards.call(operator.lt, 0, width)) and guards.truth(guards.call(math.isfinite, width))):
        raise GraphBreak("its range is empty or not finite")
    if not _uniform_rounds_twice():
        raise GraphBreak("this build of NumPy scales its draws with a fused multiply-add")
    return random(t, generator, size) * width + low


@functools.cache
def _uniform_rounds_twice() -> bool:
    own, scaled = np.random.default_rng(0).uniform(0.1, 0.7, 64), np.random.default_rng(0).random(64) * (0.7 - 0.1)
    return bool((own == scaled + 0.1).all())


@operation(FAMILY, rand_like)
def like(t: Trace, x: Value, rng: Value) -> Array:
    if not isinstance(x, Array):
        raise GraphBreak("its model is not an array")
    return random(t, rng, x.shape, x.dtype)


def _stream_of(t: Trace, generator: Value) -> tuple[Guarded, Guarded]:
    """The region's first guarded value for this bit generator, and its state after the draws so far."""
    if kind_of(generator) is not np.random.Generator:
        raise GraphBreak("it does not draw from a Generator")
    source = t.guards.load(getattr, generator, "bit_generator")
    if source.kind is not np.random.PCG64:
        raise GraphBreak(f"draws fuse for PCG64, and the bit generator is {source.kind.__name__}")
    for known, draw in t.log.latest(Action.DRAW).items():
        if t.guards.same(source, known):
            return known, draw.value
    t.guards.hold(t.guards.load(getattr, source, "lock"))  # so that no other thread gets the same numbers
    return source, t.guards.call(pcg64.read_state, source)


def _drawn(t: Trace, generator: Value, shape: Shape, dtype: DType) -> Node:
    guards, builder, halves = t.guards, t.builder, dtype == FLOAT32
    source, state = _stream_of(t, generator)
    blocks = pcg64.Blocks.of(shape, halves, halves and guards.ask(getattr, state, "has_half"))
    t.log.record(Action.DRAW, source, after := guards.call(pcg64.advanced, state, math.prod(shape), halves))
    if not t.dry:
        t.log.record(Action.CALL, source, Call(pcg64.write_state, (source, after)))

    bits = _halves(t, state, blocks) if halves else _outputs(builder, _starts(t, state, blocks), _steps(t, blocks))
    precision = np.finfo(dtype).nmant + 1
    top_bits = builder.apply("right_shift", bits, 8 * dtype.itemsize - precision)
    whole = builder.cast(top_bits, np.dtype(f"i{dtype.itemsize}"))
    fractions = builder.apply("multiply", builder.cast(whole, dtype), 2.0**-precision)
    axis = len(blocks.outer) - 1
    padded = (*shape[:axis], blocks.outer[-1] * blocks.inner[0], *shape[axis + 1 :])
    return slice_along(builder, builder.reshape(fractions, padded), axis, 0, shape[axis])


def _per_block(blocks: pcg64.Blocks) -> Shape:
    return blocks.outer + (1,) * len(blocks.inner)


def _starts(t: Trace, state: Guarded, blocks: pcg64.Blocks) -> list[Node]:
    starts = t.made_in_python(pcg64.block_starts, state, t.guards.fixed(blocks))
    starts.label = "stream"
    return [t.builder.reshape(starts[row].node, _per_block(blocks)) for row in range(4)]


def _steps(t: Trace, blocks: pcg64.Blocks, offset: int = 0) -> list[Node]:
    table = t.made_in_python(pcg64.step_table, blocks.halves)
    table.label = "jumps"
    words = table[:, offset : offset + math.prod(blocks.inner)]
    return [t.apply(np.reshape, words[row], blocks.inner).node for row in range(2)]


def _outputs(b: GraphBuilder, starts: list[Node], steps: list[Node]) -> Node:
    """PCG64's output function (xor the halves, then rotate) of the 128-bit state s + g*d."""
    (s_low, s_high, d_low, d_high), (g_low, g_high) = starts, steps
    low = b.apply("add", b.apply("multiply", g_low, d_low), s_low)
    carry = b.cast(b.apply("less", low, s_low), UINT64)
    products = (
        b.apply("multiply_high", g_low, d_low),
        b.apply("multiply", g_low, d_high),
        b.apply("multiply", g_high, d_low),
    )
    high = functools.reduce(functools.partial(b.apply, "add"), (*products, s_high, carry))
    mixed, rotation = b.apply("bitwise_xor", high, low), b.apply("right_shift", high, 58)
    back = b.apply("bitwise_and", b.apply("negative", rotation), 63)
    return b.apply("bitwise_or", b.apply("right_shift", mixed, rotation), b.apply("left_shift", mixed, back))


def _halves(t: Trace, state: Guarded, blocks: pcg64.Blocks) -> Node:
    """The 32 bits of each float32 draw. NumPy takes the lower half of each output first."""
    b, steps = t.builder, _steps(t, blocks)
    place = position = b.reshape(b.iota(math.prod(blocks.inner)), blocks.inner)
    if blocks.has_half or blocks.row % 2 or (math.prod(blocks.inner) % 2 and blocks.outer[-1] > 1):
        odd = b.reshape(t.made_in_python(pcg64.odd_starts, t.guards.fixed(blocks)).node, _per_block(blocks))
        is_odd = b.apply("not_equal", odd, 0)
        steps = [b.apply("where", is_odd, later, step) for later, step in zip(_steps(t, blocks, 1), steps)]
        position = b.apply("add", position, b.cast(odd, INT64))
    shift = b.cast(b.apply("left_shift", b.apply("bitwise_and", position, 1), 5), UINT64)
    bits = b.cast(b.apply("right_shift", _outputs(b, _starts(t, state, blocks), steps), shift), UINT32)
    if not blocks.has_half:
        return bits
    block = b.reshape(b.iota(math.prod(blocks.outer)), _per_block(blocks))
    is_first = b.apply("equal", b.apply("bitwise_or", block, place), 0)
    return b.apply("where", is_first, *t.scalars.parts(t.guards.call(getattr, state, "half"), UINT32), bits)
