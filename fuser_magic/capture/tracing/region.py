"""Ends a trace: decides what must exist afterwards, and writes the graph and the plan's source."""

from __future__ import annotations

from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fuser_magic.capture.abstract.memory import Existing, as_real, interleaved
from fuser_magic.capture.abstract.meta import meta_like
from fuser_magic.capture.abstract.values import Array, Bound, Escape, Transient, Value
from fuser_magic.capture.adapters import Wrapper
from fuser_magic.capture.devices import allocate_on_gpu, launches_saved, zeros_on_gpu
from fuser_magic.capture.tracing.gain import estimate_fused, estimate_unfused
from fuser_magic.capture.tracing.places import DELETED, Places
from fuser_magic.capture.tracing.repetition import swaps_between_turns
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
from fuser_magic.runtime.backend import Placement


@dataclass
class Region:
    """Steps that run as one plan. It holds none of the user's values."""

    end: int  # the first step after it
    guards: list[str]
    constants: dict[str, Any]
    may_warn: bool
    reason: str = ""  # why it goes no further
    clear_until: int = 0  # the steps before this one were understood
    foresees_error: bool = False
    work: list[Origin] = field(default_factory=list)  # with none, the guards only say that Python should go on
    graph: Graph | None = None
    placements: Mapping[Node, Placement] = field(default_factory=dict)
    allocations: list[str] = field(default_factory=list)
    arrays: list[str] = field(default_factory=list)
    scalars: list[str] = field(default_factory=list)
    effects: list[str] = field(default_factory=list)
    writes: bool = False
    discards: bool = False  # it skips some arithmetic whose results are not used, and which NumPy might warn of
    has_variable_views: bool = False  # such as `a[:k]`
    on_gpu: bool = False  # its arrays are CuPy's
    unfused_seconds: float = 0.0  # a guess at NumPy's time for one run
    gain: float = 0.0  # the seconds that one run should save
    swaps: list[tuple[int, int]] | None = (
        None  # if its kernels can run many turns of a loop: results that become inputs
    )
    reads: frozenset[Hashable] = frozenset()  # the variables, attributes and items that it takes from before
    rebinds: bool = True  # something refers to another object afterwards


class Ending:
    def __init__(self, places: Places) -> None:
        self.places, self.t, self.host = places, places.trace, places.host
        self.results: dict[Array, str] = {}  # the new arrays that kernels fill
        self.positions: dict[Array | Existing, int] = {}  # among the arrays that the kernels are given
        self._allocations: list[str] = []
        self._effects: list[str] = []
        self._made: dict[int, str] = {}

    def region(self, end: int, dead: Container[str], pending: Mapping[int, Value], consumed: list[int]) -> Region:
        """`pending` holds the values of steps that later ones still need, and `consumed` those that none do."""
        t, stores = self.t, []
        for place, value in self.places.stores.values():
            if value is DELETED:
                popped = f"{place.holder.name}.pop({self.host.constant(place.key)}, None)"
                stores.append(popped if place.is_item else f"del {self.places.spell(place)}")
            elif place.variable not in dead:
                stores.append(f"{self.places.spell(place)} = {self._spell(value)}")
        stores += [f"values[{index}] = {self._spell(value)}" for index, value in pending.items()]
        stores += [f"del values[{index}]" for index in consumed]

        graph, placements = self._graph()
        whole = computed_whole(graph)
        if unchecked := [step for node, step in t.fallible.items() if node not in whole]:
            raise Escape("its data is checked for errors, and not all of its result is used", unchecked[0])
        self.places.guard_aliases()
        if not t.dry:
            t.accesses.guard_overlaps(self.host)
        region = Region(end, self.host.lines, self.host.constants, self.host.may_warn)
        region.on_gpu = bool(t.location.on_gpu)
        region.discards = any(_may_warn(node) for node in t.builder if node not in whole and node not in t.replaced)
        region.work = [performed.origin for performed in t.performed if performed.is_work]
        region.allocations, region.effects = (
            [*t.preparations, *self._allocations],
            [*t.effects, *self._effects, *stores],
        )
        if graph.outputs:
            region.graph, region.placements, region.writes = graph, placements, bool(t.accesses.writes)
            region.arrays = [a.host.name if isinstance(a, Existing) else self.results[a] for a in self.positions]
            region.scalars = [t.scalars[scalar].name for scalar in graph.scalars]
            region.swaps = swaps_between_turns(self.places, self.positions)
            region.has_variable_views = bool(t.accesses.used_by_host - t.accesses.peeked)
            region.reads = frozenset((*self.places.names_loaded, *(key for _, key in self.places.loaded)))
            region.rebinds = bool(region.swaps or self.places.stores.keys() - self.places.loaded.keys())
        region.unfused_seconds = estimate_unfused(t.performed, graph)
        region.gain = region.unfused_seconds - estimate_fused(graph)
        region.gain += launches_saved(len(region.work)) if region.on_gpu else 0
        return region

    def _spell(self, value: Value) -> str:
        """An expression, for after the kernels, that gives the real thing. One value gives one object."""
        if isinstance(value, Transient):
            raise Escape(value.why, value.step)
        if isinstance(value, slice):
            return f"slice({', '.join(map(self._spell, (value.start, value.stop, value.step)))})"
        if not isinstance(value, Array | Wrapper | Bound | tuple | list):
            return self.host.spell(value)
        if id(value) not in self._made:
            expression = self._make(value)
            self._made[id(value)] = name = f"r{len(self._effects)}"
            self._effects.append(f"{name} = {expression}")
        return self._made[id(value)]

    def _make(self, value: Array | Wrapper | Bound | tuple[Value, ...] | list[Value]) -> str:
        if isinstance(value, Wrapper):
            return value.host.name if value.host else value.rebuild(self._spell)
        if isinstance(value, Bound):
            return f"{self._spell(value.receiver)}.{value.method.name}"
        if isinstance(value, tuple | list):
            items = "".join(f"{self._spell(item)}, " for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        if value.parent is None and isinstance(value.memory, Existing):
            return value.memory.host.name
        whole = self._allocate(value) if value.parent is None else self._spell(value.parent)
        if self.t.dry:
            return self.host.constant(meta_like(value.ghost))
        if value.derive:
            return f"{self.host.constant(value.derive)}({whole})"
        return f"{whole}.item()" if value.as_python else f"{whole}[()]" if value.is_scalar else whole

    def _allocate(self, array: Array) -> str:
        name, constant, flags = f"o{len(self._allocations)}", self.host.constant, array.ghost.flags
        zeros, empty = (zeros_on_gpu, allocate_on_gpu) if self.t.location.on_gpu else (np.zeros, np.ndarray)
        arguments = f"{array.shape}, {constant(array.dtype)}"
        if flags.c_contiguous and all(map(_is_zero, array.parts)):  # the system has these pages ready
            allocation = f"{constant(zeros)}({arguments})"
        else:
            strides = "" if flags.c_contiguous else f", None, 0, {array.ghost.strides}"
            allocation = f"{constant(empty)}({arguments}{strides})"
            if not all(isinstance(part, Empty) for part in array.parts):
                self.results[array] = name
        self._allocations.append(f"{name} = {'None' if self.t.dry else allocation}")
        return name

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
            outputs.append(Output(node, as_real(array.ghost)[2]))
            place(node, array)
        for write, target in t.accesses.write_nodes().items():
            outputs.append(Output(write, write.strides))
            place(write, target.memory, target.memory.offset_of(target.ghost))
            names[write] = (target.label,) if target.label else ()

        needed = set(Graph((), (), tuple(outputs)).nodes)
        inputs = tuple(node for node in t.accesses.inputs if node in needed)
        for source in inputs:
            memory, ghost, label = t.accesses.inputs[source]
            place(source, memory, memory.offset_of(ghost))
            names[source] = (label,) if label else ()
        scalars = tuple(node for node in t.scalars if node in needed)
        names |= {
            node: (self.host.labels[t.scalars[node]],) for node in scalars if self.host.labels.get(t.scalars[node])
        }
        names = {node: given for node, given in names.items() if given and node in needed}
        return Graph(inputs, scalars, tuple(outputs), names), placements


def _may_warn(node: Node) -> bool:
    return isinstance(node, Elementwise | Reduce) and PRIMITIVES[node.op].warns and not node.origin.is_quiet


def _is_zero(node: Node) -> bool:
    source = node.operands[0] if isinstance(node, View) else node
    return isinstance(source, Constant) and not any(source.value.tobytes())
