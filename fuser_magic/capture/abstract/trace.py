"""One region under capture: the graph so far, the host program, and the ways to make arrays."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fuser_magic.capture.abstract.ghosts import make_ghost, picks_of
from fuser_magic.capture.abstract.host import NUMBERS, HostProgram, is_plain
from fuser_magic.capture.abstract.memory import Accesses, Existing, Temporary
from fuser_magic.capture.abstract.meta import MetaArray
from fuser_magic.capture.abstract.paths import Picked, ViewStep
from fuser_magic.capture.abstract.table import PURE, TABLE, name_of
from fuser_magic.capture.abstract.values import (
    Array,
    Boundary,
    Host,
    Iteration,
    Parts,
    Selection,
    Stop,
    Value,
    current,
    foreseeing,
    kind_of,
    leaves,
)
from fuser_magic.capture.adapters import Wrapper, wrapped, wrapper_among
from fuser_magic.capture.devices import Location, ghost_of
from fuser_magic.graph.builder import GraphBuilder
from fuser_magic.graph.layout import dense_strides, kept_order
from fuser_magic.graph.nodes import DType, Node, Origin, Scalar, upstream

MOST_NODES = 4000
MOST_AXES = 12
# These hand their operands' items on. Lifting would copy an item that is a list, and later appends would be lost.
_JOINS, _REARRANGEMENTS = (operator.add, operator.iadd), (zip, enumerate, list, tuple)


class Performed(NamedTuple):
    """An operation on arrays as the user wrote it: what NumPy would have been asked to do."""

    function: Callable[..., Any]
    args: tuple[Value, ...]
    kwargs: dict[str, Value]
    result: Value
    origin: Origin
    is_work: bool  # as opposed to making a view or asking for a shape


class Trace:
    def __init__(self, host: HostProgram, dry: bool = False) -> None:
        self.builder = GraphBuilder()
        self.host = host
        self.accesses = Accesses(self.builder)
        self.scalars: dict[Scalar, Host] = {}
        self.names: dict[Node, dict[str, bool]] = {}
        self.fallible: dict[Node, int] = {}  # with the step that made each
        self.replaced: set[Node] = set()  # others compute the same values
        self.performed: list[Performed] = []
        self.effects: list[str] = []  # lines for the plan to run after its kernels
        self.preparations: list[str] = []  # lines for it to run once it is admitted, which may still return False
        self.wrappers: dict[Host, Wrapper] = {}  # of other libraries' arrays
        self.streams: dict[Host, Host] = {}  # each bit generator drawn from, with its state after the draws so far
        self.iterated: list[Value] = []  # the tuples and lists of this region whose items have been taken
        self.step = 0  # the index of the step being traced
        self.written: list[Existing | Temporary] = []  # by each write so far
        self.last_write: int | None = None  # the step that last wrote to existing memory
        self.actions = 0  # counts whatever may have changed the trace
        self.dry = dry
        self.location = Location(host, dry)
        self.is_repeatable = True  # a second run of its kernels alone would do what a second run of the plan does
        self._existing: dict[Host, Array] = {}
        self._scalar_nodes: dict[Hashable, Scalar] = {}
        self._work = 0
        self._took_elements = self._elements_changed = False

    def perform(self, function: Any, *args: Value, **kwargs: Value) -> Value:
        """Applies an operation that the user wrote."""
        if function in _JOINS and all(kind_of(arg) in (tuple, list) for arg in args):
            args = tuple(type(arg.value)(self.host.items(arg)) if isinstance(arg, Host) else arg for arg in args)
        elif function not in _REARRANGEMENTS:
            args = self.lift(args)
        kwargs = {key: self.lift(value) for key, value in kwargs.items()}
        work, self.actions = self._work, self.actions + 1
        result = self.location.apply(self.apply, function, args, kwargs)
        is_delegated = self.wrappers and wrapper_among(leaves((args, tuple(kwargs.values()))))  # they perform their own
        if not is_delegated and any(isinstance(leaf, Array | Selection) for leaf in leaves((args, result))):
            self.performed.append(Performed(function, args, kwargs, result, self.builder.origin, self._work > work))
        if len(self.builder) > MOST_NODES:
            raise Boundary(f"one graph holds at most {MOST_NODES} operations")
        return result

    def apply(self, function: Any, *args: Value, **kwargs: Value) -> Value:
        if self.wrappers and (wrapper := wrapper_among((*args, *kwargs.values()))):
            return wrapper.operate(function, *args, **kwargs)
        if function in PURE and self._are_plain((args, tuple(kwargs.values())), isinstance(function, np.ufunc)):
            return self.host.call(function, *args, **kwargs)
        if function not in TABLE:
            raise Stop(f"`{name_of(function)}` is not among the operations that fuse")
        operation = TABLE[function]
        try:
            bound = operation.signature.bind(self, *args, **kwargs)
        except TypeError:
            raise Stop(f"`{name_of(function)}` does not fuse with these arguments") from None
        for name, value in list(bound.arguments.items())[1:]:
            bound.arguments[name] = self._as_declared(operation.signature.parameters[name].annotation, value)
        return operation.rule(*bound.args, **bound.kwargs)

    @staticmethod
    def _are_plain(arguments: tuple[tuple[Value, ...], ...], would_make_arrays: bool) -> bool:
        values = [current(value) for group in arguments for value in group]
        has_numpy = would_make_arrays or any(isinstance(value, np.generic) for value in values)
        if any(_holds_a_list(value) or (has_numpy and isinstance(value, tuple)) for value in values):
            return False
        return all(map(is_plain, leaves(values)))

    def _as_declared(self, annotation: str, value: Value) -> Any:
        if annotation == "Array":
            return self.array(value)
        if annotation == "list[Array]":
            if isinstance(value, Iteration):
                raise Stop("NumPy takes a sequence here, and not an iterator")
            return [self.array(item) for item in self.items(value)]
        if annotation == "Value":
            return value
        return {k: self.host.known(v) for k, v in value.items()} if isinstance(value, dict) else self.host.known(value)

    def lift(self, value: Value) -> Value:
        """Looks into a host value: an ndarray becomes an `Array`, and a tuple or a list its items."""
        if isinstance(value, tuple | list):
            return type(value)(map(self.lift, value))
        if isinstance(value, Array) and value.as_python:
            raise Boundary("it uses a count as a Python number")
        if not isinstance(value, Host):
            return value
        if type(value.value) in (tuple, list):
            return type(value.value)(map(self.lift, self.host.items(value)))
        if self.location.admits(value) or (self.dry and isinstance(value.value, MetaArray)):
            return self.adopt(value)
        return wrapped(self, value)

    def adopt(self, host: Host) -> Array:
        if host in self._existing:
            return self._existing[host]
        ghost = host.value.ghost if isinstance(host.value, MetaArray) else ghost_of(host.value)
        constant = self.host.constant
        self.host.require(
            f"{host.name}.shape == {ghost.shape} and {host.name}.strides == {ghost.strides} and "
            f"({host.name}.dtype is {constant(ghost.dtype)} or {host.name}.dtype == {constant(ghost.dtype)})"
        )
        _check_supported(ghost.shape, ghost.dtype)
        if any(stride % ghost.itemsize for stride in ghost.strides):
            raise Stop("the array's strides are not whole elements")
        self._existing[host] = Array(self, ghost, Existing(host, ghost), label=self.host.labels.get(host, ""))
        return self._existing[host]

    def items(self, value: Value) -> list[Value]:
        """What iterating over `value` gives."""
        if isinstance(value, Host) and type(value.value) in (tuple, list):
            return self.host.items(value)
        if isinstance(value, Iteration):
            self.check_items_are_current()
            if value.is_taken:  # Python may have left some of its items
                raise Stop("it uses an iterator twice")
            value.is_taken = True
            return value.items
        if isinstance(value, tuple | list):
            self.iterated.append(value)
            return list(value)
        value = self.lift(value)
        if isinstance(value, Array) and value.ndim and value.shape[0] <= 64:
            self._took_elements |= value.ndim == 1
            return [self.perform(operator.getitem, value, row) for row in range(value.shape[0])]
        if isinstance(current(value), range) and len(current(value)[:257]) <= 256:
            return list(self.host.known(value))
        raise Stop("it iterates over something that is long, or not a tuple, a list, a range or an array")

    def check_items_are_current(self) -> None:
        """`items` takes all items at once, where Python takes each when its turn comes."""
        if self._elements_changed or self.host.lists_change:
            raise Stop("it iterates over something that may change meanwhile")

    def array(self, value: Value) -> Array:
        value = self.lift(value)
        if isinstance(value, Array):
            return value
        if isinstance(value, tuple | list):
            result: Array = self.apply(np.array, value)
            return result
        if isinstance(value, Selection):
            raise Stop(value.why)
        dtype = self.dtype_of(value)
        return self.new(self.number(value, dtype), counts=False)

    def dtype_of(self, value: Value) -> DType:
        """The dtype that a number has on its own."""
        if kind_of(value) not in NUMBERS:
            noun = value.noun if isinstance(value, Wrapper) else f"a {kind_of(value).__name__}"
            raise Stop(f"an operand is {noun}, and only plain arrays and numbers fuse")
        return np.dtype(kind_of(value))

    def number(self, value: Value, dtype: DType) -> Parts:
        """A literal is compiled in, and any other number is an argument of the kernel."""
        self.dtype_of(value)
        if dtype.kind == "c":
            parts = (self.host.call(getattr, value, part) for part in ("real", "imag"))
            return tuple(self.number(part, np.dtype(dtype.char.lower()))[0] for part in parts)
        own = current(value)
        if isinstance(own, complex | np.complexfloating):
            raise Stop("a complex number would lose its imaginary part")
        if (isinstance(own, np.generic) and own.dtype != dtype) or (isinstance(own, float) and dtype.kind != "f"):
            return (self.builder.cast(self.number(value, np.dtype(type(own)))[0], dtype),)
        if not isinstance(own, np.generic | bool) and dtype.kind != "b":
            self._require_to_fit(value, dtype)
        if not isinstance(value, Host):
            return (self.builder.constant(value, dtype),)
        key = (value.name, dtype) if not value.fixed else (value, dtype)
        if key not in self._scalar_nodes:
            self._scalar_nodes[key] = node = Scalar((), dtype, (), self.builder.origin)
            self.scalars[node] = value
        return (self._scalar_nodes[key],)

    def _require_to_fit(self, value: Value, dtype: DType) -> None:
        own, name = current(value), self.host.spell(value)
        if dtype.kind != "f":
            low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
            fits, condition = low <= own <= high, f"{low} <= {name} <= {high}"
        elif dtype.itemsize == 8 and isinstance(own, float):
            return
        else:
            most = float(np.finfo(dtype).max)
            fits, condition = not most < abs(own) < math.inf, f"not {most!r} < abs({name}) < 1e999"
        if isinstance(value, Host):
            self.host.require(condition if fits else f"not ({condition})")
        if not fits:
            raise Stop(f"a Python number does not fit in {dtype}")

    def new(
        self,
        parts: Parts | Node,
        like: Sequence[Array] = (),
        order: Sequence[int] | None = None,
        *,
        scalar: bool = False,
        counts: bool = True,
    ) -> Array:
        """A new array, laid out in `order`, or as NumPy lays out a result of the operands `like`, or else in C order.

        With `scalar`, a result with no axes is a NumPy scalar.
        """
        parts = (parts,) if isinstance(parts, Node) else parts
        shape, dtype = parts[0].shape, parts[0].dtype if len(parts) == 1 else np.result_type(parts[0].dtype, 1j)
        _check_supported(shape, dtype)
        if 0 in shape:
            raise Stop("the result is empty")
        if like:
            order = kept_order(len(shape), [(array.shape, array.ghost.strides) for array in like])
        if self.location.on_gpu:  # CuPy has no scalars, and few of its results follow their operands' order
            scalar, order = False, order if self.location.keeps_order and not like else None
        self._work += counts
        with foreseeing():
            ghost = make_ghost(shape, dtype, dense_strides(shape, order))
        return Array(self, ghost, Temporary(parts), is_scalar=scalar and not shape)

    def view(self, array: Array, derive: Callable[[Any], Any], step: ViewStep | None = None) -> Array:
        """The view that `derive` makes. It must not read or copy, since it is tried on arrays with no memory."""
        if array.is_scalar:
            raise Stop("it takes a view of a NumPy scalar")
        with foreseeing():
            ghost = derive(array.ghost)
        if ghost is array.ghost:
            return array
        _check_supported(ghost.shape, ghost.dtype)
        if isinstance(array.memory, Existing) or not ghost.size:
            return Array(self, ghost, array.memory, array, derive)
        checks = upstream(array.parts) if ghost.size < array.size and self.fallible else ()
        if any(node in self.fallible and node.size > 1 for node in checks):
            raise Boundary("all of a result is checked for errors before part of it is taken")
        step = step or Picked(ghost.shape, picks_of(derive, array.shape))
        return Array(self, ghost, array.memory, array, derive, (*array.path, step))

    def write(self, target: Array, parts: Parts) -> None:
        if target.is_scalar or not target.ghost.flags.writeable or not target.size:
            raise Stop("the target is read-only or empty")
        self._work += 1
        self.written.append(target.memory)
        target.memory.write(target, parts)
        self._elements_changed |= self._took_elements
        if isinstance(target.memory, Existing):
            self.last_write = self.step

    def may_fail(self, node: Node) -> Node:
        """Marks a node that NumPy may raise an error for. All of it is then computed, even if it is not used."""
        self.accesses.allow_failure()
        self.fallible.setdefault(node, self.step)
        return node

    def replace(self, old: Node, new: Node) -> Node:
        """`new` takes over the errors and warnings of `old`, which may now go unused."""
        self.replaced.add(old)
        if old in self.fallible:
            self.fallible.setdefault(new, self.fallible.pop(old))
        return new

    def checked(self, condition: Node, value: Node) -> Node:
        """`value`, unless the condition fails somewhere. Then the original code runs, and NumPy says what is wrong."""
        return self.may_fail(self.builder.apply("checked", condition, value))

    def made_on_host(self, function: Callable[..., Any], *args: Value, **kwargs: Value) -> Array:
        """A small array that the plan makes anew on each run."""
        self.is_repeatable = False
        return self.adopt(self.host.call_anew(function, *args, **kwargs))

    def on_host(self, array: Array) -> Host:
        """The real array behind a view of existing memory."""
        assert isinstance(array.memory, Existing)
        self.accesses.used_by_host.add(array.memory)
        if array.parent is None or array.derive is None:
            return array.memory.host
        host: Host = self.host.call(array.derive, self.on_host(array.parent))
        return host

    def name(self, value: Value, name: str, *, is_inner: bool = False) -> None:
        """A name from inside an inlined function comes after those that the code being run gives."""
        if isinstance(value, Wrapper):
            value.take_name(name, is_inner)
        elif isinstance(value, Array) and isinstance(value.memory, Temporary) and value.size:
            value.label = value.label if is_inner and value.label else name
            for node, suffix in zip(value.parts, (".real", ".imag") if value.dtype.kind == "c" else ("",)):
                self.names.setdefault(node, {}).setdefault(name + suffix, is_inner)
        elif isinstance(value, Array) and not value.label:
            value.label = name
        elif isinstance(value, Host) and not self.host.labels.get(value):
            self.host.labels[value] = name


def _holds_a_list(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, tuple) and any(map(_holds_a_list, value)))


def _check_supported(shape: Sequence[int], dtype: DType) -> None:
    if dtype.type not in NUMBERS or not dtype.isnative:
        raise Stop(f"arrays of dtype {dtype} do not fuse")
    if len(shape) > MOST_AXES:
        raise Stop(f"an array has more than {MOST_AXES} axes")
