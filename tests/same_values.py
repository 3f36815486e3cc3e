"""Compares two graphs of objects by value and by aliasing, and runs none of the user's code to do so.

An object is compared as its nearest built-in base class, and then by its instance dictionary and its slots.
A built-in class that has no rule here is a failure, so that nothing passes unexamined.
"""

import collections
import functools
import gc
import sys
import types
import weakref

import numpy as np
from numpy.lib.array_utils import byte_bounds

from fuser_magic.frontend.source.functions import undecorated

MOST_EPSILONS = 200  # the error allowed in an inexact float, relative to its own size
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_ITERATORS = (
    *(type(iter(empty)) for empty in ([], (), range(0), "", "é", b"", {}, {}.values(), {}.items(), set())),
    *(type(reversed([])), reversed, enumerate, zip, map, filter),
)
_EQUAL_BY_VALUE = bool, int, str, bytes, bytearray, range, set, frozenset, np.dtype, types.NoneType
_IMMUTABLE = (
    *(int, float, complex, str, bytes, range, frozenset, tuple, slice, np.generic, np.dtype),
    *(types.CodeType, types.MappingProxyType, types.MethodType, types.BuiltinMethodType),
)
_CODE_PARTS = "co_qualname co_code co_consts co_names co_varnames co_freevars co_cellvars co_argcount co_flags"
# The attributes that make up each built-in class's state.
_PARTS = {
    object: "",
    types.SimpleNamespace: "",
    types.ModuleType: "",
    slice: "start stop step",
    BaseException: "args __cause__ __context__ __suppress_context__",
    types.CodeType: _CODE_PARTS,
    types.FunctionType: "__qualname__ __code__ __defaults__ __kwdefaults__ __closure__",
    types.CellType: "cell_contents",
    types.MethodType: "__func__ __self__",
    types.BuiltinMethodType: "__qualname__ __self__",
    types.MemberDescriptorType: "__name__",
    types.GetSetDescriptorType: "__name__",
    functools.partial: "func args keywords",
    property: "fget fset fdel",
    staticmethod: "__func__",
    classmethod: "__func__",
    type(collections.namedtuple("Pair", "first").first): "__doc__",
}
_CLASS_CACHES = "_abc_impl", "__slotnames__"

# A metaclass can intercept `cls.__mro__` and the like, so these go to `type` directly.
mro_of, class_vars, flags_of, name_of = (
    vars(type)[name].__get__ for name in ("__mro__", "__dict__", "__flags__", "__qualname__")
)


class Unbound:
    """Stands for an empty slot or closure cell."""


def assert_same(want, have, case=None, where="value"):
    """`case` may set `exact`, `atol` and `any_order`, which tests/cells.py describes."""
    comparison = Comparison(case or {})
    comparison.values(want, have, where)
    comparison.shared_memory()


class Comparison:
    def __init__(self, case):
        self.case = case
        self._by_want, self._by_have = {}, {}  # the pairs met so far, kept alive so that their ids stay distinct
        self._arrays = []

    def values(self, want, have, where):
        if want is have:
            return
        kind = type(want)
        if name_of(kind) != name_of(type(have)):
            _fail(want, have, where)
        if not issubclass(kind, _IMMUTABLE) and self._is_known_pair(want, have, where):
            return
        if self._is_library_value(want, have, where):
            return
        self.values(kind, type(have), f"type({where})")
        self._built_in_part(_built_in_base(kind), want, have, where)
        if not issubclass(kind, type):
            self.attributes(_state(want), _state(have), where)

    def attributes(self, want, have, where):
        assert want.keys() == have.keys(), f"{where}: only one side has {sorted(want.keys() ^ have.keys())}"
        for name in (name for name in want if name != "__firstlineno__"):  # the magic takes a line of its own
            self.values(want[name], have[name], f"{where}.{name}")

    def shared_memory(self):
        want, have = (_overlaps([(entry[side], entry[2]) for entry in self._arrays]) for side in (0, 1))
        assert have == want, f"these share memory on one side only: {sorted(want ^ have)}"

    def _is_known_pair(self, want, have, where):
        """Objects must pair off one to one, which checks their aliasing and also ends cycles."""
        entry = want, have, where
        for first in self._by_want.setdefault(id(want), entry), self._by_have.setdefault(id(have), entry):
            assert first[0] is want and first[1] is have, f"{where} is {first[2]} on one side only"
        return first is not entry

    def _items(self, want, have, where):
        if len(want) != len(have):
            pairs = enumerate(zip(want, have))
            start = next((i for i, (a, b) in pairs if _shown(a) != _shown(b)), min(len(want), len(have)))
            _fail(want[start:], have[start:], f"{where}[{start}:]")
        for place, pair in enumerate(zip(want, have)):
            self.values(*pair, f"{where}[{place}]")

    def _built_in_part(self, base, want, have, where):
        def both(part):
            return part(want), part(have)

        if base is types.CodeType:
            want, have = undecorated(want), undecorated(have)
        if base is types.FunctionType and _is_librarys_wrapper(want):
            self.values(want.__qualname__, have.__qualname__, where)  # `__wrapped__` is among its attributes
        elif base in _PARTS or issubclass(base, BaseException):
            for name in _PARTS.get(base, _PARTS[BaseException]).split():
                self.values(_part(base, want, name), _part(base, have, name), f"{where}.{name}")
        elif issubclass(base, _EQUAL_BY_VALUE):
            if base.__eq__(want, have) is not True:
                _fail(want, have, where)
        elif issubclass(base, np.ndarray | np.generic | float | complex):
            self._array(*both(np.asarray), where)
            if base is np.ndarray:
                self._arrays.append((*both(np.asarray), where))
        elif base in (list, tuple, collections.deque):
            self._items(*both(lambda value: list(base.__iter__(value))), where)
            if base is collections.deque:
                self.values(*both(base.maxlen.__get__), f"{where}.maxlen")
        elif issubclass(base, dict | types.MappingProxyType):
            self._items(*both(lambda value: list(base.keys(value))), f"list({where})")
            for key, *pair in zip(base.keys(want), *both(base.values)):
                self.values(*pair, f"{where}[{_shown(key)}]")
            if base is collections.defaultdict:
                self.values(*both(base.default_factory.__get__), f"{where}.default_factory")
        elif base is type:
            self._classes(want, have, where)
        elif base is np.random.Generator:
            self.values(*both(lambda value: value.bit_generator.state), where)
        elif base is np.random.RandomState:
            self.values(*both(base.get_state), where)
        elif base is types.GeneratorType:
            self.attributes(*both(_progress), where)
        elif base in _ITERATORS:
            self.values(*both(base.__reduce__), where)
        elif base is weakref.ref:
            self.values(*both(base.__call__), f"{where}()")
        else:
            raise AssertionError(f"{where}: there is no rule to compare two of {base}")

    def _classes(self, want, have, where):
        if name_of(want) != name_of(have) or _is_built_in(want) or _is_built_in(have):
            _fail(want, have, where)
        self._items(mro_of(want)[1:], mro_of(have)[1:], f"{where}.__mro__")
        own = ({k: v for k, v in class_vars(kind).items() if k not in _CLASS_CACHES} for kind in (want, have))
        self.attributes(*own, where)

    def _is_library_value(self, want, have, where):
        """Compares the classes whose attributes hold caches and locks, by their public parts."""
        parts = _library_parts(type(want))
        if parts:
            self.values(type(want), type(have), f"type({where})")
            self.attributes(parts(want), parts(have), where)
        return bool(parts)

    def _array(self, want, have, where):
        def layout(array):
            order = self.case.get("any_order") or (array.flags.c_contiguous, array.flags.f_contiguous)
            return array.dtype, array.shape, array.flags.writeable, order

        assert layout(have) == layout(want), f"{where}: laid out as {layout(have)}, expected {layout(want)}"
        if want.dtype.kind == "O":
            self._items(list(want.flat), list(have.flat), f"{where}.flat")
        elif want.tobytes() == have.tobytes():
            return
        elif want.dtype.kind in "fc":
            wrong = _differ(want, have) if self.case.get("exact") else _too_far(want, have, self.case.get("atol", 0))
            if wrong.any():
                first = tuple(map(int, np.argwhere(wrong)[0]))
                _fail(want[first], have[first], f"{where}{list(first) or ''} ({wrong.sum()} of {wrong.size} differ)")
        else:
            np.testing.assert_array_equal(have, want, where)


def _differ(want, have):
    if want.dtype.kind == "c":
        return _differ(want.real, have.real) | _differ(want.imag, have.imag)
    return np.where(np.isnan(want), ~np.isnan(have), (want != have) | (np.signbit(want) != np.signbit(have)))


def _too_far(want, have, atol):
    limits = np.finfo(want.dtype)
    atol = atol.get(want.dtype.name, 0) if isinstance(atol, dict) else atol
    with np.errstate(all="ignore"):
        bound = MOST_EPSILONS * limits.eps * np.maximum(abs(want), limits.smallest_normal) + atol
        is_near = np.isfinite(want) & (abs(have - want) <= bound)
    return ~(is_near | (have == want) | (np.isnan(want) & np.isnan(have)))


def _overlaps(arrays):
    """The pairs of names whose arrays share memory, by a sweep over their addresses."""
    found, reaching = set(), []
    for (low, high), array, name in sorted(((byte_bounds(a), a, n) for a, n in arrays), key=lambda entry: entry[0]):
        reaching = [entry for entry in reaching if entry[0] > low]
        found.update(tuple(sorted((name, other))) for _, b, other in reaching if np.shares_memory(array, b))
        reaching.append((high, array, name))
    return found


def _is_built_in(kind):
    return flags_of(kind) & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE or kind is np.random.Generator


def _is_librarys_wrapper(function):
    """Such as `contextlib.contextmanager` makes. Its closure is the library's own business."""
    wrapped = vars(function).get("__wrapped__")
    return type(wrapped) is types.FunctionType and wrapped.__globals__ is not function.__globals__


def _built_in_base(kind):
    return next(base for base in mro_of(kind) if _is_built_in(base))


def _part(base, value, name):
    descriptor = next(vars(kind)[name] for kind in base.__mro__ if name in vars(kind))
    try:
        return descriptor.__get__(value)
    except ValueError:
        return Unbound


def _state(value):
    """The instance dictionary and the slots, read through the descriptors that Python itself made."""
    state = {}
    for kind in mro_of(type(value))[:-1]:
        own = class_vars(kind)
        if type(found := own.get("__dict__")) in (types.GetSetDescriptorType, types.MemberDescriptorType):
            state.update(found.__get__(value))
        elif found is not None:  # the class hides its dictionary, which the garbage collector can still find
            state["referents"] = gc.get_referents(value)
        for name, slot in own.items() if "__slots__" in own else ():
            if type(slot) is types.MemberDescriptorType:
                try:
                    state[f"<slot {name}>"] = slot.__get__(value)
                except AttributeError:
                    state[f"<slot {name}>"] = Unbound
    return state


def _progress(generator):
    frame = generator.gi_frame
    where = {"instruction": frame.f_lasti, "locals": dict(frame.f_locals)} if frame else {}
    return {"name": generator.__qualname__, **where}


def _library_parts(kind):
    if _derives(kind, np.ma.MaskedArray):
        return lambda array: {"data": array.filled(0), "mask": np.ma.getmaskarray(array)}
    if kind is functools.cached_property:
        return lambda cached: {"func": cached.func, "attrname": cached.attrname}
    if kind is np.memmap:
        return lambda mapped: {"data": np.asarray(mapped), "mode": mapped.mode}
    if pandas := sys.modules.get("pandas"):
        if _derives(kind, pandas.Index):
            return lambda index: {"names": list(index.names), **_column(index)}
        if _derives(kind, pandas.Series):
            return lambda series: {"name": series.name, "index": series.index, "attrs": series.attrs, **_column(series)}
        if _derives(kind, pandas.DataFrame):
            return lambda frame: {
                **{"columns": frame.columns, "index": frame.index, "attrs": frame.attrs},
                "data": [_column(column) for _, column in frame.items()],
            }
    if xarray := sys.modules.get("xarray"):
        if _derives(kind, xarray.Variable):
            return lambda variable: {name: getattr(variable, name) for name in ("dims", "data", "attrs", "encoding")}
        if _derives(kind, xarray.DataArray):
            return lambda array: {"name": array.name, "variable": array.variable, **_coordinates(array)}
        if _derives(kind, xarray.Dataset):
            return lambda dataset: {
                "variables": dict(dataset.variables),
                "attrs": dataset.attrs,
                **_coordinates(dataset),
            }
    if (dask := sys.modules.get("dask.array")) and _derives(kind, dask.Array):
        return lambda array: {"chunks": array.chunks, "data": np.array(array.compute(scheduler="sync"), order="C")}
    return None


def _derives(kind, base):
    """`issubclass` would hash `kind` if `base` is abstract, and a metaclass can see that."""
    return any(each is base for each in mro_of(kind))


def _column(column):
    is_numpys = isinstance(column.dtype, np.dtype) and column.dtype != object
    return {"dtype": repr(column.dtype), "data": np.array(column) if is_numpys else list(map(repr, column))}


def _coordinates(labelled):
    return {"coords": dict(labelled.coords.variables)}


def _shown(value):
    """A `repr` of the user's own would add to the logs that are being compared, so those objects show their class."""
    if type(value) is list or type(value) is tuple:
        return f"[{', '.join(map(_shown, value[:6]))}{', ...' * (len(value) > 6)}]"
    return repr(value)[:200] if _is_built_in(type(value)) else f"<a {name_of(type(value))}>"


def _fail(want, have, where):
    raise AssertionError(f"{where}: {_shown(have)}, expected {_shown(want)}")
