"""Arrays in memory: buffers, loops over elements, and computing a lazy expression."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from fuser_magic.backends.cpu.builder import BOOL, INDEX, DType, Register
from fuser_magic.backends.cpu.pointers import Pointer
from fuser_magic.frontend.loops.function import MEMORY, SCRATCH, Cause, LoopFunction
from fuser_magic.frontend.loops.threads import in_parallel
from fuser_magic.frontend.loops.values import (
    BUFFER,
    HEADER_BYTES,
    MOST_AXES,
    BufferHeader,
    Extent,
    Lazy,
    Number,
    Shaped,
    Strided,
)
from fuser_magic.frontend.trace.breaks import GraphBreak

TOO_LARGE = "its arrays are large enough for threaded kernels"
SHAPES_VARY = "shapes vary"  # a fact: the length of a slice depends on the iteration
NOT_FINITE = "a result is infinite or NaN"
_LARGE, _MOST_ELEMENTS = 1 << 14, 1 << 18  # as expected when compiling, and as found when running
_MOST_IF_SHAPES_VARY, LARGE_FOR_ONE_THREAD = 1 << 21, _LARGE
_LONGEST_UNROLLED, _MOST_UNROLLED = 5, 16
_WORK_OF_A_CALL = 20
WORK_OF_A_SLOW_ELEMENT = 16  # such as a draw or a tangent
_REFERENCES, _CAPACITY, _FOLLOWING, _RANK = range(len(BufferHeader._fields))

Visit = Callable[[Sequence[Extent], int], object]


def product(extents: Sequence[Extent]) -> Extent:
    return functools.reduce(operator.mul, extents, 1)


def is_one(extent: Extent) -> bool:
    return type(extent) is int and extent == 1


def in_registers(dtype: DType, lanes: int = 1) -> tuple[DType, int]:
    return (np.dtype(f"f{dtype.itemsize // 2}"), 2) if dtype.kind == "c" else (dtype, lanes)


def load(f: LoopFunction, address: Register, dtype: DType, lanes: int = 1) -> Register:
    model = f.constant(0, *in_registers(np.dtype(np.uint8) if dtype == BOOL else dtype, lanes))
    pointer = f.assign(f"inttoptr {address} to {model.type}*")
    loaded = f.value(f"load {model.type}, {model.type}* {pointer}, align 1", model.dtype, model.lanes)
    return loaded.differs(0) if dtype == BOOL else loaded


def store(f: LoopFunction, address: Register, value: Register) -> None:
    f.write(address, value.convert(np.uint8) if value.dtype == BOOL else value)


def checked(f: LoopFunction, number: Number) -> Number:
    if not number.is_unchecked:
        return number
    f.exit_if(~(number.register.intrinsic("fabs") < np.inf), NOT_FINITE, Cause.NOT_FINITE)
    return replace(number, is_unchecked=False)


def address_of(array: Strided, indices: Sequence[Extent]) -> Register:
    address = array.data
    for index, stride in zip(indices, array.strides):
        if type(index) is not int or index:
            address = address + index * stride
    return address


def element_of(f: LoopFunction, array: Strided | Lazy, indices: Sequence[Extent], lanes: int = 1) -> Number:
    """The indices are those of a shape that the array broadcasts to."""
    own = [0 if is_one(n) else index for n, index in zip(array.shape, indices[len(indices) - len(array.shape) :])]
    if lanes > 1 and (not own or is_one(array.shape[-1])):
        scalar = element_of(f, array, indices)
        return replace(scalar, register=scalar.register.splat(lanes))
    if isinstance(array, Lazy):
        return array.element(own, lanes)
    address = address_of(array, own)
    if lanes == 1 or is_contiguous_along_rows(array):
        return Number(array.dtype.type, load(f, address, array.dtype, lanes))
    each = [load(f, address + array.strides[-1] * lane, array.dtype) for lane in range(lanes)]
    return Number(array.dtype.type, f.vector_of(each))


def is_contiguous_along_rows(array: Strided) -> bool:
    return type(stride := array.strides[-1]) is int and stride == array.dtype.itemsize


def is_dense(f: LoopFunction, shape: Sequence[Extent], strides: Sequence[Extent], itemsize: int) -> Register:
    """NumPy's test for C order with no gaps."""
    holds = f.constant(True, BOOL)
    for axis, (extent, stride) in enumerate(zip(shape, strides)):
        holds &= f.word(extent).equals(1) | f.word(stride).equals(product(shape[axis + 1 :]) * itemsize)
    return holds


def for_each(
    f: LoopFunction, shape: Sequence[Extent], visit: Visit, lanes: int = 1, shared: Register | None = None
) -> None:
    """Loops over the shape in C order. Short axes are unrolled, and the last is vectorised with a scalar tail.

    Threads divide the first axis, if there is a count of elements to be `shared` among them.
    """

    def nest(indices: list[Extent]) -> None:
        if len(indices) == len(shape):
            visit(indices, 1)
            return
        extent, size = shape[len(indices)], product([*map(_or_large, shape[len(indices) :])])
        if type(extent) is int and (extent <= 1 or (extent <= _LONGEST_UNROLLED and size <= _MOST_UNROLLED)):
            for index in range(extent):
                nest([*indices, index])
        elif shared is not None and not any(isinstance(index, Register) for index in indices):
            in_parallel(f, f.word(extent), shared, functools.partial(counted, indices))
        else:
            counted(indices, None, f.word(extent))

    def counted(indices: list[Extent], start: Register | None, stop: Register) -> None:
        if lanes > 1 and len(indices) == len(shape) - 1:
            vectors = (stop if start is None else stop - start) >> lanes.bit_length() - 1
            with f.count(f.word(0), vectors) as vector:
                visit([*indices, vector * lanes if start is None else start + vector * lanes], lanes)
            start = vectors * lanes if start is None else start + vectors * lanes
        with f.count(f.word(0) if start is None else start, stop) as counter:
            nest([*indices, counter])

    nest([])


def _or_large(extent: Extent) -> int:
    return extent if isinstance(extent, int) else _LARGE


def most_elements(f: LoopFunction) -> int:
    """For an operation that threads can share. A region would do better, but only for shapes that stay the same."""
    return _MOST_IF_SHAPES_VARY if f.facts.knows(SHAPES_VARY) else _LARGE


def charge(f: LoopFunction, array: Shaped, largest: float = _LARGE) -> None:
    """Counts one array operation, and refuses one that a region would do better."""
    f.work, f.largest = f.work + _WORK_OF_A_CALL, max(f.largest, array.typical_size)
    f.headroom = min(f.headroom, largest / max(array.typical_size, 1))
    if array.typical_size > largest:
        raise GraphBreak(TOO_LARGE)


def spend(f: LoopFunction, elements: Extent) -> None:
    """Brings the next poll nearer, by the time that so many elements take."""
    if isinstance(elements, Register) or elements > _MOST_UNROLLED:
        f.spent.set(f.spent.get() + (elements >> 2))


def allocate(f: LoopFunction, like: Shaped, is_scratch: bool = False) -> Strided:
    """In C order. Each place in the code has a list of buffers, and reuses the first that no variable refers to.

    All scratch shares one list, so it lasts only until the next.
    """
    most = max(_MOST_ELEMENTS, 4 * most_elements(f))
    if len(like.shape) > MOST_AXES or like.typical_size > most:
        raise GraphBreak(TOO_LARGE)
    size = product(like.shape)
    inner_sizes = (product(like.shape[axis:]) for axis in range(1, len(like.shape) - 1))  # so that none can wrap
    for extent in (*like.shape, *inner_sizes, size):
        if isinstance(extent, Register):
            f.exit_if(extent.view(np.uint64) > most, TOO_LARGE, Cause.UNSUPPORTED)
        elif extent > most:
            raise GraphBreak(TOO_LARGE)
    spend(f, size)
    site, nbytes = f.address_in_state(SCRATCH if is_scratch else f.new_words(1)), f.word(size * like.dtype.itemsize)
    owner = f.call_outlined("free_buffer", _free_buffer, [site, nbytes])
    found = f.variable(owner)
    with f.when(owner.equals(0), rare=True):
        operands = [site, nbytes, f.address_in_state(MEMORY), f.external_function("malloc")]
        found.set(f.call_outlined("new_buffer", _new_buffer, operands))
        f.exit_if(found.get().equals(0), "there is no memory")
    strides = tuple(product(like.shape[axis + 1 :]) * like.dtype.itemsize for axis in range(len(like.shape)))
    owner = found.get()
    array = Strided(like.dtype, like.shape, like.hints, owner + HEADER_BYTES, strides, owner, 0, origin=BUFFER)
    return described(f, array)


def described(f: LoopFunction, array: Strided) -> Strided:
    """Writes a buffer's shape in its header, from which Python makes the array that owns it."""
    for place, word in enumerate((len(array.shape), *array.shape), _RANK):
        (Pointer.at(array.owner) + place).store(f.word(word))
    return array


def _free_buffer(parameters: list[Register]) -> Register:
    (site, nbytes), f = parameters, parameters[0].function
    buffer = f.variable(Pointer.at(site).load())
    with f.loop_while(lambda: buffer.get().differs(0)):
        header = Pointer.at(buffer.get())
        with f.when((header + _REFERENCES).load().equals(0) & ((header + _CAPACITY).load() >= nbytes)):
            f.emit(f"ret {buffer.get()}")
            f.start_block(f.fresh("returned"))
        buffer.set((header + _FOLLOWING).load())
    return buffer.get()


def _new_buffer(parameters: list[Register]) -> Register:
    """0 if there is no memory. The first word of each block links it into the list that Python frees afterwards."""
    (site, nbytes, blocks, malloc), f = parameters, parameters[0].function
    zero, capacity = f.constant(0, INDEX), 2 * nbytes  # doubling keeps the list short for an array that grows
    callee = f.assign(f"inttoptr {malloc} to i64 (i64)*")
    block, result = f.value(f"call i64 {callee}({capacity + (HEADER_BYTES + 72)})", INDEX), f.variable(zero)
    with f.when(block.differs(0)):
        Pointer.at(block).store(Pointer.at(blocks).load())
        Pointer.at(blocks).store(block)
        header = Pointer.at(address := (block + 71) & -64)
        for place, word in enumerate((zero, capacity, Pointer.at(site).load())):
            (header + place).store(word)
        Pointer.at(site).store(address)
        result.set(address)
    return result.get()


def lanes_for(f: LoopFunction, array: Strided | Lazy) -> int:
    is_scalar = array.dtype.kind == "c" or (isinstance(array, Lazy) and not array.vectorises)
    return 1 if is_scalar else f.target.vector_bytes // max(array.dtype.itemsize, 4)


def computed(f: LoopFunction, array: Strided | Lazy, is_scratch: bool = False) -> Strided:
    """A new array in C order."""
    result = allocate(f, array, is_scratch)

    def compute(indices: Sequence[Extent], lanes: int) -> None:
        store(f, address_of(result, indices), checked(f, element_of(f, array, indices, lanes)).register)

    is_large = array.typical_size > LARGE_FOR_ONE_THREAD
    for_each(f, array.shape, compute, lanes_for(f, array), f.word(product(array.shape)) if is_large else None)
    return result


def in_memory(f: LoopFunction, array: Strided | Lazy) -> Strided:
    """The array as NumPy would have made it."""
    if isinstance(array, Strided):
        return array
    require_c_order(f, array)
    return computed(f, array)


def leaves_of(*values: object) -> list[Strided]:
    nested = (value.leaves if isinstance(value, Lazy) else [value] for value in values if isinstance(value, Shaped))
    return [leaf for leaves in nested for leaf in leaves]  # type: ignore[misc]


def require_c_order(f: LoopFunction, *arrays: Strided | Lazy) -> None:
    """NumPy lays a result out as its operands are, and a buffer is always in C order."""
    for leaf in leaves_of(*arrays):
        strides = [stride for stride, extent in zip(leaf.strides, leaf.shape) if not is_one(extent)]
        for outer, inner in zip(map(f.word, strides), map(f.word, strides[1:])):
            is_swapped = (outer < 0).select(-outer, outer) < (inner < 0).select(-inner, inner)
            f.exit_if(is_swapped, "its result would not be in C order", Cause.UNSUPPORTED)
