"""`np.memmap`. Arithmetic on one gives plain arrays, but its views, copies and `argmax` are memmaps again."""

from __future__ import annotations

import operator
from functools import cached_property
from typing import Any

import numpy as np

from fuser_magic.frontend.interop.wrapper import INDICES, Wrapper, member_name
from fuser_magic.frontend.ops.operators import IN_PLACE, UFUNCS
from fuser_magic.frontend.trace.breaks import EscapingValue, GraphBreak
from fuser_magic.frontend.trace.foreign import Realise
from fuser_magic.frontend.trace.table import TABLE, name_of
from fuser_magic.frontend.trace.values import Array, Existing, Guarded, Symbolic, Value, kind_of, leaves

_GIVE_PLAIN_RESULTS = frozenset({*UFUNCS, *IN_PLACE, np.where, np.clip, operator.setitem, len})
_PLAIN_MEMBERS = "clip", "fill", "shape", "ndim", "size", "dtype", "itemsize", "nbytes"


class Memmap(Wrapper):
    kind, rank = np.memmap, 0
    copied_at = 0  # the step that made it, if it is a copy

    @cached_property
    def array(self) -> Array:
        assert self.guarded
        self.trace.guards.labels[self.guarded] = self.label
        return self.trace.adopt(self.guarded)

    def operate(self, function: Any, *args: Value, **kwargs: Value) -> Value:
        t, name = self.trace, member_name(function)
        is_reduced = function in TABLE and TABLE[function].family == "Reductions" and "arg" not in name_of(function)
        is_indexed = function is operator.getitem and args[0] is self
        has_arrays = any(isinstance(leaf, Symbolic) for leaf in leaves(args[1:]))
        if (is_indexed and not has_arrays) or function is np.asarray or name in ("T", "transpose"):
            return self._view(function, *args, **kwargs)
        is_copied = name in ("astype", "copy") and args[0] is self
        is_plain = isinstance(function, np.ufunc) or function in _GIVE_PLAIN_RESULTS or name in _PLAIN_MEMBERS
        if not (is_plain or is_copied or is_indexed or is_reduced):
            self.refuse(function)
        result = t.perform(function, *map(_unwrapped, args), **{key: _unwrapped(v) for key, v in kwargs.items()})
        for operand in (*args, *kwargs.values()):
            if isinstance(operand, Memmap) and result is operand.array:
                return operand
        if not is_copied:
            return result
        copy = Memmap(t)
        copy.array, copy.copied_at = result, t.step
        return copy

    def _view(self, function: Any, *args: Value, **kwargs: Value) -> Value:
        """The program makes the view on each run, so a loop over the pieces of a file is compiled once."""
        if not self.guarded or kwargs or (function is np.asarray and len(args) > 1):
            self.refuse(function)
        parts = [part for key in args[1:] for part in (key if isinstance(key, tuple) else [key])]
        if any(isinstance(part, tuple | list) for part in parts):
            self.refuse(function)
        for leaf in leaves(args[1:]):
            if kind_of(self.trace.guards.known(leaf) if kind_of(leaf) is slice else leaf) not in (*INDICES, slice):
                raise GraphBreak("an index is not an integer or a slice")
        view = self.ask(function, *args[1:])
        if isinstance(view, Guarded):
            assert isinstance(self.array.memory, Existing)
            self.trace.accesses.peek(self.array.memory, self.array.meta)
        return view

    def rebuild(self, real: Realise) -> Value:
        raise EscapingValue("a copy of a memmap is a memmap, which NumPy must make", self.copied_at)


def _unwrapped(value: Value) -> Value:
    return value.array if isinstance(value, Memmap) else value


WRAPPERS = {np.memmap: Memmap}
