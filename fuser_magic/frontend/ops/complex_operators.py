"""Where the operators on complex arrays reach NumPy's loops otherwise than the ufuncs do, and so round differently."""

from __future__ import annotations

import functools
import math
from functools import partial
from typing import Any

import numpy as np

from fuser_magic.frontend.ops.complex_formulas import PRODUCTS, matching, samples, squared
from fuser_magic.frontend.ops.complex_loops import UNKNOWN_FORMULA, in_place_one_by_one, loops_agree
from fuser_magic.frontend.ops.ufuncs import ComplexLowering, Ufunc
from fuser_magic.frontend.trace.breaks import GraphBreak
from fuser_magic.frontend.trace.trace import Trace
from fuser_magic.frontend.trace.values import Array, Selection, Value, kind_of
from fuser_magic.graph.nodes import DType


def updated_selection(t: Trace, ufunc: np.ufunc, target: Selection, operand: Value, update: Any) -> Value:
    """`z[m] *= w` and `z[m] **= 2` take NumPy's scalar loop if the mask selects exactly one element."""
    is_square = ufunc is np.power and kind_of(operand) is int and t.guards.known(operand) == 2
    if target.dtype.kind != "c" or not (is_square or ufunc is np.multiply) or math.prod(target.trailing) > 1:
        return update(target, operand)
    result = update(target, operand)
    if t.location.on_gpu or loops_agree(np.multiply, result.dtype):
        return result
    if (formula := _scalar_product(result.dtype)) is None:
        raise GraphBreak(UNKNOWN_FORMULA)
    is_single = t.apply(np.equal, t.apply(np.sum, t.new(target.mask)), 1)

    def only_if(condition: Array, value: Value) -> Value:
        """Each formula sees ones where the other applies, so that it gives no warning there."""
        if not isinstance(value, Selection):
            return value
        return Selection(t, t.apply(np.where, condition, value.values, 1), value.mask, value.step)

    rule = Ufunc(ufunc, complex_lowering=partial(squared, formula) if is_square else formula)
    one = rule(t, only_if(is_single, target), only_if(is_single, operand))
    many = update(only_if(~is_single, target), only_if(~is_single, operand))
    return Selection(t, t.apply(np.where, is_single, one.values, many.values), result.mask, result.step)


@functools.cache
def _scalar_product(dtype: DType) -> ComplexLowering | None:
    return matching(PRODUCTS, partial(in_place_one_by_one, np.multiply), *samples(dtype))
