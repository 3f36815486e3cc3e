"""Iter domains, their transforms, and replay. This package is public, and needs no graph or notebook."""

from fuser_magic.domains.axes import IterDomain, Kind, Merge, Parallel, Resize, Split, Transform
from fuser_magic.domains.replay import (
    Event,
    Replay,
    Replayed,
    best_effort_replay,
    consumer_as_producer,
    first_mismatch,
    producer_as_consumer,
    replay_transformations,
)
from fuser_magic.domains.tensor_domain import TensorDomain
from fuser_magic.errors import ScheduleError

__all__ = [
    "Event",
    "IterDomain",
    "Kind",
    "Merge",
    "Parallel",
    "Replay",
    "Replayed",
    "Resize",
    "ScheduleError",
    "Split",
    "TensorDomain",
    "Transform",
    "best_effort_replay",
    "consumer_as_producer",
    "first_mismatch",
    "producer_as_consumer",
    "replay_transformations",
]
