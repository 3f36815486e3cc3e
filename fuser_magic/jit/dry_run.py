"""`--dry-run`: traces a cell and generates its code from shapes and dtypes alone, on a copy of the namespace."""

from __future__ import annotations

import ast
from types import CellType

from fuser_magic.frontend.source.functions import compiled_again
from fuser_magic.frontend.source.liveness import names_bound
from fuser_magic.frontend.source.steps import Block, Statement
from fuser_magic.frontend.trace.dry_arrays import DryRunArray
from fuser_magic.jit.frame import Frame
from fuser_magic.jit.inline_cache import InlineCache


def dry_run_block(frame: Frame, block: Block, *, persist: bool = False) -> str:
    """Returns where and why it stopped early, if it did. With `persist` it skips what it cannot trace."""
    for statement in block:
        for step in statement.steps:
            if frame.next > step.index:
                continue
            frame.run(traced := InlineCache(step.index).trace(frame, frame.source, False, True))
            if frame.next > step.index:
                continue
            if step is not statement.steps[-1] or not _can_go_past(frame, statement):
                if not persist:
                    reason = traced.refusal or traced.region.ending.reason
                    return f"The dry run stopped at line {step.node.lineno}: {reason}."
                for name in names_bound([statement.node]):
                    frame.namespace.pop(name, None)
                break
            for nested in statement.blocks[:1]:
                frame.values.clear()
                if stopped := dry_run_block(frame, nested, persist=persist):
                    return stopped
        if frame.next <= statement.end:
            frame.values.clear()
    return ""


def dry_run_call(frame: Frame) -> None:
    """Dry-runs a function's body on copies of the call's variables."""
    frame.namespace, frame.cells = dict(frame.namespace), list(map(_copy_of, frame.cells))
    frame.session.recorder.note = dry_run_block(frame, frame.body.block)


def _copy_of(cell: CellType) -> CellType:
    try:
        return CellType(cell.cell_contents)
    except ValueError:
        return CellType()


def _can_go_past(frame: Frame, statement: Statement) -> bool:
    """Emulates a statement if it can: a loop is entered for one iteration, and a plain function is defined."""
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
        case ast.FunctionDef(decorator_list=[]) if not any(isinstance(n, ast.Call) for n in ast.walk(node.args)):
            exec(compiled_again([node], frame.source.filename, 0), frame.namespace)
            return True
        case ast.If():  # the test of a `while`
            return not node.body and isinstance(frame.values[statement.steps[-2].index], DryRunArray | bool)
        case ast.With():
            return all("errstate" in ast.unparse(item) for item in node.items)
    return isinstance(node, ast.While | ast.Return)
