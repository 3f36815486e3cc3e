"""Random numbers that are the same on the CPU and on a GPU."""

from __future__ import annotations

from typing import Any

import numpy as np


def rand_like(x: Any, rng: np.random.Generator) -> Any:
    """`rng.random(x.shape, x.dtype)` on the device of `x`: the same numbers on the CPU and on a GPU.

    In fused code the kernel draws them itself, and they need no memory unless they are a result.
    """
    numbers = rng.random(x.shape, x.dtype)
    if not hasattr(x, "__cuda_array_interface__"):
        return numbers
    with x.device:
        return np.asarray(numbers, like=x)
