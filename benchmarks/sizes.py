"""Plots the speed of warm `@fuse` calls over NumPy's, against the size of the arrays."""

import timeit
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from fuser_magic import fuse


def arithmetic(x):
    return x * x + 2 * x - x / 3


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def sum_of_squares(x):
    return ((x - 0.5) ** 2).sum()


def one_addition(x):
    return x + 1


def speed_up(function, x):
    """Plain and fused runs alternate, so that noise affects both alike."""
    number, both = max(3, 200_000 // x.size), (function, fuse(function, force=True))
    plain, fused = np.min([[timeit.timeit(partial(each, x), number=number) for each in both] for _ in range(9)], axis=0)
    return plain / fused


if __name__ == "__main__":
    sizes = [100 * 3**power for power in range(12)]
    figure, axes = plt.subplots(figsize=(7, 3.8), layout="constrained")
    for function, marker in zip((arithmetic, softmax, sum_of_squares, one_addition), "os^v"):
        ratios = [speed_up(function, np.random.default_rng(0).random((size // 100, 100))) for size in sizes]
        print(function.__name__, *(f"{ratio:.1f}" for ratio in ratios))
        axes.plot(sizes, ratios, marker=marker, label=function.__name__.replace("_", " "))
    axes.axhline(1, color="gray", linewidth=1)
    axes.set(xscale="log", xlabel="float64 elements", ylabel="times NumPy's speed", ylim=0)
    axes.legend()
    figure.savefig(Path(__file__).parents[1] / "docs" / "images" / "sizes.png", dpi=110)
