"""Recovers the syntax tree of a user's function from its code object, and checks that the source still matches."""

from __future__ import annotations
import __future__

import ast
import functools
import inspect
import linecache
import os
import site
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import TypeAlias

from fuser_magic.frontend.source.liveness import REFLECTIVE
from fuser_magic.runtime.own_warnings import warnings_held

Definition: TypeAlias = ast.FunctionDef | ast.Lambda

FUTURE_FLAGS = __future__.annotations.compiler_flag
_UNUSED_LINE = 1 << 24
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@functools.cache
def _library_folders() -> tuple[str, ...]:
    ours = str(Path(__file__).parents[2]) + os.sep, "<fuser_magic"
    return (*ours, "<frozen", sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


def is_users(code: CodeType) -> bool:
    return is_users_file(code.co_filename)


def is_users_file(path: str) -> bool:
    return not path.startswith(_library_folders()) and "site-packages" not in path


class Decorated:
    """Marks the constant in the code of a `@fuse` function that leads back to the original code."""

    original: CodeType


def undecorated(code: CodeType) -> CodeType:
    """The code that the user wrote."""
    return next((each.original for each in code.co_consts if issubclass(type(each), Decorated)), code)


class SameCode:
    """Tests for a user's function with this code, as defined once more by running its cell again."""

    def __init__(self, code: CodeType) -> None:
        self._code = code.replace(co_filename="")

    def __call__(self, code: CodeType) -> bool:
        return code == self._code or undecorated(code) == self._code


def definition_of(code: CodeType) -> Definition | str:
    """The definition that `code` was compiled from, or why it cannot be entered."""
    return _definition_of(code, code.co_filename)


@functools.lru_cache(maxsize=512)
def _definition_of(code: CodeType, filename: str) -> Definition | str:
    """The file name is part of the cache key, since code objects compare equal without it."""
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
        with warnings_held():
            module = _parsed(text)
            holders = [
                node for node in module.body if _first_line(node) <= code.co_firstlineno <= (node.end_lineno or 0)
            ]
            # A module is compiled whole, and a notebook's cell one statement at a time.
            body = next((body for body in (holders, module.body) if code in _compiled(body, code)), None)
            if body is None:
                return None
            candidates = [
                node
                for holder in holders
                for node in ast.walk(holder)
                if isinstance(node, Definition) and _first_line(node) == code.co_firstlineno
                if getattr(node, "name", "<lambda>") == code.co_name
            ]
            return _among(candidates, body, code) if len(candidates) > 1 else next(iter(candidates), None)
    except SyntaxError:
        return None


@functools.lru_cache(maxsize=8)
def _parsed(text: str) -> ast.Module:
    return ast.parse(text)


def compiled_again(body: list[ast.stmt], filename: str, flags: int) -> CodeType:
    """For code that Python has compiled before, and so has given its warnings about."""
    with warnings_held():
        code: CodeType = compile(ast.Module(body, []), filename, "exec", flags, dont_inherit=True)
    return code


def _compiled(body: list[ast.stmt], like: CodeType) -> list[CodeType]:
    flags = like.co_flags & FUTURE_FLAGS | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    return list(nested_code(compiled_again(body, like.co_filename, flags)))


def _among(lambdas: list[Definition], body: list[ast.stmt], code: CodeType) -> Definition | None:
    """Finds which of several lambdas on one line `code` is, by recompiling with a distinct line number for each."""
    before, lines = _compiled(body, code), [(node.lineno, node.end_lineno) for node in lambdas]
    for number, node in enumerate(lambdas):
        node.lineno = node.end_lineno = _UNUSED_LINE + number
    after = _compiled(body, code)
    for node, own in zip(lambdas, lines):
        node.lineno, node.end_lineno = own
    return lambdas[after[before.index(code)].co_firstlineno - _UNUSED_LINE] if len(after) == len(before) else None


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def _first_line(node: ast.stmt | ast.expr) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
