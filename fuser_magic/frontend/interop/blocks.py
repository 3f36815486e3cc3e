"""Fused work as a value that can be sent to another process, and that is called there on one block at a time.

What travels is a list of NumPy calls. Each worker captures it against the blocks that it meets, since only it knows
their strides and its own processor. This module does not import Dask.
"""

from __future__ import annotations

import functools
import operator
import os
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import fuser_magic.frontend.ops  # noqa: F401  (fills the table)
from fuser_magic.frontend.ops.elementwise import declare_scipy
from fuser_magic.frontend.trace.breaks import GraphBreak
from fuser_magic.frontend.trace.outputs import Outputs, Unneeded
from fuser_magic.frontend.trace.places import Places
from fuser_magic.frontend.trace.region import Ending, Region
from fuser_magic.frontend.trace.trace import Trace
from fuser_magic.frontend.trace.values import Value
from fuser_magic.graph.nodes import Origin
from fuser_magic.program.ir import NAMESPACE, VALUES
from fuser_magic.program.kernels import Executable
from fuser_magic.program.passes import optimised
from fuser_magic.program.python import CompiledProgram

_MOST_RECIPES, _MOST_PROGRAMS = 128, 16  # blocks at the edges have shapes of their own
_RESULT = -1
_WARNED: dict[str, Any] = {"__name__": __name__}

OBSERVERS: list[Callable[..., Any]] = []
"""The last one, if there is any, runs each task. `--time` logs them so."""


class Slot(NamedTuple):
    """The operands come first, and then the result of each call."""

    place: int


class Call(NamedTuple):
    function: Any
    args: tuple[Any, ...]  # slots and constants
    origin: Origin
    names: tuple[str, ...] = ()


class Recipe(NamedTuple):
    operands: tuple[str, ...]  # as the user spells them
    calls: tuple[Call, ...]

    def by_numpy(self, operands: Sequence[Any]) -> Any:
        slots = list(operands)
        for call in self.calls:
            slots.append(call.function(*_looked_up(call.args, slots)))
        return slots[-1]

    def captured(self, operands: Sequence[Any], dry: bool = False) -> Region:
        """A region that takes the operands from `values`, and leaves its result there."""
        declare_scipy()
        places = Places(Trace(dry=dry))
        try:
            return Outputs(places).region(Ending(0), Unneeded(), {_RESULT: self._traced(places.trace, operands)})
        finally:
            places.release()

    def _traced(self, t: Trace, operands: Sequence[Any]) -> Value:
        values, warned = t.guards.parameter(VALUES, operands), t.guards.parameter(NAMESPACE, _WARNED)
        slots: list[Value] = [t.guards.load(operator.getitem, values, place) for place in range(len(operands))]
        t.guards.labels.update(zip(slots, self.operands))
        for call in self.calls:
            index = t.warning_index("", call.origin.line, warned, call.origin)
            t.builder.origin = call.origin._replace(warning_index=index)
            slots.append(t.perform(call.function, *_looked_up(call.args, slots)))
            for name in call.names:
                t.name(slots[-1], name)
        return slots[-1]


def _looked_up(args: Sequence[Any], slots: Sequence[Any]) -> list[Any]:
    return [slots[arg.place] if isinstance(arg, Slot) else arg for arg in args]


class Fused:
    """The function that Dask maps over blocks."""

    __name__ = "fused"

    def __init__(self, recipe: Recipe) -> None:
        self.description = pickle.dumps(recipe)

    def __dask_tokenize__(self) -> bytes:
        return self.description

    def __call__(self, *operands: Any) -> Any:
        if observer := next(reversed(OBSERVERS), None):
            return observer(self.description, self._run, _known(self.description)[0].by_numpy, operands)
        return self._run(operands)

    def _run(self, operands: Sequence[Any]) -> Any:
        recipe, programs = _known(self.description)
        values = dict(enumerate(operands))
        outcomes = (program.run(_WARNED, (), values, _TASK) for program in programs[:])
        if not (outcome := next(filter(None, outcomes), False)) and (new := _compiled(recipe, operands)):
            programs[:] = [new, *programs[: _MOST_PROGRAMS - 1]]
            outcome = new.run(_WARNED, (), values, _TASK)
        return values[_RESULT] if outcome is True else recipe.by_numpy(operands)


class _Task:
    """The caller of a block's program."""

    threads: int | None = 1  # the others are Dask's to use
    filename = "<fused block>"

    def counters_for(self, executable: Executable) -> Any:
        return executable.new_counters()


_TASK = _Task()


@functools.lru_cache(_MOST_RECIPES)
def _known(description: bytes) -> tuple[Recipe, list[CompiledProgram]]:
    return pickle.loads(description), []


def _compiled(recipe: Recipe, operands: Sequence[Any]) -> CompiledProgram | None:
    try:
        compiled = CompiledProgram(optimised(recipe.captured(operands).program))
        compiled.load()
    except Exception as error:  # a graph break is for an empty block, say, or a masked array
        if not isinstance(error, GraphBreak) and os.environ.get("FUSER_MAGIC_RAISE"):
            raise
        return None
    return compiled
