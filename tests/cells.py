"""Runs cells in IPython with and without `%%fuse`, and compares all that a user can see.

A case is a TOML table. `np` and `rng`, a seeded Generator, are defined before its setup.

    setup, cell   source text
    keep          the names for `-o`; the others that the cell assigns must end up unbound...
    state         ...except these, which it reads first
    exact         floats agree bit for bit, and not just to 200 eps of the largest value
    atol          a wider bound, where NumPy is the less accurate side
    any_order     results may be in C or Fortran order
    kernels       the cell uses from 1 to this many distinct kernels...
    unfused       ...and leaves at most this many array operations to NumPy (0 by default)
    again         source to run before the cell's second run, which is the one compared
    reuse         that second run compiles nothing
"""

import ast
import contextlib
import gc
import io
import itertools
import tomllib
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import fuser_magic

PRELUDE = "import numpy as np\nrng = np.random.default_rng(0)\n"
WARNINGS = "divide by zero", "overflow", "invalid value", "empty slice", "imaginary"


def load_cases(*names):
    folder = Path(__file__).parent / "cases"
    return {name: case for file in names for name, case in tomllib.loads((folder / f"{file}.toml").read_text()).items()}


class Notebook:
    """A shell with the extension loaded, in which errors come back as values and print nothing."""

    def __enter__(self):
        self.shell = shell = InteractiveShell.instance(config=Config({"HistoryManager": {"hist_file": ":memory:"}}))
        shell.showtraceback = shell.showsyntaxerror = lambda *args, **kwargs: None
        shell.displayhook.write_output_prompt = shell.displayhook.write_format_data = lambda *args, **kwargs: None
        shell.extension_manager.load_extension("fuser_magic")
        self.restart()
        return self

    def __exit__(self, *error):
        self.shell.extension_manager.unload_extension("fuser_magic")
        self.shell.config.pop("FuserMagics", None)
        self.shell.reset(new_session=False)
        gc.freeze()  # each reset collects garbage, and need not go through what has survived this one
        self.shell.user_module.__spec__ = None  # the reset deletes it, and spawning a process reads it from `__main__`

    def restart(self):
        for name in self.names:
            del self.shell.user_ns[name]
        self.run(PRELUDE)

    def attempt(self, text):
        return self.shell.run_cell(text, store_history=True)

    def run(self, text):
        result = self.attempt(text)
        result.raise_error()
        return result.result

    def fuse(self, options, cell):
        """Returns the report, as a dictionary."""
        self.run(f"%%fuse -q {options}\n{cell}")
        return fuser_magic.last_report().to_dict()

    def __getitem__(self, name):
        return self.shell.user_ns[name]

    @property
    def names(self):
        hidden = self.shell.user_ns_hidden
        return {name: value for name, value in self.shell.user_ns.items() if name[0] != "_" and name not in hidden}

    def observe(self, case, first_line, before=""):
        self.restart()
        with contextlib.redirect_stdout(io.StringIO()):
            self.run(case.get("setup", "pass"))
        self.run(before)
        printed = io.StringIO()
        with warnings.catch_warnings(record=True) as caught, contextlib.redirect_stdout(printed):
            warnings.simplefilter("always")
            result = self.attempt(first_line + case["cell"])
            if "again" in case:
                self.run(case["again"])
                result = self.attempt(first_line + case["cell"])
        error, names = result.error_before_exec or result.error_in_exec, self.names
        return {
            "error": error and f"{type(error).__name__}: {'' if isinstance(error, SyntaxError) else error}",
            "names": names,
            "value": result.result,
            "printed": printed.getvalue(),
            "warnings": sorted({kind for warning in caught for kind in WARNINGS if kind in str(warning.message)}),
        }

    def check(self, case, options="--force"):
        """Returns the report of the fused run."""
        plain = self.observe(case, "")
        if "keep" in case:
            nodes = ast.walk(ast.parse(case["cell"]))
            assigned = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
            for name in assigned - {*case["keep"], *case.get("state", ())}:
                plain["names"].pop(name, None)
            options += " -o " + ",".join(case["keep"])
        assert_same_run(plain, self.observe(case, f"%%fuse -q {options}\n"), case)
        report = fuser_magic.last_report()
        if "--force" in options and "kernels" in case:
            summary = report.to_dict()
            assert len(summary["unfused"]) <= case.get("unfused", 0), summary["unfused"]
            assert 1 <= len(summary["kernels"]) <= case["kernels"], str(report)
            assert not (case.get("reuse") and summary["compiled"])
        return report


def assert_same_run(plain, fused, case):
    assert_same(plain, fused, case, "run")
    assert aliases(fused["names"]) == aliases(plain["names"])


def aliases(names):
    arrays = sorted((name, value) for name, value in names.items() if type(value) is np.ndarray)
    pairs = itertools.combinations(arrays, 2)
    return [(first, second, a is b) for (first, a), (second, b) in pairs if a is b or np.shares_memory(a, b)]


def assert_same(want, have, case, where):
    assert type(have).__qualname__ == type(want).__qualname__, f"{where}: {have!r:.200}, expected {want!r:.200}"
    if isinstance(want, np.ma.MaskedArray):
        assert_same(*([array.filled(0), np.ma.getmaskarray(array)] for array in (want, have)), case, where)
    elif isinstance(want, np.ndarray | np.generic | float | complex):
        assert_same_array(np.asarray(want), np.asarray(have), case, where)
    elif isinstance(want, dict):
        assert have.keys() == want.keys(), where
        for key in want:
            assert_same(want[key], have[key], case, f"{where}[{key!r}]")
    elif isinstance(want, list | tuple):
        assert len(have) == len(want), f"{where}: {have!r:.200}, expected {want!r:.200}"
        assert_same(dict(enumerate(want)), dict(enumerate(have)), case, where)
    elif isinstance(want, int | str | range | set):
        assert have == want, f"{where}: {have!r}, expected {want!r}"
    elif isinstance(want, np.random.Generator):
        assert_same(want.bit_generator.state, have.bit_generator.state, case, where)
    elif isinstance(want, SimpleNamespace) or (type(want).__module__ == "__main__" and hasattr(want, "__dict__")):
        assert_same(vars(want), vars(have), case, where)


def assert_same_array(want, have, case, where):
    def layout(array):
        order = case.get("any_order") or (array.flags.c_contiguous, array.flags.f_contiguous)
        return array.dtype, array.shape, array.flags.writeable, order

    assert layout(have) == layout(want), where
    if want.dtype.kind in "fc" and not case.get("exact"):
        largest = np.abs(want[np.isfinite(want)]).max(initial=0)
        np.testing.assert_allclose(
            have, want, 0, case.get("atol", 200 * np.finfo(want.dtype).eps * largest), err_msg=where
        )
        return
    np.testing.assert_array_equal(have, want, where)
    if want.dtype.kind == "f":
        assert (np.signbit(have) == np.signbit(want))[~np.isnan(want)].all(), where
