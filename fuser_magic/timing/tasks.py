"""Counts the fused tasks that Dask runs in this process during a timed run, and afterwards times one of each kind."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from fuser_magic.backends.cpu.threads import default_threads
from fuser_magic.frontend.interop import blocks
from fuser_magic.report.records import Tasks, Timing
from fuser_magic.timing.arrays import is_array, largest_difference
from fuser_magic.timing.clock import now

BlockFunction: TypeAlias = Callable[[Sequence[Any]], Any]

BUDGET = 1.0  # seconds
_RUNS = 3

LOGS: weakref.WeakSet[TaskLog] = weakref.WeakSet()
"""The logs that are recording. The references are weak, so that the log of a run that raises ends with it."""


@dataclass
class _TaskKind:
    fused: BlockFunction
    plain: BlockFunction
    operands: Sequence[Any]  # the first task's
    threads: list[int] = field(default_factory=list)  # the thread that ran each task
    slowest: float = 0.0  # seconds; the slowest task is the one that compiled the kernel


class TaskLog:
    def __init__(self) -> None:
        self.kinds: dict[Hashable, _TaskKind] = {}
        LOGS.add(self)

    def finish(self) -> list[Tasks]:
        """Tasks are elementwise and write to none of their operands, so they can be run again."""
        LOGS.discard(self)
        deadline, kinds, self.kinds = now() + BUDGET, self.kinds.values(), {}
        with np.errstate(all="ignore"):
            return [_measured(kind, deadline) for kind in kinds if now() < deadline]


def logged(key: Hashable, fused: BlockFunction, plain: BlockFunction, operands: Sequence[Any]) -> Any:
    """Runs one fused task, and notes it in each log."""
    seconds, result = _timed(fused, operands)
    for log in list(LOGS):
        kind = log.kinds.setdefault(key, _TaskKind(fused, plain, operands))
        kind.threads.append(threading.get_ident())
        kind.slowest = max(kind.slowest, seconds)
    return result


def _timed(function: BlockFunction, operands: Sequence[Any]) -> tuple[float, Any]:
    started = now()
    result = function(operands)
    return now() - started, result


def _measured(kind: _TaskKind, deadline: float) -> Tasks:
    fused, baseline = list[float](), list[float]()
    while not fused or (len(fused) < _RUNS and now() < deadline):
        (ours_took, ours), (theirs_took, theirs) = _timed(kind.fused, kind.operands), _timed(kind.plain, kind.operands)
        fused.append(ours_took)
        baseline.append(theirs_took)
    difference = largest_difference(ours, theirs) if is_array(ours) and ours.dtype.kind in "biufc" else None
    in_a_row = len(kind.threads) / min(len(set(kind.threads)), default_threads())
    return Tasks(in_a_row, Timing(fused, baseline, difference), max(0.0, kind.slowest - max(fused)))


blocks.OBSERVERS.append(logged)
