"""Decides what to trace, compile and wait for in exact code. Every way gives the same bits, so it may use the clock.

A run has an *allowance*: the time that it may still lose to the compiler. It grows with the time that passes and the
time that kernels save. The first two runs of some code start with a fraction of a second, and later ones with nothing.
What those earn and do not spend is saved up, so that one run in many pays for further tracing.

*Probing* is the time that instrumented code spends where it launches nothing. It is measured, and has a small budget of
its own. Past that, each statement, loop and function is probed once in a run, and again only where it has gained.
"""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Hashable, Iterator
from time import perf_counter

from fuser_magic.fusion.costs import ENTRY_SECONDS, estimate_compiling
from fuser_magic.jit.inline_cache import CompiledRegion, InlineCache
from fuser_magic.jit.instrumented import InstrumentedCode
from fuser_magic.jit.recorder import Recorder

TOO_SMALL = "the work is too small to gain from a kernel (the `force` option fuses it anyway)"
NOT_HOT = "it has not run often enough to repay compiling (the `force` option fuses it anyway)"
NOT_READY = "its kernels were still compiling (the `force` option waits for them)"
NO_TIME = "this run had no more time for the compiler, and the next will"
MEASURED_SLOWER = "its kernels were measured to be slower (the `force` option uses them anyway)"

_FIRST_ALLOWANCE, _SECOND_ALLOWANCE = 0.055, 0.12  # seconds; the first run also pays for the search for inexact work
_SAVED_UP, _MOST_CREDIT, _MOST_DEBT = 0.065, 0.075, 0.02  # seconds that runs pass on
_SHARE_OF_TIME, _SHARE_OF_GAINS, _SHARE_FOR_VARIANTS = 0.05, 0.7, 0.02
_LATER_SHARE_OF_GAINS = 0.3  # after the second run there is no slack for an estimate that is too high
_FIRST_PROBING, _LATER_PROBING, _SHARE_FOR_PROBING = 0.012, 0.001, 0.03  # seconds in the first two runs and later ones
_LONGEST_PROBE = 2e-4  # seconds; the rest of a longer one went to tracing or compiling
_SHORTEST_STATEMENT, _WORTH_TRACING = 25e-6, 15e-3  # seconds: of one run of it, and of all
_TYPICAL_TRACE, _TYPICAL_TRANSLATION, _LONGEST_SEARCH = 5e-3, 0.01, 0.04  # seconds
_ALWAYS_INSTRUMENTED = 4  # entries in a row with no launch; after those, only each power of two is instrumented
_WORTH_A_KERNEL, _WORTH_ONE_OF_MANY = 0.5e-3, 5e-3  # seconds that one run saves
_CLEAR_WIN = 0.6  # the share of NumPy's time saved, above which a kernel is compiled eagerly
EXPECTED_RERUNS = 10  # of a cell with such a kernel, which the cache then serves


class Policy:
    saved = 0.0  # by kernels and compiled loops, as estimated
    _spent_on_variants = spent_until_a_find = 0.0
    probing = 0.0
    _is_second_run, _share_of_gains = False, _SHARE_OF_GAINS
    _credit, _credit_for_probing = _FIRST_ALLOWANCE, _FIRST_PROBING
    expected_seconds = 0.0  # that the outermost loop has left

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self._options, self._started = recorder, recorder.options, perf_counter()
        self._entries: dict[Hashable, tuple[int, float | None]] = {}
        self.is_promising: dict[Hashable, bool] = {}  # for each statement probed: it, or what it calls, has kernels
        self.latest_entries = 1

    def begin(self, root: InstrumentedCode) -> None:
        root.runs += 1
        self._is_second_run = root.runs == 2
        self._credit = _FIRST_ALLOWANCE if root.runs == 1 else _SECOND_ALLOWANCE if root.runs == 2 else 0.0
        if root.runs > 2:
            if root.credit >= _SAVED_UP or root.credit < 0:
                self._credit, root.credit = root.credit, 0.0
            self._credit_for_probing, self._share_of_gains = _LATER_PROBING, _LATER_SHARE_OF_GAINS

    def end(self, root: InstrumentedCode) -> None:
        if root.runs > 2:
            root.credit = min(max(root.credit + self.allowance + self.probing, -_MOST_DEBT), _MOST_CREDIT)

    @property
    def spent(self) -> float:
        return self.recorder.capture_seconds + self.recorder.compile_seconds

    @property
    def allowance(self) -> float:
        if self._options.forces or self._options.time:
            return math.inf
        passing = perf_counter() - self._started - self.spent + self.expected_seconds
        return self._credit + _SHARE_OF_TIME * passing + self._share_of_gains * self.saved - self.spent - self.probing

    def note_probe(self, started: float) -> None:
        self.probing += min(perf_counter() - started, _LONGEST_PROBE)

    @property
    def may_probe(self) -> bool:
        if self._options.forces or self._options.time:
            return True
        passing = perf_counter() - self._started + self.expected_seconds
        return self.probing < self._credit_for_probing + _SHARE_FOR_PROBING * passing + _SHARE_OF_GAINS * self.saved

    def passes_over(self, statement: Hashable) -> bool:
        """Whether an exact statement is to run as written, with no probe."""
        return not (self.is_promising.get(statement, True) or self.may_probe)

    @property
    def _progress(self) -> float:
        return self.recorder.launches if self._options.forces else self.saved - self.probing

    @property
    def may_trace(self) -> bool:
        """Tracing that keeps finding nothing to compile stops before it has used all of the allowance."""
        in_vain = self.spent - self.spent_until_a_find - _SHARE_OF_TIME * (perf_counter() - self._started)
        return math.isinf(allowance := self.allowance) or (allowance >= _TYPICAL_TRACE and in_vain < _LONGEST_SEARCH)

    @property
    def may_translate(self) -> bool:
        return self.allowance >= _TYPICAL_TRANSLATION

    def time_to_translate(self, gain: float) -> float:
        """A translation that is cut short is lost, so the second run finishes any that it begins."""
        return math.inf if self._is_second_run else self.patience(gain)

    @contextlib.contextmanager
    def tracing(self, is_variant: bool) -> Iterator[None]:
        before = self.spent
        yield
        self._spent_on_variants += (self.spent - before) * is_variant

    @property
    def may_trace_again(self) -> bool:
        """At a step whose shapes or types have changed. There is no end to that, so it gets no credit."""
        seconds = perf_counter() - self._started + self.expected_seconds + 10 * self.saved
        return self._spent_on_variants + _TYPICAL_TRACE <= _SHARE_FOR_VARIANTS * seconds

    def is_hot(self, cache: InlineCache, runs: int) -> bool:
        """Whether a statement takes Python long enough to be worth tracing."""
        is_long = cache.pace >= _SHORTEST_STATEMENT and cache.hotness + cache.pace * runs >= _WORTH_TRACING
        return is_long or (runs == 1 and not cache.pace)  # it may hide a long loop, and not come again

    def patience(self, gain: float) -> float:
        """How long to wait for code that would save so much in the rest of this run."""
        return max(self.allowance, 0) + _SHARE_OF_GAINS * gain

    def instruments(self, place: Hashable, is_deep: bool) -> bool:
        """Whether to look inside a function or a loop on this entry. Scalar code soon runs as written."""
        entries, progress = self._entries.get(place, (0, None))
        has_gained = progress is not None and self._progress > progress
        entries = 1 if has_gained else entries + 1
        self._entries[place], self.latest_entries = (entries, self._progress), entries
        is_due = self._options.strict or entries <= _ALWAYS_INSTRUMENTED or not entries & (entries - 1)
        return is_due and (has_gained or ((entries == 1 or self.may_probe) and (not is_deep or self.allowance > 0)))

    def leaves(self, place: Hashable) -> None:
        """Settles whether the entry has gained, so that what follows it does not count."""
        entries, progress = self._entries.get(place, (0, None))
        if progress is not None and math.isfinite(progress):
            self._entries[place] = entries, -math.inf if self._progress > progress else None

    def refusal_of(self, candidate: CompiledRegion, runs: int, is_root: bool) -> str:
        """Why the exact region is not worth compiling, or "" if it is. It is known to match in so many `runs`."""
        region = candidate.region
        assert region.graph
        unfused_seconds, gain, _ = region.estimate
        gain += ENTRY_SECONDS * candidate.is_looping  # native iterations skip the guards too
        if gain <= 0 or (is_root and candidate.is_setup):
            return TOO_SMALL
        is_first_call = is_root and not (candidate.is_one_of_many or self._options.only_where_it_pays)
        if is_first_call or gain > (_WORTH_ONE_OF_MANY if candidate.is_one_of_many else _WORTH_A_KERNEL):
            return ""
        candidate.hotness += gain
        factor = EXPECTED_RERUNS if gain > _CLEAR_WIN * unfused_seconds else EXPECTED_RERUNS / 4
        return "" if max(candidate.hotness, gain * runs * factor) > estimate_compiling(region.graph) else NOT_HOT


def has_stack_left(frames: int | None = None) -> bool:
    """Whether the stack has room for instrumenting. Deep recursion runs as written, since it may need every frame."""
    limit = sys.getrecursionlimit()
    try:
        sys._getframe(limit // 4 if frames is None else max(limit - frames, 0))
    except ValueError:
        return True
    return False
