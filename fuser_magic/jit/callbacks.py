"""Fuses the user's functions that SciPy's optimisers and integrators call back.

SciPy is handed an instrumented copy, so the user's own function never changes. A copy that has nothing to gain gets the
original code back, and then costs nothing.
"""

from __future__ import annotations

import ast
import functools
import gc
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from types import CodeType, FunctionType, MethodType, ModuleType, TracebackType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from fuser_magic.errors import hide_our_frames
from fuser_magic.frontend.source.functions import (
    Definition,
    definition_of,
    is_users,
    is_users_file,
    nested_code,
    undecorated,
)
from fuser_magic.frontend.source.rewrite import can_be_skipped
from fuser_magic.frontend.trace.classes import class_of, defines, gets_plainly, library_of, package_of
from fuser_magic.jit.array_work import is_array
from fuser_magic.jit.instrumented import OUTERMOST, Instrumented, InstrumentedFunction, function_of
from fuser_magic.jit.session import Session

_CALLING_BACK = "scipy.optimize.", "scipy.integrate."
_LEAST_ELEMENTS = 1024  # no kernel repays a frame on smaller arrays
_MOST_OBJECTS = 256  # that are searched for such an array
_EXPECTED_CALLS = 30  # few solvers make fewer
_FRAME_SECONDS = 15e-6  # what instrumenting adds to a call


class Callback(InstrumentedFunction):
    may_run_as_written = True

    def __init__(self, definition: Definition, code: CodeType, lines: tuple[str, ...]) -> None:
        super().__init__(definition, code, lines)
        self.copies: WeakKeyDictionary[FunctionType, CodeType] = WeakKeyDictionary()  # each with its original code
        self.is_exact: WeakKeyDictionary[Session, bool] = WeakKeyDictionary()  # once it is, it stays so in that call
        self.seconds = 0.0  # in instrumented calls, whose work the report lists by itself
        last = self.body.block[-1]
        self._return = last.end - 1 if isinstance(last.node, ast.Return) and last.node.value else None  # its step

    def start(self, variables: FunctionType) -> _Call | tuple[Any] | None:
        """A context to run in, or a tuple of the result, or None if the function is to run as it was written."""
        outermost: Any = OUTERMOST.get(None)
        if is_handed_over := outermost is not None and outermost.session in self.is_exact:
            session = outermost.session
            session.is_exact = self.is_exact[session]
            is_entered, self.is_exact[session] = outermost.instruments(self), session.is_exact
            if is_entered:
                frame = outermost.for_call(self, variables)
                call = _Call(self, frame)
                return self._at_once(call) or call
        if self.copies and not (is_handed_over and self._may_gain()):
            for copy, code in self.copies.items():
                copy.__code__ = code
            self.copies.clear()
        return None

    def _at_once(self, call: _Call) -> tuple[Any] | None:
        """The fast path, for a function that is one region from its first line to its `return`."""
        if self._return is None or not can_be_skipped(self.body.block[0].node) or self.body.block[0].blocks:
            return None
        call.begin()
        try:
            call.frame.dispatch(0)
        except BaseException as error:
            hide_our_frames(error)
            raise
        finally:
            call.end()
        return (call.frame.values[self._return - 1],) if call.frame.next == self._return else None

    def _may_gain(self) -> bool:
        caches = (cache for by_step in self.caches.values() for cache in by_step.values())
        gains = (each.region.estimate.gain for cache in caches for each in cache.regions)
        return self.body.has_loop or any(gain > _FRAME_SECONDS for gain in gains)


class _Call:
    """The context of an instrumented call. It is timed, and the policy counts on more of its kind."""

    def __init__(self, callback: Callback, frame: Any) -> None:
        self._callback, self.frame = callback, frame

    def begin(self) -> None:
        self._started, self._outer_calls = perf_counter(), self.frame.session.expected_calls
        self.frame.session.expected_calls = _EXPECTED_CALLS

    def end(self) -> None:
        self.frame.session.expected_calls = self._outer_calls
        self._callback.seconds += perf_counter() - self._started

    def __enter__(self) -> None:
        self.begin()
        self.frame.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.frame.__exit__(kind, error, traceback)
        self.end()


class Handover:
    """A call that passes functions of the user's to a library. `operands` has the callee, and then the arguments."""

    def __init__(self, node: ast.Call, operands: Sequence[Any], name: str, session: Session) -> None:
        self.operands, self._name = list(operands), "the lambda" if name == "<lambda>" else f"`{name}`"
        self._callbacks: list[Callback] = []
        is_scipys = type(callee := operands[0]) is FunctionType and str(callee.__module__).startswith(_CALLING_BACK)
        may_be_left = is_scipys and not session.options.forces
        self._is_too_small = may_be_left and not any(map(_may_repay, _reachable(operands[1:])))
        if is_scipys and not self._is_too_small and _stays_on_this_thread(node, operands):
            self.operands[1:] = (with_function(each, self._copy_of) or each for each in operands[1:])
        for callback in self._callbacks:
            callback.is_exact[session] = session.is_exact
            if self._callbacks[1:]:  # each must go on telling the session whether what it calls is exact
                callback.copies.clear()
        self._seconds_before = sum(callback.seconds for callback in self._callbacks)

    def explained(self, reason: str) -> str:
        """What the report says of the call, for which capture has given this reason."""
        if self._callbacks:
            return f"SciPy runs it, and the array work in {self._name} is fused where that gains"
        if self._is_too_small:
            return f"SciPy runs it, and the arrays of {self._name} are too small to gain from a kernel"
        return f"{reason}; put `@fuse` on {self._name} to fuse it where the library calls it"

    @property
    def seconds_inside(self) -> float:
        return sum(callback.seconds for callback in self._callbacks) - self._seconds_before

    def _copy_of(self, function: FunctionType) -> FunctionType | None:
        code = function.__code__
        if undecorated(code) is not code or not (prepared := _prepared(code)):
            return None
        copy, callback = prepared.like(function), prepared.function
        assert isinstance(callback, Callback)
        vars(copy).update(vars(function))  # such as the `terminal` of an event
        callback.copies[copy] = code
        self._callbacks += [callback] * (callback not in self._callbacks)
        return copy


def handover_of(node: ast.AST, operands: Sequence[Any], session: Session) -> Handover | None:
    if not isinstance(node, ast.Call):
        return None
    given = [function for operand in operands[1:] if (function := _users_function(operand))]
    written = [function for function in given if undecorated(function.__code__) is function.__code__]
    if not written or not _is_third_party(operands[0]):
        return None
    return Handover(node, operands, written[0].__code__.co_name, session)


def with_function(value: Any, replace: Callable[[FunctionType], Any]) -> Any:
    """`value` with the user's function in it replaced, through methods and partials. None if it holds none.

    Anything but a callable that `replace` gives is passed on as it is.
    """
    if type(value) is FunctionType:
        return replace(value) if is_users(value.__code__) else None
    if type(value) is MethodType:
        return MethodType(inner, value.__self__) if callable(inner := with_function(value.__func__, replace)) else inner
    if type(value) is functools.partial:
        inner = with_function(value.func, replace)
        return functools.partial(inner, *value.args, **value.keywords) if callable(inner) else inner
    return None


def _users_function(value: Any) -> FunctionType | None:
    found: list[FunctionType] = []
    with_function(value, found.append)
    return next(iter(found), None)


def _is_third_party(callee: Any) -> bool:
    callee = callee.__func__ if type(callee) is MethodType else callee
    if type(callee) is FunctionType:
        package = package_of(callee.__module__)
    else:
        package = library_of(callee if issubclass(type(callee), type) else type(callee))
    if package in sys.stdlib_module_names or package in ("fuser_magic", "__main__"):
        return False
    path = vars(module).get("__file__") if type(module := sys.modules.get(package)) is ModuleType else None
    return type(path) is str and not is_users_file(path)


def _stays_on_this_thread(node: ast.Call, operands: Sequence[Any]) -> bool:
    """Whether SciPy is given no `workers`, to whom it would send the function."""
    keywords = [keyword.arg for keyword in node.keywords]
    if not all(keywords) or any(isinstance(argument, ast.Starred) for argument in node.args):
        return False
    named = dict(zip(inspect.signature(operands[0]).parameters, operands[1 : 1 + len(node.args)]))
    named.update(zip(map(str, keywords), operands[1 + len(node.args) :]))
    return not any("workers" in each for each in _reachable([named]) if type(each) is dict)


def _may_repay(value: Any) -> bool:
    if type(value) is FunctionType and is_users(value.__code__):
        return not isinstance(definition := definition_of(value.__code__), str) and _has_loop(definition)
    return value.size >= _LEAST_ELEMENTS if type(value) is np.ndarray else is_array(value)


def _has_loop(definition: Definition) -> bool:
    return any(isinstance(node, ast.For | ast.While) for node in ast.walk(definition))


def _reachable(roots: Sequence[Any]) -> Iterator[Any]:
    """The nearest objects that the roots refer to, breadth first. It runs none of the user's code."""
    found, seen = list(roots), set(map(id, roots))
    for value in found:
        yield value
        for referent in _referents(value)[: max(_MOST_OBJECTS - len(found), 0)]:
            found += [referent] * (id(referent) not in seen)
            seen.add(id(referent))


def _referents(value: Any) -> Sequence[Any]:
    kind = class_of(value)
    if kind in (tuple, list):
        return list(value[:16])
    if kind is dict:
        return [entry for entry, _ in zip(value.values(), range(_MOST_OBJECTS))]
    if kind is MethodType:
        return value.__func__, value.__self__
    if kind is functools.partial:
        return value.func, value.args, value.keywords
    if kind is FunctionType and is_users(value.__code__):
        names = (name for code in nested_code(value.__code__) for name in code.co_names)
        cells = (contents for cell in value.__closure__ or () for contents in gc.get_referents(cell))
        return [*map(value.__globals__.get, names), *cells, value.__defaults__, value.__kwdefaults__]
    is_instance = library_of(kind) != "builtins" and gets_plainly(kind) and defines(kind, "__dict__")
    return [vars(value)] if is_instance else []


def _prepared(code: CodeType) -> Instrumented | None:
    """Only code with the original's free variables can be exchanged for it."""
    prepared = function_of(code, Callback)
    return None if isinstance(prepared, str) or prepared.code.co_freevars != code.co_freevars else prepared
