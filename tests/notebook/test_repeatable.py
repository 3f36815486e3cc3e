"""The same code on the same inputs gives the same bits, whatever the clock, the caches and earlier runs."""

import itertools
import random
import time

import numpy as np
import pytest

from fuser_magic import fuse, last_report
from fuser_magic.frontend.trace.exactness import NOT_REPAID
from fuser_magic.jit import background
from fuser_magic.jit.inline_cache import CompiledRegion
from fuser_magic.jit.policy import Policy
from fuser_magic.jit.repeatable import RepeatablePolicy

HELPERS = """
def step(x):
    return np.sin(3 * x) * np.exp(-x * x) * 3 + x.mean() * 0.1
def sorted_step(x):
    y = np.sort(x * 1.01 + 0.01)
    return step(y) * 0.9 + x * 0.1
from fuser_magic import fuse
fused_step = fuse(step)
"""
CHAOTIC = {
    "one region": "for t in range(120):\n    x = step(x)",
    "a while loop": "t = 0\nwhile t < 90:\n    x = step(x) - 0.5 * x\n    t += 1",
    "a helper with a graph break": "for t in range(70):\n    x = sorted_step(x)",
    "rare inexact work": "for t in range(150):\n    x = x * 0.999 + 0.001\n    if t % 40 == 39:\n        x = step(x)",
    "shrinking arrays": "for t in range(80):\n    x = step(x[1:])",
    "a changing constant": "for t in range(70):\n    x = step(np.roll(x, t)) * 0.5 + x * 0.5",
    "nested loops": "for t in range(9):\n    for u in range(30):\n        x = step(x)\n    x = np.sort(x)",
    "a decorated helper": "for t in range(70):\n    x = next(map(fused_step, [x * 0.5 + 0.25]))",
}
CLOCKS = "policy", "session", "dispatch", "frame"


def bits_after(notebook, cell, size):
    notebook.run(f"x = np.random.default_rng(1).random({size})")
    report = notebook.fuse("", cell)
    return notebook["x"].tobytes(), report


def with_a_jumping_clock(patch, seed):
    draws, offset, real = random.Random(seed), [0.0], time.perf_counter

    def jumping():
        offset[0] += draws.choice([0, 0, 0, 1e-4, 1e-2, 3])
        return real() + offset[0]

    patch.setattr(time, "perf_counter", jumping)
    for module in CLOCKS:
        patch.setattr(f"fuser_magic.jit.{module}.perf_counter", jumping)


def with_a_slow_compiler(patch):
    compile_region = CompiledRegion.compile
    patch.setattr(CompiledRegion, "compile", lambda *args: (time.sleep(0.1), compile_region(*args)))


@pytest.mark.goes_by_the_clock
@pytest.mark.parametrize(("name", "size"), [*itertools.product(CHAOTIC, [30_000]), ("a while loop", 700)])
def test_a_chaotic_loop_ends_the_same_on_every_run(notebook, name, size):
    notebook.run(HELPERS)
    with pytest.MonkeyPatch.context() as patch:
        with_a_slow_compiler(patch)
        cold, _ = bits_after(notebook, CHAOTIC[name], size)
    background.finish_compiling()
    warm, report = bits_after(notebook, CHAOTIC[name], size)
    assert warm == cold
    assert report["kernels"] or size < 1000 or name in ("shrinking arrays", "rare inexact work", "a decorated helper")
    with pytest.MonkeyPatch.context() as patch:
        with_a_jumping_clock(patch, seed=size)
        assert bits_after(notebook, CHAOTIC[name], size)[0] == cold


@pytest.mark.goes_by_the_clock
@pytest.mark.parametrize("name", ["one region", "a while loop"])
def test_earlier_runs_on_other_sizes_change_nothing(notebook, name):
    notebook.run(HELPERS)
    sizes = [12, 900, 2500, 40_000]
    rising = [bits_after(notebook, CHAOTIC[name], size)[0] for size in sizes]
    falling = [bits_after(notebook, CHAOTIC[name] + "\n# another cell", size)[0] for size in sizes[::-1]]
    assert rising == falling[::-1]


def spread(x):
    return np.sqrt(np.sum(np.exp(x - x.mean()) ** 2))


def test_a_function_gives_the_same_bits_after_many_other_shapes():
    seasoned, arrays = fuse(spread), [np.random.default_rng(n).random(n) for n in (*range(5, 900, 7), 3000, 90_000)]
    results = [seasoned(x) for x in arrays]
    assert last_report().to_dict()["kernels"]
    assert [results[n] for n in (40, -2, -1)] == [fuse(spread)(arrays[n]) for n in (40, -2, -1)]


@pytest.mark.goes_by_the_clock
def test_small_inexact_work_keeps_numpys_bits_and_is_traced_rarely(monkeypatch):
    made, create = [], CompiledRegion.__init__
    monkeypatch.setattr(CompiledRegion, "__init__", lambda *args: (made.append(1), create(*args))[1])
    fused = fuse(spread)
    for n in range(2, 600):
        assert fused(x := np.random.default_rng(n).random(n)) == spread(x)
    assert len(made) < 20
    assert "too small" in last_report().to_dict()["unfused"][0]["reason"]


def test_the_exact_parts_of_a_refused_region_still_fuse(notebook):
    notebook.run("x = rng.random(60_000)\ntotals = []")
    cell = "for t in range(900):\n    print(end='')\n    y = x * 0.5 + x * x - t\n    if t > 9:\n"
    report = notebook.fuse("", cell + "        totals += [(y * y + x).sum()]")
    x = notebook["x"]
    assert notebook["totals"][-1] == ((x * 0.5 + x * x - 899) ** 2 + x).sum()
    assert any(6 in kernel["lines"] for kernel in report["kernels"])
    assert [each["reason"] for each in report["unfused"] if each["op"] == "sum"] == [NOT_REPAID]


@pytest.mark.parametrize("question", ["is_hot", "may_trace", "may_probe"])
def test_the_clock_has_no_say_in_a_statement_that_is_exact_only_in_part(notebook, question):
    notebook.run("x, big = rng.random(400_000), rng.random(2_000_000)")
    notebook.run("def loud(v):\n    print(end='')\n    return v")
    cell = "for t in range(2):\n    a = np.exp(x).sum()\n    b = (x + 1)[0] + np.tanh(loud(big) * 1.1).sum()\n# {}"
    fused_lines = []
    for answer in True, False:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(RepeatablePolicy, "admits", lambda _, region, *__: region.start > 15)
            patch.setattr(RepeatablePolicy, "has_seen_before", lambda *_: True)
            patch.setattr(Policy, question, (lambda *_, answer=answer: answer) if question == "is_hot" else answer)
            kernels = notebook.fuse("", cell.format(answer))["kernels"]
        fused_lines.append([each["lines"] for each in kernels if each["bytes"] >= notebook["big"].nbytes])
    assert fused_lines[0] and fused_lines[0] == fused_lines[1]
