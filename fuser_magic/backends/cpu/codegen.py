"""Loop IR to LLVM IR. Each phase is a function `(frame, begin, end, workspace, poll) -> status`.

The workspace is the calling thread's own. `poll` is for `polling.py`.
"""

from __future__ import annotations

import itertools
import operator
from collections import Counter
from collections.abc import Mapping
from functools import partial, reduce

import numpy as np

from fuser_magic.backends.cpu import operations
from fuser_magic.backends.cpu.arguments import FrameWord, Limit, count_on_stack, frame_layout, status_bit
from fuser_magic.backends.cpu.builder import INDEX, DType, Module, Register, StackSlot
from fuser_magic.backends.cpu.checks import run_checks, tabulate
from fuser_magic.backends.cpu.indexed_stores import indexed_store
from fuser_magic.backends.cpu.indices import Indices
from fuser_magic.backends.cpu.inner_loops import call_inner_loop
from fuser_magic.backends.cpu.interleaved import Access, find_groups
from fuser_magic.backends.cpu.math import FUNCTIONS
from fuser_magic.backends.cpu.math.arithmetic import muladd
from fuser_magic.backends.cpu.math.division import Prepared, prepare
from fuser_magic.backends.cpu.memory import Allocation, MemoryEmitter, from_stored, stored_dtype
from fuser_magic.backends.cpu.pointers import Pointer
from fuser_magic.backends.cpu.polling import poll, polled_loops
from fuser_magic.backends.cpu.random.samplers import sample
from fuser_magic.backends.cpu.streaming import large_arrays, prefetches
from fuser_magic.backends.cpu.target import Target
from fuser_magic.graph.primitives import PRIMITIVES, is_inner_loop
from fuser_magic.loops import ir
from fuser_magic.symbolic import Size, Variable

_FEW_ACCESSES = 8
_MOST_INLINED, _WORTH_A_CALL = 16, 16  # a primitive this costly is outlined if it has more uses than this
_DIVISIONS = ("floor_divide", "remainder", "fmod")


def phase_symbol(number: int) -> str:
    return f"phase{number}"


def generate(kernel: ir.Kernel, target: Target, *, fast_math: bool = False) -> str:
    module, layout = Module(target), frame_layout(kernel)
    for number, phase in enumerate(kernel.phases):
        periods = polled_loops(phase, target.vector_bytes)
        _PhaseEmitter(module, phase_symbol(number), kernel, layout, fast_math).finish(phase.body, periods)
    return str(module)


def _is_tight(body: ir.Block) -> bool:
    """Whether the loop gains from strength reduction of its addresses, which can take half of LLVM's time."""
    accesses = [statement for statement in body if isinstance(statement, ir.Load | ir.Store)]
    is_plain = not any(isinstance(statement, ir.Loop) for statement in body) and not any(a.mask for a in accesses)
    return is_plain and len(accesses) <= _FEW_ACCESSES


class _PhaseEmitter:
    def __init__(self, module: Module, symbol: str, kernel: ir.Kernel, layout: list[FrameWord], fast: bool) -> None:
        self.function = module.function(f"i64 @{symbol}(i64* %frame, i64 %begin, i64 %end, i64 %workspace, i64 %poll)")
        self.fast_math = fast
        self.indices = Indices(self.function)
        self.values: dict[ir.Value, Register] = {}
        self.prepared: dict[ir.Value, Prepared] = {}
        self.prefixes: dict[tuple[str, ir.Value, ir.Value], tuple[Register, Register]] = {}
        self.copies: Counter[str] = Counter()
        self.status = self.function.variable(self.function.constant(0, INDEX))
        self.non_finite: dict[tuple[DType, int], StackSlot] = {}  # accumulators that infinity or NaN makes NaN
        frame = Pointer(self.function, "%frame", INDEX)
        self.words = {entry: (frame + position).load() for position, entry in enumerate(layout)}
        self.literals: dict[ir.Immediate, Register] = {}
        for entry, word in self.words.items():
            if isinstance(entry, Size):
                self.indices.define(entry, word)
            elif isinstance(entry, ir.Immediate):
                self.literals[entry] = word.convert(f"u{entry.dtype.itemsize}").view(entry.dtype)
        self.indices.define(ir.BEGIN, self.function.parameter("begin"))
        self.indices.define(ir.END, self.function.parameter("end"))
        self.large, self.loops = large_arrays(kernel), list[Variable]()
        allocations = {buffer: self._allocation(buffer) for buffer in (*kernel.arrays, *kernel.scratch)}
        self.memory = MemoryEmitter(self.indices, allocations, self.large.streamed)

    def _allocation(self, buffer: ir.Buffer) -> Allocation:
        dtype, workspace = stored_dtype(buffer.dtype), self.function.parameter("workspace")
        if count := count_on_stack(buffer):
            origin = Pointer.on_stack(self.function, dtype, count)
        else:
            origin = Pointer.at(
                self.words[buffer] + workspace if buffer.role == "private" else self.words[buffer], dtype
            )
        if buffer.size is None:
            return Allocation(origin, self.words[Limit(buffer, False)], self.words[Limit(buffer, True)])
        return Allocation(origin, workspace.like(0), self.indices.value(buffer.size))

    def finish(self, body: ir.Block, periods: Mapping[ir.Loop, int]) -> None:
        self.periods = periods
        self.copies.update(value.op for value in ir.walk(body) if isinstance(value, ir.Apply))
        for kind in dict.fromkeys(
            (s.value.dtype, s.value.lanes) for s in ir.walk(body) if isinstance(s, ir.CheckFinite)
        ):
            self.non_finite[kind] = self.function.variable(self.function.constant(0, *kind))
        self._block(body)
        for accumulator in self.non_finite.values():
            self._raise(accumulator.get().differs(0), ir.NON_FINITE)
        self.function.emit(f"ret {self.status.get()}")

    def _raise(self, condition: Register, bit: int) -> None:
        status = self.status.get()
        self.status.set(status | condition.any().select(status.like(bit), 0))

    def _block(self, block: ir.Block) -> None:
        groups = find_groups(block)
        tested: dict[tuple[DType, int], list[Register]] = {}
        with self.indices.scope():
            for buffer, index in prefetches(block, self.loops, self.large):
                self.memory.at(buffer, index).prefetch()
            for statement in block:
                match statement:
                    case ir.Load() | ir.Store():
                        self._access(statement, groups.get(statement, [statement]))
                    case ir.Immediate() | ir.Holds():
                        pass  # these are rematerialised at each use
                    case ir.Value():
                        self.values[statement] = self._evaluate(statement)
                    case ir.Loop():
                        self._loop(statement)
                    case ir.Sample(buffer, count, distribution, before, after, parameters):
                        pointers = (self.memory.buffers[each].origin for each in (buffer, before, after, parameters))
                        sample(distribution, self.indices.value(count), *pointers)
                    case ir.When(condition, body, is_rare):
                        with self.function.when(self._operand(condition).any(), rare=is_rare), self.indices.scope():
                            (self._rare_block if is_rare else self._block)(body)
                    case ir.CheckFinite(value):
                        tested.setdefault((value.dtype, value.lanes), []).append(self._operand(value))
                    case ir.Flag(condition, fault):
                        self._raise(self._operand(condition), status_bit(fault))
                    case _:
                        raise NotImplementedError(statement)
        for kind, values in tested.items():  # zero times infinity or NaN is NaN
            self.non_finite[kind].set(muladd(reduce(operator.add, values), 0, self.non_finite[kind].get()))

    def _loop(self, loop: ir.Loop) -> None:
        self._prepare_divisors(loop.body)
        own = (each for each in loop.body if not isinstance(each, ir.Loop))
        self.indices.hoist((index for each in own for index in ir.indices_of(each)), loop.variable)
        start, stop = map(self.indices.value, (loop.start, loop.stop))
        with self.function.count(start, stop) as counter, self.indices.scope():
            self.indices.define(loop.variable, counter if _is_tight(loop.body) else counter.opaque())
            self.loops.append(loop.variable)
            self._block(loop.body)
            self.loops.pop()
            if loop in self.periods:
                poll(counter, self.periods[loop])

    def _prepare_divisors(self, body: ir.Block) -> None:
        """Hoists out of a loop the work on each invariant scalar divisor."""
        branches = [each.body for each in body if isinstance(each, ir.When) and not each.is_rare]
        for division in itertools.chain(body, *branches):
            if isinstance(division, ir.Apply) and division.op in _DIVISIONS:
                divisor = division.operands[1]
                if divisor.lanes == 1 and divisor in self.values and (prepared := prepare(self.values[divisor])):
                    self.prepared[division] = prepared

    def _rare_block(self, block: ir.Block) -> None:
        rest, tables = tabulate(block)
        self._block(rest)
        if tables:
            self.status.set(run_checks(self.function, tables, self._operand) | self.status.get())

    def _access(self, access: Access, group: list[Access]) -> None:
        by_offset = sorted(group, key=lambda member: member.index.offset)
        if isinstance(access, ir.Store) and access is group[-1]:
            values = [self._operand(store.value) for store in by_offset if isinstance(store, ir.Store)]
            self.memory.store(by_offset, [value.convert(stored_dtype(value.dtype)) for value in values])
        elif isinstance(access, ir.Load) and access is group[0]:
            for load, value in zip(by_offset, self.memory.load(by_offset)):
                assert isinstance(load, ir.Load)
                self.values[load] = from_stored(value, load.dtype)

    def _operand(self, value: ir.Value, lanes: int = 0) -> Register:
        lanes = lanes or value.lanes
        if isinstance(value, ir.Immediate) and value in self.literals:
            return self.literals[value].splat(lanes)
        if isinstance(value, ir.Immediate):
            number = value.value.view(np.uint16) if value.dtype == np.float16 else value.value
            return self.function.constant(number.item(), number.dtype, lanes)
        return (self.indices.holds(value.mask) if isinstance(value, ir.Holds) else self.values[value]).splat(lanes)

    def _evaluate(self, value: ir.Value) -> Register:
        match value:
            case ir.Argument():
                dtype = stored_dtype(value.dtype)
                return from_stored(self.words[value.scalar].convert(f"u{dtype.itemsize}").view(dtype), value.dtype)
            case ir.Position():
                return self.indices.value(value.index)
            case ir.IndexedLoad():
                offset, in_range = self._operand(value.offset), self._operand(value.in_range)
                return from_stored(self.memory.indexed_load(value, offset, in_range), value.dtype)
            case ir.IndexedStore():
                return indexed_store(self.memory, value, *map(self._operand, value.uses))
            case ir.Prefix(operands=(start, terms)):
                key = value.op, start, terms
                if key not in self.prefixes:
                    operands = self._operand(start), self._operand(terms, value.count)
                    self.prefixes[key] = operations.prefix(value.op, *operands, value.dtype)
                return self.prefixes[key][value.lanes == 1]
            case ir.Fold():
                return operations.fold(value.op, self._operand(value.operands[0], value.count), value.dtype)
            case ir.Apply():
                return self._apply(value)
        raise NotImplementedError(value)

    def _apply(self, value: ir.Apply) -> Register:
        op, last = value.op, value.operands[-1]
        operands = [self._operand(operand, value.lanes) for operand in value.operands]
        if value in self.prepared:
            return FUNCTIONS[op](*operands, self.prepared[value])
        if is_inner_loop(op):  # the library never sees the lanes past the end of the data
            valid = self.indices.holds(value.valid).splat(value.lanes) if value.valid else None
            return call_inner_loop(op, [x if valid is None else valid.select(x, 1) for x in operands])
        # The compiler's own arithmetic, such as the error term of a sum, is never relaxed.
        relaxed = self.fast_math and value.origin is not None
        if relaxed and op == "divide" and last.lanes < value.lanes:
            op, operands[1] = "multiply", (1 / self._operand(last)).splat(value.lanes)
        compute = partial(operations.apply, op, source=last.dtype, result=value.dtype, relaxed=relaxed)
        if self.copies[op] > _MOST_INLINED and PRIMITIVES[op].cost >= _WORTH_A_CALL and op not in _DIVISIONS:
            return self.function.call_outlined(f"{op}.{last.dtype.name}.{value.lanes}", compute, operands)
        return compute(operands)
