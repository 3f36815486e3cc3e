"""The tensors of one group, under the cell's own names."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from fuser_magic.domains import IterDomain, Kind, TensorDomain
from fuser_magic.errors import ScheduleError
from fuser_magic.fusion.groups import Group
from fuser_magic.graph.nodes import (
    Concat,
    Constant,
    Node,
    Part,
    Reduce,
    Reshape,
    Roll,
    Scalar,
    View,
    array_of,
    static_entries,
)
from fuser_magic.schedule.core.record import ScheduleStep
from fuser_magic.schedule.core.sizes import Sizes
from fuser_magic.schedule.core.tensor import Tensor
from fuser_magic.schedule.core.view_domains import reshaped, sliced


class Schedule:
    def __init__(self, group: Group, fixed_dims: tuple[int, ...] = ()) -> None:
        """The extents of `fixed_dims` are compiled in, however long."""
        self.group = group
        self.scheduler = "manual"
        self.tensors: list[Tensor] = []  # producers first
        self.record: list[ScheduleStep] = []
        self.by_node: dict[Node, Tensor] = {}
        self._sizes = Sizes(group, fixed_dims)
        self._taken = {name for names in group.names.values() for name in names}
        self._unnamed: Counter[str] = Counter()
        sources = set(group.sources)
        for node in group.nodes:
            self.by_node[node] = self._tensor(node, is_source=node in sources)
            self.tensors.append(self.by_node[node])
        self.mark_stages(group.stages)

    def mark_stages(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self.by_node[node].is_stage = True

    def __getitem__(self, name: str) -> Tensor:
        for tensor in reversed(self.tensors):  # a name that is assigned again means its last value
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
        domain = TensorDomain.of(axes)
        if isinstance(node, View) and not is_source:
            domain = sliced(node, self.by_node[node.operands[0]].result, axes)
        elif isinstance(node, Reshape) and not is_source:
            domain = reshaped(node, self.by_node[node.operands[0]].result, axes)
        array, names = array_of(node), self.group.names
        name = names[node][0] if node in names else self.unused_name(names.get(array, (array.label,))[0])
        tensor = Tensor(self, node, name, domain)
        tensor.is_source = is_source
        if not is_source:
            tensor.operands = [(self.by_node[operand], static_entries(index_map)) for operand, index_map in node.reads]
            tensor.starts = [self._sizes.number(start, "start") for start in _starts(node)]
        if array in self.group.strides:
            tensor.strides = self._sizes.strides(self.group.strides[array], [axis.extent for axis in tensor.result])
        if isinstance(node, Part):
            tensor.offset = self._sizes.offset(node, self.group.strides[array])
        return tensor


def _starts(node: Node) -> list[int]:
    if isinstance(node, View):
        return [entry.start for entry in node.view_map]
    return node.starts if isinstance(node, Concat) else [node.shift] if isinstance(node, Roll) else []
