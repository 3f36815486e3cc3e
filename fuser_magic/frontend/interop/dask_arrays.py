"""Dask arrays. Elementwise work is gathered until a result is needed, and then becomes one blockwise layer."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import dask.array as da
import numpy as np

from fuser_magic.frontend.interop.blocks import Call, Fused, Recipe, Slot
from fuser_magic.frontend.interop.wrapper import Wrapper, is_measure, measured, member_name
from fuser_magic.frontend.ops.operators import IN_PLACE, UFUNCS
from fuser_magic.frontend.trace.breaks import GraphBreak, ResumableBreak, expecting_errors
from fuser_magic.frontend.trace.classes import NUMBERS
from fuser_magic.frontend.trace.dry_arrays import meta
from fuser_magic.frontend.trace.effects import Action
from fuser_magic.frontend.trace.foreign import Realise
from fuser_magic.frontend.trace.table import TABLE, operation
from fuser_magic.frontend.trace.trace import Performed, Trace
from fuser_magic.frontend.trace.values import Array, Existing, Guarded, Method, Symbolic, Value, kind_of, leaves
from fuser_magic.graph.nodes import Shape
from fuser_magic.program import ir
from fuser_magic.program.passes import optimised
from fuser_magic.report.records import Launched

_MOST_CALLS = 500  # in one layer
_REDUCTIONS = "sum", "prod", "mean", "var", "std", "min", "max", "any", "all"
_LEFT_TO_DASK = {  # they only add to its graph
    *(getattr(module, prefix + name, None) for module in (np, da) for prefix in ("", "nan") for name in _REDUCTIONS),
    *(np.transpose, da.transpose, operator.getitem, *_REDUCTIONS, "T", "transpose"),
} - {None}
_AS_NUMPY: dict[Any, Any] = {
    **{function: function._ufunc for function in vars(da).values() if type(function) is type(da.exp)},
    **{function: getattr(operator, f"__{function.__name__[1:]}__") for function in IN_PLACE},  # Dask rebinds
    **{da.where: np.where, da.clip: np.clip, da.round: np.round},
}
_ELEMENTWISE = np.where, np.clip, np.round, *(Method(np.ndarray, name) for name in ("astype", "clip", "round"))


class Lazy(Wrapper):
    """A Dask array that exists, or one that `call` makes of other values."""

    kind, rank, is_lazy = da.Array, 1, True
    call: Call
    serial = 0  # later calls have larger ones

    @cached_property
    def model(self) -> Any:
        """What Dask itself makes of the work, on this run. No plan keeps it."""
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
        if is_measure(function):
            return measured(self.trace, function, self)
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
        """A `Lazy`, a host value that holds an ndarray or a number, or a constant."""
        t = self.trace
        if isinstance(value, Array):
            if not isinstance(value.memory, Existing) or t.accesses.writes:
                raise ResumableBreak("Dask takes a NumPy array only once that has been computed")
            t.guards.labels[host := t.real_view(value)] = value.label
            return host
        if isinstance(value, Lazy) or kind_of(value) in NUMBERS:
            return value
        if isinstance(value, Symbolic | tuple | list):
            raise GraphBreak(
                "it combines a Dask array with something other than a Dask array, a NumPy array or a number"
            )
        return t.guards.known(value)

    def _sample(self, operand: Value) -> Any:
        """Only its type and layout, which are guarded, decide what Dask makes of it."""
        return operand.model if isinstance(operand, Lazy) else self.trace.guards.sample(operand)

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
        result = Lazy(t)
        result.call, result.model = Call(by_numpy, tuple(args), t.builder.origin), model
        result.serial = len(t.performed)
        recipe, operands = result._recipe(depth=1)
        recipe.captured(
            [_block_of(self._sample(operand), model) for operand in operands], dry=True
        )  # stops unless it fuses
        t.performed.append(Performed(tuple, (), {}, None, t.builder.origin, is_work=True))
        return result

    def _recipe(self, depth: float = math.inf) -> tuple[Recipe, list[Value]]:
        """The calls that lead to this array, and their operands."""
        steps, pending = {self: None}, [self]
        operands: dict[Value, None] = {}
        while pending:
            for arg in pending.pop().call.args:
                if isinstance(arg, Lazy) and not arg.guarded and len(steps) < min(depth, _MOST_CALLS):
                    pending += [] if arg in steps else [arg]
                    steps[arg] = None
                elif isinstance(arg, Guarded) or (isinstance(arg, Lazy) and arg not in steps):
                    operands[arg] = None
        ordered = sorted(steps, key=lambda step: step.serial)
        slots = {id(value): Slot(place) for place, value in enumerate([*operands, *ordered])}
        calls = [step.call._replace(args=tuple(slots.get(id(arg), arg) for arg in step.call.args)) for step in ordered]
        labels = [arg.label if isinstance(arg, Lazy) else self.trace.guards.labels.get(arg, "") for arg in operands]
        return Recipe(tuple(labels), tuple(calls)), list(operands)

    @cached_property
    def layer(self) -> Guarded:
        """The Dask array, which the plan makes on each run. Each layer starts from arrays that exist."""
        t, (recipe, operands) = self.trace, self._recipe()
        region = recipe.captured([_block_of(self._sample(operand), self.model) for operand in operands], dry=True)
        if region.graph:
            kernels = optimised(region.program).kernels
            counters = [(0, 0.0)] * len(kernels)
            deferred = partial(
                Launched, graph=region.graph, kernels=kernels, counters=counters, operations=region.work, timing=None
            )
            t.log.record(Action.CALL, self, ir.Call(_report, (ir.CALLER, deferred)))
        given = [(operand.guarded or operand.layer) if isinstance(operand, Lazy) else operand for operand in operands]
        layer: Guarded = t.guards.call(partial(_mapped, Fused(recipe), self.dtype), *given)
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
    """An operand as the largest block of the result meets it."""
    if type(value) in NUMBERS:
        return value
    extents: Shape = result.chunksize[result.ndim - value.ndim :]
    return meta(map(min, value.shape, extents), value.dtype)


def _mapped(fused: Fused, dtype: Any, *operands: Any) -> Any:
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


WRAPPERS = {da.Array: Lazy}
