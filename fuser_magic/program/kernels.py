"""From a graph to its kernels as loop IR, and what a back end must provide to run them."""

from __future__ import annotations

import hashlib
import importlib
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

from fuser_magic.dump import dump
from fuser_magic.fusion.groups import Group
from fuser_magic.graph.nodes import Graph, Node, Scalar, Shape, Write
from fuser_magic.loops.faults import tolerating_nan, with_checks
from fuser_magic.loops.ir import Fault, Kernel
from fuser_magic.loops.printer import print_kernel
from fuser_magic.program.traffic import bytes_moved
from fuser_magic.runtime.collector import collector_paused
from fuser_magic.schedule.core.manual import schedule_region
from fuser_magic.schedule.core.nesting import Nest, nest
from fuser_magic.schedule.core.schedule import Schedule


class Placement(NamedTuple):
    """Where a node's first element is."""

    array: Hashable  # in a program, a variable
    offset: int  # in bytes, from that array's data pointer


def arrays_of(placements: Mapping[Node, Placement]) -> list[Any]:
    """In the order in which an executable takes them."""
    return list(dict.fromkeys(array for array, _ in placements.values()))


def numbered(placements: Mapping[Node, Placement]) -> dict[Node, tuple[int, int]]:
    """With each array's position in `arrays_of`."""
    positions = {array: position for position, array in enumerate(arrays_of(placements))}
    return {node: (positions[array], offset) for node, (array, offset) in placements.items()}


@dataclass(frozen=True)
class KernelOptions:
    device: str = "cpu"
    fast_math: bool = False
    schedule: Callable[[Any], object] | None = None
    elsewhere: Collection[str] | None = ()  # the names of the cell's other regions; None in a function that it calls


@dataclass(frozen=True, eq=False)
class Variant:
    """A kernel with the checks that find its floating-point faults."""

    kernel: Kernel
    strides: Mapping[Node, Shape]  # of its arrays
    fast_math: bool

    @cached_property
    def key(self) -> str:
        text = print_kernel(self.kernel, anonymous=True)
        return hashlib.sha256(f"fast_math={self.fast_math}\n{text}".encode()).hexdigest()


@dataclass(frozen=True, eq=False)
class PlannedKernel:
    group: Group
    nest: Nest
    kernel: Kernel
    options: KernelOptions
    can_rerun: bool  # when it ends, the program has not yet overwritten anything
    placements: Mapping[Node, Placement]

    @cached_property
    def fast(self) -> Variant:
        return Variant(with_checks(self.kernel, checked=False), self.group.strides, self.options.fast_math)

    @cached_property
    def tolerant(self) -> Variant:
        """It takes the fast variant's place once that has met data with NaN."""
        return Variant(tolerating_nan(self.kernel), self.group.strides, self.options.fast_math)

    @cached_property
    def checked(self) -> Variant:
        """Where the fast variant runs first, this one is compiled lazily, after that reports a non-finite value."""
        checked = with_checks(self.kernel, checked=True, screen=self.can_rerun)
        return Variant(checked, self.group.strides, self.options.fast_math)

    @property
    def first_variant(self) -> Variant:
        return self.fast if self.can_rerun else self.checked

    @property
    def key(self) -> str:
        """Equal for kernels with the same code."""
        return f"{self.device}-{self.first_variant.key}"

    @property
    def device(self) -> str:
        return self.options.device

    @cached_property
    def bytes(self) -> int:
        return bytes_moved(self.kernel, self.group, self.placements)

    def source(self) -> str:
        return backend_for(self.device).source(self)

    def assembly(self) -> str:
        return backend_for(self.device).assembly(self)


class Reach(NamedTuple):
    """How far away a task's furthest dependences are. Task `n` is row `n % height` of plane `n // height`."""

    planes: int
    rows: int = 0
    height: int = 1

    def __str__(self) -> str:
        return str(self.planes) if self.height == 1 else f"{self.planes} across planes and {self.rows} within them"


class Repeated(NamedTuple):
    faults: Sequence[Fault]
    iterations: int  # how many were taken, each of them whole


class Executable(Protocol):
    """Adjacent launches on one device, for arrays of fixed layouts. Any number of threads may run it.

    `run(arrays, scalars, counters, threads, quiet)` returns the faults that the data raised. With `quiet` only an
    "error" is looked for. An error ends the run after the kernel that finds it.
    `repeat(..., iterations, swaps, ...)` takes the fields of a program's `For`, with pairs of positions in `swaps`.
    """

    @property
    def kernels(self) -> Sequence[PlannedKernel]: ...

    @property
    def run(self) -> Callable[..., Sequence[Fault]]: ...

    @property
    def repeat(self) -> Callable[..., Repeated]: ...

    def load(self, quickly: bool = False) -> None:
        """Compiles the kernels, or finds them in the cache.

        Code that is compiled `quickly` may be slower, with the same bits, until it is loaded again.
        """

    @property
    def new_counters(self) -> Callable[[], Any]: ...

    def read(self, counters: Any) -> list[tuple[int, float]]:
        """The launches and the seconds of each kernel, over the runs that had these counters."""


class Backend(Protocol):
    def prepare(self) -> None:
        """Does ahead of time what the first kernel would have to, or raises `DeviceError`."""

    def planned_for(self) -> str:
        """All that a plan depends on besides its graph. Empty if plans are not to be cached."""

    def groups(self, graph: Graph, placements: Mapping[Node, Placement]) -> list[Group]: ...

    def schedule(self, group: Group) -> Schedule: ...

    def lower(self, nest: Nest) -> Kernel: ...

    def source(self, planned: PlannedKernel) -> str: ...

    def assembly(self, planned: PlannedKernel) -> str: ...

    def executable(
        self, scalars: Sequence[Scalar], kernels: Sequence[PlannedKernel], placements: Mapping[Node, Placement]
    ) -> Executable: ...


def backend_for(device: str) -> Backend:
    backend: Backend = importlib.import_module(f"fuser_magic.backends.{device}.backend").BACKEND
    return backend


def swapped(arrays: tuple[Any, ...], swaps: Sequence[tuple[int, int]]) -> tuple[Any, ...]:
    places = {here: there for pair in swaps for here, there in (pair, pair[::-1])}
    return tuple(arrays[places.get(place, place)] for place in range(len(arrays)))


@collector_paused()
def plan_kernels(
    graph: Graph, options: KernelOptions, placements: Mapping[Node, Placement] = {}
) -> list[PlannedKernel]:
    """Raises `ScheduleError` for an illegal schedule."""
    dump("graph", graph)
    backend, kernels, can_rerun = backend_for(options.device), [], True
    groups = partial(backend.groups, graph, placements)
    for group, by_hand in schedule_region(graph, groups, options.schedule, options.elsewhere):
        nested = nest(by_hand or backend.schedule(group))
        kernel = backend.lower(nested)
        can_rerun = can_rerun and not any(isinstance(buffer.node, Write) for buffer in kernel.arrays)
        kernels.append(PlannedKernel(group, nested, kernel, options, can_rerun, placements))
        dump("group", group)
        dump("schedule", nested.schedule)
        dump("nest", nested)
        dump("loops", partial(print_kernel, kernel))
        dump("source", kernels[-1].source)
    return kernels


def executable_for(graph: Graph, placements: Mapping[Node, Placement], options: KernelOptions) -> Executable:
    """For a graph by itself, with no program around it."""
    return backend_for(options.device).executable(graph.scalars, plan_kernels(graph, options, placements), placements)
