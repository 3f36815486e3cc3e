"""`--time`: times a plan's kernels against NumPy doing the same operations. Both work on copies of what they write."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from fuser_magic.capture.abstract.memory import Existing
from fuser_magic.capture.abstract.trace import Trace
from fuser_magic.capture.abstract.values import Array, Guarded, Symbolic, Value, leaves
from fuser_magic.capture.devices import clock_for, ghost_of, on_host, strided_like
from fuser_magic.report.records import Timing

if TYPE_CHECKING:
    from fuser_magic.capture.plan import Plan
    from fuser_magic.capture.session import Session

_BUDGET = 0.5  # seconds for each side of the first plan; later plans get less
_MOST_RUNS = 200


def time_against_numpy(plan: Plan, arrays: tuple[Any, ...], scalars: tuple[Any, ...], session: Session) -> Timing:
    ending, program, plan.ending = plan.ending, plan.program, None
    assert ending and program
    started, t, tally = time.perf_counter(), ending.t, program.new_tally()
    written = [write.target.memory.ghost for write in t.accesses.writes]

    def protected(array: Any) -> Any:
        return _twin(array) if any(np.may_share_memory(ghost_of(array), target) for target in written) else array

    def fused() -> Callable[[], Any]:
        given = [protected(a) if isinstance(holder, Existing) else None for holder, a in zip(ending.positions, arrays)]

        def run() -> list[Any]:
            own = [np.empty_like(model) if array is None else array for array, model in zip(given, arrays)]
            program.run(tuple(own), scalars, tally, session.options.threads, True)
            return own

        return run

    budget, clock = _BUDGET / (1 + len(session.timings)), clock_for(tally)
    with np.errstate(all="ignore"):
        fused_seconds, ours = _measure(fused, budget, partial(session.on_timing, "Timing the kernels"), clock)
        try:
            progress = partial(session.on_timing, "Timing NumPy")
            numpy_seconds, theirs = _measure(
                lambda: _Replay(t, protected, set(ending.results)).run, budget, progress, clock
            )
        except (IndexError, ValueError):  # an error in the data, which the real run is about to meet
            numpy_seconds, theirs = [], {}
        pairs = [(ours[place], theirs[holder]) for holder, place in ending.positions.items() if holder in theirs]
        difference = max((_difference(*map(on_host, pair)) for pair in pairs), default=0.0)
    ending.places.release()
    session.seconds -= time.perf_counter() - started
    return Timing(fused_seconds, numpy_seconds, difference)


def _twin(array: Any) -> Any:
    """A copy with the same strides."""
    low = sum(stride * (extent - 1) for extent, stride in zip(array.shape, array.strides) if stride < 0)
    span = sum(abs(stride) * (extent - 1) for extent, stride in zip(array.shape, array.strides)) + array.itemsize
    twin = strided_like(array, span, -low)
    twin[...] = array
    return twin


def _measure(
    prepare: Callable[[], Callable[[], Any]],
    budget: float,
    progress: Callable[[float], None],
    clock: Callable[[], float],
) -> tuple[list[float], Any]:
    deadline, first = time.perf_counter() + budget, None
    seconds: list[float] = []
    while len(seconds) < _MOST_RUNS and (not seconds or time.perf_counter() < deadline):
        progress(1 - (deadline - time.perf_counter()) / budget)
        run, started = prepare(), clock()
        result = run()
        seconds.append(clock() - started)
        first = result if first is None else first
        del result
    return seconds[1:] or seconds, first


def _difference(ours: Any, theirs: Any) -> float:
    same = (ours == theirs) | ((ours != ours) & (theirs != theirs))
    gaps = np.abs(np.where(same, 0, np.subtract(ours, theirs, dtype=np.result_type(ours, np.float64))))
    return float(np.max(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf)))


class _Replay:
    """The region's operations on real arrays. Each value is let go at its last use, as a temporary would be."""

    def __init__(self, t: Trace, protected: Callable[[Any], Any], results: set[Array]) -> None:
        self._sample = t.host.sample
        self._performed, self._results = t.performed, results
        self._real: dict[Any, Any] = {}
        self._roots: dict[Existing, Any] = {}
        self._last_use: dict[Any, int] = {}
        for place, operation in enumerate(t.performed):
            for leaf in leaves((operation.args, tuple(operation.kwargs.values()))):
                if isinstance(leaf, Symbolic) and leaf not in results:
                    self._last_use[leaf] = place
                if isinstance(leaf, Array) and isinstance(leaf.memory, Existing) and leaf.memory not in self._roots:
                    self._roots[leaf.memory] = protected(t.host.sample(leaf.memory.host))
                if isinstance(leaf, Guarded) and leaf.kind is np.random.Generator:
                    self._real.setdefault(id(t.host.sample(leaf)), copy.deepcopy(t.host.sample(leaf)))

    def run(self) -> dict[Any, Any]:
        for place, (function, args, kwargs, result, *_) in enumerate(self._performed):
            given, keywords = self._of(args), {key: self._of(value) for key, value in kwargs.items()}
            for leaf in leaves(args):
                if isinstance(leaf, Symbolic) and self._last_use.get(leaf) == place:
                    self._real.pop(leaf, None)
            made = function(*given, **keywords)
            self._real.update(pair for pair in zip(leaves(result), leaves(made)) if isinstance(pair[0], Symbolic))
            del given, made
        return {**self._roots, **{array: self._real[array] for array in self._results if array in self._real}}

    def _of(self, value: Value) -> Any:
        if isinstance(value, tuple | list):
            return type(value)(map(self._of, value))
        if isinstance(value, slice):
            return slice(*self._of((value.start, value.stop, value.step)))
        if isinstance(value, Guarded):
            return self._real.get(id(self._sample(value)), self._sample(value))
        if isinstance(value, Array) and value not in self._real:
            return value.derive(self._of(value.parent)) if value.derive else self._roots[value.memory]  # type: ignore[index]
        return self._real[value] if isinstance(value, Symbolic) else value
