"""Runs the text of a cell. It needs a namespace, and no notebook."""

from __future__ import annotations

import ast
import contextlib
import copy
import inspect
import time
from collections.abc import Collection, Iterator
from dataclasses import replace
from types import CodeType
from typing import Any

from fuser_magic.frontend.source.liveness import names_bound, names_defined, names_read_first
from fuser_magic.frontend.source.rewrite import Rewriter
from fuser_magic.jit.dry_run import plan_without_running
from fuser_magic.jit.frame import Frame
from fuser_magic.jit.instrumented import PLACEHOLDER, RUNNING, InstrumentedCode, with_constant
from fuser_magic.jit.session import Session
from fuser_magic.report.records import Source


class Cell(InstrumentedCode):
    def __init__(
        self, module: ast.Module, source: Source, keep: Collection[str] | None, flags: int, shows_value: bool
    ) -> None:
        """Without `keep`, every name is kept."""
        body, flags = list(module.body), flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        self.assigned = names_bound(body) | names_defined(body)
        others = frozenset() if keep is None else names_bound(body) - names_defined(body) - set(keep)
        self._state = others & names_read_first(body, set())
        if shows_value and body and isinstance(last := body[-1], ast.Expr):
            body[-1] = ast.copy_location(ast.Return(last.value), last)
        super().__init__(body, source, others - self._state, Rewriter(PLACEHOLDER))
        self.refusal, self._flags = "", flags
        self._error: SyntaxError | None = None
        try:
            self._compiled(module.body)
            self._codes = [self._compiled(self.rewriter.block(self.block))]
        except (SyntaxError, RecursionError):
            self.refusal = "The cell ran as written: it nests too deeply, or does not compile as a whole."
            self._codes = self._compiled_apart(module.body, body)
        self.is_async = any(code.co_flags & inspect.CO_COROUTINE for code in self._codes)

    def _compiled(self, body: list[ast.stmt]) -> CodeType:
        code: CodeType = compile(ast.Module(body, []), self.source.filename, "exec", self._flags, dont_inherit=True)
        return code

    def _compiled_apart(self, written: list[ast.stmt], body: list[ast.stmt]) -> list[CodeType]:
        """IPython compiles one statement at a time, so those before a stray `return` still run."""
        codes = []
        for original, node in zip(written, body):
            try:
                codes.append(self._compiled([original] if node is original else self.rewriter.as_written([node])))
            except SyntaxError as error:
                self._error = error.with_traceback(None)
                break
        return codes

    def run(self, session: Session, namespace: dict[str, Any], filename: str) -> Any:
        """Returns the value of the last expression."""
        with self._running(session, namespace, filename) as frame:
            for code in () if session.options.dry_run else self._codes:
                exec(with_constant(code, frame, filename), namespace)
        return vars(frame).pop("result", None)

    async def run_async(self, session: Session, namespace: dict[str, Any], filename: str) -> Any:
        with self._running(session, namespace, filename) as frame:
            for code in () if session.options.dry_run else self._codes:
                if running := eval(with_constant(code, frame, filename), namespace):
                    await running
        return vars(frame).pop("result", None)

    def _frame(self, session: Session, namespace: dict[str, Any], filename: str) -> Frame:
        session.root = self
        frame = Frame.metered_for(session)(session, self, namespace, (), ())
        frame.source = session.source = self.source._replace(filename=filename)
        return frame

    def _plan(self, session: Session, namespace: dict[str, Any], filename: str, *, persist: bool = False) -> str:
        return plan_without_running(self._frame(session, dict(namespace), filename), self.block, persist=persist)

    @contextlib.contextmanager
    def _running(self, session: Session, namespace: dict[str, Any], filename: str) -> Iterator[Frame]:
        options, started, session.note = session.options, time.perf_counter(), self.refusal
        if options.dry_run:
            session.note = self._plan(session, namespace, filename)
        elif options.schedule:  # an illegal one must raise before anything has run
            self._plan(
                Session(replace(options, dry_run=True, time=False, strict=False)), namespace, filename, persist=True
            )
        if session.timing:
            session.timing.own_seconds += time.perf_counter() - started
        temporaries = () if options.dry_run else self.droppable | (self._state - namespace.keys())
        token = RUNNING.set(session)
        try:
            yield self._frame(session, namespace, filename)
            if self._error:
                raise copy.copy(self._error)
        except BaseException:
            self.sites.clear()  # their regions may end at a mistake that the user is about to mend
            raise
        finally:
            RUNNING.reset(token)
            for name in temporaries:
                namespace.pop(name, None)
            session.end(time.perf_counter() - started)
