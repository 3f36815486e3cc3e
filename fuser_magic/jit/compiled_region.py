"""A region made runnable. Its generated function is the warm path: guards, allocations, one launch, stores."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fuser_magic.frontend.trace.region import Region
from fuser_magic.jit.launching import NO_MEMORY, admit, launch, launch_loop
from fuser_magic.report.records import Source
from fuser_magic.runtime.float_errors import warn_of
from fuser_magic.runtime.interrupts import InterruptsHeld, reraise_if_interrupt
from fuser_magic.runtime.locks import GeneratorLocks

if TYPE_CHECKING:
    from fuser_magic.backends import Program
    from fuser_magic.jit.frame import Frame

_HELPERS = np.errstate, reraise_if_interrupt, warn_of, InterruptsHeld, GeneratorLocks


class CompiledRegion:
    def __init__(self, region: Region, source: Source, loop_variable: str | None = None) -> None:
        self.region, self.source = region, source
        self.loop_variable = loop_variable  # if the region is the body of a loop, and can take many turns at once
        self.program: Program | None = None
        self.is_ready = False  # its kernels are loaded
        self.refusal = ""  # why it never will be
        self.hotness = 0.0  # the seconds that it would have saved so far
        self.is_one_of_many = False  # its site has had many plans
        self.elsewhere: frozenset[str] = frozenset()  # names that a schedule may use for other regions
        names = {"plan": self, "admit": admit, "launch": launch, "launch_loop": launch_loop}
        self.run: Callable[[Frame], bool] = defined("frame", self._body(), region, names)
        """False if a guard fails. Otherwise the steps are done, or the frame knows that Python is to do them."""

    def _body(self) -> list[str]:
        region = self.region
        start = "namespace, cells, values = frame.namespace, frame.cells, frame.values"
        if not region.work and not region.effects:
            return [
                start,
                *locked(region, guarded(region, region.guards)),
                "frame.leave_to_python(plan)",
                "return True",
            ]
        arguments = f"frame, plan, {listed(region.arrays)}, {listed(region.scalars)}"
        launching = [f"if (faults := launch({arguments})) is None: return True"] if region.graph else []
        if self.loop_variable is not None:  # the stores take the arrays of the last turn
            launching = [f"if (last := launch_loop({arguments})) is None: return True"]
            launching.append(f"faults, {listed(region.arrays)} = last")
        body = [
            *guarded(region, region.guards),
            "if not admit(frame, plan): return True",
            *guarded(region, region.late_guards),
            *("try:", *indented(region.allocations), "except (MemoryError, ValueError):"),
            *indented([f"frame.leave_to_python(plan, {NO_MEMORY!r}, meets_error=True)", "return True"]),
            *uninterrupted([*launching, *region.effects], region.is_atomic or self.loop_variable is not None),
        ]
        ending = [f"frame.next = {region.end}", *warning(region, "frame.source.filename"), "return True"]
        return [start, *locked(region, body), *ending]


def defined(parameter: str, body: Sequence[str], region: Region, names: Mapping[str, Any]) -> Any:
    """The function with this body, which sees the region's constants and `names`."""
    namespace = {**region.constants, **{helper.__name__: helper for helper in _HELPERS}, "sites": region.sites, **names}
    exec(compile("\n".join([f"def run({parameter}):", *indented(body)]), "<fuser_magic plan>", "exec"), namespace)
    return namespace.pop("run")


def guarded(region: Region, lines: Sequence[str]) -> list[str]:
    """Whatever raises among the guards will raise again, in the right place, when the original code runs."""
    if not lines:
        return []
    checked = ["with errstate(all='raise'):", *indented(lines)] if region.may_warn else lines
    return [
        "try:",
        *indented(checked),
        "except Exception as error:",
        "    reraise_if_interrupt(error)",
        "    return False",
    ]


def locked(region: Region, lines: list[str]) -> list[str]:
    return [f"with GeneratorLocks({region.locks}) as locks:", *indented(lines)] if region.locks else lines


def uninterrupted(lines: list[str], applies: bool) -> list[str]:
    return ["with InterruptsHeld():", *indented(lines)] if applies else lines


def warning(region: Region, filename: str) -> list[str]:
    return [f"if faults: warn_of(faults, sites, {listed(region.namespaces)}, {filename})"] if region.graph else []


def indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines or ["pass"]]


def listed(names: Sequence[str]) -> str:
    return f"({''.join(f'{name}, ' for name in names)})"
