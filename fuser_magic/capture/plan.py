"""A region made runnable. Its generated function is the warm path: guards, allocations, one launch, stores."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fuser_magic.capture.launching import NO_MEMORY, admit, launch
from fuser_magic.capture.tracing.region import Ending, Region
from fuser_magic.report.records import Source

if TYPE_CHECKING:
    from fuser_magic.capture.frame import Frame
    from fuser_magic.runtime.program import Program


class Plan:
    def __init__(self, region: Region, source: Source) -> None:
        self.region, self.source = region, source
        self.program: Program | None = None
        self.is_ready = False  # its kernels are loaded
        self.refusal = ""  # why it never will be
        self.heat = 0.0  # the seconds that it would have saved so far
        self.is_one_of_many = False  # its site has had many plans
        self.loop: int | None = None  # the loop that it can take many turns of at once
        self.elsewhere: frozenset[str] = frozenset()  # names that a schedule may use for other regions
        self.ending: Ending | None = None  # kept only until --time has used it, since it holds the user's arrays
        namespace: dict[str, Any] = {
            **region.constants,
            "plan": self,
            "errstate": np.errstate,
            "admit": admit,
            "launch": launch,
        }
        exec(compile(_source_of(region), "<fuser_magic plan>", "exec"), namespace)
        self.run: Callable[[Frame], bool] = namespace["run"]
        """False if a guard fails. Otherwise the steps are done, or the frame knows that Python is to do them."""


def _source_of(region: Region) -> str:
    body = ["namespace, cells, values = frame.namespace, frame.cells, frame.values", *guarded(region)]
    if not region.work and not region.effects:
        body.append("frame.leave_to_python(plan)")
    else:
        body.append("if not admit(frame, plan): return True")
        body += ["try:", *indented(region.allocations), "except (MemoryError, ValueError):"]
        body += indented([f"frame.leave_to_python(plan, {NO_MEMORY!r}, meets_error=True)", "return True"])
        if region.graph:
            body.append(f"if not launch(frame, plan, {listed(region.arrays)}, {listed(region.scalars)}): return True")
        body += [*region.effects, f"frame.next = {region.end}"]
    return "\n".join(["def run(frame):", *indented([*body, "return True"])])


def guarded(region: Region, more: Sequence[str] = ()) -> list[str]:
    """Whatever raises among the guards will raise again, in the right place, when the original code runs."""
    guards = ["with errstate(all='raise'):", *indented(region.guards)] if region.may_warn else region.guards
    return ["try:", *indented([*guards, *more]), "except Exception:", "    return False"]


def indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines or ["pass"]]


def listed(names: Sequence[str]) -> str:
    return f"({''.join(f'{name}, ' for name in names)})"
