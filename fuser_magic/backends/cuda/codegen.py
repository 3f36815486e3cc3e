"""A kernel as one self-contained file of CUDA C++, with a `__global__` function for each phase."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import TypeAlias

from fuser_magic.backends.cuda.barriers import MemoryAccess, may_alias, with_barriers
from fuser_magic.backends.cuda.indices import needs_wide_indices
from fuser_magic.backends.cuda.operations import type_of
from fuser_magic.backends.cuda.printing import Names, written_out
from fuser_magic.backends.cuda.statements import PhaseBody, indented
from fuser_magic.graph.nodes import Node, Scalar
from fuser_magic.loops.ir import Buffer, Kernel, Phase, Store, walk
from fuser_magic.symbolic import ZERO, Size

Parameter: TypeAlias = Buffer | Scalar | Size

ALIGNMENT = 16  # bytes, of the widest load
_MOST_LOCAL_BYTES = 2048  # of one buffer in one thread
_MOST_SHARED_BYTES = 32 << 10  # for tiles. Every GPU gives a block 48 KiB, and reductions take some
_DEFINED = re.compile(r"__device__ inline \w+ (\w+)\(|struct (?:alignas.*\) )?(\w+) \{")


def phase_symbol(number: int) -> str:
    return f"phase{number}"


@dataclass(frozen=True, eq=False)
class CudaKernel:
    """Every phase takes all the `parameters`, and then `status` if the kernel has faults to report."""

    kernel: Kernel
    labels: Mapping[Node, tuple[str, ...]] = field(default_factory=dict)
    misaligned: Collection[Buffer] = ()  # the arrays that do not start on a multiple of `ALIGNMENT`

    @cached_property
    def block(self) -> tuple[int, ...]:
        counts = {thread.name: thread.count for thread in self.kernel.threads}
        return tuple(counts.get(f"t{axis}", 1) for axis in "xyz")

    @cached_property
    def has_wide_indices(self) -> bool:
        return needs_wide_indices(self.kernel) or any(phase.tasks.value >> 31 for phase in self.kernel.phases)

    @cached_property
    def in_device_memory(self) -> dict[Buffer, int]:
        """The scratch that registers and shared memory cannot hold, with its size in bytes."""
        found, room = {}, _MOST_SHARED_BYTES
        for buffer in self.kernel.scratch:
            assert buffer.size is not None
            size = buffer.size.value * buffer.dtype.itemsize
            blocks = max((p.tasks.value for p in self.kernel.phases if buffer in _buffers_of(p)), default=0)
            limit = {"private": _MOST_LOCAL_BYTES, "tile": room}.get(buffer.role, 0)
            if buffer.size.constant is None or size > limit:
                found[buffer] = size * {"private": blocks * math.prod(self.block), "tile": blocks}.get(buffer.role, 1)
            elif buffer.role == "tile":
                room -= size
        return found

    @cached_property
    def parameters(self) -> list[Parameter]:
        tasks = {atom for phase in self.kernel.phases for atom in phase.tasks.atoms() if isinstance(atom, Size)}
        sizes = sorted({*self.kernel.sizes(), *tasks}, key=repr)
        return [*self.kernel.arrays, *self.in_device_memory, *self.kernel.scalars, *sizes]

    def source(self, *, anonymous: bool = False) -> str:
        """With `anonymous` the text has none of the user's names, and so is the same for kernels with the same code."""
        names = Names(anonymous=anonymous)
        parameters = [self._declared(parameter, names) for parameter in self.parameters]
        parameters += ["int* status"] * bool(self.kernel.faults)
        functions = [
            "\n".join(self._function(phase_symbol(number), phase, parameters, names))
            for number, phase in enumerate(self.kernel.phases)
        ]
        heading = "// Compile with --fmad=false for NumPy's values.\n"
        heading += f"using index_t = {'long long' if self.has_wide_indices else 'int'};"
        return "\n\n".join([heading, *_helpers_for("\n".join(functions)), *functions]) + "\n"

    def _declared(self, parameter: Parameter, names: Names) -> str:
        if isinstance(parameter, Size):
            return f"index_t {parameter}"
        element = type_of(parameter.dtype)
        if isinstance(parameter, Scalar):
            return f"{element} {names.of(parameter, self.labels.get(parameter, ('',))[0])}"
        name = names.of(parameter, parameter.name)
        if parameter.role in ("private", "tile"):
            return f"{element}* all_{name}"
        # Threads hand results to each other across barriers, and the compiler may move a restricted load past one.
        is_read_back = any(_is_loaded_and_stored(parameter, phase) for phase in self.kernel.phases)
        is_alone = not any(may_alias(parameter, other) for other in self.kernel.arrays if other is not parameter)
        restrict = " __restrict__" * (is_alone and not is_read_back)
        return f"{'const ' * (parameter.role == 'input')}{element}*{restrict} {name}"

    def _function(self, symbol: str, phase: Phase, parameters: list[str], names: Names) -> Iterator[str]:
        threads = self.kernel.threads
        phase = replace(phase, body=with_barriers(phase.body, threads))
        aligned = {b for b in (*self.kernel.arrays, *self.kernel.scratch) if b.role not in ("private", "tile")}
        body = [self._scratch(buffer, names) for buffer in _buffers_of(phase) if buffer not in aligned]
        body += PhaseBody(phase, threads, names, aligned.difference(self.misaligned)).lines()
        yield f"// Grid: {written_out(phase.tasks)}. Block: {' x '.join(str(t.count) for t in threads) or 1}."
        yield f'extern "C" __global__ void __launch_bounds__({math.prod(self.block)}) {symbol}('
        yield ",\n".join(indented(parameters))
        yield ") {"
        yield from (f"    const index_t {thread} = threadIdx.{thread.name[1]};" for thread in threads)
        if re.search(r"\bthread\b", "\n".join(body)):
            strides = [math.prod(inner.count for inner in threads[:place]) for place in range(len(threads))]
            yield f"    const int thread = {written_out(sum((t.index * s for t, s in zip(threads, strides)), ZERO))};"
        yield from indented(body)
        yield "}"

    def _scratch(self, buffer: Buffer, names: Names) -> str:
        assert buffer.size is not None
        element, name, size = type_of(buffer.dtype), names.of(buffer, buffer.name), written_out(buffer.size)
        if buffer not in self.in_device_memory:
            return f"{'__shared__ ' * (buffer.role == 'tile')}{element} {name}[{size}];"
        owner = "(long long)blockIdx.x" + f" * {math.prod(self.block)} + thread" * (buffer.role == "private")
        return f"{element}* const {name} = all_{name} + ({owner}) * ({size});"


def _buffers_of(phase: Phase) -> dict[Buffer, None]:
    return dict.fromkeys(s.buffer for s in walk(phase.body) if isinstance(s, MemoryAccess))


def _is_loaded_and_stored(buffer: Buffer, phase: Phase) -> bool:
    accesses = (s for s in walk(phase.body) if isinstance(s, MemoryAccess) and s.buffer is buffer)
    return len({isinstance(access, Store) for access in accesses}) == 2


@cache
def _paragraphs() -> dict[str, str]:
    """The definitions in `helpers.cuh` by name, each after those that it uses."""
    paragraphs = Path(__file__).with_name("helpers.cuh").read_text(encoding="ascii").strip().split("\n\n")
    return {found[1] or found[2]: text for text in paragraphs if (found := _DEFINED.search(text))}


def _helpers_for(code: str) -> list[str]:
    """The definitions that `code` needs, so that its source is self-contained and short."""
    wanted, chosen = _words(code), []
    for name, text in reversed(_paragraphs().items()):
        if name in wanted:
            wanted |= _words(text)
            chosen.append(text)
    return chosen[::-1]


def _words(code: str) -> set[str]:
    return set(re.findall(r"\w+", re.sub(r"//.*", "", code)))
