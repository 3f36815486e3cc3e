"""Records a region's guards. A rule learns a fact about a guarded value only by a query here.

Each query returns the fact and records the guard that later runs must pass. The values that this run has, the samples,
never leave this module in any other way, apart from `sample`.
"""

from __future__ import annotations

import operator
import types
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from fuser_magic.frontend.trace.breaks import ExpectedError, GraphBreak, ResumableBreak, expecting_errors
from fuser_magic.frontend.trace.classes import NUMBERS, class_of, is_immutable, is_plain
from fuser_magic.frontend.trace.effects import Action, EffectLog
from fuser_magic.frontend.trace.values import Guarded, Symbolic, Value, kind_of
from fuser_magic.program import ir
from fuser_magic.program.ir import Call, Operand
from fuser_magic.program.printer import printed_as

_LONGEST_SEQUENCE = 256
_MOST_VALUES_TRIED = 3
_NEVER_WARN = operator.getitem, np.float64
_PYTHON_SCALARS = bool, int, float, complex, str, range, types.NoneType


@printed_as("({0} is {1} or {call})")
def is_same_dtype(first: np.dtype[Any], second: np.dtype[Any]) -> bool:
    """Equality alone does not tell `long` from `longlong`."""
    return first == second and type(first) is type(second)


class Guards:
    def __init__(self, log: EffectLog, tried: dict[str, set[Any]]) -> None:
        self._early: list[ir.Statement] = []
        self._late_statements: list[ir.Statement] = []  # too slow to run before the region is known to be worth running
        self._locks = 0  # how many locks `hold` has taken
        self.labels: dict[Guarded, str] = {}  # each value's spelling in the user's code
        self._log, self._variables = log, 0
        self._tried = tried  # the constants that earlier regions from this step were specialised on
        self._samples: dict[Guarded, Any] = {}
        self._operands: dict[Guarded, Operand] = {}
        self._weak: dict[int, ir.Weak] = {}
        self._late: set[Guarded] = set()
        self._shared: dict[Hashable, Guarded] = {}
        self._answers: dict[Hashable, Any] = {}

    def program(self) -> ir.Program:
        """A program of only the guards so far."""
        return ir.Program(tuple(self._early), tuple(self._late_statements), locks=self._locks)

    def operand(self, value: Value) -> Operand:
        """Converts a value for the program. Classes and code are held weakly, so that it does not keep them alive."""

        def leaf(each: Any) -> Operand:
            if type(each) is Guarded:
                return self.operand(self._samples[each]) if each.fixed else self._operands[each]
            is_weak = (issubclass(type(each), type) and not is_immutable(each)) or type(each) is types.CodeType
            return self._weak.setdefault(id(each), ir.Weak(each)) if is_weak else each

        return ir.substituted(value, leaf)

    # Values

    def parameter(self, operand: Operand, value: Any) -> Guarded:
        """A value that the caller of the generated code provides, always of this type."""
        return self._guarded(operand, value)

    def fixed(self, value: Any) -> Guarded:
        """A constant that a kernel still takes as an argument, as it does a size."""
        return self._guarded(None, value, fixed=True)

    def load(self, function: Callable[..., Any], *args: Value) -> Guarded:
        """Follows a reference. The same load gives the same object, so repeated loads share one value."""
        call = Call(function, args)
        if (key := self._key(call)) not in self._shared:
            self._shared[key] = self._let(call, self._evaluate(call))
        return self._shared[key]

    def call(self, function: Callable[..., Any], /, *args: Value, **kwargs: Value) -> Value:
        """Calls a function that has no effects. Only an immutable result is folded, or shared with an equal call."""
        call = Call(function, args, kwargs)
        if (key := self._key(call)) in self._shared:
            return self._shared[key]
        result, operands = self._evaluate(call), _guarded_in(call)
        if (is_shared := _is_immutable(result)) and all(operand.fixed for operand in operands):
            return self.fixed(result) if operands else result
        may_warn = class_of(result) not in _PYTHON_SCALARS and not any(function is safe for safe in _NEVER_WARN)
        made = self._let(call, result, may_warn)
        return self._shared.setdefault(key, made) if is_shared else made

    def call_late(self, function: Callable[..., Any], /, *args: Value) -> Guarded:
        """Like `call`, but among the late guards, as is whatever uses the result."""
        call = Call(function, args)
        self._log.record(Action.MAKE)
        return self._let(call, self._evaluate(call), is_late=True)

    def hoist_late_guards(self) -> None:
        self._early += self._late_statements
        self._late_statements.clear()
        self._late.clear()

    def hold(self, lock: Guarded) -> None:
        """Later runs hold the lock from here until their effects are done."""
        self._locks += 1
        self._emit(ir.Do(Call(_acquire, (ir.LOCKS, self.operand(lock)))), lock)

    def with_sample(self, value: Guarded, function: Callable[[Any], Any]) -> Guarded:
        """The same operand with `function` applied to its sample, for when tracing must work on a copy."""
        copy = self._guarded(self._operands[value], function(self._samples[value]))
        self._late.update([copy] * (value in self._late))
        return copy

    # Queries

    def ask(self, function: Callable[..., Any], /, *args: Value) -> Any:
        """The result of a function that has no effects and runs none of the user's code. Later runs must agree."""
        call = Call(function, args)
        if (key := self._key(call)) not in self._answers:
            self._answers[key] = answer = self._evaluate(call)
            if not all(operand.fixed for operand in _guarded_in(call)):
                self._guard(call, answer)
        return self._answers[key]

    def same(self, first: Value, second: Value) -> bool:
        return first is second or (kind_of(first) is kind_of(second) and self.ask(operator.is_, first, second))

    def has_entry(self, mapping: Guarded, key: Hashable) -> bool:
        """Whether a plain dict has the key. If it does, the guard on loading the entry suffices."""
        if key in self._samples[mapping]:
            return bool(self.load(operator.getitem, mapping, key))
        return bool(self.ask(operator.contains, mapping, key))

    def identify(self, value: Guarded, is_wanted: Callable[[Any], bool]) -> Any:
        """The object itself if it is wanted, and None if not. Only a wanted one must be the same on later runs."""
        found = self._samples[value]
        if not is_wanted(found):
            return self.ask(is_wanted, value) or None
        self.ask(operator.is_, value, found)
        return found

    def truth(self, value: Value) -> bool:
        """Takes a branch now, and guards that later runs take the same."""
        if isinstance(value, Symbolic):
            raise GraphBreak("the value of an array decides what happens next")
        if not isinstance(value, Guarded):
            return bool(value)
        if not (is_plain(value.kind) or value.kind in (tuple, list)):
            raise GraphBreak("the branch depends on an object whose truth is not known")
        holds: bool = self.ask(operator.truth, value)
        return holds

    def items(self, value: Guarded) -> list[Value]:
        """The items of a tuple or a list."""
        if _is_too_long(self._samples[value]) and self.ask(_is_too_long, value):
            raise GraphBreak(f"it takes more than {_LONGEST_SEQUENCE} items")
        if value.kind is list and self.changes_lists:
            raise ResumableBreak("it reads a whole list, and the work before it changes one")
        if value.fixed:
            return list(map(self.fixed, self._samples[value]))
        return [self.load(operator.getitem, value, place) for place in range(self.ask(len, value))]

    @property
    def changes_lists(self) -> bool:
        return any(place.container.kind is list for place in self._log.latest(Action.STORE))

    def known(self, value: Value) -> Any:
        """Specialises on a value: returns it as a constant, and guards that later runs have the same."""
        match value:
            case tuple() | list():
                return type(value)(map(self.known, value))
            case slice():
                return slice(*self.known((value.start, value.stop, value.step)))
            case Symbolic():
                raise GraphBreak("an argument that must be known beforehand is an array or is computed from one")
            case Guarded(fixed=True):
                return self._samples[value]
            case Guarded() if value.kind in (tuple, list):
                return value.kind(map(self.known, self.items(value)))
            case Guarded() if value.kind is slice:
                return slice(*(self.known(self.load(getattr, value, part)) for part in ("start", "stop", "step")))
            case Guarded() if is_plain(value.kind) or value.kind is np.ufunc:
                return self._specialise(value)
            case Guarded():
                raise GraphBreak(f"an argument is a {value.kind.__name__}")
        return value

    def _specialise(self, value: Guarded) -> Any:
        found, kind = self._samples[value], value.kind
        if kind in NUMBERS or kind is str:
            tried = self._tried.setdefault(self.labels.get(value) or str(self._operands[value]), set())
            if found not in tried and len(tried) >= _MOST_VALUES_TRIED:
                raise GraphBreak("a number that the kernel would be specialised on keeps changing")
            tried.add(found)
        if issubclass(kind, np.dtype):
            self.ask(is_same_dtype, value, found)
        elif issubclass(kind, float | complex | np.inexact | range):  # equality takes 0.0 for -0.0, and fails on NaN
            self.ask(repr, value)
        elif kind in NUMBERS or kind is str:
            self.ask(_itself, value)
        else:
            self.ask(operator.is_, value, found)
        return found

    def sample(self, value: Value) -> Any:
        """What an operand is on this run, with no guard.

        Use it only for a message, for `--time`, or in a probe whose outcome the guards so far already determine.
        """
        return ir.evaluated(value, lambda leaf: self._samples[leaf] if type(leaf) is Guarded else leaf)

    def _evaluate(self, call: Call) -> Any:
        try:
            with expecting_errors():
                return self.sample(call)
        except ExpectedError:  # guard on the error, so that the graph break is cached only while its cause lasts
            if not all(operand.fixed for operand in _guarded_in(call)):
                self._guard(Call(_raises, (call.function, call.args, tuple(call.kwargs.items()))), True)
            raise

    def _guarded(self, operand: Operand, value: Any, fixed: bool = False) -> Guarded:
        made = Guarded(class_of(value), fixed)
        self._samples[made], self._operands[made] = value, operand
        return made

    def _let(self, call: Call, result: Any, may_warn: bool = False, is_late: bool = False) -> Guarded:
        self._variables += 1
        made = self._guarded(variable := ir.Var(f"v{self._variables}"), result)
        if is_late or not self._late.isdisjoint(_guarded_in(call)):
            self._late.add(made)
        self._emit(ir.Let(variable, self.operand(call), may_warn), made)
        self._guard(Call(type, (made,)), type(result))
        return made

    def _guard(self, call: Call, expected: Any) -> None:
        self._emit(ir.Guard(self.operand(call), self.operand(expected)), call)

    def _emit(self, statement: ir.Statement, uses: Value) -> None:
        is_late = self._late and not self._late.isdisjoint(_guarded_in(uses))
        (self._late_statements if is_late else self._early).append(statement)

    def _key(self, value: Value) -> Any:
        """A key for value numbering. It hashes and compares none of the user's objects."""
        kind = type(value)
        if kind is Call:
            return self._key((value.function, value.args, tuple(value.kwargs.items())))
        if kind is tuple or kind is list:
            return kind, *map(self._key, value)
        if kind is slice:
            return kind, self._key((value.start, value.stop, value.step))
        if kind is Guarded and value.fixed:
            return Guarded, self._key(self._samples[value])
        return (kind, value) if kind is int or kind is str else _Identity(value)


class _Identity:
    """Compares by identity, and keeps its object alive so that no other gets the same `id`."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def _guarded_in(value: Value) -> list[Guarded]:
    return ir.leaves_of(value, Guarded)


def _is_immutable(value: Any) -> bool:
    return all(map(_is_immutable, value)) if type(value) is tuple else is_plain(class_of(value))


def _is_too_long(sequence: Any) -> bool:
    return len(sequence) > _LONGEST_SEQUENCE


@printed_as("{0}")
def _itself(value: Any) -> Any:
    return value


@printed_as("{0}.acquire({1})")
def _acquire(locks: Any, lock: Any) -> None:
    locks.acquire(lock)


def _raises(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    try:
        with expecting_errors():
            function(*args, **dict(kwargs))
    except GraphBreak:
        return True
    return False
