"""Takes interleaved data apart in registers, and puts it together again: RGB, complex numbers and transposes."""

from __future__ import annotations

from collections.abc import Sequence

from fuser_magic.backends.cpu.builder import Value

MOST_WAYS_AT_ONCE = 4  # LLVM knows one wide shuffle of so many ways, and makes NEON's structured loads of it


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


def recut(parts: Sequence[Value], lanes: int) -> list[Value]:
    """The same lanes in the same order, in vectors of another length."""
    have = parts[0].lanes
    if lanes % have == 0:
        return [concatenate(parts[start : start + lanes // have]) for start in range(0, len(parts), lanes // have)]
    wholes = parts if have % lanes == 0 else [concatenate(parts)]
    return [whole.shuffle(range(start, start + lanes)) for whole in wholes for start in range(0, whole.lanes, lanes)]


def deinterleave(parts: Sequence[Value], ways: int) -> list[Value]:
    """Every `ways`th lane of the parts laid end to end, from each start."""
    lanes = len(parts) * parts[0].lanes // ways
    if ways % 2 or len(parts) == 1:
        data = concatenate(parts)
        return [data.shuffle(range(start, data.lanes, ways)) for start in range(ways)] if ways > 1 else [data]
    # Halving takes n log n shuffles of two registers, where picking directly would take n squared.
    rows = recut(parts, lanes)
    evens, odds = (
        deinterleave([_pick(a, b, range(start, 2 * lanes, 2)) for a, b in zip(rows[::2], rows[1::2])], ways // 2)
        for start in (0, 1)
    )
    return [column for pair in zip(evens, odds) for column in pair]


def interleave(columns: Sequence[Value]) -> list[Value]:
    """The reverse, as one or more parts."""
    ways, lanes = len(columns), columns[0].lanes
    if ways % 2:
        view_map = [way * lanes + lane for lane in range(lanes) for way in range(ways)]
        return [concatenate(columns).shuffle(view_map)] if ways > 1 else [columns[0]]
    evens, odds = (recut(interleave(columns[start::2]), lanes) for start in (0, 1))
    zipped = [side * lanes + lane for lane in range(lanes) for side in (0, 1)]
    return [_pick(a, b, half) for a, b in zip(evens, odds) for half in (zipped[:lanes], zipped[lanes:])]


def _pick(first: Value, second: Value, view_map: Sequence[int]) -> Value:
    """The fence costs nothing to run. Without it, LLVM searches a whole tree of shuffles for a shorter one."""
    picked = first.shuffle(view_map, second)
    if picked.dtype.itemsize < 4:
        return picked
    return picked.view(f"f{picked.dtype.itemsize}").intrinsic("arithmetic.fence").view(picked.dtype)
