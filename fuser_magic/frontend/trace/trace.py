"""One region under capture: the graph so far, the host program, and the ways to make arrays."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fuser_magic.frontend.interop import Wrapper, wrapped, wrapper_among
from fuser_magic.frontend.trace.classes import NUMBERS, is_plain
from fuser_magic.frontend.trace.devices import Location
from fuser_magic.frontend.trace.dry_arrays import DryRunArray
from fuser_magic.frontend.trace.effects import Action, EffectLog
from fuser_magic.frontend.trace.guards import HostProgram
from fuser_magic.frontend.trace.instructions import printed_as
from fuser_magic.frontend.trace.meta_arrays import make_meta, view_map_of
from fuser_magic.frontend.trace.storage import Accesses, Existing, Temporary, guarded_meta
from fuser_magic.frontend.trace.table import PURE, TABLE, name_of
from fuser_magic.frontend.trace.values import (
    Array,
    GraphBreak,
    Guarded,
    Iteration,
    Parts,
    ResumableBreak,
    Selection,
    Value,
    expecting_errors,
    kind_of,
    leaves,
)
from fuser_magic.frontend.trace.view_paths import Sliced, ViewStep
from fuser_magic.graph.builder import GraphBuilder
from fuser_magic.graph.layout import dense_strides, kept_order
from fuser_magic.graph.nodes import FLOAT64, DType, Node, Origin, Scalar, upstream

MOST_NODES = 4000
MOST_AXES = 12
# These hand their operands' items on. Lifting would copy an item that is a list, and later appends would be lost.
_CONCATENATIONS, _REARRANGEMENTS = (operator.add, operator.iadd), (zip, enumerate, list, tuple)


_ELEMENTS = "elements"  # as a location in the log: those of any vector


class WarningSite(NamedTuple):
    """Where Python would say that an operation's warning comes from. In an inlined function, that is the function."""

    filename: str  # empty for the running code's own
    line: int
    namespace: Guarded


class Performed(NamedTuple):
    """An operation on arrays as the user wrote it: what NumPy would have been asked to do."""

    function: Callable[..., Any]
    args: tuple[Value, ...]
    kwargs: dict[str, Value]
    result: Value
    origin: Origin
    is_work: bool  # as opposed to making a view or asking for a shape


class Trace:
    def __init__(self, tried: dict[str, set[Any]] | None = None, dry: bool = False) -> None:
        self.builder = GraphBuilder()
        self.log = EffectLog()
        self.host = HostProgram(self.log, {} if tried is None else tried)
        self.accesses = Accesses(self.builder, self.host, self.log)
        self.scalars: dict[Scalar, Guarded] = {}
        self.names: dict[Node, dict[str, bool]] = {}
        self.fallible: dict[Node, int] = {}  # with the step that made each
        self.replaced: set[Node] = set()  # others compute the same values
        self.performed: list[Performed] = []
        self.sites: dict[Hashable, tuple[int, WarningSite]] = {}
        self.wrappers: dict[Guarded, Wrapper] = {}  # of other libraries' arrays
        self.dry = dry
        self.location = Location(self.host, dry)
        self._existing: dict[Guarded, Array] = {}
        self._scalar_nodes: dict[Hashable, Scalar] = {}
        self._work = 0

    @property
    def step(self) -> int:
        return self.log.step

    def site_of(self, site: WarningSite, key: Hashable) -> int:
        """Sites are numbered in the order in which they first run."""
        return self.sites.setdefault((site, key), (len(self.sites), site))[0]

    def perform(self, function: Any, *args: Value, **kwargs: Value) -> Value:
        """Applies an operation that the user wrote."""
        if function in _CONCATENATIONS and all(kind_of(arg) in (tuple, list) for arg in args):
            args = tuple(arg.kind(self.host.items(arg)) if isinstance(arg, Guarded) else arg for arg in args)
        elif function not in _REARRANGEMENTS:
            args = self.lift(args)
        kwargs = {key: self.lift(value) for key, value in kwargs.items()}
        work = self._work
        result = self.location.apply(self.apply, function, args, kwargs)
        is_delegated = self.wrappers and wrapper_among(leaves((args, tuple(kwargs.values()))))  # they perform their own
        if not is_delegated and any(isinstance(leaf, Array | Selection) for leaf in leaves((args, result))):
            self.performed.append(Performed(function, args, kwargs, result, self.builder.origin, self._work > work))
        if len(self.builder) > MOST_NODES:
            raise ResumableBreak(f"one graph holds at most {MOST_NODES} operations")
        return result

    def apply(self, function: Any, *args: Value, **kwargs: Value) -> Value:
        if self.wrappers and (wrapper := wrapper_among((*args, *kwargs.values()))):
            return wrapper.operate(function, *args, **kwargs)
        if function in PURE and "key" not in kwargs and _are_plain(function, (*args, *kwargs.values())):
            return self.host.call(function, *args, **kwargs)
        if function not in TABLE:
            raise GraphBreak(f"`{name_of(function)}` is not among the operations that fuse")
        operation = TABLE[function]
        try:
            bound = operation.signature.bind(self, *args, **kwargs)
        except TypeError:
            raise GraphBreak(f"`{name_of(function)}` does not fuse with these arguments") from None
        for name, value in list(bound.arguments.items())[1:]:
            bound.arguments[name] = self._as_declared(operation.signature.parameters[name].annotation, value)
        return operation.rule(*bound.args, **bound.kwargs)

    def _as_declared(self, annotation: str, value: Value) -> Any:
        if annotation == "Array":
            return self.array(value)
        if annotation == "list[Array]":
            if isinstance(value, Iteration):
                raise GraphBreak("NumPy takes a sequence here, and not an iterator")
            return [self.array(item) for item in self.items(value)]
        if annotation == "Value":
            return value
        return {k: self.host.known(v) for k, v in value.items()} if isinstance(value, dict) else self.host.known(value)

    def lift(self, value: Value) -> Value:
        """Looks into a host value: an ndarray becomes an `Array`, and a tuple or a list its items."""
        if isinstance(value, tuple | list):
            return type(value)(map(self.lift, value))
        if isinstance(value, Array) and value.as_python:
            raise ResumableBreak("it uses a count as a Python number")
        if not isinstance(value, Guarded):
            return value
        if value.kind in (tuple, list):
            return value.kind(map(self.lift, self.host.items(value)))
        if self.location.admits(value) or (self.dry and value.kind is DryRunArray):
            return self.adopt(value)
        return wrapped(self, value)

    def adopt(self, host: Guarded) -> Array:
        if host in self._existing:
            return self._existing[host]
        meta = guarded_meta(self.host, host)
        _check_supported(meta.shape, meta.dtype)
        if any(stride % meta.itemsize for stride in meta.strides):
            raise GraphBreak("the array's strides are not whole elements")
        self._existing[host] = Array(self, meta, Existing(host, meta), label=self.host.labels.get(host, ""))
        return self._existing[host]

    def items(self, value: Value) -> list[Value]:
        """What iterating over `value` gives."""
        if isinstance(value, Guarded) and value.kind in (tuple, list):
            return self.host.items(value)
        if isinstance(value, Iteration):
            self.check_items_are_current()
            if value.is_taken:  # Python may have left some of its items
                raise GraphBreak("it uses an iterator twice")
            value.is_taken = True
            return value.items
        if isinstance(value, tuple | list):
            self.log.record(Action.ITERATE, id(value), value)
            return list(value)
        value = self.lift(value)
        if isinstance(value, Array) and value.ndim and value.shape[0] <= 64:
            if value.ndim == 1 and _ELEMENTS not in self.log.latest(Action.ITERATE):
                self.log.record(Action.ITERATE, _ELEMENTS)
            return [self.perform(operator.getitem, value, row) for row in range(value.shape[0])]
        if kind_of(value) is range and self.host.ask(is_shorter, value, 257):
            return list(self.host.known(value))
        raise GraphBreak("it iterates over something that is long, or not a tuple, a list, a range or an array")

    def check_items_are_current(self) -> None:
        """`items` takes all items at once, where Python takes each when its turn comes."""
        taken = self.log.latest(Action.ITERATE).get(_ELEMENTS)
        if self.host.changes_lists or (taken and self.log.since(taken.position, Action.WRITE, Action.UPDATE)):
            raise GraphBreak("it iterates over something that may change meanwhile")

    def append(self, items: list[Value], item: Value) -> None:
        """To a list that the region made."""
        if id(items) in self.log.latest(Action.ITERATE):
            raise GraphBreak("it appends to a list that is iterated over")
        self.log.record(Action.APPEND, id(items), item)
        items.append(item)

    def array(self, value: Value) -> Array:
        value = self.lift(value)
        if isinstance(value, Array):
            return value
        if isinstance(value, tuple | list):
            result: Array = self.apply(np.array, value)
            return result
        if isinstance(value, Selection):
            raise GraphBreak(value.why)
        dtype = self.dtype_of(value)
        return self.new(self.number(value, dtype), counts=False)

    def dtype_of(self, value: Value) -> DType:
        """The dtype that a number has on its own."""
        if kind_of(value) not in NUMBERS:
            noun = value.noun if isinstance(value, Wrapper) else f"a {kind_of(value).__name__}"
            raise GraphBreak(f"an operand is {noun}, and only plain arrays and numbers fuse")
        return np.dtype(kind_of(value))

    def number(self, value: Value, dtype: DType) -> Parts:
        """A literal is compiled in, and any other number is an argument of the kernel."""
        self.dtype_of(value)
        if dtype.kind == "c":
            parts = (self.host.call(getattr, value, part) for part in ("real", "imag"))
            return tuple(self.number(part, np.dtype(dtype.char.lower()))[0] for part in parts)
        kind = kind_of(value)
        if issubclass(kind, complex | np.complexfloating):
            raise GraphBreak("a complex number would lose its imaginary part")
        if (issubclass(kind, np.generic) and np.dtype(kind) != dtype) or (kind is float and dtype.kind != "f"):
            return (self.builder.cast(self.number(value, np.dtype(kind))[0], dtype),)
        is_sure_to_fit = kind not in (int, float) or dtype.kind == "b" or (kind is float and dtype == FLOAT64)
        if not is_sure_to_fit and not self.host.ask(_fits, value, *_limits_of(dtype)):
            raise GraphBreak(f"a Python number does not fit in {dtype}")
        if not isinstance(value, Guarded):
            return (self.builder.constant(value, dtype),)
        key = value, dtype
        if key not in self._scalar_nodes:
            self._scalar_nodes[key] = node = Scalar((), dtype, (), self.builder.origin)
            self.scalars[node] = value
        return (self._scalar_nodes[key],)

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
            raise GraphBreak("the result is empty")
        if like:
            order = kept_order(len(shape), [(array.shape, array.meta.strides) for array in like])
        if self.location.on_gpu:  # CuPy has no scalars, and few of its results follow their operands' order
            scalar, order = False, order if self.location.keeps_order and not like else None
        self._work += counts
        with expecting_errors():
            meta = make_meta(shape, dtype, dense_strides(shape, order))
        return Array(self, meta, Temporary(parts), is_scalar=scalar and not shape)

    def view(self, array: Array, derive: Callable[[Any], Any], step: ViewStep | None = None) -> Array:
        """The view that `derive` makes. It must not read or copy, since it is tried on arrays with no memory."""
        if array.is_scalar:
            raise GraphBreak("it takes a view of a NumPy scalar")
        with expecting_errors():
            meta = derive(array.meta)
        if meta is array.meta:
            return array
        _check_supported(meta.shape, meta.dtype)
        if isinstance(array.memory, Existing) or not meta.size:
            return Array(self, meta, array.memory, array, derive)
        checks = upstream(array.parts) if meta.size < array.size and self.fallible else ()
        if any(node in self.fallible and node.size > 1 for node in checks):
            raise ResumableBreak("all of a result is checked for errors before part of it is taken")
        step = step or Sliced(meta.shape, view_map_of(derive, array.shape))
        return Array(self, meta, array.memory, array, derive, (*array.path, step))

    def write(self, target: Array, parts: Parts) -> None:
        if target.is_scalar or not target.meta.flags.writeable or not target.size:
            raise GraphBreak("the target is read-only or empty")
        self._work += 1
        target.memory.write(target, parts)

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
        self.log.record(Action.MAKE)
        return self.adopt(self.host.call(function, *args, **kwargs))

    def on_host(self, array: Array) -> Guarded:
        """The real array behind a view of existing memory."""
        assert isinstance(array.memory, Existing)
        self.log.record(Action.VIEW, array.memory)
        if array.parent is None or array.derive is None:
            return array.memory.host
        return self.host.load(array.derive, self.on_host(array.parent))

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
        elif isinstance(value, Guarded) and not self.host.labels.get(value):
            self.host.labels[value] = name


def is_shorter(sequence: Sequence[Any], limit: int) -> bool:
    return len(sequence[:limit]) < limit


def _limits_of(dtype: DType) -> tuple[float, float]:
    if dtype.kind == "f":
        return float(np.finfo(dtype).min), float(np.finfo(dtype).max)
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


@printed_as("({1} <= {0} <= {2} or {call})")
def _fits(number: float, low: float, high: float) -> bool:
    return low <= number <= high or (type(number) is float and not math.isfinite(number))


def _are_plain(function: Any, values: Sequence[Value]) -> bool:
    """Whether the call makes no array, and gives no warning but those that `np.errstate` turns into errors."""
    kinds = list(map(kind_of, leaves(values)))
    has_numpy = isinstance(function, np.ufunc) or any(issubclass(kind_of(value), np.generic) for value in values)
    if any(_holds_a_list(value) or (has_numpy and isinstance(value, tuple)) for value in values):
        return False
    keeps_complex = isinstance(function, np.ufunc) or function is abs or function.__module__ == "_operator"
    if not keeps_complex and function is not complex and any(issubclass(kind, np.complexfloating) for kind in kinds):
        return False
    return all(map(is_plain, kinds)) and not (function is operator.invert and kinds == [bool])


def _holds_a_list(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, tuple) and any(map(_holds_a_list, value)))


def _check_supported(shape: Sequence[int], dtype: DType) -> None:
    if dtype.type not in NUMBERS or not dtype.isnative:
        raise GraphBreak(f"arrays of dtype {dtype} do not fuse")
    if len(shape) > MOST_AXES:
        raise GraphBreak(f"an array has more than {MOST_AXES} axes")
