"""A `@fuse` function that is one region from its first line to its `return` needs no frame and no session.

Its region is then printed again without them, which saves most of a small call's time.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeAlias

from fuser_magic.jit.compiled_region import defined, guarded, listed, uninterrupted, warning
from fuser_magic.jit.instrumented import InstrumentedFunction
from fuser_magic.jit.session import Session
from fuser_magic.runtime.float_errors import float_mode, is_for_numpy_to_raise, warnings_raise

Shortcut: TypeAlias = Callable[[FunctionType], Any]
"""Takes the closure over a call's variables. Returns a tuple of the result, or False to go the long way."""


def shortcut_after(session: Session, code_unit: InstrumentedFunction) -> Shortcut | None:
    if (
        len(session.counters) != 1
        or session.unfused
        or session.deferred
        or session.timing
        or session.options.plan_key is None
    ):
        return None
    ((plan, _),), last, mode = session.counters.items(), code_unit.block[-1], float_mode()
    region, site = plan.region, session.sites_of(code_unit).get(0)
    is_whole = site and plan in site.plans and isinstance(last.node, ast.Return) and region.end == last.end - 1
    if not (is_whole and plan.program and len(last.steps) > 1) or mode.interrupts or region.locks:
        return None

    arguments = f"{listed(region.arrays)}, {listed(region.scalars)}, tally, {session.options.threads}, {mode.is_quiet}"
    launching = [f"if (faults := launch({arguments})) and is_for_numpy_to_raise(faults): return False", *region.effects]
    body = [
        f"if float_mode() is not mode{' or warnings_raise()' * (region.writes or region.discards)}: return False",
        "namespace, cells, values = variables.__globals__, variables.__closure__, {}",
        *guarded(region, [*region.guards, *region.late_guards, *region.allocations]),
        "tally = new_tally()",
        *uninterrupted(launching, region.is_atomic),
        "Session.last = options, plan, tally",
        *warning(region, "plan.source.filename"),
        f"return values[{last.end - 2}],",
    ]
    names = {helper.__name__: helper for helper in (float_mode, warnings_raise, is_for_numpy_to_raise, Session)}
    program = {"launch": plan.program.run, "new_tally": plan.program.new_counters}
    shortcut: Shortcut = defined(
        "variables", body, region, {**names, **program, "mode": mode, "plan": plan, "options": session.options}
    )
    return shortcut
