"""Plots the speed of warm `@fuse` calls over NumPy's, against the size of the arrays."""

import timeit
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


def seconds(function, x):
    number = max(1, 200_000 // x.size)
    return min(timeit.repeat(lambda: function(x), repeat=9, number=number)) / number


if __name__ == "__main__":
    sizes = [100 * 3**power for power in range(12)]
    figure, axes = plt.subplots(figsize=(7, 3.8), layout="constrained")
    for function, marker in zip((arithmetic, softmax, sum_of_squares, one_addition), "os^v"):
        fused, inputs = (
            fuse(function, force=True),
            (np.random.default_rng(0).random((size // 100, 100)) for size in sizes),
        )
        ratios = [seconds(function, x) / seconds(fused, x) for x in inputs]
        print(function.__name__, *(f"{ratio:.1f}" for ratio in ratios))
        axes.plot(sizes, ratios, marker=marker, label=function.__name__.replace("_", " "))
    axes.axhline(1, color="gray", linewidth=1)
    axes.set(xscale="log", xlabel="float64 elements", ylabel="times NumPy's speed", ylim=0)
    axes.legend()
    figure.savefig(Path(__file__).parents[1] / "docs" / "images" / "sizes.png", dpi=110)
