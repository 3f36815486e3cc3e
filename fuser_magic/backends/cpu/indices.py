"""Evaluates symbolic indices and masks. An index that is affine in the lane needs only scalar arithmetic."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterable, Iterator
from functools import reduce

import numpy as np

from fuser_magic.backends.cpu.builder import INDEX, Function, Register
from fuser_magic.backends.cpu.math.division import floor_divide
from fuser_magic.backends.lanes import in_lane, lane_slope
from fuser_magic.loops.ir import Mask
from fuser_magic.symbolic import Atom, Compound, Index, Lane, Variable, lanes_of


def fixed_offsets(index: Index) -> list[int] | None:
    """Each lane's distance from the first, if those are all constant and small."""
    relative = index - in_lane(index, 0)
    offsets = [in_lane(relative, lane).constant for lane in range(index.lanes)]
    near = [offset for offset in offsets if offset is not None and abs(offset) < 2 * index.lanes]
    return near if near == offsets else None


def _invariant_part(index: Index, counter: Variable) -> Index:
    """The terms without the counter or the lane, and without the constant."""

    def varies(atom: Atom) -> bool:
        return counter in atom.variables or lanes_of(atom.variables) > 1

    return Index({atoms: scale for atoms, scale in index.terms.items() if atoms and not any(map(varies, atoms))})


class Indices:
    def __init__(self, function: Function) -> None:
        self.function = function
        self._known: dict[Index | Atom | tuple[Mask, str], Register] = {}
        self._depths: dict[Atom, int] = {}  # greater for the counters of inner loops

    def define(self, atom: Atom, value: Register) -> None:
        self._known[atom], self._depths[atom] = value, len(self._known)

    def hoist(self, indices: Iterable[Index], counter: Variable) -> None:
        """Evaluates what a loop does not change. LLVM leaves divisions inside, and products if registers are few."""
        for index in indices:
            self.value(_invariant_part(index, counter))

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Scopes common subexpressions: a value computed in a branch or a loop is not reused after it."""
        outer, self._known = self._known, dict(self._known)
        yield
        self._known = outer

    def value(self, index: Index) -> Register:
        """A vector if the index depends on the lane."""
        if index.constant is not None:
            return self.function.constant(index.constant, INDEX)
        if index not in self._known:
            self._known[index] = self._sum(index)
        return self._known[index]

    def _sum(self, index: Index) -> Register:
        if index.offset:
            return self.value(index - index.offset) + index.offset
        counters = (variable for variable in index.variables if not isinstance(variable, Lane))
        innermost = max(counters, key=self._depths.__getitem__, default=None)
        if innermost and (hoisted := _invariant_part(index, innermost)) in self._known:
            rest = self.value(index - hoisted)
            return self._known[hoisted].splat(rest.lanes) + rest
        # Terms of outer loops come first, so that LLVM can move their sum out of the inner ones.
        products = []
        for monomial, scale in index.ordered_terms():
            factors = sorted(map(self._atom, monomial), key=lambda factor: factor.lanes)
            product = reduce(lambda a, b: a.splat(b.lanes) * b, factors)
            depth = max((self._depths.get(v, 0) for atom in monomial for v in atom.variables), default=-1)
            products.append((product.lanes, depth, product if scale == 1 else product * scale))
        terms = [product for *_, product in sorted(products, key=lambda entry: entry[:2])]
        return reduce(lambda a, b: a.splat(b.lanes) + b, terms)

    def _atom(self, atom: Atom) -> Register:
        if isinstance(atom, Lane):
            return self.function.constants(range(atom.count), INDEX)
        if atom not in self._known:
            assert isinstance(atom, Compound), f"{atom} is not defined here"
            self._known[atom] = self._compound(atom)
        return self._known[atom]

    def _compound(self, atom: Compound) -> Register:
        lanes = atom.index.lanes
        left, right = (self._spread(side, lanes) for side in (atom.left, atom.right))
        if atom.operator != "//":
            return left.intrinsic(f"s{atom.operator}", right)
        if lanes > 1:
            return floor_divide(left, right)
        # For a negative dividend, floor(a / b) = ~(~a / b).
        flip = left.like(0) if atom.left.bounds[0] >= 0 else left >> 63
        return (left ^ flip).view(np.uint64).truncated_quotient(right.view(np.uint64)).view(INDEX) ^ flip

    def _spread(self, index: Index, lanes: int) -> Register:
        constant = index.constant
        return self.value(index).splat(lanes) if constant is None else self.function.constant(constant, INDEX, lanes)

    def holds(self, mask: Mask) -> Register:
        if not mask:
            return self.function.constant(1, bool)
        # Without mask registers, LLVM carries a long vector of bools from block to block one lane at a time.
        key = mask, "" if self.function.target.vector_bytes == 64 else self.function.block
        if key not in self._known:
            lanes = max(guard.lanes for guard in mask)
            self._known[key] = reduce(operator.and_, (self._positive(guard).splat(lanes) for guard in mask))
        return self._known[key]

    def _positive(self, guard: Index) -> Register:
        slope = lane_slope(guard)
        step = None if slope is None else slope.constant
        if not step or (reach := abs(step) * guard.lanes) >= 1 << 15:
            return self.value(guard) > 0
        # Far from zero all lanes agree, so the first is clamped, and the comparison fits narrow integers.
        fills_a_register = min(4, self.function.target.vector_bytes // guard.lanes)
        narrow = np.dtype(f"i{1 << (max(fills_a_register, 1 if reach < 128 else 2).bit_length() - 1)}")
        first = self.value(in_lane(guard, 0)).intrinsic("smin", reach).intrinsic("smax", -reach)
        limits = self.function.constants([-step * lane for lane in range(guard.lanes)], narrow)
        return first.convert(narrow).splat(guard.lanes) > limits

    def holds_in_every_lane(self, mask: Mask) -> Register:
        def throughout(guard: Index) -> Register:
            slope = lane_slope(guard)
            if slope is None or slope.bounds[0] < 0 < slope.bounds[1]:
                return self.holds((guard,)).all()
            return self.value(in_lane(guard, guard.lanes - 1 if slope.bounds[0] < 0 else 0)) > 0

        # Of guards that differ only by a constant, the least decides.
        least = {guard - guard.offset: guard for guard in sorted(mask, key=lambda guard: -guard.offset)}
        return reduce(operator.and_, map(throughout, least.values()))
