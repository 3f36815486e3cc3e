"""Times one region's kernels against NumPy doing the same operations. Both work on copies of what they write."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

import numpy as np

from fuser_magic.frontend.trace.devices import clock_for, meta_of
from fuser_magic.frontend.trace.outputs import Outputs
from fuser_magic.frontend.trace.region import Region
from fuser_magic.frontend.trace.trace import Performed
from fuser_magic.frontend.trace.values import Array, Existing, Guarded, Symbolic, Value, leaves
from fuser_magic.frontend.tracer.tracer import Tracer
from fuser_magic.jit.frame import Frame
from fuser_magic.jit.inline_cache import CompiledRegion
from fuser_magic.jit.recorder import Recorder
from fuser_magic.program.python import empty_on_gpu
from fuser_magic.report.records import Timing
from fuser_magic.timing.arrays import MOST_BYTES, ArrayCopier, largest_difference, root_of, span_of
from fuser_magic.timing.clock import now

BUDGET = 3.0  # seconds for all the regions of a run
_SAMPLING = 0.1  # of the budget, for repeating the first region; later ones get less
_ENOUGH_RUNS, _MOST_RUNS = 4, 100  # the first is cold, and counts only if it is the only one
_LARGEST_TEMPORARY = 4 * MOST_BYTES


def time_region(frame: Frame, timed: CompiledRegion) -> Timing:
    """Call it just before a launch. It traces the region again, since that may have been made on other arrays."""
    recorder, started, timing, outputs = frame.session.recorder, now(), None, None
    assert recorder.timing
    deadline = started + BUDGET - recorder.timing.replay_seconds
    try:
        if started < deadline:
            tried = copy.deepcopy(frame.caches[timed.start].tried) if frame.is_repeated else {}
            region, outputs = Tracer(frame, timed.start, tried).region()
            if outputs and (region.ending, len(region.program.body)) == (
                timed.region.ending,
                len(timed.region.program.body),
            ):
                with np.errstate(all="ignore"):
                    timing = _measure(timed, region, outputs, recorder, deadline)
    except (ArithmeticError, LookupError, MemoryError, ValueError):
        pass  # an error in the data, which the real run is about to meet, or too little memory for NumPy's way
    except Exception as error:
        frame.session.handle_error(error)
    finally:
        if outputs:
            outputs.places.release()
        recorder.timing.replay_seconds += (spent := now() - started)
        recorder.seconds -= spent
    return timing or Timing((), (timed.region.estimate.unfused_seconds,), None)


def _measure(
    timed: CompiledRegion, region: Region, outputs: Outputs, recorder: Recorder, deadline: float
) -> Timing | None:
    """None where not even one of NumPy's operations could be timed."""
    assert timed.compiled
    executable, performed, sample = timed.compiled.executable, outputs.t.performed, outputs.guards.sample
    counters, written = (
        executable.new_counters(),
        [sample(write.target.memory.guarded) for write in outputs.t.accesses.writes],
    )
    scalars = tuple(
        sample(value)
        for (value, _), node in outputs.t.scalars.nodes.items()
        if region.graph and node in region.graph.scalars
    )
    made = [leaf.meta.nbytes for each in performed if each.is_work for leaf in _arrays_in(each.result)]
    if max([*made, *map(span_of, written), 0]) > _LARGEST_TEMPORARY:
        return None

    def protected(array: Any, copier: ArrayCopier) -> Any:
        if not any(np.may_share_memory(meta_of(array), meta_of(target)) for target in written):
            return array
        return copier.copy(array, array if span_of(root_of(array)) > _LARGEST_TEMPORARY else None)

    def allocated(array: Array) -> Any:
        empty = empty_on_gpu if region.program.on_gpu else np.ndarray
        return empty(array.shape, array.dtype, None, 0, array.meta.strides)

    def run_fused() -> tuple[float, dict[Any, Any]]:
        copier, clock = ArrayCopier(), clock_for(counters)
        given = {each: protected(sample(each.guarded), copier) for each in outputs.arrays if isinstance(each, Existing)}
        started = clock()
        own = {each: given[each] if isinstance(each, Existing) else allocated(each) for each in outputs.arrays}
        executable.run(tuple(own.values()), scalars, counters, recorder.options.threads, True)
        return clock() - started, own

    started, share = now(), _SAMPLING * BUDGET / (1 + len(recorder.timings))
    fused, baseline, difference = list[float](), list[float](), 0.0
    while len(fused) < _MOST_RUNS:
        until = (started + deadline) / 2 if len(fused) < _ENOUGH_RUNS else min(started + share, deadline)
        if fused and now() + fused[-1] + baseline[-1] > until:
            break
        recorder.on_timing("Timing the fused parts", min(1.0, (now() - started) / share))
        replay = _Replay(outputs, protected)
        seconds, done = replay.run(math.inf if fused else deadline, region.program.on_gpu)
        if done < 1:
            return Timing((), (seconds / done,), None) if done else None
        baseline.append(seconds)
        theirs = {} if fused else replay.results()
        del replay
        seconds, ours = run_fused()
        fused.append(seconds)
        for holder in theirs.keys() & ours.keys():
            difference = max(difference, largest_difference(ours[holder], theirs[holder]))
        del ours, theirs
    return Timing(fused[1:] or fused, baseline[1:] or baseline, difference)


def _arrays_in(value: Value) -> list[Array]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Array)]


def _bytes_touched(operation: Performed) -> int:
    return sum(array.meta.nbytes for array in _arrays_in((operation.args, operation.result))) * operation.is_work


class _Replay:
    """The region's operations on real arrays. Each value is let go at its last use, as a temporary would be."""

    def __init__(self, outputs: Outputs, protected: Callable[[Any, ArrayCopier], Any]) -> None:
        self._performed, self._results = outputs.t.performed, set(outputs.results)
        self._sample = outputs.guards.sample
        self._values: dict[Any, Any] = {}
        self._roots: dict[Existing, Any] = {}
        self._last_use: dict[Any, int] = {}
        copier, generators = ArrayCopier(), dict[int, Any]()
        for place, operation in enumerate(self._performed):
            for leaf in leaves((operation.args, tuple(operation.kwargs.values()))):
                if isinstance(leaf, Symbolic) and leaf not in self._results:
                    self._last_use[leaf] = place
                if isinstance(leaf, Array) and isinstance(leaf.memory, Existing) and leaf.memory not in self._roots:
                    self._roots[leaf.memory] = protected(self._sample(leaf.memory.guarded), copier)
                if isinstance(leaf, Guarded) and leaf.kind is np.random.Generator:
                    self._values[leaf] = copy.deepcopy(self._sample(leaf), generators)

    def run(self, deadline: float, on_gpu: bool) -> tuple[float, float]:
        """The seconds taken, and the share of the work that was done by the deadline."""
        began, seconds = now(), 0.0
        for place, (function, args, kwargs, result, *_) in enumerate(self._performed):
            if perf_counter() > deadline:
                weights = list(map(_bytes_touched, self._performed))
                return now() - began, sum(weights[:place]) / (1 + sum(weights))
            given, keywords = self._of(args), {key: self._of(value) for key, value in kwargs.items()}
            for leaf in leaves(args):
                if isinstance(leaf, Symbolic) and self._last_use.get(leaf) == place:
                    self._values.pop(leaf, None)
            started = perf_counter()  # only the calls count, since for small arrays this loop costs more than they do
            made = function(*given, **keywords)
            del given
            seconds += perf_counter() - started
            self._values.update(pair for pair in zip(leaves(result), leaves(made)) if isinstance(pair[0], Symbolic))
            del made
        return now() - began if on_gpu else seconds, 1.0

    def results(self) -> Mapping[Any, Any]:
        return {**self._roots, **{array: self._values[array] for array in self._results if array in self._values}}

    def _of(self, value: Value) -> Any:
        if isinstance(value, tuple | list):
            return type(value)(map(self._of, value))
        if isinstance(value, slice):
            return slice(*self._of((value.start, value.stop, value.step)))
        if isinstance(value, Guarded) and value not in self._values:
            return self._sample(value)
        if isinstance(value, Array) and value not in self._values:
            return value.derive(self._of(value.parent)) if value.derive else self._roots[value.memory]  # type: ignore[index]
        return self._values[value] if isinstance(value, Symbolic | Guarded) else value
