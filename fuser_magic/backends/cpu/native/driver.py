"""`drive(request) -> status` as LLVM IR: launches every step of a program, in one call from Python.

It is entered with the GIL, and lets go of it unless the work is over sooner than that would be.
"""

from __future__ import annotations

from fuser_magic.backends.cpu.builder import INDEX, Function, Module, Operand, Value
from fuser_magic.backends.cpu.native.pool import JOB, WORKER_SLOT, define_pool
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
from fuser_magic.backends.cpu.pointers import Pointer
from fuser_magic.backends.cpu.target import Target
from fuser_magic.runtime.interrupts import Interrupts

_LONGEST_ROUND = 30_000_000  # nanoseconds
_TINY = 5_000  # nanoseconds
# The least work that is worth a thread: if it may be asleep, and if it is still spinning from the turn before.
_SHARE, _SHARE_IN_LOOP = 12_000, 2_000


def driver_source(target: Target) -> str:
    module = Module(target)
    define_pool(module)
    _Driver(module.function("i64 @drive(i64 %request)")).define()
    return str(module)


def _data_of(array: Value) -> Value:
    """An ndarray's first field is its data pointer."""
    return Pointer.at(array + object.__basicsize__).load()


def _least(a: Value, b: Operand) -> Value:
    return (a < b).select(a, b)


def _iterations_in_round(iterations: Value, nanoseconds: Value) -> Value:
    """How many iterations all tiles can take in `_LONGEST_ROUND`, if so many took so long. A loop stops only then."""
    return (iterations * _LONGEST_ROUND).truncated_quotient(nanoseconds + 1) + 1


class _Driver:
    def __init__(self, function: Function) -> None:
        self.function, self.zero = function, function.constant(0, INDEX)
        self.request = Record(Request._fields, function.parameter("request"))
        self.plan = Record(TableHeader._fields, self.request["plan"])
        self.job = Record(JOB, Pointer.on_stack(function, INDEX, len(JOB)).address)
        self.slots = self._words(self.plan["scalars"] + self.request["array_count"] + FIRST_SCALAR_SLOT)
        self.frame, self.odd_frame = (self._words(self.plan["longest_frame"]) for _ in range(2))
        self.status, self.halted = function.variable(self.zero), function.variable(self.zero)
        self.clock = function.variable(now(function))

    def _words(self, count: Value) -> Pointer:
        return Pointer(self.function, self.function.assign(f"alloca i64, {count}"), INDEX)

    def define(self) -> None:
        function, job, iterations = self.function, self.job, self.request["iterations"]
        self._fill_slots()
        job["frame"], job["odd_frame"] = self.frame.address, self.odd_frame.address
        job["worker_slots"] = Pointer.on_stack(function, INDEX, len(WORKER_SLOT)).address
        job["workspaces"] = (self.slots + ARENA_SLOT).load() + self.plan["workspaces"]
        job["workspace_bytes"] = self.plan["workspace_bytes"]
        job["interrupts"] = self.plan["interrupts"]
        job["cancelled"] = job["has_raised"] = job["thread_state"] = job["next_signal_check"] = 0
        with function.when((self.plan["nanoseconds"] > _TINY) | (iterations > 1)):
            job["thread_state"] = call(function, "PyEval_SaveThread")

        iteration, interrupts = function.variable(self.zero), Record(Interrupts._fields, self.plan["interrupts"])
        in_round = function.variable(_iterations_in_round(self.zero.like(1), self.plan["nanoseconds"]))
        with function.loop_while(lambda: (iteration.get() < iterations) & self.halted.get().equals(0)):
            share = (iteration.get() > 0).select(self.zero.like(_SHARE_IN_LOOP), _SHARE)
            at_once = _least(
                _least(iterations - iteration.get(), self._step(self.zero)["tile_iterations"]), in_round.get()
            )
            started = self.clock.get()
            job["iterations"] = self.request["in_tiles"].differs(0).select(at_once, 1)
            with function.count(self.zero, self.plan["steps"]) as number, function.when(self.halted.get().equals(0)):
                self._launch(self._step(number), share)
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
        with function.count(self.zero, self.plan["scalars"]) as number:
            (scalars + number).store((self.request.end + number).load())
        arrays, items = scalars + self.plan["scalars"], Pointer.at(self.request["arrays"] + tuple.__basicsize__)
        with function.count(self.zero, self.request["array_count"]) as number:
            (arrays + number).store(_data_of((items + number).load()))

    def _swap_slots(self) -> None:
        pairs = self.request.end + self.plan["scalars"]
        with self.function.count(self.zero, self.request["swapped"] >> 1) as number:
            first, second = (self.slots + (pairs + (number * 2 + side)).load() for side in (0, 1))
            held = first.load()
            first.store(second.load())
            second.store(held)

    def _step(self, number: Value) -> Record:
        return Record(PhaseRecord._fields, self.plan.end.address + number * len(PhaseRecord._fields) * WORD)

    def _fill(self, frame: Pointer, step: Record) -> None:
        recipe = Pointer.at(step.address + step["frame"])
        with self.function.count(self.zero, step["frame_words"]) as number:
            entry = recipe + number * 2
            (frame + number).store((self.slots + entry.load()).load() + (entry + 1).load())

    def _launch(self, step: Record, share: Value) -> None:
        function, job = self.function, self.job
        self._fill(self.frame, step)
        job["step"], job["chunk"], job["status"] = step.address, step["chunk"], 0
        job["can_cancel"] = step["can_cancel"] & self.request["can_cancel"]
        with function.when(job["iterations"] > 1):
            job["chunk"] = step["tile"]
            self._swap_slots()
            self._fill(self.odd_frame, step)
            self._swap_slots()
        worthwhile = (step["nanoseconds"] * job["iterations"]).truncated_quotient(share)
        job["threads"] = _least(_least(self.request["threads"], step["tasks"]), worthwhile)
        call(function, "run_job", job.address)

        account, time, status = (
            Record(Account._fields, self.request["counters"] + step["account"]),
            now(function),
            job["status"],
        )
        account["launches"] += step["launches"] * job["iterations"]
        account["nanoseconds"] += time - self.clock.get()
        account["status"] |= status
        self.clock.set(time)
        self.status.set(self.status.get() | status)
        self.halted.set(status & (step["errors"] | self.request["alarm"]) | job["cancelled"])
