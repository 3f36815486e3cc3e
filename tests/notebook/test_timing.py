"""`--time`. No test here depends on how fast anything runs."""

import gc
import itertools
import json
import random
import threading
import weakref

import numpy as np
import pytest

import fuser_magic
from fuser_magic.report.comparison import compare
from fuser_magic.report.records import RunRecord, RunTiming, Source
from fuser_magic.timing import clock, isolation, regions, whole
from fuser_magic.timing.arrays import largest_difference
from fuser_magic.timing.sandbox import Sandbox

X = "x = rng.random(5000)\n"
MODEL = """
class Base:
    steps = 0
    def __init__(self, u): self.u, self.log = u, []
    @property
    def total(self): return self.u.sum()
class Model(Base):
    def __init__(self, u): super().__init__(u)
    def step(self, seen=[]):
        Base.steps += 1
        seen.append(1)
        self.u *= 1 + len(seen) / Base.steps
        self.log.append(self.total)
model = Model(x)
"""
COUNTER = """
def make():
    n = 0
    def count():
        nonlocal n
        global calls
        n += 1
        calls += 1
        return n
    return count
count, calls = make(), 0
"""
DATACLASS = "from dataclasses import dataclass\n@dataclass\nclass P:\n    k: float = 2.0\np = P()"

# Each has a setup, a cell, and an expression for the state that the cell changes.
REPEATABLE = {
    "views": ("v = x[::-2]; d = {'x': x}", "v += 1\ny = d['x'] * 2 + x", "x.tolist()"),
    "prints and appends": ("log = [1]", "y = x * 2 + 1\nlog.append(y.sum())\nprint(len(log))", "log"),
    "classes": (MODEL, "for _ in range(3): model.step()", "model.log, Base.steps, Model.step.__defaults__"),
    "dataclass": (DATACLASS, "p.k += 1\ny = x * p.k + 1", "p.k"),
    "closures": (COUNTER, "y = x * count() + calls", "count(), calls"),
    "generator": ("", "y = x * rng.random(x.shape) + rng.normal()", "rng.random()"),
    "global generator": ("np.random.seed(1)", "y = x * np.random.rand(5000) + 1", "np.random.rand()"),
    "seeding": ("", "np.random.seed(2)\ny = x * np.random.rand(5000) + 1", "np.random.rand()"),
    "random module": ("import random; random.seed(1)", "y = x * random.random() + 1", "random.random()"),
    "imports": ("", "import numpy.random as r\nfrom math import pi\nr.seed(3)\ny = x * pi + r.rand()", "r.rand()"),
    "nothing fuses": ("", "y = np.argsort(x)", "y.tolist()"),
    "callback": ("from scipy.optimize import brentq", "y = brentq(lambda c: (x - c).max(), -1, 2)", "y"),
    "stale name": ("y = object.__new__(type('T', (), {'__slots__': ()}))", "y = x + 1\nz = y * 2", "z.tolist()"),
}
NOT_REPEATABLE = {
    "`open`": "with open(path, 'a') as f: f.write('.')",
    "`tofile`": "x.tofile(path)",
    "`numpy.savetxt`": "np.savetxt(path, x[:2])",
    "`savetxt`": "save(path, x[:2])",
    "`numpy.seterr`": "np.seterr(**np.geterr())",
    "module `os`": "import os",
    "`getattr`": "getattr(x, 'tofile')(path)",
    "`__globals__`": "helper.__globals__",
    "`list_iterator`": "next(items)",
    "`append`": "add(1)",
    "`__del__`": "class Noisy:\n    def __del__(self): pass",
    "`get_ipython`": "%pwd",
}


@pytest.fixture(autouse=True)
def few_samples(monkeypatch):
    monkeypatch.setattr(whole, "BUDGET", 1000.0)
    monkeypatch.setattr(whole, "_MOST_PAIRS", 2)
    monkeypatch.setattr(regions, "BUDGET", 1000.0)
    monkeypatch.setattr(regions, "_MOST_RUNS", 2)


@pytest.mark.parametrize("name", REPEATABLE)
def test_reruns_are_measured_and_leave_no_trace(notebook, capsys, name):
    setup, cell, state = REPEATABLE[name]
    seen = []
    for options in "--force", "--force --time":
        notebook.restart()
        notebook.run(X + setup)
        report = notebook.fuse(options, cell)
        launches = [kernel["launches"] for kernel in report["kernels"]]
        seen.append((notebook.run(state), capsys.readouterr().out, launches, sorted(notebook.names)))
    assert seen[0] == seen[1]
    timing = report["timing"]
    assert (timing["why_estimated"], timing["estimated"], timing["samples"]) == ("", False, 2)
    assert timing["difference_of"] == "results" and timing["largest_difference"] < 1e-9
    json.dumps(timing, allow_nan=False)


@pytest.mark.parametrize("reason", NOT_REPEATABLE)
def test_code_that_may_have_effects_is_estimated(notebook, tmp_path, reason):
    notebook.run(f"{X}path = {str(tmp_path / 'out')!r}\nsave, items, add = np.savetxt, iter([1]), [].append")
    notebook.run("def helper(): pass")
    timing = notebook.fuse("--time", f"y = x * 2 + 1\n{NOT_REPEATABLE[reason]}")["timing"]
    assert timing["estimated"] and timing["samples"] == 0 and reason in timing["why_estimated"]
    assert (timing["largest_difference"], timing["difference_of"]) == (0, "parts") and timing["parts_speedup"] > 0
    report = fuser_magic.last_report()
    assert all("an estimated" in text and "is an estimate, since" in text for text in (str(report), report.to_html()))
    assert reason != "`open`" or (tmp_path / "out").read_text() == "."


def test_copying_runs_none_of_the_users_code(notebook):
    hooks = "__copy__", "__deepcopy__", "__reduce_ex__", "__getstate__", "__getattr__", "__eq__", "__len__"
    notebook.run("calls = []\nclass Spy:\n" + "".join(f"    def {h}(self, *a): calls.append(1)\n" for h in hooks))
    notebook.run(X + "spies = [Spy()]")
    assert not notebook.fuse("--time", "y = x + 1\nsame = spies")["timing"]["estimated"]
    assert notebook["calls"] == []


def test_copies_keep_aliasing_strides_and_flags():
    whole_array = np.asfortranarray(np.arange(12.0).reshape(3, 4))
    shared, sandbox = [random.Random(1)], Sandbox()
    originals = whole_array, whole_array[::-1, 1], np.broadcast_to(whole_array, (2, 3, 4)), shared, {"again": shared}
    pristine = sandbox.copy(originals)
    sandbox.seal()
    for _ in range(2):
        array, column, broadcast, first, second = sandbox.reset(pristine)
        column += 100
        assert array[2, 1] == broadcast[1, 2, 1] == 109 and whole_array[2, 1] == 9
        assert array.strides == whole_array.strides and not broadcast.flags.writeable
        assert first is second["again"] and first[0].random() == random.Random(1).random()


def test_the_difference_is_that_of_the_final_values(notebook):
    cell = "for _ in range(200):\n    x = 3.9 * x * (1 - x) * np.exp(-x / 1000)"
    notebook.run(f"{X}start = x\n{cell}\nplain, x = x, start")
    timing = notebook.fuse("--time --force", cell)["timing"]
    assert timing["largest_difference"] == np.abs(notebook["x"] - notebook["plain"]).max()


def test_an_unseeded_generator_is_no_difference(notebook):
    notebook.run(X)
    timing = notebook.fuse("--time", "y = x * np.random.default_rng().normal(size=5000) + 1")["timing"]
    assert (timing["estimated"], timing["largest_difference"], timing["difference_of"]) == (False, 0, "parts")


def test_a_region_launched_long_after_its_tracing_is_timed_on_the_arrays_of_the_launch(notebook, monkeypatch):
    notebook.run(X + "def step(u, k):\n    u += k\n    return u * 2\narrays = [x + i for i in range(4)]")
    before, refusals = [array.copy() for array in notebook["arrays"]], iter(["not yet"] * 2)
    monkeypatch.setattr("fuser_magic.jit.policy.Policy.refusal_of", lambda *_, **__: next(refusals, ""))
    report = notebook.fuse("--time", "open\nfor k, u in enumerate(iter(arrays)):\n    y = step(u, k + 0.5)")
    assert report["kernels"] and report["timing"]["largest_difference"] == 0
    np.testing.assert_array_equal(notebook["arrays"], [u + (k + 0.5) for k, u in enumerate(before)])


def test_past_the_budget_nothing_runs_again(notebook, monkeypatch):
    monkeypatch.setattr(whole, "BUDGET", 0.0)
    monkeypatch.setattr(regions, "BUDGET", 0.0)
    notebook.run(X)
    timing = notebook.fuse("--time", "y = x * 2 + 1")["timing"]
    assert timing["estimated"] and timing["parts_estimated"] and "too long" in timing["why_estimated"]
    assert timing["difference_of"] is None and "not compared" in str(fuser_magic.last_report())


def test_the_plain_code_alone_is_run_again_if_only_it_fits(notebook, monkeypatch):
    monkeypatch.setattr(whole, "estimate", lambda record: (whole.BUDGET, 1.0))
    notebook.run(X)
    timing = notebook.fuse("--time", "y = x * 2 + 1")["timing"]
    assert timing["estimated"] and fuser_magic.last_report().record.timing.baseline == [timing["baseline_seconds"]]


def test_a_replay_that_passes_its_deadline_is_extrapolated(notebook, monkeypatch):
    readings = itertools.chain([0.0], itertools.repeat(0.0, 4), itertools.repeat(np.inf))
    monkeypatch.setattr(regions, "perf_counter", lambda: next(readings))
    notebook.run(X)
    timing = notebook.fuse("--time", "y = x * 2 + x * 3 + x * 4")["timing"]
    assert timing["parts_estimated"] and not timing["estimated"] and timing["parts_speedup"] > 0


def test_a_time_limit_stops_endless_code_and_leaves_no_thread():
    threads = threading.active_count()
    with pytest.raises(isolation.OverBudget), isolation.time_limit(0.01):
        while True:
            pass
    with isolation.time_limit(1000):
        pass
    assert threading.active_count() == threads


def test_large_arrays_are_not_copied(notebook, monkeypatch):
    monkeypatch.setattr("fuser_magic.timing.copies.MOST_BYTES", 1000)
    notebook.run(X)
    assert "too large" in notebook.fuse("--time", "y = x + 1")["timing"]["why_estimated"]


def test_a_schedule_runs_again_only_as_a_copy(notebook):
    notebook.run(X + "calls = []\ndef by_hand(s):\n    calls.append(1)")
    notebook.fuse("--schedule by_hand", "y = x * 2 + 1")
    once = len(notebook["calls"])
    assert not notebook.fuse("--schedule by_hand --time", "y = x * 2 + 1")["timing"]["estimated"]
    assert len(notebook["calls"]) == 2 * once


def test_too_many_results_are_compared_by_part(notebook):
    notebook.run(X)
    timing = notebook.fuse("--time", "y = x * 2 + 1\npairs = [(i, 'a') for i in range(30_000)]")["timing"]
    assert (timing["estimated"], timing["difference_of"]) == (False, "parts")


def test_warnings_come_once(notebook, recwarn):
    notebook.run(X + "import warnings; warnings.simplefilter('always')")
    assert not notebook.fuse("--time", "y = 1 / (x * 0)")["timing"]["estimated"]
    assert len(recwarn) == 1


def test_the_copies_are_freed_at_once(notebook, monkeypatch):
    probes, reset = [], Sandbox.reset

    def recorded_reset(sandbox, values=None):
        reset(sandbox, values)
        probes.append(weakref.ref(sandbox.namespaces[0]["x"]))

    monkeypatch.setattr(Sandbox, "reset", recorded_reset)
    notebook.run(X + MODEL)
    gc.disable()
    try:
        notebook.fuse("--time --force", "model.step()\ny = x * 2")
        assert probes and all(probe() is None for probe in probes)
    finally:
        gc.enable()


def test_the_headline_is_the_whole_cell_even_below_one():
    def compared(timing):
        return compare(RunRecord(Source("", ()), [], [], 0, 10.0, 1.0, 2.0, False, "", 0.0, timing))

    measured = compared(RunTiming(fused=[4.0, 4.0, 9.0], baseline=[2.0, 2.0, 2.0], difference=0.0))
    assert (measured.speedup, measured.estimated, measured.runs_to_repay) == (0.5, False, None)
    guessed = compared(RunTiming(own_seconds=8.0, replay_seconds=1.0, added_seconds=1.0))
    assert (guessed.fused_seconds, guessed.baseline_seconds, guessed.estimated) == (6.0, 3.0, True)


def test_each_side_is_timed_whole_and_in_alternation(notebook, monkeypatch):
    monkeypatch.setattr(clock, "perf_counter", itertools.count().__next__)
    monkeypatch.setattr(whole, "estimate", lambda record: (1, 1))
    monkeypatch.setattr(whole, "perf_counter", clock.perf_counter)
    notebook.run(X)
    notebook.fuse("--time", "y = x * 2 + 1")
    timing = fuser_magic.last_report().record.timing
    assert timing.fused == timing.baseline == [1, 1]


def test_dask_tasks_are_counted(notebook):
    pytest.importorskip("dask.array")
    notebook.run(X + "import dask.array as da\nd = da.from_array(x, chunks=1000)")
    timing = notebook.fuse("--time", "y = (d * 2 + d).compute(scheduler='sync')")["timing"]
    assert timing["estimated"] and timing["parts_speedup"] > 0 and timing["largest_difference"] == 0
    assert [tasks.runs for tasks in fuser_magic.last_report().record.timing.tasks] == [5]
    assert "not yet" in notebook.fuse("--time", "y = d * 2 + d")["timing"]["why_estimated"]


def advance(u, /, log, *rates, scale=2.0, **extra):
    u += sum(rates) * extra["dt"]
    log.append(1)
    return u * scale


def test_a_call_is_timed_on_copies_of_its_arguments():
    u, log = np.zeros(5000), []
    result = fuser_magic.fuse(time=True, force=True)(advance)(u, log, 1, 2, scale=3.0, dt=0.5)
    assert (u[0], result[0], log) == (1.5, 4.5, [1]) and fuser_magic.last_report().kernels
    timing = fuser_magic.last_report().to_dict()["timing"]
    assert (timing["estimated"], timing["largest_difference"], timing["difference_of"]) == (False, 0, "results")


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ([1.0, np.nan, np.inf], [1.5, np.nan, np.inf], 0.5),
        ([np.nan], [1.0], np.inf),
        ([1], [1, 1], np.inf),
        ([True], [False], 1),
        (np.uint8([1]), np.uint8([3]), 2),
        ([], [], 0),
    ],
)
def test_largest_difference(ours, theirs, expected):
    assert largest_difference(ours, theirs) == expected
