"""What `--time` found, over all the regions of a run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fuser_magic.report import figures
from fuser_magic.report.records import Launched, RunRecord


class Comparison(NamedTuple):
    """Times are medians, for the fused parts of one whole run. The spread comes from the quartiles."""

    fused_seconds: float
    baseline_seconds: float
    speedup: float
    speedup_low: float
    speedup_high: float
    largest_difference: float | None  # None if one side has an infinity or a NaN that the other lacks
    runs_to_repay: int | None  # None if the kernels are no faster
    samples: int

    def rows(self, baseline: str) -> list[tuple[str, str]]:
        low, middle, high = map(figures.rounded, (self.speedup_low, self.speedup, self.speedup_high))
        difference, runs = self.largest_difference, self.runs_to_repay
        return [
            ("Fused", figures.duration(self.fused_seconds)),
            (baseline, figures.duration(self.baseline_seconds)),
            ("Speed-up", f"{middle}x ({low} to {high})"),
            ("Largest difference", "not finite" if difference is None else f"{difference:.2g}"),
            ("Compiling repaid", "never" if runs is None else f"after {figures.counted(runs, 'run')}"),
        ]


def compare(record: RunRecord) -> Comparison | None:
    timed = [(runs_of(region), region.timing) for region in record.launched if region.timing and region.timing.baseline]
    if not timed:
        return None
    fused = np.sum([runs * _quartiles(timing.fused) for runs, timing in timed], axis=0).tolist()
    baseline = np.sum([runs * _quartiles(timing.baseline) for runs, timing in timed], axis=0).tolist()
    difference, gain = max(timing.difference for _, timing in timed), baseline[1] - fused[1]
    return Comparison(
        fused_seconds=fused[1],
        baseline_seconds=baseline[1],
        speedup=baseline[1] / fused[1],
        speedup_low=baseline[0] / fused[2],
        speedup_high=baseline[2] / fused[0],
        largest_difference=difference if math.isfinite(difference) else None,
        runs_to_repay=max(1, math.ceil(record.compile_seconds / gain)) if gain > 0 else None,
        samples=min(min(len(timing.fused), len(timing.baseline)) for _, timing in timed),
    )


def runs_of(region: Launched) -> int:
    """A region that was only planned counts as run once."""
    return max([1, *(launches for launches, _ in region.tallies)])


def _quartiles(seconds: Sequence[float]) -> np.typing.NDArray[np.float64]:
    return np.quantile(seconds, [0.25, 0.5, 0.75])
