"""Declares the complex ufuncs, and chooses for each call the formula that NumPy would use.

`multiply`, `square` and `absolute` each have a SIMD loop and a scalar one, which may round differently. NumPy takes
the scalar loop for some strides and overlaps, as they are after its iterator has reordered and buffered the operands.
A call therefore fuses if it is sure to reach the SIMD loop, or if the two loops agree.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from fuser_magic.frontend.ops.complex_numbers import formulas, probes
from fuser_magic.frontend.ops.complex_numbers.formulas import integer_power, partwise, predicate
from fuser_magic.frontend.ops.ufuncs import COMPLEX_LOWERINGS, ComplexLowering, Probed, Ufunc, UfuncCall
from fuser_magic.frontend.trace.breaks import GraphBreak
from fuser_magic.frontend.trace.meta_arrays import Overlap
from fuser_magic.frontend.trace.storage import overlap_between
from fuser_magic.frontend.trace.table import operation
from fuser_magic.frontend.trace.trace import Trace
from fuser_magic.frontend.trace.values import Array, Existing, Selection, Value, kind_of

_LONGEST_STRIDE = 1 << 28  # bytes; with a longer stride, the offsets of a SIMD gather may not fit in 32 bits


def _choose_simd_formula(ufunc: np.ufunc, t: Trace, call: UfuncCall) -> ComplexLowering:
    formula = probes.simd_formula(ufunc, call.dtype)
    if t.location.on_gpu:  # NumPy never sees GPU arrays, so there are no bits to match
        return formula or probes.simd_candidates(ufunc, call.dtype)[0]
    formula = probes.required(formula)
    if not probes.loops_agree(ufunc, call.dtype) and (obstacle := _obstacle_to_simd(ufunc, t, call)):
        raise GraphBreak(f"NumPy rounds a complex `{ufunc.__name__}` differently for {obstacle}")
    return formula


def _choose_division(ufunc: np.ufunc, t: Trace, call: UfuncCall) -> ComplexLowering:
    return probes.required(probes.division_formula(ufunc, call.dtype))


def _obstacle_to_simd(ufunc: np.ufunc, t: Trace, call: UfuncCall) -> str:
    """The reason why NumPy may take its scalar loop for the call, or an empty string."""
    if call.may_be_single:
        return "a single element"
    arrays = *(a for a in call.operands if a.dtype == call.dtype), *call.targets  # the others are cast into a buffer
    strides = [stride for a in arrays for stride, extent in zip(a.meta.strides, a.shape) if extent > 1]
    if any(stride < 0 for stride in strides) and not probes.simd_takes_negative_strides(ufunc, call.dtype):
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


COMPLEX_LOWERINGS.update(
    {
        np.add: partial(partwise, "add"),
        np.subtract: partial(partwise, "subtract"),
        np.negative: partial(partwise, "negative"),
        np.positive: partial(partwise, "copy"),
        np.rint: partial(partwise, "rint"),
        np.conjugate: lambda b, z: (z[0], b.apply("negative", z[1])),
        np.equal: partial(predicate, "equal", "bitwise_and"),
        np.not_equal: partial(predicate, "not_equal", "bitwise_or"),
        np.isnan: partial(predicate, "isnan", "bitwise_or"),
        np.isinf: partial(predicate, "isinf", "bitwise_or"),
        np.isfinite: partial(predicate, "isfinite", "bitwise_and"),
        np.exp: formulas.exp,
        np.log: formulas.log,
        np.sqrt: formulas.sqrt,
        np.multiply: Probed(partial(_choose_simd_formula, np.multiply)),
        np.square: Probed(partial(_choose_simd_formula, np.square)),
        np.absolute: Probed(partial(_choose_simd_formula, np.absolute)),
        np.divide: Probed(partial(_choose_division, np.divide)),
        np.reciprocal: Probed(partial(_choose_division, np.reciprocal)),
    }
)


def updated_selection(t: Trace, ufunc: np.ufunc, target: Selection, operand: Value, update: Any) -> Value:
    """`z[m] *= w` and `z[m] **= 2` take NumPy's scalar loop if the mask selects exactly one element."""
    is_square = ufunc is np.power and kind_of(operand) is int and t.guards.known(operand) == 2
    result = update(target, operand)
    if target.dtype.kind != "c" or not (is_square or ufunc is np.multiply) or math.prod(target.trailing) > 1:
        return result
    if t.location.on_gpu or probes.loops_agree(np.multiply, result.dtype):
        return result
    formula = probes.required(probes.scalar_product(result.dtype))
    is_single = t.apply(np.equal, t.apply(np.sum, t.new(target.mask)), 1)

    def only_if(condition: Array, value: Value) -> Value:
        """Each formula sees ones where the other applies, so that it gives no warning there."""
        if not isinstance(value, Selection):
            return value
        return Selection(t, t.apply(np.where, condition, value.values, 1), value.mask, value.step)

    rule = Ufunc(ufunc, complex_lowering=partial(integer_power, formula, 2) if is_square else formula)
    one = rule(t, only_if(is_single, target), only_if(is_single, operand))
    many = update(only_if(~is_single, target), only_if(~is_single, operand))
    return Selection(t, t.apply(np.where, is_single, one.values, many.values), result.mask, result.step)


@operation("Complex numbers", np.angle)
def angle(t: Trace, z: Array, deg: bool = False) -> Value:
    operands = (t.apply(np.imag, z), t.apply(np.real, z)) if z.dtype.kind == "c" else (0, z)
    radians = t.apply(np.arctan2, *operands)
    return radians * (180 / np.pi) if deg else radians


@operation("Complex numbers", "conj", "conjugate")
def conjugate(t: Trace, a: Array) -> Value:
    """Unlike the ufunc, the method gives a real array back as it is."""
    return t.apply(np.conjugate, a) if a.dtype.kind == "c" else a
