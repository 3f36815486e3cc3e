"""The thread pool, as LLVM IR.

Each thread has a seat, with an equal share of a job's tasks, and helps with the other shares when its own is done.
So a thread keeps to the same memory from job to job, and nobody waits for one that is slow to wake.
"""

from __future__ import annotations

import numpy as np

from fuser_magic.backends.cpu.builder import INDEX, Function, Module, Operand, Value
from fuser_magic.backends.cpu.native.records import PhaseRecord, Record
from fuser_magic.backends.cpu.native.system import (
    GIVE_WAY,
    atomic,
    atomic_load,
    call,
    now,
    pause,
    replace_if,
    run_signal_handlers,
)
from fuser_magic.backends.cpu.pointers import Pointer
from fuser_magic.runtime.interrupts import Interrupts

MOST_THREADS = 256

JOB = (
    *("step", "chunk", "iterations", "frame", "odd_frame", "workspaces", "workspace_bytes", "worker_slots", "threads"),
    *("status", "can_cancel", "cancelled", "has_raised", "interrupts", "thread_state", "next_signal_check"),
)
POLL = ("function", "job", "number")  # a kernel calls the first word with the address of the three
WORKER_SLOT = ("next", "stop", "state", "job", "alarm_clock", "number")
WORKER_SLOT_BYTES = 128  # two cache lines, which processors fetch together
_POOL = ("busy", "helpers", "locked")  # it takes the room of one seat, and the seats follow it
POOL_BYTES = WORKER_SLOT_BYTES * (1 + MOST_THREADS)

_IDLE, _ASLEEP, _INVITED, _WORKING = range(4)
_SPIN = 100_000  # nanoseconds that a thread waits before it sleeps
_SPIN_GREEDILY = 3_000  # the first part of that, in which it does not offer its core to others
_NAP = 20  # microseconds
_BETWEEN_SIGNAL_CHECKS = 40_000_000


def define_pool(module: Module) -> None:
    """Defines `run_job(job)`, for a job whose `slots` is one seat of its own, and whose `threads` is a wish."""
    module.globals["pool"] = f"@pool = global [{POOL_BYTES} x i8] zeroinitializer, align {WORKER_SLOT_BYTES}"
    module.globals.update(dict.fromkeys(("work", "spawn", "run_job", "check_signals", "poll_job"), ""))
    for symbol, parameters, define in (
        ("check_signals", "i64 %job", _check_signals),
        ("poll_job", "i64 %poll", _poll_job),
        ("work", "i64 %job, i64 %number", _work),
        ("serve", "i64 %slot", _serve),
        ("spawn", "i64 %wanted", _spawn),
        ("run_job", "i64 %job", _run_job),
    ):
        function = module.function(f"internal i64 @{symbol}({parameters})")
        result = define(function)
        function.emit(f"ret {'i64 0' if result is None else result}")


def _pool(function: Function) -> Record:
    return Record(_POOL, function.value(f"ptrtoint [{POOL_BYTES} x i8]* @pool to i64", INDEX))


def _slot(slots: Value, number: Operand) -> Record:
    return Record(WORKER_SLOT, slots + number * WORKER_SLOT_BYTES)


def _check_signals(function: Function) -> None:
    """A write in place, and a turn of a loop, are finished whatever a handler raises."""
    job, time = Record(JOB, function.parameter("job")), now(function)
    with function.when(job["has_raised"].equals(0) & (time > job["next_signal_check"])):
        with function.when(job["next_signal_check"].differs(0)):
            may_cancel = Record(Interrupts._fields, job["interrupts"]).pointer("may_cancel")
            job["has_raised"] = run_signal_handlers(job["thread_state"], may_cancel, job["can_cancel"]).convert(INDEX)
            atomic("or", job.pointer("cancelled"), job["has_raised"] & job["can_cancel"])
        job["next_signal_check"] = time + _BETWEEN_SIGNAL_CHECKS


def _poll_job(function: Function) -> Value:
    """Called between tasks, and inside long ones, with the address of a `POLL`. Says whether to abandon the job."""
    poll = Record(POLL, function.parameter("poll"))
    job = Record(JOB, poll["job"])
    with function.when(poll["number"].equals(0) & job["thread_state"].differs(0)):
        call(function, "check_signals", job.address)
    return atomic_load(job.pointer("cancelled"))


def _work(function: Function) -> None:
    job, number = Record(JOB, function.parameter("job")), function.parameter("number")
    step, threads = Record(PhaseRecord._fields, job["step"]), job["threads"]
    phase = function.assign(f"inttoptr {step['function']} to i64 (i64, i64, i64, i64, i64)*")
    poll = Record(POLL, Pointer.on_stack(function, INDEX, len(POLL)).address)
    poll["function"] = function.value("ptrtoint i64 (i64)* @poll_job to i64", INDEX)
    poll["job"], poll["number"] = job.address, number
    workspace, chunk = job["workspaces"] + number * job["workspace_bytes"], job["chunk"]
    begin, status = function.variable(number), function.variable(number.like(0))
    with function.count(number, number + threads) as share:
        slot = _slot(job["worker_slots"], (share < threads).select(share, share - threads))

        def has_taken_tasks() -> Value:
            begin.set(atomic("add", slot.pointer("next"), chunk))
            return (begin.get() < slot["stop"]) & atomic_load(job.pointer("cancelled")).equals(0)

        with function.loop_while(has_taken_tasks):
            first = begin.get()
            end = (first + chunk < slot["stop"]).select(first + chunk, slot["stop"])
            with function.count(number.like(0), job["iterations"]) as iteration:
                frame = (iteration & 1).equals(0).select(job["frame"], job["odd_frame"])
                arguments = f"{frame}, {first}, {end}, {workspace}, {poll.address}"
                status.set(function.value(f"call i64 {phase}({arguments})", INDEX) | status.get())
            call(function, "poll_job", poll.address)
    with function.when(status.get().differs(0)):
        atomic("or", job.pointer("status"), status.get())


def _serve(function: Function) -> None:
    """The life of a helper thread."""
    slot = Record(WORKER_SLOT, function.parameter("slot"))
    state = slot.pointer("state")
    with function.loop_while(lambda: function.constant(1, bool)):
        bedtime = now(function) + _SPIN
        with function.loop_while(lambda: atomic_load(state).equals(_IDLE) & (now(function) < bedtime)):
            is_early = now(function) < bedtime - (_SPIN - _SPIN_GREEDILY)
            function.either(is_early, lambda: pause(function), lambda: call(function, GIVE_WAY))
        with function.when(now(function) >= bedtime), function.when(replace_if(state, _IDLE, _ASLEEP)):
            call(function, "PyThread_acquire_lock_timed", slot["alarm_clock"], -1, 0)
        with function.when(replace_if(state, _INVITED, _WORKING)):
            call(function, "work", slot["job"], slot["number"])
            atomic("xchg", state, _IDLE)


def _held_lock(function: Function) -> Value:
    """A lock that puts the next thread to want it to sleep, or zero."""
    lock = call(function, "PyThread_allocate_lock")
    with function.when(lock.differs(0)):
        call(function, "PyThread_acquire_lock_timed", lock, 0, 0)
    return lock


def _spawn(function: Function) -> None:
    """Starts helpers until there are as many as wanted, or the system refuses."""
    pool = _pool(function)
    serve = function.value("ptrtoint i64 (i64)* @serve to i64", INDEX)
    with function.count(pool["helpers"], function.parameter("wanted")):
        slot = _slot(pool.address + WORKER_SLOT_BYTES, pool["helpers"] + 1)
        slot["number"] = pool["helpers"] + 1
        with function.when(slot["alarm_clock"].equals(0)):
            slot["alarm_clock"] = _held_lock(function)
        with function.when(pool["locked"].equals(0)):
            pool["locked"] = _held_lock(function)
        with function.when(slot["alarm_clock"].differs(0) & pool["locked"].differs(0)):
            thread = call(function, "PyThread_start_new_thread", serve, slot.address)
            pool["helpers"] += thread.convert(np.int32).differs(-1).convert(INDEX)


def _run_job(function: Function) -> None:
    job, pool = Record(JOB, function.parameter("job")), _pool(function)
    own_slot, wanted, has_pool = job["worker_slots"], job["threads"], function.variable(function.constant(0, bool))
    job["threads"] = 1
    with function.when(wanted > 1), function.when(replace_if(pool.pointer("busy"), 0, 1)):
        has_pool.set(function.constant(1, bool))
        call(function, "spawn", wanted - 1)
        job["threads"] = (pool["helpers"] < wanted).select(pool["helpers"] + 1, wanted)
        job["worker_slots"] = pool.address + WORKER_SLOT_BYTES
    slots, threads, tasks = job["worker_slots"], job["threads"], Record(PhaseRecord._fields, job["step"])["tasks"]
    with function.count(threads.like(0), threads) as number:
        slot = _slot(slots, number)
        slot["next"] = (tasks * number).truncated_quotient(threads)
        slot["stop"] = (tasks * (number + 1)).truncated_quotient(threads)
        slot["job"] = job.address
    with function.count(threads.like(1), threads) as number:
        slot = _slot(slots, number)
        with function.when(atomic("xchg", slot.pointer("state"), _INVITED).equals(_ASLEEP)):
            call(function, "PyThread_release_lock", slot["alarm_clock"])
    call(function, "work", job.address, 0)
    with function.count(threads.like(1), threads) as number:
        _join(_slot(slots, number), pool)
    with function.when(has_pool.get()):
        job["worker_slots"] = own_slot
        atomic("xchg", pool.pointer("busy"), 0)


def _join(slot: Record, pool: Record) -> None:
    """Withdraws the invitation, or waits for the helper's last chunk: asleep in the end, in case it needs our core."""
    function, state = slot.address.function, slot.pointer("state")
    replace_if(state, _INVITED, _IDLE)
    patience = now(function) + _SPIN
    with function.loop_while(lambda: atomic_load(state).equals(_WORKING)):
        pause(function)
        with function.when(now(function) > patience):
            call(function, "PyThread_acquire_lock_timed", pool["locked"], _NAP, 0)
