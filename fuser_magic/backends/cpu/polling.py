"""Interrupt polls inside a long task, such as the single task of a schedule with no threaded axis.

The task's long loops call the pool periodically, and the phase returns at once if its job is cancelled.
"""

from __future__ import annotations

from fuser_magic.backends.cpu.builder import INDEX, Register
from fuser_magic.backends.cpu.estimate import nanoseconds_of
from fuser_magic.backends.cpu.pointers import Pointer
from fuser_magic.loops import ir

# In nanoseconds.
_LONG_TASK, _LONG_LOOP, _LONG_ITERATION = 20_000_000, 2_000_000, 10_000
_SHORT_ITERATIONS_PER_POLL = 1024


def polled_loops(phase: ir.Phase, vector_bytes: int) -> dict[ir.Loop, int]:
    """For each loop that polls, the iterations from one poll to the next: a power of two."""

    def time_of(block: ir.Block) -> int:
        return nanoseconds_of(block, 1, vector_bytes)

    if time_of(phase.body) < _LONG_TASK:
        return {}
    loops = (each for each in ir.walk(phase.body) if isinstance(each, ir.Loop) and time_of([each]) > _LONG_LOOP)
    return {loop: 1 if time_of(loop.body) > _LONG_ITERATION else _SHORT_ITERATIONS_PER_POLL for loop in loops}


def polling_key(kernel: ir.Kernel, vector_bytes: int) -> str:
    """Sizes decide which loops poll, and a kernel's own key leaves sizes out."""
    found = [polled_loops(phase, vector_bytes) for phase in kernel.phases]
    if not any(found):
        return ""
    loops = [[each for each in ir.walk(phase.body) if isinstance(each, ir.Loop)] for phase in kernel.phases]
    return str([periods.get(loop) for periods, own in zip(found, loops) for loop in own])


def poll(counter: Register, period: int) -> None:
    function = counter.function
    with function.when((counter & (period - 1)).equals(0), rare=period > 1):
        record = function.parameter("poll")
        callee = function.assign(f"inttoptr {Pointer.at(record).load()} to i64 (i64)*")
        with function.when(function.value(f"call i64 {callee}({record})", INDEX).differs(0), rare=True):
            function.emit("ret i64 0")
            function.start_block(function.fresh("unreachable"))
