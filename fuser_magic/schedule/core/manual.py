"""Schedules by hand."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from fuser_magic.fusion.groups import Group
from fuser_magic.fusion.materialize import persistent_values
from fuser_magic.graph.nodes import View
from fuser_magic.schedule.core.propagation import Propagator
from fuser_magic.schedule.core.schedule import Schedule


class _OtherRegion:
    """A tensor of another region of the cell. It ignores all transforms."""

    def __getattr__(self, method: str) -> Callable[..., _OtherRegion]:
        return lambda *arguments, **keywords: self


class _ByName:
    """The `s` of a schedule function, which is called once for each region."""

    def __init__(self, schedule: Schedule, elsewhere: Collection[str]) -> None:
        self._schedule, self._elsewhere = schedule, elsewhere

    def __getitem__(self, name: str) -> Any:
        is_computed_here = name in self._schedule and not self._schedule[name].is_source
        return _OtherRegion() if name in self._elsewhere and not is_computed_here else self._schedule[name]

    def __contains__(self, name: str) -> bool:
        return name in self._schedule

    @property
    def names(self) -> list[str]:
        return self._schedule.names


def schedule_by_hand(group: Group, function: Callable[[Any], object], elsewhere: Collection[str] = ()) -> Schedule:
    """Runs `function`, and replays what it did on the tensors that it left alone."""
    schedule = Schedule(group)
    function(_ByName(schedule, elsewhere))
    Propagator(schedule).propagate([tensor for tensor in reversed(schedule.tensors) if tensor.transformed])
    computed = {t.node for t in schedule.tensors if t.operands and not isinstance(t.node, View)}
    stages = {t.node for t in schedule.tensors if t.is_stage}
    schedule.mark_stages(persistent_values(group.nodes, group.sources, stages, computed))
    return schedule
