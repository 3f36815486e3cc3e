"""Dask arrays. Elementwise work is recorded until a result is needed, and then becomes one blockwise layer."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import dask.array as da
import numpy as np

from fuser_magic.frontend.interop.blocks import Fused, Slot, Tape, TapeEntry
from fuser_magic.frontend.interop.wrapper import (
    REDUCTION_NAMES,
    Wrapper,
    is_shape_query,
    member_name,
    reductions_in,
    shape_query,
)
from fuser_magic.frontend.ops.operators import IN_PLACE, UFUNCS
from fuser_magic.frontend.trace.breaks import GraphBreak, ResumableBreak, expecting_errors
from fuser_magic.frontend.trace.classes import NUMBERS
from fuser_magic.frontend.trace.dry_arrays import meta
from fuser_magic.frontend.trace.effects import Action
from fuser_magic.frontend.trace.foreign import Realise
from fuser_magic.frontend.trace.region import Region
from fuser_magic.frontend.trace.table import TABLE, operation
from fuser_magic.frontend.trace.trace import Performed, Trace
from fuser_magic.frontend.trace.values import Array, Existing, Guarded, Method, Symbolic, Value, kind_of, leaves
from fuser_magic.graph.nodes import Shape
from fuser_magic.program.ir import CALLER, Call
from fuser_magic.program.passes import optimised
from fuser_magic.report.records import Launched

_MOST_CALLS = 500  # in one layer
_LEFT_TO_DASK = {  # these only add to Dask's graph
    *(*reductions_in(np), *reductions_in(da), *REDUCTION_NAMES),
    *(np.transpose, da.transpose, operator.getitem, "T", "transpose"),
}
_AS_NUMPY: dict[Any, Any] = {
    **{function: function._ufunc for function in vars(da).values() if type(function) is type(da.exp)},
    **{function: getattr(operator, f"__{function.__name__[1:]}__") for function in IN_PLACE},  # Dask rebinds
    **{da.where: np.where, da.clip: np.clip, da.round: np.round},
}
_ELEMENTWISE = np.where, np.clip, np.round, *(Method(np.ndarray, name) for name in ("astype", "clip", "round"))


class DaskArray(Wrapper):
    """A Dask array that exists, or one that `call` makes of other values."""

    kind, rank, is_lazy = da.Array, 1, True
    call: TapeEntry
    serial = 0  # orders the calls as they were made

    @cached_property
    def model(self) -> Any:
        """The array that Dask itself builds for this work during capture. Compiled regions do not keep it."""
        assert self.guarded
        if not self.trace.guards.ask(_layout, self.guarded):
            raise GraphBreak("the Dask array has chunks of unknown size, or blocks that are not plain NumPy arrays")
        return self.trace.guards.sample(self.guarded)

    shape = property(lambda self: self.model.shape)
    dtype = property(lambda self: self.model.dtype)
    ndim = property(lambda self: self.model.ndim)
    size = property(lambda self: self.model.size)

    def operate(self, function: Any, *args: Value, **kwargs: Value) -> Value:
        name = member_name(function)
        if is_shape_query(function):
            return shape_query(self.trace, function, self)
        if (name or function) in _LEFT_TO_DASK and args and args[0] is self:
            if any(isinstance(leaf, Symbolic) for leaf in leaves((args[1:], tuple(kwargs.values())))):
                self.refuse(function)
            known = self.trace.guards.known
            return self.ask(function, *known(args[1:]), **{key: known(value) for key, value in kwargs.items()})
        by_numpy = _AS_NUMPY.get(function, function)
        is_ufunc = by_numpy in UFUNCS or isinstance(by_numpy, np.ufunc)
        writes = function in IN_PLACE and isinstance(args[0], Array)
        if kwargs or writes or not (is_ufunc or by_numpy in _ELEMENTWISE):
            self.refuse(function)
        self.refuse_positional_out(by_numpy, args)
        return self._elementwise(function, by_numpy, [self._operand(arg) for arg in args])

    def ask(self, function: Any, /, *args: Value, of: Guarded | None = None, **kwargs: Value) -> Value:
        return super().ask(function, *args, of=self.guarded or self.layer, **kwargs)

    def _operand(self, value: Value) -> Value:
        """A `DaskArray`, a guarded ndarray or number, or a constant."""
        t = self.trace
        if isinstance(value, Array):
            if not isinstance(value.memory, Existing) or t.accesses.writes:
                raise ResumableBreak("Dask takes a NumPy array only once that has been computed")
            t.guards.labels[guarded := t.real_view(value)] = value.label
            return guarded
        if isinstance(value, DaskArray) or kind_of(value) in NUMBERS:
            return value
        if isinstance(value, Symbolic | tuple | list):
            raise GraphBreak("a Dask array fuses only with Dask arrays, NumPy arrays and numbers")
        return t.guards.known(value)

    def _sample(self, operand: Value) -> Any:
        """The operand's value during capture. Dask's result depends only on its type and layout, which are guarded."""
        return operand.model if isinstance(operand, DaskArray) else self.trace.guards.sample(operand)

    def _elementwise(self, function: Any, by_numpy: Any, args: Sequence[Value]) -> Value:
        t, real = self.trace, list(map(self._sample, args))
        with expecting_errors():
            model = function(*real)
        if not isinstance(model, da.Array) or (by_numpy is np.where and np.isscalar(real[0])):
            self.refuse(function)
        for arg, own in zip(args, real):
            if model is own:
                return arg
        if any(isinstance(arg, Guarded) and issubclass(arg.kind, int | np.integer) for arg in args):
            samples = (np.ones(1, own.dtype) if isinstance(own, np.ndarray | da.Array) else None for own in real)
            t.guards.call(_attempt, by_numpy, *(a if s is None else t.guards.fixed(s) for a, s in zip(args, samples)))
        result = DaskArray(t)
        result.call, result.model = TapeEntry(by_numpy, tuple(args), t.builder.origin), model
        result.serial = len(t.performed)
        result._dry_run(*result._tape(depth=1))  # a graph break unless the call fuses
        t.performed.append(Performed(tuple, (), {}, None, t.builder.origin, is_work=True))
        return result

    def _tape(self, depth: float = math.inf) -> tuple[Tape, list[Value]]:
        """The calls that lead to this array, and their operands."""
        steps, pending = {self: None}, [self]
        operands: dict[Value, None] = {}
        while pending:
            for arg in pending.pop().call.args:
                if isinstance(arg, DaskArray) and not arg.guarded and len(steps) < min(depth, _MOST_CALLS):
                    pending += [] if arg in steps else [arg]
                    steps[arg] = None
                elif isinstance(arg, Guarded) or (isinstance(arg, DaskArray) and arg not in steps):
                    operands[arg] = None
        ordered = sorted(steps, key=lambda step: step.serial)
        slots = {id(value): Slot(place) for place, value in enumerate([*operands, *ordered])}
        calls = [step.call._replace(args=tuple(slots.get(id(arg), arg) for arg in step.call.args)) for step in ordered]
        labels = [x.label if isinstance(x, DaskArray) else self.trace.guards.labels.get(x, "") for x in operands]
        return Tape(tuple(labels), tuple(calls)), list(operands)

    def _dry_run(self, tape: Tape, operands: Sequence[Value]) -> Region:
        return tape.captured([_block_of(self._sample(operand), self.model) for operand in operands], dry=True)

    @cached_property
    def layer(self) -> Guarded:
        """The Dask array, which the program makes on each run. Each layer starts from arrays that exist."""
        t, (tape, operands) = self.trace, self._tape()
        region = self._dry_run(tape, operands)
        if region.graph:
            kernels = optimised(region.program).kernels
            counters = [(0, 0.0)] * len(kernels)
            deferred = partial(
                Launched, graph=region.graph, kernels=kernels, counters=counters, operations=region.work, timing=None
            )
            t.log.record(Action.CALL, self, Call(_report, (CALLER, deferred)))
        given = [(arg.guarded or arg.layer) if isinstance(arg, DaskArray) else arg for arg in operands]
        layer: Guarded = t.guards.call(partial(_blockwise, Fused(tape), self.dtype), *given)
        return layer

    def take_name(self, name: str, is_inner: bool) -> None:
        super().take_name(name, is_inner)
        if not self.guarded:
            self.call = self.call._replace(names=(*self.call.names, name))

    def rebuild(self, real: Realise) -> Value:
        return self.layer


def _attempt(function: Any, *samples: Any) -> None:
    """Dask raises at once for an integer that does not suit its array, so each run's integers must be tried."""
    with np.errstate(all="ignore"):
        function(*samples)


def _layout(array: Any) -> tuple[Any, ...]:
    is_plain = type(array._meta) in (np.ndarray, np.memmap) and not any(map(math.isnan, array.shape))
    return (array.dtype, array.chunks) if is_plain else ()


def _block_of(value: Any, result: Any) -> Any:
    """A meta array for the part of an operand that the result's largest block reads."""
    if type(value) in NUMBERS:
        return value
    extents: Shape = result.chunksize[result.ndim - value.ndim :]
    return meta(map(min, value.shape, extents), value.dtype)


def _blockwise(fused: Fused, dtype: Any, *operands: Any) -> Any:
    rank = max(map(np.ndim, operands))
    indexed = [
        (value, tuple(range(rank - value.ndim, rank)) if isinstance(value, da.Array) or np.ndim(value) else None)
        for value in operands
    ]
    blank = np.empty((0,) * rank, dtype)
    blockwise: Any = da.blockwise
    return blockwise(fused, tuple(range(rank)), *(part for pair in indexed for part in pair), meta=blank, token="fused")


def _report(caller: Any, deferred: partial[Launched]) -> None:
    caller.note_deferred(deferred)


@operation("", *(function for function in (*_AS_NUMPY, *_LEFT_TO_DASK) if callable(function) and function not in TABLE))
def _without_dask_operands(t: Trace, *operands: Value, **options: Value) -> None:
    raise GraphBreak("Dask's functions fuse only on Dask arrays")


WRAPPERS = {da.Array: DaskArray}
