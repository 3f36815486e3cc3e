"""Compiled loops beside signals and threads, and what they keep alive."""

import gc
import signal
import sys
import threading
import weakref

import numpy as np
import pytest

import fuser_magic
from fuser_magic.jit import compiled_loop

needs_timers = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="there are no interval timers")


def loops_in(report):
    return [kernel for kernel in report["kernels"] if kernel["scheduler"] == "loop"]


@pytest.fixture
def at_polls(monkeypatch):
    """A list of functions, one of which runs at each poll, as another thread or a signal would."""
    actions, start = [], compiled_loop.LoopState.__init__

    def with_actions(self, layout, objects):
        def poll():
            if actions:
                actions.pop(0)()
            return objects[0]()

        start(self, layout, (poll, *objects[1:]))

    monkeypatch.setattr(compiled_loop.LoopState, "__init__", with_actions)
    return actions


@pytest.mark.parametrize(
    ("expression", "most_iterations"),
    [
        ("np.linalg.pinv(m)[0, 0]", 2000),
        ("np.isclose(v[0], n)", 2000),
        ("rng.gamma(2.0, 1.0, 2000)[0]", 500),
        ("np.tan(z)[0]", 500),
        ("np.ones(16_000)[0]", 5000),
    ],
)
def test_an_interrupt_waits_for_few_slow_iterations(notebook, at_polls, expression, most_iterations):
    notebook.run("m, v, n, done = rng.random((6, 6)), rng.random(2000), 0, 0\nz = v * 1j")
    at_polls.append(lambda: signal.raise_signal(signal.SIGINT))
    result = notebook.attempt(f"%%fuse -q --force\nwhile n < 10_000:\n    n += 1\n    x = {expression}\n    done += 1")
    assert isinstance(result.error_in_exec, KeyboardInterrupt)
    assert 0 < notebook["n"] == notebook["done"] < most_iterations


def test_an_interrupt_inside_a_helper_undoes_its_statement(notebook, at_polls):
    notebook.run("""
a, before = np.zeros(2), rng.bit_generator.state
def spin(n):
    a[0] += rng.random()
    while n >= 0:
        n = (n + 1) % 7
    a[1] += 1
""")
    at_polls.append(lambda: signal.raise_signal(signal.SIGINT))
    result = notebook.attempt("%%fuse -q --force\nfor i in range(1000):\n    if i == 5:\n        spin(i)")
    assert isinstance(result.error_in_exec, KeyboardInterrupt)
    assert (notebook["i"], notebook["a"].tolist()) == (5, [0, 0])
    assert notebook["rng"].bit_generator.state == notebook["before"]


@needs_timers
def test_a_call_through_python_does_not_swallow_what_a_handler_raises(notebook):
    notebook.run("m, n, last = rng.random((6, 6)), 0, 1")
    cell = "while n < last:\n    n += 1\n    x = np.linalg.pinv(m)[0, 0]"
    assert loops_in(notebook.fuse("--force", cell))

    def handler(number, frame):
        if "linalg" in frame.f_code.co_filename:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            raise KeyboardInterrupt

    notebook.run("last = 50_000")
    before = signal.signal(signal.SIGVTALRM, handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.05, 0.005)
    try:
        result = notebook.attempt(f"%%fuse -q --force\n{cell}")
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert isinstance(result.error_in_exec, KeyboardInterrupt)


@pytest.mark.parametrize(
    "wait",
    ["time.sleep(0.05)", "while n < 1000: time.sleep(0.01)", "for _ in range(5): time.sleep(0.02), rng.random()"],
    ids=["a flag", "a flag that waits for a count", "a flag that waits for the generator"],
)
def test_another_thread_ends_a_loop(notebook, wait):
    notebook.run(f"""
import threading, time
n, stop, gave_up = 0, False, False
def watch():
    global stop
    {wait}
    stop = True
def give_up():
    global gave_up
    gave_up = True
watcher, timer = threading.Thread(target=watch), threading.Timer(15, give_up)
""")
    cell = "while not (stop or gave_up):\n    n += 1\n    x = rng.random()\n    if n == 1:\n        watcher.start()"
    notebook["timer"].start()
    report = notebook.fuse("--force", cell)
    notebook["timer"].cancel()
    notebook["watcher"].join()
    assert not notebook["gave_up"]
    assert loops_in(report)


def test_threads_run_one_function_and_share_a_generator(notebook):
    notebook.run("""
from fuser_magic import fuse
@fuse(force=True)
def fill(out):
    for i in range(len(out)):
        out[i] = rng.random()
results = np.zeros((4, 600_000))
fill(np.zeros(600))
""")
    assert loops_in(fuser_magic.last_report().to_dict())
    threads = [threading.Thread(target=notebook["fill"], args=[row]) for row in notebook["results"]]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    expected = np.random.default_rng(0).random(600 + notebook["results"].size)[600:]
    assert np.array_equal(np.sort(notebook["results"], axis=None), np.sort(expected))


def test_references_are_counted_and_let_go(notebook):
    notebook.run("""
class Holder:
    def step(self, i):
        items[0] = i * 0.5
        out.append((self, i))
        self.total += np.sort(a)[0] + 1 / (i % 50 - 7.5)
        if i % 50 == 9:
            str(i)
holder, a, items, out = Holder(), rng.random(9), [0.5], []
holder.total = np.float64(0)
""")
    cell = "for i in range(300):\n    holder.step(i)\n    view = a[i % 3 :]\nout.clear()"
    counts = []
    for _ in range(3):
        assert loops_in(notebook.fuse("--force", cell))
        gc.collect()
        counts.append([sys.getrefcount(notebook[name]) for name in ("holder", "a", "items", "out")])
    assert counts[0] == counts[2]
    assert sys.getrefcount(notebook["items"].pop()) == sys.getrefcount([float(len(counts))].pop())
    references = [weakref.ref(notebook[name]) for name in ("holder", "a")]
    notebook.run("del holder, a, view")
    assert [reference() for reference in references] == [None, None]
