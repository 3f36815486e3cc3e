"""Times the workloads on a GPU under CuPy, `cupy.fuse`, `torch.compile`, JAX and `%%fuse`, and prints a table.

    python benchmarks/gpu.py [--engines cupy,torch,fuse] [--only gelu,softmax] [--scale 16]

Each cell's arrays are `--scale` times as large as on the CPU, which is far more than any GPU's caches hold. Each engine
runs in a process of its own, and its results are checked against plain CuPy's. A time is the median over batches of
runs, with the device synchronised around each batch. The last column compares the bytes that the kernels of `%%fuse`
move in a second with a device-to-device copy of as many.
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import numpy as np
from engines import Peer, shell_with

CASES = tomllib.loads((Path(__file__).parent / "cases" / "workloads.toml").read_text())
# The number in each setup that grows, and the power of it that the largest array's size is.
GROWING = {
    "axpy_chain": ("8_000_000", 1),
    "gelu": ("2048", 1),
    "haversine": ("2_000_000", 1),
    "softmax": ("8192", 1),
    "layer_norm": ("8192", 1),
    "column_zscore": ("200_000", 1),
    "log_likelihood": ("4_000_000", 1),
    "nearest_centroid": ("50_000", 1),
    "gravity": ("1500", 2),
    "symmetrize": ("2500", 2),
    "image_grade": ("1440", 1),
}
BATCHES, RUNS = 7, 10


def scaled(name, scale):
    number, power = GROWING[name]
    return {**CASES[name], "setup": CASES[name]["setup"].replace(number, str(int(int(number) * scale ** (1 / power))))}


def on_the_gpu(case):
    import cupy

    peer = Peer(case, case["cell"])
    peer.space["np"], peer.inputs = cupy, {name: cupy.asarray(array) for name, array in peer.inputs.items()}
    return peer, cupy


def cupy(case):
    peer, _ = on_the_gpu(case)
    return peer.runner(peer.work)


def cupy_fuse(case):
    peer, library = on_the_gpu(case)
    return peer.runner(library.fuse(peer.work))


def torch(case):
    """Dynamo traces the NumPy code, and takes and gives tensors."""
    import torch

    peer = Peer(case, case["cell"])
    peer.inputs = {name: torch.from_numpy(array).cuda() for name, array in peer.inputs.items()}
    return peer.runner(torch.compile(torch.compiler.wrap_numpy(peer.work), fullgraph=True))


def jax(case):
    import jax.numpy

    jax.config.update("jax_enable_x64", True)
    assert jax.default_backend() == "gpu"
    peer = Peer(case, case["cell"])
    peer.space["np"], peer.inputs = jax.numpy, {name: jax.numpy.asarray(array) for name, array in peer.inputs.items()}
    return peer.runner(jax.jit(peer.work))


def fuse(case):
    peer, library = on_the_gpu(case)
    shell = shell_with("")
    shell.user_ns.update({**peer.space, **peer.inputs, "np": library})

    def run():
        shell.run_cell_magic("fuse", "-q --strict -o " + ",".join(case["keep"]), case["cell"])
        return [shell.user_ns.pop(name) for name in case["keep"]]

    return run


ENGINES = {engine.__name__: engine for engine in (cupy, cupy_fuse, torch, jax, fuse)}


def seconds_of(run):
    def finished(values):
        for value in values:
            getattr(value, "block_until_ready", lambda: None)()
        importlib.import_module("cupy").cuda.Device().synchronize()
        return time.perf_counter()

    times = []
    for _ in range(BATCHES):
        started = finished(run())
        for _ in range(RUNS):
            values = run()
        times.append((finished(values) - started) / RUNS)
    return statistics.median(times)


def on_the_host(value):
    return np.asarray(value.cpu() if hasattr(value, "cpu") else value.get() if hasattr(value, "get") else value)


def measure(engine, case):
    library, expected = importlib.import_module("cupy"), list(map(on_the_host, cupy(case)()))
    library.get_default_memory_pool().free_all_blocks()
    run = ENGINES[engine](case)
    for want, have in zip(expected, map(on_the_host, run())):
        np.testing.assert_allclose(have, want, 1e-3, 1e-4 * abs(want).max())
    result = {"seconds": seconds_of(run)}
    if engine == "fuse":
        kernels = importlib.import_module("fuser_magic").last_report().to_dict()["kernels"]
        source, target = library.empty((2, sum(kernel["bytes"] for kernel in kernels) // 2), np.uint8)
        result["copy"] = seconds_of(lambda: [target.data.copy_from_device_async(source.data, source.nbytes)])
    return result


def measure_apart(engine, name, scale):
    """None where a peer cannot run the cell, or gets it wrong."""
    command = [sys.executable, __file__, "--child", engine, "--only", name, "--scale", str(scale)]
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode and engine in ("cupy", "fuse"):
        sys.exit(f"{engine} failed on {name}:\n{done.stderr}")
    return None if done.returncode else json.loads(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engines", default=",".join(ENGINES))
    parser.add_argument("--only", default=",".join(GROWING))
    parser.add_argument("--scale", type=float, default=16)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps(measure(options.child, scaled(options.only, options.scale))))
        return
    from fuser_magic.cuda import toolkit
    from fuser_magic.errors import DeviceError

    try:
        toolkit.require_gpu()
    except DeviceError as error:
        sys.exit(str(error))
    engines = [engine for engine in ENGINES if engine in ("cupy", "fuse", *options.engines.split(","))]
    print(toolkit.cupy().cuda.runtime.getDeviceProperties(0)["name"].decode())
    print(f"\n| ms | {' | '.join(engines)} | Of copy bandwidth |\n|---|{'--:|' * (len(engines) + 1)}")
    rows = []
    for name in options.only.split(","):
        rows.append(row := {engine: measure_apart(engine, name, options.scale) for engine in engines})
        cells = " | ".join(f"{result['seconds'] * 1e3:.3f}" if result else "-" for result in row.values())
        print(f"| {name} | {cells} | {row['fuse']['copy'] / row['fuse']['seconds']:.0%} |", flush=True)
    print()
    for engine in engines[:-1]:
        if ratios := [row[engine]["seconds"] / row["fuse"]["seconds"] for row in rows if row[engine]]:
            print(f"fuse is {statistics.geometric_mean(ratios):.2f}x {engine}, which ran {len(ratios)}/{len(rows)}")


if __name__ == "__main__":
    main()
