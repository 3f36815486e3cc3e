"""Instruments and runs a cell. It needs a namespace, but no IPython."""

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

from fuser_magic.frontend.source.body import Body
from fuser_magic.frontend.source.liveness import names_bound, names_defined, names_read_first
from fuser_magic.frontend.source.rewrite import Rewriter
from fuser_magic.jit.dry_run import dry_run_block
from fuser_magic.jit.frame import Frame
from fuser_magic.jit.instrumented import OUTERMOST, InstrumentedCode, with_constant
from fuser_magic.jit.session import Session
from fuser_magic.report.records import Source
from fuser_magic.runtime.collector import collector_paused

_BRIEF = 5e-3  # seconds that NumPy would take; a traceback of an interrupt needs the cell's own frame


class Cell(InstrumentedCode):
    @collector_paused()
    def __init__(
        self, module: ast.Module, source: Source, keep: Collection[str] | None, flags: int, shows_value: bool
    ) -> None:
        """Without `keep`, every name is kept."""
        body, flags = list(module.body), flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        self.assigned = names_bound(body) | names_defined(body)
        others = frozenset() if keep is None else names_bound(body) - names_defined(body) - set(keep)
        self._state = others and others & names_read_first(body, set())
        if shows_value and body and isinstance(last := body[-1], ast.Expr):
            body[-1] = ast.copy_location(ast.Return(last.value), last)
        super().__init__(Body(body, others - self._state), source, Rewriter())
        self.refusal, self._flags = "", flags
        self._error: SyntaxError | None = None
        try:
            self._compiled(module.body)
            self._codes = [self._compiled(self.rewritten)]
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

    def frame(self, session: Session, namespace: dict[str, Any], filename: str, kind: type[Frame] = Frame) -> Frame:
        session.root, frame = self, kind(session, self, namespace)
        frame.source = session.recorder.source = self.source._replace(filename=filename)
        return frame

    def run(self, frame: Frame) -> Any:
        """Returns the value of the last expression."""
        with self._running(frame) as codes:
            for code in codes:
                exec(code, frame.namespace)
        return vars(frame).pop("result", None)

    async def run_async(self, frame: Frame) -> Any:
        with self._running(frame) as codes:
            for code in codes:
                if running := eval(code, frame.namespace):
                    await running
        return vars(frame).pop("result", None)

    def _dry_run(self, session: Session, like: Frame, *, persist: bool = False) -> str:
        frame = self.frame(session, dict(like.namespace), like.filename)
        return dry_run_block(frame, self.body.block, persist=persist)

    def _runs_at_once(self, frame: Frame) -> bool:
        """The fast path, for a cell that is one brief region. Copying its code would take as long as its kernels."""
        cache = frame.caches.get(0) if frame.is_asked_for and not frame.session.options.time else None
        if not (cache and cache.regions and (newest := cache.regions[0]).compiled):
            return False
        end, region = self.body.block[-1].end, newest.region
        is_brief = region.ending.step == end and region.estimate.unfused_seconds < _BRIEF
        return is_brief and frame.run(newest) and frame.next == end

    @contextlib.contextmanager
    def _running(self, frame: Frame) -> Iterator[list[CodeType]]:
        session, namespace, recorder = frame.session, frame.namespace, frame.session.recorder
        options, started = session.options, time.perf_counter()
        recorder.note = self._dry_run(session, frame) if options.dry_run else self.refusal
        if options.schedule and not options.dry_run:  # an illegal schedule must raise before anything has run
            self._dry_run(Session(replace(options, dry_run=True, time=False, strict=False)), frame, persist=True)
        if recorder.timing:
            recorder.timing.own_seconds += time.perf_counter() - started
        temporaries = () if options.dry_run else self.body.droppable | (self._state - namespace.keys())
        token = OUTERMOST.set(frame)
        try:
            session.begin()
            is_done = options.dry_run or self._runs_at_once(frame)
            codes = [] if is_done else [with_constant(code, frame, frame.filename) for code in self._codes]
            if codes:
                recorder.begin(codes[0])
            yield codes
            if self._error:
                raise copy.copy(self._error)
        except BaseException:
            self.caches.clear()  # cached regions may end at a mistake that the user is about to fix
            raise
        finally:
            OUTERMOST.reset(token)
            for name in temporaries:
                namespace.pop(name, None)
            session.end(time.perf_counter() - started)
