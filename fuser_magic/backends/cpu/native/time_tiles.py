r"""Runs several iterations of a stencil by split tiling, as LLVM IR.

    iteration 2      /  \\//  \\//  \       First the trapezoids run, each on one thread, and then the triangles
    iteration 1     /    \/    \/    \      between them. Inside either, a wavefront sweeps through the planes, so
    iteration 0    /_____||____||_____\     that only the planes under it need to be in the cache.

The sides lean by the reach for each iteration. Those at the two ends do not. Where a plane is too large for the cache,
the wavefront sweeps once for each strip of its rows, and the strips lean too, as parallelograms.
"""

from __future__ import annotations

from fuser_magic.backends.cpu.builder import INDEX, Module, Register
from fuser_magic.backends.cpu.native.pool import JOB, PHASE_TYPE, POLL, note_first_faults
from fuser_magic.backends.cpu.native.records import PhaseRecord, Record
from fuser_magic.backends.cpu.native.system import atomic

TILING = (
    *("phase", "frame", "odd_frame", "tiles", "iterations", "is_between", "planes"),
    *("reach", "width", "height", "strip", "skew"),
)


def define_time_tile(module: Module) -> None:
    """`time_tile` is called as a phase is, with a `TILING` for its frame and one tile for its tasks."""
    function = module.function("internal i64 @time_tile(i64 %tiling, i64 %tile, i64 %end, i64 %workspace, i64 %poll)")
    tiling, tile = Record(TILING, function.parameter("tiling")), function.parameter("tile")
    planes, reach, width, iterations = tiling["planes"], tiling["reach"], tiling["width"], tiling["iterations"]
    height, skew, is_between, zero = tiling["height"], tiling["skew"], tiling["is_between"].differs(0), tile.like(0)
    stop = (planes * (tile + 1)).truncated_quotient(tiling["tiles"])
    start = is_between.select(stop, (planes * tile).truncated_quotient(tiling["tiles"]))
    lean = is_between.select(-reach, reach)
    left_lean, right_lean = start.equals(0).select(zero, lean), stop.equals(planes).select(zero, lean)

    row, front, last_front = function.variable(zero), function.variable(start), stop + 2 * reach * iterations
    with function.loop_while(lambda: row.get() < height + skew * iterations):
        front.set(start)
        with function.loop_while(lambda: front.get() < last_front):
            with function.count(zero, iterations) as iteration:
                behind, above = front.get() - iteration * reach, row.get() - iteration * skew
                first = behind.intrinsic("smax", start + iteration * left_lean)
                end = (behind + width).intrinsic("smin", stop - iteration * right_lean)
                top, bottom = above.intrinsic("smax", 0), (above + tiling["strip"]).intrinsic("smin", height)
                with function.when((first < end) & (top < bottom)):  # either it is one plane, or all of its rows
                    _run(tiling, iteration, first * height + top, (end - 1) * height + bottom)
            front.set(front.get() + width)
        row.set(row.get() + tiling["strip"])
    function.emit("ret i64 0")


def _run(tiling: Record, iteration: Register, first_task: Register, end_task: Register) -> None:
    function = iteration.function
    workspace, poll = map(function.parameter, ("workspace", "poll"))
    phase = function.assign(f"inttoptr {Record(PhaseRecord._fields, tiling['phase'])['function']} to {PHASE_TYPE}*")
    frame = (iteration & 1).equals(0).select(tiling["frame"], tiling["odd_frame"])
    status = function.value(f"call i64 {phase}({frame}, {first_task}, {end_task}, {workspace}, {poll})", INDEX)
    with function.when(status.differs(0), rare=True):
        job = Record(JOB, Record(POLL, poll)["job"])
        note_first_faults(job, status, iteration)
        atomic("or", job.pointer("status"), status)
