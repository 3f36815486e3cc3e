"""Chooses the shape of a stencil's time tiles, so that the tasks under each thread's wavefront stay in the cache."""

from __future__ import annotations

from typing import NamedTuple

from fuser_magic.program.kernels import PlannedKernel, Reach

_FEWEST_BYTES = 1 << 24  # that one iteration moves; fewer are likely to be in the last-level cache already
_CACHE, _LEAST_SHARE = 1 << 24, 1 << 21  # bytes: for two threads or more, and for each of many
_BYTES_PER_CALL, _DEEPEST = 1 << 17, 16
_BYTES_PER_STRIP, _DEEPEST_IN_STRIPS = 1 << 17, 10


class TimeTiling(NamedTuple):
    reach: int  # in planes
    depth: int  # the iterations in a tile
    width: int  # the planes by which the wavefront advances
    height: int = 1  # the rows of a plane
    strip: int = 1  # the rows that one sweep through the planes takes
    skew: int = 0  # the rows by which a strip moves back in each iteration


UNTILED = TimeTiling(0, 1, 0)


def time_tiling(planned: PlannedKernel, reach: Reach, threads: int) -> TimeTiling:
    tasks, size = planned.kernel.phases[0].tasks.value, max(planned.bytes, 1)
    planes, strip = tasks // reach.height, max(tasks * _BYTES_PER_STRIP // size, 4 * reach.rows, 1)
    deepest = min(planes // (2 * reach.planes * threads), _DEEPEST)
    if 2 * strip <= reach.height:
        tiling = TimeTiling(reach.planes, min(deepest, _DEEPEST_IN_STRIPS), 1, reach.height, strip, reach.rows)
    else:
        width = max(planes * _BYTES_PER_CALL // size, 1)
        cached = planes * max(_CACHE // max(threads, 2), _LEAST_SHARE) // size
        tiling = TimeTiling(reach.planes, min((cached - width) // reach.planes, deepest), width, *[reach.height] * 2)
    return tiling if tiling.depth > 1 and size >= _FEWEST_BYTES else UNTILED
