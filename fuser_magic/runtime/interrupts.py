"""Defers signals during critical sections, where one would leave work half done or would be lost.

Python runs a signal's handler between any two calls, and drops what it raises inside a finalizer. So for the length of
a critical section, the handlers that usually raise are replaced by one that only queues the signal.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` converts to enums, which triples the cost
import ctypes
import threading
import traceback
from types import FrameType
from typing import Any, NamedTuple

_SIGNALS = [getattr(_signal, name) for name in ("SIGINT", "SIGALRM", "SIGTERM") if hasattr(_signal, name)]


class Interrupts(NamedTuple):
    """The words that the native driver shares with the handler below."""

    arrived: int  # an interrupt is being held back, so a loop is to end after this iteration
    may_cancel: int  # the driver is running the handlers, and can abandon its work if one raises


class _Flags(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in Interrupts._fields)


FLAGS = _Flags()
FLAGS_ADDRESS = ctypes.addressof(FLAGS)

_handlers: dict[int, Any] = {}  # the original handlers, while they are replaced
_held: list[tuple[int, FrameType | None]] = []


def reraise_if_interrupt(error: Exception) -> None:
    """Re-raises what a signal's handler raised, such as a timeout. Call it wherever all errors are caught."""
    handlers = [getattr(_handlers.get(number) or _signal.getsignal(number), "__code__", None) for number in _SIGNALS]
    if any(frame.f_code is code for frame, _ in traceback.walk_tb(error.__traceback__) for code in handlers):
        raise error


def _defer(number: int, frame: FrameType | None) -> None:
    if FLAGS.may_cancel:
        _handlers[number](number, frame)
    else:
        _held.append((number, frame))
        FLAGS.arrived = 1


class InterruptsHeld:
    """A critical section. Deferred handlers run when the outermost ends. Only the main thread takes signals."""

    __slots__ = "_is_outermost", "is_in_main_thread"

    def __enter__(self) -> InterruptsHeld:
        self.is_in_main_thread = threading.get_ident() == threading.main_thread().ident
        self._is_outermost = self.is_in_main_thread and not _handlers
        if self._is_outermost:
            try:
                for number in _SIGNALS:
                    if callable(handler := _signal.getsignal(number)):
                        _handlers[number] = handler
                        _signal.signal(number, _defer)
            except BaseException:  # out of a handler that was not replaced yet
                _release()
                raise
        return self

    def __exit__(self, *error: object) -> None:
        if self._is_outermost:
            _release()


def _release() -> None:
    """Restores the handlers and runs the deferred ones. Any may raise once restored, hence the nested `finally`."""
    if not _handlers:
        FLAGS.arrived = 0
        return
    number, handler = next(iter(_handlers.items()))
    try:
        _signal.signal(number, handler)
    finally:
        del _handlers[number]
        try:
            _release()
        finally:
            if _held and (frames := [frame for noted, frame in _held if noted == number]):
                _held[:] = [note for note in _held if note[0] != number]
                handler(number, frames[0])
