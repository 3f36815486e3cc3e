"""When fusing pays. A cell's own straight-line code always fuses; loops and helpers must earn their compilation."""

from __future__ import annotations

import math
import sys
from collections.abc import Hashable
from typing import TYPE_CHECKING

from fuser_magic.fusion.costs import PLAN_SECONDS, REFUSAL_SECONDS, estimate_compiling

if TYPE_CHECKING:
    from fuser_magic.jit.compiled_region import CompiledRegion
    from fuser_magic.jit.frame import Frame
    from fuser_magic.jit.session import Session

TOO_SMALL = "the work is too small to gain from a kernel (the `force` option fuses it anyway)"
NOT_HOT = "it has not run often enough to repay compiling (the `force` option fuses it anyway)"

_ALWAYS_WATCHED = 4  # entries in a row with no launch; after those, only each power of two is
_WORTH_A_KERNEL, _WORTH_A_PLAN = 0.5e-3, 5e-3  # seconds that one run saves; the second where shapes keep changing
_CLEAR_WIN = 0.6  # of NumPy's time. Such a kernel is compiled on credit, since cells are rerun and kernels are cached
_CREDIT = 10


class Policy:
    def __init__(self) -> None:
        self.launches = 0
        self._entries: dict[Hashable, tuple[int, int]] = {}
        self._latest_entries = 1
        self._weighed: set[CompiledRegion] = set()

    def watches(self, place: Hashable) -> bool:
        """Whether to look inside a function or a loop on this entry. Scalar code soon runs as written."""
        entries, launches = self._entries.get(place, (0, 0))
        entries = entries + 1 if launches == self.launches else 1
        self._entries[place], self._latest_entries = (entries, self.launches), entries
        return (entries <= _ALWAYS_WATCHED or not entries & (entries - 1)) and has_stack_to_spare()

    def refusal_of(self, plan: CompiledRegion, frame: Frame, session: Session) -> str:
        region, is_asked_for = plan.region, not session.options.only_where_it_pays
        if not region.graph or session.options.forces or (frame.runs_once and is_asked_for):
            return ""
        gain = region.gain + PLAN_SECONDS * (plan.loop_variable is not None)  # turns taken natively skip the plan too
        if session.loops and session.loops[-1].has_launched:  # it is watched anyway, so to refuse costs time as well
            gain += REFUSAL_SECONDS
        if gain <= 0:
            return TOO_SMALL
        if gain > (_WORTH_A_PLAN if plan.is_one_of_many else _WORTH_A_KERNEL):
            return ""
        if plan.is_one_of_many:  # the next turn is likely to have other shapes
            runs = 1
        elif is_asked_for and frame.code_unit is session.root and not session.loops:
            return ""
        else:
            runs = max(self._latest_entries, math.prod(loop.expected_iterations for loop in session.loops))
        is_new, plan.hotness = not plan.hotness, plan.hotness + (gain if plan in self._weighed else gain * runs)
        self._weighed.add(plan)
        if is_new and region.has_variable_views:  # its guards may never pass again
            return NOT_HOT
        credit = _CREDIT if gain > _CLEAR_WIN * region.unfused_seconds else 0.5
        return "" if max(plan.hotness, gain * runs) * credit > estimate_compiling(region.graph) else NOT_HOT


class Vigilant(Policy):
    """For --strict, which must see all array work."""

    def watches(self, place: Hashable) -> bool:
        return has_stack_to_spare()


def has_stack_to_spare(frames: int | None = None) -> bool:
    """Deep recursion runs as written, since watching it takes frames that the user's code may need."""
    limit = sys.getrecursionlimit()
    try:
        sys._getframe(limit // 4 if frames is None else max(limit - frames, 0))
    except ValueError:
        return True
    return False
