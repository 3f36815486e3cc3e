"""Keeps the number of live widgets small: a kernel and a browser hold each one until it is closed."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

from IPython.display import DisplayHandle

from fuser_magic.display.widget import ReportWidget
from fuser_magic.report.report import Report

MOST_LIVE = 40
WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"


class _Shown(NamedTuple):
    cell: Hashable
    execution: str | None
    widget: ReportWidget
    handle: DisplayHandle
    static: dict[str, str]


class LiveWidgets:
    def __init__(self) -> None:
        self._shown: list[_Shown] = []

    def show(self, report: Report, static: dict[str, str], kernel: Any) -> None:
        request = kernel.get_parent() if hasattr(kernel, "get_parent") else {}
        metadata, execution = request.get("metadata") or {}, request.get("header", {}).get("msg_id")
        # Where the front end does not say which cell is running, its text has to do.
        cell = metadata.get("cellId") or metadata.get("colab", {}).get("cell_id") or report.record.source.lines
        for earlier in [each for each in self._shown if each.cell == cell and each.execution != execution]:
            self._retire(earlier)
        if len(self._shown) >= MOST_LIVE:
            self._retire(self._shown[0])
        widget, handle = ReportWidget(report), DisplayHandle()
        view = {"model_id": widget.model_id, "version_major": 2, "version_minor": 0}
        handle.display({**static, WIDGET_VIEW: view}, raw=True)
        self._shown.append(_Shown(cell, execution, widget, handle, static))

    def _retire(self, shown: _Shown) -> None:
        """If its output is still on the page, the static form takes its place."""
        self._shown.remove(shown)
        shown.handle.update(shown.static, raw=True)
        shown.widget.close()


LIVE = LiveWidgets()
