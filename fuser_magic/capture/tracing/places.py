"""Variables, attributes and items. Stores wait until the region's kernels have run, and loads see them meanwhile."""

from __future__ import annotations

import builtins
import inspect
import itertools
import types
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fuser_magic.capture.abstract.trace import Trace
from fuser_magic.capture.abstract.values import Host, Stop, Value

DELETED = object()
_CONTENTS = "cell_contents"
_PLAIN = object, tuple, type, types.ModuleType, types.SimpleNamespace


class Place(NamedTuple):
    holder: Host
    key: Hashable
    is_item: bool
    variable: str = ""  # if it is one of the running code's own variables

    @property
    def identity(self) -> tuple[int, Hashable]:
        holder = self.holder.value
        has_dict = not (self.is_item or isinstance(holder, type)) and hasattr(holder, "__dict__")
        return id(vars(holder) if has_dict else holder), self.key


_HARMLESS_DESCRIPTORS = types.FunctionType, types.MemberDescriptorType, staticmethod, classmethod, type(Place.key)


class Places:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.host = trace, trace.host
        self.stores: dict[tuple[int, Hashable], tuple[Place, Value]] = {}
        self.loaded: dict[tuple[int, Hashable], Host] = {}
        self.names_loaded: set[str] = set()
        self.scopes: list[Scope] = []
        self._absent: set[tuple[int, Hashable]] = set()  # the globals in whose place a builtin was found
        self._touched: dict[Hashable, dict[str, Place]] = {}

    def release(self) -> None:
        """Breaks a finished trace's cycles, so that it keeps none of the user's arrays until the next collection."""
        for part in (*self.scopes, self.trace, self):
            vars(part).clear()

    def spell(self, place: Place) -> str:
        if place.is_item:
            return f"{place.holder.name}[{self.host.constant(place.key)}]"
        return f"{place.holder.name}.{place.key}"

    def load(self, place: Place, label: str = "") -> Value:
        self._touched.setdefault(place.key, {}).setdefault(place.holder.name, place)
        if place.identity in self.stores:
            if (value := self.stores[place.identity][1]) is DELETED:
                raise Stop(f"`{label}` has been deleted")
            return value
        holder = place.holder.value
        try:
            value = holder[place.key] if place.is_item else getattr(holder, str(place.key))
        except (LookupError, AttributeError, ValueError):
            raise Stop(f"`{label or place.key}` is not defined") from None
        host = self.host.fetch(self.spell(place), value)
        self.trace.is_repeatable &= self.loaded.setdefault(place.identity, host) is host
        self.host.labels.setdefault(host, label)
        self.names_loaded.add(label)
        return host

    def store(self, place: Place, value: Value) -> None:
        if self.trace.dry and not place.variable:
            raise Stop("a dry run changes none of your objects")
        self.trace.is_repeatable &= place.identity not in self._absent
        self.host.objects_change |= not place.variable
        self.host.lists_change |= type(place.holder.value) is list
        self._touched.setdefault(place.key, {}).setdefault(place.holder.name, place)
        self.stores[place.identity] = place, value

    def load_global(self, namespace: Host, name: str) -> Value:
        place = Place(namespace, name, is_item=True)
        if name in namespace.value or place.identity in self.stores:
            return self.load(place, name)
        self._absent.add(place.identity)
        self.host.require(f"{self.host.constant(name)} not in {namespace.name}")
        return self.load(Place(self.host.fixed(vars(builtins)), name, is_item=True), name)

    def attribute(self, holder: Host, name: str, *, storing: bool = False) -> Place:
        """Only where getting or setting it runs none of anyone's code."""
        owner, place = holder.value, Place(holder, name, is_item=False)
        if not (_is_plainly_set if storing else _is_plainly_got)(owner, name):
            raise Stop(f"the attribute `{name}` of a {type(owner).__name__} is not a plain one")
        if not (storing or place.identity in self.stores) and inspect.getattr_static(owner, name, DELETED) is DELETED:
            raise Stop(f"a {type(owner).__name__} has no plain attribute `{name}`")
        return place

    def item(self, holder: Host, key: Value) -> Place:
        """Of a dict or a list, by a key that later runs must share."""
        key = self.host.known(key)
        if type(holder.value) is list:
            if type(key) is not int or not -len(holder.value) <= key < len(holder.value):
                raise Stop("the index is not one of the list's")
            self.host.require(f"len({holder.name}) == {len(holder.value)}")
            key %= len(holder.value)
        elif type(key) not in (str, int):
            raise Stop("the key is not a string or an integer")
        return Place(holder, key, is_item=True)

    def guard_aliases(self) -> None:
        """A load saw a store, or did not, by which holders are one object. Later runs must agree."""
        for key in {place.key for place, _ in self.stores.values()}:
            for first, second in itertools.combinations(self._touched[key].values(), 2):
                if first.identity not in self.stores and second.identity not in self.stores:
                    continue
                if not (first.holder.fixed and second.holder.fixed):
                    relation = "is" if first.holder.value is second.holder.value else "is not"
                    self.host.require(f"{first.holder.name} {relation} {second.holder.name}")


def _is_plainly_set(owner: Any, name: str) -> bool:
    kind: Any = type(owner)
    of_class = inspect.getattr_static(kind, name, None)
    is_slot = isinstance(of_class, types.MemberDescriptorType)
    has_room = is_slot or (hasattr(owner, "__dict__") and not hasattr(of_class, "__set__"))
    is_instance = kind.__module__ != "builtins" and not isinstance(owner, type)  # what a class holds, others see too
    return has_room and is_instance and kind.__setattr__ in [plain.__setattr__ for plain in _PLAIN]


def _is_plainly_got(owner: Any, name: str) -> bool:
    kind: Any = type(owner)
    found = inspect.getattr_static(owner, name, None)
    is_own = not isinstance(owner, type) and found is not inspect.getattr_static(kind, name, None)
    is_harmless = isinstance(found, _HARMLESS_DESCRIPTORS) or not hasattr(type(found), "__get__")
    return (is_own or is_harmless) and kind.__getattribute__ in [plain.__getattribute__ for plain in _PLAIN]


@dataclass
class Scope:
    """Where a function's names lead. The variables of an inlined function exist only during capture."""

    places: Places
    namespace: Host
    cells: Mapping[str, Host]
    is_running: bool = False  # it belongs to the code that really runs, and not to a function inlined there
    own: frozenset[str] = frozenset()
    declared_global: frozenset[str] = frozenset()
    parent: Scope | None = None
    values: dict[str, Value] = field(default_factory=dict)

    def load(self, name: str) -> Value:
        if name in self.own:
            if name not in self.values:
                raise Stop(f"`{name}` is not defined")
            return self.values[name]
        if name in self.declared_global:
            return self.places.load_global(self.namespace, name)
        if self.parent:
            return self.parent.load(name)
        if name in self.cells:
            return self.places.load(self._place(name), name)
        return self.places.load_global(self.namespace, name)

    def store(self, name: str, value: Value) -> None:
        if name in self.own:
            self.values[name] = value
        elif name in self.declared_global:
            self.places.store(Place(self.namespace, name, is_item=True), value)
        elif self.parent:
            self.parent.store(name, value)
        else:
            self.places.store(self._place(name), value)

    def delete(self, name: str) -> None:
        self.load(name)
        if name in self.own:
            del self.values[name]
        elif (
            name not in self.cells
            and name not in self.namespace.value
            and self._place(name).identity not in self.places.stores
        ):
            raise Stop(f"`{name}` is not defined")
        else:
            self.store(name, DELETED)

    def nested(self, own: frozenset[str], values: dict[str, Any]) -> Scope:
        self.places.scopes.append(Scope(self.places, self.namespace, self.cells, own=own, parent=self, values=values))
        return self.places.scopes[-1]

    def _place(self, name: str) -> Place:
        variable = name if self.is_running else ""
        if name in self.cells:
            return Place(self.cells[name], _CONTENTS, False, variable)
        return Place(self.namespace, name, True, variable)
