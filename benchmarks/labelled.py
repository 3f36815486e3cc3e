"""Times a formula of five operations on 5 million rows: fused, in plain pandas and xarray, and by `DataFrame.eval`.

python benchmarks/labelled.py
"""

import time

import numpy as np
import pandas as pd
import xarray as xr

import fuser_magic

ROWS, ROUNDS = 5_000_000, 15
FORMULA = "(a * b + c) / (a - d) * 2.5"


def formula(table):
    return (table["a"] * table["b"] + table["c"]) / (table["a"] - table["d"]) * 2.5


def fastest(variants):
    """The least wall and processor time of each. Runs alternate, so that noise affects all alike."""
    seconds = dict.fromkeys(variants, np.inf)
    for _ in range(ROUNDS):
        for name, run in variants.items():
            started = clocks()
            run()
            seconds[name] = np.minimum(seconds[name], clocks() - started)
    return seconds


def clocks():
    return np.array([time.perf_counter(), time.process_time()])


def without_numexpr(frame):
    with pd.option_context("compute.use_numexpr", False):
        return formula(frame)


def report(title, variants):
    seconds = fastest(variants)
    print(title)
    for name, taken in seconds.items():
        (wall, cpu), (wall_ratio, cpu_ratio) = taken * 1e3, taken / seconds["fused"]
        print(f"  {name:24} wall {wall:6.1f} ms {wall_ratio:4.1f} x    CPU {cpu:6.1f} ms {cpu_ratio:4.1f} x")


def main():
    rng, fused = np.random.default_rng(0), fuser_magic.fuse(formula, strict=True)
    frame = pd.DataFrame({name: rng.random(ROWS) for name in "abcd"})
    dataset = xr.Dataset({name: ("row", frame[name].to_numpy()) for name in frame}, {"row": np.arange(ROWS)})
    pd.testing.assert_series_equal(fused(frame), formula(frame), check_exact=True)
    xr.testing.assert_identical(fused(dataset), formula(dataset))

    baselines = {
        "pandas": lambda: formula(frame),
        "pandas without numexpr": lambda: without_numexpr(frame),
        "DataFrame.eval": lambda: frame.eval(FORMULA),
    }
    report(f"pandas {pd.__version__}", {"fused": lambda: fused(frame), **baselines})
    report(f"xarray {xr.__version__}", {"fused": lambda: fused(dataset), "xarray": lambda: formula(dataset)})


if __name__ == "__main__":
    main()
