"""Runs a loop program as plain Python and compiled, and compares all that a user can see, bit for bit."""

import ast
import contextlib
import io
import random
import textwrap
import traceback
import warnings
from unittest import mock

import numpy as np
from cells import assert_same_run
from loop_grammar import HELPERS, VARIABLES

import fuser_magic
from fuser_magic.jit.dispatch import Dispatcher

PROBE = "<>"  # the name under which IPython compiles a cell once more, to see whether it awaits


def _leave_to_python(dispatcher, index):
    dispatcher._python_until = index + 1
    return False


def without_regions():
    """A region's sums and math differ from NumPy's in the last bits, and it may merge warnings."""
    return mock.patch.object(Dispatcher, "dispatch", _leave_to_python)


def compare(program, notebook):
    """Returns the report's entries for the loops that ran natively."""
    plain, _ = _runs(program, notebook, is_fused=False)
    with without_regions():
        fused, loops = _runs(program, notebook, is_fused=True)
    for number, (want, have) in enumerate(zip(plain, fused), 1):
        assert_same_run(want, have, {"exact": True}, f"run {number}")
    return loops


def _runs(program, notebook, is_fused):
    notebook._restore({})
    notebook.run(f"{HELPERS}from fuser_magic import fuse\n{program.setup}")
    cell = f"{'%%fuse -q --force' if is_fused else '# plain'}\n{program.loop}"
    if program.is_function:
        body = textwrap.indent(f"{program.loop}\nreturn {VARIABLES}", "    ")
        notebook.run(f"{'@fuse(force=True)' if is_fused else '# plain'}\ndef run({VARIABLES}):\n{body}")
        cell = f"result = run({VARIABLES})"
    seen, loops = [], []
    for change in ["", program.change] if program.change else [""]:
        exec(change, notebook.shell.user_ns)
        earlier = fuser_magic.last_report()
        seen.append(_observed(notebook, cell))
        if (report := fuser_magic.last_report()) is not earlier:
            loops += [kernel for kernel in report.to_dict()["kernels"] if kernel["scheduler"] == "loop"]
    return seen, loops


def _observed(notebook, cell):
    """The first run's arrays and lists are still live in the second, so it is compared as that leaves them."""
    printed = io.StringIO()
    with warnings.catch_warnings(record=True) as caught, contextlib.redirect_stdout(printed):
        warnings.simplefilter("always")
        result = notebook.attempt(cell)
    if result.error_before_exec:
        raise result.error_before_exec
    error, names = result.error_in_exec, notebook.names
    frames = traceback.extract_tb(error.__traceback__) if error else []
    if frames and "fuser_magic/" in frames[-1].filename:
        raise error
    return {
        "error": error and f"{type(error).__name__}: {error}",
        "line": [frame.lineno for frame in frames if "ipython-input" in frame.filename][-1:],
        "printed": printed.getvalue(),
        "warnings": [f"line {each.lineno}: {each.message}" for each in caught if each.filename != PROBE],
        "names": {
            name: vars(value) if name == "box" else value for name, value in names.items() if not callable(value)
        },
        "generators": repr((np.random.get_state(legacy=False), hash(random.getstate()[1]))),
    }


def reduced(program, fails):
    """The program with each statement dropped that the failure does not need."""
    if fails(smaller := program._replace(change="")):
        program = smaller
    tree = ast.parse(program.loop)
    for node in ast.walk(tree):
        for block in (getattr(node, name, None) for name in ("body", "orelse")):
            for place, statement in enumerate(block if isinstance(block, list) else ()):
                if (
                    ast.unparse(statement) in (f"{name} += 1" for name in "ijhg")
                    or "> 2:" in ast.unparse(statement)[:9]
                ):
                    continue  # a `while` loop needs it to end
                block[place] = ast.Pass()
                if not fails(program._replace(loop=ast.unparse(tree))):
                    block[place] = statement
    return program._replace(loop=ast.unparse(tree))
