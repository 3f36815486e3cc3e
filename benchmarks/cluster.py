"""Times plain Dask and fused Dask on two worker processes, over a file larger than their memory limits together.

python benchmarks/cluster.py
"""

import tempfile
import time
from pathlib import Path

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import fuser_magic

WORKERS, MEMORY_LIMIT = 2, 600 * 10**6
CHUNKS, CHUNK = 48, 4_000_000  # of float64: 1.5 GB in all
ROUNDS = 3


def heat_index(x):
    """A polynomial fit in two variables, as formulas of meteorology often are, then its mean."""
    t, h = 70 + 30 * x[0], 100 * x[1]
    index = -42.379 + 2.049 * t + 10.143 * h - 0.2248 * t * h - 6.838e-3 * t**2 - 5.482e-2 * h**2
    index = index + 1.229e-3 * t**2 * h + 8.528e-4 * t * h**2 - 1.99e-6 * t**2 * h**2
    return np.where(t > 80, index, t).mean()


def five_operations(x):
    return ((x[0] * x[1] + 1) / (x[0] + 2) * 2.5).mean()


def read_block(path, block_id):
    return np.fromfile(path, count=CHUNK, offset=block_id[1] * CHUNK * 8).reshape(2, -1)


def stored_array(path):
    rng = np.random.default_rng(0)
    with path.open("wb") as file:
        for _ in range(CHUNKS):
            rng.random(CHUNK).tofile(file)
    return da.map_blocks(read_block, path, chunks=((2,), (CHUNK // 2,) * CHUNKS), meta=np.empty((0, 0)))


def clocks(client):
    """Wall time, and the processor time of the workers and of this process, which holds the scheduler."""
    return np.array([time.perf_counter(), time.process_time() + sum(client.run(time.process_time).values())])


def compare(client, formula, x):
    """The least of a few rounds, each of which builds its graph too. Only the first compiles."""
    variants = {"plain": formula, "fused": fuser_magic.fuse(formula, strict=True)}
    seconds, results = dict.fromkeys(variants, np.inf), set()
    for _ in range(ROUNDS):
        for name, function in variants.items():
            started = clocks(client)
            results.add(function(x).compute())
            seconds[name] = np.minimum(seconds[name], clocks(client) - started)
    assert len(results) == 1, results
    for clock, plain, fused in zip(("wall", "CPU"), seconds["plain"], seconds["fused"]):
        print(f"{formula.__name__:16}{clock:5} plain {plain:5.2f} s, fused {fused:5.2f} s: {plain / fused:.1f} x")


def main():
    with tempfile.TemporaryDirectory() as folder:
        x = stored_array(Path(folder, "data"))
        print(f"{x.nbytes / 1e9:.2f} GB on {WORKERS} workers of {MEMORY_LIMIT / 1e9} GB each")
        options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": folder}
        cluster = LocalCluster(n_workers=WORKERS, threads_per_worker=1, memory_limit=MEMORY_LIMIT, **options)
        with cluster, Client(cluster) as client:
            compare(client, heat_index, x)
            compare(client, five_operations, x)


if __name__ == "__main__":
    main()
