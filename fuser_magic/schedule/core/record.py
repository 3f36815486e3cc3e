"""The record of the transforms and replays that gave each tensor its loops."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fuser_magic.domains import Event, IterDomain, TensorDomain


@dataclass(frozen=True)
class ScheduleStep:
    """A transform that a scheduler asked for, or one replay of a neighbour, the target."""

    tensor: str
    action: str
    before: TensorDomain
    after: TensorDomain
    target: str | None = None
    target_domain: TensorDomain | None = None
    position: int = 0
    events: Sequence[Event] = ()
    axis_map: Mapping[IterDomain, IterDomain] = field(default_factory=dict)


class PlainData:
    """Turns steps and domains into JSON-ready values, in which a number stands for each axis."""

    def __init__(self) -> None:
        self._numbers: dict[IterDomain, int] = {}

    def numbers(self, axes: Iterable[IterDomain]) -> list[int]:
        return [self._numbers.setdefault(axis, len(self._numbers)) for axis in axes]

    def axes(self) -> list[str]:
        """How each numbered axis prints."""
        return list(map(str, self._numbers))

    def domain(self, domain: TensorDomain) -> dict[str, Any]:
        return {
            "text": str(domain),
            "root": self.numbers(domain.root),
            "logical": self.numbers(domain.logical),
            "loop": self.numbers(domain.loop),
            "parallel": [domain.parallel_type(axis).value for axis in domain.loop],
            "history": [
                {
                    "transform": str(step),
                    "inputs": self.numbers(step.inputs),
                    "outputs": self.numbers(step.outputs),
                    "frozen": step in domain.frozen,
                }
                for step in domain.history
            ],
        }

    def step(self, step: ScheduleStep) -> list[dict[str, Any]]:
        """One entry for each transform that the step made or replayed."""
        common = {
            "tensor": step.tensor,
            "action": step.action,
            "target": step.target,
            "position": step.position,
            "before": str(step.before),
            "after": str(step.after),
            "axis_map": [self.numbers(pair) for pair in step.axis_map.items()],
            "domain": self.domain(step.after),
            "target_domain": self.domain(step.target_domain) if step.target_domain else None,
        }
        if step.target is None:
            return [{**common, "transform": step.action, "outcome": "created", "why": "the schedule asks for it"}]
        outcomes = [(str(event.step), event.outcome, event.why) for event in step.events]
        return [
            {**common, "transform": transform, "outcome": outcome, "why": why}
            for transform, outcome, why in outcomes or [("none", "matched", "only the order of the axes carries over")]
        ]
