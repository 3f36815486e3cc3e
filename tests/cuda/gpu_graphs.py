"""Graphs that the emulated tests and those on a real GPU share."""

from unittest import mock

import numpy as np
from example_graphs import EXAMPLES, build
from random_graphs import RandomSchedule
from tracing import Trace

from fuser_magic.graph.primitives import PRIMITIVES
from fuser_magic.loops.interpreter import reference_function as reference_for

# At sizes that take several blocks and a partial one.
WORKLOADS = {
    "axpy_chain": (2051,),
    "gelu": (7, 1204),
    "haversine": (1501,),
    "softmax": (13, 1000),
    "layer_norm": (515, 72),
    "column_zscore": (2101, 40),
    "log_likelihood": (20_003,),
    "nearest_centroid": (531, 32, 16),
    "gravity": (203,),
    "symmetrize": (75,),
    "image_grade": (31, 19),
}
OTHER_SHAPES = [
    ("softmax", (3, 20_004)),  # too long for registers
    ("softmax", (2, 9_000)),
    ("softmax", (601, 37)),
    ("column_sums", (1203, 3)),
    ("column_sums", (19, 1030)),
    ("several_axes", (40, 3, 70, 5)),
    ("sibling_reductions", (3, 40_001)),
    ("counting", (70_003,)),
    ("share_of_total", (9_001,)),
    ("centre_in_place", (21, 700)),
    ("game_of_life", (37, 600)),
    ("work_after_a_concat", (5, 30, 700)),
]

_COMPARISONS = "less", "less_equal", "equal", "not_equal"
_ARITHMETIC = "add", "subtract", "multiply", "negative", "absolute", "floor_divide", "remainder", "fmod"
_ON_BOOLS = *_COMPARISONS, "bitwise_and", "bitwise_or", "bitwise_xor", "invert", "minimum", "maximum"
_ON_INTEGERS = *_ON_BOOLS, *_ARITHMETIC, "left_shift", "right_shift"
_ROUNDINGS, _TESTS = ("floor", "ceil", "trunc", "rint"), ("isnan", "isinf", "isfinite", "signbit")
_EXACT_ON_FLOATS = *_COMPARISONS, *_ARITHMETIC, *_ROUNDINGS, *_TESTS, "divide", "sqrt", "copysign"
_NOT_ON_FLOATS = {*_ON_INTEGERS, "cast", "checked", "copy", "where", "multiply_high", "multiply_add"} - {
    "minimum",
    "maximum",
}
_OTHERS_ON_FLOATS = sorted(PRIMITIVES.keys() - _NOT_ON_FLOATS - {*_EXACT_ON_FLOATS})


def sized(name, sizes):
    with mock.patch.dict(EXAMPLES, {name: EXAMPLES[name]._replace(small=sizes)}):
        return build(name)


class RandomGpuSchedule(RandomSchedule):
    """Also binds axes to the sides of a block."""

    def bind(self, tensor):
        for side, count in ("thread.x", (4, 32, 64)[self.seed % 3]), ("thread.y", 3):
            domain = tensor.domain
            free = [place for place, axis in enumerate(domain.loop) if domain.parallel_type(axis) == "serial"]
            if free and self.random.random() < 0.7:
                place = self.random.choice(free)
                tensor.split(place, count).parallelize(place + 1, side)
        before = tensor.domain.parallel
        super().bind(tensor)
        for place, axis in enumerate(tensor.domain.loop):
            if axis in before:
                tensor.parallelize(place, before[axis])


def _awkward_values(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        info = np.finfo(dtype)
        positive = np.array([0, info.smallest_subnormal, info.tiny, 0.1, 0.5, 1, 2.5, 3, 77.7, info.max, np.inf], dtype)
        return np.array([*positive, *-positive, np.nan], dtype)
    info = np.iinfo(dtype)
    return np.array(
        [info.min, info.max, info.max - 1, 0, 1, 2, 7, info.bits, 100, *[-1, -7, -100] * (dtype.kind == "i")], dtype
    )


def primitives_on(dtype):
    """Every primitive on every pair of awkward values. Returns the trace, and the nodes that must be exact."""
    dtype, trace = np.dtype(dtype), Trace()
    a, b = (trace.input(values.flatten()) for values in np.meshgrid(*[_awkward_values(dtype)] * 2))
    exact = {"b": _ON_BOOLS, "f": _EXACT_ON_FLOATS}.get(dtype.kind, _ON_INTEGERS)
    others = [op for op in _OTHERS_ON_FLOATS * (dtype.kind == "f") if hasattr(np, op) or dtype.itemsize > 2]
    with np.errstate(all="ignore"), mock.patch("tracing._function", reference_for):
        arity = {op: reference_for(op).nin for op in (*exact, *others)}
        results = {op: a.apply(op, *[b] * (count - 1)) for op, count in arity.items()}
        targets = "?efd" if dtype.kind == "f" else "?bHiQefd"
        casts = {f"as_{np.dtype(target)}": a.astype(target) for target in targets if np.dtype(target) != dtype}
        if dtype.kind in "iu":
            casts["power"] = a.apply("power", b.apply("bitwise_and", 63))
        if dtype.kind == "f" and dtype.itemsize > 2:
            casts["product_error"] = a.apply("multiply_add", b, results["multiply"].apply("negative"))
        if dtype == np.uint64:
            casts["high"] = a.apply("multiply_high", b)
    trace.finish(**results, **casts)
    return trace, {result.node for result in (*map(results.get, exact), *casts.values())}


def assert_primitives_match(dtype, run_graph):
    trace, exact = primitives_on(dtype)
    for node, actual in run_graph(trace).items():
        expected, message = trace.expected[node], str(trace.graph.names.get(node))
        if node in exact or np.dtype(dtype).kind != "f":
            np.testing.assert_array_equal(actual, expected, message, strict=True)
            assert node.dtype.kind != "f" or (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all(), (
                message
            )
        elif node.label == "gammaln":  # SciPy and C disagree at minus infinity and among the subnormals
            usual = (x := trace.arguments[node.operands[0]]) > np.finfo(x.dtype).tiny
            np.testing.assert_allclose(actual[usual], expected[usual], 16 * np.finfo(dtype).eps, err_msg=message)
        else:
            np.testing.assert_allclose(actual, expected, 8 * np.finfo(dtype).eps, np.finfo(dtype).tiny, err_msg=message)
