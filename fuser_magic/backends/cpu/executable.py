"""Runs a program on the CPU. A warm run packs one request and makes one native call."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from fuser_magic.backends.cpu.arguments import status_bit
from fuser_magic.backends.cpu.launch_table import LaunchTable
from fuser_magic.backends.cpu.native.pool import MOST_THREADS
from fuser_magic.backends.cpu.native.records import ACCOUNT_WORDS, STATUS_BITS, Account, Request
from fuser_magic.backends.cpu.tasks import threaded_copy
from fuser_magic.backends.cpu.threads import default_threads
from fuser_magic.backends.cpu.time_tiling import UNTILED, time_tiling
from fuser_magic.graph.nodes import Input, Node, Scalar
from fuser_magic.loops.ir import NON_FINITE, Fault
from fuser_magic.program.kernels import Placement, PlannedKernel, Reach, Repeated, Variant, numbered, swapped
from fuser_magic.runtime.c_api import word_format

Counters: TypeAlias = "ctypes.Array[ctypes.c_int64]"

_FIELDS = len(Account._fields)
_LAUNCHES, _STATUS = map(Account._fields.index, ("launches", "status"))
_FEWEST_ITERATIONS_IN_TILES = 8
_FEWEST_ITERATIONS_IN_A_CALL = 128  # which hides the cost of copying the inputs
_LONGEST_CALL = 500_000_000  # nanoseconds
_NO_ARENA = np.empty(0, np.uint8)


_REPETITION = struct.Struct(f"<{4 + len(UNTILED)}Q").pack  # the last fields of a `Request`
_ONCE = _REPETITION(True, 1, False, *UNTILED, 0)


class CpuExecutable:
    def __init__(
        self, scalars: Sequence[Scalar], kernels: Sequence[PlannedKernel], placements: Mapping[Node, Placement]
    ) -> None:
        self.kernels, self._scalars, self._placements = kernels, scalars, numbered(placements)
        words = "".join(word_format(scalar.dtype) for scalar in scalars)
        self._pack = struct.Struct(f"<{Request._fields.index('can_cancel')}Q{len(_ONCE)}s{words}").pack
        self.new_counters: Callable[[], Counters] = ctypes.c_int64 * (ACCOUNT_WORDS * len(kernels))
        self._threads = min(default_threads(), MOST_THREADS)
        self._table: LaunchTable | None = None

    def load(self, quickly: bool = False) -> None:
        variants = self._table.variants if self._table else [planned.first_variant for planned in self.kernels]
        self._table = LaunchTable(variants, self._scalars, self._placements, quickly)

    def _current_table(self) -> LaunchTable:
        return self._table or self._table_of([planned.first_variant for planned in self.kernels])

    def _table_of(self, variants: Sequence[Variant]) -> LaunchTable:
        table = self._table
        if table is None or table.variants != variants:
            table = self._table = LaunchTable(variants, self._scalars, self._placements)
        return table

    def read(self, counters: Counters) -> list[tuple[int, float]]:
        accounts = (Account(*counters[start : start + _FIELDS]) for start in range(0, len(counters), ACCOUNT_WORDS))
        return [(account.launches, account.nanoseconds * 1e-9) for account in accounts]

    def run(
        self,
        arrays: tuple[Any, ...],
        scalars: tuple[Any, ...],
        counters: Counters,
        threads: int | None = None,
        quiet: bool = False,
    ) -> Sequence[Fault]:
        table = self._table or self._current_table()
        status = self._drive(table, arrays, scalars, counters, threads, 0 if quiet else NON_FINITE, _ONCE)
        if not status:
            return ()
        statuses, faults = _take_faults(table, counters, quiet, 1)
        if quiet or not status & NON_FINITE:
            return faults
        self._switch_variants(table, statuses, counters, arrays)
        return self.run(arrays, scalars, counters, threads)

    def repeat(
        self,
        arrays: tuple[Any, ...],
        scalars: tuple[Any, ...],
        counters: Counters,
        threads: int | None,
        quiet: bool,
        iterations: int,
        swaps: Sequence[tuple[int, int]] = (),
        is_interchanged: bool = False,
        keeps_previous: bool = True,
        reach: Reach | None = None,
    ) -> Repeated:
        table, launched, iterations = self._current_table(), counters[_LAUNCHES], self._most_iterations(iterations)
        slots = [table.first_array_slot + position for pair in swaps for position in pair]
        in_tiles = iterations >= _FEWEST_ITERATIONS_IN_TILES and is_interchanged
        threads = threads or self._threads
        tiling = time_tiling(self.kernels[0], reach, threads) if reach else UNTILED
        may_start_again = (in_tiles or tiling.reach) and not quiet and self.kernels[0].can_rerun
        saved = {source: threaded_copy(arrays[source], threads) for source, _ in swaps if may_start_again}
        exit_bit = 0 if quiet else NON_FINITE
        repetition, words = (
            _REPETITION(False, max(iterations, 0), in_tiles, *tiling, len(slots)),
            struct.pack(f"<{len(slots)}Q", *slots),
        )
        status = self._drive(table, arrays, scalars, counters, threads, exit_bit, repetition, words)
        statuses, faults = _take_faults(table, counters, quiet, iterations) if status else ([], [])
        if quiet or not status & NON_FINITE:
            return Repeated(faults, counters[_LAUNCHES] - launched)
        self._switch_variants(table, statuses, counters, arrays)
        if may_start_again:  # tiles may be many iterations ahead, so all start again
            counters[_LAUNCHES] = launched
            for source, first in saved.items():
                arrays[source][...] = first
        done = counters[_LAUNCHES] - launched
        arrays = swapped(arrays, swaps if done % 2 else ())
        order = is_interchanged, keeps_previous, reach
        later = self.repeat(arrays, scalars, counters, threads, quiet, iterations - done, swaps, *order)
        faults += [fault._replace(iteration=done + fault.iteration) for fault in later.faults]
        return Repeated(faults, done + later.iterations)

    def _most_iterations(self, iterations: int) -> int:
        """Guards are checked between calls, so a flag that another thread sets still ends the loop soon."""
        most = max(_FEWEST_ITERATIONS_IN_A_CALL, _LONGEST_CALL // max(self._current_table().nanoseconds, 1))
        return min(iterations, most + (iterations - most) % 2)  # double buffering has planned for this parity

    def _switch_variants(
        self, table: LaunchTable, statuses: Sequence[int], counters: Counters, arrays: Sequence[Any]
    ) -> None:
        """Checks more closely, from the kernel that met a non-finite value on. The iteration can safely be rerun."""
        first = next(position for position, status in enumerate(statuses) if status & NON_FINITE)
        for position in range(first + 1):
            counters[position * ACCOUNT_WORDS + _LAUNCHES] -= 1
        inputs = {array for node, (array, _) in self._placements.items() if isinstance(node, Input)}
        blames_data = table.variants[first] is self.kernels[first].fast and any(_has_nan(arrays[n]) for n in inputs)
        later = (
            planned.tolerant if blames_data and variant is planned.fast else planned.checked
            for planned, variant in zip(self.kernels[first:], table.variants[first:])
        )
        self._table_of([*table.variants[:first], *later])

    def _drive(
        self,
        table: LaunchTable,
        arrays: tuple[Any, ...],
        scalars: tuple[Any, ...],
        counters: Counters,
        threads: int | None,
        exit_bit: int,
        repetition: bytes,
        swapped_slots: bytes = b"",
    ) -> int:
        count = len(arrays)
        if type(arrays) is not tuple or count < table.array_count:  # the driver reads the tuple's memory
            raise TypeError(f"a tuple of {table.array_count} arrays is needed")
        threads = self._threads if threads is None else max(1, min(threads, MOST_THREADS))
        arena, sums = table.new_arena(threads) if table.needs_arena else _NO_ARENA, ctypes.addressof(counters)
        request = self._pack(table.address, id(arrays), count, id(arena), sums, threads, exit_bit, repetition, *scalars)
        return table.drive(request + swapped_slots)


def _has_nan(array: Any) -> bool:
    with np.errstate(all="ignore"):
        return array.dtype.kind in "fc" and bool(np.isnan(np.asarray(array).max(initial=0)))


def _take_faults(table: LaunchTable, counters: Counters, quiet: bool, iterations: int) -> tuple[list[int], list[Fault]]:
    """Each kernel's status, and the faults that those stand for. It clears them for the next call."""
    statuses, faults = counters[_STATUS::ACCOUNT_WORDS], []
    for position, (variant, status) in enumerate(zip(table.variants, statuses)):
        if not status:
            continue
        bits = position * ACCOUNT_WORDS + _FIELDS
        for number, fault in enumerate(variant.kernel.faults):
            if (bit := status & status_bit(number)) and (not quiet or fault.kind == "error"):
                faults.append(fault._replace(iteration=iterations - counters[bits + bit.bit_length() - 1]))
        counters[position * ACCOUNT_WORDS + _STATUS] = 0
        counters[bits : bits + STATUS_BITS] = [0] * STATUS_BITS
    return statuses, faults
