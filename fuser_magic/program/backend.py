"""What a device must provide. `backend_for` is the one place that knows which devices there are."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from fuser_magic.fusion.groups import Group
from fuser_magic.graph.nodes import Graph, Node
from fuser_magic.loops.ir import Fault, Kernel
from fuser_magic.schedule.core.nesting import Nest
from fuser_magic.schedule.core.schedule import Schedule

if TYPE_CHECKING:
    from fuser_magic.program.kernels import PlannedKernel

# Each has a `BACKEND`, and is imported when first wanted.
_MODULES = {"cpu": "fuser_magic.backends.cpu.backend", "cuda": "fuser_magic.backends.cuda.backend"}


class Placement(NamedTuple):
    """Where a node's first element is."""

    array: int  # a position among the arrays passed to `run`
    offset: int  # in bytes, from that array's data pointer


@dataclass(frozen=True)
class ProgramOptions:
    device: str = "cpu"
    fast_math: bool = False
    schedule: Callable[[Any], object] | None = None
    elsewhere: Collection[str] = ()  # names that `schedule` may use, and that belong to other parts of the cell


class Repeated(NamedTuple):
    faults: Sequence[Fault]
    iterations: int  # how many were taken, each of them whole


def swapped(arrays: tuple[Any, ...], swaps: Sequence[tuple[int, int]]) -> tuple[Any, ...]:
    places = {here: there for pair in swaps for here, there in (pair, pair[::-1])}
    return tuple(arrays[places.get(place, place)] for place in range(len(arrays)))


class Executable(Protocol):
    """A program's kernels on one device. See `Program` for what each method means."""

    def load(self) -> None: ...

    def new_counters(self) -> Any: ...

    def read(self, counters: Any) -> list[tuple[int, float]]: ...

    def run(
        self,
        arrays: tuple[Any, ...],
        scalars: tuple[Any, ...],
        counters: Any,
        threads: int | None = None,
        quiet: bool = False,
    ) -> Sequence[Fault]: ...

    def repeat(
        self,
        arrays: tuple[Any, ...],
        scalars: tuple[Any, ...],
        counters: Any,
        iterations: int,
        swaps: Sequence[tuple[int, int]],
        threads: int | None = None,
        quiet: bool = False,
    ) -> Repeated: ...


class Backend(Protocol):
    def prepare(self) -> None: ...

    def groups(self, graph: Graph, placements: Mapping[Node, Placement]) -> list[Group]: ...

    def schedule(self, group: Group) -> Schedule: ...

    def lower(self, nest: Nest) -> Kernel: ...

    def source(self, planned: PlannedKernel) -> str: ...

    def assembly(self, planned: PlannedKernel) -> str: ...

    def executable(
        self, graph: Graph, kernels: Sequence[PlannedKernel], placements: Mapping[Node, Placement]
    ) -> Executable: ...


def backend_for(device: str) -> Backend:
    backend: Backend = importlib.import_module(_MODULES[device]).BACKEND
    return backend
