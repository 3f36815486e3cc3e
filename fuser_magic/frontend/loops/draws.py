"""Random draws, by NumPy's own C functions on the generator's own state, so the stream is NumPy's."""

from __future__ import annotations

import ctypes
import functools
import random
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from fuser_magic.backends.cpu.builder import Register
from fuser_magic.frontend.loops.arithmetic import as_index, constant, is_finite, with_overflow
from fuser_magic.frontend.loops.creation import as_array, shaped
from fuser_magic.frontend.loops.flow import Flow
from fuser_magic.frontend.loops.function import MEMMOVE
from fuser_magic.frontend.loops.indexing import get_item
from fuser_magic.frontend.loops.memory import (
    WORK_OF_A_SLOW_ELEMENT,
    address_of,
    allocate,
    charge,
    for_each,
    product,
    store,
)
from fuser_magic.frontend.loops.scalars import FLOAT, as_float
from fuser_magic.frontend.loops.values import Composite, Extent, Number, tuple_of
from fuser_magic.frontend.ops.draws import polar_method_rounds_each_step
from fuser_magic.frontend.trace.breaks import GraphBreak
from fuser_magic.frontend.trace.values import Value
from fuser_magic.runtime import c_api

_TWISTER_BYTES = 624 * 4
_INVALID = "a parameter of a distribution is out of range"
_LARGEST_DRAW = 2048  # beyond it, a region can draw on several threads


class Stream(NamedTuple):
    """A source of random bits. `state` is the address of its C struct."""

    kind: type
    owner: Register  # the address of the Python object that draws
    bit_generator: Register  # of NumPy's `bitgen_t`
    state: Register


def addresses_of(source: Any) -> tuple[int, int]:
    return source.ctypes.bit_generator.value, source.ctypes.state_address


@contextmanager
def _undoable(f: Flow, stream: Stream, more: Sequence[tuple[Register, int]] = ()) -> Iterator[None]:
    """Logs what the enclosed draws change. A Mersenne Twister's table is logged only when it has been renewed."""
    f.is_beyond_regions, f.work = True, f.work + 15
    is_twister = stream.kind in (np.random.MT19937, random.Random)
    if f.is_logging and is_twister:
        f.reserve_log(_TWISTER_BYTES // 8)
    if not f.has_effect():
        yield
        return
    if not is_twister:
        for address, size in (stream.state + 8, 8), (f.read(stream.state), 16):
            f.log_bytes(address, size)
        yield
        return
    is_pythons = stream.kind is random.Random
    table, position = (stream.state + 4, stream.state) if is_pythons else (stream.state, stream.state + _TWISTER_BYTES)
    for address, size in (position, 4), *more:
        f.log_bytes(address, size)
    copy = f.address_in_state(f.new_words(_TWISTER_BYTES // 8))
    with f.when(f.read(copy).differs(f.read(table)), rare=True):
        f.call_c(MEMMOVE, copy, table, _TWISTER_BYTES)
    yield
    with f.when(f.read(copy).differs(f.read(table)), rare=True), f.count(f.word(0), _TWISTER_BYTES // 8) as word:
        f.log(table + word * 8, f.read(copy + word * 8), 8)


def _drawn(
    f: Flow,
    stream: Stream,
    kind: type,
    size: Value,
    draw: Callable[[], Register],
    more: Any = (),
    draw_many: Callable[[Register, Extent], object] | None = None,
) -> Value:
    """`draw_many` takes an address and a count."""
    if size is None:
        with _undoable(f, stream, more):
            register = draw()
        return Number(kind, register)
    charge(f, like := shaped(f, size, np.dtype(kind)), _LARGEST_DRAW)
    result, was_beyond = allocate(f, like), f.is_beyond_regions
    f.hasten_poll(product(result.shape) * WORK_OF_A_SLOW_ELEMENT)

    def fill(indices: Sequence[Extent], _: int) -> None:
        store(f, address_of(result, indices), draw())

    with _undoable(f, stream, more):
        if draw_many:
            draw_many(result.data, product(result.shape))
        else:
            for_each(f, [*map(f.word, result.shape)], fill)
    f.is_beyond_regions = was_beyond or kind is not float or stream.kind is not np.random.PCG64
    return result


def _real(f: Flow, parameter: Value, is_positive: bool = False) -> Register:
    if type(parameter) is float:  # a default
        return f.constant(parameter, FLOAT)
    if not isinstance(parameter, Number):
        raise GraphBreak("a parameter of a distribution is not a number")
    value = as_float(f, parameter)
    f.exit_if(~((value > 0) & (value < 1e18) if is_positive else is_finite(value)), _INVALID)
    return value


def _distribution(name: str, kind: type = float, **defaults: float | None) -> Callable[..., Value]:
    """All of its parameters but `loc` and `mean` must be positive."""

    def draw(f: Flow, stream: Stream, *args: Value, **kwargs: Value) -> Value:
        names = [*defaults, "size"]
        given = {key: constant(f, value) for key, value in defaults.items() if value is not None}
        given |= dict(zip(names, args)) | kwargs
        if len(args) > len(names) or not kwargs.keys() <= {*names[len(args) :]} or not given.keys() >= defaults.keys():
            raise GraphBreak("it has arguments that are not compiled")
        parameters = [_real(f, given[key], key not in ("loc", "mean")) for key in defaults]
        call = functools.partial(f.call_c, f"random_{name}", stream.bit_generator, *parameters, result=np.dtype(kind))
        return _drawn(f, stream, kind, given.get("size"), call)

    return draw


def _uniform(f: Flow, stream: Stream, low: Value = 0.0, high: Value = 1.0, size: Value = None) -> Value:
    start = _real(f, low)
    width = _real(f, Number(float, _real(f, high) - start), is_positive=True)
    call = functools.partial(f.call_c, "random_uniform", stream.bit_generator, start, width, result=FLOAT)
    return _drawn(f, stream, float, size, call)


def _integers(is_legacy: bool, f: Flow, stream: Stream, low: Value, high: Value = None, size: Value = None) -> Value:
    start, stop = (as_index(f, bound).register for bound in ((constant(f, 0), low) if high is None else (low, high)))
    f.exit_if(start >= stop, _INVALID)
    dtype = np.dtype("long" if is_legacy else np.int64)  # C's `long` has 32 bits on Windows, with the same stream
    if dtype.itemsize < 8:
        f.exit_if((start < -(2**31)) | (stop > 2**31), _INVALID)
    widest = with_overflow("sub", stop, start) - 1

    def draw_many(address: Register, count: Extent) -> None:
        f.call_c("random_bounded_uint64_fill", stream.bit_generator, start, widest, count, is_legacy, address)

    def draw() -> Register:
        draw_many(out := f.on_stack([0]), 1)
        return f.read(out) if size is None else f.read(out).convert(dtype)

    kind = int if is_legacy and size is None else dtype.type
    return _drawn(f, stream, kind, size, draw, draw_many=draw_many if dtype.itemsize == 8 else None)


def _choice(is_legacy: bool, f: Flow, stream: Stream, a: Value, size: Value = None) -> Value:
    """With equal chances, NumPy draws an index."""
    if isinstance(a, Number):
        index = _integers(is_legacy, f, stream, a, size=size)
        return Number(int, index.register) if size is None else index
    items = f.settled(as_array(f, a))
    if len(items.shape) != 1:
        raise GraphBreak("`choice` is compiled for a count or a vector")
    return get_item(f, items, _integers(is_legacy, f, stream, Number(int, f.word(items.shape[0])), size=size))


@functools.cache
def _offset_of_cached_normal() -> int:
    """The polar method makes normals in pairs, and `RandomState` keeps the second in a field with no public name."""
    (sample := np.random.RandomState(0)).standard_normal()
    fields = ctypes.string_at(id(sample), type(sample).__basicsize__)
    if (offset := fields.find(struct.pack("d", sample.get_state(legacy=False)["gauss"]))) < 0:
        raise GraphBreak("this build of NumPy keeps its generator's state elsewhere")
    return offset


def _legacy_normal(f: Flow, stream: Stream, loc: Value = 0.0, scale: Value = 1.0, size: Value = None) -> Value:
    if not polar_method_rounds_each_step():
        raise GraphBreak("NumPy's compiler has fused the arithmetic of this distribution")
    kept = stream.owner + _offset_of_cached_normal()
    mean, deviation = _real(f, loc), _real(f, scale, is_positive=True)

    def pair() -> None:
        x, y, square = (f.variable(f.constant(0, FLOAT)) for _ in range(3))
        with f.loop_while(lambda: (square.get() >= 1) | square.get().equals(0)):
            for each in x, y:
                each.set(f.call_c("random_standard_uniform", stream.bit_generator, result=FLOAT) * 2 - 1)
            square.set(x.get() * x.get() + y.get() * y.get())
        factor = (f.call_c("log", square.get(), result=FLOAT) * -2 / square.get()).intrinsic("sqrt")
        f.write(kept, factor * x.get())
        result.set(factor * y.get())

    def draw() -> Register:
        has_one = f.read(kept, -8, np.int32).differs(0)
        result.set(f.read(kept, 0, FLOAT))
        f.write(kept - 8, (~has_one).convert(np.int32))
        f.either(has_one, lambda: f.write(kept, f.constant(0, FLOAT)), pair)
        return result.get() if type(loc) is type(scale) is float else mean + deviation * result.get()

    result = f.variable(f.constant(0, FLOAT))
    return _drawn(f, stream, float, size, draw, [(kept - 8, 16)])


def _standard_normal(f: Flow, stream: Stream, size: Value = None) -> Value:
    return _legacy_normal(f, stream, size=size)


def _with_extents(draw: Callable[..., Value]) -> Callable[..., Value]:
    return lambda f, stream, *extents: draw(f, stream, size=Composite(tuple_of, extents) if extents else None)


def _python_random(f: Flow, stream: Stream) -> Value:
    """Python's own generator has no C function to call, but its method is quick."""
    with _undoable(f, stream):
        result = f.call_c("PyObject_CallOneArg", f.pointer_to(random.Random.random), stream.owner)
    f.exit_if(result.equals(0), "there is no memory")
    value = f.read(result, c_api.HEADER, FLOAT)
    f.call_c("Py_DecRef", result, is_void=True)
    return Number(float, value)


_RANDOM = _distribution("standard_uniform")
DRAWS: dict[type, dict[str, Callable[..., Value]]] = {
    np.random.Generator: {
        "random": _RANDOM,
        "uniform": _uniform,
        "integers": functools.partial(_integers, False),
        "choice": functools.partial(_choice, False),
        "poisson": _distribution("poisson", int, lam=1.0),
        "exponential": _distribution("exponential", scale=1.0),
        "gamma": _distribution("gamma", shape=None, scale=1.0),
        "beta": _distribution("beta", a=None, b=None),
        "lognormal": _distribution("lognormal", mean=0.0, sigma=1.0),
        **{name: _distribution(name, loc=0.0, scale=1.0) for name in ("normal", "laplace", "logistic", "gumbel")},
        **{name: _distribution(name, df=None) for name in ("chisquare", "standard_t")},
        **{name: _distribution(name) for name in ("standard_normal", "standard_exponential", "standard_cauchy")},
    },
    np.random.RandomState: {
        **dict.fromkeys(("random", "random_sample"), _RANDOM),
        "rand": _with_extents(_RANDOM),
        "uniform": _uniform,
        "randint": functools.partial(_integers, True),
        "choice": functools.partial(_choice, True),
        "normal": _legacy_normal,
        "standard_normal": _standard_normal,
        "randn": _with_extents(_standard_normal),
    },
    random.Random: {"random": _python_random},
}
BIT_GENERATORS: dict[type, tuple[type, ...]] = {
    np.random.Generator: (np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937),
    np.random.RandomState: (np.random.MT19937,),
}
