"""`@fuse`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from time import perf_counter
from types import FunctionType
from typing import Any, ParamSpec, TypeVar, overload

from fuser_magic.capture.dry_run import plan_call
from fuser_magic.capture.options import Options
from fuser_magic.capture.routine import RUNNING, function_of
from fuser_magic.capture.session import Session
from fuser_magic.capture.shortcut import shortcut_after
from fuser_magic.capture.source.functions import is_users, undecorated
from fuser_magic.errors import hide_our_frames
from fuser_magic.report.records import Source

P = ParamSpec("P")
R = TypeVar("R")

_DISPLAY_OPTIONS = "quiet", "static"  # accepted for symmetry with the magic: a call never shows a report
_OPTIONS = "time", "dry_run", "device", "schedule", "threads", "fast_math", "force", "strict"


@overload
def fuse(function: Callable[P, R], /, **options: Any) -> Callable[P, R]: ...
@overload
def fuse(**options: Any) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def fuse(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Makes a function fuse wherever it is called from. `last_report()` tells what the latest call did.

    The keywords are the options of `%%fuse`: time, dry_run, device, schedule, threads, fast_math, force and strict.
    """
    if unknown := sorted(options.keys() - {*_OPTIONS, *_DISPLAY_OPTIONS}):
        raise TypeError(f"fuse has no option {unknown[0]!r}; it has {', '.join(_OPTIONS)}")
    chosen = Options(**{name: value for name, value in options.items() if name in _OPTIONS})
    if function is None:
        return functools.partial(_fusing, options=chosen)
    return _fusing(function, chosen)


def _fusing(function: Callable[..., Any], options: Options) -> Callable[..., Any]:
    if isinstance(function, staticmethod | classmethod):
        return type(function)(_fusing(function.__func__, options))
    if not callable(function):
        raise TypeError(f"fuse decorates a function, not a {type(function).__name__}")
    function = undecorated(function) if isinstance(function, FunctionType) else function
    is_own = isinstance(function, FunctionType) and is_users(function.__code__)
    prepared = function_of(function.__code__) if is_own else "it is not a Python function of your own"
    routine = None if isinstance(prepared, str) else prepared
    twin = routine.like(function) if routine and isinstance(function, FunctionType) else function
    source = routine.source if routine else Source("", (), getattr(function, "__name__", "the function"))

    shortcut: Callable[..., Any] | None = None
    calls = 0

    def in_a_session(*args: Any, **kwargs: Any) -> Any:
        nonlocal shortcut, calls
        session = Session(options)
        session.root, session.source = routine, source
        token, started = RUNNING.set(session), perf_counter()
        try:
            if routine is None:
                line = getattr(getattr(function, "__code__", None), "co_firstlineno", 0)
                reason = f"the function ran as it is, since {prepared}"
                session.note_unfused(None, source, line, source.function, reason, 0.0)
            if options.dry_run:
                return plan_call(session, twin, args, kwargs)
            result = twin(*args, **kwargs)
        finally:
            RUNNING.reset(token)
            session.end(perf_counter() - started)
        calls += 1
        if routine and isinstance(function, FunctionType) and calls > 1 and not calls & (calls - 1):
            shortcut = shortcut_after(session, routine, function) or shortcut
        return result

    @functools.wraps(function)
    def fused(*args: Any, **kwargs: Any) -> Any:
        try:
            if shortcut and (done := shortcut(*args, **kwargs)):
                return done[0]
            return in_a_session(*args, **kwargs)
        except BaseException as error:
            hide_our_frames(error)
            raise

    return fused
