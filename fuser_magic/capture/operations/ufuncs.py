"""What all ufuncs share: promotion, broadcasting, the result's layout, `out=`, `where=` and masked selections."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from fuser_magic.capture.abstract.table import PURE, TABLE, Operation
from fuser_magic.capture.abstract.trace import Trace
from fuser_magic.capture.abstract.values import Array, Parts, Selection, Stop, Value, current, foreseeing
from fuser_magic.graph.nodes import BOOL, FLOAT16, FLOAT32, DType, Node
from fuser_magic.graph.primitives import PRIMITIVES

Lowering: TypeAlias = Callable[..., Node | tuple[Node, ...]]
"""From the builder and one node for each operand, to a node for each result."""

COMPLEX_LOWERINGS: dict[np.ufunc, Callable[..., Parts]] = {}
"""From the builder and the parts of each operand, to the parts of the result."""

_COMPARISONS = np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal


def declare_ufunc(family: str, ufunc: np.ufunc, lowering: Lowering | None = None, kinds: str = "biuf") -> None:
    """Without a lowering it is the primitive of the same name. `kinds` are those of the loops that it serves."""
    TABLE[ufunc] = Operation(family, Ufunc(ufunc, lowering, kinds))
    PURE.add(ufunc)


@dataclass(frozen=True)
class Ufunc:
    ufunc: np.ufunc
    lowering: Lowering | None = None
    kinds: str = "biuf"

    def __call__(
        self,
        t: Trace,
        *operands: Value,
        out: Value = None,
        where: Value = True,
        dtype: Any = None,
        casting: Any = "same_kind",
    ) -> Value:
        ufunc, builder = self.ufunc, t.builder
        operands, targets = operands[: ufunc.nin], operands[ufunc.nin :] or (out if isinstance(out, tuple) else (out,))
        targets = tuple(target for target in targets if current(target) is not None)
        if len(targets) not in (0, ufunc.nout) or not all(isinstance(target, Array) for target in targets):
            raise Stop("`out` is not a plain array")
        values, selection = unmasked(t, operands)
        mask = selection.chosen if selection else None
        if current(where) is not True or (selection and targets):
            if selection or not targets or t.array(where).dtype != BOOL:
                raise Stop("`where` needs a boolean mask and an `out` array, and no masked selection")
            mask = t.array(where).node

        dtypes = self._loop(t, values, targets, dtype, casting)
        arrays = [value for value in values if isinstance(value, Array)]
        with foreseeing():
            shape = np.broadcast_shapes(*(array.shape for array in (*arrays, *targets)), mask.shape if mask else ())
        if any(target.shape != shape for target in targets):
            raise Stop("the result does not fit `out`")
        inputs = [converted(t, value, loop, mask) for value, loop in zip(values, dtypes)]
        results = self._lower(t, inputs, dtypes[ufunc.nin :], mask)
        results = [tuple(builder.broadcast(part, shape) for part in parts) for parts in results]
        made: list[Value] = [t.new(parts, arrays, scalar=True) for parts in results]
        for target, result in zip(targets, made):
            t.write(target, blended(t, mask, converted(t, result, target.dtype, mask), target))
        if selection:
            made = [Selection(t, result, selection.mask, selection.step) for result in made]
        return tuple(targets or made) if ufunc.nout > 1 else (targets or made)[0]

    def _loop(
        self, t: Trace, values: Sequence[Value], targets: Sequence[Array], dtype: Any, casting: Any
    ) -> Sequence[DType]:
        """The dtypes that NumPy would compute in."""
        ufunc, given = self.ufunc, [promotion_key(t, value) for value in values]
        integers = [key for key in given if isinstance(key, np.dtype) and key.kind in "iu"]
        if ufunc in _COMPARISONS and integers:  # NumPy compares with a Python integer of any size, by a loop apart
            given = [integers[0] if key is int else key for key in given]
        chosen = {} if dtype is None else {"signature": (None,) * ufunc.nin + (dtype,) * ufunc.nout}
        with foreseeing():
            outputs = [target.dtype for target in targets] or [None] * ufunc.nout
            dtypes = ufunc.resolve_dtypes((*given, *outputs), casting=casting, **chosen)
        is_served = ufunc in COMPLEX_LOWERINGS if dtypes[0].kind == "c" else dtypes[0].kind in self.kinds
        if not is_served or any(loop != dtypes[0] or loop.char in "gG" for loop in dtypes[: ufunc.nin]):
            raise Stop(f"`{ufunc.__name__}` does not fuse for {' and '.join(map(str, dtypes[: ufunc.nin]))}")
        return dtypes

    def _lower(self, t: Trace, inputs: Sequence[Parts], dtypes: Sequence[DType], mask: Node | None) -> list[Parts]:
        builder, name = t.builder, self.ufunc.__name__
        if mask is not None and (name not in PRIMITIVES or PRIMITIVES[name].warns):
            inputs = [harmless(t, parts, mask, 0 if name == "arctanh" else 1) for parts in inputs]
        if len(inputs[0]) == 2:
            return [COMPLEX_LOWERINGS[self.ufunc](builder, *inputs)]
        nodes = [parts[0] for parts in inputs]
        if self.lowering is None:
            node = builder.apply(name, *nodes)
            return [(t.may_fail(node) if name == "power" and node.dtype.kind == "i" else node,)]
        results = self.lowering(builder, *(builder.cast(n, FLOAT32) if n.dtype == FLOAT16 else n for n in nodes))
        return [(builder.cast(n, d),) for n, d in zip(results if isinstance(results, tuple) else [results], dtypes)]


def promotion_key(t: Trace, value: Value) -> Any:
    """A dtype, or the type of a Python number, which is weak."""
    if isinstance(value, Array | Selection):
        return value.dtype
    return type(current(value)) if type(current(value)) in (int, float, complex) else t.dtype_of(value)


def common_dtype(t: Trace, values: Sequence[Value]) -> DType:
    keys = [promotion_key(t, value) for value in values]
    return np.result_type(*(key(0) if isinstance(key, type) else key for key in keys))


def converted(t: Trace, value: Value, dtype: DType, mask: Node | None = None) -> Parts:
    """The contents of an array or a number, cast to `dtype`. Elements outside the mask give no warning."""
    if not isinstance(value, Array):
        return t.number(value, dtype)
    builder, parts = t.builder, value.parts
    if mask is not None and not np.can_cast(value.dtype, dtype):
        parts = harmless(t, parts, mask, 1)
    if dtype.kind == "c":
        real = np.dtype(dtype.char.lower())
        imaginary = parts[1] if len(parts) == 2 else builder.broadcast(builder.constant(0, real), value.shape)
        return builder.cast(parts[0], real), builder.cast(imaginary, real)
    if len(parts) == 2:
        raise Stop("complex values would lose their imaginary parts")
    return (builder.cast(parts[0], dtype),)


def harmless(t: Trace, parts: Parts, mask: Node, value: int) -> Parts:
    """Puts a value that no operation objects to where the mask is off. Literals stay, for their fast paths."""
    return tuple(part if part.label == "constant" else t.builder.apply("where", mask, part, value) for part in parts)


def blended(t: Trace, mask: Node | None, new: Parts, old: Array) -> Parts:
    if mask is not None:
        new = tuple(t.builder.apply("where", mask, *pair) for pair in zip(new, old.parts))
    return tuple(t.builder.broadcast(part, old.shape) for part in new)


def unmasked(t: Trace, operands: Sequence[Value]) -> tuple[list[Value], Selection | None]:
    """Arrays and numbers to work on in place of `operands`, and the selection that the result then is, if any."""
    values = [t.array(value) if isinstance(value, tuple | list) else value for value in operands]
    selection = min((v for v in values if isinstance(v, Selection)), key=lambda v: v.step, default=None)
    for value in values if selection else ():
        assert selection
        if isinstance(value, Selection) and (value.mask, value.values.ndim) != (selection.mask, selection.values.ndim):
            raise Stop("it combines selections by different masks")
        if isinstance(value, Array) and value.ndim > len(selection.trailing):
            raise Stop("it combines a masked selection with a whole array")
    return [value.values if isinstance(value, Selection) else value for value in values], selection
