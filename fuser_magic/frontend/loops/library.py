"""The functions and methods that a compiled loop knows. A rule takes the function under construction, then values."""

from __future__ import annotations

import cmath
import functools
import inspect
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fuser_magic.backends.cpu.builder import INDEX, Register
from fuser_magic.frontend.loops import creation, reductions, views
from fuser_magic.frontend.loops.arithmetic import as_index, constant, converted, is_finite
from fuser_magic.frontend.loops.boxing import call_python
from fuser_magic.frontend.loops.elementwise import apply_operator, apply_ufunc, cast, loop_dtypes, same_extent, where
from fuser_magic.frontend.loops.flow import Flow
from fuser_magic.frontend.loops.indexing import write
from fuser_magic.frontend.loops.linear_algebra import by_lapack
from fuser_magic.frontend.loops.memory import (
    WORK_OF_A_SLOW_ELEMENT,
    charge,
    in_memory,
    is_dense,
    product,
    require_c_order,
)
from fuser_magic.frontend.loops.scalars import FLOAT, as_float, c_math, operate, power_of, truth_of
from fuser_magic.frontend.loops.values import SCALARS, Composite, Number, Shaped, Strided, leaves_in, list_of, tuple_of
from fuser_magic.frontend.trace.breaks import GraphBreak
from fuser_magic.frontend.trace.table import TABLE
from fuser_magic.frontend.trace.values import Value

Rule = Callable[..., Value]

_LARGE_FOR_A_REGION = 1 << 10  # elements; beyond it a region gains more, by fusing the function
_LARGE_FOR_PYTHON = 1 << 12  # elements; beyond it the call outweighs all that a compiled loop saves


def _real(value: Value) -> Number:
    if not isinstance(value, Number) or value.dtype.kind == "c":
        raise GraphBreak("an argument is not a real number")
    return value


def _boxed(function: Callable[..., Any], f: Flow, /, *args: Value, **kwargs: Value) -> Value:
    for array in leaves_in(*args, *kwargs.values()):
        if isinstance(array, Shaped):
            charge(f, array, _LARGE_FOR_A_REGION if function in TABLE else _LARGE_FOR_PYTHON)
            f.hasten_poll(product(array.shape) * WORK_OF_A_SLOW_ELEMENT)
            if array.dtype.kind == "c" and any(isinstance(each, type | np.dtype) for each in (*args, *kwargs.values())):
                raise GraphBreak("NumPy may warn that it discards an imaginary part")
            if spent := kwargs.get("ddof", kwargs.get("correction")):
                count = f.word(product(array.shape) if len(args) == len(kwargs) == 1 else _shortest(f, array))
                f.exit_if(count <= as_index(f, spent).register, "NumPy may warn of too few degrees of freedom")
    return call_python(f, function, *args, **kwargs)


def _shortest(f: Flow, array: Shaped) -> Register:
    return functools.reduce(lambda a, b: a.intrinsic("smin", b), map(f.word, array.shape))


def _or_boxed(rule: Rule, function: Callable[..., Any]) -> Rule:
    """Forms that the rule does not take go to the function itself."""

    def either(f: Flow, /, *args: Value, **kwargs: Value) -> Value:
        mark = f.mark()
        try:
            return applied(rule, f, *args, **kwargs)
        except GraphBreak:
            f.rewind(mark)
        return _boxed(function, f, *args, **kwargs)

    return either


_signature = functools.lru_cache(maxsize=256)(inspect.signature)


def applied(rule: Rule, /, *args: Any, **kwargs: Value) -> Value:
    try:
        _signature(rule).bind(*args, **kwargs)
    except TypeError:
        raise GraphBreak("it has arguments that are not compiled") from None
    return rule(*args, **kwargs)


# Built-in functions


def _whole(rounding: str, f: Flow, number: Value, /) -> Number:
    if (number := _real(number)).dtype.kind == "f":
        number = Number(float, as_float(f, number).intrinsic(rounding))
    return Number(int, converted(f, number, INDEX).register, hint=number.hint)


def _rounded(rounding: str, f: Flow, number: Value, /) -> Number:
    """Some NumPy scalars lack `__round__` or `__trunc__`, and `floor` takes their integers by way of a float."""
    if _real(number).kind not in (int, float, np.float64):
        raise GraphBreak("it rounds a NumPy scalar")
    return _whole(rounding, f, number)


def _extreme(beats: Callable[..., Any], f: Flow, *values: Value) -> Value:
    if len(values) == 1 and isinstance(listed := values[0], Composite) and listed.make in (tuple_of, list_of):
        values = listed.parts
    elif len(values) == 1:
        values = ()
    if not values:
        raise GraphBreak("`min` and `max` are compiled for numbers that are written out")

    def better(best: Value, other: Value) -> Value:
        wins = operate(f, beats, _real(other), _real(best)).register
        if best.kind is other.kind:
            hints = [hint for hint in (best.hint, other.hint) if hint is not None]
            hint = (min if beats is operator.lt else max)(hints, default=None)
            return Number(best.kind, wins.select(other.register, best.register), hint=hint)
        return f.branch(wins, lambda: other, lambda: best)

    return functools.reduce(lambda best, other: f.each([best, other], better), values)


def _range(f: Flow, first: Value, second: Value = ..., step: Value = ..., /) -> Composite:
    bounds = (constant(f, 0), first) if second is ... else (first, second)
    parts = tuple(as_index(f, part) for part in (*bounds, constant(f, 1) if step is ... else step))
    f.exit_if(parts[2].register.equals(0), "the step of a range is zero")
    return Composite(range, parts)


def _enumerate(f: Flow, iterable: Value, start: Value = ...) -> Composite:
    return Composite(enumerate, (f.settled(iterable), as_index(f, constant(f, 0) if start is ... else start)))


def _reversed(f: Flow, sequence: Value, /) -> Composite:
    if isinstance(sequence, Composite) and sequence.make not in (range, tuple_of):
        raise GraphBreak("it reverses an iterator")
    return Composite(reversed, (f.settled(sequence),))


def _divmod(f: Flow, first: Value, second: Value, /) -> Composite:
    parts = (operate(f, function, _real(first), _real(second)) for function in (operator.floordiv, operator.mod))
    return Composite(tuple_of, tuple(map(f.settled, parts)))


def _complex(f: Flow, real: Value, imag: Value, /) -> Number:
    return Number(complex, f.vector_of([as_float(f, _real(part)) for part in (real, imag)]))


def _scalar(kind: type, f: Flow, number: Value, /) -> Number:
    if not isinstance(number, Number):
        raise GraphBreak("it converts something other than a number")
    return Number(kind, converted(f, f.settled(number), np.dtype(kind)).register)


# The math module


def _from_libm(name: str, count: int, f: Flow, *numbers: Value) -> Number:
    if len(numbers) != count:
        raise GraphBreak("it has arguments that are not compiled")
    if name == "pow":
        return Number(float, power_of(f, _real(numbers[0]), _real(numbers[1]), as_float))
    return Number(float, c_math(f, name, *(as_float(f, _real(number)) for number in numbers)))


def _sqrt(f: Flow, number: Value, /) -> Number:
    f.exit_if((value := as_float(f, _real(number))) < 0, "it takes the root of a negative number")
    return Number(float, value.intrinsic("sqrt"))


def _of_float(kind: type, compute: Callable[..., Any]) -> Rule:
    return lambda f, number, /: Number(kind, compute(as_float(f, _real(number))))


# NumPy


def _inner(is_flat: bool, f: Flow, *arrays: Value) -> Value:
    if len(arrays) != 2 or not all(
        isinstance(a, Shaped) and a.dtype.kind == "f" and (is_flat or len(a.shape) == 1) for a in arrays
    ):
        raise GraphBreak("it is compiled for real vectors")
    for array in (array for array in arrays if isinstance(array, Strided) and array.shape[1:]):
        has_gaps = ~is_dense(f, array.shape, array.strides, array.dtype.itemsize)
        f.exit_if(has_gaps, "BLAS would take the terms in another order")
    return (reductions.matmul if is_flat else reductions.dot)(f, *(reductions.flattened(f, array) for array in arrays))


def _norm(f: Flow, array: Value, /) -> Value:
    if not isinstance(array, Shaped):
        raise GraphBreak("it takes the norm of something other than an array")
    ordered = reductions.in_memory_order(f, cast(f, array, array.dtype if array.dtype.kind in "fc" else FLOAT))
    require_c_order(f, ordered)
    vector = reductions.for_blas(f, in_memory(f, reductions.flattened(f, ordered)), allows_gaps=False)
    return apply_ufunc(f, np.sqrt, _inner(True, f, vector, vector))


def _cross(f: Flow, first: Value, second: Value, /) -> Value:
    """NumPy warns of vectors of two elements, which it has deprecated."""
    for vectors in first, second:
        if isinstance(vectors, Shaped):
            same_extent(f, vectors.shape[-1], 3)
        elif not isinstance(vectors, Composite) or [type(part) for part in vectors.parts] != [Number] * 3:
            raise GraphBreak("`cross` is compiled for vectors of three elements")
    return _boxed(np.cross, f, first, second)


def _clip(f: Flow, array: Value, low: Value, high: Value, /) -> Value:
    if not (isinstance(array, Number | Shaped) and array.dtype.kind == "f") or getattr(array, "is_python", False):
        raise GraphBreak("`clip` is compiled for NumPy's floats")
    array = cast(f, array, loop_dtypes(np.minimum, [array, high])[-1])  # all three are promoted together
    if isinstance(low, Number) and isinstance(high, Number):  # of two zeros, NumPy then keeps the array's
        return apply_ufunc(f, np.minimum, high, apply_ufunc(f, np.maximum, low, array))
    return apply_ufunc(f, np.minimum, apply_ufunc(f, np.maximum, array, low), high)


def outer(ufunc: np.ufunc, f: Flow, first: Value, second: Value, /) -> Value:
    if not isinstance(second, Shaped) or len(second.shape) != 1:
        raise GraphBreak("an outer product is compiled for vectors")
    return apply_ufunc(f, ufunc, views.as_column(f, first), second)


def _fill(f: Flow, array: Value, value: Value, /) -> None:
    write(f, in_memory(f, array), _real(value))


def _ufunc(ufunc: np.ufunc, f: Flow, *operands: Value) -> Value:
    return apply_ufunc(f, ufunc, *operands)


def _with_numbers(function: Callable[..., Any], f: Flow, *operands: Value) -> Value:
    if len(operands) != (1 if function is abs else 2):
        raise GraphBreak("it has arguments that are not compiled")
    return apply_operator(f, function, *operands)


_LIBM = "exp expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc"
_LAPACK: dict[str, Any] = {
    "inv": np.linalg.inv,
    "solve": np.linalg.solve,
    "det": np.linalg.det,
    "cholesky_lo": np.linalg.cholesky,
}
_BOXED = {
    math: "gamma lgamma hypot gcd lcm isqrt comb perm factorial ldexp frexp modf degrees radians copysign isclose",
    cmath: "exp log sqrt sin cos phase polar rect",
    np: """arange argsort around array_equal allclose bincount column_stack concatenate convolve count_nonzero
        correlate cumprod cumsum diff digitize einsum flatnonzero hstack interp isclose isin kron linspace median
        nancumsum nansum percentile polyval ptp quantile repeat roll round searchsorted sort stack std tensordot tile
        trace trapezoid tril triu unique var vstack""",
    np.fft: "fft ifft rfft irfft fft2 ifft2 fftshift",
    np.linalg: "eigvalsh pinv",
}
"""Functions with no effects, which a loop calls through Python. They get read-only arrays, so `out=` exits."""

METHODS: dict[str, Rule] = {
    **{
        name: _or_boxed(partial(reductions.reduced, rule), getattr(np.ndarray, name))
        for name, rule in reductions.REDUCERS.items()
    },
    **{
        name: partial(_boxed, getattr(np.ndarray, name))
        for name in ["argsort", "cumsum", "flatten", "round", "std", "trace", "var"]
    },
    "copy": lambda f, array, /: creation.copy(f, array),
    "astype": lambda f, array, dtype, /: creation.copy(f, array, creation.dtype_of(dtype)),
    "dot": reductions.dot,
    "fill": _fill,
    "clip": _clip,
    "ravel": views.raveled,
    "reshape": views.reshaped,
    "transpose": views.transposed,
}

FUNCTIONS: dict[Any, Rule] = {
    **{
        getattr(module, name): partial(_boxed, getattr(module, name))
        for module in _BOXED
        for name in _BOXED[module].split()
    },
    **{kind: partial(_scalar, kind) for kind in SCALARS - {int, bool, complex}},
    int: partial(_whole, "trunc"),
    bool: lambda f, number, /: Number(bool, truth_of(f, _real(number))),
    complex: _or_boxed(_complex, complex),
    round: _or_boxed(partial(_rounded, "rint"), round),
    min: partial(_extreme, operator.lt),
    max: partial(_extreme, operator.gt),
    abs: partial(_with_numbers, abs),
    pow: _or_boxed(partial(_with_numbers, operator.pow), pow),
    divmod: _divmod,
    range: _range,
    enumerate: _enumerate,
    reversed: _reversed,
    zip: lambda f, *iterables: Composite(zip, tuple(map(f.settled, iterables))),
    **{getattr(math, name): _or_boxed(partial(_from_libm, name, 1), getattr(math, name)) for name in _LIBM.split()},
    **{getattr(math, name): partial(_from_libm, name, 2) for name in ("atan2", "pow", "fmod")},
    **{
        getattr(math, name): _or_boxed(partial(_rounded, name), getattr(math, name))
        for name in ("floor", "ceil", "trunc")
    },
    math.sqrt: _sqrt,
    math.fabs: _of_float(float, lambda x: x.intrinsic("fabs")),
    math.isnan: _of_float(bool, lambda x: x.differs(x)),
    math.isinf: _of_float(bool, lambda x: x.intrinsic("fabs").equals(np.inf)),
    math.isfinite: _of_float(bool, is_finite),
    **{
        getattr(np, name): _or_boxed(partial(reductions.reduced, rule), getattr(np, name))
        for name, rule in reductions.REDUCERS.items()
    },
    **{getattr(np, name): partial(creation.uniform, n) for name, n in (("empty", None), ("zeros", 0), ("ones", 1))},
    **{
        getattr(np, f"{name}_like"): partial(creation.uniform_like, n)
        for name, n in (("empty", None), ("zeros", 0), ("ones", 1))
    },
    np.flip: views.flipped,
    np.transpose: views.transposed,
    np.ravel: views.raveled,
    np.reshape: lambda f, array, shape, /: views.reshaped(f, array, shape),
    np.outer: _or_boxed(partial(outer, np.multiply), np.outer),
    np.full: creation.full,
    np.array: creation.array,
    np.asarray: creation.as_array,
    np.copy: METHODS["copy"],
    np.where: lambda f, condition, first, second, /: where(f, condition, first, second),
    np.clip: _or_boxed(_clip, np.clip),
    np.cross: _cross,
    np.dot: _or_boxed(reductions.dot, np.dot),
    np.matmul: lambda f, first, second, /: reductions.matmul(f, first, second),
    np.vdot: _or_boxed(partial(_inner, True), np.vdot),
    np.inner: _or_boxed(partial(_inner, False), np.inner),
    **{function: _or_boxed(partial(by_lapack, name), function) for name, function in _LAPACK.items()},
    np.eye: _or_boxed(creation.identity, np.eye),
    np.identity: _or_boxed(creation.identity, np.identity),
    np.linalg.norm: _or_boxed(_norm, np.linalg.norm),
}
_BY_IDENTITY = {id(function): rule for function, rule in FUNCTIONS.items()}


def rule_for(function: Any) -> Rule | None:
    """It hashes none of the user's objects."""
    return _BY_IDENTITY.get(id(function)) or (partial(_ufunc, function) if type(function) is np.ufunc else None)
