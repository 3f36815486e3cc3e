"""Python's own functions: those that the plan may call on plain values, and those that loop over a sequence."""

from __future__ import annotations

import cmath
import math
import operator
from typing import Any

import numpy as np

from fuser_magic.frontend.trace.breaks import GraphBreak, expecting_errors
from fuser_magic.frontend.trace.classes import NUMBERS, Opaque, is_immutable, shows_its_class
from fuser_magic.frontend.trace.table import PURE, operation
from fuser_magic.frontend.trace.trace import Trace
from fuser_magic.frontend.trace.values import Array, Guarded, Iteration, Symbolic, Value, kind_of
from fuser_magic.program.ir import Call

PURE.update(NUMBERS, (min, max, round, pow, range, len, isinstance, operator.not_, operator.index, np.dtype))
PURE.update(
    function
    for module in (math, cmath)
    for name, function in vars(module).items()
    if name[0] != "_" and callable(function)
)


@operation("", len)
def length(t: Trace, sequence: Value, /) -> Value:
    if isinstance(sequence, Array) and sequence.ndim:
        return t.guards.fixed(sequence.shape[0])
    if not isinstance(sequence, tuple | list):
        raise GraphBreak("it takes the length of something that is not an array, a tuple or a list")
    return len(sequence)


@operation("", isinstance)
def is_instance(t: Trace, value: Value, kinds: Any, /) -> bool:
    if not all(type(kind) is type for kind in (kinds if isinstance(kinds, tuple) else [kinds])):
        raise GraphBreak("the class decides for itself what its instances are")
    if isinstance(value, Array) and not value.as_python:
        return issubclass(value.dtype.type if value.is_scalar else np.ndarray, kinds)
    if not isinstance(value, Guarded | tuple | list):
        raise GraphBreak("it asks for the type of a value that is not made yet")
    kind = Call(type, (value,)) if isinstance(value, Guarded) and not is_immutable(value.kind) else kind_of(value)
    if kind_of(value) is Opaque or not t.guards.ask(shows_its_class, kind):
        raise GraphBreak("the object decides for itself what its class is")
    return bool(t.guards.ask(issubclass, kind, kinds))


@operation("Reductions", sum)
def total(t: Trace, terms: Value, /, start: Value = 0) -> Value:
    if isinstance(start, tuple | list):
        raise GraphBreak("it joins sequences")
    terms = t.lift(tuple(t.items(terms)))
    count = next((place for place, term in enumerate(terms) if kind_of(term) not in NUMBERS), len(terms))
    if count and kind_of(start) in NUMBERS:  # Python's own sum of floats may be a compensated one
        start, terms = t.guards.call(sum, terms[:count], start), terms[count:]
    for term in terms:
        start = t.apply(operator.add, start, term)
    return start


@operation("", zip)
def zipped(t: Trace, *sequences: Value) -> Value:
    return Iteration(list(zip(*map(t.items, sequences))), t.step)


@operation("", enumerate)
def enumerated(t: Trace, sequence: Value, start: int = 0) -> Value:
    with expecting_errors():
        start = operator.index(start)
    return Iteration(list(enumerate(t.items(sequence), start)), t.step)


@operation("", tuple)
def as_tuple(t: Trace, sequence: Value = (), /) -> Value:
    return sequence if kind_of(sequence) is tuple else tuple(t.items(sequence))


@operation("", list)
def as_list(t: Trace, sequence: Value = (), /) -> Value:
    return t.items(sequence)


@operation("", slice)
def as_slice(t: Trace, first: Value, /, *rest: Value) -> Value:
    if len(rest) > 2 or any(isinstance(part, Symbolic) for part in (first, *rest)):
        raise GraphBreak("a bound of the slice is computed from an array")
    return slice(first, *rest)
