"""The Try a schedule tab. It plans just as `--schedule` would, so what it shows is what the copied function gives."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from fuser_magic.display.tabs import replay, scratch
from fuser_magic.display.tabs.code import highlighted
from fuser_magic.display.tabs.moves import Move, repeating
from fuser_magic.domains import Parallel
from fuser_magic.errors import ScheduleError
from fuser_magic.fusion.groups import single_group
from fuser_magic.program.kernels import KernelOptions, plan_kernels
from fuser_magic.report import figures
from fuser_magic.report.kernels import KernelSummary
from fuser_magic.report.report import Report
from fuser_magic.schedule.core.schedule import Schedule

_MOST_MOVES = 120


def first_moves(report: Report, kernel: int) -> dict[str, Any]:
    """A legal schedule to start from: as much of the real one as a function can repeat."""
    chosen = report.kernels[kernel]
    moves = next((moves for moves in _candidates(chosen) if _is_legal(chosen, moves)), [])
    return {"moves": [move._asdict() for move in moves], "kernels": len(chosen.region.kernels)}


def attempt(report: Report, kernel: int, moves: list[dict[str, Any]], pair: int | None = None) -> dict[str, Any]:
    """The domain after each move, then either the refusal or the replay and the function."""
    chosen, made = report.kernels[kernel], [Move(**move) for move in moves]
    blank, domains = _blank(chosen), []
    try:
        for move in made:
            move.apply(blank)
            domains.append(str(blank[move.tensor].domain))
        (planned,) = plan_kernels(chosen.region.graph, _by_hand(chosen, made))
    except ScheduleError as error:
        outcome: dict[str, Any] = {"refusal": str(error)}
    else:
        body = [f"    {move}  # {domain}" for move, domain in zip(made, domains)] or ["    pass"]
        function = "\n".join(["def tuned(s):", *body])
        outcome = {"replay": replay.of_nest(planned.nest, pair), "function": function, "html": highlighted(function)}
    names = dict.fromkeys(tensor.name for tensor in blank.tensors if tensor.operands and tensor.domain.loop)
    kinds = [kind.value for kind in Parallel if chosen.planned.device == "cuda" or not _is_for_the_gpu(kind)]
    return {"tensors": list(names), "kinds": kinds, "domains": domains, **outcome}


def race(report: Report, kernel: int, moves: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Times the cell's own schedule and this one."""
    chosen = report.kernels[kernel]
    rivals = chosen.planned.options, _by_hand(chosen, [Move(**move) for move in moves])
    return [{"seconds": s, "text": figures.duration(s)} for s in scratch.time_each(chosen.region.graph, rivals)]


def _is_for_the_gpu(kind: Parallel) -> bool:
    return kind is Parallel.BLOCK or kind.is_within_block


def _blank(kernel: KernelSummary) -> Schedule:
    return Schedule(single_group(kernel.region.graph))


def _by_hand(kernel: KernelSummary, moves: Sequence[Move]) -> KernelOptions:
    if len(moves) > _MOST_MOVES:
        raise ScheduleError(f"a schedule here has at most {_MOST_MOVES} steps")
    return replace(kernel.planned.options, schedule=lambda s: [move.apply(s) for move in moves], elsewhere=())


def _candidates(kernel: KernelSummary) -> Iterator[list[Move]]:
    for planned in kernel.region.kernels, [kernel.planned]:
        with contextlib.suppress(ScheduleError):
            blank = _blank(kernel)
            moves = [move for each in planned for move in repeating(each.nest.schedule, blank)]
            if moves:
                yield moves
                yield [move for move in moves if Parallel.VECTOR not in move.arguments]
    yield [Move(_blank(kernel).tensors[-1].name, "split", [-1, 16])]


def _is_legal(kernel: KernelSummary, moves: Sequence[Move]) -> bool:
    try:
        plan_kernels(kernel.region.graph, _by_hand(kernel, moves))
    except ScheduleError:
        return False
    return True
