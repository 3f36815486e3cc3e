"""What a run hands over for its report. None of it refers to the user's arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from fuser_magic.graph.nodes import Graph, Origin
    from fuser_magic.runtime.program import Program


class Source(NamedTuple):
    """The text that an `Origin` points into. In a cell, line 1 is the magic's own."""

    filename: str
    lines: tuple[str, ...]
    function: str = ""  # empty for the cell itself


@dataclass
class Unfused:
    source: Source
    line: int
    op: str
    reason: str
    seconds: float = 0.0
    calls: int = 0


class Timing(NamedTuple):
    """What `--time` measured of one run of a region."""

    fused: Sequence[float]
    baseline: Sequence[float]  # empty if NumPy raised
    difference: float  # the largest absolute one, over all results


class Launched(NamedTuple):
    """One region that was fused."""

    source: Source
    graph: Graph
    program: Program
    tallies: Sequence[tuple[int, float]]  # launches and seconds, for each of `program.kernels`
    operations: Sequence[Origin]  # as the user wrote them
    timing: Timing | None
    reason: str = ""  # why it goes no further


class RunRecord(NamedTuple):
    source: Source
    launched: Sequence[Launched]
    unfused: Sequence[Unfused]
    compiled: int
    seconds: float  # of the whole run, which includes the next two
    capture_seconds: float
    compile_seconds: float
    is_dry: bool
    note: str
    copy_seconds: float = 0.0  # to and from the GPU, for NumPy arrays
