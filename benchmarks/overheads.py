"""What the product costs where there is little or nothing to gain, and how it scales."""

import os
import subprocess
import sys
import tempfile
import time
import timeit
import tracemalloc

import numpy as np
from engines import shell_with

from fuser_magic import fuse


def best(call, repeat=5, number=1):
    return min(timeit.repeat(call, repeat=repeat, number=number)) / number


def five_operations(a, b):
    return a * b + 2 * a - b / 3


def small_calls():
    fused = fuse(five_operations)
    for size in 100, 1000, 10_000:
        a, b = np.random.default_rng(0).random((2, size))
        ours, numpys = (best(lambda: function(a, b), 9, 3000) for function in (fused, five_operations))  # noqa: B023
        print(f"a warm @fuse call on {size} elements: {ours * 1e6:.1f} µs, and NumPy {numpys * 1e6:.1f} µs")


def autofuse():
    shell, times = shell_with("words = ['a', 'b']"), {}
    for state in "on", "off":
        shell.run_line_magic("autofuse", state)
        cells = iter(f"n = len(words) * {n} + 1" for n in range(300))
        times[state] = best(lambda: shell.run_cell(next(cells)), 300)  # noqa: B023
    print(f"%autofuse adds {(times['on'] - times['off']) * 1e3:.2f} ms to a cell with no array work")


def loading():
    script = (
        "import numpy, time, IPython; shell = IPython.InteractiveShell.instance(); started = time.perf_counter();"
        "shell.run_line_magic('load_ext', 'fuser_magic'); print(time.perf_counter() - started)"
    )
    with tempfile.TemporaryDirectory() as folder:
        times = []
        for run in range(5):  # with bytecode, as after an install, and an empty kernel cache
            settings = {
                "FUSER_MAGIC_CACHE_DIR": f"{folder}/{run}",
                "PYTHONPYCACHEPREFIX": folder,
                "PYTHONDONTWRITEBYTECODE": "",
            }
            times.append(float(subprocess.check_output([sys.executable, "-c", script], env=os.environ | settings)))
    print(f"%load_ext takes {min(times):.2f} s")


def scaling_with_size():
    cells = {
        "pointwise": "y = x * x + 1",
        "softmax": "e = np.exp(x)\ny = e / e.sum(1, keepdims=True)",
        "columns": "y = x.std(axis=0)",
    }
    for name, cell in cells.items():
        figures = []
        for rows in 12_000, 120_000:
            shell = shell_with(f"x = rng.random(({rows}, 1000))")
            seconds = best(lambda: shell.run_cell_magic("fuse", "-q -o y", cell), 7)  # noqa: B023
            tracemalloc.start()
            shell.run_cell_magic("fuse", "-q -o y", cell)
            figures.append(np.array([seconds, tracemalloc.get_traced_memory()[1]]) / rows)
            tracemalloc.stop()
        print(
            "{}, from 96 to 960 MB: time for each element grows {:.2f} times, and memory {:.2f}".format(
                name, *figures[1] / figures[0]
            )
        )


def scaling_with_length():
    shell, each = shell_with("x = rng.random(1000)"), {}
    for count in 100, 1000:
        times = []
        for run in range(3):
            lines = "".join(f"y = y * {1 + time.time() % 1 / (line + 2)} + x\n" for line in range(count // 2))
            times.append(best(lambda: shell.run_cell_magic("fuse", "-q -o y", f"y = x  # {run}\n{lines}"), 1))  # noqa: B023
        each[count] = min(times) / count
    for count, seconds in each.items():
        print(f"a first run of {count} operations takes {seconds * 1e3:.2f} ms for each")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["FUSER_MAGIC_CACHE_DIR"]:
        for part in small_calls, autofuse, loading, scaling_with_length, scaling_with_size:
            if part.__name__ in sys.argv or len(sys.argv) == 1:
                part()
