"""Puts a report under a cell."""

from __future__ import annotations

from fuser_magic.report import text
from fuser_magic.report.report import Report


def show(report: Report, *, static: bool = False, brief: bool = False) -> None:
    print(text.one_line(report) if brief else report)
