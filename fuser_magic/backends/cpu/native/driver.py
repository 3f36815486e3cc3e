"""`drive(request) -> status` as LLVM IR: launches every phase in a launch table, in one call from Python.

The driver is entered with the GIL, and releases it unless the work is too short to repay that.
"""

from __future__ import annotations

from fuser_magic.backends.cpu.builder import INDEX, Function, Module, Operand, Register
from fuser_magic.backends.cpu.native.allocator import define_allocator
from fuser_magic.backends.cpu.native.block_copy import define_block_copy
from fuser_magic.backends.cpu.native.pool import JOB, PHASE_TYPE, WORKER_SLOT, define_pool
from fuser_magic.backends.cpu.native.records import (
    ARENA_SLOT,
    CACHE_LINE,
    FIRST_SCALAR_SLOT,
    WORD,
    ZERO_SLOT,
    Account,
    PhaseRecord,
    Record,
    Request,
    TableHeader,
)
from fuser_magic.backends.cpu.native.system import atomic_load, call, now
from fuser_magic.backends.cpu.native.time_tiles import TILING, define_time_tile
from fuser_magic.backends.cpu.pointers import Pointer
from fuser_magic.backends.cpu.target import Target
from fuser_magic.runtime.c_api import BYTES_DATA
from fuser_magic.runtime.interrupts import Interrupts

_LONGEST_ROUND = 30_000_000  # nanoseconds
_ROUNDS_IN_A_TIME_TILE, _TIME_TILES_PER_THREAD = 3, 2
_TINY = 5_000  # nanoseconds
# The least work that is worth a worker, in nanoseconds: one that may be parked, and one still spinning in a loop.
_SHARE, _SHARE_IN_LOOP = 12_000, 2_000


def driver_source(target: Target) -> str:
    module = Module(target)
    define_pool(module)
    define_allocator(module)
    define_time_tile(module)
    define_block_copy(module)
    _Driver(module.function("i64 @drive(i64 %request)")).define()
    _define_builtin(module.function("i64 @builtin(i64 %self, i64 %request)"))
    return str(module)


def _define_builtin(function: Function) -> None:
    """`drive` as a C function of Python's that takes bytes, which is several times quicker to call than ctypes."""
    status = function.value(f"call i64 @drive({function.parameter('request') + BYTES_DATA})", INDEX)
    with function.when(call(function, "PyErr_Occurred").differs(0)):
        function.emit("ret i64 0")
        function.start_block("raised")
    function.emit(f"ret {call(function, 'PyLong_FromUnsignedLongLong', status)}")


def _data_of(array: Register) -> Register:
    """An ndarray's first field is its data pointer."""
    return Pointer.at(array + object.__basicsize__).load()


def _least(a: Register, b: Operand) -> Register:
    return a.intrinsic("smin", b)


def _iterations_in_round(iterations: Register, nanoseconds: Register) -> Register:
    """The iterations that fit in `_LONGEST_ROUND` at the measured rate. A tiled loop stops only between rounds."""
    return (iterations * _LONGEST_ROUND).truncated_quotient(nanoseconds + 1) + 1


class _Driver:
    def __init__(self, function: Function) -> None:
        self.function, self.zero = function, function.constant(0, INDEX)
        self.request = Record(Request._fields, function.parameter("request"))
        self.table = Record(TableHeader._fields, self.request["table"])
        self.job = Record(JOB, Pointer.on_stack(function, INDEX, len(JOB)).address)
        self.tiling = Record(TILING, Pointer.on_stack(function, INDEX, len(TILING)).address)
        self.tiles = Record(PhaseRecord._fields, Pointer.on_stack(function, INDEX, len(PhaseRecord._fields)).address)
        self.slots = self._words(self.table["scalars"] + self.request["array_count"] + FIRST_SCALAR_SLOT)
        self.frame, self.odd_frame = (self._words(self.table["longest_frame"]) for _ in range(2))
        self.status, self.halted = function.variable(self.zero), function.variable(self.zero)
        self.clock = function.variable(now(function))

    def _words(self, count: Register) -> Pointer:
        return Pointer(self.function, self.function.assign(f"alloca i64, {count}"), INDEX)

    def define(self) -> None:
        function, job, iterations = self.function, self.job, self.request["iterations"]
        self._fill_slots()
        job["frame"], job["odd_frame"] = self.frame.address, self.odd_frame.address
        job["worker_slots"] = Pointer.on_stack(function, INDEX, len(WORKER_SLOT)).address
        job["workspaces"] = (self.slots + ARENA_SLOT).load() + self.table["workspaces"]
        job["workspace_bytes"] = self.table["workspace_bytes"]
        job["interrupts"] = self.table["interrupts"]
        job["cancelled"] = job["has_raised"] = job["thread_state"] = job["next_signal_check"] = 0
        with function.when((self.table["nanoseconds"] > _TINY) | (iterations > 1)):
            job["thread_state"] = call(function, "PyEval_SaveThread")

        iteration, interrupts = function.variable(self.zero), Record(Interrupts._fields, self.table["interrupts"])
        in_round = function.variable(_iterations_in_round(self.zero.like(1), self.table["nanoseconds"]))
        with function.loop_while(lambda: (iteration.get() < iterations) & self.halted.get().equals(0)):
            share = (iteration.get() > 0).select(self.zero.like(_SHARE_IN_LOOP), _SHARE)
            at_once = _least(
                _least(iterations - iteration.get(), self._phase(self.zero)["tile_iterations"]), in_round.get()
            )
            started, job["iterations_left"] = self.clock.get(), iterations - iteration.get()
            in_time_tile = (in_round.get() - 1) * _ROUNDS_IN_A_TIME_TILE + 1
            depth = _least(_least(job["iterations_left"], self.request["depth"]), in_time_tile)
            job["iterations"] = self.request["in_tiles"].differs(0).select(at_once, depth)
            with function.count(self.zero, self.table["steps"]) as number, function.when(self.halted.get().equals(0)):
                self._launch(self._phase(number), share)
            with function.when((job["iterations"] & 1).differs(0)):
                self._swap_slots()
            iteration.set(iteration.get() + job["iterations"])
            in_round.set(_iterations_in_round(job["iterations"], self.clock.get() - started))
            self.halted.set(self.halted.get() | job["has_raised"] | atomic_load(interrupts.pointer("arrived")))

        with function.when(job["thread_state"].differs(0)):
            call(function, "PyEval_RestoreThread", job["thread_state"])
        function.emit(f"ret {self.status.get()}")

    def _fill_slots(self) -> None:
        function, scalars = self.function, self.slots + FIRST_SCALAR_SLOT
        (self.slots + ZERO_SLOT).store(self.zero)
        (self.slots + ARENA_SLOT).store(_data_of(self.request["arena"]) + (CACHE_LINE - 1) & -CACHE_LINE)
        with function.count(self.zero, self.table["scalars"]) as number:
            (scalars + number).store((self.request.end + number).load())
        arrays, items = scalars + self.table["scalars"], Pointer.at(self.request["arrays"] + tuple.__basicsize__)
        with function.count(self.zero, self.request["array_count"]) as number:
            (arrays + number).store(_data_of((items + number).load()))

    def _swap_slots(self) -> None:
        pairs = self.request.end + self.table["scalars"]
        with self.function.count(self.zero, self.request["swapped"] >> 1) as number:
            first, second = (self.slots + (pairs + (number * 2 + side)).load() for side in (0, 1))
            held = first.load()
            first.store(second.load())
            second.store(held)

    def _phase(self, number: Register) -> Record:
        return Record(PhaseRecord._fields, self.table.end.address + number * len(PhaseRecord._fields) * WORD)

    def _fill(self, frame: Pointer, phase: Record) -> None:
        recipe = Pointer.at(phase.address + phase["frame"])
        with self.function.count(self.zero, phase["frame_words"]) as number:
            entry = recipe + number * 2
            (frame + number).store((self.slots + entry.load()).load() + (entry + 1).load())

    def _run_time_tiles(self) -> None:
        """Two jobs, whose tasks are tiles. A trapezoid is wide enough that the triangles on its sides do not meet."""
        function, job, tiling = self.function, self.job, self.tiling
        for field in "phase", "frame", "odd_frame", "iterations":
            tiling[field] = job[field]
        for field in "reach", "width", "height", "strip", "skew":
            tiling[field] = self.request[field]
        threads, tiling["planes"] = job["threads"], self._phase(self.zero)["tasks"].truncated_quotient(tiling["height"])
        most = tiling["planes"].truncated_quotient(2 * tiling["reach"] * tiling["iterations"])
        tiling["tiles"] = _least(most, (threads > 1).select(threads * _TIME_TILES_PER_THREAD, 1))
        self.tiles["function"] = function.value(f"ptrtoint {PHASE_TYPE}* @time_tile to i64", INDEX)
        job["phase"], job["frame"], job["chunk"], job["iterations"] = self.tiles.address, tiling.address, 1, 1
        for is_between in 0, 1:
            tiling["is_between"], self.tiles["tasks"] = is_between, tiling["tiles"] - is_between
            job["threads"] = _least(threads, self.tiles["tasks"])
            call(function, "run_job", job.address)
        job["frame"], job["iterations"] = tiling["frame"], tiling["iterations"]

    def _launch(self, phase: Record, share: Register) -> None:
        function, job = self.function, self.job
        self._fill(self.frame, phase)
        job["phase"], job["chunk"], job["status"] = phase.address, phase["chunk"], 0
        job["can_cancel"] = phase["can_cancel"] & self.request["can_cancel"]
        with function.when(job["iterations"] > 1):
            job["chunk"] = phase["tile"]
            self._swap_slots()
            self._fill(self.odd_frame, phase)
            self._swap_slots()
        worthwhile = (phase["nanoseconds"] * job["iterations"]).truncated_quotient(share)
        job["threads"] = _least(_least(self.request["threads"], phase["tasks"]), worthwhile)
        account = Record(Account._fields, self.request["counters"] + phase["account"])
        job["account"] = account.address
        is_tiled_in_time = self.request["reach"].differs(0) & (job["iterations"] > 1)
        function.either(is_tiled_in_time, self._run_time_tiles, lambda: call(function, "run_job", job.address))

        time, status = now(function), job["status"]
        account["launches"] += phase["launches"] * job["iterations"]
        account["nanoseconds"] += time - self.clock.get()
        account["status"] |= status
        self.clock.set(time)
        self.status.set(self.status.get() | status)
        self.halted.set(status & (phase["errors"] | self.request["exit_bit"]) | job["cancelled"])
