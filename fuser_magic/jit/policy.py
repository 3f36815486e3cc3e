"""Decides what to instrument and compile. A cell's straight-line code always fuses; loops and helpers must be hot."""

from __future__ import annotations

import math
import sys
from collections.abc import Hashable, Sequence

from fuser_magic.fusion.costs import ENTRY_SECONDS, REFUSAL_SECONDS, estimate_compiling, estimate_compiling_loop
from fuser_magic.jit.batches import LoopBatches
from fuser_magic.jit.inline_cache import CompiledRegion
from fuser_magic.jit.recorder import Recorder

TOO_SMALL = "the work is too small to gain from a kernel (the `force` option fuses it anyway)"
NOT_HOT = "it has not run often enough to repay compiling (the `force` option fuses it anyway)"

_ALWAYS_INSTRUMENTED = 4  # entries in a row with no launch; after those, only each power of two is instrumented
_WORTH_A_KERNEL, _WORTH_ONE_OF_MANY = 0.5e-3, 5e-3  # seconds that one run saves
_CLEAR_WIN = 0.6  # the share of NumPy's time saved, above which a kernel is compiled eagerly
_EXPECTED_RERUNS = 10  # of a cell with such a kernel, which the cache then serves
_UNNOTICED = 0.12  # seconds that one run may spend on compiling loops on credit


class Policy:
    def __init__(self, recorder: Recorder, loops: Sequence[LoopBatches]) -> None:
        self._recorder, self._options, self._loops = recorder, recorder.options, loops
        self._entries: dict[Hashable, tuple[int, int]] = {}
        self._latest_entries = 1
        self._weighed: set[CompiledRegion] = set()

    def instruments(self, place: Hashable) -> bool:
        """Whether to look inside a function or a loop on this entry. Scalar code soon runs as written."""
        entries, launches = self._entries.get(place, (0, 0))
        entries = entries + 1 if launches == self._recorder.launches else 1
        self._entries[place], self._latest_entries = (entries, self._recorder.launches), entries
        is_due = self._options.strict or entries <= _ALWAYS_INSTRUMENTED or not entries & (entries - 1)
        return is_due and has_stack_left()

    def refusal_of(self, candidate: CompiledRegion, is_root: bool) -> str:
        """Why the region is not to be compiled now, or "" if it is."""
        region, loops = candidate.region, self._loops
        is_asked_for = is_root and not loops and not self._options.only_where_it_pays
        if not region.graph or self._options.forces or (is_asked_for and not candidate.source.function):
            return ""
        unfused_seconds, gain, has_variable_views = region.estimate
        gain += ENTRY_SECONDS * bool(region.program.recurrence)  # native iterations skip the guards too
        if loops and loops[-1].has_launched:  # the loop is instrumented anyway, so to refuse costs time as well
            gain += REFUSAL_SECONDS
        if gain <= 0:
            return TOO_SMALL
        if gain > (_WORTH_ONE_OF_MANY if candidate.is_one_of_many else _WORTH_A_KERNEL):
            return ""
        if candidate.is_one_of_many:  # the next iteration is likely to have other shapes
            runs = 1
        elif is_asked_for:
            return ""
        else:
            runs = max(self._latest_entries, math.prod(loop.expected_iterations for loop in loops))
        is_new = not candidate.hotness
        candidate.hotness += gain if candidate in self._weighed else gain * runs
        self._weighed.add(candidate)
        if is_new and has_variable_views:
            return NOT_HOT
        factor = _EXPECTED_RERUNS if gain > _CLEAR_WIN * unfused_seconds else 0.5
        return "" if max(candidate.hotness, gain * runs) * factor > estimate_compiling(region.graph) else NOT_HOT

    def admits_loop(self, seconds: float, source: str) -> bool:
        """Whether a loop that Python takes so long over is to be compiled now. It gives the same bits either way."""
        recorder, cost = self._recorder, estimate_compiling_loop(source)
        credit = _EXPECTED_RERUNS if recorder.capture_seconds + recorder.compile_seconds + cost < _UNNOTICED else 1
        return self._options.forces or seconds * credit > cost


def has_stack_left(frames: int | None = None) -> bool:
    """Whether the stack has room for instrumenting. Deep recursion runs as written, since it may need every frame."""
    limit = sys.getrecursionlimit()
    try:
        sys._getframe(limit // 4 if frames is None else max(limit - frames, 0))
    except ValueError:
        return True
    return False
