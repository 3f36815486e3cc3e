"""`--dry-run`: plans a cell's regions from shapes and dtypes alone, on a copy of the namespace."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Sequence
from types import CellType, FunctionType
from typing import Any

from fuser_magic.capture.abstract.meta import MetaArray
from fuser_magic.capture.frame import Frame
from fuser_magic.capture.session import Session
from fuser_magic.capture.site import Site
from fuser_magic.capture.source.liveness import names_bound
from fuser_magic.capture.source.steps import Block, Statement


def plan_without_running(frame: Frame, block: Block, *, persist: bool = False) -> str:
    """Returns where and why it stopped early, if it did. With `persist` it passes over what it cannot plan."""
    for statement in block:
        for step in statement.steps:
            if frame.next > step.index:
                continue
            plan = Site(step.index).trace(frame)
            plan.run(frame)
            if frame.next > step.index:
                continue
            if step is not statement.steps[-1] or not _can_go_past(frame, statement):
                if persist:
                    _forget(frame, statement)
                    break
                return f"The dry run stopped at line {step.node.lineno}: {plan.refusal or plan.region.reason}."
            for nested in statement.blocks[:1]:
                frame.values.clear()
                if stopped := plan_without_running(frame, nested, persist=persist):
                    return stopped
        if frame.next <= statement.end:
            frame.values.clear()
    return ""


def _forget(frame: Frame, statement: Statement) -> None:
    for name in names_bound([statement.node]):
        frame.namespace.pop(name, None)


def plan_call(session: Session, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    if session.root and isinstance(function, FunctionType):
        bound, code = inspect.signature(function).bind(*args, **kwargs), function.__code__
        bound.apply_defaults()
        given = inspect.getclosurevars(function).nonlocals | bound.arguments  # type: ignore[operator]
        names = list(dict.fromkeys((*code.co_varnames, *code.co_cellvars, *code.co_freevars)))
        cells = [CellType(given[name]) if name in given else CellType() for name in names]
        frame = Frame(session, session.root, dict(function.__globals__), names, cells)
        session.note = plan_without_running(frame, session.root.block)


def _can_go_past(frame: Frame, statement: Statement) -> bool:
    """A loop's body is planned for its first turn, and a plain function is defined in the copy."""
    match node := statement.node:
        case ast.For(ast.Name(name)):
            iterable = frame.values[statement.steps[-2].index]
            if type(iterable) not in (range, list, tuple) or not iterable:
                return False
            if name in frame.variables:
                frame.cells[frame.variables.index(name)].cell_contents = iterable[0]
            else:
                frame.namespace[name] = iterable[0]
            return True
        case ast.FunctionDef() if not node.decorator_list and not any(
            isinstance(n, ast.Call) for n in ast.walk(node.args)
        ):
            exec(compile(ast.Module([node], []), frame.source.filename, "exec", dont_inherit=True), frame.namespace)
            return True
        case ast.If():  # the test of a `while`
            return not node.body and isinstance(frame.values[statement.steps[-2].index], MetaArray | bool)
        case ast.With():
            return all("errstate" in ast.unparse(item) for item in node.items)
    return isinstance(node, ast.While | ast.Return)
