"""A graph made ready to run, for arrays of fixed shapes and strides. It holds none of them."""

from __future__ import annotations

from collections.abc import Mapping

from fuser_magic.graph.nodes import Graph, Node
from fuser_magic.program.backend import Placement, ProgramOptions, backend_for
from fuser_magic.program.kernels import PlannedKernel, plan_kernels

__all__ = ["Placement", "PlannedKernel", "Program", "ProgramOptions", "prepare"]


def prepare(device: str = "cpu") -> None:
    """Does ahead of time what the first program would have to: imports the compiler, and builds the driver."""
    backend_for(device).prepare()


class Program:
    """Making one only plans, and raises `ScheduleError` for an illegal schedule. Any number of threads may run it.

    load(): compiles or finds the kernels. `run` and `repeat` do it if need be.
    new_tally(), read(tally): a tally adds up `(launches, seconds)` for each kernel, over the runs of one thread.
    run(arrays, scalars, tally, threads=None, quiet=False): returns the faults that the data raised. With `quiet`
        only an "error" is looked for. An error ends the run after the kernel that finds it.
    repeat(arrays, scalars, tally, turns, swaps, threads=None, quiet=False): runs up to `turns` times, and after
        each exchanges the pairs of positions in `swaps`. It returns the faults and how many turns it took, which is
        fewer if an interrupt is being held back, or if they would take long.
    """

    def __init__(self, graph: Graph, placements: Mapping[Node, Placement], options: ProgramOptions) -> None:
        self.kernels = plan_kernels(graph, options, placements)
        executable = backend_for(options.device).executable(graph, self.kernels, placements)
        # Bound here and not wrapped, since one more call would show in the time of a small run.
        self.run, self.repeat = executable.run, executable.repeat
        self.new_counters, self.read = executable.new_counters, executable.read
        self.load = executable.load
