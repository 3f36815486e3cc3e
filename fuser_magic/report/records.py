"""What a run hands over for its report. None of it refers to the user's arrays."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from fuser_magic.graph.nodes import Graph, Origin
    from fuser_magic.program.kernels import PlannedKernel

ArrayType: TypeAlias = tuple[Any, tuple[int, ...]]  # a dtype and a shape
Callee: TypeAlias = Literal["python", "library", "fuser_magic"]


class Source(NamedTuple):
    """The text that an `Origin` points into. In a cell, line 1 is the magic's own."""

    filename: str
    lines: tuple[str, ...]
    function: str = ""  # empty for the cell itself


class StackSample(NamedTuple):
    """Where the running thread was."""

    calls: tuple[tuple[str, int], ...]  # the file and line of each frame of the user's, the innermost last
    end: tuple[int, int]  # the line and column at which the text of the innermost one's instruction ends
    callee: Callee  # whose Python code that had called, if any


@dataclass(eq=False)
class Unfused:
    source: Source
    line: int
    op: str
    reason: str
    node: ast.expr | ast.stmt | None = None
    operands: Mapping[ast.expr, ArrayType | None] = field(default_factory=dict)  # those that were arrays
    seconds: float = 0.0  # of the calls that were timed, which in a loop are the first few
    calls: int = 0


class Timing(NamedTuple):
    """What `--time` measured of one run of a region."""

    fused: Sequence[float]  # empty if NumPy's side could not be run to its end...
    baseline: Sequence[float]  # ...and then this is one extrapolated figure
    difference: float | None  # the largest absolute one, over all results; None if they were not compared


class Tasks(NamedTuple):
    """The fused Dask tasks of one kind that ran in this process."""

    runs: float  # on each thread
    timing: Timing
    compile_seconds: float


@dataclass
class RunTiming:
    """What `--time` measured of a whole run."""

    own_seconds: float = 0.0  # of the real run, spent in fuser_magic: guards, kernels, compiling and the next two
    replay_seconds: float = 0.0  # timing its regions, which `RunRecord.seconds` leaves out
    added_seconds: float = 0.0  # reading the clock for `own_seconds`
    fused: list[float] = field(default_factory=list)  # reruns on copies; with none, the figures are estimates
    baseline: list[float] = field(default_factory=list)
    difference: float | None = None  # between the reruns' results; None if they were not compared
    tasks: Sequence[Tasks] = ()
    least_baseline: float = 0.0  # how long the plain code had run when it was stopped
    why_estimated: str = "it was not run again"


class Launched(NamedTuple):
    """One region that was fused."""

    source: Source
    graph: Graph
    kernels: Sequence[PlannedKernel]
    counters: Sequence[tuple[int, float]]  # launches and seconds, for each of `kernels`
    operations: Sequence[Origin]  # as the user wrote them
    timing: Timing | None
    reason: str = ""  # for the graph break that ends it
    is_deferred: bool = False  # another library runs it later, as Dask does its tasks


@dataclass(eq=False)
class LoopRun:
    """One compiled loop, with all its runs added up."""

    source: Source
    lines: range
    code: str  # LLVM IR
    converts_ifs: bool  # how LLVM optimised it
    vectorised: Sequence[int] = ()  # the lines of the loops that take several iterations at once
    is_threaded: bool = False  # its iterations have run on several threads
    launches: int = 0
    iterations: int = 0  # of the outermost loop
    seconds: float = 0.0
    plain_seconds: float = 0.0  # what the cost model says that Python would take
    exits: Counter[tuple[int, str]] = field(default_factory=Counter)  # how often each line was left to Python, and why

    def add(self, seconds: float, iterations: int, plain_seconds: float) -> None:
        self.launches, self.iterations = self.launches + 1, self.iterations + iterations
        self.seconds, self.plain_seconds = self.seconds + seconds, self.plain_seconds + plain_seconds


class NotCompiled(NamedTuple):
    """A loop that Python ran."""

    source: Source
    line: int
    cause_line: int
    reason: str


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
    timing: RunTiming | None = None
    loops: Sequence[LoopRun] = ()
    not_compiled: Mapping[NotCompiled, float] = {}  # with the seconds of each
    order: Sequence[Launched | Unfused | LoopRun] = ()  # all three kinds of work, by their first runs
    samples: Mapping[StackSample, float] = {}  # with the seconds that each stands for
    keeps_all: bool = False  # it is a cell with no `-o`
