"""Times the workloads on a GPU under CuPy, `cupy.fuse`, `torch.compile`, JAX and `%%fuse`, and prints a table.

    python benchmarks/gpu.py [--engines cupy,torch,fuse] [--only gelu,softmax] [--scale 16]

Each cell's arrays are `--scale` times as large as on the CPU, and are drawn on the device. Every engine's results are
checked against plain CuPy's. A time is the median over batches of runs, with the device synchronised around each batch.
The last column compares `%%fuse` with a device-to-device copy that moves as many bytes as its kernels do.
"""

import argparse
import gc
import os
import re
import statistics
import sys
import time
import tomllib
from pathlib import Path

import engines
import numpy as np

from fuser_magic import last_report
from fuser_magic.backends.cuda import toolkit
from fuser_magic.errors import DeviceError

CASES = tomllib.loads((Path(__file__).parent / "cases" / "workloads.toml").read_text())
# The number in each setup that grows, and the power of it that the largest array's size is.
GROWING = {
    "axpy_chain": ("8_000_000", 1),
    "gelu": ("2048", 1),
    "haversine": ("2_000_000", 1),
    "black_scholes": ("2_000_000", 1),
    "softmax": ("8192", 1),
    "layer_norm": ("8192", 1),
    "column_zscore": ("200_000", 1),
    "log_likelihood": ("4_000_000", 1),
    "nearest_centroid": ("50_000", 1),
    "gravity": ("1500", 2),
    "lstm_cell": ("1024(?=,)", 1),
    "symmetrize": ("2500", 2),
    "image_grade": ("1440", 1),
    "blur_edges": ("2400", 2),
    "heat_steps": ("1000", 2),
    "game_of_life": ("2000", 2),
    "adam_step": ("4_000_000", 1),
    "small_ode": ("2000", 1),
}
ON_THE_DEVICE = """
import cupy as np, types
np.random.seed(0)
rng = types.SimpleNamespace(**vars(np.random), integers=np.random.randint)
"""
BATCHES, RUNS = 7, 10


def scaled(name, scale):
    pattern, power = GROWING[name]
    setup = re.sub(pattern, lambda number: str(int(int(number[0]) * scale ** (1 / power))), CASES[name]["setup"])
    return {**CASES[name], "setup": ON_THE_DEVICE + setup.replace("from scipy", "from cupyx.scipy")}


def cupy_fuse(case):
    peer = engines.Peer(case, case["cell"])
    return peer.runner(toolkit.cupy().fuse(peer.work))


def jax(case):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the other engines need memory too
    from jax import default_backend

    assert default_backend() == "gpu"
    return engines.jax(case, waits=False)


def fuse(case):
    engines.shell_with("").reset(new_session=False)  # frees the previous cell's arrays
    return engines.fuse(case, "--strict")


ENGINES = {"cupy": engines.numpy, "cupy_fuse": cupy_fuse, "torch": engines.torch, "jax": jax, "fuse": fuse}


def finish(values):
    for value in values:
        getattr(value, "block_until_ready", lambda: None)()
    toolkit.cupy().cuda.Device().synchronize()
    return values


def seconds_of(run):
    times = []
    for _ in range(BATCHES):
        finish(run())
        started = time.perf_counter()
        for _ in range(RUNS):
            values = run()
        finish(values)
        times.append((time.perf_counter() - started) / RUNS)
    return statistics.median(times)


def check(values, expected):
    library = toolkit.cupy()
    for have, want in zip(map(library.from_dlpack, finish(values)), expected, strict=True):
        have, want = have.astype(float), want.astype(float)
        assert have.shape == want.shape and library.allclose(have, want, 1e-3, 1e-4 * float(abs(want).max()))


def measure(engine, case, expected):
    """None where a peer cannot run the cell, or gets it wrong."""
    gc.collect()
    toolkit.cupy().get_default_memory_pool().free_all_blocks()
    try:
        run = ENGINES[engine](case)
        check(run(), expected)
    except Exception as error:
        if engine in ("cupy", "fuse"):
            raise
        print(f"{engine}: {error!r:.150}", file=sys.stderr)
        return None
    return seconds_of(run)


def seconds_to_copy_as_much():
    moved = sum(kernel["bytes"] for kernel in last_report().to_dict()["kernels"])
    source, target = (toolkit.cupy().ones(moved // 2, np.uint8) for _ in range(2))
    return seconds_of(lambda: [target.data.copy_from_device_async(source.data, source.nbytes)])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engines", default=",".join(ENGINES))
    parser.add_argument("--only", default=",".join(GROWING))
    parser.add_argument("--scale", type=float, default=16)
    options = parser.parse_args()
    try:
        toolkit.require_gpu()
    except DeviceError as error:
        sys.exit(str(error))
    chosen = [engine for engine in ENGINES if engine in ("cupy", "fuse", *options.engines.split(","))]
    print(toolkit.cupy().cuda.runtime.getDeviceProperties(0)["name"].decode())
    print(f"\n| ms | {' | '.join(chosen)} | Of copy bandwidth |\n|---|{'--:|' * (len(chosen) + 1)}")
    rows = []
    for name in options.only.split(","):
        case = scaled(name, options.scale)
        expected = ENGINES["cupy"](case)()
        rows.append(row := {engine: measure(engine, case, expected) for engine in chosen})
        cells = " | ".join(f"{seconds * 1e3:.3f}" if seconds else "-" for seconds in row.values())
        print(f"| {name} | {cells} | {seconds_to_copy_as_much() / row['fuse']:.0%} |", flush=True)
    print()
    for engine in chosen[:-1]:
        if ratios := [row[engine] / row["fuse"] for row in rows if row[engine]]:
            print(f"fuse is {statistics.geometric_mean(ratios):.2f}x {engine}, which ran {len(ratios)}/{len(rows)}")


if __name__ == "__main__":
    main()
