"""Runs a program on CuPy's current device and stream, with memory from CuPy's pool."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from fuser_magic.backends.cuda import toolkit
from fuser_magic.backends.cuda.codegen import ALIGNMENT, CudaKernel, phase_symbol
from fuser_magic.backends.cuda.copies import Copies
from fuser_magic.backends.cuda.errors_only import with_errors_only
from fuser_magic.errors import DeviceError
from fuser_magic.graph.nodes import Node, Scalar
from fuser_magic.loops.ir import Buffer, Fault
from fuser_magic.program.kernels import Placement, PlannedKernel, Repeated, numbered, swapped
from fuser_magic.runtime import interrupts, kernel_cache
from fuser_magic.runtime.arena import aligned, lay_out
from fuser_magic.symbolic import Size

_MOST_TIMED_RUNS = 64  # events cost about as much as a launch


def code_of(planned: PlannedKernel, misaligned: Collection[Buffer] = ()) -> CudaKernel:
    return CudaKernel(with_errors_only(planned.fast.kernel), planned.group.names, misaligned)


class CudaCounters:
    def __init__(self, kernels: int) -> None:
        self.launches = [0] * kernels
        self.events: list[list[Any]] = []  # for each timed run, one before each kernel and one after the last
        self.copy_seconds = 0.0


class _Binary:
    """Compiled code, which each device loads when it first needs it."""

    def __init__(self, code: bytes) -> None:
        self._code = code
        self._modules: dict[int, Any] = {}

    def module_on(self, device: int) -> Any:
        if device not in self._modules:
            module = toolkit.cupy().cuda.Module()
            module.load(self._code)
            self._modules[device] = module
        return self._modules[device]


def _cache_key(code: CudaKernel, target: str, fast_math: bool) -> str:
    digest = hashlib.sha256(code.source(anonymous=True).encode()).hexdigest()
    return f"cuda {digest} {target} nvrtc={toolkit.cupy().cuda.nvrtc.getVersion()} {fast_math=}"


class _Launcher:
    """One kernel, loaded on the current device."""

    def __init__(self, code: CudaKernel, fast_math: bool) -> None:
        self.code, device = code, toolkit.cupy().cuda.Device()
        target = toolkit.target_for(int(device.compute_capability))
        grids, limits = [phase.tasks.value for phase in code.kernel.phases], device.attributes
        if max(grids) > limits["MaxGridDimX"] or np.prod(code.block) > limits["MaxThreadsPerBlock"]:
            raise DeviceError(f"this GPU cannot launch {max(grids)} blocks of {code.block} threads")
        binary = kernel_cache.fetch(
            _cache_key(code, target, fast_math),
            lambda: toolkit.compiled(code.source(), target, fast_math=fast_math)[0],
            _Binary,
        )
        module = binary.module_on(device.id)
        self._phases = [(module.get_function(phase_symbol(number)), (grid,)) for number, grid in enumerate(grids)]
        index = np.int64 if code.has_wide_indices else np.int32
        self._sizes = tuple(index(size.value) for size in code.parameters if isinstance(size, Size))
        varying = (parameter for parameter in code.parameters if not isinstance(parameter, Size))
        self._varying = [(each.node or each) if isinstance(each, Buffer) else each for each in varying]

    def launch(self, arguments: Mapping[Node | Buffer, Any], *status: Any) -> None:
        packed = (*map(arguments.__getitem__, self._varying), *self._sizes, *status)
        for function, grid in self._phases:
            function(grid, self.code.block, packed)


class CudaExecutable:
    def __init__(
        self, scalars: Sequence[Scalar], kernels: Sequence[PlannedKernel], placements: Mapping[Node, Placement]
    ) -> None:
        self.kernels, self._scalars, self._codes = kernels, scalars, list(map(code_of, kernels))
        self._strides = {node: strides for planned in kernels for node, strides in planned.group.strides.items()}
        self._placements = {node: place for node, place in numbered(placements).items() if node in self._strides}
        self._offsets, start = lay_out([code.kernel for code in self._codes], placements, self._strides)
        self._arena_bytes = start
        for code in self._codes:  # scratch that does not fit on the chip follows, and each kernel reuses the room
            end = start
            for buffer, size in code.in_device_memory.items():
                if buffer not in self._offsets:
                    self._offsets[buffer], end = end, end + aligned(size)
            self._arena_bytes = max(self._arena_bytes, end)
        self._launchers: dict[tuple[int, tuple[Node, ...]], list[_Launcher]] = {}

    def load(self) -> None:
        self._launchers_for(toolkit.cupy().cuda.runtime.getDevice(), ())

    def _launchers_for(self, device: int, misaligned: tuple[Node, ...]) -> list[_Launcher]:
        """Wide loads need aligned arrays, and only a run can tell which are."""
        if (device, misaligned) not in self._launchers:
            self._launchers[device, misaligned] = [
                _Launcher(
                    CudaKernel(code.kernel, code.labels, [b for b in code.kernel.arrays if b.node in misaligned]),
                    planned.options.fast_math,
                )
                for code, planned in zip(self._codes, self.kernels)
            ]
        return self._launchers[device, misaligned]

    def new_counters(self) -> CudaCounters:
        return CudaCounters(len(self.kernels))

    def read(self, counters: CudaCounters) -> list[tuple[int, float]]:
        """Waits for the timed runs. The others are taken to have lasted as long, on average."""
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
        pointers, on_host = {}, {}
        for node, (place, offset) in self._placements.items():
            if isinstance(array := arrays[place], np.ndarray):
                on_host[node] = array.ctypes.data + offset
            else:
                pointers[node] = array.data.ptr + offset
        if not on_host:
            return self._launch(pointers, scalars, counters)
        started = time.perf_counter()
        copies = Copies(on_host, self._strides)
        counters.copy_seconds += time.perf_counter() - started
        faults = self._launch(pointers | copies.pointers, scalars, counters)
        if copies.has_results and not faults:
            toolkit.cupy().cuda.get_current_stream().synchronize()  # so that the kernels' time is not counted
            started = time.perf_counter()
            copies.bring_back()
            counters.copy_seconds += time.perf_counter() - started
        return faults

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
    ) -> Repeated:
        for iteration in range(1, iterations + 1):
            if (faults := self.run(arrays, scalars, counters)) or interrupts.FLAGS.arrived:
                return Repeated(faults, iteration)
            arrays = swapped(arrays, swaps)
        return Repeated((), iterations)

    def _launch(
        self, pointers: Mapping[Node, int], scalars: tuple[Any, ...], counters: CudaCounters
    ) -> Sequence[Fault]:
        """All memory is allocated before the first launch, so running out of it changes nothing."""
        cupy = toolkit.cupy()
        misaligned = tuple(node for node, pointer in pointers.items() if pointer % ALIGNMENT)
        launchers = self._launchers_for(cupy.cuda.runtime.getDevice(), misaligned)
        arguments: dict[Node | Buffer, Any] = {node: np.uint64(pointer) for node, pointer in pointers.items()}
        arguments.update((node, node.dtype.type(number)) for node, number in zip(self._scalars, scalars))
        if self._arena_bytes:  # freed on return, but the pool gives it out again only to later work on this stream
            arena = cupy.cuda.alloc(self._arena_bytes)
            arguments.update((thing, np.uint64(arena.ptr + offset)) for thing, offset in self._offsets.items())
        status = cupy.zeros(1, np.int32) if any(code.kernel.faults for code in self._codes) else None
        events = [_event_now(cupy)] if len(counters.events) < _MOST_TIMED_RUNS else []
        counters.events += [events] if events else []
        for place, launcher in enumerate(launchers):
            faults = launcher.code.kernel.faults
            launcher.launch(arguments, *([np.uint64(status.data.ptr)] if faults and status is not None else []))
            counters.launches[place] += 1
            events += [_event_now(cupy)] if events else []
            if faults and status is not None and (found := int(status.get()[0])):
                return [faults[found - 1]]
        return ()


def _event_now(cupy: Any) -> Any:
    event = cupy.cuda.Event()
    event.record()
    return event
