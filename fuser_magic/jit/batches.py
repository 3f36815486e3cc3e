"""Runs a loop in batches of iterations, each instrumented or as written.

The first batches go by counts, for as long as inexact kernels gain in them. After that the loop is exact, and a `Race`
chooses by the clock.
"""

from __future__ import annotations

import itertools
import operator
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fuser_magic.frontend.trace.classes import class_of, is_immutable
from fuser_magic.jit.policy import Policy
from fuser_magic.jit.race import LONGEST_BACKOFF, Measured, Race
from fuser_magic.jit.repeatable import RepeatablePolicy

ENDLESS = object()
"""What a `while` loop iterates over."""

_SIZED = range, list, tuple, dict, set, str
_ARRAY_ITERATOR = type(iter(np.empty(0)))
_SIZED_ITERATORS = {type(iter(range(0))), type(iter([])), type(iter(()))}
_FIRST_SAMPLE, _FIRST_SAMPLE_IF_FORCED, _WHILE_USEFUL = 2, 256, 64  # instrumented iterations
_SHORT_LOOP = 6  # iterations, which are all its first sample
_GROWTH = 16  # of the batches that run as written until a loop repays compiling
_LONGEST_WAITING_BATCH = 0.02  # seconds
_SCALAR_ITERATION = 1e-6  # seconds; too short to hold array work


class _Counts(NamedTuple):
    seconds: float  # without tracing and compiling
    saved: float
    probing: float
    launches: int


class LoopBatches:
    is_resumed = False  # its first batch is the rest of an iteration that a compiled loop began
    refusal: tuple[int, str] | None = None  # the line and the reason, if it is not compiled
    has_progressed = False  # inexact kernels have gained in it
    seconds_left = 0.0  # at the pace of the last batch
    _is_waiting = False  # the batch runs as written until the loop repays compiling

    def __init__(
        self,
        policy: Policy,
        repeatable: RepeatablePolicy,
        index: int,
        iterable: Any,
        is_instrumented: bool,
        is_exact: bool,
    ) -> None:
        self.index, self._began = index, time.perf_counter()
        self.is_instrumented, self.is_exact, self.is_done = is_instrumented, is_exact, False
        self.is_scalar = False
        self.batch: Iterable[Any] = ()
        self._policy, self._repeatable, self._recorder, self.race = policy, repeatable, policy.recorder, Race()
        self._is_endless = iterable is ENDLESS
        self._range = iter(iterable) if type(iterable) is range else None
        self._length = _length_of(iterable)
        items = () if self._is_endless else self._range or iter(iterable)
        self.iterator: Any = None if self._is_endless else items
        if not is_immutable(type(items)):  # `chain` would call the iterator's own `__iter__`, which `for` does not
            items = map(next, itertools.repeat(items))  # type: ignore[arg-type]
        self._items = itertools.chain(items, self._note_the_end())
        self._while_batch: list[Any] = []
        self._iterations = self._size = 0
        self._skipped, self._progress, self._before = 0, 0.0, self._counts()

    def _note_the_end(self) -> Iterator[Any]:
        self.is_done = True
        yield from ()

    def _counts(self) -> _Counts:
        policy = self._policy
        return _Counts(time.perf_counter() - policy.spent, policy.saved, policy.probing, self._recorder.launches)

    def next_batch(self) -> None:
        options, size = self._recorder.options, self._size
        seconds, gain, probing, launches = map(operator.sub, self._counts(), self._before)
        self._iterations += size
        self.is_scalar = not self.is_instrumented and 0 < seconds < _SCALAR_ITERATION * size
        if not size:
            self._size = self._first_sample if self.is_instrumented else LONGEST_BACKOFF
        elif options.strict or (options.forces and self.is_instrumented and launches):
            self._size = _WHILE_USEFUL
        elif not (self.is_exact or options.forces) and self._repeatable.progress > self._progress:
            self._size, self.has_progressed = min(2 * size, _WHILE_USEFUL), True
        else:
            measured = Measured(size + self._skipped, seconds, gain, probing, bool(launches))
            self.is_instrumented, self._size = self.race.after(self.is_instrumented, measured, self._policy.may_probe)
            self.is_exact = not options.forces
        self.seconds_left = seconds / max(size + self._skipped, 1) * self.expected_iterations if size else 0.0
        self._start_batch()

    @property
    def _first_sample(self) -> int:
        if self._recorder.options.forces:
            return _FIRST_SAMPLE_IF_FORCED
        return _SHORT_LOOP + 1 if self.is_short else _FIRST_SAMPLE

    @property
    def is_short(self) -> bool:
        return 0 < self._length <= _SHORT_LOOP

    @property
    def is_over_a_range(self) -> bool:
        return self._range is not None

    def _start_batch(self) -> None:
        self._before, self._progress, self._skipped = self._counts(), self._repeatable.progress, 0
        self._is_waiting = False
        if self._is_endless:
            self.batch = self._while_batch = [None] * self._size
        else:
            self.batch = itertools.islice(self._items, self._size)

    @property
    def may_be_compiled(self) -> bool:
        return self._recorder.options.compiles_loops and bool(self.is_instrumented or self._size)

    def run_instrumented(self, batch: list[Any] | None = None) -> None:
        """The next batch is one iteration: the given one, or else the loop's next."""
        self._iterations, self.is_instrumented, self._size = self._iterations + self._size, True, 1
        self._start_batch()
        if batch:
            self.batch = self._while_batch = batch

    def run_as_written(self) -> int:
        """Returns the likely size of the batch. The first is one iteration, which may be far longer than expected."""
        self._iterations, self.is_instrumented, self.is_scalar = self._iterations + self._size, False, False
        most = int(_LONGEST_WAITING_BATCH / max(self.seconds_of_an_iteration(), 1e-9)) + 1
        self._size = min(_GROWTH * self._size, LONGEST_BACKOFF, most) if self._is_waiting else 1
        self._start_batch()
        self._is_waiting = True
        return min(self._size, self.expected_iterations)

    def seconds_of_an_iteration(self, overhead: float = 0.0) -> float:
        """In the last batch, if `run_as_written` chose it."""
        return (self._counts().seconds - self._before.seconds - overhead) / self._size if self._is_waiting else 0.0

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._began

    def count(self, iterations: int) -> None:
        self._iterations += iterations

    def leave(self) -> None:
        self.is_done = True
        self._while_batch.clear()

    def close(self) -> None:
        """Lets go of the iterator at once, as a `for` statement does."""
        del self.batch, self._items, self.iterator, self._while_batch

    @property
    def expected_iterations(self) -> int:
        """A loop of unknown length is taken to be halfway."""
        return max(self._length - self._iterations, self._iterations + self._size * self._is_endless, 1)

    @property
    def iterations_left(self) -> int:
        """How many iterations follow this one, if the loop is over a range, or else 0."""
        return operator.length_hint(self._range) if self._range and self._length < 1 << 62 else 0

    def skip(self, iterations: int) -> int:
        """Skips one or more iterations of a range, and returns the value of the last."""
        self._iterations, self._skipped = self._iterations + iterations, self._skipped + iterations
        return next(itertools.islice(self._range or (), iterations - 1, None))


def _length_of(iterable: Any) -> int:
    """The length, or 0 where asking for it could run the user's code."""
    if (kind := class_of(iterable)) is np.ndarray:
        return len(iterable) if iterable.ndim else 0
    if kind is enumerate or kind is zip:
        return _length_of(next(iter(iterable.__reduce__()[1]), None))
    if kind is _ARRAY_ITERATOR:
        return _length_of(iterable.__reduce__()[1][0])
    if kind in _SIZED_ITERATORS:
        return operator.length_hint(iterable)
    return len(iterable[: 1 << 62] if kind is range else iterable) if kind in _SIZED else 0
