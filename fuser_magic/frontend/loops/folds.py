"""The built-in `sum`, `any`, `all`, `min` and `max` of an iterable, as the loops that they stand for.

sum(x[i] ** 2 for i in range(n) if i)        result = 0
                                             for i in range(n):
                                                 if i:
                                                     result = result + x[i] ** 2
                                             return result
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable
from typing import Any

from fuser_magic.frontend.source.liveness import names_bound
from fuser_magic.frontend.source.steps import Block, outline

ITEMS, TERM = "items", "term"
FOLDS: dict[Callable[..., Any], tuple[str, str, str]] = {  # the code before the loop, for each term, and after it
    sum: ("result = 0", "result = result + term", "return result"),
    any: ("", "if term: return True", "return False"),
    all: ("", "if not term: return False", "return True"),
    min: ("is_first = True", "if is_first or term < result: result, is_first = term, False", "return result"),
    max: ("is_first = True", "if is_first or term > result: result, is_first = term, False", "return result"),
}


class SumOfTerms(ast.BinOp):
    """The addition in `sum`, which from Python 3.12 is compensated where both sides are Python's floats."""


def hidden(name: str) -> str:
    """A name that no user can spell."""
    return f".{name}"


@functools.lru_cache(maxsize=256)
def loop_of(function: Callable[..., Any], argument: ast.expr) -> tuple[Block, frozenset[str]]:
    """Its statements and its variables. The variable `ITEMS` holds the first iterable."""

    def parsed(text: str) -> list[ast.stmt]:
        module = ast.parse(text)
        for node in ast.walk(module):
            ast.copy_location(node, argument)
            if isinstance(node, ast.Name):
                node.id = hidden(node.id)
            elif isinstance(node, ast.BinOp):
                node.__class__ = SumOfTerms
        return module.body

    before, step, after = map(parsed, FOLDS[function])
    (first,) = parsed(f"for {TERM} in {ITEMS}: pass")
    assert isinstance(first, ast.For)
    if isinstance(argument, ast.GeneratorExp):
        step = [ast.copy_location(ast.Assign([first.target], argument.elt), argument), *step]
        for place, clause in reversed(list(enumerate(argument.generators))):
            for test in clause.ifs[::-1]:
                step = [ast.copy_location(ast.If(test, step, []), argument)]
            step = [ast.copy_location(ast.For(clause.target, clause.iter if place else first.iter, step, []), argument)]
    else:
        first.body, step = step, [first]
    body = [*before, *step, *after]
    return outline(body), names_bound(body)
