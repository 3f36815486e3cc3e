"""One sentence for each kind of step in a replay. Backticks mark names and domains."""

from __future__ import annotations

from collections.abc import Iterable

from fuser_magic.domains import Event, TensorDomain
from fuser_magic.report import figures
from fuser_magic.schedule.core.record import ScheduleStep
from fuser_magic.schedule.core.tensor import Tensor


def start(sides: Iterable[tuple[str, TensorDomain]]) -> str:
    return f"At first the axes are as the cell wrote them: {' and '.join(f'`{n}` is `{d}`' for n, d in sides)}."


def scheduled(step: ScheduleStep, is_new: bool) -> str:
    name, action, after = step.tensor, step.action, step.after
    if action.startswith("rfactor"):
        if is_new:
            return f"`{action}` cuts the reduction in two, and makes the first stage `{name}`, which is `{after}`."
        return f"After `{action}`, `{name}` only combines partial results, and is `{after}`."
    if str(step.before) == str(after):
        return f"The schedule applies `{action}` to `{name}`, whose axes stay `{after}`."
    return f"The schedule applies `{action}` to `{name}`, so `{step.before}` becomes `{after}`."


def replayed(step: ScheduleStep, event: Event) -> str:
    theirs, name = f"`{event.step}` of `{step.target}`", f"`{step.tensor}`"
    made = list(event.ours.outputs) if event.ours else []
    return {
        "created": f"Replay repeats {theirs} on {name}, which makes `{made}`.",
        "matched": f"{name} already has {theirs}, so replay only links their axes.",
        "forwarded": f"Replay forwards {name} over `{event.step}`: {event.why}.",
        "skipped": f"Replay skips {theirs} for {name}: {event.why}.",
    }[event.outcome]


def ordered(step: ScheduleStep) -> str:
    matched = figures.counted(step.position, "axis", "axes")
    how = f"`{step.action}`" if "(" in step.action else f"Replaying {step.action}"
    return (
        f"{how} ends with `{step.tensor}` as `{step.after}`, and {matched} in step with `{step.target}` at the front."
    )


def inlined(producer: Tensor, consumer: Tensor, position: int, has_loops: bool) -> str:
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
