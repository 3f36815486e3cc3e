"""The domains of slices and reshapes. Their root axes match the operand's, and frozen steps make the logical ones."""

from __future__ import annotations

from collections.abc import Sequence

from fuser_magic.domains import IterDomain, Merge, Resize, Split, TensorDomain, Transform
from fuser_magic.graph.nodes import Reshape, View


def sliced(view: View, sources: Sequence[IterDomain], axes: Sequence[IterDomain]) -> TensorDomain:
    root, logical, steps = list(axes), list(axes), []
    for source, (axis, start, step) in zip(sources, view.view_map):
        if axis is not None and step == 1 and 1 < view.shape[axis] < source.extent.value:
            root[axis] = IterDomain(source.extent)
            steps.append(Resize((root[axis],), -start, start + view.shape[axis] - source.extent.value))
            logical[axis] = steps[-1].outputs[0]
    return _frozen(root, steps, logical, axes)


def reshaped(reshape: Reshape, sources: Sequence[IterDomain], axes: Sequence[IterDomain]) -> TensorDomain:
    roots, logical = [[axis] for axis in axes], list(axes)
    steps: list[Transform] = []
    for theirs, (first, *others) in reshape.blocks:
        rest, *merged = roots[first] = [IterDomain(sources[axis].extent) for axis in theirs]
        for inner in merged:
            steps.append(Merge((rest, inner)))
            (rest,) = steps[-1].outputs
        for axis in reversed(others):
            steps.append(Split((rest,), reshape.shape[axis]))
            roots[axis], (rest, logical[axis]) = [], steps[-1].outputs
        logical[first] = rest
    return _frozen([axis for root in roots for axis in root], steps, logical, axes)


def _frozen(
    root: Sequence[IterDomain], steps: Sequence[Transform], logical: Sequence[IterDomain], axes: Sequence[IterDomain]
) -> TensorDomain:
    for made, axis in zip(logical, axes):
        made.extent = axis.extent  # the symbol that consumers use
    return TensorDomain(tuple(root), tuple(logical), tuple(logical), tuple(steps))
