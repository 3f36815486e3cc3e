"""Takes interleaved data apart in registers, and puts it together again: RGB, complex numbers and transposes."""

from __future__ import annotations

from collections.abc import Sequence

from fuser_magic.cpu.builder import Value


def concatenate(parts: Sequence[Value]) -> Value:
    if len(parts) == 1:
        return parts[0]
    half = 1 << (len(parts) - 1).bit_length() - 1
    first, second = concatenate(parts[:half]), concatenate(parts[half:])
    return first.shuffle(range(first.lanes + second.lanes), padded(second, first.lanes))


def padded(value: Value, lanes: int) -> Value:
    """The added lanes are undefined."""
    if value.lanes >= lanes:
        return value
    nothing = Value(value.function, "undef", value.dtype, value.lanes)
    return value.shuffle([min(lane, value.lanes) for lane in range(lanes)], nothing)


def deinterleave(data: Value, ways: int) -> list[Value]:
    """Every `ways`th lane, from each start."""
    if ways == 1:
        return [data]
    if ways <= 4 or ways % 2:  # the form that LLVM knows, and turns into NEON's structured loads
        return [data.shuffle(range(start, data.lanes, ways)) for start in range(ways)]
    # Halving takes n log n shuffles of two registers, where picking directly would take n squared.
    evens, odds = (deinterleave(half, ways // 2) for half in deinterleave(data, 2))
    return [column for pair in zip(evens, odds) for column in pair]


def interleave(columns: Sequence[Value]) -> Value:
    ways, lanes = len(columns), columns[0].lanes
    if ways > 4 and ways % 2 == 0:
        return interleave([interleave(columns[0::2]), interleave(columns[1::2])])
    return concatenate(columns).shuffle([way * lanes + lane for lane in range(lanes) for way in range(ways)])
