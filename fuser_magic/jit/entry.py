"""Starts and ends a call of a `@fuse` function. There is no wrapper: a prologue in its own code calls `Entry.start`."""

from __future__ import annotations

import ast
import sys
import threading
from time import perf_counter
from types import CodeType, FunctionType, TracebackType
from typing import Any

from fuser_magic.backends.cpu.recycling import WORTH_KEEPING, recycling
from fuser_magic.errors import hide_our_frames
from fuser_magic.frontend.source.functions import Decorated, Definition, definition_in
from fuser_magic.jit.dry_run import dry_run_call
from fuser_magic.jit.frame import Frame
from fuser_magic.jit.inline_cache import CompiledRegion
from fuser_magic.jit.instrumented import OUTERMOST, InstrumentedFunction
from fuser_magic.jit.options import Options
from fuser_magic.jit.policy import has_stack_left
from fuser_magic.jit.recorder import LATEST, Recorder
from fuser_magic.jit.session import Session
from fuser_magic.program.kernels import Executable

_FRAMES_TO_COMPILE = 150


class Entry(InstrumentedFunction, Decorated):
    """A constant in the code of a `@fuse` function, so it goes wherever that is pickled, copied or reloaded.

    A function that is one region from its first line to its `return` needs no frame and no session. The entry then
    runs that region as its caller, which saves most of a small call's time.
    """

    may_run_as_written = True
    _small_run: Recorder | None = None
    _has_large_results = False

    def __init__(self, definition: Definition, code: CodeType, lines: tuple[str, ...], options: Options) -> None:
        super().__init__(definition, code, lines)
        self.options, self.threads, self.filename = options, options.threads, code.co_filename
        self._whole: CompiledRegion | None = None
        self._small: CompiledRegion | None = None  # the whole function, where that is too small to gain
        self._executable: Executable | None = None  # the whole region's
        self._returned = self.body.block[-1].end - 2  # the step whose value a last `return` gives

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (type(self), self.original, self.source.lines, self.options)

    def start(self, variables: FunctionType) -> Invocation | tuple[Any] | None:
        """A context to run in, or a tuple of the result, or None if the function is to run as it was written."""
        try:
            if sys.gettrace() and not self.options.forces:
                recorder = Recorder(self.options)
                recorder.source = self.source
                recorder.note = "The function ran as written, under a debugger or a tracer."
                recorder.end(0.0)
                return None
            values: dict[int, Any] = {}
            if (whole := self._whole) and (whole.is_exact or not OUTERMOST.get(None)):
                arguments = variables.__globals__, variables.__closure__, values, self
                if (recycling(whole.run, *arguments) if self._has_large_results else whole.run(*arguments)) is True:
                    return (values[self._returned],)
            elif (small := self._small) and small.covers(variables.__globals__, variables.__closure__, values, self):
                LATEST.run = self._small_run
                return None
            if not self.options.dry_run:
                return self.invocation(variables) if has_stack_left(_FRAMES_TO_COMPILE) else None
            with (invocation := self.invocation(variables)):
                dry_run_call(invocation.frame)
            return (None,)
        except BaseException as error:
            hide_our_frames(error)
            raise

    def invocation(self, variables: FunctionType) -> Invocation:
        session = Session(self.options)
        session.is_exact = bool((outer := _outer_session()) and outer.is_exact and not self.options.forces)
        return Invocation(self, Frame.of_call(session, self, variables))

    def counters_for(self, executable: Executable) -> Any:
        counters = executable.new_counters()
        if executable is self._executable:  # another thread may have replaced the region
            LATEST.run = self.options, self._whole, counters
        return counters

    def returned(self, frame: Frame) -> None:
        """Remembers the region if the whole call was one, for the fast path of `start`."""
        only, recorder = frame.latest_with_work, frame.session.recorder
        if not only or not self._is_whole(only) or recorder.loops or recorder.deferred or self.options.dry_run:
            return
        if (
            only.compiled
            and only in recorder.counters
            and not (recorder.unfused or only.trial or only.optimising or only.limit)
        ):
            self._whole, self._small, self._executable = only, None, only.compiled.executable
            outputs = only.region.graph.outputs if only.region.graph else ()
            self._has_large_results = any(output.node.nbytes >= WORTH_KEEPING for output in outputs)
        elif only.is_small and not (only.is_exact or only.limit or self.options.forces):
            self._whole, self._small, self._small_run = None, only, _not_timed(recorder)

    def _is_whole(self, region: CompiledRegion) -> bool:
        last = self.body.block[-1]
        returns_a_value = isinstance(last.node, ast.Return) and len(last.steps) > 1
        return returns_a_value and (region.start, region.region.ending.step) == (0, last.end - 1)


class Invocation:
    def __init__(self, entry: Entry, frame: Frame) -> None:
        self.entry, self.frame = entry, frame
        frame.session.root, frame.session.recorder.source = entry, entry.source

    def __enter__(self) -> None:
        self._outer, self._started = OUTERMOST.set(self.frame), perf_counter()
        self.frame.session.begin()
        if not self.entry.options.dry_run:
            self.frame.session.recorder.begin(sys._getframe(1).f_code)
        self.frame.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.frame.__exit__(kind, error, traceback)
        OUTERMOST.reset(self._outer)
        self.frame.session.end(perf_counter() - self._started)
        if outer := _outer_session():
            outer.repeatable.progress += max(self.frame.session.repeatable.progress, 0)
        if error is None:
            self.returned()

    def returned(self) -> None:
        self.entry.returned(self.frame)


def _not_timed(like: Recorder) -> Recorder:
    """The record of a call that runs as written, and so has the same unfused work and no times."""
    recorder = Recorder(like.options)
    recorder.source, recorder.note = like.source, "The function ran as written, and was not timed."
    for key, work in like.unfused.items():
        recorder.note_unfused(key, work.source, work.line, work.op, work.reason, 0.0)
    return recorder


def _outer_session() -> Session | None:
    """That of a cell or a call that is running this one as written. Its bits must not depend on whether it does."""
    session: Session | None = getattr(OUTERMOST.get(None), "session", None)
    return session if session and session.thread == threading.get_ident() else None


def _restored(kind: type[Entry], code: CodeType, lines: tuple[str, ...], options: Options) -> Entry:
    """Unpickles an entry. The source is pickled too, since another process cannot read a notebook's cells."""
    definition = definition_in("".join(lines), code)
    assert not isinstance(definition, str), definition
    entry = kind(definition, code, lines, options)
    _ = entry.rewritten  # rewriting lists the deferred parts that the code refers to
    return entry
