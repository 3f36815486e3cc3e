"""The body of one phase as CUDA C++."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import reduce

from fuser_magic.backends.cuda import indices
from fuser_magic.backends.cuda.indices import at_first_lane, step_per_lane
from fuser_magic.backends.cuda.lanes import LaneLoop, in_lane_loops, lanes_of, uses_of
from fuser_magic.backends.cuda.names import Names
from fuser_magic.backends.cuda.operations import applied, combiner, converted, literal, type_of
from fuser_magic.backends.cuda.spelling import Spelling
from fuser_magic.loops.ir import (
    BEGIN,
    END,
    AcrossThreads,
    Apply,
    Argument,
    Barrier,
    Block,
    Buffer,
    Flag,
    Fold,
    For,
    Holds,
    IndexedLoad,
    Load,
    Mask,
    Number,
    Phase,
    Position,
    Statement,
    Store,
    Value,
    indices_of,
    walk,
)
from fuser_magic.symbolic import ZERO, Thread, minimum

WARP = 32
_MOST_UNROLLED = 16  # turns of a loop that is unrolled whole, so that its buffers can be registers
_LONGEST_REPEATED = 40  # statements of a loop that is unrolled in part, so that several loads are in flight


def indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"    {line}" for line in lines)


class Body:
    def __init__(self, phase: Phase, threads: Sequence[Thread], names: Names, aligned: Container[Buffer]) -> None:
        self._phase, self._threads, self._names, self._aligned = phase, threads, names, aligned
        self._users: dict[Value, list[Statement]] = {}
        for statement in walk(phase.body):
            for value in uses_of(statement):
                self._users.setdefault(value, []).append(statement)
        self._arrays: set[Value] = set()  # the vectors that outlive their lane loop
        self._spelling = Spelling()

    def lines(self) -> list[str]:
        lines = list(self._block(self._phase.body))
        return [*self._spelling.counts(), *lines]

    def _block(self, block: Block) -> Iterator[str]:
        for item in in_lane_loops(block, self._is_wide):
            if isinstance(item, LaneLoop):
                yield from self._lane_loop(item)
            elif isinstance(item, Load | Store) and self._is_wide(item):
                yield from self._wide_access(item)
            else:
                yield from self._statement(item)

    def _is_wide(self, access: Statement) -> bool:
        """Whether one instruction can move all the lanes."""
        if not isinstance(access, Load | Store) or access.buffer not in self._aligned:
            return False
        lanes = lanes_of(access)
        return (
            step_per_lane(access.index) == 1
            and lanes.bit_count() == 1
            and indices.is_multiple(at_first_lane(access.index), lanes)
            and all(step_per_lane(guard) in (ZERO, ZERO - 1) for guard in _simplified(access.mask))
        )

    def _wide_access(self, access: Load | Store) -> Iterator[str]:
        verb, value = ("load", access) if isinstance(access, Load) else ("store", access.value)
        if value.lanes == 1:
            name, copies = self._names.of(access), ", ".join([self._use(value)] * lanes_of(access))
            yield f"const {type_of(value.dtype)} {name}[] = {{{copies}}};"
        else:
            name = self._name(value)
        if verb == "load":
            yield self._array(value)
        mask = _simplified(access.mask)
        wanted = self._spelling.condition(tuple(guard for guard in mask if guard.lanes == 1))
        if counts := [at_first_lane(guard) for guard in mask if guard.lanes > 1]:
            count = self._spelling.of(reduce(minimum, counts))
            verb, wanted = f"{verb}_first", f"{wanted} ? {count} : 0" if wanted else count
        address = f"&{self._names.of(access.buffer)}[{self._spelling.of(at_first_lane(access.index))}]"
        yield f"{verb}({', '.join(filter(None, (name, address, wanted)))});"

    def _lane_loop(self, loop: LaneLoop) -> Iterator[str]:
        inside = set(loop.body)
        yield from (self._array(v) for v in loop.body if isinstance(v, Value) and not inside.issuperset(self._users[v]))
        yield "#pragma unroll"
        yield f"for (int lane = 0; lane < {loop.count}; ++lane) {{"
        for statement in loop.body:
            yield from indented(self._statement(statement))
        yield "}"

    def _array(self, value: Value) -> str:
        self._arrays.add(value)
        return f"{type_of(value.dtype)} {self._name(value)}[{value.lanes}];"

    def _name(self, value: Value) -> str:
        return self._names.of(value, value.buffer.name if isinstance(value, Load) else value.name)

    def _use(self, value: Value) -> str:
        if isinstance(value, Number):
            return literal(value.value)
        if isinstance(value, Argument):
            return self._names.of(value.scalar)
        if isinstance(value, Apply) and value.op == "copy" and value.lanes == 1:
            return self._use(value.operands[0])
        return self._name(value) + "[lane]" * (value in self._arrays)

    def _statement(self, statement: Statement) -> Iterator[str]:
        match statement:
            case Number() | Argument() | Apply(op="copy", lanes=1):
                pass
            case Value():
                if isinstance(statement, Fold) and (term := statement.operands[0]).lanes == 1:
                    copies = ", ".join([self._use(term)] * statement.count)
                    yield f"const {type_of(term.dtype)} {self._names.of((statement, term))}[] = {{{copies}}};"
                declared = "" if statement in self._arrays else f"const {type_of(statement.dtype)} "
                line = f"  // line {statement.origin.line}" if statement.origin and not self._names.anonymous else ""
                yield f"{declared}{self._use(statement)} = {self._expression(statement)};{line}"
            case Store(buffer, index, mask, value):
                assignment = f"{self._names.of(buffer)}[{self._spelling.of(index)}] = {self._use(value)};"
                yield f"if ({self._spelling.condition(mask)}) {assignment}" if mask else assignment
            case For():
                yield from self._block_of_grid(statement) if statement.parallel.divides_tasks else self._loop(statement)
            case Flag(condition, fault):
                yield f"if ({self._use(condition)}) atomicMax(status, {fault + 1});"
            case Barrier():
                yield "__syncthreads();"
            case _:
                raise TypeError(f"a GPU kernel has no {type(statement).__name__}")

    def _block_of_grid(self, loop: For) -> Iterator[str]:
        counter, tasks = loop.variable, self._phase.tasks
        start, stop = (indices.with_sizes(end, {BEGIN: ZERO, END: tasks}) for end in (loop.start, loop.stop))
        limits = (">=", start, ZERO), ("<", stop, tasks)
        tests = [f"{counter} {relation} {self._spelling.of(end)}" for relation, end, whole in limits if end != whole]
        declaration = f"const index_t {counter} = blockIdx.x;"
        used = (index for statement in walk(loop.body) for index in indices_of(statement))
        body = [*self._spelling.unmerge(counter, used), *self._block(loop.body)]
        if tests or sum(isinstance(s, For) and s.parallel.divides_tasks for s in walk(self._phase.body)) > 1:
            yield f"if ({declaration} {' && '.join(tests) or 'true'}) {{"
            yield from indented(body)
            yield "}"
        else:
            yield from (declaration, *body)

    def _loop(self, loop: For) -> Iterator[str]:
        turns, counter = (loop.stop - loop.start).constant, loop.variable
        is_innermost = not any(isinstance(statement, For) for statement in loop.body)
        if is_innermost and turns is not None and turns <= _MOST_UNROLLED:
            yield "#pragma unroll"
        else:
            yield f"#pragma unroll {4 if is_innermost and len(loop.body) <= _LONGEST_REPEATED else 1}"
        start, stop = map(self._spelling.of, (loop.start, loop.stop))
        yield f"for (index_t {counter} = {start}; {counter} < {stop}; ++{counter}) {{"
        yield from indented(self._block(loop.body))
        yield "}"

    def _expression(self, value: Value) -> str:
        match value:
            case Load() | IndexedLoad():
                place, tests = (
                    self._spelling.of(value.index),
                    [self._spelling.condition(value.mask)] if value.mask else [],
                )
                if isinstance(value, IndexedLoad):
                    place, tests = f"{place} + {self._use(value.offset)}", [*tests, self._use(value.in_range)]
                element = f"{self._names.of(value.buffer)}[{place}]"
                return f"{' && '.join(tests)} ? {element} : {literal(value.dtype.type(0))}" if tests else element
            case Position():
                return self._spelling.of(value.index)
            case Holds():
                return self._spelling.condition(value.mask)
            case Fold(op=op, operands=(term,)):
                lanes = self._name(term) if term.lanes > 1 else self._names.of((value, term))
                return f"fold_lanes({lanes}, {combiner(op, value.dtype)})"
            case AcrossThreads():
                return self._across_threads(value)
            case Apply(op="cast", operands=(operand,)):
                return converted(self._use(operand), operand.dtype, value.dtype)
        assert isinstance(value, Apply)
        return applied(value.op, value.operands[-1].dtype, list(map(self._use, value.operands)))

    def _across_threads(self, value: AcrossThreads) -> str:
        counts, count = [thread.count for thread in self._threads], value.thread.count
        stride, total = math.prod(counts[: self._threads.index(value.thread)]), math.prod(counts)
        term, combine = self._use(value.operands[0]), combiner(value.op, value.dtype)
        if stride > 1 or count.bit_count() > 1 or total % WARP:
            return f"fold_block<{count}, {stride}, {total}>({term}, thread, {combine})"
        if count > WARP:
            return f"fold_warps<{count}, {total}>({term}, thread, {combine})"
        return f"fold_warp<{count}>({term}, {combine})"


def _simplified(mask: Mask) -> Mask:
    return tuple(map(indices.without_lanes_if_alike, mask))
