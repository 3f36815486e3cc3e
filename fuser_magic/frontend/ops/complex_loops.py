"""Chooses the formula that NumPy would use for one call of a complex ufunc, or leaves the call to NumPy.

`multiply`, `square` and `absolute` each have a SIMD loop and a scalar one, which may round differently. NumPy takes
the scalar loop for some strides and overlaps, as they are after its iterator has reordered and buffered the operands.
A call therefore fuses if it is sure to reach the SIMD loop, or if the two loops agree.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuser_magic.frontend.ops import complex_formulas as formulas
from fuser_magic.frontend.ops.complex_formulas import PLAIN_PRODUCT, PRODUCTS, matching, samples
from fuser_magic.frontend.ops.operands import warns_of
from fuser_magic.frontend.ops.ufuncs import Call, ComplexLowering
from fuser_magic.frontend.trace.breaks import GraphBreak
from fuser_magic.frontend.trace.meta_arrays import Overlap
from fuser_magic.frontend.trace.storage import overlap_between
from fuser_magic.frontend.trace.trace import Trace
from fuser_magic.frontend.trace.values import Array, Existing
from fuser_magic.graph.nodes import DType

UNKNOWN_FORMULA = "this build of NumPy rounds complex arithmetic by a formula that kernels do not have"
_LONGEST_STRIDE = 1 << 28  # in bytes. Beyond it, the offsets of a SIMD gather may not fit in 32 bits.


def choose_simd_loop(ufunc: np.ufunc, t: Trace, call: Call) -> ComplexLowering:
    formula = simd_formula(ufunc, call.dtype)
    if t.location.on_gpu:  # no loop of NumPy's would see these arrays
        return formula or _candidates(ufunc, call.dtype)[0]
    if formula is None:
        raise GraphBreak(UNKNOWN_FORMULA)
    if not loops_agree(ufunc, call.dtype) and (obstacle := _obstacle_to_simd(ufunc, t, call)):
        raise GraphBreak(f"NumPy rounds a complex `{ufunc.__name__}` differently for {obstacle}")
    return formula


def choose_division(ufunc: np.ufunc, t: Trace, call: Call) -> ComplexLowering:
    if (formula := _division_formula(ufunc, call.dtype)) is None:
        raise GraphBreak(UNKNOWN_FORMULA)
    return formula


@functools.cache
def _division_formula(ufunc: np.ufunc, dtype: DType) -> ComplexLowering | None:
    formula = formulas.quotient if ufunc is np.divide else formulas.reciprocal
    warns_of_nan = warns_of("invalid", ufunc, *[np.full(2, np.nan, dtype)] * ufunc.nin)
    candidates = [partial(formula, fused, warns_of_nan) for fused in (False, True)]
    return matching(candidates, ufunc, *samples(dtype)[: ufunc.nin])


def _candidates(ufunc: np.ufunc, dtype: DType) -> list[ComplexLowering]:
    if ufunc is np.absolute:
        return [partial(formulas.magnitude, fused) for fused in (True, False)]
    if ufunc is np.square:  # samples cannot tell the formulas for its imaginary part apart, and it shares the product's
        return [partial(formulas.squared, simd_formula(np.multiply, dtype) or PLAIN_PRODUCT)]
    return list(PRODUCTS)


@functools.cache
def simd_formula(ufunc: np.ufunc, dtype: DType) -> ComplexLowering | None:
    return matching(_candidates(ufunc, dtype), ufunc, *samples(dtype)[: ufunc.nin])


def _agrees(ufunc: np.ufunc, dtype: DType, spelling: Callable[..., Any]) -> bool:
    operands = samples(dtype)[: ufunc.nin]
    return bool(np.array_equal(ufunc(*operands), spelling(*operands)))


def in_place_one_by_one(ufunc: np.ufunc, z: NDArray[Any], *others: NDArray[Any]) -> NDArray[Any]:
    """The results of NumPy's scalar loop, which it takes to update a single element."""
    results = z[:, None].copy()
    for target, *rest in zip(results, *others):
        ufunc(target, *rest, out=target)
    return results[:, 0]


@functools.cache
def loops_agree(ufunc: np.ufunc, dtype: DType) -> bool:
    """Whether the scalar loop and the arithmetic of NumPy's scalars round as the SIMD loop does."""
    if ufunc is np.absolute:  # the others call `hypot`
        return False

    def on_scalars(*operands: NDArray[Any]) -> list[Any]:
        return [z * w for z, w in zip(operands[0], operands[-1])]

    return _agrees(ufunc, dtype, partial(in_place_one_by_one, ufunc)) and _agrees(ufunc, dtype, on_scalars)


@functools.cache
def _takes_negative_strides(ufunc: np.ufunc, dtype: DType) -> bool:
    return _agrees(ufunc, dtype, lambda *operands: ufunc(*(z[::-1] for z in operands))[::-1])


def _obstacle_to_simd(ufunc: np.ufunc, t: Trace, call: Call) -> str:
    """What may send the call to the scalar loop, if anything."""
    if call.may_be_single:
        return "a single element"
    arrays = *(a for a in call.operands if a.dtype == call.dtype), *call.targets  # the others are cast into a buffer
    strides = [stride for a in arrays for stride, extent in zip(a.meta.strides, a.shape) if extent > 1]
    if any(stride < 0 for stride in strides) and not _takes_negative_strides(ufunc, call.dtype):
        return "a reversed array"
    if any(abs(stride) >= _LONGEST_STRIDE for stride in strides):
        return "a very long stride"
    if ufunc is np.square and call.targets and not all(a.meta.flags.forc for a in arrays):
        return "a strided `out`"
    if any(_may_interleave(t, operand, target) for operand in call.operands for target in call.targets):
        return "an operand that lies among the elements of `out`"
    return ""


def _may_interleave(t: Trace, operand: Array, target: Array) -> bool:
    """NumPy's loops compare ranges of addresses, where the region's own guards compare elements."""
    if operand.is_scalar or (overlap := overlap_between(operand, target)) is Overlap.IDENTICAL:
        return False
    if overlap is Overlap.PARTIAL or operand.memory is target.memory:
        return bool(np.may_share_memory(operand.meta, target.meta))
    if not (isinstance(operand.memory, Existing) and isinstance(target.memory, Existing)):
        return False
    if t.dry or (operand.meta.flags.forc and target.meta.flags.forc):  # a dry run may have no addresses
        return False
    return t.guards.truth(t.guards.call(np.may_share_memory, operand.memory.guarded, target.memory.guarded))
