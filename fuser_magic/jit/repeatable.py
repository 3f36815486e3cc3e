"""Decides where inexact kernels run: those whose sums or math functions differ from NumPy's in the last bits.

So that every run gives the same bits, it goes only by counts and estimates from this run, and never by the clock or by
what is cached. It keeps a balance, in estimated seconds, as if nothing were cached: tracing and compiling draw on it,
and gains pay in. Wherever it says no, the code is *exact*: it gives NumPy's bits, however it is run.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Sequence

from fuser_magic.fusion.costs import DISPATCH_SECONDS, LEAST_INEXACT_GAIN, estimate_compiling
from fuser_magic.jit.inline_cache import CompiledRegion

_CREDIT = 0.085  # seconds that a first run may lose
_LONGEST_SEARCH = 0.045  # seconds of tracing that find nothing large
_TRANSLATING = 0.035  # seconds, for one loop
_LEAST_GAIN_IN_HELPERS = 0.4e-3  # seconds, over all of a region's launches
_TRUSTED_SHARE = 0.7  # of an estimated gain
_SHARE_OF_TIME = 0.1  # of what NumPy would take, which may go to the compiler too
_QUICKLY = 0.7  # the share of its estimate that compiling takes, where the work is brief
_FREE_ENTRIES, _DEEPEST_CALLS = 2, 8
_MOST_VARIANTS = 3  # of one step, apart from those that are large by themselves
_LARGE_GAIN = 10e-3  # seconds


class RepeatablePolicy:
    progress = 0.0  # what inexact kernels have saved, less the cost of looking for them
    depth = 0  # of the instrumented calls under way

    def __init__(self) -> None:
        self._balance, self._searched = _CREDIT, 0.0
        self._prepaid: Counter[CompiledRegion] = Counter()  # the launches whose gain is in the balance already
        self._sightings: Counter[CompiledRegion] = Counter()
        self._found: dict[Hashable, list[CompiledRegion]] = {}  # by inline cache
        self._loops: set[Hashable] = set()  # that have been charged for
        self._entries: dict[Hashable, tuple[int, float]] = {}

    def enters(self, place: Hashable) -> bool:
        """Whether this entry to a function or a loop may run inexact kernels."""
        entries, progress = self._entries.get(place, (0, 0.0))
        entries = 1 if self.progress > progress else entries + 1
        self._entries[place] = entries, self.progress
        is_due = entries <= _FREE_ENTRIES or not entries & (entries - 1)
        return is_due and self.depth <= _DEEPEST_CALLS and (self._may_search or self.progress > progress)

    def leaves(self, place: Hashable) -> None:
        """Settles whether the entry has made progress, so that what follows it does not count."""
        entries, progress = self._entries.get(place, (0, math.inf))
        if math.isfinite(progress):
            self._entries[place] = entries, -math.inf if self.progress > progress else math.inf

    def found_in(self, cache: Hashable) -> Sequence[CompiledRegion]:
        """The regions that this run has found at a step."""
        self.progress -= DISPATCH_SECONDS
        return self._found.get(cache, ())

    def may_find_another(self, cache: Hashable) -> bool:
        variants = sum(each.region.estimate.gain < _LARGE_GAIN for each in self._found.get(cache, ()))
        return self._may_search and variants < _MOST_VARIANTS

    def note_found(self, cache: Hashable, found: CompiledRegion) -> None:
        self._found.setdefault(cache, []).insert(0, found)
        self.charge(found.tracing_seconds - _SHARE_OF_TIME * found.region.estimate.unfused_seconds)
        if found.region.graph and not found.is_small:
            self._searched = 0.0

    def charge(self, seconds: float) -> None:
        self._balance, self._searched = self._balance - seconds, self._searched + seconds

    def charge_for_loop(self, loop: Hashable) -> None:
        """The same for each translation, since the clock may cut one short. It limits compiling, and not the search."""
        self._loops.add(loop)

    @property
    def _may_search(self) -> bool:
        return self._balance > 0 and self._searched < _LONGEST_SEARCH

    def admits(self, candidate: CompiledRegion, runs: int, hoped_for_runs: int, is_cheap_to_find: bool) -> bool:
        """Asked until it says yes. Its loops have `hoped_for_runs` left, and it has shown that it will match `runs`."""
        estimate, graph = candidate.region.estimate, candidate.region.graph
        assert graph
        self._sightings[candidate] += 1
        runs, cost = max(runs, self._sightings[candidate]), estimate_compiling(graph) * _QUICKLY
        gain, hope = (_TRUSTED_SHARE * estimate.gain * count for count in (runs, max(runs, hoped_for_runs)))
        is_worth_it = hope > _TRUSTED_SHARE * (LEAST_INEXACT_GAIN if is_cheap_to_find else _LEAST_GAIN_IN_HELPERS)
        if not is_worth_it or cost > max(self._balance - _TRANSLATING * len(self._loops), 0) + gain:
            self.progress += estimate.gain / 2 * (self._sightings[candidate] > 1)  # it may yet run often enough
            return False
        self._balance, self._prepaid[candidate] = self._balance + gain - cost, runs
        return True

    def has_seen_before(self, candidate: CompiledRegion) -> bool:
        return self._sightings[candidate] > 1

    def note_launches(self, region: CompiledRegion, count: int) -> None:
        gain, prepaid = region.region.estimate.gain, min(self._prepaid[region], count)
        self._prepaid[region] -= prepaid
        self.progress, self._searched = self.progress + gain * count, 0.0
        self._balance += _TRUSTED_SHARE * gain * (count - prepaid)
