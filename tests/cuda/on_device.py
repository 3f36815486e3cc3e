"""Runs traced graphs and notebook cases on whichever CuPy is loaded: the real one, or the fake."""

import ast
import importlib

import numpy as np
from cells import Notebook, assert_same_run
from interpreting import assert_matches, strided

from fuser_magic import last_report
from fuser_magic.program.kernels import KernelOptions, Placement, executable_for

NOT_FOR_CUPY = (  # they use NumPy's scalar types as constructors, its generator, `ma`, `where=` or `ufunc.outer`
    "subnormals_survive",
    "random_numbers_are_numpys_own",
    "dropout",
    "other_draws_keep_their_order",
    "masked_arrays_keep_their_mask",
    "where_argument",
    "outer_of_a_ufunc",
)


class DeviceGenerator:
    """Draws NumPy's numbers, as device arrays."""

    def __init__(self):
        self._host = np.random.default_rng(0)

    def __getattr__(self, name):
        method = getattr(self._host, name)

        def draw(*args, **kwargs):
            drawn = method(*args, **kwargs)
            return importlib.import_module("cupy").asarray(drawn) if isinstance(drawn, np.ndarray) else drawn

        return draw


def program_of(trace, schedule=None):
    graph = trace.graph
    nodes = [*graph.inputs, *(output.node for output in graph.outputs)]
    placements = {node: Placement(place, 0) for place, node in enumerate(nodes)}
    return executable_for(graph, placements, KernelOptions("cuda", schedule=schedule))


def check_graph(trace, schedule=None, program=None):
    for node, actual in run_graph(trace, schedule, program).items():
        assert_matches(actual, trace.expected[node])


def run_graph(trace, schedule=None, program=None):
    """Arrays keep their strides and their overlaps on the device, so that writes in place really are."""
    graph, program, given = trace.graph, program or program_of(trace, schedule), {**trace.arguments, **trace.targets}
    arrays = {node: given[node] for node in graph.inputs}
    arrays |= {o.node: given[o.node] if o.node in given else strided(o.node, o.strides) for o in graph.outputs}
    uploaded = dict(zip(arrays, _uploaded(list(arrays.values()))))
    faults = program.run(tuple(uploaded.values()), tuple(given[s] for s in graph.scalars), program.new_counters())
    assert not faults
    return {node: uploaded[node].get() for node in trace.expected}


def _uploaded(arrays):
    cupy, bounds = importlib.import_module("cupy"), [np.lib.array_utils.byte_bounds(array) for array in arrays]
    spans = []
    for low, high in sorted(bounds):
        spans[-1:] = (
            [(spans[-1][0], max(spans[-1][1], high))] if spans and low < spans[-1][1] else [*spans[-1:], (low, high)]
        )
    memory = {
        low: cupy.asarray(np.ctypeslib.as_array((np.ctypeslib.ctypes.c_uint8 * (high - low)).from_address(low)))
        for low, high in spans
    }
    for array, (first, _) in zip(arrays, bounds):
        low = max(start for start in memory if start <= first)
        yield cupy.ndarray(array.shape, array.dtype, memory[low].data + (array.ctypes.data - low), array.strides)


def check_case_by_copying(case):
    """NumPy's arrays, with `--device cuda`. Only the CPU promises warnings, and kernels that serve every size."""
    with Notebook() as notebook:
        _compare(notebook, case, "--device cuda", lambda seen: seen)


def check_case_on_cupy(case):
    """Plain CuPy is the oracle."""
    cupy = importlib.import_module("cupy")

    def on_host(value):
        if isinstance(value, dict):
            return {key: on_host(item) for key, item in value.items()}
        if type(value) in (tuple, list):
            return type(value)(map(on_host, value))
        return ("on the GPU", value.get(), value.flags.c_contiguous) if isinstance(value, cupy.ndarray) else value

    setup = "import cupy as np, on_device\nrng = on_device.DeviceGenerator()\n"
    setup += case.get("setup", "").replace("numpy", "cupy")
    with Notebook() as notebook:
        _compare(notebook, {**case, "setup": setup}, "", on_host)


def _compare(notebook, case, options, comparable):
    plain = comparable(notebook.observe(case, ""))
    if "keep" in case:
        nodes = ast.walk(ast.parse(case["cell"]))
        assigned = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        dropped = assigned - {*case["keep"], *case.get("state", ())}
        plain["names"] = {name: value for name, value in plain["names"].items() if name not in dropped}
        options += " -o " + ",".join(case["keep"])
    fused = comparable(notebook.observe(case, f"%%fuse -q --force {options}\n"))
    assert_same_run({**plain, "warnings": []}, {**fused, "warnings": []}, case)
    if "kernels" in case:
        report = last_report().to_dict()
        assert {kernel["device"] for kernel in report["kernels"]} == {"cuda"}, report["unfused"]
        assert len(report["unfused"]) <= case.get("unfused", 0), report["unfused"]
