"""The Replay tab: the record of a schedule, cut into frames that follow one producer and one consumer.

Each frame has a caption, in which backticks mark names and domains.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from fuser_magic.display.tabs.code import highlighted
from fuser_magic.domains import Event, Parallel, TensorDomain, best_effort_replay
from fuser_magic.domains.axes import leaves_after
from fuser_magic.graph.index_maps import IndexMap
from fuser_magic.graph.nodes import Elementwise, Reshape, View
from fuser_magic.report import figures
from fuser_magic.report.report import Report
from fuser_magic.schedule.core.nesting import Nest
from fuser_magic.schedule.core.record import PlainData, ScheduleStep
from fuser_magic.schedule.core.schedule import Schedule
from fuser_magic.schedule.core.tensor import Tensor


class Pair(NamedTuple):
    producer: Tensor
    consumer: Tensor
    index_map: IndexMap


class _Side(NamedTuple):
    name: str  # before an rfactor, that of the tensor that was then cut in two
    domain: TensorDomain


def of_kernel(report: Report, kernel: int, pair: int | None = None) -> dict[str, Any]:
    return of_nest(report.kernels[kernel].planned.nest, pair)


def of_nest(nest: Nest, pair: int | None) -> dict[str, Any]:
    """The frames of one pair. If `pair` is None or out of range, they are those of the most instructive pair."""
    pairs = list(_pairs(nest.schedule))
    if pair is None or pair >= len(pairs):
        pair = max(range(len(pairs)), key=lambda number: _interest(pairs[number], nest.schedule), default=0)
    names = [[each.producer.name, each.consumer.name] for each in pairs]
    if not pairs:
        return {"pairs": [], "pair": 0, "frames": [], "axes": []}
    frames = _Frames(nest, pairs[pair])
    return {"pairs": names, "pair": pair, "frames": list(frames), "axes": frames.plain.axes()}


def lineage(tensor: Tensor) -> list[ScheduleStep]:
    """The recorded steps that led to the tensor's domain. Names will not do, since a cell may assign one twice."""
    steps, root = [], tensor.domain.root  # only an rfactor gives it new root axes
    for step in reversed(tensor.schedule.record):
        if root and step.after.root == root:
            steps.append(step)
            root = step.before.root
    return steps[::-1]


def _pairs(schedule: Schedule) -> Iterator[Pair]:
    for consumer in schedule.tensors:
        seen = set()
        for place, (producer, index_map) in enumerate(consumer.operands):
            if producer.domain.loop and producer not in seen:
                seen.add(producer)
                node = consumer.node
                yield Pair(producer, consumer, node.index_map(place) if isinstance(node, Elementwise) else index_map)


def _interest(pair: Pair, schedule: Schedule) -> tuple[bool, ...]:
    producer, consumer, _ = pair
    names = schedule.group.names
    is_direct = consumer.transformed and not consumer.is_reduction
    return bool(producer.computed_at), not producer.is_source, is_direct, producer.node in names, consumer.node in names


class _Frames:
    def __init__(self, nest: Nest, pair: Pair) -> None:
        self.plain, self._nest, self._pair = PlainData(), nest, pair
        theirs, ours = lineage(pair.consumer), lineage(pair.producer)
        self._roles = {id(step): "producer" for step in ours} | {id(step): "consumer" for step in theirs}
        self._sides = {"consumer": _start(pair.consumer, theirs)}
        if not (ours and theirs and ours[0].before is theirs[0].before):  # otherwise an rfactor has yet to make it
            self._sides["producer"] = _start(pair.producer, ours)
        self._shared = 0

    def __iter__(self) -> Iterator[dict[str, Any]]:
        yield self._frame("start", _start_caption(self._sides.values()))
        for step in self._nest.schedule.record:
            if role := self._roles.get(id(step)):
                yield from self._frames_of(step, role)
        producer, consumer, _ = self._pair
        self._sides = {
            "producer": _Side(producer.name, producer.domain),
            "consumer": _Side(consumer.name, consumer.domain),
        }
        self._shared = 0 if producer.is_source else min(self._nest.inlined_at(producer), len(consumer.domain.loop))
        has_loops = any(stage.tensor is producer for stage in self._nest.stages)
        yield self._frame("inlined", _inlined_caption(producer, consumer, self._shared, has_loops), is_placed=True)

    def _frames_of(self, step: ScheduleStep, role: str) -> Iterator[dict[str, Any]]:
        if step.target is None:
            was = self._sides.get(role)
            self._sides[role] = _Side(step.tensor, step.after)
            is_new = was is None or was.name != step.tensor
            yield self._frame("scheduled", _scheduled_caption(step, is_new), role)
            return
        before = step.before
        for count, event in enumerate(step.events, start=1):
            made = tuple(each.ours for each in step.events[:count] if each.ours and each.ours not in before.frozen)
            so_far = replace(before, loop=tuple(leaves_after(before.logical, made)), transforms=made)
            self._sides[role] = _Side(step.tensor, so_far)
            yield self._frame(event.outcome, _replayed_caption(step, event), role)
        self._sides[role] = _Side(step.tensor, step.after)
        is_placed = role == "producer" and step.action.startswith("compute_at")
        self._shared = step.position if is_placed else self._shared
        yield self._frame("ordered", _ordered_caption(step), role, is_placed)

    def _frame(self, outcome: str, sentence: str, role: str = "", is_placed: bool = False) -> dict[str, Any]:
        plain, sides = self.plain, self._sides
        frame: dict[str, Any] = {
            "outcome": outcome,
            "sentence": sentence,
            "changed": role,
            "producer": None,
            "mapped": [],
            "forwarded": [],
            "mismatch": None,
            "computeAt": self._shared if is_placed or self._shared else None,
            "nest": highlighted("\n".join(_loops(sides.get("producer"), sides["consumer"], self._shared))),
            **{name: {"name": side.name, **plain.domain(side.domain)} for name, side in sides.items()},
        }
        if "producer" in sides:
            frame |= self._correspondence(sides["producer"].domain, sides["consumer"].domain)
        return frame

    def _correspondence(self, producer: TensorDomain, consumer: TensorDomain) -> dict[str, Any]:
        axes = consumer.logical if isinstance(self._pair.consumer.node, View | Reshape) else consumer.root
        paired = zip(producer.result, self._pair.index_map)
        roots = {
            axes[axis_index.axis]: axis
            for axis, axis_index in paired
            if axis_index and axis_index.step == 1 and axis_index.axis < len(axes)
        }
        absent = [axis for axis in axes if axis not in roots]
        found = best_effort_replay(consumer.history, producer, roots, absent=absent)
        forwarded = [axis for event in found.events if event.outcome == "forwarded" for axis in event.step.outputs]
        # Unlike `first_mismatch`, this looks through forwarded broadcasts.
        matches = [found.axis_map.get(theirs) is ours for theirs, ours in zip(consumer.loop, producer.loop)]
        mismatch = [*matches, False].index(False)
        return {
            "mapped": [self.plain.numbers((ours, theirs)) for theirs, ours in found.axis_map.items()],
            "forwarded": self.plain.numbers(forwarded),
            "mismatch": mismatch if mismatch < max(len(producer.loop), len(consumer.loop)) else None,
        }


def _start(tensor: Tensor, steps: list[ScheduleStep]) -> _Side:
    if not steps:
        return _Side(tensor.name, tensor.domain)
    cut = (step.tensor for step in reversed(tensor.schedule.record) if step.before is steps[0].before)
    return _Side(next(cut), steps[0].before)


def _loops(producer: _Side | None, consumer: _Side, shared: int) -> Iterator[str]:
    """The loop nest that the two domains stand for, if they share their first `shared` loops."""

    def loops(side: _Side, start: int, stop: int | None = None) -> Iterator[str]:
        for depth, axis in list(enumerate(side.domain.loop))[start:stop]:
            parallel = side.domain.parallel_type(axis)
            remark = "" if parallel is Parallel.SERIAL else f"  # {parallel}"
            yield f"{'  ' * depth}for {axis.kind.lower()}{depth} in range({axis.extent.value}):{remark}"

    yield from loops(consumer, 0, shared)
    for side in filter(None, (producer, consumer)):
        yield from loops(side, shared)
        reduces = any(axis.is_reduction for axis in side.domain.loop)
        yield f"{'  ' * max(shared, len(side.domain.loop))}{'reduce' if reduces else 'compute'}({side.name})"


def _start_caption(sides: Iterable[tuple[str, TensorDomain]]) -> str:
    return f"At first the axes are as the cell wrote them: {' and '.join(f'`{n}` is `{d}`' for n, d in sides)}."


def _scheduled_caption(step: ScheduleStep, is_new: bool) -> str:
    name, action, after = step.tensor, step.action, step.after
    if action.startswith("rfactor"):
        if is_new:
            return f"`{action}` cuts the reduction in two, and makes the first stage `{name}`, which is `{after}`."
        return f"After `{action}`, `{name}` only combines partial results, and is `{after}`."
    if str(step.before) == str(after):
        return f"The schedule applies `{action}` to `{name}`, whose axes stay `{after}`."
    return f"The schedule applies `{action}` to `{name}`, so `{step.before}` becomes `{after}`."


def _replayed_caption(step: ScheduleStep, event: Event) -> str:
    theirs, name = f"`{event.step}` of `{step.target}`", f"`{step.tensor}`"
    made = list(event.ours.outputs) if event.ours else []
    return {
        "created": f"Replay repeats {theirs} on {name}, which makes `{made}`.",
        "matched": f"{name} already has {theirs}, so replay only maps their axes.",
        "forwarded": f"Replay forwards {name} over `{event.step}`: {event.why}.",
        "skipped": f"Replay skips {theirs} for {name}: {event.why}.",
    }[event.outcome]


def _ordered_caption(step: ScheduleStep) -> str:
    matched = figures.counted(step.position, "axis", "axes")
    how = f"`{step.action}`" if "(" in step.action else f"Replaying {step.action}"
    return f"{how} ends with `{step.tensor}` as `{step.after}`, and its first {matched} mapped to `{step.target}`."


def _inlined_caption(producer: Tensor, consumer: Tensor, position: int, has_loops: bool) -> str:
    name, loops = f"`{producer.name}`", "loop" if position == 1 else f"{position} loops"
    if producer.is_source:
        return f"{name} is already in memory, so `{consumer.name}` loads it where it is needed."
    if not has_loops:
        return f"{name} is inlined at {position}: it is computed in registers where it is used, and needs no storage."
    if not position:
        return f"{name} shares no loop with `{consumer.name}`: it is finished, and stored whole, first."
    kept = [axis for axis in producer.domain.loop[position:] if not axis.is_reduction]
    storage = f"keeps only `{kept}` at a time" if kept else "keeps one value at a time"
    fate = "is stored" if producer.is_output else storage
    return f"{name} is computed inside the first {loops} of its consumers, and {fate}."
