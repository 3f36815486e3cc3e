"""Runs a cell's text in an IPython shell, as the shell itself would."""

from __future__ import annotations

import ast
import functools
from collections.abc import Mapping
from typing import Any

import IPython
from IPython.core.error import UsageError

from fuser_magic.capture.cell import Cell
from fuser_magic.capture.options import Options
from fuser_magic.capture.routine import forget_functions
from fuser_magic.capture.session import Session
from fuser_magic.capture.source.functions import FUTURE_FLAGS
from fuser_magic.report.records import Source

_FOR_THE_NOTEBOOK = "keep", "quiet", "static", "brief"
_COUNTS_AHEAD = IPython.version_info >= (9, 6)  # it counts a cell before running it


class CellRunner:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._prepared = functools.lru_cache(maxsize=128)(self._prepare)

    def forget(self) -> None:
        self._prepared.cache_clear()
        forget_functions()

    def run(self, text: str, settings: Mapping[str, Any]) -> Any:
        __tracebackhide__ = True
        cell, session, filename = self._start(text, settings)
        if cell.is_async:
            return self._shell.loop_runner(self.run_async(text, settings))
        return self._finish(cell.run(session, self._shell.user_ns, filename), session, settings)

    async def run_async(self, text: str, settings: Mapping[str, Any]) -> Any:
        __tracebackhide__ = True
        cell, session, filename = self._start(text, settings)
        return self._finish(await cell.run_async(session, self._shell.user_ns, filename), session, settings)

    def _start(self, text: str, settings: Mapping[str, Any]) -> tuple[Cell, Session, str]:
        __tracebackhide__ = True
        shell, chosen = self._shell, {name: value for name, value in settings.items() if name not in _FOR_THE_NOTEBOOK}
        if name := chosen.get("schedule"):
            if name not in shell.user_ns:
                raise UsageError(f"%%fuse: --schedule {name}: no function of that name is defined.")
            chosen |= {"schedule": shell.user_ns[name], "replans": True}
        try:
            options = Options(**chosen)
        except ValueError as error:
            raise UsageError(f"%%fuse: {error}.") from None
        keep = settings.get("keep")
        cell = self._prepared(text, keep, shell.compile.flags & FUTURE_FLAGS, tuple(shell.ast_transformers))
        if missing := [name for name in keep or () if name not in cell.assigned and name not in shell.user_ns]:
            assigned = ", ".join(sorted(cell.assigned)) or "nothing"
            raise UsageError(f"%%fuse: -o {missing[0]}: the cell does not assign that name. It assigns {assigned}.")
        return cell, Session(options), self._register("".join(cell.source.lines), text)

    def _register(self, code: str, text: str) -> str:
        """The file name under which tracebacks and `inspect` find the text."""
        return str(self._shell.compile.cache(code, self._shell.execution_count - _COUNTS_AHEAD, raw_code=text))

    def _prepare(self, text: str, keep: tuple[str, ...] | None, flags: int, transformers: object) -> Cell:
        __tracebackhide__ = True
        shell = self._shell
        heading, _, body = text.partition("\n") if text.startswith("# %%fuse") else ("", "", text)
        blank = len(body) - len(body.lstrip("\n \t")) and body[: len(body) - len(body.lstrip())].count("\n")
        code = (heading and heading + "\n") + "\n" * blank + shell.input_transformer_manager.transform_cell(body)
        filename = self._register(code, text)
        module = shell.transform_ast(shell.compile.ast_parse(code, filename=filename))
        lines = tuple(code.splitlines(keepends=True))
        cell = Cell(
            module, Source(filename, lines), keep, flags, _shows_value(module, lines, shell.ast_node_interactivity)
        )
        shell.compile(
            ast.Module([n for n in module.body if getattr(n, "module", "") == "__future__"], []), filename, "exec"
        )
        return cell

    def _finish(self, value: Any, session: Session, settings: Mapping[str, Any]) -> Any:
        if not settings["quiet"]:
            from fuser_magic.display.show import show

            show(session.report(), static=settings["static"], brief=settings.get("brief", False))
        return value


def _shows_value(module: ast.Module, lines: tuple[str, ...], interactivity: str) -> bool:
    if interactivity == "none" or not module.body:
        return False
    last = module.body[-1]
    after = (
        lines[(last.end_lineno or 1) - 1].encode()[last.end_col_offset :] + "".join(lines[last.end_lineno :]).encode()
    )
    return not after.lstrip(b") \t\n").startswith(b";")
