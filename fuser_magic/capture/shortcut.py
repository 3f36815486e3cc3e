"""A `@fuse` function that is one region from its first line to its `return` needs no frame and no session.

Its plan is then written out as a function with the same parameters, which saves most of a small call's time.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

import numpy as np

from fuser_magic.capture.float_errors import float_mode, is_for_numpy_to_raise, warn_of, warnings_raise
from fuser_magic.capture.plan import guarded, indented, listed
from fuser_magic.capture.routine import Function
from fuser_magic.capture.session import Session

_PREFIX = "users_"


def shortcut_after(session: Session, routine: Function, function: FunctionType) -> Callable[..., Any] | None:
    """It returns a tuple of the result, or False where the call must go the long way."""
    if len(session.tallies) != 1 or session.unfused or session.deferred or session.options.plan_key is None:
        return None
    ((plan, _),), last, mode = session.tallies.items(), routine.block[-1], float_mode()
    region, site = plan.region, session.sites_of(routine).get(0)
    is_whole = site and plan in site.plans and isinstance(last.node, ast.Return) and region.end == last.end - 1
    if not (is_whole and plan.program and len(last.steps) > 1) or mode.interrupts:
        return None

    closure = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
    body = [
        f"if float_mode() is not mode{' or warnings_raise()' * (region.writes or region.discards)}: return False",
        *guarded(region, region.allocations),
        "tally = new_tally()",
        f"if faults := run({listed(region.arrays)}, {listed(region.scalars)}, tally, threads, {mode.is_quiet}):",
        "    if is_for_numpy_to_raise(faults): return False",
        "    warn_of(faults, plan.source.filename, namespace)",
        "Session.last = options, plan, tally",
        *region.effects,
        f"return values[{last.end - 2}],",
    ]

    def variable(match: re.Match[str]) -> str:
        name = routine.variables[int(match[1])]
        return match[0] if name in closure else f"{_PREFIX}{name}"

    text = re.sub(r"cells\[(\d+)\]\.cell_contents", variable, "\n".join(indented(body)))
    text = re.sub(r"\bvalues\[(\d+)\]", r"step\1", text)
    helpers = float_mode, warnings_raise, is_for_numpy_to_raise, warn_of, Session, np.errstate
    namespace: dict[str, Any] = region.constants | {helper.__name__: helper for helper in helpers}
    namespace.update(mode=mode, plan=plan, options=session.options, threads=session.options.threads)
    namespace.update(run=plan.program.run, new_tally=plan.program.new_tally, namespace=function.__globals__)
    namespace.update(cells=[closure.get(name, CellType()) for name in routine.variables])
    heading = re.sub(r"\w+", rf"{_PREFIX}\g<0>", ast.unparse(routine.parameters))
    exec(compile(f"def shortcut({heading}):\n{text}", "<fuser_magic plan>", "exec"), namespace)
    shortcut: FunctionType = namespace["shortcut"]
    code = shortcut.__code__  # the parameters get their names back only now, when none can clash with the plan's
    shortcut.__code__ = code.replace(co_varnames=tuple(name.removeprefix(_PREFIX) for name in code.co_varnames))
    shortcut.__defaults__, shortcut.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    shortcut.__qualname__ = function.__qualname__  # for the message about a wrong call
    return shortcut
