"""Compiles one vector function into a loop over arrays."""

import ctypes
import dataclasses
import functools

import numpy as np

from fuser_magic.backends.cpu import jit
from fuser_magic.backends.cpu.builder import Module, Register, type_name
from fuser_magic.backends.cpu.target import host

INDEX = np.dtype(np.int64)


def _without(*prefixes):
    features = frozenset(name for name in host().features if not name.startswith(prefixes))
    return dataclasses.replace(host(), cpu="generic", features=features)


# The host, and the older processors that it can stand in for.
TARGETS = {"host": host()}
if "avx512f" in host().features:
    TARGETS["avx2"] = _without("avx512", "avx10")
if "avx" in host().features:
    TARGETS["sse2"] = _without("avx", "fma", "f16c", "sse3", "ssse3", "sse4", "vaes", "vpclmul", "xop", "sha512", "sm")


def source(emit, dtypes, lanes, target):
    """The IR of `void loop(count, out, *inputs)`, and the dtype of `out`."""
    module = Module(target)
    inputs = [f"%in{i}" for i in range(len(dtypes))]
    function = module.function(f"void @loop(i64 %count, {', '.join(f'i8* noalias {p}' for p in ['%out', *inputs])})")

    def address(array, dtype, step):
        vector = type_name(dtype, lanes)
        start = function.assign(f"getelementptr i8, i8* {array}, {step * (lanes * dtype.itemsize)}")
        return f"{vector}* {function.assign(f'bitcast i8* {start} to {vector}*')}, align 1"

    def stored(dtype):
        return np.dtype(np.uint8) if dtype.kind == "b" else dtype

    def load(array, dtype, step):
        text = f"load {type_name(stored(dtype), lanes)}, {address(array, stored(dtype), step)}"
        return function.value(text, stored(dtype), lanes).convert(dtype)

    with function.count(function.constant(0, INDEX), Register(function, "%count", INDEX, 1)) as step:
        result = emit(*(load(array, dtype, step) for array, dtype in zip(inputs, dtypes)))
        output = result.convert(stored(result.dtype))
        function.emit(f"store {output}, {address('%out', output.dtype, step)}")
    function.emit("ret void")
    return str(module), result.dtype


@functools.cache
def compiled(emit, dtypes, lanes, target):
    text, dtype = source(emit, dtypes, lanes, target)
    library = jit.Library(jit.object_code(text, target), target)
    loop = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * (len(dtypes) + 1))(library.address("loop"))
    loop.library = library
    return loop, dtype


def apply(emit, *arrays, target="host", lanes=None):
    """`emit` of the equally long 1-d arrays. By default a step fills two registers."""
    lanes = lanes or 2 * TARGETS[target].vector_bytes // max(4, arrays[0].itemsize)
    loop, dtype = compiled(emit, tuple(array.dtype for array in arrays), lanes, TARGETS[target])
    steps = -(-len(arrays[0]) // lanes)
    padded = [np.pad(array, (0, steps * lanes - len(array))) for array in arrays]
    out = np.empty(steps * lanes, dtype)
    loop(steps, out.ctypes.data, *(array.ctypes.data for array in padded))
    return out[: len(arrays[0])]


def assert_identical(actual, expected, *inputs):
    """Bit for bit, except that every NaN is alike."""
    assert actual.dtype == expected.dtype
    bits = f"u{actual.itemsize}"
    wrong = (actual.view(bits) != expected.view(bits)) & ~((actual != actual) & (expected != expected))
    assert not wrong.any(), f"{[x[wrong][:5] for x in inputs]} gave {actual[wrong][:5]}, not {expected[wrong][:5]}"
