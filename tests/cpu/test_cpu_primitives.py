import numpy as np
import pytest
from by_hand import Loop
from elementwise import TARGETS, assert_identical
from test_math_exact import DTYPES, edges

from fuser_magic.backends.cpu.math import FUNCTIONS
from fuser_magic.graph.primitives import PRIMITIVES
from fuser_magic.loops import ir

# The math library and the casts have tests of their own.
OWN = sorted(PRIMITIVES.keys() - FUNCTIONS.keys() - {"cast", "copy", "where", "checked", "multiply_high"})
TIES_MAY_DIFFER = ("minimum", "maximum", "fmin", "fmax")

pytestmark = [pytest.mark.parametrize("target", TARGETS), pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def operands(dtype):
    extra = [0.5, 1.5, 2.5, -0.3] if dtype.kind == "f" else [8, 15, 16, 31, 32, 63, 64, 65]
    values = np.array([False, True]) if dtype.kind == "b" else np.concatenate([edges(dtype), np.array(extra, dtype)])
    return [grid.ravel() for grid in np.meshgrid(values, values)]


def numpys_answer(op, arrays):
    """None where NumPy has no loop for this dtype, so that the graph casts first."""
    try:
        answer = getattr(np, op)(*arrays)
    except TypeError:
        return None
    return answer if PRIMITIVES[op].predicate or answer.dtype == arrays[0].dtype else None


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_primitive_matches_numpy_bit_for_bit(dtype, target):
    a, b = operands(dtype)
    loop, checks = Loop(len(a), lanes=8), []
    loaded = loop.load(a), loop.load(b)
    for op in OWN:
        arity = getattr(np, op).nin
        if (expected := numpys_answer(op, (a, b)[:arity])) is not None:
            checks.append((op, loop.keep(ir.Apply(expected.dtype, 8, op, loaded[:arity]), len(a)), expected))
    chosen = ir.Apply(dtype, 8, "where", (loop.load(a < b), *loaded))
    checks.append(("where", loop.keep(chosen, len(a)), np.where(a < b, a, b)))
    checks.append(("checked", loop.keep(ir.Apply(dtype, 8, "checked", chosen.operands[:2]), len(a)), a))
    loop.run(TARGETS[target])
    for op, actual, expected in checks:
        zero = expected.dtype.type(0)
        assert_identical(*((actual + zero, expected + zero) if op in TIES_MAY_DIFFER else (actual, expected)), a, b)


def test_multiply_high(target):
    a, b = np.concatenate([operands(np.dtype("u8")), np.random.default_rng(0).integers(0, 2**64, (2, 999), "u8")], 1)
    loop = Loop(len(a), lanes=8)
    actual = loop.keep(ir.Apply(a.dtype, 8, "multiply_high", (loop.load(a), loop.load(b))), len(a))
    loop.run(TARGETS[target])
    assert actual.tolist() == [int(x) * int(y) >> 64 for x, y in zip(a, b)]


def test_any_byte_but_zero_is_true(target):
    flags = np.arange(200, dtype=np.uint8).view(bool)
    loop = Loop(200, lanes=64)
    actual = loop.keep(ir.Apply(np.dtype("i4"), 64, "cast", (loop.load(flags),)), 200)
    loop.run(TARGETS[target])
    assert actual.tolist() == [0] + [1] * 199


@pytest.mark.parametrize("lanes", [3, 7, 16])
def test_folds(lanes, target):
    numbers = np.random.default_rng(lanes).integers(1, 3, (6, lanes))
    with_nan = np.where(np.eye(6, lanes, 1), np.nan, numbers)
    cases = [("add", numbers.astype("f2")), ("multiply", numbers), ("minimum", with_nan), ("fmax", with_nan)]
    cases += [("bitwise_or", np.isnan(with_nan)), ("bitwise_and", ~np.isnan(with_nan))]
    loop, results = Loop(numbers.size, lanes), []
    for op, values in cases:
        results.append(loop.keep(ir.Fold(values.dtype, 1, op, (loop.load(values.ravel()),), lanes), values.size))
    loop.run(TARGETS[target])
    for (op, values), actual in zip(cases, results):
        assert_identical(actual[::lanes].copy(), getattr(np, op).reduce(values, 1))


@pytest.mark.parametrize("value", [1e30, np.inf, np.nan])
def test_watch_raises_the_alarm_for_what_is_not_finite(value, target):
    values = np.ones(100, np.float32)
    values[37] = value
    loop = Loop(100, lanes=16)
    loop.add(ir.CheckFinite(loop.load(values)))
    assert loop.run(TARGETS[target]) == (0 if np.isfinite(value) else ir.NON_FINITE)
