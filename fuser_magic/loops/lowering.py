"""Writes out a nest of scheduled stages as loop IR. Every index, guard and buffer size comes from the domains."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from fuser_magic.domains import Parallel
from fuser_magic.fusion.reads import cost_of
from fuser_magic.graph.nodes import Scalar
from fuser_magic.loops.accumulators import Accumulator
from fuser_magic.loops.bounds import Stretch, stretches
from fuser_magic.loops.emitter import Emitter
from fuser_magic.loops.expressions import Point, evaluate
from fuser_magic.loops.indexing import Indexing, place_in_array
from fuser_magic.loops.ir import BEGIN, END, Buffer, Kernel, Phase, Value
from fuser_magic.schedule.nesting import Loop, Nest
from fuser_magic.schedule.stages import Stage
from fuser_magic.schedule.tensor import Tensor
from fuser_magic.symbolic import ONE, ZERO, Index, Variable, minimum, product


def lower(nest: Nest, peel_below: float = float("inf")) -> Kernel:
    """Loops whose bodies cost less than `peel_below` get a separate masked tail; the others are masked throughout."""
    return _Lowering(nest, peel_below).kernel()


class _Lowering:
    def __init__(self, nest: Nest, peel_below: float) -> None:
        self.nest, self.peel_below = nest, peel_below
        self.emitter = Emitter()
        self.counters: dict[Stage, list[Variable]] = {stage: [] for stage in nest.stages}
        self._name_counters(nest.body, itertools.count())
        self.indexing = {stage: Indexing(stage, counters) for stage, counters in self.counters.items()}
        self.stage_of = {stage.tensor: stage for stage in nest.stages}
        self.accumulators = {s: Accumulator(self.indexing[s]) for s in nest.stages if s.tensor.is_reduction}
        self.arrays = {
            tensor: Buffer(tensor.name, tensor.node.dtype, "output" if tensor.is_output else "input", node=tensor.node)
            for tensor in nest.schedule.tensors
            if tensor.strides is not None
        }
        self.buffers = {stage: buffer for stage in nest.stages if (buffer := self._buffer_for(stage))}
        self.in_memory = {*self.arrays, *self.stage_of}

    def kernel(self) -> Kernel:
        phases = []
        for threaded, items in itertools.groupby(self.nest.body, key=self._threaded_loop):
            self.emitter = Emitter()
            self._items(list(items))
            tasks = threaded.stages[0].size(threaded.stages[0].loops[0]) if threaded else ONE
            phases.append(Phase(tasks, self.emitter.block))
        scratch = [*self.buffers.values(), *(b for total in self.accumulators.values() for b in total.buffers)]
        scalars = [tensor.node for tensor in self.nest.schedule.tensors if isinstance(tensor.node, Scalar)]
        return Kernel(list(self.arrays.values()), scratch, scalars, phases)

    def _name_counters(self, items: Iterable[Loop | Stage], numbers: itertools.count[int]) -> None:
        for loop in items:
            if isinstance(loop, Loop):
                counter = Variable(f"i{next(numbers)}", loop.stages[0].size(loop.stages[0].loops[loop.depth]))
                for stage in loop.stages:
                    self.counters[stage].append(counter)
                self._name_counters(loop.body, numbers)

    def _buffer_for(self, stage: Stage) -> Buffer | None:
        size = product(self.indexing[stage].buffer_shape)
        if not stage.readers or (stage.tensor.is_output and size.constant is None):
            return None  # its readers load the result itself
        return Buffer(stage.tensor.name, stage.tensor.node.dtype, "private" if stage.position else "shared", size)

    @staticmethod
    def _threaded_loop(item: Loop | Stage) -> Loop | None:
        is_threaded = (
            isinstance(item, Loop) and item.stages[0].parallel_type(item.stages[0].loops[0]) is Parallel.THREADS
        )
        return item if isinstance(item, Loop) and is_threaded else None

    def _items(self, items: Sequence[Loop | Stage]) -> None:
        for item in items:
            if isinstance(item, Stage):
                self._compute(item)
                continue
            starting = [s for s in item.stages if s in self.accumulators and s.first_reduction == item.depth]
            for stage in starting:
                self._for_each_total(stage, item.depth, partial(self.accumulators[stage].clear, self.emitter))
            guards = frozenset.intersection(*(self._guards_at(stage, item.depth) for stage in item.stages))
            self._loop(item.stages, item.depth, guards, partial(self._items, item.body))
            for stage in starting:
                self._for_each_total(stage, item.depth, partial(self._finish, stage))

    def _guards_at(self, stage: Stage, depth: int) -> frozenset[Index]:
        """Outside its first reduction loop, a total must be made even if all its terms are masked."""
        indexing = self.indexing[stage]
        return indexing.result_guards if depth < stage.first_reduction else indexing.all_guards

    def _for_each_total(self, stage: Stage, depth: int, action: Callable[[], None]) -> None:
        depth = next((d for d in range(depth, len(stage.loops)) if not stage.loops[d].is_reduction), -1)
        if depth < 0:
            action()
        else:
            inner = partial(self._for_each_total, stage, depth + 1, action)
            self._loop([stage], depth, self.indexing[stage].result_guards, inner, may_peel=False)

    def _loop(
        self,
        stages: Sequence[Stage],
        depth: int,
        guards: Iterable[Index],
        body: Callable[[], None],
        may_peel: bool = True,
    ) -> None:
        stage, emitter = stages[0], self.emitter
        axis, counter = stage.loops[depth], self.counters[stage][depth]
        size, parallel = stage.size(axis), stage.parallel_type(axis)
        if parallel is Parallel.UNROLL:
            for value in range(size.offset):
                with emitter.unrolled(counter, value):
                    body()
            return
        whole = Stretch(ZERO, size, ())
        if parallel is Parallel.THREADS:
            whole = Stretch(BEGIN.index, END.index, ())
        elif axis is self.indexing[stage].rolling:
            later = emitter.resolve(minimum(self.counters[stage][stage.position - 1].index, 1))
            whole = Stretch(later * (size - 1), size, ())
        unrolled = {
            inner
            for member in stages
            for inner, inner_axis in zip(self.counters[member], member.loops)
            if member.parallel_type(inner_axis) is Parallel.UNROLL
        }
        cost = sum(cost_of(t.node) for member in stages for t in (member.tensor, *member.inlined))
        for part in stretches(emitter, counter, whole, guards, unrolled, may_peel and cost < self.peel_below):
            with emitter.loop(counter, part.start, part.stop, parallel, part.proven):
                body()

    def _compute(self, stage: Stage) -> None:
        indexing, accumulator = self.indexing[stage], self.accumulators.get(stage)
        has_totals = accumulator and accumulator.buffers
        if self.emitter.never_hold(indexing.all_guards if has_totals else indexing.result_guards):
            return
        point = tuple(indexing.coordinates(stage.tensor.axes))
        value = evaluate(self.emitter, stage, point, self.in_memory, partial(self._load, stage))
        if accumulator and has_totals:
            accumulator.add(self.emitter, value)
        elif accumulator:
            self._write(stage, accumulator.folded(self.emitter, accumulator.masked(self.emitter, value)))
        else:
            self._write(stage, value)

    def _finish(self, stage: Stage) -> None:
        self._write(stage, self.accumulators[stage].total(self.emitter))

    def _write(self, stage: Stage, value: Value) -> None:
        indexing, tensor = self.indexing[stage], stage.tensor
        if stage in self.buffers:
            self.emitter.store(self.buffers[stage], indexing.own_place(), value)
        if tensor.strides is not None:
            place = place_in_array(indexing.coordinates(tensor.result), tensor.strides)
            self.emitter.store(self.arrays[tensor], place._replace(guards=indexing.result_guards), value)

    def _load(self, reader: Stage, tensor: Tensor, point: Point) -> Value:
        if (stage := self.stage_of.get(tensor)) in self.buffers:
            place = self.indexing[stage].place_read_by(self.indexing[reader], point)
            return self.emitter.load(self.buffers[stage], place)
        return self.emitter.load(self.arrays[tensor], place_in_array(point, tensor.strides or ()))
