"""The policy waits only as long as it can afford, measures outcomes, and holds no more memory than it must."""

import os
import subprocess
import sys
import textwrap
import threading
import time
import tracemalloc
from collections import Counter

import numpy as np
import pytest

from fuser_magic import fuse, last_report
from fuser_magic.backends.cpu import recycling
from fuser_magic.backends.cpu.executable import CpuExecutable
from fuser_magic.frontend.loops.function import Facts
from fuser_magic.jit import background
from fuser_magic.jit.dispatch import Dispatcher
from fuser_magic.jit.inline_cache import CompiledRegion, InlineCache
from fuser_magic.jit.policy import MEASURED_SLOWER, NOT_READY, TOO_SMALL
from fuser_magic.jit.race import Batch, Measured, Race

pytestmark = pytest.mark.goes_by_the_clock

X = np.random.default_rng(0).random(200_000)


def polynomial(x):
    return (x * 2 + 1) * x - x / 3


@pytest.fixture
def held_compiler(monkeypatch):
    """No region is compiled until the event is set."""
    released, compile_region = threading.Event(), CompiledRegion.compile
    monkeypatch.setattr(CompiledRegion, "compile", lambda *args: (released.wait(60), compile_region(*args)))
    yield released
    released.set()
    background.finish_compiling()


@pytest.fixture
def slow_kernels(monkeypatch):
    run = CpuExecutable.run
    monkeypatch.setattr(CpuExecutable, "run", lambda *args: (time.sleep(0.1), run(*args))[1])


def test_numpy_works_while_exact_kernels_compile(held_compiler):
    fused = fuse(polynomial)
    np.testing.assert_array_equal(fused(X), polynomial(X))
    report = last_report().to_dict()
    assert not report["kernels"] and {each["reason"] for each in report["unfused"]} == {NOT_READY}
    held_compiler.set()
    background.finish_compiling()
    np.testing.assert_array_equal(fused(X), polynomial(X))
    assert last_report().to_dict()["kernels"]


def test_a_kernel_that_is_measured_to_lose_is_dropped(slow_kernels):
    fused = fuse(polynomial)
    for _ in range(7):
        np.testing.assert_array_equal(fused(X), polynomial(X))
        background.finish_compiling()
    report = last_report().to_dict()
    assert not report["kernels"] and {each["reason"] for each in report["unfused"]} == {MEASURED_SLOWER}


def test_a_loop_that_is_measured_to_lose_runs_as_written(notebook, monkeypatch, regions_only, slow_kernels):
    monkeypatch.setattr("fuser_magic.jit.trial._TOO_SHORT_TO_TIME", np.inf)
    monkeypatch.setattr("fuser_magic.jit.policy._FIRST_ALLOWANCE", np.inf)
    notebook.run("x = rng.random(50_000)")
    report = notebook.fuse("", "for t in range(200):\n    y = x * t + x * x - 1")
    np.testing.assert_array_equal(notebook["y"], (x := notebook["x"]) * 199 + x * x - 1)
    assert 0 < report["kernels"][0]["launches"] < 12
    assert "measured to be faster as written" in report["loops_not_compiled"][0]["reason"]


def test_a_loop_whose_work_is_undone_soon_leaves_it_to_the_helpers_own(notebook, monkeypatch):
    monkeypatch.setattr("fuser_magic.jit.policy._FIRST_ALLOWANCE", np.inf)
    notebook.run("u = np.zeros(50_000)\ndef step(k):\n    for i in range(len(u)):\n        u[i] += k + u[i - 1] * 0")
    kernels = notebook.fuse("", "for k in range(60):\n    step(k)")["kernels"]
    assert notebook["u"][0] == sum(range(60))
    assert sum(each["count"] for kernel in kernels for each in kernel["exits"]) < 3
    assert max(kernel["iterations"] for kernel in kernels) > 50 * 50_000


def test_a_cell_that_defines_its_helper_again_traces_nothing_again(notebook, monkeypatch):
    notebook.run("x = rng.random(300)")
    cell = "def f(v):\n    w = np.exp(v) * 2\n    print(end='')\n    return (w * w).sum()\ny = f(x)"
    notebook.fuse("--force", cell)
    traced, trace = [], InlineCache.trace
    monkeypatch.setattr(InlineCache, "trace", lambda *args: traced.append(args) or trace(*args))
    assert notebook.fuse("--force", cell)["kernels"] and not traced


@pytest.mark.parametrize(("instrumented", "plain"), [(2, 1), (18, 1), (1.2, 1), (1, 1.2), (1, 9)])
@pytest.mark.parametrize("unit", [1e-6, 1e-4, 1e-2])
def test_the_race_costs_little_more_than_the_better_way(instrumented, plain, unit):
    race, batch, done, seconds = Race(), Batch(True, 2), 0, 0.0
    while done < 5000:
        took = batch.size * unit * (instrumented if batch.is_instrumented else plain)
        done, seconds = done + batch.size, seconds + took
        batch = race.after(batch.is_instrumented, Measured(batch.size, took, 0.0, 0.0, batch.is_instrumented))
    assert seconds < 1.1 * done * unit * min(instrumented, plain)


@pytest.mark.parametrize(("instrumented", "share"), [(1.5, (0, 0.01)), (1.01, (0.99, 1))])
def test_a_loop_with_no_kernel_is_instrumented_only_while_that_costs_nothing(instrumented, share):
    race, batch, counts = Race(), Batch(True, 2), [0, 0]
    while sum(counts) < 5000:
        took = batch.size * 1e-2 * (instrumented if batch.is_instrumented else 1)
        counts[batch.is_instrumented] += batch.size
        batch = race.after(batch.is_instrumented, Measured(batch.size, took, 0.0, 8e-6 * batch.size, False))
    assert share[0] < counts[True] / sum(counts) < share[1]


def test_brief_work_is_compiled_quickly_and_then_optimised_with_the_same_bits(notebook):
    notebook.run("x = rng.random((300, 301))")
    cell, seen = "y = np.exp(x * 0.37) / np.tanh(x + 1.5).sum(axis=0)", []
    for _ in range(2):
        seen.append((notebook.fuse("", cell)["compiled"], notebook["y"].tobytes()))
        background.finish_compiling()
    assert seen[0][0] and seen[1] == (0, seen[0][1])


WITH_A_JOB_UNDER_WAY = """
import os, sys, time
import numpy as np
from fuser_magic import fuse, last_report
from fuser_magic.jit.inline_cache import CompiledRegion, InlineCache
compile_region = CompiledRegion.compile
CompiledRegion.compile = lambda *args: (time.sleep(0.3), compile_region(*args), print("compiled", flush=True))
x = np.arange(200_000.0)
def polynomial(x):
    return (x * 2 + 1) * x - x / 3
functions = [fuse(polynomial) for _ in range(20)]
for fused in functions:
    assert (fused(x) == polynomial(x)).all()
"""


def output_of(tmp_path, more):
    (script := tmp_path / "script.py").write_text(WITH_A_JOB_UNDER_WAY + textwrap.dedent(more))
    done = subprocess.run([sys.executable, "-W", "ignore", script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_python_exits_without_compiling_what_is_left(tmp_path):
    assert output_of(tmp_path, "").count("compiled") < 20


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_forked_child_compiles_what_it_needs(tmp_path):
    more = """
        if child := os.fork():
            sys.exit(os.waitpid(child, 0)[1])
        for _ in range(300):
            assert (fused(x) == polynomial(x)).all()
            if last_report().to_dict()["kernels"]:
                print("the child has fused", flush=True)
                break
            time.sleep(0.1)
        os._exit(0)
    """
    assert "the child has fused" in output_of(tmp_path, more)


@pytest.mark.parametrize(
    "cell",
    [
        "for t in range(6):\n" + "".join(f"    a{n} = a{n} * 2 + 1\n" for n in range(6)),
        "for f in [a0, a1, a2, a3, a4, a5]:\n    f[1:] = f[:-1] + 1",
        "".join(f"b{n} = a{n} * 2 + 1; del a{n}\n" for n in range(6)),
    ],
)
def test_updating_many_arrays_needs_few_more(notebook, cell):
    size = 1_600_000
    tracemalloc.start()
    try:
        notebook.run("; ".join(f"a{n} = np.ones({size})" for n in range(6)))
        before = tracemalloc.get_traced_memory()[0]
        tracemalloc.reset_peak()
        report = notebook.fuse("--force", cell)
        assert tracemalloc.get_traced_memory()[1] - before < 3 * 8 * size
    finally:
        tracemalloc.stop()
    assert report["kernels"]


def test_a_run_reuses_freed_memory_and_gives_ordinary_arrays(notebook):
    cell = """
        first = np.sort(x)
        address = first.ctypes.data
        del first
        between, second = bytearray(x.nbytes), np.sort(x)
        third = np.sort(x)
        dirty = third.ctypes.data
        del third
        print(end="")  # so that `zeros` is made after that
        zeros = np.zeros(len(x))
    """
    notebook.run("x = rng.random(30_000)")
    notebook.fuse("", textwrap.dedent(cell))
    second = notebook["second"]
    assert second.ctypes.data == notebook["address"] and second.flags.owndata and not notebook["zeros"].any()
    assert notebook["zeros"].ctypes.data == notebook["dirty"]
    second.resize(90_000, refcheck=False)
    np.testing.assert_array_equal(second[:30_000], np.sort(notebook["x"]))
    assert np._core.multiarray.get_handler_name() == "default_allocator"


def held_bytes():
    return recycling._recycler().words[recycling._BYTES]


def test_the_next_run_reuses_a_freed_result_until_the_process_is_idle(notebook, monkeypatch):
    monkeypatch.setattr(recycling, "_LONGEST_IDLE", 60)
    recycling.release_blocks()
    notebook.run("x = rng.random(3_000_000)")
    notebook.fuse("", "y = x * 2 + 1")
    notebook.run("address, kept = y.ctypes.data, y[:9].copy()\ndel y\nplain = x + 1")
    assert held_bytes() >= notebook["x"].nbytes
    notebook.fuse("", "y = x * 3 + 1")
    assert notebook["y"].ctypes.data == notebook["address"] and notebook["y"].flags.owndata
    np.testing.assert_array_equal(notebook["y"], notebook["x"] * 3 + 1)

    recycling.release_blocks()
    monkeypatch.setattr(recycling, "_LONGEST_IDLE", 0.05)
    notebook.fuse("", "y = x * 3 + 1")
    with recycling._recycler()._waiting:  # which the thread holds until it has freed them
        notebook.run("del y")
        assert not held_bytes()


def test_a_function_reuses_its_freed_result_and_little_is_kept_between_calls(monkeypatch):
    monkeypatch.setattr(recycling, "_LONGEST_IDLE", 60)
    monkeypatch.setattr(recycling, "_MOST_BETWEEN_RUNS", 3 << 20)
    recycling.release_blocks()
    scaled = fuse(lambda x: x * 2 + 1, force=True)
    for _ in range(4):
        scaled(X)
        assert held_bytes() == X.nbytes
    scaled(np.ones(1 << 20))
    assert held_bytes() < 3 << 20
    recycling.release_blocks()
    assert not held_bytes()


def test_with_no_time_for_probing_each_place_is_seen_once_and_gains_go_on(notebook, monkeypatch, regions_only):
    monkeypatch.setattr("fuser_magic.jit.policy.Policy.allowance", np.inf)
    monkeypatch.setattr("fuser_magic.jit.policy.Policy.may_probe", False)
    monkeypatch.setattr("fuser_magic.jit.policy.Policy.is_hot", lambda *_: True)
    monkeypatch.setattr("fuser_magic.jit.policy._LONGEST_PROBE", 1e-6)
    monkeypatch.setattr("fuser_magic.jit.race._CLEAR_WIN", 0)
    monkeypatch.setattr("fuser_magic.jit.trial._TOO_SHORT_TO_TIME", np.inf)
    monkeypatch.setattr("fuser_magic.jit.repeatable._CREDIT", 0)
    dispatched, dispatch = Counter(), Dispatcher.dispatch

    def counting(frame, index):
        dispatched[frame.body.statement(index).node.lineno] += frame.body.statement(index).start == index
        return dispatch(frame, index)

    monkeypatch.setattr(Dispatcher, "dispatch", counting)
    notebook.run("x, small = rng.random(100_000), rng.random(9)")
    cell = "for t in range(200):\n    np.sort(small)\n    print(end='')\n    y = x * t + x * x - 1"
    report = notebook.fuse("", cell)
    np.testing.assert_array_equal(notebook["y"], (x := notebook["x"]) * 199 + x * x - 1)
    assert dispatched[3] == 1 and report["kernels"][0]["launches"] > 190
    assert any("sort" in each["op"] for each in report["unfused"])


def test_small_arrays_that_are_set_up_for_a_loop_need_no_kernel(notebook):
    assert notebook.fuse("", "totals = np.full(5, 2.0)")["kernels"]
    report = notebook.fuse("", "totals = np.full(5, 2.0)\nfor t in range(3):\n    print(t)")
    assert not report["kernels"] and [each["reason"] for each in report["unfused"]] == [TOO_SMALL]


@pytest.mark.parametrize("skips", [False, True])
def test_a_loop_that_always_makes_a_dict_is_refused_from_its_text(notebook, monkeypatch, skips):
    passes, begin = [], Facts.begin_pass
    monkeypatch.setattr(Facts, "begin_pass", lambda facts: (passes.append(1), begin(facts)))
    cell = "s = 0\nfor i in range(500):\n    s += i\n" + "    if i < 499: continue\n" * skips + "    d = {1: s}"
    report = notebook.fuse("--force", cell)
    assert notebook["d"] == {1: sum(range(500))} and bool(passes) == bool(report["kernels"]) == skips
    assert skips or "a new dict" in report["loops_not_compiled"][0]["reason"]
