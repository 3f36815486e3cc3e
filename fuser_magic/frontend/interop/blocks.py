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
from typing import Any, NamedTuple, TypeAlias

import fuser_magic.frontend.ops  # noqa: F401  (fills the table)
from fuser_magic.backends import Program, ProgramOptions
from fuser_magic.frontend.ops.elementwise import declare_scipy
from fuser_magic.frontend.trace.places import Places
from fuser_magic.frontend.trace.region import Ending, Region, Unneeded
from fuser_magic.frontend.trace.trace import Trace, WarningSite
from fuser_magic.frontend.trace.values import GraphBreak, Value
from fuser_magic.graph.nodes import Origin
from fuser_magic.jit.compiled_region import defined, guarded, listed, warning
from fuser_magic.loops.ir import Fault
from fuser_magic.runtime import float_errors
from fuser_magic.timing import tasks

_MOST_RECIPES, _MOST_PLANS = 128, 16  # blocks at the edges have shapes of their own
_RESULT = -1
_FILENAME = "<fused block>"
_WARNED: dict[str, Any] = {"__name__": __name__}

_Plan: TypeAlias = Callable[[Sequence[Any]], Any]
"""Gives the result, or False if a guard fails, or None if NumPy is to do the work."""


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
            return Ending(places).region(0, Unneeded(), {_RESULT: self._traced(places.trace, operands)}, [])
        finally:
            places.release()

    def _traced(self, t: Trace, operands: Sequence[Any]) -> Value:
        values, warned = t.host.parameter("values", operands), t.host.parameter("namespace", _WARNED)
        slots: list[Value] = [t.host.load(operator.getitem, values, place) for place in range(len(operands))]
        t.host.labels.update(zip(slots, self.operands))
        for call in self.calls:
            site = t.site_of(WarningSite("", call.origin.line, warned), call.origin)
            t.builder.origin = call.origin._replace(site=site)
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
        if tasks.LOGS:
            return tasks.logged(self.description, self._run, _known(self.description)[0].by_numpy, operands)
        return self._run(operands)

    def _run(self, operands: Sequence[Any]) -> Any:
        recipe, plans = _known(self.description)
        result = next((result for plan in plans[:] if (result := plan(operands)) is not False), False)
        if result is False and (new := _planned(recipe, operands)):
            plans[:] = [new, *plans[: _MOST_PLANS - 1]]
            result = new(operands)
        return recipe.by_numpy(operands) if result is False or result is None else result


@functools.lru_cache(_MOST_RECIPES)
def _known(description: bytes) -> tuple[Recipe, list[_Plan]]:
    return pickle.loads(description), []


def _planned(recipe: Recipe, operands: Sequence[Any]) -> _Plan | None:
    try:
        region = recipe.captured(operands)
        if program := program_of(region):
            program.load()
    except Exception as error:  # a `GraphBreak` is for an empty block, say, or a masked array
        if not isinstance(error, GraphBreak) and os.environ.get("FUSER_MAGIC_RAISE"):
            raise
        return None
    body = [
        "values = dict(enumerate(operands))",
        *guarded(region, [*region.guards, *region.allocations]),
        f"if (faults := launch({listed(region.arrays)}, {listed(region.scalars)})) is None: return None",
        *region.effects,
        *warning(region, repr(_FILENAME)),
        f"return values[{_RESULT}]",
    ]
    plan: _Plan = defined(
        "operands", body, region, {"launch": functools.partial(_launch, program), "namespace": _WARNED}
    )
    return plan


def program_of(region: Region) -> Program | None:
    return Program(region.graph, region.placements, ProgramOptions()) if region.graph else None


def _launch(program: Program | None, arrays: tuple[Any, ...], scalars: tuple[Any, ...]) -> Sequence[Fault] | None:
    if program is None or (mode := float_errors.float_mode()).watches_underflow:
        return None
    faults = program.run(arrays, scalars, program.new_counters(), 1, mode.is_quiet)  # the threads are Dask's to use
    return None if faults and float_errors.is_for_numpy_to_raise(faults) else faults
