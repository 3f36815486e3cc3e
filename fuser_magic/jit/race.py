"""Times an exact loop's instrumented iterations against those that run as written, and prefers the faster.

The clock sees the whole cost: guards, rewritten code, kernels, and what they do to the caches and the allocator.
"""

from __future__ import annotations

import math
from typing import NamedTuple

_SAMPLE_SECONDS, _MOST_IN_A_SAMPLE, _LONGEST_INSTRUMENTED = 1e-3, 16, 256
_FIRST_BACKOFF, LONGEST_BACKOFF = 32, 1 << 16  # iterations that run as written, for each that is then instrumented
_NEGLIGIBLE, _CLEAR_WIN = 0.02, 0.7  # as shares of a batch's time: its probing, and its estimated gain
_PLAIN_SAMPLES, _CLEAR_LOSS = 2, 1.08


class Batch(NamedTuple):
    is_instrumented: bool
    size: int


class Measured(NamedTuple):
    iterations: int
    seconds: float  # without tracing and compiling
    gain: float  # as estimated
    probing: float  # the seconds that instrumented code spent where it launched nothing
    has_launched: bool


def _sample_at(pace: float) -> int:
    return max(1, min(int(_SAMPLE_SECONDS / max(pace, 1e-9)), _MOST_IN_A_SAMPLE))


class Race:
    has_lost = False  # its kernels ran, and the loop was faster without them
    _has_gained = False  # in the latest instrumented batch, by more than its probing took

    def __init__(self) -> None:
        self._instrumented = [math.inf]  # the seconds of one iteration, in the latest batches
        self._plain: list[float] = []
        self._backoff, self._size = _FIRST_BACKOFF, 1

    def after(self, was_instrumented: bool, batch: Measured, may_probe: bool = True) -> Batch:
        pace = batch.seconds / max(batch.iterations, 1)
        sample = _sample_at(pace)
        if not was_instrumented:
            self._plain = [*self._plain[-1:], pace]
            if not (may_probe or self._has_gained):
                return Batch(False, min(2 * batch.iterations, LONGEST_BACKOFF))
            return Batch(True, min(_sample_at(self._instrumented[-1]), _MOST_IN_A_SAMPLE if self.has_lost else 2))
        self._instrumented, self._has_gained = [self._instrumented[-1], pace], batch.gain > batch.probing
        if batch.gain > _CLEAR_WIN * batch.seconds:
            return self._go_on(sample)
        ratio = min(self._instrumented) / min(self._plain, default=math.inf)
        if not (batch.has_launched and (may_probe or self._has_gained)):
            return self._wait_for_kernels(batch, ratio)
        if ratio > 1:
            self.has_lost = True
            return self._back_off(sample)
        if not self._plain or (len(self._plain) < _PLAIN_SAMPLES and ratio > 0.6):
            return Batch(False, sample)
        return self._go_on(sample)

    def _wait_for_kernels(self, batch: Measured, ratio: float) -> Batch:
        """A region turns hot only in instrumented iterations, so those go on for as long as they cost nothing."""
        if batch.probing > _NEGLIGIBLE * batch.seconds or ratio > _CLEAR_LOSS:
            return self._back_off(batch.iterations)
        return Batch(bool(self._plain) or math.inf in self._instrumented, 1)

    def _go_on(self, sample: int) -> Batch:
        self._size, self.has_lost = min(max(2 * self._size, sample), _LONGEST_INSTRUMENTED), False
        return Batch(True, self._size)

    def _back_off(self, sample: int) -> Batch:
        size, self._backoff, self._size = self._backoff * sample, min(4 * self._backoff, LONGEST_BACKOFF), 1
        return Batch(False, min(size, LONGEST_BACKOFF))
