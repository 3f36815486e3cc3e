"""`%autofuse`: hands each later cell that may hold array work to the compiler."""

from __future__ import annotations

import ast
import inspect
from typing import Any

from IPython.core.inputtransformer2 import TransformerManager

from fuser_magic.frontend.tracer.reachable import may_lead_to_arrays

MAGICS = "get_ipython().magics_manager.registry['FuserMagics']"
# The frame that runs this is not the user's, so it takes itself out of a traceback.
_REPLACEMENT = """\
try:
    {wait}{magics}.run_automatically({text!r}, {waits})
except:
    {magics}.leave_traceback()
    raise
{magics}.take_value()
"""
_OPERATIONS = ast.BinOp, ast.UnaryOp, ast.Compare, ast.Call, ast.AugAssign, ast.Subscript
_DEFINITIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom


def awaits(text: str) -> bool:
    if "await" not in text and "async" not in text:
        return False
    try:
        code = compile(TransformerManager().transform_cell(text), "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    except SyntaxError:
        return False
    return bool(code.co_flags & inspect.CO_COROUTINE)


class Autofuse(ast.NodeTransformer):
    """Replaces the syntax tree, and not the text, so that the history holds the cell as it was typed."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._text: str | None = None  # of the cell, or the code under %time, that is about to run

    def install(self) -> None:
        self._shell.events.register("pre_run_cell", self._note_cell)
        self._shell.ast_transformers.insert(0, self)

    def remove(self) -> None:
        self._shell.events.unregister("pre_run_cell", self._note_cell)
        self._shell.ast_transformers.remove(self)

    def _note_cell(self, info: Any) -> None:
        self._text = None if info.silent else info.raw_cell

    def expect(self, text: str) -> None:
        self._text = text

    def visit(self, node: ast.AST) -> ast.AST:
        text, self._text = self._text, None  # other magics parse code too, and that is not the cell
        if not isinstance(node, ast.Module):
            return node
        if text is None or not self._may_gain(node, text):
            return _announcing_timed_code(node)
        waits = awaits(text)
        return ast.parse(_REPLACEMENT.format(wait="await " * waits, magics=MAGICS, text=text, waits=waits))

    def _may_gain(self, module: ast.Module, text: str) -> bool:
        statements = (statement for statement in module.body if not isinstance(statement, _DEFINITIONS))
        running = (part for statement in statements for part in ast.walk(statement))
        if text.lstrip().startswith("%%") or not any(isinstance(part, _OPERATIONS) for part in running):
            return False
        if "%fuse" in text or "%autofuse" in text or self._shell.user_ns is not self._shell.user_global_ns:
            return False
        names = {part.id for part in ast.walk(module) if isinstance(part, ast.Name)}
        return "numpy" in text or "cupy" in text or may_lead_to_arrays(names, self._shell.user_ns)


def _announcing_timed_code(module: ast.Module) -> ast.Module:
    """Makes each top-level `%time` announce its text, so that its tree, the next to be visited, fuses as a cell."""
    for statement in module.body:
        match call := getattr(statement, "value", None):
            case ast.Call(
                ast.Attribute(attr="run_line_magic" | "run_cell_magic"),
                [ast.Constant("time"), *_, ast.Constant(str(text))],
            ) if not text.startswith("--"):
                call.args[-1] = ast.parse(f"{MAGICS}.about_to_time({text!r})", mode="eval").body
                for part in ast.walk(call.args[-1]):
                    ast.copy_location(part, call)
    return module
