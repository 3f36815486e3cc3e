"""Options, bad input, tracebacks, and living with IPython's other parts."""

import ast
import json
import re
import traceback
import warnings

import numpy as np
import pytest
from IPython.core.error import UsageError
from IPython.core.oinspect import getdoc

import fuser_magic
from fuser_magic import ScheduleError, UnfusedError
from fuser_magic.notebook.arguments import option_names
from fuser_magic.runtime import float_errors

TILED = """
x, b = rng.random((101, 203)), rng.random(203)
def tiled(s):
    y = s["y"].split(0, 32).split(2, 64).reorder({1: 2})
    y.parallelize(0, "threads")
    s["t"].compute_at(y, 2)
"""


@pytest.fixture
def x(notebook):
    notebook.run("x = rng.random((30, 101))")
    return notebook["x"]


@pytest.mark.parametrize(
    "options",
    [
        "-o a,b",
        "-o a, b",
        "-o a , b",
        "-o a -o b",
        "-o a,b,",
        "-o 'a b'",
        "-o a,b  # results",
        "-o\u00a0a,b \u2014force",
    ],
)
def test_names_as_people_type_them(notebook, x, options):
    notebook.fuse(options, "t = x * 2\na = t + 1\nb = t - 1")
    assert {"a", "b", "t"} & notebook.names.keys() == {"a", "b"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--tim", "--time, --dry-run"),
        ("--threads many", "--threads"),
        ("--threads 0", "number of threads"),
        ("--device gpu", "auto"),
        ("-o", "-o"),
        ("-o 'y", "quotation"),
        ("-o z", "It assigns t, y"),
        ("--schedule nothing", "no function"),
    ],
)
def test_a_wrong_option_runs_nothing(notebook, x, options, message):
    with pytest.raises(UsageError, match=message):
        notebook.shell.run_cell_magic("fuse", options, "t = x + 1\ny = t * 2")
    assert "t" not in notebook.names


@pytest.mark.parametrize(
    "cell", ["  y = x * 2 + 1\n", "\n\ny = x * 2 + 1\r\n", ">>> y = x * 2 + 1", "y = x * 2 + 1 # \x0c é"]
)
def test_cells_as_people_paste_them(notebook, x, cell):
    assert len(notebook.fuse("", cell)["kernels"]) == 1
    np.testing.assert_array_equal(notebook["y"], x * 2 + 1)


@pytest.mark.parametrize(
    "line", ["-q y = x * 2 + 1", "-q -o y --threads 1 t = x * 2; y = t + 1", "-q y = -x * -2 + len([1])"]
)
def test_the_line_form(notebook, x, line):
    notebook.run(f"%fuse {line}")
    np.testing.assert_array_equal(notebook["y"], x * 2 + 1)
    assert len(fuser_magic.last_report().to_dict()["kernels"]) == 1


def test_the_line_form_gives_its_value_and_sees_a_functions_variables(notebook, x):
    notebook.run("def f(v):\n    y = %fuse -q -v * 2\n    return y")
    np.testing.assert_array_equal(notebook.run("f(x)"), -x * 2)


def test_unfused_work_has_its_line_and_reason(notebook, x):
    report = notebook.fuse("", "y = x * 2\nv = x[1:].T\nn = len(x) + 1\nz = np.sort(y) + 1\nw = z @ z.T")
    json.dumps(report)
    assert [(entry["line"], entry["op"]) for entry in report["unfused"]] == [(5, "sort"), (6, "matmul")]
    assert "BLAS" in report["unfused"][1]["reason"]


def test_work_that_the_data_sends_back_to_numpy_is_listed(notebook, x):
    with pytest.warns(RuntimeWarning):
        (entry,) = notebook.fuse("", "y = x[x > 2].mean()")["unfused"]
    assert entry["line"] == 2 and "data" in entry["reason"]


def test_strict_raises_before_an_unfused_write(notebook, x):
    notebook.run("rows = x[:, 0] > 0")
    with pytest.raises(UnfusedError, match=r"line 3: `setitem`.*a mask fuses only on its own"):
        notebook.fuse("--strict", "y = x * 2\ny[rows, [0]] = 0")
    np.testing.assert_array_equal(notebook["y"], x * 2)
    with pytest.raises(ValueError, match="broadcast"):
        notebook.fuse("--strict", "y = x + x[:, :5]")


def test_a_fault_of_ours_falls_back_and_says_so(notebook, x, monkeypatch):
    monkeypatch.delenv("FUSER_MAGIC_RAISE")
    monkeypatch.setattr("fuser_magic.program.passes.fusing.cached_plan", lambda *arguments: 1 / 0)
    (entry,) = notebook.fuse("", "y = x * 2 + 1")["unfused"]
    assert "internal error" in entry["reason"]
    np.testing.assert_array_equal(notebook["y"], x * 2 + 1)
    with pytest.raises(ZeroDivisionError):
        notebook.fuse("--strict", "y = x * 2 + 1")


def test_small_work_in_a_loop_is_left_alone_unless_forced(notebook):
    notebook.run("v = np.ones(3)")
    cell = "for i in range(20):\n    v = v * 2 + i"
    report = notebook.fuse("", cell)
    assert not report["kernels"] and "`force`" in report["unfused"][0]["reason"]
    assert notebook.fuse("--force", cell)["kernels"][0]["iterations"] == 20


def test_a_hot_loop_fuses_by_itself(notebook):
    notebook.run("v = np.ones(2000)")
    report = notebook.fuse("", "for _ in range(5000):\n    v = v + 0.01 * (v - v * v)")
    assert [kernel["launches"] for kernel in report["kernels"]] == [5000]


def test_time_repeats_no_effect(notebook, x):
    before = x.copy()
    notebook.run("calls = []")
    report = notebook.fuse("--time", "x += 1\ny = x * rng.random(x.shape)\ncalls.append(1)\nz = np.exp(y).sum(axis=1)")
    generator = np.random.default_rng(0)
    np.testing.assert_array_equal(x, generator.random(x.shape) + 1)
    np.testing.assert_array_equal(notebook["y"], (before + 1) * generator.random(x.shape))
    assert notebook["calls"] == [1] and notebook["rng"].random() == generator.random()
    assert all(kernel["launches"] == 1 for kernel in report["kernels"])
    for launched in fuser_magic.last_report().record.launched:
        assert launched.timing.baseline and launched.timing.difference < 1e-10


def test_a_dry_run_binds_nothing_and_says_where_it_stopped(notebook):
    notebook.run("from fuser_magic import meta\nx = meta((10**6, 10**5), np.float32)")
    cell = "e = np.exp(x - x.max(-1, keepdims=True))\nfor _ in range(99):\n    e[1:] += e[:-1]\nprint('ran')\nz = e + 1"
    report = notebook.fuse("--dry-run", cell)
    assert [kernel["launches"] for kernel in report["kernels"]] == [0, 0, 0]
    assert all("define" in kernel["source"] for kernel in report["kernels"])
    assert "line 5" in report["note"] and "print" in report["note"]
    assert "e" not in notebook.names


def test_a_dry_run_writes_to_nothing_real(notebook, x):
    before = x.copy()
    notebook.run("box = {}")
    state = notebook["rng"].bit_generator.state
    assert notebook.fuse("--dry-run", "x *= rng.random(x.shape)\nbox['y'] = x + 1")["kernels"]
    assert notebook["rng"].bit_generator.state == state
    np.testing.assert_array_equal(x, before)
    assert notebook["box"] == {}


def test_the_tiled_schedule(notebook):
    notebook.run(TILED)
    (kernel,) = notebook.fuse("--schedule tiled -o y", "t = np.exp(x)\ny = t * t + b")["kernels"]
    assert kernel["tensors"]["y"]["loop"] == [4, 4, 32, 64]
    assert kernel["tensors"]["t"]["inlined_at"] == 2
    np.testing.assert_allclose(notebook["y"], np.exp(notebook["x"]) ** 2 + notebook["b"], rtol=1e-14)


def test_an_illegal_schedule_raises_before_anything_runs(notebook):
    notebook.run(TILED + "log = []")
    with pytest.raises(ScheduleError, match="no tensor named 't'"):
        notebook.fuse("--schedule tiled", "n = 3\ny = x * n + b\nlog.append(1)")
    with pytest.raises(ScheduleError, match="no tensor named 't'"):
        notebook.fuse("--schedule tiled", "log.append(1)\nprint('hello')\ny = x * 3 + b")
    assert notebook["log"] == [] and "n" not in notebook.names


def test_tracebacks_have_the_users_lines_and_none_of_ours(notebook, x):
    notebook.run("def helper(v):\n    w = v * 2\n    return w + v[:, :5]")
    error = notebook.attempt("%%fuse\ny = x + 1\n\nz = helper(y)").error_in_exec
    frames = traceback.extract_tb(error.__traceback__)
    assert [(frame.lineno, frame.line) for frame in frames[-2:]] == [(4, "z = helper(y)"), (3, "return w + v[:, :5]")]
    assert not any("fuser_magic" in frame.filename for frame in frames)


def test_an_error_in_a_chain_of_methods_has_the_methods_line(notebook, x):
    error = notebook.attempt("%%fuse\nresult_of_the_chain = ((x * 2)\n.reshape(7)\n.sum())").error_in_exec
    assert traceback.extract_tb(error.__traceback__)[-1].lineno == 3


def test_warnings_point_at_their_line(notebook, x):
    with pytest.warns(RuntimeWarning, match="divide by zero encountered in log") as caught:
        assert not notebook.fuse("", "y = x * 0\nz = np.log(y) + 1")["unfused"]
    assert [warning.lineno for warning in caught] == [3]


@pytest.mark.parametrize("lines", ["%%time\n%%fuse", "%%fuse\n%%time", "%%capture shown\n%%fuse"])
def test_it_stacks_with_other_magics(notebook, x, lines):
    notebook.run(f"{lines}\ny = x * 3 + 1")
    np.testing.assert_array_equal(notebook["y"], x * 3 + 1)
    assert len(fuser_magic.last_report().to_dict()["kernels"]) == 1


def test_every_expression_shows_if_the_shell_is_set_so(notebook, x, monkeypatch):
    shown = []
    monkeypatch.setattr(notebook.shell, "ast_node_interactivity", "all")
    monkeypatch.setattr(
        notebook.shell.displayhook, "write_format_data", lambda data, *rest: shown.append(data["text/plain"])
    )
    notebook.run("%%fuse -q\n1 + 1\ny = x * 2\n3")
    assert shown == ["2", "3"]


def test_defaults_come_from_config(notebook, x):
    notebook.run("%config FuserMagics.strict = True")
    with pytest.raises(UnfusedError):
        notebook.fuse("", "y = np.sort(x)")


def test_help_and_completion_cover_every_option(notebook):
    page = getdoc(notebook.shell.find_cell_magic("fuse"))
    assert all(name in page for name in option_names())
    assert {"--strict", "--static"} == set(notebook.shell.complete("--st", "%%fuse -q --st", 14)[1])


def test_autofuse_reports_in_one_line_and_keeps_the_history(notebook, capsys):
    notebook.run("%autofuse on")
    notebook.run("x = np.sort(rng.random(2_000_000))\nwords = 'a b'.split()")
    capsys.readouterr()
    notebook.run("y = np.exp(x) * x + 1")
    assert len(capsys.readouterr().out.splitlines()) == 1
    assert notebook["In"][-1] == "y = np.exp(x) * x + 1"
    report = fuser_magic.last_report()
    assert notebook.run("len(words) * 2") == 4
    notebook.run("%autofuse off")
    notebook.run("y = np.exp(x) * x + 2")
    assert fuser_magic.last_report() is report and len(report.to_dict()["kernels"]) == 1


@pytest.mark.parametrize(
    "cell",
    ["%%time\ny = np.exp(x) * x\ny[0]", "%time y = np.exp(x) * x; y[0]", "x += 0\n%time y = np.exp(x) * x\ny[0]"],
)
def test_autofuse_reaches_what_is_timed(notebook, capsys, cell):
    notebook.run("%autofuse on\nx = rng.random(2_000_000)")
    assert notebook.run(cell) == notebook["y"][0] == pytest.approx(np.exp(notebook["x"][0]) * notebook["x"][0])
    printed = capsys.readouterr().out
    assert "fuse: 2 operations" in printed and "Wall time" in printed


def test_autofuse_leaves_what_a_function_times_its_variables(notebook):
    notebook.run("%autofuse on\nx = rng.random(2_000_000)\ndef g(x):\n    r = %time x * 2 + 1\n    return r")
    notebook.run("q = g(3)\n%timeit -q -n1 -r1 y = x * 2\nis_bound = 'y' in dir()\n%time x * 2 + 1\n%time y = x * 2")
    assert notebook["q"] == 7 and not notebook["is_bound"]


def test_a_rejected_setting_does_not_outlive_a_reload(notebook):
    notebook.run("%config FuserMagics.threads = 1")
    notebook.run("%config FuserMagics.device = 'gpu'\n%config FuserMagics.threads = 2000\n%reload_ext fuser_magic")
    settings = notebook.shell.magics_manager.registry["FuserMagics"].settings("")
    assert (settings["device"], settings["threads"]) == ("auto", 1)


@pytest.mark.parametrize(
    ("cell", "said"),
    [
        ("v = x * 2\nw = v[::-1] - v", "let `v` be recomputed"),
        ("v = x / x.std(1, keepdims=True)\nw = v[::-1] - v", "outside the iteration that computes it.\n"),
        ("v = x.std()", "goes through its data twice"),
        ("v = np.random.poisson(2, 9)", "only uniform, normal"),
        ("v = rng.gamma(2, size=9)", "only uniform, normal"),
    ],
)
def test_reasons_and_advice_fit_the_cell(notebook, x, cell, said):
    notebook.fuse("", cell)
    assert said in str(fuser_magic.last_report())


def test_the_graph_shows_with_no_system_graphviz(notebook, x, monkeypatch):
    monkeypatch.setenv("PATH", "")
    notebook.fuse("", "y = x * 2 + 1")
    assert fuser_magic.last_report().graph._repr_mimebundle_()["image/svg+xml"].startswith("<svg")


def test_unloading_leaves_nothing_behind(notebook):
    shell = notebook.shell

    def state():
        parts = shell.ast_transformers, shell.input_transformers_post, shell.events.callbacks["pre_run_cell"]
        return [*map(list, parts), list(shell.configurables), *map(set, shell.magics_manager.magics.values())]

    notebook.run("%unload_ext fuser_magic")
    before = state()
    notebook.run("%load_ext fuser_magic\n%autofuse on\n%reload_ext fuser_magic\n%autofuse on")
    notebook.run("%unload_ext fuser_magic")
    assert state() == before and not shell.find_cell_magic("fuse")
    notebook.run("%load_ext fuser_magic")


def test_clearing_the_cache_makes_it_compile_again(notebook, x, capsys):
    cell = "y = x * 17.5 - 3"
    assert [notebook.fuse("", cell)["compiled"] for _ in range(2)] == [1, 0]
    notebook.run("%fuse_cache clear")
    assert notebook.fuse("", cell)["compiled"] == 1 and capsys.readouterr().out


@pytest.mark.parametrize(
    ("cell", "elements"),
    [
        ("y = x[2:] + x[1:-1] + x[:-2]", 1000 + 998),
        ("y = x[:10] + x[::-1][:10]", 20 + 10),
        ("y = x[::2] + x[1::2]", 1500),
    ],
)
def test_views_that_overlap_count_once_in_the_bytes(notebook, cell, elements):
    notebook.run("x = rng.random(1000)")
    assert [kernel["bytes"] for kernel in notebook.fuse("", cell)["kernels"]] == [8 * elements]


@pytest.mark.parametrize("stray", ["return", "if x.ndim: break", "yield 1", "nonlocal y"])
def test_statements_before_one_that_does_not_compile_still_run(notebook, stray):
    notebook.check({"setup": "x = np.ones(9)", "cell": f"y = x * 2\nprint(y[0])\n{stray}\nz = y"})
    assert "y" in notebook.names and "z" not in notebook.names


def test_a_name_may_be_declared_global_after_its_use(notebook):
    notebook.check({"setup": "x = np.ones(9)", "cell": "y = x * 2\nglobal y\ny + 1"})


@pytest.mark.parametrize("cell", ["y = x + 1\nz = helper(y)", "y = x + 1\nz = x is x and helper(y * 2)"])
def test_autofuse_leaves_tracebacks_as_they_were(notebook, x, cell):
    def frames():
        error = notebook.attempt(cell).error_in_exec
        found = traceback.extract_tb(error.__traceback__)
        # IPython 7 renames the code that it compiles itself.
        return [(re.sub(r"<cell line: \d+>", "<module>", frame.name), frame.lineno, frame.line) for frame in found]

    notebook.run("def helper(v):\n    w = v * 2\n    return w + v[:, :5]")
    plain, report = frames(), fuser_magic.last_report()
    notebook.run("%autofuse on")
    assert frames() == plain and fuser_magic.last_report() is not report


def test_the_filters_in_force_decide_whether_a_warning_raises(notebook, monkeypatch):
    """From Python 3.14 a context may have filters of its own, which `warnings.filters` does not show."""
    monkeypatch.setattr(float_errors, "filters_in_force", lambda: [("error", None, Warning, None, 0)])
    notebook.run("x = np.ones(9)")
    assert "set to raise" in notebook.fuse("", "x /= x + 1")["unfused"][0]["reason"]


@pytest.mark.parametrize("ending", ["\r", "\r\n"])
@pytest.mark.parametrize("automatic", [False, True])
def test_lines_may_end_in_a_carriage_return(notebook, automatic, ending):
    notebook.run("x = np.ones(1000)" + "\n%autofuse on" * automatic)
    heading, cell = "" if automatic else "%%fuse -q\n", ending.join(["a = x * 2", "b = a + 1", "b.sum()"])
    assert notebook.run(heading + cell) == 3000
    assert notebook.run(heading + cell + ";") is None


WARNS = "def f(x):\n    print\n    return x is 1\nbefore = 1\nfor i in range(3):\n    y = f(i) or i is 2"


def test_each_run_gives_the_syntax_warnings_once(notebook):
    for _ in range(2):
        with warnings.catch_warnings(record=True, action="always") as caught:
            notebook.run(f"%%fuse -q --force\n{WARNS}")
        assert [(each.category, each.lineno) for each in caught] == [(SyntaxWarning, 4), (SyntaxWarning, 7)]


def test_a_filter_turns_a_syntax_warning_into_an_error_at_its_statement(notebook):
    cell = "%%fuse -q\nbefore = 1\nafter = before is 1"
    with warnings.catch_warnings(action="ignore"):
        notebook.run(cell)
    notebook.run("del before, after")
    with warnings.catch_warnings(action="error"):
        assert isinstance(notebook.attempt(cell).error_in_exec, SyntaxError)
    assert "before" in notebook.names and "after" not in notebook.names


def test_a_brief_cell_that_runs_again_still_warns_and_raises_on_its_line(notebook):
    notebook.run("x, k = rng.random(300), np.arange(300)")
    cell = "%%fuse -q\ny = x[k]\nz = np.log(y)"
    for _ in range(2):
        notebook.run(cell)
    assert fuser_magic.last_report().to_dict()["kernels"]
    notebook.run("x[3] = 0")
    with pytest.warns(RuntimeWarning, match="divide by zero") as caught:
        notebook.run(cell)
    assert [each.lineno for each in caught] == [3] and notebook["z"][3] == -np.inf
    notebook.run("k[5] = 300")
    error = notebook.attempt(cell).error_in_exec
    assert isinstance(error, IndexError) and traceback.extract_tb(error.__traceback__)[-1].lineno == 2


def test_a_warning_that_python_shows_once_is_shown_once(notebook):
    notebook.run("import warnings\nx = np.ones(10)\ndef f(a):\n    print(end='')\n    return np.sort(a) + 1")
    with warnings.catch_warnings(record=True, action="default") as caught:
        notebook.run("%%fuse -q --force\nfor i in range(3):\n    warnings.warn('mine')\n    y = f(x)")
    assert [str(each.message) for each in caught] == ["mine"]


def test_warnings_come_from_transformers_and_before_a_syntax_error(notebook, monkeypatch):
    class Warns(ast.NodeTransformer):
        def visit_BinOp(self, node):
            warnings.warn("transformed", stacklevel=1)
            return node

    monkeypatch.setattr(notebook.shell, "ast_transformers", [Warns()])
    with pytest.warns(UserWarning, match="transformed"):
        notebook.run("%%fuse -q\ny = 7 * 11")
    with pytest.warns((DeprecationWarning, SyntaxWarning), match="escape sequence"):
        assert isinstance(notebook.attempt("%%fuse -q\ns = '\\d'\ny = 1 +* 2").error_in_exec, SyntaxError)
