"""Runs a drawn program plainly and fused, side by side, and compares all that is visible after each run.

The plain side has a namespace of its own. The fused side has the shell's, and calls the magic directly, since the
rest of IPython's work on a cell would take longer than the program.
"""

import ast
import contextlib
import io
import itertools
import linecache
import symtable
import traceback
import warnings
from dataclasses import dataclass

import numpy as np
from cells import WARNINGS, assert_same_run
from drawn_grammar import TEMPORARIES, VARIABLES
from drawn_programs import indented, words

import fuser_magic

CALLS = 3  # of a function in each run: the first compiles, and the last takes the warmest path
_files = itertools.count()


@dataclass
class Outcome:
    launches: bool = False  # some run launched a kernel
    reuses: bool = False  # the second run launched a region that the first had compiled
    raises: bool = False  # the first run ended in an error
    raises_later: bool = False


class Side:
    """Plain Python's."""

    def __init__(self, sources, namespace):
        self.sources, self.program, self.namespace = sources, sources.program, namespace
        self.hidden = {*namespace, "work", "fuse"}
        self.launched = []
        namespace.update(np=np, log=[], fuse=self.decorator())
        for code in sources.setup:
            exec(code, namespace)

    def decorator(self):
        return lambda function: function

    def run_cell(self):
        try:
            exec(self.sources.statements, self.namespace)
            return eval(self.sources.value, self.namespace)
        finally:
            for name in TEMPORARIES if self.program.drops_temporaries else ():
                self.namespace.pop(name, None)

    def call_function(self):
        return eval(self.sources.call, self.namespace)

    def note_launches(self):
        pass

    def change(self, code):
        """A change may not suit the objects that it meets, and then stops at the same place on both sides."""
        with contextlib.suppress(Exception):
            exec(code, self.namespace)

    def run(self):
        printed, results, self.launched = io.StringIO(), [], []
        with warnings.catch_warnings(record=True) as caught, contextlib.redirect_stdout(printed):
            warnings.simplefilter("always")
            for action in [self.run_cell] if self.program.form == "cell" else [self.call_function] * CALLS:
                try:
                    results.append({"value": action()})
                except Exception as error:
                    results.append({"error": f"{type(error).__name__}: {error}", "lines": self.lines_of(error)})
                self.note_launches()
        names = {name: value for name, value in self.namespace.items() if name[0] != "_" and name not in self.hidden}
        seen = {
            "errors": [(result.get("error"), result.get("lines")) for result in results],
            "log": names["log"],
            "printed": printed.getvalue(),
            "values": [result.get("value") for result in results],
            "names": names,
        }
        return seen, {str(warning.message) for warning in caught}

    def lines_of(self, error):
        lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_globals is self.namespace]
        return [line for line, _ in itertools.groupby(lines)]


class FusedSide(Side):
    def __init__(self, sources, shell):
        self.shell = shell
        super().__init__(sources, shell.user_ns)

    def decorator(self):
        return fuser_magic.fuse(force=self.program.force)

    def run_cell(self):
        return self.shell.run_cell_magic("fuse", self.sources.options, self.sources.cell)

    def note_launches(self):
        if report := fuser_magic.last_report():
            self.launched += [region.graph for region in report.record.launched]


class Sources:
    """Each piece gets a file name of its own, so that no compiled region of an earlier program is found for it."""

    def __init__(self, program):
        self.program, self.filenames = program, []
        self.setup = [self.compiled(source) for source in program.setup().values()]
        self.changes = [self.compiled(change) for change in program.changes]
        if program.form == "function":
            self.setup.append(self.compiled(function_source(program)))
            self.call = self.compiled(call_source(program), "eval")
            return
        self.cell, self.options = f"{program.body}\n# {next(_files)}", cell_options(program)
        module = ast.parse(f"\n{program.body}")  # the magic takes the first line
        last = module.body.pop().value if isinstance(module.body[-1], ast.Expr) else ast.parse("None").body[0].value
        self.statements = compile(module, "<plain cell>", "exec")
        self.value = compile(ast.Expression(last), "<plain cell>", "eval")

    def compiled(self, source, mode="exec"):
        filename = f"<drawn {next(_files)}>"
        self.filenames.append(filename)
        linecache.cache[filename] = len(source), None, f"{source}\n".splitlines(keepends=True), filename
        return compile(source, filename, mode)

    def forget(self):
        for filename in self.filenames:
            linecache.cache.pop(filename, None)


def cell_options(program):
    options = "-q --force" if program.force else "-q"
    if not program.drops_temporaries:
        return options
    symbols = symtable.symtable(program.body, "<cell>", "exec").get_symbols()
    assigned = {symbol.get_name() for symbol in symbols if symbol.is_assigned()}
    return f"{options} -o {','.join(sorted({'log', *assigned} - {*TEMPORARIES, 'error'}))}"


def function_source(program):
    """`k` comes last and is left to its default, so that a change of `__defaults__` matters."""
    parameters = [name for name in program.parameters if name != "k"] + ["k=k"] * ("k" in program.parameters)
    shared = sorted(words(program.body) & VARIABLES.keys() - set(program.parameters))
    body = [f"global {', '.join(shared)}"] * bool(shared) + program.body.split("\n")
    return "\n".join(["@fuse", f"def work({', '.join(parameters)}):", *indented(body)])


def call_source(program):
    return f"work({', '.join(name for name in program.parameters if name != 'k')})"


def kinds_of(messages):
    return {kind for message in messages for kind in WARNINGS if kind in message}


def compare(program, shell=None):
    """Raises AssertionError at the first difference. Without a shell, the second side is plain too."""
    sources, outcome, before = Sources(program), Outcome(), set(shell.user_ns if shell else ())
    try:
        plain = Side(sources, {"__name__": "__main__"})
        fused = FusedSide(sources, shell) if shell else Side(sources, {"__name__": "__main__"})
        launched = []
        for number, change in enumerate([None, *sources.changes], 1):
            for side in (plain, fused) if change else ():
                side.change(change)
            (want, expected), (have, given) = plain.run(), fused.run()
            if any("invalid value encountered in cast" in message for message in expected):
                break  # the promise exempts casts of NaN and of huge floats to integers
            assert_same_run(want, have, {"exact": True}, f"run {number}")
            assert kinds_of(given) <= kinds_of(expected), f"run {number}: warned {given}, expected {expected}"
            launched.append(fused.launched)
            raises = any(error for error, _ in want["errors"])
            outcome.raises |= raises and number == 1
            outcome.raises_later |= raises and number > 1
        outcome.launches = any(launched)
        outcome.reuses = len(launched) > 1 and any(a is b for a in launched[0] for b in launched[1])
        return outcome
    finally:
        sources.forget()
        for name in shell.user_ns.keys() - before if shell else ():
            del shell.user_ns[name]
