"""Finds the user's text behind an origin or a sample."""

from __future__ import annotations

import ast
import functools
import linecache
import re
from typing import NamedTuple

from fuser_magic.graph.nodes import Origin
from fuser_magic.report import figures
from fuser_magic.report.records import RunRecord, Source
from fuser_magic.runtime.own_warnings import warnings_held

WHOLE_LINE = 10**6  # a column past the end of any line
Function = ast.FunctionDef | ast.AsyncFunctionDef


class SourceSpan(NamedTuple):
    """Columns count UTF-8 bytes, as Python's do."""

    source: Source
    line: int
    column: int
    end_line: int
    end_column: int

    @property
    def place(self) -> str:
        return figures.place([self.line], self.source.function)

    @property
    def text(self) -> str:
        """On one line."""
        lines = [line.encode(errors="replace") for line in self.source.lines[self.line - 1 : self.end_line]] or [b""]
        lines[-1] = lines[-1][: self.end_column]
        lines[0] = lines[0][self.column :]
        return " ".join(line.decode(errors="ignore").strip() for line in lines)


class Sources:
    """Gives one `Source` for each cell or function, though a cell's file name changes from run to run."""

    def __init__(self, record: RunRecord) -> None:
        self.root = record.source
        known = [each.source for parts in (record.launched, record.unfused, record.loops) for each in parts]
        self._lines = {source.filename: source.lines for source in (*known, self.root) if source.lines}
        self._found: dict[tuple[str, int], Source] = {}

    def at(self, filename: str, line: int) -> Source:
        """The innermost named function that holds the line, or else the cell."""
        if (filename, line) not in self._found:
            if filename not in self._lines:
                self._lines[filename] = tuple(linecache.getlines(filename))
            lines = self._lines[filename]
            is_root = lines == self.root.lines
            holder = function_at(lines, line)
            function = holder.name if holder else self.root.function if is_root else "<lambda>"
            self._found[filename, line] = Source(self.root.filename if is_root else filename, lines, function)
        return self._found[filename, line]

    def span(self, source: Source, node: ast.expr | ast.stmt) -> SourceSpan:
        position = node.lineno, node.col_offset, node.end_lineno or 0, node.end_col_offset or 0
        return SourceSpan(self.at(source.filename, node.lineno), *position)

    def whole_lines(self, source: Source, first: int, last: int) -> SourceSpan:
        return SourceSpan(self.at(source.filename, first) if source.lines else source, first, 0, last, WHOLE_LINE)

    def spans(self, source: Source, origin: Origin) -> tuple[SourceSpan, ...]:
        """The calls that lead from the running code to an operation, and last the operation itself."""
        filenames = source.filename, *(span.filename or source.filename for span in origin.inlined)
        return tuple(SourceSpan(self.at(name, span.line), *span[:4]) for name, span in zip(filenames, origin.spans))

    def shown_in(self, source: Source) -> Source:
        """A cell is shown whole, with the functions that it defines."""
        return self.root if not self.root.function and source.filename == self.root.filename else source


def excerpt(source: Source, line: int) -> dict[int, str]:
    """The numbered lines of a cell, or of the function that holds the line."""
    holder = function_at(source.lines, line)
    first, last = (holder.lineno, holder.end_lineno or 0) if holder else (line, line)
    numbers = range(first, last + 1) if source.function else range(1, len(source.lines) + 1)
    return {number: _as_typed(source.lines[number - 1]) for number in numbers if 0 < number <= len(source.lines)}


def _as_typed(line: str) -> str:
    """A magic's own line is run as a comment."""
    return (line.removeprefix("# ") if re.match(r"# %%\w", line) else line).rstrip("\n")


@functools.lru_cache(maxsize=32)
def parsed(lines: tuple[str, ...]) -> ast.Module:
    """Empty if the text does not parse, as when its file has been edited since."""
    try:
        with warnings_held():
            return ast.parse("".join(lines))
    except (SyntaxError, RecursionError, ValueError):
        return ast.Module([], [])


@functools.lru_cache(maxsize=32)
def functions_in(lines: tuple[str, ...]) -> list[Function]:
    """Outer ones first."""
    has_any = any("def" in line for line in lines)
    return [node for node in ast.walk(parsed(lines)) if isinstance(node, Function)] if has_any else []


def function_at(lines: tuple[str, ...], line: int) -> Function | None:
    def first_line(node: Function) -> int:
        return min(part.lineno for part in (node, *node.decorator_list))

    return next((f for f in reversed(functions_in(lines)) if first_line(f) <= line <= (f.end_lineno or 0)), None)


def is_of_a_library(function: ast.expr) -> bool:
    """Whether it is written as in `np.linalg.svd`, with an array library's usual name."""
    while isinstance(function, ast.Attribute):
        function = function.value
    return isinstance(function, ast.Name) and function.id in ("np", "numpy", "cp", "cupy", "scipy", "pd", "xr")
