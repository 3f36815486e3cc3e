import gc
import weakref
from pathlib import Path

import numpy as np
import pytest
from by_hand import fenced
from example_graphs import EXAMPLES, build
from interpreting import assert_matches
from running import Compiled, output_of, python, traced
from test_cpu_memory import ARM
from test_math_exact import DIVISIONS, DTYPES, INTEGERS, edges, every_size
from tracing import Trace

from fuser_magic.backends.cpu import backend as cpu_backend
from fuser_magic.backends.cpu import jit
from fuser_magic.backends.cpu.codegen import generate
from fuser_magic.errors import ScheduleError
from fuser_magic.graph.nodes import Origin
from fuser_magic.program.kernels import KernelOptions, Placement, executable_for
from fuser_magic.runtime import disk_cache, kernel_cache

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
X = np.linspace(1, 2, 1001)


def check(name):
    compiled = Compiled(build(name), allocate=lambda shape, dtype: fenced(np.zeros(shape, dtype)))
    assert not compiled.run()
    for actual, expected in zip(compiled.results, compiled.expected):
        assert_matches(actual, expected)


def kinds(faults):
    return {fault.kind for fault in faults}


def launches(compiled):
    return [count for count, _ in compiled.program.read(compiled.counters)]


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name):
    check(name)


def test_examples_without_avx512():
    script = """
        from test_cpu_programs import check
        from fuser_magic.backends.cpu.target import host
        for name in "softmax", "symmetrize", "image_grade", "game_of_life", "odd_strides", "table_gather":
            check(name)
        print(host().vector_bytes)
    """
    assert int(*output_of(python(script, FUSER_MAGIC_DISABLE_FEATURES="avx512"))) <= 32


@pytest.mark.parametrize("name", ["softmax", "image_grade", "adam_step"])
def test_examples_generate_for_arm(name, monkeypatch):
    monkeypatch.setattr(cpu_backend, "host", lambda: ARM)
    for planned in Compiled(build(name)).program.kernels:
        assert ".4s" in jit.assembly(generate(planned.first_variant.kernel, ARM), ARM)


def test_scalars_of_every_dtype_arrive_whole():
    trace, results = Trace(), {}
    for dtype in DTYPES:
        value = dtype.type(True if dtype.kind == "b" else -0.1 if dtype.kind == "f" else np.iinfo(dtype).max)
        results[dtype.name] = trace.input(np.ones(4, dtype)) * trace.scalar(value)
    compiled = Compiled(trace.finish(**results))
    arrays, scalars, counters = compiled.arguments
    for numbers in (scalars, tuple(scalar.item() for scalar in scalars)):
        compiled.program.run(arrays, numbers, counters)
        np.testing.assert_equal(compiled.results, compiled.expected)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_division_by_a_scalar_argument(dtype):
    rng, trace = np.random.default_rng(0), Trace()
    values = np.concatenate([edges(dtype), every_size(dtype, rng)[:2000]])
    x, divisor = trace.input(values), trace.scalar(dtype.type(1))
    compiled = Compiled(trace.finish(**{op: x.apply(op, divisor) for op in DIVISIONS}))
    for number in values[:300]:
        compiled.program.run(compiled.arguments[0], (number,), compiled.counters, quiet=True)
        np.testing.assert_array_equal(compiled.results, [getattr(np, op)(values, number) for op in DIVISIONS])


def test_placements_may_share_an_array_and_be_unaligned():
    trace = Trace()
    x = trace.input(X)
    trace.finish(y=x * 3)
    memory = np.zeros(2 * X.nbytes + 3, np.uint8)
    memory[1 : 1 + X.nbytes] = X.view(np.uint8)
    placements = {x.node: Placement("memory", 1), trace.graph.outputs[0].node: Placement("memory", X.nbytes + 3)}
    program = executable_for(trace.graph, placements, KernelOptions())
    program.run((memory,), (), program.new_counters())
    np.testing.assert_array_equal(memory[X.nbytes + 3 :].view(X.dtype), X * 3)
    with pytest.raises(TypeError):
        program.run((), (), program.new_counters())


def test_nothing_is_contracted_unless_fast_math_allows_it():
    exact, fast = (traced(lambda x: x * x + 1 / 3, X, fast_math=flag) for flag in (False, True))
    assert exact.program.kernels[0].key != fast.program.kernels[0].key
    assert "contract" in fast.program.kernels[0].source()
    exact.run(), fast.run()
    np.testing.assert_array_equal(exact.results[0], X * X + 1 / 3)
    np.testing.assert_allclose(fast.results[0], X * X + 1 / 3, rtol=1e-15)


@pytest.mark.parametrize("module", ["backends/cpu/codegen.py", "backends/cuda/codegen.py", "loops/ir.py"])
def test_editing_a_code_generator_invalidates_the_disk_cache(module, monkeypatch):
    digest, read = disk_cache._compiler_digest.__wrapped__, Path.read_bytes
    before = digest()
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + b"# edited" * path.match(module))
    assert digest() != before


def test_a_non_finite_value_compiles_the_checked_variant_once():
    kernel_cache.clear()
    compiled, before = traced(lambda x: (1 / x).log(), X - 1), kernel_cache.compiled_so_far()
    assert not compiled.run(quiet=True)
    assert kernel_cache.compiled_so_far() == before + 1
    assert [kinds(compiled.run()) for _ in range(2)] == [{"divide"}] * 2
    assert kernel_cache.compiled_so_far() == before + 2
    assert launches(compiled) == [3]
    assert not compiled.run(quiet=True)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_a_long_checked_variant_blames_the_right_operations(dtype):
    def chain(x):
        for line in range(1, 13):
            x.builder.origin = Origin(line)
            x = x * {5: float(np.finfo(dtype).max), 9: 0}.get(line, 1.01)
        return x

    faults = traced(chain, np.where(X > 1.999, X, X / 9).astype(dtype)).run()
    assert {(fault.kind, fault.origin.line) for fault in faults} == {("over", 5), ("invalid", 9)}


def test_nan_in_the_data_is_no_fault():
    assert not traced(lambda x: x * 2, np.where(X > 1.5, np.nan, X)).run()


def test_a_write_happens_once_whatever_the_faults():
    target = X.copy()
    compiled = traced(lambda x: x.trace.write(target, x + 1 / (1 + (x * 1e308).sum() / 0)), target)
    assert kinds(compiled.run()) == {"over"}
    np.testing.assert_array_equal(target, X)
    compiled = traced(lambda x: x.trace.write(target, x * 1e308), target)
    assert kinds(compiled.run()) == {"over"}
    np.testing.assert_array_equal(target, X * 1e308)


def test_an_error_is_returned_even_when_quiet():
    exponents = np.ones(99, int)
    compiled = traced(lambda x, y: x.apply("power", y), np.arange(99), exponents)
    exponents[70] = -1
    assert kinds(compiled.run(quiet=True)) == {"error"}


@pytest.mark.parametrize("iterations", [0, 1, 6, 7])
def test_repeat_swaps_its_arrays(iterations):
    compiled, expected = traced(lambda x: x * 1e50, X.copy()), X
    for _ in range(iterations):
        expected = expected * 1e50
    assert kinds(compiled.program.repeat(*compiled.arguments, None, False, iterations, [(0, 1)]).faults) == (
        {"over"} if iterations == 7 else set()
    )
    np.testing.assert_array_equal(compiled.arguments[0][iterations % 2], expected)
    assert launches(compiled) == [iterations]


def test_kernels_describe_themselves():
    first, second = (traced(lambda x: x + 1, np.ones(n)).program.kernels[0] for n in (1000, 2000))
    assert first.key == second.key
    assert (first.bytes, first.device) == (16_000, "cpu")
    assert "fadd <" in first.source() and "add" in first.assembly()


def test_a_schedule_by_hand_runs_or_is_refused():
    compiled = traced(lambda x: x + 1, X, schedule=lambda s: s["y"].split(0, 7))
    compiled.run()
    np.testing.assert_array_equal(compiled.results[0], X + 1)
    with pytest.raises(ScheduleError):
        traced(lambda x: x + 1, X, schedule=lambda s: s["y"].split(5, 7))


def test_a_program_keeps_no_array_alive():
    compiled = traced(lambda x: x + 1, X.copy())
    compiled.run()
    program, arrays = compiled.program, [weakref.ref(array) for array in compiled.arguments[0]]
    del compiled
    gc.collect()
    assert program.kernels and [array() for array in arrays] == [None, None]


def test_offsets_past_32_bits():
    memory = np.zeros(2**32 + 2**31, np.uint8)  # only the pages that are written exist
    sparse = memory[:: 2**27]
    sparse[:] = np.arange(len(sparse))
    compiled = traced(lambda x: x + 1, sparse)
    compiled.run()
    np.testing.assert_array_equal(compiled.results[0], sparse + 1)
