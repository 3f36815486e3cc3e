"""What arrays hold as a region goes on. A write makes a new version of the memory that it touches."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fuser_magic.capture.abstract.ghosts import (
    MOST_OVERLAP_WORK,
    Overlap,
    address_of,
    element_strides,
    overlap_of,
    overlaps_itself,
)
from fuser_magic.capture.abstract.host import HostProgram
from fuser_magic.capture.abstract.mappings import may_map_one_file
from fuser_magic.capture.abstract.paths import ViewStep
from fuser_magic.capture.abstract.values import Array, Boundary, Ghost, Host, Parts, Stop
from fuser_magic.capture.devices import ghost_of, is_on_gpu
from fuser_magic.graph.builder import GraphBuilder
from fuser_magic.graph.nodes import DType, Input, Node, Origin, Shape, Write


@dataclass(eq=False)
class Temporary:
    """Memory that the region would allocate. It is allocated only if something needs it afterwards."""

    contents: Parts

    def read(self, array: Array) -> Parts:
        parts = self.contents
        for step in array.path:
            parts = step.get(array.trace.builder, parts)
        return parts

    def write(self, array: Array, parts: Parts) -> None:
        self.contents = _updated(array.trace.builder, self.contents, array.path, parts)


def _updated(builder: GraphBuilder, whole: Parts, path: Sequence[ViewStep], new: Parts) -> Parts:
    if not path:
        return new
    return path[0].put(builder, whole, _updated(builder, path[0].get(builder, whole), path[1:], new))


@dataclass(eq=False)
class Existing:
    """An array that is there before the region runs."""

    host: Host
    ghost: Ghost

    def read(self, array: Array) -> Parts:
        return array.trace.accesses.read(self, array)

    def write(self, array: Array, parts: Parts) -> None:
        array.trace.accesses.write(self, array, parts)

    def as_ndarray(self, host: HostProgram) -> str:
        """Its name in the plan, or that of its ghost if it is on a GPU."""
        if not is_on_gpu(self.host.value):
            return self.host.name
        return host.fetch(f"{host.constant(ghost_of)}({self.host.name})", self.ghost).name

    def offset_of(self, view: Ghost) -> int:
        return address_of(view) - address_of(self.ghost)


class Access(NamedTuple):
    memory: Existing
    ghost: Ghost
    label: str

    @property
    def components(self) -> list[Access]:
        """A complex array is two real ones, so that an update of it reads each in step with the write."""
        if self.ghost.dtype.kind != "c":
            return [self]
        return [
            Access(self.memory, getattr(self.ghost, p), self.label and f"{self.label}.{p}") for p in ("real", "imag")
        ]


class PendingWrite(NamedTuple):
    target: Access
    parts: Parts
    origin: Origin


@dataclass
class Accesses:
    """The region's reads and writes of existing memory. Arrays are told apart by address, and never by `.base`."""

    builder: GraphBuilder
    inputs: dict[Input, Access] = field(default_factory=dict)
    writes: list[PendingWrite] = field(default_factory=list)
    peeked: set[Existing] = field(default_factory=set)  # the host program reads elements of these
    used_by_host: set[Existing] = field(default_factory=set)  # it reads these, or takes views of them
    can_fail: bool = False  # a kernel may find an error in the data, and then its results are discarded
    _known: dict[tuple[object, ...], Input] = field(default_factory=dict)
    _used: dict[Existing, bool] = field(default_factory=dict)  # is it touched again after some write?

    def read(self, memory: Existing, array: Array) -> Parts:
        if (write := self._pending_write_to(memory, array.ghost)) is not None:
            return write.parts
        return tuple(map(self._input, Access(memory, array.ghost, array.label).components))

    def _input(self, access: Access) -> Input:
        shape, dtype, strides = as_real(access.ghost)
        key = access.memory, access.memory.offset_of(access.ghost), shape, dtype, strides
        if key not in self._known:
            self._known[key] = Input(shape, dtype, (), self.builder.origin, strides)
            self.inputs[self._known[key]] = access
        return self._known[key]

    def peek(self, memory: Existing, view: Ghost) -> None:
        if self._pending_write_to(memory, view):
            raise Boundary("it reads an element that the work before it writes")
        self.peeked.add(memory)

    def write(self, memory: Existing, array: Array, parts: Parts) -> None:
        if overlaps_itself(array.ghost):
            raise Stop("the target's elements share memory with each other")
        if self.can_fail:
            raise Boundary("nothing is written in place until the work before it has been checked for errors")
        _check_files_differ(memory, self._used)
        earlier = self._pending_write_to(memory, array.ghost)
        self.writes = [write for write in self.writes if write is not earlier]
        label = array.label or (earlier.target.label if earlier else "")
        self.writes.append(PendingWrite(Access(memory, array.ghost, label), parts, self.builder.origin))

    def allow_failure(self) -> None:
        if self.writes:
            raise Boundary("it may find an error in the data, and the writes before it could not be undone")
        self.can_fail = True

    def _pending_write_to(self, memory: Existing, view: Ghost) -> PendingWrite | None:
        _check_files_differ(memory, (write.target.memory for write in self.writes))
        self._used[memory] = bool(self.writes)
        for write in self.writes:
            match overlap_of(write.target.ghost, view):
                case Overlap.IDENTICAL:
                    return write
                case Overlap.PARTIAL:
                    raise Boundary("it overlaps part of an array that the work before it writes")
        return None

    def write_nodes(self) -> dict[Write, Access]:
        nodes = {}
        for whole, parts, origin in self.writes:
            self.builder.origin = origin
            for target, value in zip(whole.components, parts):
                overlaps = {node: overlap_of(target.ghost, read.ghost) for node, read in self.inputs.items()}
                replaces = next((node for node in overlaps if overlaps[node] is Overlap.IDENTICAL), None)
                others = tuple(n for n in overlaps if overlaps[n] is not Overlap.DISJOINT and n is not replaces)
                nodes[self.builder.write(value, element_strides(target.ghost), replaces, others)] = target
        return nodes

    def guard_overlaps(self, host: HostProgram) -> None:
        """Later runs must find the arrays sharing memory, or not, as they do now."""
        written = list(dict.fromkeys(write.target.memory for write in self.writes))
        for memory in written:
            host.require(f"{memory.as_ndarray(host)}.flags.writeable")
        others = [memory for memory in self._used if memory not in written]
        for first, second in (*itertools.combinations(written, 2), *itertools.product(written, others)):
            one, other = first.as_ndarray(host), second.as_ndarray(host)
            if first.host.value is second.host.value:
                host.require(f"{first.host.name} is {second.host.name}")
            elif overlap_of(first.ghost, second.ghost) is Overlap.DISJOINT:
                owners = f"{one} is not {other} and {one}.flags.owndata and {other}.flags.owndata"
                host.require(f"{owners} or {host.constant(_are_apart)}({one}, {other})")
            elif not self._assumes_the_worst(first, second):
                address = host.constant(address_of)
                host.require(f"{address}({other}) - {address}({one}) == {first.offset_of(second.ghost)}")

    def _assumes_the_worst(self, written: Existing, other: Existing) -> bool:
        """Whether `other` is only read, before any write, and the kernels already allow for any overlap."""
        targets = [target for write in self.writes for target in write.target.components]
        return not (self._used[other] or any(target.memory is other for target in targets)) and all(
            overlap_of(target.ghost, read.ghost) is Overlap.PARTIAL
            for target in targets
            for read in self.inputs.values()
            if target.memory is written and read.memory is other
        )


def overlap_between(first: Array, second: Array) -> Overlap:
    """The ghosts of different temporaries have the same made-up addresses."""
    may_share = first.memory is second.memory or all(isinstance(a.memory, Existing) for a in (first, second))
    return overlap_of(first.ghost, second.ghost) if may_share else Overlap.DISJOINT


def _check_files_differ(memory: Existing, others: Iterable[Existing]) -> None:
    if any(may_map_one_file(memory.ghost, other.ghost) for other in others):
        raise Boundary("it writes to a file that the work beside it may use through another memory map")


def _are_apart(first: Ghost, second: Ghost) -> bool:
    return not (np.shares_memory(first, second, MOST_OVERLAP_WORK) or may_map_one_file(first, second))  # type: ignore[arg-type]


def as_real(ghost: Ghost) -> tuple[Shape, DType, Shape]:
    """Shape, dtype and strides as the graph sees a result: a complex one is a real one with a last axis of 2."""
    if ghost.dtype.kind != "c":
        return ghost.shape, ghost.dtype, element_strides(ghost)
    return (*ghost.shape, 2), ghost.real.dtype, (*(2 * stride for stride in element_strides(ghost)), 1)


def interleaved(builder: GraphBuilder, parts: Parts) -> Node:
    if len(parts) == 1:
        return parts[0]
    return builder.join([builder.reshape(part, (*part.shape, 1)) for part in parts], -1)
