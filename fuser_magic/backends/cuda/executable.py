"""Runs a program on CuPy's current device and stream, with memory from CuPy's pool."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from fuser_magic.backends.cuda import toolkit
from fuser_magic.backends.cuda.codegen import ALIGNMENT, CudaKernel
from fuser_magic.backends.cuda.copies import Copies
from fuser_magic.backends.cuda.early_loads import with_early_loads
from fuser_magic.backends.cuda.errors_only import with_errors_only
from fuser_magic.backends.cuda.graphs import GraphCache, graph_length
from fuser_magic.backends.cuda.launcher import Arguments, Launcher
from fuser_magic.graph.nodes import Node, Scalar
from fuser_magic.loops.ir import Buffer, Fault
from fuser_magic.program.kernels import Placement, PlannedKernel, Reach, Repeated, numbered, swapped
from fuser_magic.runtime import interrupts
from fuser_magic.runtime.arena import aligned, lay_out

_MOST_TIMED_RUNS = 8  # events cost about as much as a launch, and a graph has none
_MOST_ITERATIONS_IN_A_CALL = 1 << 14  # guards are checked between calls, so that another thread can end a loop
_STATUS = np.dtype(np.int32)


def code_of(planned: PlannedKernel, misaligned: Collection[Buffer] = ()) -> CudaKernel:
    return CudaKernel(with_early_loads(with_errors_only(planned.fast.kernel)), planned.group.names, misaligned)


class CudaCounters:
    wants_times = False

    def __init__(self, kernels: int) -> None:
        self.launches = [0] * kernels
        self.events: list[list[Any]] = []  # for each timed run, one before each kernel and one after the last
        self.copy_seconds = 0.0


class CudaExecutable:
    def __init__(
        self, scalars: Sequence[Scalar], kernels: Sequence[PlannedKernel], placements: Mapping[Node, Placement]
    ) -> None:
        self.kernels, self._scalars, self._codes = kernels, scalars, list(map(code_of, kernels))
        self._strides = {node: strides for planned in kernels for node, strides in planned.group.strides.items()}
        self._placements = {node: place for node, place in numbered(placements).items() if node in self._strides}
        offsets, start = lay_out([code.kernel for code in self._codes], placements, self._strides)
        self._offsets: dict[Node | Buffer | int, int] = dict(offsets.items())  # in the arena
        self._status_offset = start
        for code in self._codes:  # scratch that does not fit on the chip follows, and each kernel reuses the room
            end = start
            for buffer, size in code.in_device_memory.items():
                if buffer not in self._offsets:
                    self._offsets[buffer], end = end, end + aligned(size)
            self._status_offset = max(self._status_offset, end)
        self._fallible = [position for position, code in enumerate(self._codes) if code.kernel.faults]
        self._offsets |= {p: self._status_offset + n * _STATUS.itemsize for n, p in enumerate(self._fallible)}
        self._arena_bytes = self._status_offset + len(self._fallible) * _STATUS.itemsize
        self._launchers: dict[tuple[int, frozenset[Node]], Launcher] = {}
        self._graphs = GraphCache()
        # An error is found only after a whole loop, which is then lost. So one that has failed goes step by step.
        self._most_iterations = 1 if self._fallible and not kernels[-1].can_rerun else _MOST_ITERATIONS_IN_A_CALL

    def load(self, quickly: bool = False) -> None:
        self._launcher_for(frozenset())

    def _launcher_for(self, misaligned: frozenset[Node]) -> Launcher:
        """Wide loads need aligned arrays, and only a run can tell which are."""
        if (key := (device := toolkit.current_device(), misaligned)) not in self._launchers:
            codes = [
                CudaKernel(code.kernel, code.labels, [b for b in code.kernel.arrays if b.node in misaligned])
                for code in self._codes
            ]
            fast_math, pointers = self.kernels[0].options.fast_math, [*self._placements, *self._offsets]
            self._launchers[key] = Launcher(device, codes, fast_math, pointers, self._scalars)
        return self._launchers[key]

    def new_counters(self) -> CudaCounters:
        return CudaCounters(len(self.kernels))

    def read(self, counters: CudaCounters) -> list[tuple[int, float]]:
        """Waits for the timed runs, if there are any. The others are taken to have lasted as long, on average."""
        totals = []
        for place, launches in enumerate(counters.launches):
            spans = [events[place : place + 2] for events in counters.events if len(events) > place + 1]
            for _, end in spans:
                end.synchronize()
            milliseconds = [toolkit.cupy().cuda.get_elapsed_time(*span) for span in spans]
            totals.append((launches, 1e-3 * launches * sum(milliseconds) / max(len(spans), 1)))
        return totals

    def run(
        self,
        arrays: tuple[Any, ...],
        scalars: tuple[Any, ...],
        counters: CudaCounters,
        threads: int | None = None,
        quiet: bool = False,
    ) -> Sequence[Fault]:
        return self.repeat(arrays, scalars, counters, threads, quiet, 1).faults

    def repeat(
        self,
        arrays: tuple[Any, ...],
        scalars: tuple[Any, ...],
        counters: CudaCounters,
        threads: int | None,
        quiet: bool,
        iterations: int,
        swaps: Sequence[tuple[int, int]] = (),
        is_interchanged: bool = False,
        keeps_previous: bool = True,
        reach: Reach | None = None,
    ) -> Repeated:
        most, stream = self._most_iterations, toolkit.cupy().cuda.get_current_stream()
        iterations = min(iterations, most + (iterations - most) % 2 * (most > 1))  # double buffering plans a parity
        by_parity = [self._addresses_in(each) for each in ((arrays, swapped(arrays, swaps)) if swaps else (arrays,))]
        on_host = [node for node, (place, _) in self._placements.items() if isinstance(arrays[place], np.ndarray)]
        if not on_host:
            return self._launch(by_parity, scalars, counters, iterations, stream)
        started = time.perf_counter()
        copies = Copies([{node: side[node] for node in on_host} for side in by_parity], self._strides, stream)
        copies.send()
        counters.copy_seconds += time.perf_counter() - started
        by_parity = [side | {node: copies.on_device(side[node]) for node in on_host} for side in by_parity]
        faults, taken = repeated = self._launch(by_parity, scalars, counters, iterations, stream)
        if not faults and (results := copies.results_of(range(taken)[-1 - keeps_previous :])):
            stream.synchronize()  # so that the kernels' time is not counted
            started = time.perf_counter()
            copies.bring_back(results)
            counters.copy_seconds += time.perf_counter() - started
        return repeated

    def _addresses_in(self, arrays: tuple[Any, ...]) -> dict[Node, int]:
        return {
            node: offset + (array.ctypes.data if isinstance(array := arrays[place], np.ndarray) else array.data.ptr)
            for node, (place, offset) in self._placements.items()
        }

    def _launch(
        self,
        by_parity: Sequence[Mapping[Node, int]],
        scalars: tuple[Any, ...],
        counters: CudaCounters,
        iterations: int,
        stream: Any,
    ) -> Repeated:
        """All memory is allocated before the first launch, so running out of it changes nothing."""
        cuda = toolkit.cupy().cuda
        launcher = self._launcher_for(frozenset(n for side in by_parity for n, at in side.items() if at % ALIGNMENT))
        # It is freed on return, but the pool gives it out again only to later work on this stream.
        arena = cuda.alloc(self._arena_bytes) if self._arena_bytes else None
        first = arena.ptr if arena else 0
        in_arena, status = [first + offset for offset in self._offsets.values()], first + self._status_offset
        if self._fallible:
            cuda.runtime.memsetAsync(status, 0, len(self._fallible) * _STATUS.itemsize, stream.ptr)
        arguments = [launcher.packed([*side.values(), *in_arena], scalars) for side in by_parity]
        faults, taken = self._iterate(launcher, arguments, counters, iterations, stream, status)
        launcher.unused += arguments
        if faults:
            self._most_iterations = 1
        return Repeated(faults, 1 if faults else taken)

    def _iterate(
        self,
        launcher: Launcher,
        by_parity: Sequence[Arguments],
        counters: CudaCounters,
        iterations: int,
        stream: Any,
        status: int,
    ) -> Repeated:
        timed = _MOST_TIMED_RUNS if counters.wants_times and len(counters.events) < _MOST_TIMED_RUNS else 0
        length = self._graph_length(iterations - timed, stream) if iterations > 1 else 0
        graph = self._graphs.graph_of(launcher, len(self.kernels), by_parity, length) if length else None
        taken, is_checked = 0, not self._fallible
        while taken < iterations and not (taken and interrupts.FLAGS.arrived):
            if graph and timed <= taken <= iterations - length:
                graph.launch(stream)
                counters.launches = [launches + length for launches in counters.launches]
                taken += length
                continue
            events = [_event_now()] if taken < timed else []
            counters.events += [events] if events else []
            for position, planned in enumerate(self.kernels):
                if not (is_checked or planned.can_rerun or position <= self._fallible[0]):  # it overwrites an array
                    if faults := self._faults_at(status, stream):
                        return Repeated(faults, 1)
                    is_checked = position > self._fallible[-1]
                launcher.launch(position, by_parity[taken % len(by_parity)], stream.ptr)
                counters.launches[position] += 1
                events += [_event_now()] if events else []
            taken += 1
        return Repeated(() if is_checked else self._faults_at(status, stream), taken)

    def _graph_length(self, iterations: int, stream: Any) -> int:
        launches = sum(len(code.kernel.phases) for code in self._codes)
        length = graph_length(iterations, launches, sum(planned.bytes for planned in self.kernels))
        return 0 if length and stream.is_capturing() else length  # the user is making a graph of their own

    def _faults_at(self, status: int, stream: Any) -> Sequence[Fault]:
        """Waits for the kernels. Each has a status, which is 0 or else one more than the number of a fault."""
        runtime, found = toolkit.cupy().cuda.runtime, np.zeros(len(self._fallible), _STATUS)
        runtime.memcpyAsync(found.ctypes.data, status, found.nbytes, runtime.memcpyDeviceToHost, stream.ptr)
        stream.synchronize()
        return [self._codes[place].kernel.faults[each - 1] for place, each in zip(self._fallible, found) if each][:1]


def _event_now() -> Any:
    event = toolkit.cupy().cuda.Event()
    event.record()
    return event
