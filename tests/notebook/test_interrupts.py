"""An interrupt leaves a state that plain Python could have left."""

import contextlib
import itertools
import signal
import sys
import threading

import numpy as np
import pytest

import fuser_magic
from fuser_magic import fuse

pytestmark = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="it needs a timer that sends a signal")


@contextlib.contextmanager
def interrupted_after(seconds, handler=signal.default_int_handler):
    before = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert signal.signal(signal.SIGALRM, before) is handler


@contextlib.contextmanager
def interrupted_at(is_the_moment):
    """Sends Ctrl-C at the first call or return that `is_the_moment` accepts. Gives a list that then holds it."""
    sent = []

    def profile(frame, event, argument):
        if not sent and is_the_moment(frame):
            sent.append(frame.f_code.co_qualname)
            signal.raise_signal(signal.SIGINT)

    sys.setprofile(profile)
    try:
        yield sent
    finally:
        sys.setprofile(None)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def run(notebook, cell, options=""):
    notebook.shell.run_cell_magic("fuse", f"-q --force {options}", cell)


# Each body adds one to every element of `u`, or of its interior.
BODIES = {
    "rebinding": "u = u + 1",
    "in place": "u += 1",
    "shifted": "u = np.roll(u, 1, 0) + 1",
    "double buffered": "u[1:-1] = np.maximum(u[2:], u[:-2]) + 1",
    "with its last state": "old = u\n    u = u + 1\n    twice = u * 2",
    "two arrays": "u, v = u + 1, v + 2",
    "with a counter": "u += 1\n    n += 1",
    "drawing": "u += rng.random(u.shape) * 0 + 1",
}


def assert_at_one_iteration(notebook, body):
    u, t = notebook["u"][1:-1], notebook["t"]
    done = u.max()
    assert u.min() == done and t <= done <= t + 1
    if "old" in body and done:
        assert (notebook["old"] == done - 1).all() and (notebook["twice"] == 2 * done).all()
    assert "v + 2" not in body or (notebook["v"] == 2 * done).all()
    assert "n +=" not in body or notebook["n"] == done
    if "rng" in body:
        expected = np.random.default_rng(0).bit_generator.advance(int(done) * notebook["u"].size)
        assert notebook["rng"].bit_generator.state["state"] == expected.state["state"]
    return done


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("name", BODIES)
def test_a_long_loop_keeps_its_finished_iterations(notebook, name, threads):
    cell = f"for t in range(steps):\n    {BODIES[name]}"
    setup = "u, v, n, rng = np.zeros((300, 400)), np.zeros((300, 400)), 0, np.random.default_rng(0)"
    notebook.run(f"{setup}\nsteps = 20")
    run(notebook, cell)
    for seconds in 0.05, 0.11:
        notebook.run(f"{setup}\nsteps = 10**12")
        with interrupted_after(seconds), pytest.raises(KeyboardInterrupt):
            run(notebook, cell, f"--threads {threads}")
        assert_at_one_iteration(notebook, BODIES[name])


@pytest.mark.parametrize("name", BODIES)
def test_a_loop_is_whole_wherever_the_interrupt_lands(notebook, name):
    cell, reached = f"for t in range(17):\n    {BODIES[name]}\n", set()
    names = notebook.shell.user_ns
    for moment in itertools.count(0, 3 + 40 * ("n +=" in cell) + 130 * ("rng" in cell)):
        for is_interrupted in False, True:  # the first run compiles again what an interrupt has dropped
            names.update(u=np.zeros((9, 9)), v=np.zeros((9, 9)), n=0, t=0, rng=np.random.default_rng(0))
            events = itertools.count()

            def is_the_moment(frame, events=events, moment=moment if is_interrupted else -1):
                return "fuser_magic" in frame.f_code.co_filename and next(events) == moment

            with interrupted_at(is_the_moment) as sent:
                try:
                    run(notebook, cell)
                    assert not sent
                except KeyboardInterrupt:
                    reached.add(assert_at_one_iteration(notebook, BODIES[name]))
        if not sent:
            break
    assert len(reached) > 1 and fuser_magic.last_report().to_dict()["kernels"]


def test_a_write_in_place_is_finished(notebook):
    notebook.run("x = np.linspace(0, 1, 99)\ny = np.zeros(99)")
    cell = "before = y + 1\ny += np.cos(x[:, None] * x).sum(axis=1)"
    run(notebook, cell)
    notebook.run("x = np.linspace(0, 1, 20_000)\ny = np.zeros(20_000)\ndel before")
    with interrupted_after(0.2), contextlib.suppress(KeyboardInterrupt):
        run(notebook, cell)
    assert (notebook["y"] > 0).sum() == (20_000 if "before" in notebook.names else 0)


@pytest.mark.parametrize("schedule", ["pass", "s['y'].split(0, 2_000_000).parallelize(0, 'threads')"])
def test_a_schedule_with_long_tasks_stops(notebook, schedule):
    notebook.run(
        f"x = np.linspace(0, 1, 3_000_000)\ndef by_hand(s):\n    {schedule}\n    s['t'].compute_at(s['y'], -1)"
    )
    with interrupted_after(1.0), pytest.raises(KeyboardInterrupt):
        run(notebook, "t = np.sin(x[:, None] * x)\ny = t.sum(axis=1)", "-o y --schedule by_hand")
    assert "y" not in notebook.names


def test_an_interrupt_in_a_finalizer_of_the_compiler_is_not_lost(notebook):
    notebook.run("x = np.zeros(999)")
    with interrupted_at(lambda frame: frame.f_code.co_name == "__del__") as sent, pytest.raises(KeyboardInterrupt):
        run(notebook, "x += 1\ny = np.tanh(x) * 2.125 - 7.5")
    assert sent and not notebook["x"].any()


def test_a_timeout_during_capture_is_not_taken_for_a_fault_of_ours(notebook, monkeypatch):
    def time_out(number, frame):
        raise TimeoutError

    monkeypatch.delenv("FUSER_MAGIC_RAISE")
    notebook.run("x = np.zeros(999)")
    for moment in "sample", "plan_kernels":
        before = signal.signal(signal.SIGINT, time_out)
        sys.setprofile(lambda frame, *_, moment=moment: frame.f_code.co_name == moment and signal.raise_signal(2))
        try:
            with pytest.raises(TimeoutError):
                run(notebook, "y = x * 3 + 1")
        finally:
            sys.setprofile(None)
            signal.signal(signal.SIGINT, before)


def test_a_flag_that_a_handler_or_a_thread_sets_ends_a_native_loop():
    stop = False

    @fuse(force=True)
    def simulate(u):
        for t in range(10**12):  # noqa: B007
            if stop:
                break
            u += 1
        return t

    def ask_to_stop(*signal):
        nonlocal stop
        stop = True

    with interrupted_after(0.3, ask_to_stop):
        assert simulate(u := np.zeros(99)) == u[0]
    stop = False
    threading.Timer(0.1, ask_to_stop).start()
    assert simulate(u := np.zeros(99)) == u[0]
