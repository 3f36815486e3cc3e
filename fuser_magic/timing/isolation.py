"""Keeps a rerun silent, and interrupts one that takes too long."""

from __future__ import annotations

import contextlib
import ctypes
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any


class OverBudget(BaseException):
    """Not an `Exception`, so that the user's handlers let it pass."""


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raises `OverBudget` in this thread, at its first bytecode after the limit."""
    arguments = ctypes.c_ulong(threading.get_ident()), ctypes.py_object(OverBudget)
    timer = threading.Timer(seconds, ctypes.pythonapi.PyThreadState_SetAsyncExc, arguments)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()  # a pending exception is raised here at the latest


class _Muted:
    """A stream that drops what this thread writes, and passes on what others do."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._thread = stream, threading.get_ident()

    def write(self, text: str) -> Any:
        return len(text) if threading.get_ident() == self._thread else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def silence() -> Iterator[None]:
    """Warnings are recorded and not ignored, since the filters decide what may be fused."""
    muted: Any = _Muted(sys.stdout)
    with contextlib.redirect_stdout(muted), warnings.catch_warnings(record=True):
        yield
