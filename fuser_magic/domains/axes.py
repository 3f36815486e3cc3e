"""One axis, and the three transforms that make axes out of axes."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, InitVar, dataclass

from fuser_magic.errors import ScheduleError
from fuser_magic.symbolic import Index, IndexLike


class Kind(enum.StrEnum):
    ITERATION = "I"
    REDUCTION = "R"
    BROADCAST = "B"


class Parallel(enum.StrEnum):
    SERIAL = "serial"
    UNROLL = "unroll"
    VECTOR = "vector"
    THREADS = "threads"
    BLOCK = "block"
    THREAD_X = "thread.x"
    THREAD_Y = "thread.y"
    THREAD_Z = "thread.z"

    @property
    def divides_tasks(self) -> bool:
        """Whether each iteration is a task: for one of the CPU's threads, or for a block of the GPU's."""
        return self is Parallel.THREADS or self is Parallel.BLOCK

    @property
    def is_within_block(self) -> bool:
        return self.startswith("thread.")


class IterDomain:
    """An axis. Two axes are the same only if they are one object."""

    def __init__(self, extent: IndexLike, kind: Kind = Kind.ITERATION, definition: Transform | None = None) -> None:
        self.extent = Index.of(extent)
        self.kind = kind
        self.definition = definition

    @property
    def is_reduction(self) -> bool:
        return self.kind is Kind.REDUCTION

    @property
    def is_broadcast(self) -> bool:
        return self.kind is Kind.BROADCAST

    def __repr__(self) -> str:
        return f"{self.kind}{self.extent.value}"


@dataclass(eq=False, repr=False)
class Transform:
    """A step of a domain's history. Making one makes its output axes."""

    inputs: tuple[IterDomain, ...]
    _: KW_ONLY
    like: InitVar[Transform | None] = None  # the step that this repeats, whose extents may serve again

    def __post_init__(self, like: Transform | None) -> None:
        kinds = {axis.kind for axis in self.inputs}
        if Kind.REDUCTION in kinds and len(kinds) > 1:
            raise ScheduleError(f"{self}: a reduction axis merges only with another reduction axis")
        grows = isinstance(self, Resize) and kinds == {Kind.BROADCAST}  # then its positions are no longer all alike
        kind = Kind.ITERATION if len(kinds) > 1 or grows else kinds.pop()
        extents = [axis.extent for axis in self.inputs]
        is_same = like and extents == [axis.extent for axis in like.inputs]
        made = [axis.extent for axis in like.outputs] if like and is_same else self.extents(extents)
        self.outputs: tuple[IterDomain, ...] = tuple([IterDomain(extent, kind, self) for extent in made])

    @property
    def settings(self) -> tuple[int, ...]:
        """All that the step is besides its class and its inputs."""
        return ()

    def extents(self, inputs: Sequence[Index]) -> tuple[Index, ...]:
        raise NotImplementedError

    def repeat_on(self, inputs: Iterable[IterDomain]) -> Transform:
        return type(self)(tuple(inputs), *self.settings, like=self)

    def does_the_same_as(self, other: Transform) -> bool:
        return type(self) is type(other) and self.settings == other.settings

    def __repr__(self) -> str:
        return f"{type(self).__name__.lower()}({', '.join(map(str, (*self.inputs, *self.settings)))})"


@dataclass(eq=False, repr=False)
class Split(Transform):
    factor: int
    inner: bool = True  # whether the factor is the extent of the inner output

    @property
    def settings(self) -> tuple[int, ...]:
        return self.factor, self.inner

    def extents(self, inputs: Sequence[Index]) -> tuple[Index, ...]:
        rest, factor = inputs[0].ceil_div(self.factor), Index.of(self.factor)
        return (rest, factor) if self.inner else (factor, rest)

    def __repr__(self) -> str:
        return f"split({self.inputs[0]}, {self.factor}{'' if self.inner else ', inner=False'})"


class Merge(Transform):
    def extents(self, inputs: Sequence[Index]) -> tuple[Index, ...]:
        return (inputs[0] * inputs[1],)


@dataclass(eq=False, repr=False)
class Resize(Transform):
    """Grows an axis by `left` and `right` elements; negative amounts shrink it."""

    left: int
    right: int

    @property
    def settings(self) -> tuple[int, ...]:
        return self.left, self.right

    def extents(self, inputs: Sequence[Index]) -> tuple[Index, ...]:
        return (inputs[0] + self.left + self.right,)


def steps_leading_to(axes: Iterable[IterDomain], history: Sequence[Transform]) -> list[Transform]:
    """The part of `history` that `axes` come from, in order."""
    needed, steps = set(axes), []
    for step in reversed(history):
        if not needed.isdisjoint(step.outputs):
            needed.update(step.inputs)
            steps.append(step)
    return steps[::-1]


def leaves_after(axes: Iterable[IterDomain], steps: Iterable[Transform]) -> list[IterDomain]:
    """What is left of `axes` after `steps`. Each step's outputs take the lowest place among its inputs."""
    leaves = list(axes)
    for step in steps:
        place, *later = sorted(map(leaves.index, step.inputs))
        for other in later:
            del leaves[other]
        leaves[place : place + 1] = step.outputs
    return leaves


def sources_of(axes: Sequence[IterDomain], history: Sequence[Transform]) -> set[IterDomain]:
    """`axes` and every axis that `history` made them from."""
    return {*axes, *(axis for step in steps_leading_to(axes, history) for axis in step.inputs)}
