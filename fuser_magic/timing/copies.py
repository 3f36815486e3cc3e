"""Deep copies of data, made without running any of the user's code."""

from __future__ import annotations

import collections
import copy
import functools
import random
import sys
from collections.abc import Mapping
from types import (
    BuiltinMethodType,
    EllipsisType,
    FunctionType,
    GetSetDescriptorType,
    MethodType,
    NoneType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from fuser_magic.timing.arrays import MOST_BYTES, ArrayCopier, is_array

_MOST_OBJECTS = 200_000
_HEAP_TYPE = 1 << 9  # a flag of classes that are made at run time
_SCALARS = {np.dtype(code).type for code in np.typecodes["All"]} - {np.void, np.object_}
_IMMUTABLE = frozenset(map(id, (bool, int, float, complex, str, bytes, range, NoneType, EllipsisType, *_SCALARS)))


class NotRepeatable(Exception):
    """The code cannot be run again. The reason is for the user to read."""


class DataCopier:
    """A deep copy that keeps aliasing, and takes only the types that it knows."""

    def __init__(self, shared: Mapping[int, Any]) -> None:
        self._shared = shared
        self._copies: dict[int, tuple[Any, Any]] = {}  # each original is held, so that its id is not used again
        self._arrays = ArrayCopier()

    def copy(self, value: Any) -> Any:
        if id(type(value)) in _IMMUTABLE or id(value) in self._shared:
            return value
        if id(value) not in self._copies:
            if len(self._copies) > _MOST_OBJECTS:
                raise NotRepeatable("it uses too many objects to copy")
            self._remember(value, self._made(value))
        return self._copies[id(value)][1]

    def _remember(self, value: Any, copied: Any) -> Any:
        self._copies[id(value)] = value, copied
        return copied

    def _made(self, value: Any) -> Any:
        kind = type(value)
        if is_array(value) and not value.dtype.hasobject:
            if self._arrays.bytes + self._arrays.bytes_for(value) > MOST_BYTES:
                raise NotRepeatable("its arrays are too large to copy")
            return self._arrays.copy(value)
        if issubclass(kind, np.dtype):
            return value
        if is_among(kind, tuple, frozenset):
            return kind(map(self.copy, value))
        if is_among(kind, list, set, collections.deque):
            copied = self._remember(value, kind((), value.maxlen) if kind is collections.deque else kind())
            items = value if _IMMUTABLE.issuperset(map(id, map(type, value))) else map(self.copy, value)
            (copied.update if kind is set else copied.extend)(items)
            return copied
        if is_among(kind, dict, collections.defaultdict, collections.Counter, collections.OrderedDict):
            copied = kind(self.copy(value.default_factory)) if kind is collections.defaultdict else kind()
            return self._filled(self._remember(value, copied), value)
        if kind is slice:
            return slice(*self.copy((value.start, value.stop, value.step)))
        if kind is functools.partial:
            return kind(self.copy(value.func), *self.copy(value.args), **self.copy(value.keywords))
        if kind is MethodType and type(value.__func__) is FunctionType:
            if type(value.__self__) is not random.Random:
                return MethodType(self.copy(value.__func__), self.copy(value.__self__))
        elif not is_among(kind, MethodType, BuiltinMethodType):
            return self._object(value)
        if _is_generator(value.__self__):
            return getattr(self.copy(value.__self__), value.__name__)
        raise NotRepeatable(f"it uses `{value.__name__}`")

    def _filled(self, copied: dict[Any, Any], items: dict[Any, Any]) -> dict[Any, Any]:
        for key, item in items.items():
            copied[self.copy(key)] = self.copy(item)
        return copied

    def _object(self, value: Any) -> Any:
        kind = type(value)
        if _is_generator(value):
            return type(value)(self.copy(value.bit_generator)) if kind is np.random.Generator else copy.deepcopy(value)
        if kind is type(np.sum):
            raise NotRepeatable(f"it uses `{value.__name__}`")
        if kind is SimpleNamespace:
            copied = SimpleNamespace()
        elif is_plain_class(kind):
            copied = object.__new__(self.copy(kind))
        else:
            raise NotRepeatable(f"it uses a value of type `{type.__getattribute__(kind, '__name__')}`")
        self._filled(attributes_of(self._remember(value, copied)), attributes_of(value))
        return copied


def attributes_of(instance: Any) -> dict[str, Any]:
    """The dictionary of a namespace or of an instance of a plain class, and an empty one for anything else."""
    is_known = type(instance) is SimpleNamespace or is_plain_class(type(instance))
    return object.__getattribute__(instance, "__dict__") if is_known else {}


def is_plain_class(kind: type) -> bool:
    """Whether it is written in Python, with no metaclass, and its instances keep all their state in a dictionary."""
    if type(kind) is not type or kind is object:
        return False
    *written, _ = kind.__mro__
    found = [vars(each)["__dict__"] for each in written if "__dict__" in vars(each)]
    return (
        all(each.__flags__ & _HEAP_TYPE and "__slots__" not in vars(each) for each in written)
        and bool(found)
        and all(type(descriptor) is GetSetDescriptorType for descriptor in found)
    )


def _is_generator(value: Any) -> bool:
    if type(value) is random.Random:
        return True
    if (module := sys.modules.get("numpy.random")) is None:
        return False
    sources = module.MT19937, module.PCG64, module.PCG64DXSM, module.Philox, module.SFC64
    if type(value) is module.RandomState:
        value = value._bit_generator
    return is_among(type(value), module.Generator, *sources)


def is_among(kind: type, *kinds: type) -> bool:
    """Compares by identity, since `==` and hashing could run the code of a metaclass."""
    return any(kind is each for each in kinds)
