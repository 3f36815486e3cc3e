"""Runs any native function over a range of tasks, on the driver's threads, while the caller keeps the GIL.

The function is a phase: `(frame, first, end, workspace, poll) -> status`. Its frame is one word, the `argument`.
"""

from __future__ import annotations

import struct
from array import array
from typing import Any

import numpy as np

from fuser_magic.backends.cpu.machine_code import driver, driver_symbols
from fuser_magic.backends.cpu.native.block_copy import BLOCK_BYTES
from fuser_magic.backends.cpu.native.pool import MOST_THREADS
from fuser_magic.backends.cpu.native.records import ACCOUNT_WORDS, WORD, ZERO_SLOT, PhaseRecord, Request, TableHeader
from fuser_magic.runtime.interrupts import FLAGS_ADDRESS

PHASE_PARAMETERS = "i64 %frame, i64 %first, i64 %end, i64 %workspace, i64 %poll"
NO_ARENA = np.empty(0, np.uint8)
_LONG = 1 << 40  # nanoseconds, so that the driver finds every thread worthwhile


def table_of(function: Any, tasks: Any, argument: Any, interrupts: Any) -> list[Any]:
    """The words of a launch table. The operands are ints, or registers of generated code."""
    header = TableHeader(
        steps=1, scalars=0, longest_frame=1, nanoseconds=0, interrupts=interrupts, workspaces=0, workspace_bytes=0
    )
    given = {"function": function, "tasks": tasks, "nanoseconds": _LONG, "frame": len(PhaseRecord._fields) * WORD}
    ones = dict.fromkeys(("chunk", "tile", "tile_iterations", "frame_words"), 1)
    return [*header, *({**ones, **given}.get(field, 0) for field in PhaseRecord._fields), ZERO_SLOT, argument]


def request_of(table: Any, arena: Any, counters: Any, threads: Any) -> list[Any]:
    given = {"table": table, "arena": arena, "counters": counters, "threads": threads, "iterations": 1, "depth": 1}
    return [given.get(field, 0) for field in Request._fields]


def run_tasks(function: int, tasks: int, argument: int, threads: int) -> None:
    table, counters = array("q", table_of(function, tasks, argument, FLAGS_ADDRESS)), array("q", [0] * ACCOUNT_WORDS)
    request = request_of(table.buffer_info()[0], id(NO_ARENA), counters.buffer_info()[0], min(threads, MOST_THREADS))
    driver()(struct.pack(f"<{len(request)}q", *request))


def threaded_copy(source: Any, threads: int) -> Any:
    """As `source.copy(order="K")`."""
    if not (source.nbytes > BLOCK_BYTES and source.flags.forc and (symbols := driver_symbols())):
        return source.copy(order="K")
    target = np.empty_like(source)
    copy = array("Q", [target.ctypes.data, source.ctypes.data, source.nbytes])
    run_tasks(symbols["copy_blocks"], -(-source.nbytes // BLOCK_BYTES), copy.buffer_info()[0], threads)
    return target
