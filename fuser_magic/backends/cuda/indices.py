"""Range and divisibility analysis: what a kernel's sizes prove about indices and guards."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from fuser_magic.backends.lanes import in_lane, lane_slope
from fuser_magic.loops.ir import Kernel, indices_of
from fuser_magic.symbolic import ONE, ZERO, Atom, Compound, Index, Indicator, Variable, maximum, minimum


def is_multiple(index: Index, factor: int) -> bool:
    """Whether the index is a multiple of `factor` for any value of the counters, at the kernel's current sizes."""
    return all(
        math.prod((atom.index.value for atom in monomial if not atom.variables), start=scale) % factor == 0
        for monomial, scale in index.terms.items()
    )


def without_lanes_if_alike(guard: Index) -> Index:
    """A guard that changes only between whole vectors needs testing in just one lane."""
    first, step = in_lane(guard, 0), lane_slope(guard)
    is_alike = step in (ONE, ZERO - 1) and is_multiple(first - int(step == 1), guard.lanes)
    return first if is_alike else guard


def with_sizes(index: Index, sizes: Mapping[Atom, Index]) -> Index:
    def rebuilt(atom: Atom) -> Index:
        if not isinstance(atom, Compound) or sizes.keys().isdisjoint(atom.index.atoms()):
            return sizes.get(atom, atom.index)
        left, right = with_sizes(atom.left, sizes), with_sizes(atom.right, sizes)
        return left // right if atom.operator == "//" else (minimum if atom.operator == "min" else maximum)(left, right)

    return Index.of(index.fold(rebuilt))


def needs_wide_indices(kernel: Kernel) -> bool:
    """Whether any step in working out an index could pass 32 bits, masked lanes included."""
    indices: Iterable[Index] = {index for statement in kernel.statements() for index in indices_of(statement)}
    parts = (part for index in indices for part in (index, *_operands_within(index)))
    return max(map(_magnitude, parts), default=0) >= 1 << 31 or any(size.value >= 1 << 31 for size in kernel.sizes())


def _operands_within(index: Index) -> Iterable[Index]:
    return (side for atom in index.atoms() if isinstance(atom, Compound) for side in (atom.left, atom.right))


def _magnitude(index: Index) -> int:
    """No partial sum passes the total of the added terms, or that of the subtracted ones."""
    added = subtracted = 0
    for monomial, scale in index.terms.items():
        size = math.prod(map(_atom_magnitude, monomial), start=abs(scale))
        has_either_sign = any(atom.bounds[0] < 0 for atom in monomial)
        added += size * (scale > 0 or has_either_sign)
        subtracted += size * (scale < 0 or has_either_sign)
    return max(added, subtracted)


def _atom_magnitude(atom: Atom) -> int:
    if not atom.variables:
        return abs(atom.index.value)
    if isinstance(atom, Variable):
        return atom.extent.value
    assert isinstance(atom, Compound)
    if isinstance(atom, Indicator):
        return 1
    left, right = _magnitude(atom.left), _magnitude(atom.right)
    return left // (1 if atom.right.variables else atom.right.value) + 1 if atom.operator == "//" else max(left, right)
