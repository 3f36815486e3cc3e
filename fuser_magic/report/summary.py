"""The words and figures of a report, which the text, the static page and the widget all show."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

from fuser_magic.report import figures
from fuser_magic.report.comparison import Comparison, compare, runs_of
from fuser_magic.report.diagram import distinct_regions
from fuser_magic.report.kernels import KernelSummary, LoopSummary, summarise
from fuser_magic.report.operations import unfused_bytes
from fuser_magic.report.records import NotCompiled, RunRecord, Unfused

KERNEL_HEADINGS = "Kernel", "Source", "Scheduler", "Launches", "Time", "Bytes", "GB/s"
UNFUSED_HEADINGS = "Not fused", "Source", "Reason", "Calls", "Time"
FIRST_NUMBER = 3  # in both tables, the columns from here on hold numbers
MOST_ROWS = 60
_NOTICEABLE_SECONDS = 0.01


class TextTable(NamedTuple):
    headings: tuple[str, ...]
    rows: list[tuple[str, ...]]
    omitted: int


class RunSummary:
    def __init__(self, record: RunRecord) -> None:
        self.record = record

    @cached_property
    def _kernels_by_key(self) -> dict[str, KernelSummary]:
        return summarise(self.record.launched)

    @property
    def kernels(self) -> list[KernelSummary]:
        return list(self._kernels_by_key.values())

    @cached_property
    def loops(self) -> list[LoopSummary]:
        return [LoopSummary(f"kernel {n}", run) for n, run in enumerate(self.record.loops, len(self.kernels) + 1)]

    @cached_property
    def comparison(self) -> Comparison | None:
        """What `--time` measured."""
        return compare(self.record)

    @property
    def baseline(self) -> str:
        """What would have run the cell."""
        if self.loops and not self.kernels:
            return "Python"
        on_gpu = any(kernel.planned.device == "cuda" for kernel in self.kernels)
        return "CuPy" if on_gpu and not self.record.copy_seconds else "NumPy"

    @cached_property
    def operations(self) -> int:
        return sum(len(region.operations) for region in distinct_regions(self.record.launched))

    @cached_property
    def bytes_saved(self) -> int:
        """An estimate of the memory traffic that running each operation separately would have added."""
        return sum(
            runs_of(region) * max(0, unfused_bytes(region.graph) - sum(k.bytes for k in region.kernels))
            for region in self.record.launched
        )

    def headline(self) -> list[str]:
        """What happened, in a few phrases. The first stands alone."""
        record, kernels = self.record, self.kernels
        devices = " on the GPU" if any(kernel.planned.device == "cuda" for kernel in kernels) else ""
        fused = f"{figures.counted(self.operations, 'operation')} in {figures.counted(len(kernels), 'kernel')}{devices}"
        phrases = [*[fused] * bool(kernels), *self._loops_compiled()] or ["Nothing fused"]
        if record.is_dry:
            phrases.append("dry run")
        else:
            compiling = f" + {figures.duration(record.compile_seconds)} compiling" if record.compiled else ""
            phrases.append(figures.duration(record.seconds - record.compile_seconds * bool(compiling)) + compiling)
        if comparison := self.comparison:
            speed = f"{figures.rounded(comparison.speedup)}x {self.baseline}'s speed"
            phrases.append(f"an estimated {speed}" if comparison.estimated else speed)
        if self.bytes_saved:
            phrases.append(f"{figures.size(self.bytes_saved)} less memory traffic")
        in_python = self._left_to_python()
        if ops := dict.fromkeys(op for each in record.unfused for op in each.op.split(", ")):
            phrases.append(f"not fused: {figures.listed(ops, 3)}")
        elif kernels and not (record.note or record.loops or in_python):  # a compiled loop may call NumPy's routines
            phrases.append("all fused")
        return phrases + in_python

    def tables(self) -> list[TextTable]:
        kernels, unfused = (
            [*map(kernel_row, self.kernels), *map(loop_row, self.loops)],
            list(map(unfused_row, self.record.unfused)),
        )
        both = (KERNEL_HEADINGS, kernels), (UNFUSED_HEADINGS, unfused)
        return [TextTable(headings, rows[:MOST_ROWS], len(rows[MOST_ROWS:])) for headings, rows in both if rows]

    def phases(self) -> dict[str, float]:
        """Where the run's time went."""
        record = self.record
        parts = {
            "capture": record.capture_seconds,
            "compile": record.compile_seconds,
            "copies": record.copy_seconds,
            "kernels": sum(kernel.seconds for kernel in self.kernels) + sum(loop.seconds for loop in record.loops),
            "unfused": sum(each.seconds for each in record.unfused),
        }
        return parts | {"other": max(0.0, record.seconds - sum(parts.values()))}

    def facts(self) -> list[tuple[str, str]]:
        """The labelled figures below the tables."""
        spent = ", ".join(f"{name} {figures.duration(seconds)}" for name, seconds in self.phases().items() if seconds)
        compared = self.comparison.rows(self.baseline) if self.comparison else []
        return [("This run", spent), *compared] if spent else compared

    def remarks(self) -> list[str]:
        """The run's note, what `--time` estimated, and why each kernel is not part of the one before."""
        found = [self.record.note] if self.record.note else []
        found += self.comparison.remarks() if self.comparison else []
        for kernel in self.kernels[:MOST_ROWS]:
            if boundary := kernel.planned.group.boundary:
                advice = f" To avoid that, {boundary.advice}." if boundary.advice else ""
                found.append(f"{kernel.name.capitalize()} is separate because {boundary.reason}.{advice}")
        return found + self.remarks_on_loops()

    def remarks_on_loops(self) -> list[str]:
        """Which lines a compiled loop left to Python, and why each slow loop was not compiled."""
        left = [f"{loop.name.capitalize()} left {exit}." for loop in self.loops[:MOST_ROWS] for exit in loop.exits()]
        return left + self.remarks_on_uncompiled()

    def remarks_on_uncompiled(self) -> list[str]:
        found = []
        for loop in list(self._slow_uncompiled)[:MOST_ROWS]:
            place = figures.place([loop.line], loop.source.function)
            verb = "was not compiled in some of its runs" if self._was_compiled(loop) else "is not compiled"
            cause = f"on line {loop.cause_line} " if loop.cause_line not in (0, loop.line) else ""
            found.append(f"The loop on {place} {verb}, since {cause}{loop.reason}.")
        return found

    @cached_property
    def _slow_uncompiled(self) -> dict[NotCompiled, float]:
        return {loop: seconds for loop, seconds in self.record.not_compiled.items() if seconds > _NOTICEABLE_SECONDS}

    def _was_compiled(self, loop: NotCompiled) -> bool:
        """In another of its runs, by itself or as part of a loop around it."""
        return any(run.source == loop.source and loop.line in run.lines for run in self.record.loops)

    def _loops_compiled(self) -> list[str]:
        """The headline counts statements, since one loop may have a kernel for each set of types."""
        count = len({(run.source, run.lines) for run in self.record.loops})
        versions = f" in {len(self.loops):,} versions" * (len(self.loops) > count)
        return [f"{figures.counted(count, 'loop')} compiled{versions}"] * bool(count)

    def _left_to_python(self) -> list[str]:
        """The headline's phrases for exits, and for loops whose time went to Python rather than to kernels."""
        exits: dict[str, set[int]] = {}
        for run in self.record.loops:
            for line, _ in run.exits:
                exits.setdefault(run.source.function, set()).add(line)
        places = figures.listed((figures.place(lines, function) for function, lines in exits.items()), 2)
        python = self.phases()["other"]
        loops = {
            (loop.source, loop.line)
            for loop, seconds in self._slow_uncompiled.items()
            if python > seconds / 2 and not self._was_compiled(loop)
        }
        uncompiled = f"not compiled: {figures.counted(len(loops), 'loop')}"
        return [f"left to Python: {places}"] * bool(exits) + [uncompiled] * bool(loops)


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


def loop_row(loop: LoopSummary) -> tuple[str, ...]:
    launches, seconds = f"{loop.run.launches:,}", figures.duration(loop.run.seconds)
    return loop.name, loop.place, f"loop of {loop.iterations}", launches, seconds, "-", "-"


def unfused_row(work: Unfused) -> tuple[str, ...]:
    place = figures.place([work.line], work.source.function)
    return work.op, place, work.reason, f"{work.calls:,}", figures.duration(work.seconds)
