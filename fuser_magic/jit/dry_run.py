"""`--dry-run`: plans a cell's regions from shapes and dtypes alone, on a copy of the namespace."""

from __future__ import annotations

import ast
from types import CellType

from fuser_magic.frontend.source.liveness import names_bound
from fuser_magic.frontend.source.steps import Block, Statement
from fuser_magic.frontend.trace.dry_arrays import DryRunArray
from fuser_magic.jit.frame import Frame
from fuser_magic.jit.inline_cache import InlineCache


def plan_without_running(frame: Frame, block: Block, *, persist: bool = False) -> str:
    """Returns where and why it stopped early, if it did. With `persist` it passes over what it cannot plan."""
    for statement in block:
        for step in statement.steps:
            if frame.next > step.index:
                continue
            frame.run(traced := InlineCache(step.index).trace(frame, frame.source, False, True))
            if frame.next > step.index:
                continue
            if step is not statement.steps[-1] or not _can_go_past(frame, statement):
                if persist:
                    _forget(frame, statement)
                    break
                return (
                    f"The dry run stopped at line {step.node.lineno}: {traced.refusal or traced.region.ending.reason}."
                )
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


def plan_call(frame: Frame) -> None:
    """On copies of the call's variables."""
    frame.namespace, frame.cells = dict(frame.namespace), list(map(_copy_of, frame.cells))
    frame.session.recorder.note = plan_without_running(frame, frame.body.block)


def _copy_of(cell: CellType) -> CellType:
    try:
        return CellType(cell.cell_contents)
    except ValueError:
        return CellType()


def _can_go_past(frame: Frame, statement: Statement) -> bool:
    """A loop's body is planned for its first iteration, and a plain function is defined in the copy."""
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
            return not node.body and isinstance(frame.values[statement.steps[-2].index], DryRunArray | bool)
        case ast.With():
            return all("errstate" in ast.unparse(item) for item in node.items)
    return isinstance(node, ast.While | ast.Return)
