"""Many turns of a loop in one native call, and long cells."""

import numpy as np
import pytest
from running import traced
from tracing import Trace

from fuser_magic.backends import Placement, Program, ProgramOptions
from fuser_magic.graph.nodes import Write


def smoothing(u, scale):
    """`u[1:-1, 1:-1] = (u[2:, 1:-1] + u[1:-1, :-2]) * scale`, with every view placed in `u`."""
    trace = Trace()
    trace.write(u[1:-1, 1:-1], (trace.input(u[2:, 1:-1]) + trace.input(u[1:-1, :-2])) * scale)
    trace.finish()
    views = {node: trace.arguments[node] for node in trace.graph.inputs} | trace.targets
    placements = {node: Placement(0, view.ctypes.data - u.ctypes.data) for node, view in views.items()}
    assert any(isinstance(node, Write) for node in placements)
    return Program(trace.graph, placements, ProgramOptions())


@pytest.mark.parametrize("iterations", [1, 8, 9])
@pytest.mark.parametrize("scale", [0.4, 1e60, 1e70])
@pytest.mark.parametrize("layout", [np.array, np.asfortranarray, lambda u: u[:, :-1]])
def test_a_stencil_in_place_takes_iterations_with_a_spare(iterations, scale, layout):
    u = layout(np.random.default_rng(0).random((40, 50)))
    program, expected = smoothing(u, scale), u.copy()
    with np.errstate(over="ignore"):
        for _ in range(iterations):
            expected[1:-1, 1:-1] = (expected[2:, 1:-1] + expected[1:-1, :-2]) * scale
    faults, _ = program.repeat((u,), (), counters := program.new_counters(), iterations, [])
    np.testing.assert_array_equal(u, expected)
    assert {fault.kind for fault in faults} == ({"over"} if np.isinf(expected).any() else set())
    copies = 0 if iterations > 1 and u.flags.forc else iterations
    assert [launches for launches, _ in program.read(counters)] == [iterations, copies]


def test_an_array_that_is_passed_twice_gets_no_spare():
    u = np.random.default_rng(0).random((40, 50))
    program = smoothing(u, 0.4)
    program.repeat((u, u[3]), (), counters := program.new_counters(), 9, [])
    assert [launches for launches, _ in program.read(counters)] == [9, 9]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_function_used_many_times_is_defined_once(dtype):
    def iterate(x):
        for _ in range(40):
            x = x.apply("sin")
        return x

    compiled = traced(iterate, np.linspace(-1e4, 1e4, 99, dtype=dtype))
    assert not compiled.run()
    assert compiled.program.kernels[0].source().count("@sin.") > 40
    np.testing.assert_allclose(compiled.results[0], compiled.expected[0], rtol=40 * np.finfo(dtype).eps)
