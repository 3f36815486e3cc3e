"""A tensor's axes, from those that match its producers to those of its loop nest."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from fuser_magic.domains.axes import (
    IterDomain,
    Kind,
    Merge,
    Parallel,
    Resize,
    Split,
    Transform,
    leaves_after,
    steps_leading_to,
)
from fuser_magic.errors import ScheduleError


@dataclass(frozen=True, eq=False)
class TensorDomain:
    """Immutable: each transform returns a new domain that shares the axes it did not touch."""

    root: tuple[IterDomain, ...]
    logical: tuple[IterDomain, ...]
    loop: tuple[IterDomain, ...]
    frozen: tuple[Transform, ...] = ()  # from root to logical; consumers rely on these, so they never change
    transforms: tuple[Transform, ...] = ()  # from logical to loop
    parallel: Mapping[IterDomain, Parallel] = field(default_factory=dict)

    @staticmethod
    def of(axes: str | Iterable[IterDomain | int]) -> TensorDomain:
        """An untransformed domain, from axes, from extents, or from text such as "[I8, R100]"."""
        if isinstance(axes, str):
            axes = [IterDomain(int(extent), Kind(kind or "I")) for kind, extent in re.findall(r"([IRB]?)(\d+)", axes)]
        root = tuple(axis if isinstance(axis, IterDomain) else IterDomain(axis) for axis in axes)
        return TensorDomain(root, root, root)

    def __repr__(self) -> str:
        return str(list(self.loop))

    @property
    def history(self) -> tuple[Transform, ...]:
        return self.frozen + self.transforms

    @property
    def extents(self) -> list[int]:
        return [axis.extent.value for axis in self.loop]

    @property
    def result(self) -> tuple[IterDomain, ...]:
        """The logical axes that a consumer sees: reductions are gone by then."""
        return tuple(axis for axis in self.logical if not axis.is_reduction)

    def parallel_type(self, axis: IterDomain) -> Parallel:
        return self.parallel.get(axis, Parallel.SERIAL)

    def describe(self, axis: IterDomain) -> str:
        """Such as `I16` or `I16:vector`."""
        return f"{axis}:{self.parallel_type(axis)}".removesuffix(":serial")

    def position(self, axis: int) -> int:
        """A loop axis's place, counted from the front."""
        rank = len(self.loop)
        if not -rank <= _whole_number(axis, "an axis") < rank:
            available = f"its axes are 0 to {rank - 1}" if rank else "it has no axes"
            raise ScheduleError(f"axis {axis} is out of range for {self}: {available}")
        return axis % rank

    def split(self, axis: int, factor: int, inner: bool = True) -> TensorDomain:
        if _whole_number(factor, "a split factor") < 1:
            raise ScheduleError(f"cannot split axis {axis} of {self} by {factor}: a factor must be at least 1")
        return self._after(Split((self._unbound(axis),), int(factor), bool(inner)))

    def merge(self, outer: int, inner: int | None = None) -> TensorDomain:
        inner = self.position(outer) + 1 if inner is None else inner
        pair = self._unbound(outer), self._unbound(inner)
        if pair[0] is pair[1] or pair[0].is_reduction != pair[1].is_reduction:
            rule = "they are the same axis" if pair[0] is pair[1] else "a reduction axis (R) merges only with another"
            raise ScheduleError(f"cannot merge axes {outer} and {inner} of {self}: {rule}")
        return self._after(Merge(pair))

    def resize(self, axis: int, left: int, right: int) -> TensorDomain:
        step = Resize((self._unbound(axis),), _whole_number(left, "an amount"), _whole_number(right, "an amount"))
        if step.outputs[0].extent.value < 1:
            raise ScheduleError(f"cannot resize axis {axis} of {self} by {left} and {right}: nothing would be left")
        return self._after(step)

    def reorder(self, moves: Mapping[int, int]) -> TensorDomain:
        if not isinstance(moves, Mapping):
            raise ScheduleError(f"reorder takes a mapping from old to new positions, such as {{1: 0}}, not {moves!r}")
        placed = {self.position(new): self.loop[self.position(old)] for old, new in moves.items()}
        if len(set(placed.values())) < len(moves):
            raise ScheduleError(f"cannot reorder {self} by {dict(moves)}: an axis or a position is named twice")
        others = (axis for axis in self.loop if axis not in placed.values())
        return replace(self, loop=tuple(placed.get(place) or next(others) for place in range(len(self.loop))))

    def parallelize(self, axis: int, parallel: Parallel | str) -> TensorDomain:
        if parallel not in tuple(Parallel):
            raise ScheduleError(f"axis {axis} of {self} cannot be {parallel!r}: choose from {', '.join(Parallel)}")
        return replace(self, parallel={**self.parallel, self.loop[self.position(axis)]: Parallel(parallel)})

    def freeze(self) -> TensorDomain:
        """Makes the loop axes the logical ones, as a slice or a reshape does."""
        return replace(self, logical=self.loop, frozen=self.history, transforms=())

    def rfactor(self, axes: Sequence[int]) -> tuple[TensorDomain, TensorDomain]:
        """Partitions a reduction in two: a new producer reduces `axes`, and a consumer reduces what is left."""
        chosen = [self.loop[self.position(axis)] for axis in axes]
        reductions = [axis for axis in self.loop if axis.is_reduction]
        left = [axis for axis in reductions if axis not in chosen]
        if not (chosen and left and all(axis.is_reduction for axis in chosen)):
            places = [self.loop.index(axis) for axis in reductions]
            raise ScheduleError(
                f"cannot rfactor axes {list(axes)} of {self}, whose reduction axes are {places}: "
                "choose only reduction axes, at least one, and leave at least one for the second stage"
            )

        newly_frozen = steps_leading_to(reductions, self.transforms)
        free = [step for step in self.transforms if step not in newly_frozen]
        logical = leaves_after(self.logical, newly_frozen)
        cut = replace(self, logical=tuple(logical), frozen=(*self.frozen, *newly_frozen), transforms=tuple(free))
        kept = tuple(axis for axis in logical if axis not in chosen)
        rest = TensorDomain(kept, kept, tuple(a for a in self.loop if a not in chosen), (), tuple(free), self.parallel)
        return cut._copy(iterating=left), rest._copy()

    def _copy(self, iterating: Sequence[IterDomain] = ()) -> TensorDomain:
        """The same domain on new axes, of which those that stand for `iterating` no longer reduce."""
        copies: dict[IterDomain, IterDomain] = {}

        def adopt(olds: Iterable[IterDomain], news: Iterable[IterDomain]) -> None:
            for old, new in zip(olds, news):
                copies[old], new.kind = new, Kind.ITERATION if old in iterating else old.kind

        adopt(self.root, [IterDomain(axis.extent) for axis in self.root])
        steps = []
        for step in self.history:
            steps.append(step.repeat_on(copies[axis] for axis in step.inputs))
            adopt(step.outputs, steps[-1].outputs)
        root, logical, loop = (tuple(copies[axis] for axis in axes) for axes in (self.root, self.logical, self.loop))
        parallel = {copies[axis]: self.parallel_type(axis) for axis in self.loop}
        cut = len(self.frozen)
        return TensorDomain(root, logical, loop, tuple(steps[:cut]), tuple(steps[cut:]), parallel)

    def _unbound(self, axis: int) -> IterDomain:
        found = self.loop[self.position(axis)]
        if (parallel := self.parallel_type(found)) is not Parallel.SERIAL:
            raise ScheduleError(f"axis {axis} of {self} is already {parallel.value!r}: transform it first")
        return found

    def _after(self, step: Transform) -> TensorDomain:
        return replace(self, loop=tuple(leaves_after(self.loop, [step])), transforms=(*self.transforms, step))


def _whole_number(value: int, what: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise ScheduleError(f"{what} must be a whole number, not {value!r}") from None
