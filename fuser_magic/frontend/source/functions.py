"""Finds the definition of one of the user's own functions."""

from __future__ import annotations
import __future__

import ast
import functools
import inspect
import linecache
import os
import site
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import TypeAlias

from fuser_magic.frontend.source.liveness import REFLECTIVE

Definition: TypeAlias = ast.FunctionDef | ast.Lambda

FUTURE_FLAGS = __future__.annotations.compiler_flag
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@functools.cache
def _library_folders() -> tuple[str, ...]:
    ours = str(Path(__file__).parents[2]) + os.sep, "<fuser_magic"
    return (*ours, "<frozen", sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


def is_users(code: CodeType) -> bool:
    return not code.co_filename.startswith(_library_folders()) and "site-packages" not in code.co_filename


class Decorated:
    """What the code of a `@fuse` function holds among its constants."""

    original: CodeType


def undecorated(code: CodeType) -> CodeType:
    """The code that the user wrote."""
    return next((each.original for each in code.co_consts if issubclass(type(each), Decorated)), code)


def definition_of(code: CodeType) -> Definition | str:
    """The definition that `code` was compiled from, or why it cannot be entered."""
    return _definition_of(code, code.co_filename)


@functools.lru_cache(maxsize=512)
def _definition_of(code: CodeType, filename: str) -> Definition | str:
    linecache.checkcache(filename)  # the module may have been edited and reloaded
    return definition_in("".join(linecache.getlines(filename)), code)


def definition_in(text: str, code: CodeType) -> Definition | str:
    if code.co_flags & _SUSPENDS:
        return "it is a generator or a coroutine"
    if not text:
        return "its source is not available"
    node = _find(code, text)
    if node is None:
        return "its source has changed since it was defined"
    names = {getattr(part, "id", None) or getattr(part, "attr", "") for part in ast.walk(node)}
    if names & {"_getframe", "currentframe", *REFLECTIVE}:
        return "it looks at its own variables"
    parameters = (part.arg for part in ast.walk(node) if isinstance(part, ast.arg))
    if any(name.startswith("__") and not name.endswith("__") for name in (*names, *parameters)):
        return "it uses private names of its class"
    return node


def _find(code: CodeType, text: str) -> Definition | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(text)
            holders = [
                node for node in module.body if _first_line(node) <= code.co_firstlineno <= (node.end_lineno or 0)
            ]
            # A module is compiled whole, and a notebook's cell one statement at a time.
            if not any(_holds(body, code) for body in (holders, module.body)):
                return None
    except SyntaxError:
        return None
    candidates = [
        node
        for holder in holders
        for node in ast.walk(holder)
        if isinstance(node, Definition) and _first_line(node) == code.co_firstlineno
        if getattr(node, "name", "<lambda>") == code.co_name
        and (isinstance(node, ast.FunctionDef) or _spans(node, code))
    ]
    return candidates[-1] if candidates else None


def _holds(body: list[ast.stmt], code: CodeType) -> bool:
    flags = code.co_flags & FUTURE_FLAGS | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    return code in nested_code(compile(ast.Module(body, []), code.co_filename, "exec", flags, dont_inherit=True))


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def _first_line(node: ast.stmt | ast.expr) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def _spans(node: ast.Lambda, code: CodeType) -> bool:
    """Tells apart the lambdas of one line, by the columns of their instructions."""
    body = node.body
    return (body.lineno, body.end_lineno, body.col_offset, body.end_col_offset) in set(code.co_positions()) or all(
        (body.lineno, body.col_offset) <= (line, column) and (end_line, end) <= (body.end_lineno, body.end_col_offset)
        for line, end_line, column, end in code.co_positions()
        if line and end_line and end and column is not None and (line, column) != (node.lineno, node.col_offset)
    )
