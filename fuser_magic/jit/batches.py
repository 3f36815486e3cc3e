"""Runs a loop's iterations in batches. While the instrumented ones launch nothing, ever longer ones run as written."""

from __future__ import annotations

import itertools
import operator
import time
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from fuser_magic.frontend.trace.classes import class_of, is_immutable
from fuser_magic.jit.recorder import Recorder

ENDLESS = object()
"""What a `while` loop iterates over."""

_SIZED = range, list, tuple, dict, set, str
_FIRST_LOOK, _FIRST_LOOK_IF_FORCED, _LATER_LOOK, _WHILE_USEFUL = 4, 256, 2, 64
_FIRST_REST, _LONGEST_REST = 64, 1 << 16
_SCALAR_ITERATION = 1e-6  # seconds; too short to hold array work
_SLOW_ITERATION = 1e-3  # seconds; instrumenting costs such an iteration next to nothing


class LoopBatches:
    def __init__(self, recorder: Recorder, iterable: Any, is_instrumented: bool) -> None:
        self.is_instrumented, self.is_done = is_instrumented, False
        self.is_scalar = False
        self.batch: Iterable[Any] = ()
        self._recorder = recorder
        self._is_endless = iterable is ENDLESS
        self._range = iter(iterable) if type(iterable) is range else None
        self._length = _length_of(iterable)
        items = () if self._is_endless else self._range or iter(iterable)
        if not is_immutable(type(items)):  # `chain` would call the iterator's own `__iter__`, which `for` does not
            items = map(next, itertools.repeat(items))  # type: ignore[arg-type]
        self._items = itertools.chain(items, self._note_the_end())
        self._ticks: list[None] = []
        self._iterations = self._size = 0
        self._rest, self._launches, self._started = _FIRST_REST, 0, 0.0

    def _note_the_end(self) -> Iterator[Any]:
        self.is_done = True
        yield from ()

    def next_batch(self) -> None:
        options, now = self._recorder.options, time.perf_counter()
        self._iterations += self._size
        if not self._size:
            first_look = _FIRST_LOOK_IF_FORCED if options.forces else _FIRST_LOOK
            self._size = first_look if self.is_instrumented else _LONGEST_REST
        elif not self.is_instrumented:
            self.is_scalar = now - self._started < _SCALAR_ITERATION * self._size
            self.is_instrumented, self._size = True, _LATER_LOOK
        elif self.has_launched or options.strict:
            self._size = _WHILE_USEFUL
        elif now - self._started < _SLOW_ITERATION * self._size:
            self.is_instrumented, self._size, self._rest = False, self._rest, min(4 * self._rest, _LONGEST_REST)
        self._launches, self._started = self._recorder.launches, now
        if self._is_endless:
            self.batch = self._ticks = [None] * self._size
        else:
            self.batch = itertools.islice(self._items, self._size)

    def leave(self) -> None:
        self.is_done = True
        self._ticks.clear()

    def close(self) -> None:
        """Lets go of the iterator at once, as a `for` statement does."""
        del self.batch, self._items

    @property
    def has_launched(self) -> bool:
        return self._recorder.launches != self._launches

    @property
    def expected_iterations(self) -> int:
        """A loop of unknown length is taken to be halfway."""
        return max(self._length - self._iterations, self._iterations, 1)

    @property
    def iterations_left(self) -> int:
        """Of a range, after this one."""
        return operator.length_hint(self._range) if self._range and self._length < 1 << 62 else 0

    def skip(self, iterations: int) -> int:
        """Of a range, at least one. Returns the value of the last."""
        return next(itertools.islice(self._range or (), iterations - 1, None))


def _length_of(iterable: Any) -> int:
    """0 where asking could run the user's code."""
    if (kind := class_of(iterable)) is np.ndarray:
        return len(iterable) if iterable.ndim else 0
    return len(iterable[: 1 << 62] if kind is range else iterable) if kind in _SIZED else 0
