"""To everything that looks at it, a `@fuse` function is the user's own."""

import functools
import inspect
import pickle
import subprocess
import sys
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import joblib
import numpy as np
import pytest

from fuser_magic import fuse, last_report

X = np.arange(999.0)
forced = fuse(force=True)


def kernels():
    return last_report().to_dict()["kernels"]


def scaled(x, by=2, *, offset: float = 1):
    """Has a docstring."""
    return x * by + offset


def test_inspect_sees_no_difference():
    fused = forced(scaled)
    for look in inspect.getfullargspec, inspect.getsourcelines, inspect.getdoc, inspect.getmodule, vars:
        assert look(fused) == look(scaled)

    def generator():
        yield X * 2

    assert inspect.isgeneratorfunction(fuse(generator)) and "generator" in str(last_report())


def test_later_changes_to_its_defaults_and_code_take_effect():
    fused = forced(scaled)
    for _ in range(5):
        fused(X)
    fused.__defaults__, fused.__kwdefaults__ = (5,), {"offset": 7}
    np.testing.assert_array_equal(fused(X), X * 5 + 7)
    assert kernels() and str(inspect.signature(fused)) == "(x, by=5, *, offset: float = 7)"
    fused.__code__ = forced(lambda x, by, *, offset: x / by - offset).__code__
    np.testing.assert_array_equal(fused(X), X / 5 - 7)
    assert kernels()


def test_autoreload_gives_the_new_body(notebook, tmp_path, monkeypatch):
    text = "from fuser_magic import fuse\n@fuse(force=True)\ndef f(x):\n    return x * {} + 1\n"
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "reloaded.py").write_text(text.format(2))
    notebook.run("from IPython.extensions.autoreload import superreload\nimport reloaded\nfrom reloaded import f")
    assert notebook.run("[f(np.ones(9))[0] for _ in range(5)][-1]") == 3
    (tmp_path / "reloaded.py").write_text(text.format(30))
    assert notebook.run("superreload(reloaded)\nf(np.ones(9))[0]") == 31 and kernels()


def test_it_is_pickled_by_value_and_fuses_where_it_arrives(notebook):
    notebook.run("""
from fuser_magic import fuse, last_report
bias = 1
@fuse(force=True)
def f(x):
    return x * 2 + bias
f(np.ones(9)), f(np.ones(9))""")
    script = "import sys, pickle, numpy, fuser_magic\nf = pickle.load(sys.stdin.buffer)\n"
    script += "print(f(numpy.ones(9))[0], len(fuser_magic.last_report().kernels))"
    done = subprocess.run([sys.executable, "-c", script], input=cloudpickle.dumps(notebook["f"]), capture_output=True)
    assert done.stdout.split() == [b"3.0", b"1"], done.stderr
    assert pickle.loads(pickle.dumps(notebook["f"])) is notebook["f"]


@pytest.mark.filterwarnings("ignore::joblib.memory.JobLibCollisionWarning")
def test_joblibs_memory_notices_an_edit(tmp_path):
    memory = joblib.Memory(tmp_path, verbose=0)

    @memory.cache
    @forced
    def f(x):
        return x * 2

    assert f(X)[1] == 2

    @memory.cache
    @forced
    def f(x):
        return x * 3

    assert f(X)[1] == 3 and kernels()


def test_stacklevel_counts_the_same_frames():
    @forced
    def old(x):
        warnings.warn("old", stacklevel=2)
        x is None or warnings.warn("older", stacklevel=2)
        return x * 2 + 1

    with pytest.warns(UserWarning) as caught:
        line = (old(X), inspect.currentframe().f_lineno)[1]
    assert [(each.filename, each.lineno) for each in caught] == [(__file__, line)] * 2 and kernels()


def test_recursion_goes_exactly_as_deep():
    def deepest(decorate):
        @decorate
        def count(x, n):
            return x if n == 0 else count(x + 1, n - 1)

        for n in range(sys.getrecursionlimit() - len(inspect.stack(0)) + 3, 0, -1):
            try:
                return count(np.zeros(9), n)[0]
            except RecursionError:
                continue

    assert deepest(fuse) == deepest(lambda function: function) > 500


@pytest.mark.parametrize("fail", [lambda u: 1 // 0, None])
def test_a_debugger_sees_the_same_frames_and_variables(fail):
    def fails(x):
        t = x * 2 + 1
        u = np.sqrt(t).sum()
        return fail(u) + 1 if fail else x[int(u)]

    def post_mortem(function):
        with pytest.raises((ZeroDivisionError, IndexError)) as caught:
            function(X)
        frames = list(traceback.walk_tb(caught.tb))[1:]
        return [(frame.f_code.co_qualname, line, sorted(frame.f_locals)) for frame, line in frames]

    assert post_mortem(forced(fails)) == post_mortem(fails) and kernels()


def test_a_debugger_that_steps_meets_every_line():
    def stepped(x):
        t = x * 2
        return t + 1

    def lines_of(function):
        seen, before = [], sys.gettrace()

        def trace(frame, event, argument):
            if frame.f_code.co_name == "stepped":
                seen.append((frame.f_lineno, sorted(frame.f_locals)))
                return trace

        sys.settrace(trace)
        try:
            function(X)
        finally:
            sys.settrace(before)
        return [step for step in seen if step[0] > stepped.__code__.co_firstlineno]

    assert lines_of(fuse(stepped)) == lines_of(stepped)
    assert "debugger" in last_report().to_dict()["note"]


def test_what_it_defines_has_its_own_name():
    def fit(x):
        class Result:
            def method(self):
                pass

        return x * 2 + 1, Result.__qualname__, Result.method.__qualname__

    assert forced(fit)(X)[1:] == fit(X)[1:]


def test_bound_methods_and_partials_fuse():
    class Model:
        def value(self, x, by=2):
            return x * by + x

    for function in Model().value, functools.partial(Model.value, Model(), by=3), functools.partial(Model().value):
        fused = forced(function)
        np.testing.assert_array_equal(fused(X), function(X))
        assert type(fused) is type(function) and len(kernels()) == 1


def test_threads_that_share_generators_never_get_the_same_numbers():
    @forced
    def draw(first, second):
        return first.random(200_000) * 2, second.random(200_000) * 2

    one, other = np.random.default_rng(0), np.random.default_rng(1)
    with ThreadPoolExecutor(4) as pool:
        drawn = pool.map(lambda n: draw(*(one, other)[:: 1 if n % 2 else -1]), range(60))
        firsts = {numbers[0] for pair in drawn for numbers in pair}
    assert kernels()
    assert firsts == {first for seed in (0, 1) for first in np.random.default_rng(seed).random((60, 200_000))[:, 0] * 2}


def callers_variables():
    return sorted(name for name in sys._getframe(1).f_locals if name.isidentifier())


def comprehensions(x, unused):
    listed = [(x * k + 1, callers_variables())[1] for k in range(2)]
    return listed, list((x * k + 1, callers_variables())[1] for k in range(2))  # noqa: C400


def test_a_callee_in_a_comprehension_sees_the_variables_that_it_would_have():
    assert fuse(force=True)(comprehensions)(np.ones(9), 1) == comprehensions(np.ones(9), 1)
    assert last_report().kernels
