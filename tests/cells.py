"""Runs cells in IPython with and without `%%fuse`, and compares all that a user can see.

A case is a TOML table. `np` and `rng`, a seeded Generator, are defined before its setup.

    setup, cell    source text
    keep           the names for `-o`; the others that the cell assigns must end up unbound...
    state          ...except these, which it reads first
    exact          floats agree bit for bit, and not just each to 200 eps of its own size
    atol           an absolute error that is allowed besides, where terms cancel or NumPy is the less accurate side;
                   it may be a table by the dtype's name
    any_order      results may be in C or Fortran order
    kernels        the cell uses from 1 to this many distinct kernels...
    unfused        ...and leaves at most this many array operations to NumPy (0 by default)
    fuses_nothing  the reason why it rightly uses no kernel
    again          source to run before the cell runs again
    reuse          that run compiles nothing
    mend           source after which a cell that raised runs to its end

A case in tests/cases must have `kernels` or `fuses_nothing`. It also runs one last time, on what its setup makes from
another seed. An exception drops a cell's compiled regions, so only after `mend` does that last run meet its error warm.
"""

import ast
import contextlib
import gc
import io
import tomllib
import warnings
from pathlib import Path

from IPython.core.interactiveshell import InteractiveShell
from same_values import Comparison
from same_values import assert_same as assert_same
from traitlets.config import Config

import fuser_magic

PRELUDE = "import numpy as np\nrng = np.random.default_rng({seed})\n"
WARNINGS = "divide by zero", "overflow", "invalid value", "empty slice", "imaginary"
KEYS = {
    *("setup", "cell", "keep", "state", "exact", "atol", "any_order"),
    *("kernels", "unfused", "fuses_nothing", "again", "reuse", "mend"),
}


def load_cases(*names):
    folder = Path(__file__).parent / "cases"
    tables = [table for file in names for table in tomllib.loads((folder / f"{file}.toml").read_text()).items()]
    return {name: stored_case(name, case) for name, case in tables}


def stored_case(name, case):
    if unknown := case.keys() - KEYS:
        raise ValueError(f"{name} has unknown keys: {sorted(unknown)}")
    if bool(case.get("kernels")) == bool(case.get("fuses_nothing")):
        raise ValueError(f"{name} must say what it fuses, by either `kernels` or `fuses_nothing`")
    return case | {"reseed": True}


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

    def restart(self, seed=0):
        self._restore({})
        self.run(PRELUDE.format(seed=seed))

    def _restore(self, names):
        for name in self.names:
            del self.shell.user_ns[name]
        self.shell.user_ns.update(names)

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
        """What the cell does, or with `again` what its second run does."""
        self._set_up(case, seed=0)
        self.run(before)
        seen = self._observe(first_line + case["cell"])
        if "again" in case:
            self.run(case["again"])
            seen = self._observe(first_line + case["cell"])
        return seen

    def check(self, case, options="--force"):
        """Returns the report of the last fused run."""
        if "keep" in case:
            options += " -o " + ",".join(case["keep"])
        for change, report in self._compared_runs(case, f"%%fuse -q {options}\n"):
            # An inline case with `again` describes only its second run.
            is_described = change != "mend" if case.get("reseed") else change == "again" or "again" not in case
            if "--force" in options and is_described:
                assert_fuses_as_stated(case, report, change)
        return report

    def check_under_autofuse(self, case):
        """Returns the report of the last fused run. There is no `-o`, so every name is kept."""
        self.run("%config FuserMagics.quiet = True")
        whole = {key: value for key, value in case.items() if key != "keep"}
        return [report for _, report in self._compared_runs(whole, "", autofuse=True)][-1]

    def _compared_runs(self, case, first_line, autofuse=False):
        """Yields each change and the report after it. The two sides alternate in the shell, each with its own names."""
        plain = fused = None
        for change in ["setup", *(key for key in ("again", "mend", "reseed") if key in case)]:
            self._apply(case, change, plain)
            plain = self._observe(case["cell"])
            for name in temporaries(case):
                plain["names"].pop(name, None)
            assert change != "mend" or not plain["error"], f"mending leaves {plain['error']}"
            self._apply(case, change, fused)
            earlier = fuser_magic.last_report()
            if autofuse:
                self.shell.run_line_magic("autofuse", "on")
            fused = self._observe(first_line + case["cell"])
            if autofuse:
                self.shell.run_line_magic("autofuse", "off")
            assert_same_run(plain, fused, case, f"the run after `{change}`")
            report = fuser_magic.last_report()
            yield change, None if report is earlier else report

    def _apply(self, case, change, last_run):
        if change in ("setup", "reseed"):
            self._set_up(case, seed=int(change == "reseed"))
        else:
            self._restore(last_run["names"])
            self.run(case[change])

    def _set_up(self, case, seed):
        self.restart(seed)
        with contextlib.redirect_stdout(io.StringIO()):
            self.run(case.get("setup", "pass"))

    def _observe(self, text):
        printed = io.StringIO()
        with warnings.catch_warnings(record=True) as caught, contextlib.redirect_stdout(printed):
            warnings.simplefilter("always")
            result = self.attempt(text)
        error = result.error_before_exec or result.error_in_exec
        return {
            "error": error and f"{type(error).__name__}: {'' if isinstance(error, SyntaxError) else error}",
            "names": self.names,
            "value": result.result,
            "printed": printed.getvalue(),
            "warnings": sorted({kind for warning in caught for kind in WARNINGS if kind in str(warning.message)}),
        }


def temporaries(case):
    """The names that `-o` must leave unbound."""
    if "keep" not in case:
        return set()
    nodes = ast.walk(ast.parse(case["cell"]))
    assigned = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return assigned - {*case["keep"], *case.get("state", ())}


def assert_fuses_as_stated(case, report, change):
    if "fuses_nothing" in case:
        assert not (report and report.to_dict()["kernels"]), f"after `{change}`: {report}"
    elif "kernels" in case:
        summary = report.to_dict()
        assert len(summary["unfused"]) <= case.get("unfused", 0), f"after `{change}`: {summary['unfused']}"
        assert 1 <= len(summary["kernels"]) <= case["kernels"], f"after `{change}`: {report}"
        assert not (case.get("reuse") and change == "again" and summary["compiled"])


def assert_same_run(plain, fused, case, where="run"):
    comparison = Comparison(case)
    assert fused.keys() == plain.keys()
    for part in plain:
        compare = comparison.attributes if part == "names" else comparison.values  # the order of names is free
        compare(plain[part], fused[part], f"{where}: {part}")
    comparison.shared_memory()
