"""The words and figures of a report, which the text, the static page and the widget all show."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from fuser_magic.report import figures
from fuser_magic.report.kernels import KernelSummary
from fuser_magic.report.records import Unfused

if TYPE_CHECKING:
    from fuser_magic.report.report import Report

KERNEL_HEADINGS = "Kernel", "Source", "Scheduler", "Launches", "Time", "Bytes", "GB/s"
UNFUSED_HEADINGS = "Not fused", "Source", "Reason", "Calls", "Time"
FIRST_NUMBER = 3  # in both tables, the columns from here on hold numbers
MOST_ROWS = 60


class Table(NamedTuple):
    headings: tuple[str, ...]
    rows: list[tuple[str, ...]]
    omitted: int


def headline(report: Report) -> list[str]:
    """What happened, in a few phrases. The first stands alone."""
    record, kernels = report.record, report.kernels
    devices = " on the GPU" if any(kernel.planned.device == "cuda" for kernel in kernels) else ""
    fused = f"{figures.counted(report.operations, 'operation')} in {figures.counted(len(kernels), 'kernel')}{devices}"
    phrases = [fused if kernels else "Nothing fused"]
    if record.is_dry:
        phrases.append("dry run")
    else:
        compiling = f" + {figures.duration(record.compile_seconds)} compiling" if record.compiled else ""
        phrases.append(figures.duration(record.seconds - record.compile_seconds * bool(compiling)) + compiling)
    if comparison := report.comparison:
        speed = f"{figures.rounded(comparison.speedup)}x {report.baseline}'s speed"
        phrases.append(f"an estimated {speed}" if comparison.estimated else speed)
    if report.bytes_saved:
        phrases.append(f"{figures.size(report.bytes_saved)} less memory traffic")
    if ops := dict.fromkeys(op for each in record.unfused for op in each.op.split(", ")):
        phrases.append(f"not fused: {figures.listed(ops, 3)}")
    elif kernels and not record.note:
        phrases.append("all fused")
    return phrases


def tables(report: Report) -> list[Table]:
    kernels, unfused = list(map(kernel_row, report.kernels)), list(map(unfused_row, report.record.unfused))
    both = (KERNEL_HEADINGS, kernels), (UNFUSED_HEADINGS, unfused)
    return [Table(headings, rows[:MOST_ROWS], len(rows[MOST_ROWS:])) for headings, rows in both if rows]


def kernel_row(kernel: KernelSummary) -> tuple[str, ...]:
    seconds, device = kernel.seconds, kernel.planned.device
    return (
        kernel.name,
        kernel.place,
        kernel.scheduler + ", random" * kernel.draws + ("" if device == "cpu" else f" ({device})"),
        f"{kernel.launches:,}",
        figures.duration(seconds) if seconds else "-",
        figures.size(kernel.bytes),
        figures.rounded(kernel.bytes / seconds / 1e9) if seconds else "-",
    )


def unfused_row(work: Unfused) -> tuple[str, ...]:
    place = figures.place([work.line], work.source.function)
    return work.op, place, work.reason, f"{work.calls:,}", figures.duration(work.seconds)


def phases(report: Report) -> dict[str, float]:
    """Where the run's time went."""
    record = report.record
    parts = {
        "capture": record.capture_seconds,
        "compile": record.compile_seconds,
        "copies": record.copy_seconds,
        "kernels": sum(kernel.seconds for kernel in report.kernels),
        "unfused": sum(each.seconds for each in record.unfused),
    }
    return parts | {"other": max(0.0, record.seconds - sum(parts.values()))}


def facts(report: Report) -> list[tuple[str, str]]:
    """What follows the tables."""
    spent = ", ".join(f"{name} {figures.duration(seconds)}" for name, seconds in phases(report).items() if seconds)
    compared = report.comparison.rows(report.baseline) if report.comparison else []
    return [("This run", spent), *compared] if spent else compared


def remarks(report: Report) -> list[str]:
    """The run's note, what `--time` estimated, and why each kernel is not part of the one before."""
    found = [report.record.note] if report.record.note else []
    found += report.comparison.remarks() if report.comparison else []
    for kernel in report.kernels[:MOST_ROWS]:
        if boundary := kernel.planned.group.boundary:
            advice = f" To avoid that, {boundary.advice}." if boundary.advice else ""
            found.append(f"{kernel.name.capitalize()} is apart because {boundary.reason}.{advice}")
    return found
