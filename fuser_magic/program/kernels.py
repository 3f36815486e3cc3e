"""From a graph to its kernels as loop IR, for any device."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from fuser_magic.fusion.groups import Group, single_group
from fuser_magic.graph.nodes import Graph, Node, Shape, Write
from fuser_magic.loops.faults import with_checks
from fuser_magic.loops.ir import Kernel
from fuser_magic.loops.printer import print_kernel
from fuser_magic.program.backend import Placement, ProgramOptions, backend_for
from fuser_magic.program.traffic import bytes_moved
from fuser_magic.runtime.collector import collector_paused
from fuser_magic.schedule.core.manual import schedule_by_hand
from fuser_magic.schedule.core.nesting import Nest, nest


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
    options: ProgramOptions
    can_rerun: bool  # when it ends, the program has not yet overwritten anything
    placements: Mapping[Node, Placement]

    @cached_property
    def fast(self) -> Variant:
        return Variant(with_checks(self.kernel, checked=False), self.group.strides, self.options.fast_math)

    @cached_property
    def checked(self) -> Variant:
        """One that could have watched is needed only once the data has shown infinity or NaN, and expects more."""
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
        return bytes_moved(self.kernel, self.placements)

    def source(self) -> str:
        return backend_for(self.device).source(self)

    def assembly(self) -> str:
        return backend_for(self.device).assembly(self)


@collector_paused()
def plan_kernels(
    graph: Graph, options: ProgramOptions, placements: Mapping[Node, Placement] = {}
) -> list[PlannedKernel]:
    backend, kernels, can_rerun = backend_for(options.device), [], True
    for group in [single_group(graph)] if options.schedule else backend.groups(graph, placements):
        by_hand = options.schedule
        nested = nest(schedule_by_hand(group, by_hand, options.elsewhere) if by_hand else backend.schedule(group))
        kernel = backend.lower(nested)
        can_rerun = can_rerun and not any(isinstance(buffer.node, Write) for buffer in kernel.arrays)
        kernels.append(PlannedKernel(group, nested, kernel, options, can_rerun, placements))
    return kernels
