"""Replay: carrying the transforms of one domain, the target, over to another, ours."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, TypeAlias

from fuser_magic.domains.axes import IterDomain, Merge, Transform, leaves_after, sources_of, steps_leading_to
from fuser_magic.domains.tensor_domain import TensorDomain
from fuser_magic.errors import ScheduleError

AxisMap: TypeAlias = Mapping[IterDomain, IterDomain]
"""From the target's axes to ours."""


class Event(NamedTuple):
    """The outcome of one step of a history."""

    step: Transform
    outcome: Literal["created", "matched", "forwarded", "skipped"]
    why: str
    ours: Transform | None = None  # the step on our side that was created or matched


@dataclass
class Replay:
    axis_map: dict[IterDomain, IterDomain]
    leaves: list[IterDomain]  # our axes that no replayed step has consumed
    events: list[Event] = field(default_factory=list)

    @property
    def steps(self) -> list[Transform]:
        return [event.ours for event in self.events if event.ours]

    def _pair(self, step: Transform, ours: Transform, outcome: Literal["created", "matched"], why: str) -> None:
        self.axis_map.update(zip(step.outputs, ours.outputs))
        self.leaves = leaves_after(self.leaves, [ours])
        self.events.append(Event(step, outcome, why, ours))

    def _forward(self, step: Transform, absent: set[IterDomain]) -> bool:
        """Lets a merge with an axis that we lack stand for its other input, so that later steps still apply."""
        if absent.isdisjoint(step.inputs):
            return False
        present = [axis for axis in step.inputs if axis not in absent]
        if not present:
            absent.update(step.outputs)
        if not (isinstance(step, Merge) and len(present) == 1 and self.axis_map.get(present[0]) in self.leaves):
            return False
        self.axis_map[step.outputs[0]] = self.axis_map[present[0]]
        why = f"only the target has the other axis, so the merged axis stands for {present[0]}"
        self.events.append(Event(step, "forwarded", why))
        return True


def replay_transformations(
    history: Iterable[Transform], axis_map: AxisMap, *, strict: bool = True, absent: Iterable[IterDomain] = ()
) -> Replay:
    """Repeats each step of `history` on our axes, creating new ones.

    Merges with `absent` axes, the target's broadcasts that we do not have, are forwarded.
    """
    replay, absent = Replay(dict(axis_map), list(dict.fromkeys(axis_map.values()))), set(absent)
    for step in history:
        if replay._forward(step, absent):
            continue
        inputs = [replay.axis_map[axis] for axis in step.inputs if replay.axis_map.get(axis) in replay.leaves]
        if len(inputs) < len(step.inputs):
            obstacle = "an input has no counterpart here"
        elif len({axis.is_reduction for axis in inputs}) > 1:
            obstacle = "here it would merge a reduction axis with another kind"
        else:
            replay._pair(step, step.repeat_on(inputs), "created", "the target has this step and we did not")
            continue
        if strict:
            raise ScheduleError(f"cannot replay {step}: {obstacle}")
        replay.events.append(Event(step, "skipped", obstacle))
    return replay


def best_effort_replay(
    history: Iterable[Transform], ours: TensorDomain, axis_map: AxisMap, *, absent: Iterable[IterDomain] = ()
) -> Replay:
    """Extends `axis_map` over the steps that `history` and our own history already share. Creates nothing."""
    replay, absent = Replay(dict(axis_map), list(dict.fromkeys(axis_map.values()))), set(absent)
    next_step = {axis: step for step in ours.history for axis in step.inputs}
    unseen = {axis for axis in ours.root if axis.is_broadcast and axis not in replay.leaves}
    for step in history:
        if replay._forward(step, absent):
            continue
        for axis in step.inputs:
            _forward_our_side(replay, axis, next_step, unseen)
        inputs = tuple(replay.axis_map.get(axis) for axis in step.inputs)
        candidates = [next_step[axis] for axis in inputs if axis in next_step]
        if candidates and candidates[0].does_the_same_as(step) and candidates[0].inputs == inputs:
            replay._pair(step, candidates[0], "matched", "both histories have this step")
        elif frozen := next((candidate for candidate in candidates if candidate in ours.frozen), None):
            raise ScheduleError(f"cannot replay {step} on {ours}: it contradicts {frozen}, which rfactor froze")
        else:
            replay.events.append(Event(step, "skipped", "our history has no such step"))
    for axis in list(replay.axis_map):
        _forward_our_side(replay, axis, next_step, unseen)
    return replay


def _forward_our_side(
    replay: Replay, axis: IterDomain, next_step: Mapping[IterDomain, Transform], unseen: set[IterDomain]
) -> None:
    """The mirror of `Replay._forward`: steps over our merges with broadcast axes that the target lacks."""
    while (mine := replay.axis_map.get(axis)) in replay.leaves and isinstance(step := next_step.get(mine), Merge):
        if unseen.isdisjoint(step.inputs):
            return
        replay.axis_map[axis] = replay.leaves[replay.leaves.index(mine)] = step.outputs[0]
        why = f"only we have the broadcast axis, so the merged axis stands for {mine}"
        replay.events.append(Event(step, "forwarded", why, step))


class Replayed(NamedTuple):
    domain: TensorDomain
    position: int  # how many leading loop axes of `domain` now match the target's
    axis_map: AxisMap
    events: list[Event]


def producer_as_consumer(
    producer: TensorDomain, consumer: TensorDomain, position: int | None = None, axis_map: AxisMap | None = None
) -> Replayed:
    """Gives `producer` the first `position` loop axes of `consumer`. `axis_map` goes from consumer to producer."""
    if axis_map is None:
        axis_map = {theirs: ours for ours, theirs in _pair_up(producer.result, consumer.root)}
    return replay_as(producer, consumer, consumer.loop[:position], axis_map)


def consumer_as_producer(
    consumer: TensorDomain, producer: TensorDomain, position: int | None = None, axis_map: AxisMap | None = None
) -> Replayed:
    """Gives `consumer` the first `position` loop axes of `producer`. `axis_map` goes from producer to consumer."""
    if axis_map is None:
        axis_map = dict(_pair_up(producer.result, consumer.root))
    return replay_as(consumer, producer, [axis for axis in producer.loop[:position] if not axis.is_reduction], axis_map)


def _pair_up(result: Sequence[IterDomain], root: Sequence[IterDomain]) -> list[tuple[IterDomain, IterDomain]]:
    """Pairs axes in order, passing over the broadcast axes that the consumer adds."""
    pairs: list[tuple[IterDomain, IterDomain]] = []
    extra = len(root) - len(result)
    for axis in root:
        if extra > 0 and axis.is_broadcast and not (len(pairs) < len(result) and result[len(pairs)].is_broadcast):
            extra -= 1
        elif len(pairs) < len(result):
            pairs.append((result[len(pairs)], axis))
    if extra:
        raise ScheduleError(f"the axes {list(result)} do not line up with {list(root)}: pass an axis_map")
    return pairs


def replay_as(ours: TensorDomain, target: TensorDomain, wanted: Sequence[IterDomain], axis_map: AxisMap) -> Replayed:
    """Makes the `wanted` loop axes of `target` the first of ours, keeping what it can of our own transforms."""
    behind = sources_of(list(axis_map), target.frozen) - axis_map.keys()
    history = [step for step in steps_leading_to(wanted, target.history) if behind.isdisjoint(step.inputs)]
    absent = {axis for axis in (*target.root, *target.logical) if axis not in axis_map and not axis.definition}

    found, missing, shared_map = [], history, axis_map
    if ours.history:
        shared = best_effort_replay(history, ours, axis_map, absent=absent)
        found = [event for event in shared.events if event.outcome != "skipped"]
        missing, shared_map = [event.step for event in shared.events if event.outcome == "skipped"], shared.axis_map
        absent.update(axis for step in history if absent.issuperset(step.inputs) for axis in step.outputs)
    taken = [event.ours for event in found if event.ours and event.ours not in ours.frozen]
    free = leaves_after(ours.logical, taken)
    open_map = {theirs: mine for theirs, mine in shared_map.items() if mine in free}
    created = replay_transformations(missing, open_map, strict=False, absent=absent)

    steps = taken + created.steps
    leaves = leaves_after(ours.logical, steps)
    full_map = {**shared_map, **created.axis_map}
    matched = list(dict.fromkeys(full_map[axis] for axis in wanted if full_map.get(axis) in leaves))
    for step in ours.transforms:
        if all(axis in leaves and axis not in matched for axis in step.inputs):
            steps.append(step)
            leaves = leaves_after(leaves, [step])
    others = [axis for axis in ours.loop if axis in leaves and axis not in matched]
    loop = (*matched, *(axis for axis in leaves if axis not in matched and axis not in others), *others)
    domain = TensorDomain(ours.root, ours.logical, loop, ours.frozen, tuple(steps), ours.parallel)
    return Replayed(domain, len(matched), full_map, found + created.events)


def first_mismatch(first: TensorDomain, second: TensorDomain, axis_map: AxisMap | None = None) -> int:
    """The first loop position at which the two histories differ, or the rank. Roots pair up in order by default."""
    axis_map = dict(zip(first.root, second.root)) if axis_map is None else axis_map
    unfrozen = replace(second, frozen=(), transforms=second.history)
    shared = best_effort_replay(first.history, unfrozen, axis_map).axis_map
    pairs = list(zip(first.loop, second.loop))
    return next((place for place, (one, other) in enumerate(pairs) if shared.get(one) is not other), len(pairs))
