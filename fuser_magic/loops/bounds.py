"""Turns guards into loop bounds, so that most iterations test nothing."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from fuser_magic.loops.emitter import Emitter
from fuser_magic.symbolic import Index, Lane, Variable, maximum, minimum


class Stretch(NamedTuple):
    start: Index
    stop: Index
    proven: tuple[Index, ...]  # the guards that hold throughout


def stretches(
    emitter: Emitter,
    counter: Variable,
    whole: Stretch,
    guards: Iterable[Index],
    unrolled_inside: Collection[Variable],
    peel: bool,
) -> list[Stretch]:
    """Cuts off the iterations that a guard rules out. With `peel`, those that it rules out in part come apart."""
    stop = full_stop = whole.stop
    exact, partial = [], []
    for guard in emitter.unproven(guards):
        resolved = emitter.resolve(guard)
        inner = [variable for variable in resolved.variables - {counter} if not emitter.is_open(variable)]
        slopes = [resolved.slope(variable) for variable in (counter, *inner)]
        if not all(slope is not None and slope.bounds[1] < 0 for slope in slopes):
            continue
        if all(isinstance(variable, Lane) or variable in unrolled_inside for variable in inner):
            step = Index.of(0) - (slopes[0] or 0)
            first = resolved.substitute(dict.fromkeys((counter, *inner), 0))
            last = resolved.substitute({counter: 0} | {variable: int(variable.bounds[1]) for variable in inner})
            stop = minimum(stop, first.ceil_div(step))
            full_stop = minimum(full_stop, last.ceil_div(step))
            (partial if inner else exact).append(guard)
    if not (partial and peel):
        return [Stretch(whole.start, stop, tuple(exact))]
    parts = (
        Stretch(whole.start, full_stop, (*exact, *partial)),
        Stretch(maximum(whole.start, full_stop), stop, tuple(exact)),
    )
    return [part for part in parts if (part.stop - part.start).bounds[1] > 0]
