"""Ends a trace: decides what must exist afterwards, and writes the graph and the plan's source."""

from __future__ import annotations

import operator
from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass, field
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from fuser_magic.frontend.interop import Wrapper
from fuser_magic.frontend.ops.pcg64 import write_state
from fuser_magic.frontend.trace.devices import allocate_on_gpu, launches_saved, zeros_on_gpu
from fuser_magic.frontend.trace.dry_arrays import meta_like
from fuser_magic.frontend.trace.effects import Action
from fuser_magic.frontend.trace.gain import estimate_unfused
from fuser_magic.frontend.trace.guards import HostProgram
from fuser_magic.frontend.trace.instructions import Call, Do, Instruction, Let, Printer
from fuser_magic.frontend.trace.places import UNBOUND, Places
from fuser_magic.frontend.trace.repetition import swaps_between_iterations
from fuser_magic.frontend.trace.storage import Existing, as_real, interleaved
from fuser_magic.frontend.trace.values import Array, Bound, EscapingValue, Guarded, Method, Transient, Value, leaves
from fuser_magic.fusion.costs import estimate_fused
from fuser_magic.graph.coverage import computed_whole
from fuser_magic.graph.nodes import (
    Constant,
    Elementwise,
    Empty,
    Graph,
    Input,
    Node,
    Origin,
    Output,
    Reduce,
    Scalar,
    View,
)
from fuser_magic.graph.primitives import PRIMITIVES
from fuser_magic.program.backend import Placement
from fuser_magic.runtime.float_errors import WarningLine


@dataclass
class Region:
    """Steps that run as one plan. It holds none of the user's values."""

    end: int  # the first step after it
    guards: list[str]
    constants: dict[str, Any]
    may_warn: bool  # the guards compute with NumPy
    locks: int  # how many the guards take
    reason: str = ""  # why it goes no further
    clear_until: int = 0  # the steps before this one were understood
    expects_error: bool = False
    work: list[Origin] = field(default_factory=list)  # with none, the guards only say that Python should go on
    graph: Graph | None = None
    placements: Mapping[Node, Placement] = field(default_factory=dict)
    late_guards: list[str] = field(default_factory=list)
    allocations: list[str] = field(default_factory=list)
    arrays: list[str] = field(default_factory=list)
    scalars: list[str] = field(default_factory=list)
    effects: list[str] = field(default_factory=list)
    sites: list[WarningLine] = field(default_factory=list)  # for each `Origin.site`
    namespaces: list[str] = field(default_factory=list)  # the globals that `sites` refer to
    writes: bool = False
    is_atomic: bool = False  # an interrupt between its writes and its stores would leave a state that Python never has
    discards: bool = False  # it skips some arithmetic whose results are not used, and which NumPy might warn of
    has_variable_views: bool = False  # such as `a[:k]`
    on_gpu: bool = False  # its arrays are CuPy's
    unfused_seconds: float = 0.0  # a guess at NumPy's time for one run
    gain: float = 0.0  # the seconds that one run should save
    swaps: list[tuple[int, int]] | None = (
        None  # if its kernels can run many turns of a loop: results that become inputs
    )
    reads: frozenset[Hashable] = frozenset()  # the variables, attributes and items that it takes from before


def region_of(host: HostProgram, end: int, printer: Printer | None = None) -> Region:
    """With the guards so far, and no work."""
    printer = printer or host.printer()
    may_warn = any(isinstance(each, Let) and each.may_warn for each in (*host.guards, *host.late_guards))
    return Region(end, printer.lines(host.guards), printer.constants, may_warn, host.locks)


class Unneeded(NamedTuple):
    """The variables whose arrays nothing will read."""

    variables: Container[str] = ()
    is_returning: bool = False  # their frame ends next, so not even an older value could be seen


class Ending:
    def __init__(self, places: Places) -> None:
        self.places, self.t, self.host = places, places.trace, places.host
        self.results: dict[Array, Guarded] = {}  # the new arrays that kernels fill
        self.positions: dict[Array | Existing, int] = {}  # among the arrays that the kernels are given
        self._allocations: list[Instruction] = []
        self._values: list[Instruction] = []  # makes the objects that are stored
        self._made: dict[int, Guarded] = {}

    def region(self, end: int, unneeded: Unneeded, pending: Mapping[int, Value], consumed: list[int]) -> Region:
        """`pending` holds the values of steps that later ones still need, and `consumed` those that none do."""
        t, log, values = self.t, self.t.log, Guarded("values", dict)
        stores = self._stores(unneeded)
        handed_on = [Call(operator.setitem, (values, index, self._real(value))) for index, value in pending.items()]
        handed_on += [Call(operator.delitem, (values, index)) for index in consumed]
        calls = [effect.value for effect in log.latest(Action.CALL).values()]
        calls += [
            Call(write_state, (source, draw.value)) for source, draw in log.latest(Action.DRAW).items() if not t.dry
        ]

        graph, placements = self._graph()
        whole = computed_whole(graph)
        if unchecked := [step for node, step in t.fallible.items() if node not in whole]:
            raise EscapingValue("its data is checked for errors, and not all of its result is used", unchecked[0])
        if not t.dry:
            t.accesses.guard_overlaps()
        swaps = swaps_between_iterations(self.places, self.positions) if graph.outputs else None

        region = region_of(self.host, end, printer := self.host.printer())
        region.late_guards, region.allocations = map(printer.lines, (self.host.late_guards, self._allocations))
        # Python takes no interrupt among plain stores, so whatever needs a call comes before them.
        region.effects = printer.lines([*self._values, *map(Do, (*calls, *stores, *handed_on))])
        region.on_gpu = bool(t.location.on_gpu)
        region.discards = any(_may_warn(node) for node in t.builder if node not in whole and node not in t.replaced)
        region.work = [performed.origin for performed in t.performed if performed.is_work]
        if graph.outputs:
            region.graph, region.placements, region.swaps = graph, placements, swaps
            region.writes = bool(log.latest(Action.WRITE))
            region.is_atomic = region.writes and bool(stores)
            region.arrays = [(a.host if isinstance(a, Existing) else self.results[a]).name for a in self.positions]
            region.scalars = [printer.operand(t.scalars[scalar]) for scalar in graph.scalars]
            region.has_variable_views = bool(log.latest(Action.VIEW).keys() - log.latest(Action.PEEK).keys())
            region.reads = frozenset(name for place in log.latest(Action.LOAD) for name in (place.name, place.key))
            sites = [site for _, site in t.sites.values()]
            region.namespaces = list(dict.fromkeys(site.namespace.name for site in sites))
            region.sites = [WarningLine(s.filename, s.line, region.namespaces.index(s.namespace.name)) for s in sites]
        region.unfused_seconds = estimate_unfused(t.performed, graph)
        region.gain = region.unfused_seconds - estimate_fused(graph)
        region.gain += launches_saved(len(region.work)) if region.on_gpu else 0
        return region

    def _stores(self, unneeded: Unneeded) -> list[Call]:
        """A variable whose array is not made is unbound, so that it never shows an older value."""
        assignments, deletions = [], []
        for place, value in self.places.stores.items():
            is_unneeded = place.variable in unneeded.variables
            if self.places.is_unchanged(place) or (is_unneeded and unneeded.is_returning):
                continue
            if value is UNBOUND or (is_unneeded and any(map(is_made_by_region, leaves(value)))):
                deletions.append(place.deletion())
            else:
                assignments.append(place.assignment(self._real(value)))
        return [*assignments, *deletions]

    def _real(self, value: Value) -> Value:
        """An operand, for after the kernels, that gives the real thing. One value gives one object."""
        if isinstance(value, Transient):
            raise EscapingValue(value.why, value.step)
        if not isinstance(value, Array | Wrapper | Bound | tuple | list | slice):
            return value
        if id(value) not in self._made:
            expression = self._make(value)
            self._made[id(value)] = Guarded(f"r{len(self._values)}", object)
            self._values.append(Let(self._made[id(value)], expression))
        return self._made[id(value)]

    def _make(self, value: Array | Wrapper | Bound | tuple[Value, ...] | list[Value] | slice) -> Value:
        match value:
            case Wrapper():
                return value.host or value.rebuild(self._real)
            case Bound(Method(name=name), receiver):
                return Call(getattr, (self._real(receiver), name))
            case Bound(function, receiver):
                return Call(MethodType, (function, self._real(receiver)))
            case slice():
                return slice(*map(self._real, (value.start, value.stop, value.step)))
            case tuple() | list():
                return type(value)(map(self._real, value))
        if value.parent is None and isinstance(value.memory, Existing):
            return value.memory.host
        whole = self._allocate(value) if value.parent is None else self._real(value.parent)
        if self.t.dry:
            return meta_like(value.meta)
        if value.derive:
            return Call(value.derive, (whole,))
        if value.as_python:
            return Call(np.ndarray.item, (whole,))
        return Call(operator.getitem, (whole, ())) if value.is_scalar else whole

    def _allocate(self, array: Array) -> Guarded:
        result, flags = Guarded(f"o{len(self._allocations)}", object), array.meta.flags
        zeros, empty = (zeros_on_gpu, allocate_on_gpu) if self.t.location.on_gpu else (np.zeros, np.ndarray)
        if flags.c_contiguous and all(map(_is_zero, array.parts)):  # the system has these pages ready
            allocation = Call(zeros, (array.shape, array.dtype))
        else:
            strides = () if flags.c_contiguous else (None, 0, array.meta.strides)
            allocation = Call(empty, (array.shape, array.dtype, *strides))
            if not all(isinstance(part, Empty) for part in array.parts):
                self.results[array] = result
        self._allocations.append(Let(result, None if self.t.dry else allocation))
        return result

    def _graph(self) -> tuple[Graph, dict[Node, Placement]]:
        t, outputs = self.t, []
        placements: dict[Node, Placement] = {}
        names = {node: tuple(sorted(given, key=given.__getitem__)) for node, given in t.names.items() if node.operands}

        def place(node: Node, holder: Array | Existing, offset: int = 0) -> None:
            placements[node] = Placement(self.positions.setdefault(holder, len(self.positions)), offset)

        for array in self.results:
            node = contents = interleaved(t.builder, array.parts)
            if node in placements or isinstance(node, Input | Scalar | Constant | View):
                node = t.builder.distinct_copy(node)
            if array.label and node not in names:  # a copy takes the name over from what it copies
                names[contents] = tuple(name for name in names.get(contents, ()) if name != array.label)
                names[node] = (array.label,)
            outputs.append(Output(node, as_real(array.meta)[2]))
            place(node, array)
        for write, target in t.accesses.write_nodes().items():
            outputs.append(Output(write, write.strides))
            place(write, target.memory, target.memory.offset_of(target.meta))
            names[write] = (target.label,) if target.label else ()

        needed = set(Graph((), (), tuple(outputs)).nodes)
        inputs = tuple(node for node in t.accesses.inputs if node in needed)
        for source in inputs:
            memory, meta, label = t.accesses.inputs[source]
            place(source, memory, memory.offset_of(meta))
            names[source] = (label,) if label else ()
        scalars = tuple(node for node in t.scalars if node in needed)
        names |= {
            node: (self.host.labels[t.scalars[node]],) for node in scalars if self.host.labels.get(t.scalars[node])
        }
        names = {node: given for node, given in names.items() if given and node in needed}
        return Graph(inputs, scalars, tuple(outputs), names), placements


def is_made_by_region(value: Value) -> bool:
    """Whether storing it would cost an array, or would end the region."""
    if isinstance(value, Array):
        return not isinstance(value.memory, Existing)
    return isinstance(value, Transient | Bound) or (isinstance(value, Wrapper) and not value.host)


def _may_warn(node: Node) -> bool:
    return isinstance(node, Elementwise | Reduce) and PRIMITIVES[node.op].warns and not node.origin.is_quiet


def _is_zero(node: Node) -> bool:
    source = node.operands[0] if isinstance(node, View) else node
    return isinstance(source, Constant) and not any(source.value.tobytes())
