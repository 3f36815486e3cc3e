"""Finds the formulas by which this NumPy multiplies, divides and measures complex numbers.

Which products are contracted into a fused multiply-add depends on NumPy's build, on the processor, and on the inner
loop. A probe evaluates each candidate formula on sample values, and keeps the first that gives NumPy's bits.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuser_magic.frontend.ops.complex_numbers import formulas
from fuser_magic.frontend.ops.complex_numbers.formulas import PLAIN_PRODUCT, PRODUCTS, integer_power
from fuser_magic.frontend.ops.operands import part_dtype, warns_of
from fuser_magic.frontend.ops.ufuncs import ComplexLowering
from fuser_magic.frontend.trace.breaks import GraphBreak
from fuser_magic.graph.builder import GraphBuilder
from fuser_magic.graph.nodes import Constant, DType, Input, Node, Origin
from fuser_magic.loops.interpreter import reference_function

UNKNOWN_FORMULA = "this build of NumPy rounds complex arithmetic by a formula that kernels do not have"
_SAMPLES = 96  # enough for every two candidates to round some sample differently


@functools.cache
def samples(dtype: DType) -> tuple[NDArray[Any], NDArray[Any]]:
    """Two arrays of numbers that use every bit of their parts."""
    parts = (np.arange(1, 4 * _SAMPLES + 1) ** 2 * 0.6180339887498949 % 1 - 0.5) * np.pi
    first, second = parts.view(np.complex128).astype(dtype).reshape(2, -1)
    return first, second


def matching(
    candidates: Iterable[ComplexLowering], function: Callable[..., Any], *operands: NDArray[Any]
) -> ComplexLowering | None:
    """The first candidate that agrees with NumPy's `function` on the operands."""
    b = GraphBuilder()
    inputs = [tuple(Input(z.shape, part_dtype(z.dtype), (), Origin(), (1,)) for _ in range(2)) for z in operands]
    values: dict[Node, Any] = {}
    for nodes, z in zip(inputs, operands):
        values.update(zip(nodes, (z.real, z.imag)))

    def evaluate(node: Node) -> Any:
        if isinstance(node, Constant):
            return node.value
        if node not in values:
            values[node] = reference_function(node.label)(*map(evaluate, node.operands))
        return values[node]

    with np.errstate(all="ignore"):
        expected = np.asarray(function(*(z.copy() for z in operands)))
        for candidate in candidates:
            parts = zip(candidate(b, *inputs), (expected.real, expected.imag))
            if all((evaluate(node) == part).all() for node, part in parts):
                return candidate
    return None


def required(formula: ComplexLowering | None) -> ComplexLowering:
    if formula is None:
        raise GraphBreak(UNKNOWN_FORMULA)
    return formula


@functools.cache
def division_formula(ufunc: np.ufunc, dtype: DType) -> ComplexLowering | None:
    formula = formulas.quotient if ufunc is np.divide else formulas.reciprocal
    warns_of_nan = warns_of("invalid", ufunc, *[np.full(2, np.nan, dtype)] * ufunc.nin)
    candidates = [partial(formula, fused, warns_of_nan) for fused in (False, True)]
    return matching(candidates, ufunc, *samples(dtype)[: ufunc.nin])


def simd_candidates(ufunc: np.ufunc, dtype: DType) -> list[ComplexLowering]:
    if ufunc is np.absolute:
        return [partial(formulas.magnitude, fused) for fused in (True, False)]
    if ufunc is np.square:  # samples cannot tell its candidates apart, and NumPy computes it as a product
        return [partial(integer_power, simd_formula(np.multiply, dtype) or PLAIN_PRODUCT, 2)]
    return list(PRODUCTS)


@functools.cache
def simd_formula(ufunc: np.ufunc, dtype: DType) -> ComplexLowering | None:
    return matching(simd_candidates(ufunc, dtype), ufunc, *samples(dtype)[: ufunc.nin])


def _agrees(ufunc: np.ufunc, dtype: DType, spelling: Callable[..., Any]) -> bool:
    operands = samples(dtype)[: ufunc.nin]
    return bool(np.array_equal(ufunc(*operands), spelling(*operands)))


def _in_scalar_loop(ufunc: np.ufunc, z: NDArray[Any], *others: NDArray[Any]) -> NDArray[Any]:
    """The results of NumPy's scalar loop, which it takes to update a single element."""
    results = z[:, None].copy()
    for target, *rest in zip(results, *others):
        ufunc(target, *rest, out=target)
    return results[:, 0]


@functools.cache
def loops_agree(ufunc: np.ufunc, dtype: DType) -> bool:
    """Whether the scalar loop and the arithmetic of NumPy's scalars round as the SIMD loop does."""
    if ufunc is np.absolute:  # its scalar loop calls `hypot`
        return False

    def on_scalars(*operands: NDArray[Any]) -> list[Any]:
        return [z * w for z, w in zip(operands[0], operands[-1])]

    return _agrees(ufunc, dtype, partial(_in_scalar_loop, ufunc)) and _agrees(ufunc, dtype, on_scalars)


@functools.cache
def simd_takes_negative_strides(ufunc: np.ufunc, dtype: DType) -> bool:
    return _agrees(ufunc, dtype, lambda *operands: ufunc(*(z[::-1] for z in operands))[::-1])


@functools.cache
def product_in_powers(dtype: DType) -> ComplexLowering | None:
    """NumPy's general power has a product of its own, which only its C compiler may have contracted."""
    cubes: dict[Any, ComplexLowering] = {partial(integer_power, p, 3): p for p in (PLAIN_PRODUCT, *PRODUCTS)}
    return cubes.get(matching(cubes, lambda z: np.power(z, 3), samples(dtype)[0]))


@functools.cache
def scalar_product(dtype: DType) -> ComplexLowering | None:
    return matching(PRODUCTS, partial(_in_scalar_loop, np.multiply), *samples(dtype))
