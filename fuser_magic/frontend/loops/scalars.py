"""Operators on numbers, with Python's rules for Python's types and NumPy's for NumPy's.

The type of a result is found by asking Python, on samples. A rare case exits, and a rare operation is called boxed.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from fuser_magic.backends.cpu import operations
from fuser_magic.backends.cpu.builder import BOOL, INDEX, Register
from fuser_magic.backends.cpu.pointers import Pointer
from fuser_magic.frontend.loops.arithmetic import (
    BY_ZERO,
    INLINE,
    OVERFLOW,
    constant,
    converted,
    floored,
    is_finite,
    primitive,
    with_overflow,
)
from fuser_magic.frontend.loops.boxing import call_python
from fuser_magic.frontend.loops.flow import Flow
from fuser_magic.frontend.loops.memory import NOT_FINITE, checked
from fuser_magic.frontend.loops.values import ANY_INT, SCALARS, Number
from fuser_magic.frontend.ops.operators import UFUNCS
from fuser_magic.frontend.trace.breaks import GraphBreak, expecting_errors
from fuser_magic.frontend.trace.values import Value

FLOAT = np.dtype(np.float64)
COMPARISONS = {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"}
_HINTED = operator.add, operator.sub, operator.mul, operator.floordiv, operator.neg
_MONOTONIC = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}
_MOST_FACTORS = 8
_EXACT_IN_FLOAT = 1 << 53


def operate(f: Flow, function: Callable[..., Any], *operands: Number) -> Value:
    with expecting_errors(), np.errstate(all="ignore"):
        kind = type(function(*(operand.kind(1) for operand in operands)))
    if kind not in SCALARS:
        raise GraphBreak(f"it computes with {kind.__name__}")
    literals = [operand.literal for operand in operands]
    if None not in literals and function not in (operator.pow, operator.lshift):
        with expecting_errors():
            return constant(f, function(*literals))
    name, is_python = UFUNCS[function].__name__, all(operand.is_python for operand in operands)
    f.work += 0 if is_python else 1
    result = (_of_python if is_python else _of_numpy)(f, name, kind, *operands)
    if result is None:
        return call_python(f, function, *operands)
    result = replace(result, is_new=len(operands) == 2)
    if function in _HINTED and None not in (hints := [operand.hint for operand in operands]):
        with contextlib.suppress(ArithmeticError):
            return replace(result, hint=max(-_EXACT_IN_FLOAT, min(function(*hints), _EXACT_IN_FLOAT)))
    return result


def truth_of(f: Flow, number: Number) -> Register:
    return converted(f, checked(f, number), BOOL).register


def as_float(f: Flow, number: Number) -> Register:
    if type(number.literal) is int:
        return f.constant(number.literal, FLOAT, number.register.lanes)
    return checked(f, converted(f, number, FLOAT)).register


def exactly_as_float(f: Flow, number: Number) -> Register:
    if number.kind is int:
        f.exit_if(
            (number.register + _EXACT_IN_FLOAT).view(np.uint64) > 2 * _EXACT_IN_FLOAT, "an int is not exact as a float"
        )
    return as_float(f, number)


def _of_python(f: Flow, name: str, kind: type, *operands: Number) -> Number | None:
    kinds = {operand.kind for operand in operands}
    if complex in kinds:
        return _of_complex(f, name, *operands)
    if name in COMPARISONS:
        registers = [exactly_as_float(f, n) if float in kinds else n.register.convert(INDEX) for n in operands]
        same = [Number(each.dtype.type, each) for each in registers]
        return Number(bool, primitive(f, name, same, wraps=True).register)
    if kind is bool:
        return Number(bool, operations.apply(name, [operand.register for operand in operands], BOOL, BOOL))
    if kinds == {int} and name in _MONOTONIC:
        return _with_bounds(f, name, *operands)
    if float in kinds and name == "power":
        return Number(kind, power_of(f, operands[0], operands[1], as_float))
    if float in kinds or name == "divide":
        register = _of_floats(f, name, *((as_float if float in kinds else exactly_as_float)(f, n) for n in operands))
    elif name == "power":
        register = _whole_power(operands[0].register.convert(INDEX), operands[1].literal)
    elif operands[0].kind is bool and name == "invert":
        raise GraphBreak("Python may warn of `~` on a bool")
    else:
        register = _of_ints(f, name, *(operand.register.convert(INDEX) for operand in operands))
    return None if register is None else Number(kind, register)


def _with_bounds(f: Flow, name: str, first: Number, second: Number) -> Number:
    """Interval analysis, which proves that an index such as `i - 1` cannot overflow or be negative."""
    corners = [_MONOTONIC[name](a, b) for a in first.bounds for b in second.bounds]
    bounds = max(min(corners), ANY_INT[0]), min(max(corners), ANY_INT[1])
    if bounds != (min(corners), max(corners)):
        return Number(int, with_overflow(name[:3], first.register, second.register), bounds=bounds)
    instruction = f"{name[:3]} nsw {first.register}, {second.register.name}"
    return Number(int, f.value(instruction, INDEX, first.register.lanes), bounds=bounds)


def _of_ints(f: Flow, name: str, *operands: Register) -> Register:
    first, second = operands[0], operands[-1]
    if name in ("add", "subtract", "multiply"):
        return with_overflow(name[:3], first, second)
    if name in ("negative", "absolute"):
        negated = with_overflow("sub", first.like(0), first)
        return negated if name == "negative" else (first < 0).select(negated, first)
    if name in ("floor_divide", "remainder"):
        return floored(name, first, second)
    if name.endswith("shift"):
        f.exit_if(second.view(np.uint64) > 63, "a shift is negative or long")
        if name == "left_shift":
            f.exit_if(((first << second) >> second).differs(first), OVERFLOW)
        return first << second if name == "left_shift" else first >> second
    return first if name == "positive" else operations.apply(name, operands, INDEX, INDEX)


def _whole_power(base: Register, exponent: Any) -> Register | None:
    if type(exponent) is not int or not 0 <= exponent <= _MOST_FACTORS:
        return None
    result = base.like(1)
    for _ in range(exponent):
        result = with_overflow("mul", result, base)
    return result


def _of_floats(f: Flow, name: str, *operands: Register) -> Register | None:
    first, second = operands[0], operands[-1]
    if name in ("divide", "remainder"):
        f.exit_if(second.equals(0), BY_ZERO)
    if name == "remainder":
        return _float_remainder(f, first, second)
    if name == "floor_divide":
        return None
    return first if name == "positive" else operations.apply(name, operands, FLOAT, FLOAT)


def _float_remainder(f: Flow, dividend: Register, divisor: Register) -> Register:
    result = f.variable(dividend)
    with f.when(~((dividend > 0) & (dividend < divisor))):  # a periodic coordinate is mostly in range already
        rest = c_math(f, "fmod", dividend, divisor)
        signed = ((rest < 0) ^ (divisor < 0)).select(rest + divisor, rest)
        result.set(rest.equals(0).select(rest.like(0).intrinsic("copysign", divisor), signed))
    return result.get()


def c_math(f: Flow, name: str, *operands: Register) -> Register:
    """The C library's function, which Python and NumPy's scalars call too. Both have their own special cases."""
    result = f.call_c(name + "f" * (operands[0].dtype == np.float32), *operands, result=operands[0].dtype)
    is_ordinary = is_finite(result)
    for operand in operands:
        is_ordinary &= is_finite(operand)
    f.exit_if(~is_ordinary, NOT_FINITE)
    return result


def power_of(f: Flow, base: Number, exponent: Number, register_of: Callable[[Flow, Number], Register]) -> Register:
    if exponent.literal == 2 and f.target.has_fma:
        return _square(f, register_of(f, base))
    return c_math(f, "pow", register_of(f, base), register_of(f, exponent))


def _square(f: Flow, base: Register) -> Register:
    """`pow` is within 0.54 ULP, so it gives the rounded square unless that lies near halfway between two floats."""
    square, limits = base * base, np.finfo(base.dtype)
    is_clear = (square + base.intrinsic("fma", base, -square) * 1.09).equals(square)
    is_normal = (square > float(limits.tiny / limits.eps**2)) & (square < float(limits.max))
    result = f.variable(square)
    with f.when((is_doubtful := ~((is_clear & is_normal) | base.equals(0))).any(), rare=True):
        if base.lanes == 1:
            result.set(c_math(f, "pow", base, base.like(2)))
        else:
            (lanes := Pointer.on_stack(f, base.dtype, base.lanes)).store(is_doubtful.select(base, square))
            left = f.variable(f.value(f"bitcast {is_doubtful} to i{base.lanes}", np.dtype(f"u{base.lanes // 8}")))
            with f.loop_while(lambda: left.get().differs(0)):
                lane = lanes + left.get().intrinsic("cttz", f.constant(False, BOOL)).convert(INDEX)
                lane.store(c_math(f, "pow", lane.load(), f.constant(2, base.dtype)))
                left.set(left.get() & (left.get() - 1))
            result.set(lanes.load(base.lanes))
    return result.get()


def _of_complex(f: Flow, name: str, *operands: Number) -> Number | None:
    """Python's formulas for finite numbers. Compilers for Arm contract them, and 3.14 changes those with a float."""
    first, *others = (converted(f, operand, np.dtype(complex)).register for operand in operands)
    is_mixed = any(operand.kind is not complex for operand in operands)
    exponent = operands[-1].literal
    if name == "power" and type(exponent) is int and 0 < exponent <= _MOST_FACTORS and not f.target.is_arm:
        result = f.constants([1, 0], FLOAT)
        for bit in range(exponent.bit_length()):
            first = _complex_product(f, first, first) if bit else first
            result = _complex_product(f, result, first) if exponent >> bit & 1 else result
        f.exit_if(~is_finite(result), NOT_FINITE)
        return Number(complex, result)
    if name == "absolute":
        return Number(float, c_math(f, "hypot", first.shuffle([0]), first.shuffle([1])))
    if is_mixed and _MIXES_WITHOUT_CONVERTING:
        return None
    if name in ("multiply", "divide") and not f.target.is_arm:
        result = (_complex_product if name == "multiply" else _complex_quotient)(f, first, others[0])
        f.exit_if(result.differs(result), NOT_FINITE)
        return Number(complex, result)
    return Number(complex, operations.apply(name, [first, *others], FLOAT, FLOAT)) if name in INLINE["c"] else None


_MIXES_WITHOUT_CONVERTING = not np.isnan((complex(np.inf, 0) * 2.0).imag)


def _complex_product(f: Flow, first: Register, second: Register) -> Register:
    (a, b), (c, d) = ((each.shuffle([0]), each.shuffle([1])) for each in (first, second))
    return f.vector_of([a * c - b * d, a * d + b * c])


def _complex_quotient(f: Flow, first: Register, second: Register) -> Register:
    """Smith's method. A divisor of zero gives NaN."""
    (a, b), (c, d) = ((each.shuffle([0]), each.shuffle([1])) for each in (first, second))
    is_real_larger = c.intrinsic("fabs") >= d.intrinsic("fabs")
    large, small = is_real_larger.select(c, d), is_real_larger.select(d, c)
    ratio = small / large
    parts = is_real_larger.select(a + b * ratio, a * ratio + b), is_real_larger.select(b - a * ratio, b * ratio - a)
    return f.vector_of([part / (large + small * ratio) for part in parts])


def _of_numpy(f: Flow, name: str, kind: type, *operands: Number) -> Number | None:
    dtype = np.result_type(*(operand.kind(1) for operand in operands))
    if name in COMPARISONS and all(operand.dtype.kind in "biu" for operand in operands):
        dtype = np.dtype(np.uint64) if dtype == np.uint64 else INDEX
    elif name == "divide" and dtype.kind in "biu":
        operands, dtype = tuple(converted(f, operand, dtype) for operand in operands), np.dtype(kind)
    if kind is not (np.bool if name in COMPARISONS else dtype.type):
        return None
    if name == "power" and dtype.kind in "iu":
        register = _whole_power(converted(f, operands[0], dtype).register, operands[1].literal)
        return None if register is None else Number(kind, register)
    if name in ("power", "remainder") and dtype.kind == "f":

        def register_of(f: Flow, operand: Number) -> Register:
            return checked(f, converted(f, operand, dtype)).register

        if name == "power":
            return Number(kind, power_of(f, operands[0], operands[1], register_of))
        return Number(kind, _of_floats(f, name, *(register_of(f, each) for each in operands)))  # type: ignore[arg-type]
    if name not in INLINE[dtype.kind]:
        return None
    return primitive(f, name, [converted(f, operand, dtype) for operand in operands], wraps=False)
