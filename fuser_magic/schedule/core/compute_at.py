"""Applies `compute_at`: a stage adopts its consumer's loops, and bounds inference widens it to cover shifted reads.

Before: all of t, then y[i] = t[i + 2] - t[i] with loops y[I/32, 32]
After:  for each of the I/32 tiles: compute 34 elements of t, then 32 of y
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from fuser_magic.domains import IterDomain, Kind, Parallel, Split
from fuser_magic.domains.axes import leaves_after, sources_of, steps_leading_to
from fuser_magic.domains.replay import replay_as
from fuser_magic.errors import ScheduleError
from fuser_magic.graph.index_maps import IndexMap
from fuser_magic.schedule.core.stages import Halo, Stage
from fuser_magic.schedule.core.tensor import LoopLevel


def apply_compute_at(stages: Sequence[Stage]) -> None:
    by_tensor = {stage.tensor: stage for stage in stages}
    levels = {stage: stage.tensor.computed_at for stage in stages}
    for stage in stages:  # stages between a producer and its consumer go inside the same loops
        if level := stage.tensor.computed_at:
            for between in stage.downstream:
                if by_tensor[level.consumer] in between.downstream:
                    levels[between] = levels[between] or level
    # Counted now, because a consumer's own compute_at may add broadcast loops in front of the ones that the user saw.
    real_loops = {
        level: _real_loops_inside(level, stage)
        for stage in stages
        for level in (stage.tensor.computed_at, stage.tensor.stored_at)
        if level
    }

    def depth_of(level: LoopLevel) -> int:
        real = [depth for depth, axis in enumerate(by_tensor[level.consumer].loops, start=1) if not axis.is_broadcast]
        return max(real[: real_loops[level]], default=0)

    for stage in reversed(stages):
        if level := levels[stage]:
            _compute_at(stage, by_tensor[level.consumer], depth_of(level))
        if stored_at := stage.tensor.stored_at:
            _store_further_out(stage, stored_at, depth_of)


def _real_loops_inside(level: LoopLevel, stage: Stage) -> int:
    domain = level.consumer.domain
    for place, axis in enumerate(domain.loop[: level.position]):
        if domain.parallel_type(axis) is Parallel.VECTOR:
            raise ScheduleError(
                f"`{stage.tensor.name}` cannot be placed at {level.position} in {level.consumer}: "
                f"axis {place} is a vector axis, and inlining stops there; positions 0 to {place} are available"
            )
    return sum(not (a.is_broadcast or domain.parallel_type(a).is_within_block) for a in domain.loop[: level.position])


def _compute_at(stage: Stage, consumer: Stage, depth: int) -> None:
    target, index_map = next(read for read in stage.readers if read[0] is consumer or consumer in read[0].downstream)
    refusal = f"`{stage.tensor.name}` cannot be computed at {depth} in {consumer.tensor}"
    if depth > target.shareable:
        raise ScheduleError(f"{refusal}: {target.tensor} lies between, and can share only {target.shareable} loops")
    _adopt_loops(stage, target, index_map, depth, refusal)
    stage.has_compute_at, stage.position = True, depth
    for reader, reader_map in stage.readers:
        if (matched := stage.match(reader, reader_map)[0]) < depth:
            again = any(other.downstream & {reader} and other.tensor.is_reduction for other, _ in stage.readers)
            rule = "needs it again after a reduction over" if again else "also reads it, and does not match"
            raise ScheduleError(
                f"{refusal}: {reader.tensor} {rule} axis {matched}; positions 0 to {matched} are available"
            )
    _add_halos(stage, refusal)
    _update_extents(stage)


def _adopt_loops(stage: Stage, target: Stage, index_map: IndexMap, depth: int, refusal: str) -> None:
    """Replays the target's first loops, which then run over the target's extents even where ours differ."""
    tensor, domain, wanted = stage.tensor, target.tensor.domain, target.loops[:depth]
    used = sources_of(wanted, domain.history)
    borrowed_by_target = [axis for axis in domain.root if axis.is_broadcast and axis not in target.tensor.axes]
    axis_map = target.tensor.axis_map(tensor, index_map)
    lacking = [axis for axis in (*target.tensor.axes, *borrowed_by_target) if axis in used and axis not in axis_map]
    borrowed = tuple(IterDomain(1, Kind.BROADCAST) for _ in lacking)
    axis_map.update(zip(lacking, borrowed))
    stage.extents = {
        ours: target.extents.get(theirs, theirs.extent) for theirs, ours in axis_map.items() if theirs in used
    }

    repeated = [axis for axis in lacking if target.size(axis) != 1]
    if repeated and tensor.is_reduction:
        free = next(d for d in range(depth) if not sources_of([wanted[d]], domain.history).isdisjoint(repeated))
        raise ScheduleError(
            f"{refusal}: inlining stops at a reduction. {tensor} has no result along axis {free}, so it would "
            f"reduce all over again at each step; positions 0 to {free} are available"
        )
    if tensor.is_output and (repeated or any(axis.extent != extent for axis, extent in stage.extents.items())):
        raise ScheduleError(
            f"{refusal}: it is a result, so each element must be computed exactly once, and these loops "
            "do not cover it so; use position 0, or leave it out of -o"
        )

    own = tensor.domain
    extended = replace(own, root=own.root + borrowed, logical=own.logical + borrowed, loop=own.loop + borrowed)
    replayed = replay_as(extended, domain, wanted, axis_map)
    shared_types = {ours: domain.parallel_type(theirs) for ours, theirs in zip(replayed.domain.loop, wanted)}
    tensor.domain = replace(replayed.domain, parallel={**own.parallel, **shared_types})
    stage.take_loops(shared=depth)
    _update_extents(stage)


def _update_extents(stage: Stage) -> None:
    """A halo widens the private loops that come from its window, and not the shared ones around it."""
    windows = {halo.window for halo in stage.halos.values()}
    for step in stage.tensor.domain.transforms:
        inputs = [stage.size(axis) if axis in windows else stage.extents.get(axis, axis.extent) for axis in step.inputs]
        stage.extents.update(zip(step.outputs, step.extents(inputs)))


def _add_halos(stage: Stage, refusal: str) -> None:
    """Bounds inference: along each axis that the shared loops cut up, take the hull of what the readers need."""
    shared = stage.loops[: stage.position]
    steps = steps_leading_to(shared, stage.tensor.domain.transforms)
    cut_up = sources_of(shared, steps)
    for place, axis in enumerate(stage.tensor.result):
        if axis not in cut_up or axis.is_broadcast:
            continue
        offsets = []
        for reader, index_map in stage.readers:
            entry = index_map[place]
            assert entry, "the reader matched this axis"
            low, high, _ = reader.halos.get(reader.tensor.axes[entry.axis], (0, 0, None))
            offsets += [entry.start + low, entry.start + high]
        width = max(offsets) - min(offsets)
        window = _widen(stage, axis, width, refusal) if width else None
        stage.halos[axis] = Halo(min(offsets), max(offsets), window)


def _widen(stage: Stage, axis: IterDomain, width: int, refusal: str) -> IterDomain:
    """Finds the private, unit-step piece of `axis` and widens it. If all of it is shared, adds a loop."""
    shared = stage.loops[: stage.position]
    steps = steps_leading_to(shared, stage.tensor.domain.transforms)
    fixed = set(shared)
    for step in reversed(steps):
        if fixed.issuperset(step.outputs):
            fixed.update(step.inputs)
    if axis in fixed:
        window = IterDomain(1)
        stage.loops.insert(stage.position, window)
    else:
        window, private = axis, leaves_after(stage.tensor.domain.logical, steps)
        while window not in private:
            step = next(step for step in steps if window in step.inputs)
            if not (isinstance(step, Split) and step.outputs[0] in fixed):
                raise ScheduleError(
                    f"{refusal}: it is read at several offsets along {axis}, and after {step} one pass of the "
                    "inner loops is not a run of neighbours; share only the outer parts of splits of that axis"
                )
            stage.widening[window] = width
            window = step.outputs[1]
    stage.widening[window] = width
    stage.shareable = stage.position
    return window


def _store_further_out(stage: Stage, level: LoopLevel, depth_of: Callable[[LoopLevel], int]) -> None:
    name, computed_at = stage.tensor.name, stage.tensor.computed_at
    if not computed_at or computed_at.consumer is not level.consumer or level.position > computed_at.position:
        raise ScheduleError(
            f"`{name}` cannot be stored at {level.position} in {level.consumer}: "
            "store_at needs a compute_at in the same consumer, at that position or deeper"
        )
    for depth in range(depth_of(level), stage.position):
        if stage.parallel_type(stage.loops[depth]).divides_tasks:
            raise ScheduleError(
                f"`{name}` cannot be stored at {level.position} in {level.consumer}: the threads of axis {depth} "
                f"would race for one buffer; positions {depth + 1} to {computed_at.position} are available"
            )
    stage.rolls = depth_of(level) < stage.position
