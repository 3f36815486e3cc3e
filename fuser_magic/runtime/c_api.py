"""The addresses and object layouts by which generated code calls CPython, NumPy and the C library."""

from __future__ import annotations

import ctypes
import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fuser_magic import platforms

HEADER = object.__basicsize__  # the bytes of `PyObject`, after which each type's own fields begin
TYPE = HEADER - 8
TUPLE_ITEMS = tuple.__basicsize__
BYTES_DATA = bytes.__basicsize__ - 1
LIST_ITEMS = HEADER + 8
ARRAY_DATA, ARRAY_RANK, ARRAY_SHAPE, ARRAY_STRIDES, _, ARRAY_DTYPE, ARRAY_FLAGS = range(HEADER, HEADER + 56, 8)
C_CONTIGUOUS, WRITEABLE = 0x1, 0x400  # among an array's flags

CLOCK = "PyTime_PerfCounterRaw" if sys.version_info >= (3, 13) else "_PyTime_GetPerfCounter"
DRIVER_FUNCTIONS = (
    *("PyThread_start_new_thread", "PyThread_allocate_lock", "PyThread_acquire_lock_timed", "PyThread_release_lock"),
    *("PyEval_SaveThread", "PyEval_RestoreThread", "PyErr_CheckSignals", CLOCK),
    *("PyErr_Occurred", "PyLong_FromUnsignedLongLong"),
)
_NUMPY = {
    "PyArray_Scalar": ("_ARRAY_API", 60),
    "PyArray_NewCopy": ("_ARRAY_API", 85),
    "PyArray_NewFromDescr": ("_ARRAY_API", 94),
    "PyArray_SetBaseObject": ("_ARRAY_API", 282),
    "PyDataMem_SetHandler": ("_ARRAY_API", 304),
    "PyUFunc_getfperr": ("_UFUNC_API", 28),
}
_ONE_ARGUMENT = 0x8  # METH_O
_WORD, _OBJECT = ctypes.c_ssize_t, ctypes.py_object


def word_at(address: int) -> int:
    return _WORD.from_address(address).value


DIGIT = HEADER + 8  # an int's first, of 32 bits
SHARED_INTS_END, ONE_DIGIT_END = 1025, 1 << 30  # CPython may keep one object for each int below the first


@functools.cache
def one_digit_tag() -> int | None:
    """The word that follows the header of each positive int with one digit, or None if ints have another layout."""
    samples = [int(str(number)) for number in (SHARED_INTS_END, ONE_DIGIT_END - 1)]  # constants may be immortal
    tag, *others = (word_at(id(sample) + HEADER) for sample in samples)
    has_digits = all(ctypes.c_uint32.from_address(id(sample) + DIGIT).value == sample for sample in samples)
    return tag if has_digits and others == [tag] else None


def word_format(dtype: np.dtype[Any]) -> str:
    """For `struct`: a scalar in the low bytes of a word."""
    return {"i": "q", "u": "Q"}.get(dtype.kind) or dtype.char + "x" * (8 - dtype.itemsize)


def object_at(address: int) -> Any:
    return ctypes.cast(address, _OBJECT).value


def type_of_unknown_layout() -> type | None:
    """Compares the offsets above with sample objects. It follows a pointer only once the fields beside it are right."""
    number, array = 2.5, np.zeros((3, 5))
    items, pair, text = [number] * 2, (None, number), b"a sample"

    def field(sample: object, offset: int, kind: Any = _WORD) -> Any:
        return kind.from_address(id(sample) + offset).value

    is_known = {
        float: field(number, TYPE) == id(float) and field(number, HEADER, ctypes.c_double) == number,
        tuple: field(pair, HEADER) == 2 and field(pair, TUPLE_ITEMS + 8) == id(number),
        bytes: field(text, BYTES_DATA, ctypes.c_char * len(text)) == text,
        list: field(items, HEADER) == field(items, LIST_ITEMS + 8) == 2
        and word_at(field(items, LIST_ITEMS)) == id(number),
        np.ndarray: (field(array, ARRAY_DATA), field(array, ARRAY_DTYPE)) == (array.ctypes.data, id(array.dtype))
        and (field(array, ARRAY_RANK, ctypes.c_int), field(array, ARRAY_FLAGS, ctypes.c_int)) == (2, array.flags.num)
        and (word_at(field(array, ARRAY_SHAPE)), word_at(field(array, ARRAY_STRIDES))) == (3, 40),
    }
    return next((kind for kind, holds in is_known.items() if not holds), None)


@functools.cache
def address_of(name: str) -> int:
    """Of a function of CPython, of NumPy or its distributions, or of the C library. 0 if this build hides it."""
    if name in _NUMPY:
        table, place = _NUMPY[name]
        capsule = getattr(importlib.import_module("numpy._core._multiarray_umath"), table)
        pointer_in = ctypes.PYFUNCTYPE(_WORD, _OBJECT, ctypes.c_char_p)(address_of("PyCapsule_GetPointer"))
        return word_at(pointer_in(capsule, None) + 8 * place)
    if name.startswith(("Py", "_Py")):
        library: ctypes.CDLL = ctypes.pythonapi
    elif name.startswith("random_"):
        library = ctypes.CDLL(importlib.import_module("numpy.random._generator").__file__)
    else:
        return platforms.c_function(name)
    return ctypes.cast(getattr(library, name, 0), ctypes.c_void_p).value or 0


def builtin_function(name: bytes, address: int) -> Callable[[Any], Any]:
    """Of a C function `(self, argument)`. Its `PyMethodDef` is never freed."""
    definition = (_WORD * 4)(id(name) + BYTES_DATA, address, _ONE_ARGUMENT, 0)
    ctypes.pythonapi.Py_IncRef(_OBJECT((definition, name)))
    create = ctypes.PYFUNCTYPE(_OBJECT, *[ctypes.c_void_p] * 3)(address_of("PyCFunction_NewEx"))
    function: Callable[[Any], Any] = create(definition, None, None)
    return function


class InnerLoop(NamedTuple):
    """A ufunc's loop for some dtypes: `function(pointers, extents, strides, data)`."""

    function: int
    data: int


def inner_loop(ufunc: np.ufunc, dtypes: Sequence[np.dtype[Any]]) -> InnerLoop | None:
    codes = "".join(dtype.char for dtype in dtypes)
    functions, data = word_at(id(ufunc) + HEADER + 16), word_at(id(ufunc) + HEADER + 24)
    if (signature := f"{codes[: ufunc.nin]}->{codes[ufunc.nin :]}") not in ufunc.types or not functions:
        return None
    offset = 8 * ufunc.types.index(signature)
    return InnerLoop(found, word_at(data + offset) if data else 0) if (found := word_at(functions + offset)) else None


def view_of(base: np.ndarray[Any, Any], address: int, shape: Sequence[int], strides: Sequence[int]) -> Any:
    """What slicing `base` would give."""
    create, set_base = _view_functions()
    words, flags = _WORD * len(shape), base.flags.num & WRITEABLE
    for stolen in base.dtype, base:
        ctypes.pythonapi.Py_IncRef(_OBJECT(stolen))
    view = create(np.ndarray, base.dtype, len(shape), words(*shape), words(*strides), address, flags, None)
    set_base(view, base)
    return view


@functools.cache
def _view_functions() -> tuple[Any, Any]:
    integer, pointer = ctypes.c_int, ctypes.c_void_p
    create = ctypes.PYFUNCTYPE(_OBJECT, _OBJECT, _OBJECT, integer, pointer, pointer, pointer, integer, pointer)
    set_base = ctypes.PYFUNCTYPE(integer, _OBJECT, _OBJECT)
    return create(address_of("PyArray_NewFromDescr")), set_base(address_of("PyArray_SetBaseObject"))
