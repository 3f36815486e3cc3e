"""Compiled loops against plain Python, in the corners that ordinary programs do not reach."""

import tomllib
import warnings
from pathlib import Path

import pytest

CASES = tomllib.loads((Path(__file__).parents[1] / "cases" / "loop_corners.toml").read_text(encoding="utf-8"))


def compiled_loops(report):
    return [kernel for kernel in report.to_dict()["kernels"] if kernel["scheduler"] == "loop"]


@pytest.mark.parametrize("name", CASES)
def test_a_compiled_loop_means_what_it_meant(notebook, name):
    report = notebook.check({**CASES[name], "exact": True})
    assert compiled_loops(report), report.to_dict()["loops_not_compiled"]


@pytest.mark.parametrize(
    "expression",
    [
        "m.T.sum(), m[:4, :4].T.sum(), m.T.mean(), m.T.prod(), np.linalg.norm(m.T), np.linalg.norm(m[:, 0])",
        "columns.sum(), columns.T.sum(), columns[1:, ::-1].mean(), np.linalg.norm(columns)",
        "np.dot(v[::-1], v), np.inner(v[::-1], v), np.dot(m[:, 0], v), np.linalg.norm(v[::-1])",
        "np.dot(m[::2, ::2], v[::2]), m[::-1].dot(v), np.dot(m, v[::-1]), np.dot(m[1:9, 2:7], v[:5])",
    ],
)
def test_sums_round_as_numpys_do_in_any_layout(notebook, expression):
    setup = "m, columns, v, out = rng.normal(size=(40, 40)), rng.normal(size=(30, 20)).T, rng.normal(size=40), []"
    cell = f"for i in range(70):\n    if i > 60:\n        out.append(({expression}))\n        m += 0.1; v += 0.1"
    assert compiled_loops(notebook.check({"setup": setup, "cell": cell, "exact": True}))


@pytest.mark.parametrize("options", ["--time", "--strict", "-o total"])
def test_options_run_a_loop_once(notebook, options):
    setup = "a, out = np.arange(50.0), []"
    cell = "total = 0\nfor i in range(50):\n    x = a[i] * 2\n    total += x\n"
    if "--time" not in options:
        cell += "    a[i] += 1\n    out.append(x)"
    case = {"setup": setup, "cell": cell, "exact": True} | ({"keep": ["total"]} if "-o" in options else {})
    assert compiled_loops(notebook.check(case, "--force " + options.replace("-o total", "")))


def test_autofuse_compiles_loops(notebook):
    setup = "a = rng.random(300)"
    cell = "total = 0\nfor i in range(1_000_000):\n    total += a[i % 300] * i\n"
    assert compiled_loops(notebook.check_under_autofuse({"setup": setup, "cell": cell, "exact": True}))


def test_a_call_warns_once_and_on_the_users_line(notebook):
    notebook.run("a = rng.random(99)")
    cell = "for i in range(99, 0, -1):\n    x = np.var(a[:i], ddof=1)"
    seen = []
    for first_line in "\n", "%%fuse -q --force\n":
        with warnings.catch_warnings(record=True, action="always") as caught:
            notebook.run(first_line + cell)
        seen.append([(str(warning.message), "fuser_magic" in warning.filename) for warning in caught])
    assert seen[0] == seen[1]


def test_asking_numpy_for_the_type_of_a_result_warns_of_nothing(notebook):
    notebook.run("a = rng.random(20)")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        report = notebook.fuse("--force", "for i in range(99):\n    x = a[i] if i < 7 else np.var(a, ddof=3)")
    assert not caught
    assert any(kernel["scheduler"] == "loop" for kernel in report["kernels"])
