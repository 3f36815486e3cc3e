"""Runs a traced graph as a compiled program."""

import os
import subprocess
import sys
import textwrap

import numpy as np
from tracing import Trace

from fuser_magic.graph.nodes import Write
from fuser_magic.program.kernels import KernelOptions, Placement, executable_for


class Compiled:
    """`arrays` has one array for each input and output, by node. `allocate` makes those of new outputs."""

    def __init__(self, trace, allocate=np.empty, **options):
        self.trace, graph = trace, trace.graph
        self.arrays = {node: trace.arguments[node] for node in graph.inputs} | trace.targets
        for output in graph.outputs:
            if not isinstance(output.node, Write):
                self.arrays[output.node] = allocate(output.node.shape, output.node.dtype)
        placements = {node: Placement(position, 0) for position, node in enumerate(self.arrays)}
        self.program = executable_for(graph, placements, KernelOptions(**options))
        self.counters = self.program.new_counters()
        self.arguments = (
            tuple(self.arrays.values()),
            tuple(trace.arguments[node] for node in graph.scalars),
            self.counters,
        )

    def run(self, **keywords):
        return self.program.run(*self.arguments, **keywords)

    @property
    def results(self):
        return [self.arrays[output.node] for output in self.trace.graph.outputs]

    @property
    def expected(self):
        return [self.trace.expected[output.node] for output in self.trace.graph.outputs]


def traced(function, *arrays, **options):
    """`function` of traced inputs, which returns the one result or else writes."""
    trace = Trace()
    result = function(*map(trace.input, arrays))
    return Compiled(trace.finish(**{} if result is None else {"y": result}), **options)


def python(script, **environment):
    """Starts a process that can import what the tests can."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment}
    command = [sys.executable, "-c", f"import numpy as np\nfrom running import *\n{textwrap.dedent(script)}"]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def output_of(process):
    try:
        output = process.communicate(timeout=120)[0]
    finally:
        process.kill()
    assert process.returncode == 0
    return output.split()
