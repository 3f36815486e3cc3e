"""Runs a traced graph as a compiled program."""

import numpy as np

from fuser_magic.graph.nodes import Write
from fuser_magic.runtime.program import Placement, Program, ProgramOptions


class Compiled:
    """`arrays` has one array for each input and output, by node. `allocate` makes those of new outputs."""

    def __init__(self, trace, allocate=np.empty, **options):
        self.trace, graph = trace, trace.graph
        self.arrays = {node: trace.arguments[node] for node in graph.inputs} | trace.targets
        for output in graph.outputs:
            if not isinstance(output.node, Write):
                self.arrays[output.node] = allocate(output.node.shape, output.node.dtype)
        placements = {node: Placement(position, 0) for position, node in enumerate(self.arrays)}
        self.program = Program(graph, placements, ProgramOptions(**options))
        self.tally = self.program.new_tally()
        self.arguments = tuple(self.arrays.values()), tuple(trace.arguments[node] for node in graph.scalars), self.tally

    def run(self, **keywords):
        return self.program.run(*self.arguments, **keywords)

    @property
    def results(self):
        return [self.arrays[output.node] for output in self.trace.graph.outputs]

    @property
    def expected(self):
        return [self.trace.expected[output.node] for output in self.trace.graph.outputs]
