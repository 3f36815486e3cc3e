"""Runs a cell's text in an IPython shell, as the shell itself would."""

from __future__ import annotations

import ast
import contextlib
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from IPython.core.error import UsageError

from fuser_magic.errors import DeviceError
from fuser_magic.frontend.source.functions import FUTURE_FLAGS
from fuser_magic.jit.cell import Cell
from fuser_magic.jit.frame import Frame
from fuser_magic.jit.instrumented import forget_functions
from fuser_magic.jit.options import Options
from fuser_magic.jit.session import Session
from fuser_magic.report.records import Source
from fuser_magic.runtime.own_warnings import warnings_held

_HEADING = re.compile(r"(# %%.*\n|[ \t]*\n)*")  # IPython's transformer would drop these lines, or go by their indent
_FOR_THE_NOTEBOOK = "keep", "quiet", "static"


class Run(NamedTuple):
    cell: Cell
    module: ast.Module
    flags: int
    session: Session
    namespace: dict[str, Any]
    filename: str
    settings: Mapping[str, Any]

    def now(self) -> Any:
        with self._frame() as frame:
            value = self.cell.run(frame)
        return self._reported(value)

    async def awaited(self) -> Any:
        with self._frame() as frame:
            value = await self.cell.run_async(frame)
        return self._reported(value)

    def _frame(self) -> contextlib.AbstractContextManager[Frame]:
        if self.session.recorder.timing:
            return self._timed_frame()
        return contextlib.nullcontext(self.cell.frame(self.session, self.namespace, self.filename))

    @contextlib.contextmanager
    def _timed_frame(self) -> Iterator[Frame]:
        from fuser_magic.timing import whole

        with contextlib.ExitStack() as stack:
            if not self.settings["quiet"]:
                from fuser_magic.display.progress import Progress

                self.session.recorder.on_timing = stack.enter_context(Progress())
            snapshot = whole.before_cell(
                self.session.options, self.cell, self.module, self.flags, self.namespace, self.filename
            )
            yield self.cell.frame(self.session, self.namespace, self.filename, whole.TimedFrame)
            whole.after(self.session.recorder, snapshot)

    def _reported(self, value: Any) -> Any:
        is_automatic = self.session.options.only_where_it_pays
        if not self.settings["quiet"] and (self.session.recorder.counters or not is_automatic):
            from fuser_magic.display.show import show  # it is slow to import, and -q has no need of it

            show(self.session.recorder.report(), static=self.settings["static"], brief=is_automatic)
        return value


class CellRunner:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._cell = functools.lru_cache(maxsize=128)(self._prepare_quietly)
        self._options = functools.lru_cache(maxsize=16)(Options)

    def forget(self) -> None:
        self._cell.cache_clear()
        forget_functions()

    def with_heading(self, body: str, magic: str = "") -> str:
        """The text to run, in which `body` has the line numbers that it has in the editor.

        The lines of cell magics above it, such as `%%time` and then `magic`, become comments, and any others blank.
        """
        info = getattr(self._shell.displayhook.exec_result, "info", None)
        cell, text = getattr(info, "raw_cell", None) or "", body.strip()
        start = (cell.rfind if magic else cell.find)(text) if text else -1
        above = cell[: max(start, 0)].split("\n")[:-1]
        heading = [f"# {line.strip()}\n" if line.lstrip().startswith("%%") else "\n" for line in above]
        if start < 0 or (magic and not any(line.startswith("# %%fuse") for line in heading)):
            return f"# {magic}\n{body}" if magic else body  # it was given to `run_cell_magic`
        return "".join(heading) + body[body.rfind("\n", 0, body.index(text)) + 1 :]

    def start(self, text: str, settings: Mapping[str, Any], namespace: dict[str, Any]) -> Run:
        """Validates the options and prepares the cell, without running any of it."""
        shell, chosen = self._shell, {name: value for name, value in settings.items() if name not in _FOR_THE_NOTEBOOK}
        if name := chosen.get("schedule"):
            if not callable(namespace.get(name)):
                raise UsageError(f"%%fuse: --schedule {name}: no function of that name is defined.")
            chosen |= {"schedule": namespace[name], "recompiles": True}
        try:
            options = Options(**chosen) if name else self._options(**chosen)
        except ValueError as error:
            raise UsageError(f"%%fuse: {error}.") from None
        keep, flags = settings.get("keep"), shell.compile.flags & FUTURE_FLAGS
        arguments = text, keep, flags, shell.ast_node_interactivity
        cell, module, warns = self._cell(*arguments, *shell.ast_transformers)
        filename = self._register("".join(cell.source.lines), text)
        if warns:  # IPython would give those warnings on each run, and a filter may make one an error
            tree, _ = self._parsed(text)
            try:
                compile(tree, filename, "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
            except SyntaxError:
                cell, module = self._prepare(*arguments)
        if missing := [name for name in keep or () if name not in cell.assigned and name not in namespace]:
            assigned = ", ".join(sorted(cell.assigned)) or "nothing"
            raise UsageError(f"%%fuse: -o {missing[0]}: the cell does not assign that name. It assigns {assigned}.")
        try:
            session = Session(options)
        except DeviceError as error:
            raise UsageError(f"%%fuse: {error}") from None
        session.recorder.keeps_all = keep is None and not options.only_where_it_pays
        return Run(cell, module, flags, session, namespace, filename, settings)

    def _register(self, code: str, text: str) -> str:
        """The file name under which tracebacks and `inspect` find the code."""
        result = self._shell.displayhook.exec_result
        number = getattr(result, "execution_count", None) or self._shell.execution_count
        return str(self._shell.compile.cache(code, number, raw_code=text))

    def _prepare_quietly(self, *arguments: Any) -> tuple[Cell, ast.Module, bool]:
        """Also says whether transforming or compiling the cell warns."""
        with contextlib.suppress(SyntaxError), warnings_held() as caught:
            return *self._prepare(*arguments), bool(caught)
        return *self._prepare(*arguments), False  # it raises again, after any warnings

    def _prepare(
        self, text: str, keep: tuple[str, ...] | None, flags: int, interactivity: str, *_: object
    ) -> tuple[Cell, ast.Module]:
        module, source = self._parsed(text)
        futures = [node for node in module.body if getattr(node, "module", "") == "__future__"]
        self._shell.compile(ast.Module(futures, []), source.filename, "exec")  # they hold for later cells too
        shows_value = _arrange_display(module.body, source.lines, interactivity)
        return Cell(module, source, keep, flags, shows_value), module

    def _parsed(self, text: str) -> tuple[ast.Module, Source]:
        shell = self._shell
        text = text.replace("\r\n", "\n").replace("\r", "\n")  # Python reads all three as ends of lines
        heading = _HEADING.match(text)[0]  # type: ignore[index]
        code = heading + shell.input_transformer_manager.transform_cell(text.removeprefix(heading))
        source = Source(self._register(code, text), tuple(line + "\n" for line in code.split("\n")[:-1]))
        return shell.transform_ast(shell.compile.ast_parse(code, filename=source.filename)), source


def _arrange_display(body: list[ast.stmt], lines: tuple[str, ...], interactivity: str) -> bool:
    """Follows `ast_node_interactivity`, and says whether the last expression is the cell's value."""
    if interactivity == "none" or not body:
        return False
    last = body[-1]
    line = last.end_lineno or 1
    if (lines[line - 1].encode()[last.end_col_offset :] + "".join(lines[line:]).encode()).lstrip().startswith(b";"):
        return False
    target = (
        last.targets[0] if isinstance(last, ast.Assign) and len(last.targets) == 1 else getattr(last, "target", None)
    )
    if interactivity == "last_expr_or_assign" and isinstance(target, ast.Name) and not isinstance(last, ast.For):
        body.append(_placed(ast.parse(target.id).body[0], last))
    for node in body[:-1] if interactivity == "all" else ():
        if isinstance(node, ast.Expr):
            shown: Any = _placed(ast.parse("__import__('sys').displayhook()").body[0], node)
            shown.value.args, node.value = [node.value], shown.value
    return True


def _placed(new: ast.stmt, model: ast.stmt) -> ast.stmt:
    for node in ast.walk(new):
        ast.copy_location(node, model)
    return new
