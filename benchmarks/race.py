"""Times the cells of a file under NumPy, the peers and `%%fuse`, each in a process of its own, and prints a table.

    python benchmarks/race.py [benchmarks/cases/workloads.toml] [--engines numpy,jax,fuse] [--only gelu,softmax]

Each result is checked against NumPy's. A time is the median of the warm runs in 0.8 s; in brackets is the first run,
with an empty cache for `%%fuse`. Run it on an idle machine.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

import numpy as np
from engines import ENGINES


def timed(run):
    started = time.perf_counter()
    values = run()
    return time.perf_counter() - started, values


def measure(engine, case):
    expected, run = ENGINES["numpy"](case)(), ENGINES[engine](case)
    first, values = timed(run)
    for want, have in zip(expected, values):
        want, have = np.asarray(want, complex), np.asarray(have, complex)
        np.testing.assert_allclose(have, want, 1e-3, 1e-4 * np.nanmax(abs(want)), strict=True)
    del expected, values, want, have
    run()
    times, deadline = [], time.perf_counter() + 0.8
    while len(times) < 5 or time.perf_counter() < deadline:
        times.append(timed(run)[0])
    result = {"first": first, "warm": statistics.median(times)}
    if engine == "fuse":
        from floors import floor_seconds, work_of

        from fuser_magic import last_report

        kernels = last_report().to_dict()["kernels"]
        assert 1 <= len(kernels) <= case["kernels"], f"{len(kernels)} kernels"
        result["floor"] = floor_seconds(*work_of(last_report()), max(kernel["launches"] for kernel in kernels))
    return result


def measure_apart(path, engine, name):
    """None where a peer cannot run the cell, or gets it wrong."""
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, __file__, path, "--child", engine, "--only", name]
        done = subprocess.run(
            command, capture_output=True, text=True, env=os.environ | {"FUSER_MAGIC_CACHE_DIR": cache}
        )
    if done.returncode and engine in ("numpy", "fuse"):
        sys.exit(f"{engine} failed on {name}:\n{done.stderr}")
    return None if done.returncode else json.loads(done.stdout.splitlines()[-1])


def best_peer(row):
    return min(result["warm"] for engine, result in row.items() if result and engine != "fuse")


def print_row(name, row):
    cells = [f"{result['warm'] * 1e3:.2f} ({result['first']:.2f})" if result else "-" for result in row.values()]
    ours = row["fuse"]
    print(
        f"| {name} | {' | '.join(cells)} | {best_peer(row) / ours['warm']:.2f} | {ours['floor'] / ours['warm']:.0%} |"
    )


def summarise(rows, engines):
    for engine in engines:
        if ran := [row for row in rows if row[engine]]:
            over_numpy = statistics.geometric_mean(row["numpy"]["warm"] / row[engine]["warm"] for row in ran)
            over_best = statistics.geometric_mean(best_peer(row) / row[engine]["warm"] for row in ran)
            first = statistics.median(row[engine]["first"] for row in ran)
            speed = f"{over_numpy:.2f}x NumPy, {over_best:.2f}x the best peer of each cell"
            print(f"{engine}: ran {len(ran)}/{len(rows)}, {speed}, median first run {first:.3f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="?", default=str(Path(__file__).parent / "cases" / "workloads.toml"))
    parser.add_argument("--engines", default=",".join(ENGINES))
    parser.add_argument("--only", default="")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    cases = tomllib.loads(Path(options.cases).read_text())
    if options.child:
        print(json.dumps(measure(options.child, cases[options.only])))
        return
    engines = [engine for engine in ENGINES if engine in ("numpy", "fuse", *options.engines.split(","))]
    print(f"| Warm ms (first s) | {' | '.join(engines)} | Over the best peer | Floor |")
    print("|---|" + "--:|" * (len(engines) + 2))
    rows = []
    for name in options.only.split(",") if options.only else cases:
        rows.append({engine: measure_apart(options.cases, engine, name) for engine in engines})
        print_row(name, rows[-1])
    print()
    summarise(rows, engines)


if __name__ == "__main__":
    main()
