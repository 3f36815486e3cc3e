"""The start and the end of a call of a `@fuse` function, which has no wrapper: its own code asks for them."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from time import perf_counter
from types import CodeType, FunctionType, TracebackType
from typing import Any

from fuser_magic.errors import hide_our_frames
from fuser_magic.frontend.source.functions import Decorated, Definition, definition_in
from fuser_magic.jit.dry_run import plan_call
from fuser_magic.jit.frame import Frame
from fuser_magic.jit.instrumented import RUNNING, InstrumentedFunction
from fuser_magic.jit.options import Options
from fuser_magic.jit.policy import has_stack_to_spare
from fuser_magic.jit.session import Session
from fuser_magic.jit.shortcut import Shortcut, shortcut_after

_FRAMES_TO_COMPILE = 150


class Entry(InstrumentedFunction, Decorated):
    """It lies among the constants of the function's code, and so goes wherever that is pickled, copied or reloaded."""

    may_run_as_written = True

    def __init__(self, definition: Definition, code: CodeType, lines: tuple[str, ...], options: Options) -> None:
        super().__init__(definition, code, lines)
        self.options = options
        self._shortcut: Shortcut | None = None
        self._calls = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self.original, self.source.lines, self.options)

    def start(self, variables: FunctionType) -> Frame | tuple[Any] | None:
        """A frame to run under, or a tuple of the result, or None if the function is to run as it was written."""
        try:
            if sys.gettrace() and not self.options.forces:
                self._decline("The function ran as written, since a debugger or a tracer is watching it.")
                return None
            if self._shortcut and (done := self._shortcut(variables)):
                return done  # type: ignore[no-any-return]
            if not (self.options.dry_run or has_stack_to_spare(_FRAMES_TO_COMPILE)):
                return None
            frame = _OutermostFrame.of(self._session(), self, variables)
            if frame.session.timing:
                from fuser_magic.timing import whole  # it is slow to import

                frame.after = partial(
                    whole.after, frame.session, whole.before_call(self.options, self.original, variables)
                )
            if not self.options.dry_run:
                return frame
            with frame:
                plan_call(frame)
            return (None,)
        except BaseException as error:
            hide_our_frames(error)
            raise

    def _session(self) -> Session:
        session = Session(self.options)
        session.root, session.source = self, self.source
        return session

    def _decline(self, note: str) -> None:
        session = self._session()
        session.note = note
        session.end(0.0)

    def returned(self, session: Session) -> None:
        self._calls += 1
        if self._calls > 1 and not self._calls & (self._calls - 1):
            self._shortcut = shortcut_after(session, self) or self._shortcut


class _OutermostFrame(Frame):
    code_unit: Entry
    after: Callable[[], None] | None = None  # for a call that returns

    def __enter__(self) -> None:
        self._outer, self._started = RUNNING.set(self.session), perf_counter()
        super().__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        super().__exit__(kind, error, traceback)
        RUNNING.reset(self._outer)
        self.session.end(perf_counter() - self._started)
        if error is None:
            self.code_unit.returned(self.session)
            if self.after:
                self.after()


def _restored(code: CodeType, lines: tuple[str, ...], options: Options) -> Entry:
    """The source travels along, since another process cannot read a notebook's cells."""
    definition = definition_in("".join(lines), code)
    assert not isinstance(definition, str), definition
    return Entry(definition, code, lines, options)
