"""What `--time` found: the whole run against the plain code, and then the fused parts alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fuser_magic.report import figures
from fuser_magic.report.records import Launched, RunRecord, Timing

_TICK = 1e-7  # seconds; no time is taken to be less, so that every ratio exists


class Comparison(NamedTuple):
    """The fields are the keys of `timing`, which docs/report.md describes."""

    fused_seconds: float
    baseline_seconds: float
    speedup: float
    speedup_low: float
    speedup_high: float
    largest_difference: float | None
    runs_to_repay: int | None
    samples: int
    estimated: bool
    why_estimated: str
    difference_of: str | None
    parts_fused_seconds: float | None
    parts_baseline_seconds: float | None
    parts_speedup: float | None
    parts_estimated: bool

    def rows(self, baseline: str) -> list[tuple[str, str]]:
        low, middle, high = map(figures.rounded, (self.speedup_low, self.speedup, self.speedup_high))
        mark, runs = " (estimate)" * self.estimated, self.runs_to_repay
        spread = f" ({low} to {high})" if self.samples > 1 else " (one run)"
        rows = [
            ("Fused, warm", figures.duration(self.fused_seconds) + mark),
            (baseline, figures.duration(self.baseline_seconds) + mark),
            ("Speed-up", f"{middle}x{mark or spread}"),
        ]
        if self.parts_speedup and self.parts_fused_seconds and self.parts_baseline_seconds:
            times = " to ".join(map(figures.duration, (self.parts_baseline_seconds, self.parts_fused_seconds)))
            detail = "estimate" if self.parts_estimated else times
            rows.append(("Fused parts alone", f"{figures.rounded(self.parts_speedup)}x ({detail})"))
        difference = "not finite" if self.largest_difference is None else f"{self.largest_difference:.2g}"
        difference += " (in one run of a fused part)" * (self.difference_of == "parts")
        return [
            *rows,
            ("Largest difference", difference if self.difference_of else "not compared"),
            ("Compiling repaid", "never" if runs is None else f"after {figures.counted(runs, 'run')}"),
        ]

    def remarks(self) -> list[str]:
        return [f"The speed-up is an estimate, since {self.why_estimated}."] if self.estimated else []


def compare(record: RunRecord) -> Comparison | None:
    if (timing := record.timing) is None:
        return None
    samples, why = len(timing.fused), timing.why_estimated
    sides = (timing.fused, timing.baseline) if samples else [[seconds] for seconds in estimate(record)]
    fused, baseline = (np.quantile(np.maximum(side, _TICK), [0.25, 0.5, 0.75]).tolist() for side in sides)
    differences = [region.timing.difference for region in record.launched if region.timing]
    differences += [tasks.timing.difference for tasks in timing.tasks]
    if not timing.tasks and any(not region.timing for region in record.launched):
        why += "; Dask's tasks ran elsewhere or not yet, and count the same on both sides"
        differences.append(None)
    if record.loops:  # a compiled loop is never replayed, so only whole reruns compare its values
        why += "; Python's time for a compiled loop is modelled"
        differences.append(None)
    difference, gain = timing.difference, baseline[1] - fused[1]
    compared = "results" if difference is not None else None
    if difference is None and None not in differences:
        difference, compared = max(filter(None, differences), default=0.0), "parts"
    return Comparison(
        fused_seconds=fused[1],
        baseline_seconds=baseline[1],
        speedup=baseline[1] / fused[1],
        speedup_low=baseline[0] / fused[2],
        speedup_high=baseline[2] / fused[0],
        largest_difference=difference if difference is not None and math.isfinite(difference) else None,
        runs_to_repay=max(1, math.ceil(record.compile_seconds / gain)) if gain > 0 else None,
        samples=samples,
        estimated=not samples,
        why_estimated="" if samples else why,
        difference_of=compared,
        **_parts(record),
    )


def estimate(record: RunRecord) -> tuple[float, float]:
    """The seconds that the code takes warm and plain, from the real run and the timings of its regions."""
    timing, parts = record.timing, _parts(record)
    assert timing
    seconds = record.seconds - sum(tasks.compile_seconds for tasks in timing.tasks)
    warm = seconds - record.capture_seconds - record.compile_seconds - timing.added_seconds
    shared = seconds - (timing.own_seconds - timing.replay_seconds)  # what Python and NumPy did as written
    shared -= sum(tasks.runs * _median(tasks.timing.fused) for tasks in timing.tasks)
    if not record.copy_seconds:  # a launch on the GPU returns at once, and the wait for it comes later
        shared -= sum(_kernel_seconds(r) for r in record.launched if r.kernels[0].device == "cuda")
    plain = (
        max(shared, 0.0) + (parts["parts_baseline_seconds"] or 0.0) + sum(loop.plain_seconds for loop in record.loops)
    )
    return max(warm, shared), _median(timing.baseline) if timing.baseline else max(plain, timing.least_baseline)


def _parts(record: RunRecord) -> dict[str, Any]:
    timed: list[tuple[float, Timing]] = [(runs_of(r), r.timing) for r in record.launched if r.timing]
    timed += [(tasks.runs, tasks.timing) for tasks in (record.timing.tasks if record.timing else ())]
    fused = sum(runs * _median(timing.fused) for runs, timing in timed if timing.fused)
    fused += sum(_kernel_seconds(region) for region in record.launched if region.timing and not region.timing.fused)
    baseline = sum(runs * _median(timing.baseline) for runs, timing in timed)
    return {
        "parts_fused_seconds": fused if timed else None,
        "parts_baseline_seconds": baseline if timed else None,
        "parts_speedup": baseline / max(fused, _TICK) if timed else None,
        "parts_estimated": any(not timing.fused for _, timing in timed),
    }


def runs_of(region: Launched) -> int:
    """A region that was never launched, as in a dry run, counts as run once."""
    return max([1, *(launches for launches, _ in region.counters)])


def _kernel_seconds(region: Launched) -> float:
    return sum(seconds for _, seconds in region.counters)


def _median(seconds: Sequence[float]) -> float:
    return float(np.median(seconds))
