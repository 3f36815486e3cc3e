"""The Try a schedule tab. It schedules as `--schedule` does, so the copied function gives what the tab shows."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from fuser_magic.display.tabs import replay, scratch
from fuser_magic.display.tabs.code import highlighted
from fuser_magic.display.tabs.directives import Directive, repeating
from fuser_magic.domains import Parallel
from fuser_magic.errors import ScheduleError
from fuser_magic.fusion.groups import single_group
from fuser_magic.program.kernels import KernelOptions, plan_kernels
from fuser_magic.report import figures
from fuser_magic.report.kernels import KernelSummary
from fuser_magic.report.report import Report
from fuser_magic.schedule.core.schedule import Schedule

_MOST_DIRECTIVES = 120


def first_directives(report: Report, kernel: int) -> dict[str, Any]:
    """A legal schedule to start from: as much of the real one as a function can repeat."""
    chosen = report.kernels[kernel]
    directives = next((directives for directives in _candidates(chosen) if _is_legal(chosen, directives)), [])
    return {"directives": [directive._asdict() for directive in directives], "kernels": len(chosen.region.kernels)}


def attempt(report: Report, kernel: int, directives: list[dict[str, Any]], pair: int | None = None) -> dict[str, Any]:
    """The domain after each directive, then either the refusal or the replay and the function."""
    chosen, made = report.kernels[kernel], [Directive(**directive) for directive in directives]
    blank, domains = _blank(chosen), []
    try:
        for directive in made:
            directive.apply(blank)
            domains.append(str(blank[directive.tensor].domain))
        (planned,) = plan_kernels(chosen.region.graph, _by_hand(chosen, made))
    except ScheduleError as error:
        outcome: dict[str, Any] = {"refusal": str(error)}
    else:
        body = [f"    {directive}  # {domain}" for directive, domain in zip(made, domains)] or ["    pass"]
        function = "\n".join(["def tuned(s):", *body])
        outcome = {"replay": replay.of_nest(planned.nest, pair), "function": function, "html": highlighted(function)}
    names = dict.fromkeys(tensor.name for tensor in blank.tensors if tensor.operands and tensor.domain.loop)
    kinds = [kind.value for kind in Parallel if chosen.planned.device == "cuda" or not _is_for_the_gpu(kind)]
    return {"tensors": list(names), "kinds": kinds, "domains": domains, **outcome}


def time_both(report: Report, kernel: int, directives: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Times the cell's own schedule and this one."""
    chosen = report.kernels[kernel]
    both = chosen.planned.options, _by_hand(chosen, [Directive(**directive) for directive in directives])
    return [{"seconds": s, "text": figures.duration(s)} for s in scratch.time_each(chosen.region.graph, both)]


def _is_for_the_gpu(kind: Parallel) -> bool:
    return kind is Parallel.BLOCK or kind.is_within_block


def _blank(kernel: KernelSummary) -> Schedule:
    return Schedule(single_group(kernel.region.graph))


def _by_hand(kernel: KernelSummary, directives: Sequence[Directive]) -> KernelOptions:
    if len(directives) > _MOST_DIRECTIVES:
        raise ScheduleError(f"a schedule here has at most {_MOST_DIRECTIVES} steps")
    return replace(
        kernel.planned.options, schedule=lambda s: [directive.apply(s) for directive in directives], elsewhere=()
    )


def _candidates(kernel: KernelSummary) -> Iterator[list[Directive]]:
    for planned in kernel.region.kernels, [kernel.planned]:
        with contextlib.suppress(ScheduleError):
            blank = _blank(kernel)
            directives = [directive for each in planned for directive in repeating(each.nest.schedule, blank)]
            if directives:
                yield directives
                yield [directive for directive in directives if Parallel.VECTOR not in directive.arguments]
    yield [Directive(_blank(kernel).tensors[-1].name, "split", [-1, 16])]


def _is_legal(kernel: KernelSummary, directives: Sequence[Directive]) -> bool:
    try:
        plan_kernels(kernel.region.graph, _by_hand(kernel, directives))
    except ScheduleError:
        return False
    return True
