"""The widget. Its state holds what must show with no kernel; for the rest its front end, in js/, asks."""

from __future__ import annotations

from collections.abc import Callable
from importlib import resources
from typing import Any

import anywidget
import traitlets

from fuser_magic.display.tabs import code, graph, replay, timing, trial
from fuser_magic.report import summary
from fuser_magic.report.report import Report

_STATIC = resources.files("fuser_magic.display") / "static"

QUESTIONS: dict[str, Callable[..., Any]] = {
    "drawing": graph.drawing,
    "replay": replay.of_kernel,
    "first_moves": trial.first_moves,
    "attempt": trial.attempt,
    "race": trial.race,
    "code": code.listing,
    "bandwidth": timing.bandwidth,
    "export": Report.export,
}
"""Each takes the report, then the front end's keywords. js/src/protocol.ts has the types of the answers."""


class ReportWidget(anywidget.AnyWidget):
    _esm = traitlets.Unicode((_STATIC / "widget.js").read_text("utf-8")).tag(sync=True)
    _css = traitlets.Unicode((_STATIC / "widget.css").read_text("utf-8")).tag(sync=True)
    overview = traitlets.Dict().tag(sync=True)

    def __init__(self, report: Report) -> None:
        super().__init__(overview=overview(report))
        self._report = report
        self.on_msg(ReportWidget._answer)

    def _answer(self, message: dict[str, Any], _buffers: object) -> None:
        reply: dict[str, Any]
        try:
            reply = {"answer": QUESTIONS[message["question"]](self._report, **message["arguments"])}
        except Exception as error:  # nobody would see a traceback, so the tab that asked shows the error
            reply = {"error": f"{type(error).__name__}: {error}"}
        self.send({"id": message.get("id"), **reply})

    def close(self) -> None:
        if self.comm is not None:
            self.layout.close()  # a widget in its own right
        super().close()


def overview(report: Report) -> dict[str, Any]:
    return {
        "headline": summary.headline(report),
        "note": report.record.note,
        "kernels": [
            {"label": f"{kernel.name} · {kernel.scheduler} · {kernel.place}", "device": kernel.planned.device}
            for kernel in report.kernels
        ],
        "graph": graph.overview(report),
        "timing": timing.overview(report),
    }
