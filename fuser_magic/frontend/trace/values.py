"""What an expression evaluates to during capture.

A value is a `Guarded`, an `Array`, one of the few classes below, or a plain Python constant, tuple or list of values.
None of these ever reaches the user's code.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray

from fuser_magic.graph.nodes import DType, Node, Shape
from fuser_magic.runtime.interrupts import reraise_if_interrupt

if TYPE_CHECKING:
    from fuser_magic.frontend.trace.storage import Existing, Temporary
    from fuser_magic.frontend.trace.trace import Trace
    from fuser_magic.frontend.trace.view_paths import ViewStep

Value: TypeAlias = Any
Parts: TypeAlias = tuple[Node, ...]
"""The contents of an array: one node, or the real and the imaginary part."""

MetaArray: TypeAlias = NDArray[Any]
"""An ndarray that is only ever asked for its address, shape, strides and dtype, and may have no memory behind it."""


class GraphBreak(Exception):
    """The region cannot take this step. The reason is for the user to read."""


class ResumableBreak(GraphBreak):
    """A new region could take this step, once the work so far is done."""


class ExpectedError(GraphBreak):
    """The step is going to raise or to warn."""


class ScalarBreak(GraphBreak):
    """Python must take this step, which is no array work."""


class EscapingValue(GraphBreak):
    """Something that an earlier step made cannot outlive the region, so the region must end before that step."""

    def __init__(self, reason: str, step: int) -> None:
        super().__init__(reason)
        self.step = step


@contextlib.contextmanager
def expecting_errors() -> Iterator[None]:
    """Where NumPy or Python objects during capture, the original code runs and raises the error itself."""
    try:
        with np.errstate(all="raise"):
            yield
    except GraphBreak:
        raise
    except Exception as error:
        reraise_if_interrupt(error)
        raise ExpectedError(f"NumPy or Python has a complaint of its own here ({type(error).__name__})") from None


@dataclass(frozen=True, eq=False)
class Guarded:
    """A Python value that each run fetches or computes anew. It is opaque: `HostProgram` answers queries about it."""

    name: str  # in the generated code
    kind: type  # guarded as soon as the value is made
    fixed: bool = False  # the guards imply its value, as of a size; it is still not compiled into kernels


@dataclass(frozen=True)
class Method:
    """The spelling `x.name(...)`."""

    owner: type
    name: str

    def __call__(self, receiver: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(receiver, self.name)(*args, **kwargs)


@dataclass(frozen=True)
class Property:
    """The spelling `array.name`."""

    name: str

    def __call__(self, receiver: Any) -> Any:
        return getattr(receiver, self.name)


@dataclass(frozen=True, eq=False)
class Bound:
    """A method with its receiver: one of the table's, or a function of the user's class."""

    method: Method | Guarded
    receiver: Value


class Transient:
    """A value that exists only inside a region. If it is needed afterwards, the region ends before `step`."""

    step: int
    why: str


@dataclass(eq=False)
class Iteration(Transient):
    """What `zip`, `enumerate` or a generator expression gives: items to be taken once."""

    items: list[Value]
    step: int
    why: str = "an iterator is passed on"
    is_taken: bool = False


class Symbolic(NDArrayOperatorsMixin):
    """Answers NumPy's protocols from the table of operations, so that compositions are written as NumPy code."""

    trace: Trace
    dtype: DType

    __hash__ = object.__hash__

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Value, **kwargs: Value) -> Any:
        return self.trace.apply(ufunc, *args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Sequence[Value], kwargs: dict[str, Value]) -> Any:
        return self.trace.apply(function, *args, **kwargs)

    def __getitem__(self, key: Value) -> Any:
        return self.trace.apply(operator.getitem, self, key)

    def __setitem__(self, key: Value, value: Value) -> None:
        self.trace.apply(operator.setitem, self, key, value)

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        return self.trace.apply(Method(np.ndarray, "astype"), self, dtype, copy=copy)


@dataclass(eq=False, repr=False)
class Array(Symbolic):
    """An ndarray, or a NumPy scalar that a kernel computes."""

    trace: Trace
    meta: MetaArray
    memory: Existing | Temporary
    parent: Array | None = None  # of a view...
    derive: Callable[[Any], Any] | None = None  # ...with the function that makes the real view of the real parent...
    path: tuple[ViewStep, ...] = ()  # ...and, in a temporary, the way from its contents to ours
    is_scalar: bool = False
    as_python: bool = False  # the scalar is to become a Python number
    label: str = ""  # how the user spells it

    def __post_init__(self) -> None:
        self.dtype = self.meta.dtype
        self.shape: Shape = self.meta.shape
        self.ndim, self.size = self.meta.ndim, self.meta.size

    @property
    def parts(self) -> Parts:
        """Its contents at this moment."""
        if not self.size:
            raise GraphBreak("an array is empty")
        return self.memory.read(self)

    @property
    def node(self) -> Node:
        if self.dtype.kind == "c":
            raise GraphBreak("this operation is not fused for complex numbers")
        return self.parts[0]

    def __repr__(self) -> str:
        return f"<array {self.dtype}{list(self.shape)}>"


@dataclass(eq=False, repr=False)
class Selection(Symbolic, Transient):
    """`values[mask]`, whose length depends on the data. Work on it is done in place of all elements, under the mask."""

    trace: Trace
    values: Array
    mask: Node  # over the leading axes of `values`
    step: int
    why: str = "the length of a masked selection depends on the data"

    def __post_init__(self) -> None:
        self.dtype = self.values.dtype
        self.trailing = self.values.shape[len(self.mask.shape) :]

    @property
    def chosen(self) -> Node:
        """The mask, lined up with `values`."""
        return self.trace.builder.reshape(self.mask, self.mask.shape + (1,) * len(self.trailing))


def kind_of(value: Value) -> type:
    return value.kind if isinstance(value, Guarded) else type(value)


def is_none(value: Value) -> bool:
    return kind_of(value) is type(None)


def leaves(value: Value) -> Iterator[Value]:
    if isinstance(value, tuple | list):
        for item in value:
            yield from leaves(item)
    elif isinstance(value, slice):
        yield from leaves((value.start, value.stop, value.step))
    else:
        yield value
