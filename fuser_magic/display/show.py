"""Puts a report under a cell."""

from __future__ import annotations

from IPython.display import display

from fuser_magic.report.report import Report


def show(report: Report, *, static: bool = False, brief: bool = False) -> None:
    display(report.to_dict())
