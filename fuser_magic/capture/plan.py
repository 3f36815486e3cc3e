"""A region made runnable. Its generated function is the warm path: guards, allocations, one launch, stores."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from fuser_magic.capture.tracing.region import Ending, Region
from fuser_magic.report.records import Source

if TYPE_CHECKING:
    from fuser_magic.capture.frame import Frame
    from fuser_magic.runtime.program import Program


class Plan:
    def __init__(self, region: Region, source: Source) -> None:
        self.region, self.source = region, source
        self.writes = region.writes
        self.program: Program | None = None
        self.is_ready = False  # its kernels are loaded
        self.refusal = ""  # why it never will be
        self.heat = 0.0  # the seconds that it would have saved so far
        self.loop: int | None = None  # the loop that it can take many turns of at once
        self.elsewhere: frozenset[str] = frozenset()  # names that a schedule may use for other regions
        self.ending: Ending | None = None  # kept only until --time has used it, since it holds the user's arrays
        namespace: dict[str, Any] = {**region.constants, "plan": self, "errstate": np.errstate}
        exec(compile(_source_of(region), "<fuser_magic plan>", "exec"), namespace)
        self.run: Callable[[Frame], bool] = namespace["run"]
        """False if a guard fails. Otherwise the steps are done, or the frame knows that Python is to do them."""


def _source_of(region: Region) -> str:
    def indented(lines: list[str]) -> list[str]:
        return [f"    {line}" for line in lines or ["pass"]]

    guards = ["with errstate(all='raise'):", *indented(region.guards)] if region.may_warn else region.guards
    body = [
        "namespace, cells, values = frame.namespace, frame.cells, frame.values",
        *("try:", *indented(guards), "except Exception:", "    return False"),
    ]
    if not region.work and not region.effects:
        body.append("frame.leave_to_python(plan)")
    else:
        body.append("if not frame.admits(plan): return True")
        body += ["try:", *indented(region.allocations), "except (MemoryError, ValueError):"]
        body.append("    return frame.leave_to_python(plan, 'there is not enough memory') or True")
        if region.graph:
            arrays, scalars = ("".join(f"{name}, " for name in names) for names in (region.arrays, region.scalars))
            body.append(f"if not frame.launch(plan, ({arrays}), ({scalars})): return True")
        body += [*region.effects, f"frame.next = {region.end}"]
    return "\n".join(["def run(frame):", *indented([*body, "return True"])])
