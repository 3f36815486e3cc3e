"""Resolves attributes as Python does, for exact types that are known to run no code. Any other is a graph break."""

from __future__ import annotations

from types import FunctionType, MemberDescriptorType
from typing import Any, NamedTuple

from fuser_magic.frontend.trace import classes
from fuser_magic.frontend.trace.breaks import GraphBreak
from fuser_magic.frontend.trace.classes import METACLASSES, Missing, Opaque, class_attribute, defines, is_immutable
from fuser_magic.frontend.trace.guards import Guards
from fuser_magic.frontend.trace.places import Place, Places
from fuser_magic.frontend.trace.values import Bound, Guarded, Value
from fuser_magic.program.ir import Call


class Getter(NamedTuple):
    """The attribute is a property, whose value is that of calling this function on the object."""

    function: Guarded


_TUPLE_FIELD = type(Getter.function)


def load_attribute(places: Places, owner: Guarded, name: str, label: str) -> Value:
    """The attribute's value, or a `Getter`."""
    guards = places.guards
    if owner.kind in METACLASSES:
        if defines(owner.kind, name):
            raise _refusal(owner, name)
        return _bound(guards, guards.load(class_attribute, owner, name), owner, name)
    kind = _class_of(guards, owner)
    if owner.kind is Opaque or not guards.ask(classes.gets_plainly, kind):
        raise _refusal(owner, name)
    found = _in_class(guards, owner, name)
    if found.kind is property:
        return Getter(guards.load(getattr, found, "fget"))
    if found.kind is _TUPLE_FIELD and issubclass(owner.kind, tuple):
        return guards.load(getattr, owner, name)
    if _is_slot(guards, found, name):
        return places.load(Place(owner, name, label))
    if _defines(guards, found, "__set__", "__delete__"):
        raise _refusal(owner, name)
    if (place := _in_instance(guards, owner, name, label)) and places.holds_a_value(place):
        return places.load(place)
    return _bound(guards, found, owner, name)


def place_of_attribute(places: Places, owner: Guarded, name: str, label: str) -> Place:
    """The place that an assignment to the attribute stores to. Attributes of classes and modules are refused."""
    guards = places.guards
    is_instance = classes.library_of(owner.kind) != "builtins" and not issubclass(owner.kind, type | Opaque)
    if is_instance and guards.ask(classes.sets_plainly, _class_of(guards, owner)):
        found = _in_class(guards, owner, name)
        if _is_slot(guards, found, name):
            return Place(owner, name, label)
        if not _defines(guards, found, "__set__", "__delete__") and (place := _in_instance(guards, owner, name, label)):
            return place
    raise _refusal(owner, name)


def _refusal(owner: Guarded, name: str) -> GraphBreak:
    return GraphBreak(f"the attribute `{name}` of a {owner.kind.__name__} is not a plain one")


def _class_of(guards: Guards, value: Guarded) -> Value:
    """An immutable class is a constant, so that queries about it need no guards."""
    return value.kind if is_immutable(value.kind) else Call(type, (value,))


def _in_class(guards: Guards, owner: Guarded, name: str) -> Guarded:
    if is_immutable(owner.kind):
        return guards.fixed(class_attribute(owner.kind, name))
    return guards.load(class_attribute, _class_of(guards, owner), name)


def _in_instance(guards: Guards, owner: Guarded, name: str, label: str) -> Place | None:
    if not defines(owner.kind, "__dict__"):  # a class cannot gain or lose one
        return None
    if (attributes := guards.load(getattr, owner, "__dict__")).kind is not dict:
        raise GraphBreak(f"a {owner.kind.__name__} keeps its attributes in something other than a plain dict")
    return Place(attributes, name, label)


def _defines(guards: Guards, value: Guarded, *names: str) -> bool:
    return value.kind is Opaque or (value.kind is not Missing and guards.ask(defines, _class_of(guards, value), *names))


def _is_slot(guards: Guards, found: Guarded, name: str) -> bool:
    return found.kind is MemberDescriptorType and guards.ask(_is_declared_slot, found, name)


def _is_declared_slot(descriptor: Any, name: str) -> bool:
    """Whether it is one of `__slots__`, under its own name. The members of built-in types may be read-only."""
    return descriptor.__name__ == name and "__slots__" in vars(descriptor.__objclass__)


def _bound(guards: Guards, found: Guarded, owner: Guarded, name: str) -> Value:
    """Applies the descriptor protocol to a class attribute, reached through an instance or through the class."""
    is_class = owner.kind in METACLASSES
    if found.kind is Missing:
        raise _refusal(owner, name)
    if found.kind is FunctionType:
        return found if is_class else Bound(found, owner)
    if found.kind is staticmethod:
        return guards.load(getattr, found, "__func__")
    if found.kind is classmethod and (function := guards.load(getattr, found, "__func__")).kind is FunctionType:
        return Bound(function, owner if is_class else guards.load(type, owner))
    if _defines(guards, found, "__get__"):
        raise _refusal(owner, name)
    return found
