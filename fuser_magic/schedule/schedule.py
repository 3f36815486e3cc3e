"""The tensors of one group, under the cell's own names."""

from __future__ import annotations

from collections import Counter

from fuser_magic.domains import IterDomain, Kind, TensorDomain
from fuser_magic.errors import ScheduleError
from fuser_magic.fusion.groups import Group
from fuser_magic.graph.links import Links
from fuser_magic.graph.nodes import TINY, Constant, Node, Reduce, Scalar, View
from fuser_magic.schedule.record import Step
from fuser_magic.schedule.sizes import Sizes
from fuser_magic.schedule.tensor import Tensor


class Schedule:
    def __init__(self, group: Group) -> None:
        self.group = group
        self.scheduler = "manual"
        self.tensors: list[Tensor] = []  # producers first
        self.record: list[Step] = []
        self.by_node: dict[Node, Tensor] = {}
        self._sizes = Sizes(group)
        self._taken = {name for names in group.names.values() for name in names}
        self._unnamed: Counter[str] = Counter()
        sources = set(group.sources)
        for node in group.nodes:
            self.by_node[node] = self._tensor(node, is_source=node in sources)
            self.tensors.append(self.by_node[node])

    def __getitem__(self, name: str) -> Tensor:
        for tensor in self.tensors:
            if name in self.names_of(tensor):
                return tensor
        raise ScheduleError(f"there is no tensor named {name!r}; there are {', '.join(self.names)}")

    def __contains__(self, name: str) -> bool:
        return name in self.names

    @property
    def names(self) -> list[str]:
        arrays = (tensor for tensor in self.tensors if not isinstance(tensor.node, Constant | Scalar))
        return [name for tensor in arrays for name in self.names_of(tensor)]

    def names_of(self, tensor: Tensor) -> tuple[str, ...]:
        is_partial = self.by_node[tensor.node] is not tensor
        return (tensor.name,) if is_partial else self.group.names.get(tensor.node, (tensor.name,))

    def unused_name(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._unnamed[stem] += 1
            name = f"{stem}{self._unnamed[stem] + 1}"
        self._taken.add(name)
        return name

    def _tensor(self, node: Node, is_source: bool) -> Tensor:
        reduced = node.axes if isinstance(node, Reduce) and not is_source else ()
        axes = [
            IterDomain(extent, Kind.REDUCTION if axis in reduced else Kind.BROADCAST if extent == 1 else Kind.ITERATION)
            for axis, extent in enumerate(self._sizes.extents(node))
        ]
        domain = self._sliced(node, axes) if isinstance(node, View) else TensorDomain.of(axes)
        name = self.group.names[node][0] if node in self.group.names else self.unused_name(node.label)
        tensor = Tensor(self, node, name, domain)
        if not is_source:
            tensor.operands = [(self.by_node[operand], _known(links)) for operand, links in node.reads]
        if isinstance(node, View):
            tensor.starts = [self._sizes.number(pick.start, "start") for pick in node.picks]
        if node in self.group.space.strides:
            tensor.strides = self._sizes.strides(self.group.space.strides[node], [a.extent for a in tensor.result])
        return tensor

    def _sliced(self, view: View, axes: list[IterDomain]) -> TensorDomain:
        """A slice is a resize from root axes, which match the operand's, to logical ones."""
        root, cuts = list(axes), {}
        for source, pick in zip(self.by_node[view.operands[0]].result, view.picks):
            if pick.axis is not None and pick.step == 1 and 1 < view.shape[pick.axis] < source.extent.value:
                root[pick.axis] = IterDomain(source.extent)
                cuts[pick.axis] = -pick.start, pick.start + view.shape[pick.axis] - source.extent.value
        domain = TensorDomain.of(root)
        for axis, (left, right) in cuts.items():
            domain = domain.resize(axis, left, right)
            domain.loop[axis].extent = axes[axis].extent  # the symbol that its consumers use
        return domain.freeze()


def _known(links: Links) -> Links:
    """Loops can be shared across a shift only if the kernel has it compiled in."""
    return tuple(link if link and link.start <= TINY else None for link in links)
