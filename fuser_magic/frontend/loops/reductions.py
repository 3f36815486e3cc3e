"""Reductions and matrix products. Sums keep NumPy's order, and products run its own BLAS calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fuser_magic.backends.cpu.builder import BOOL, INDEX, DType
from fuser_magic.frontend.loops.arithmetic import constant, converted, exit_if_zeros_tie, primitive, run_inner_loop
from fuser_magic.frontend.loops.elementwise import cast, loop_dtypes, same_extent
from fuser_magic.frontend.loops.flow import Flow
from fuser_magic.frontend.loops.memory import (
    allocate,
    charge,
    checked,
    computed,
    element_of,
    for_each,
    in_memory,
    is_dense,
    is_one,
    leaves_of,
    load,
    product,
    require_c_order,
    spend,
    store,
)
from fuser_magic.frontend.loops.values import Extent, Lazy, Number, Shaped, Strided
from fuser_magic.frontend.trace.breaks import GraphBreak
from fuser_magic.frontend.trace.values import Value
from fuser_magic.runtime import c_api

Array = Strided | Lazy
Reducer = Callable[[Flow, Array, bool], Number]
"""Reduces a whole array. The flag says whether NumPy would sum it pairwise."""

_MOST_UNROLLED_TERMS = 32
_BUFFER_SIZE = 8192  # elements. NumPy sums an array that it must cast or gather in pieces of this size
_OTHER_ORDER = "NumPy would take the terms in another order"
_LARGE_FOR_BLAS = 1 << 20  # elements. A region would leave the product to NumPy too, but it polls for interrupts


def reduced(reducer: Reducer, f: Flow, array: Value, axis: Value = None) -> Value:
    if not isinstance(array, Strided | Lazy) or array.dtype.kind == "c":
        raise GraphBreak("it reduces something other than a real array")
    charge(f, array)
    f.work += 40
    rank = len(array.shape)
    along: Any = getattr(axis, "literal", None)
    if axis is not None and (type(along) is not int or not -rank <= along < rank):
        raise GraphBreak("the axis is not one constant")
    rounds = reducer is mean or (reducer in (total, product_of) and array.dtype.kind == "f")
    if rounds:
        _require_numpys_order(f, array, None if axis is None else along % rank)
    if axis is None or rank == 1:
        return reducer(f, array, True)
    along, source = along % rank, array if isinstance(array, Strided) else computed(f, array)

    def element(indices: Sequence[Extent], _: int) -> Number:
        data = source.data
        for index, stride in zip(indices, _without(source.strides, along)):
            data = data + index * stride
        line = replace(source, shape=(source.shape[along],), strides=(source.strides[along],), data=data)
        return reducer(f, line, is_one(product(source.shape[along + 1 :])))

    mark = f.mark()
    dtype = element([0] * (rank - 1), 1).dtype
    f.rewind(mark)
    shape, hints = _without(source.shape, along), _without(source.hints, along)
    return in_memory(f, Lazy(dtype, shape, hints, element, leaves_of(array), vectorises=False))


def _require_numpys_order(f: Flow, array: Array, axis: int | None) -> None:
    """NumPy takes the terms as they lie in memory, and ignores axes of one element."""
    require_c_order(f, array)
    is_long = f.word(product(array.shape) if axis is None else array.shape[axis]) > _BUFFER_SIZE
    if array.dtype.kind != "f":
        f.exit_if(is_long, _OTHER_ORDER)
    elif axis is None and isinstance(array, Strided) and array.shape[1:]:
        f.exit_if(is_long & ~is_dense(f, array.shape, array.strides, array.dtype.itemsize), _OTHER_ORDER)
    if axis is not None and not isinstance(inner := product(array.shape[axis + 1 :]), int):
        f.exit_if(inner.equals(1), _OTHER_ORDER)


def _without(items: tuple[Any, ...], place: int) -> tuple[Any, ...]:
    return items[:place] + items[place + 1 :]


def _folded(f: Flow, array: Array, start: Number, step: Callable[[Number, Number], Number]) -> Number:
    total = f.variable(start.register)

    def visit(indices: Sequence[Extent], _: int) -> None:
        term = element_of(f, array, indices)
        total.set(checked(f, step(Number(start.kind, total.get()), term)).register)

    spend(f, product(array.shape))
    for_each(f, array.shape, visit)
    return Number(start.kind, total.get())


def _require_elements(f: Flow, array: Array) -> None:
    f.exit_if(f.word(product(array.shape)).equals(0), "the array is empty")


def _widened(dtype: DType) -> DType:
    return dtype if dtype.kind == "f" else np.dtype(np.uint64) if dtype.kind == "u" else INDEX


def total(f: Flow, array: Array, is_pairwise: bool) -> Number:
    array = cast(f, array, dtype := _widened(array.dtype))
    zero = converted(f, constant(f, 0), dtype)

    def add(*terms: Number) -> Number:
        return functools.reduce(lambda a, b: primitive(f, "add", [a, b], wraps=True), terms)

    if dtype.kind != "f" or not is_pairwise:
        return _folded(f, array, zero, add)
    if (size := array.static_size) and size <= _MOST_UNROLLED_TERMS:
        terms = [element_of(f, array, at) for at in np.ndindex(*array.shape)]
        if whole := size - size % 8:
            a, b, c, d, e, g, h, i = (add(*terms[lane:whole:8]) for lane in range(8))
            terms[:whole] = [add(add(add(a, b), add(c, d)), add(add(e, g), add(h, i)))]
        return add(zero, add(*terms))
    line = array if isinstance(array, Strided) and len(array.shape) == 1 else computed(f, array)
    store(f, result := f.on_stack([0]), zero.register)
    spend(f, count := product(line.shape))
    run_inner_loop(f, _loop_of(np.add, dtype), [result, line.data, result], [count], [0, line.strides[-1], 0])
    return Number(dtype.type, load(f, result, dtype))


def _loop_of(ufunc: np.ufunc, dtype: DType) -> c_api.InnerLoop:
    if not (loop := c_api.inner_loop(ufunc, [dtype] * 3)):
        raise GraphBreak(f"`{ufunc.__name__}` has no plain loop for {dtype}")
    return loop


def mean(f: Flow, array: Array, is_pairwise: bool) -> Number:
    _require_elements(f, array)
    dtype, wide = array.dtype if array.dtype.kind == "f" else np.dtype(float), np.dtype(float)
    operands = total(f, cast(f, array, dtype), is_pairwise), Number(int, f.word(product(array.shape)))
    return converted(f, primitive(f, "divide", [converted(f, each, wide) for each in operands], wraps=True), dtype)


def product_of(f: Flow, array: Array, _: bool) -> Number:
    one = converted(f, constant(f, 1), dtype := _widened(array.dtype))
    return _folded(f, cast(f, array, dtype), one, lambda a, b: primitive(f, "multiply", [a, b], wraps=True))


def extreme(name: str, f: Flow, array: Array, _: bool) -> Number:
    _require_elements(f, array)
    if array.dtype == BOOL:
        return logical("bitwise_or" if name == "maximum" else "bitwise_and", f, array, False)
    first = checked(f, element_of(f, array, [0] * len(array.shape)))

    def step(best: Number, term: Number) -> Number:
        exit_if_zeros_tie(f, best, term := checked(f, term))
        return primitive(f, name, [best, term], wraps=True)

    return _folded(f, array, first, step)


def logical(name: str, f: Flow, array: Array, _: object) -> Number:
    start = Number(np.bool, f.constant(name == "bitwise_and", BOOL))
    return _folded(f, cast(f, array, BOOL), start, lambda a, b: primitive(f, name, [a, b], wraps=True))


def position_of(comparison: str, f: Flow, array: Array, _: bool) -> Number:
    """Of the first NaN, or else of the first extreme."""
    _require_elements(f, array)
    found, seen = f.variable(f.word(0)), f.variable(f.word(0))

    def step(best: Number, term: Number) -> Number:
        old, new = best.register, (term := checked(f, term)).register
        wins = primitive(f, comparison, [term, best], wraps=True).register | (new.differs(new) & old.equals(old))
        found.set(wins.select(seen.get(), found.get()))
        seen.set(seen.get() + 1)
        return Number(best.kind, wins.select(new, old))

    _folded(f, array, checked(f, element_of(f, array, [0] * len(array.shape))), step)
    return Number(np.intp, found.get())


def matmul(f: Flow, *operands: Value) -> Value:
    if not all(isinstance(each, Shaped) and len(each.shape) <= 2 for each in operands):
        raise GraphBreak("a product is compiled for vectors and matrices")
    dtype = loop_dtypes(np.matmul, operands)[-1]
    a, b = (in_memory(f, cast(f, operand, dtype)) for operand in operands)
    for each in a, b:
        charge(f, each, _LARGE_FOR_BLAS)
    inner, f.is_beyond_regions = same_extent(f, a.shape[-1], b.shape[0]), True
    like = Shaped(dtype, a.shape[:-1] + b.shape[1:], a.hints[:-1] + b.hints[1:])
    result = allocate(f, like) if like.shape else Strided(dtype, (), (), f.on_stack([0, 0]), (), f.word(0))
    (rows, row_stride), (columns, column_stride) = (
        (each.shape[axis], each.strides[axis]) if len(each.shape) == 2 else (1, 0) for each, axis in ((a, 0), (b, 1))
    )
    out = [result.strides[axis] if len(each.shape) == 2 else 0 for each, axis in ((a, 0), (b, -1))]
    strides = 0, 0, 0, row_stride, a.strides[-1], b.strides[0], column_stride, *out
    spend(f, product([rows, inner, columns]))
    run_inner_loop(f, _loop_of(np.matmul, dtype), [a.data, b.data, result.data], [1, rows, inner, columns], strides)
    return result if like.shape else Number(dtype.type, load(f, result.data, dtype))


def dot(f: Flow, *operands: Value) -> Value:
    """Unlike `matmul`, it copies an operand that BLAS cannot read, and so sums in BLAS's order."""
    for operand in operands:
        if isinstance(operand, Shaped) and operand.dtype.kind in "fc":
            f.exit_if(f.word(product(operand.shape)).equals(1), "NumPy multiplies by one element, and sums nothing")
    return matmul(f, *(for_blas(f, operand, allows_gaps=True) for operand in operands))


def for_blas(f: Flow, array: Value, allows_gaps: bool) -> Value:
    """The array, or else a copy with no gaps. Only a vector may have gaps."""
    if not isinstance(array, Strided) or array.strides == (size := array.dtype.itemsize,):
        return array
    shape, strides = array.shape, array.strides
    is_readable = is_dense(f, shape, strides, size) | is_dense(f, shape[::-1], strides[::-1], size)
    if allows_gaps and len(shape) == 1:
        is_readable |= f.word(strides[0]) > 0
    if len(shape) == 2:
        f.exit_if(~is_readable & (f.word(shape[0]).equals(1) | f.word(shape[1]).equals(1)), _OTHER_ORDER)
    return f.branch(is_readable, lambda: array, lambda: computed(f, array))


def flattened(f: Flow, array: Array) -> Array:
    """Its elements in C order, perhaps as a copy."""
    if len(array.shape) == 1:
        return array
    dense = computed(f, array)
    return replace(dense, shape=(product(dense.shape),), hints=(dense.typical_size,), strides=dense.strides[-1:])
