"""LLVM's objects are freed in a safe order, also when the garbage collector finds them in a cycle."""

import os
import subprocess
import sys

import pytest

PRELUDE = """
import gc
from fuser_magic.backends.cpu import jit
from fuser_magic.backends.cpu.target import host
"""
A_LIBRARY = """
for _ in range(20):
    cycle = [jit.Library(jit.object_code(jit._SAMPLE, host()), host())]
    cycle.append(cycle)
    del cycle
    gc.collect()
"""
AN_INTERRUPTED_COMPILER = """
def interrupt(*_):
    raise KeyboardInterrupt
jit._passes = interrupt
for _ in range(20):
    try:
        jit.object_code(jit._SAMPLE, host())
    except KeyboardInterrupt as error:
        error.cycle = error
    gc.collect()
"""


@pytest.mark.parametrize("script", [A_LIBRARY, AN_INTERRUPTED_COMPILER], ids=["library", "interrupt"])
def test_collecting_a_cycle_does_not_crash(script):
    poisoning = {**os.environ, "MALLOC_PERTURB_": "165"}  # glibc then overwrites what is freed
    done = subprocess.run([sys.executable, "-c", PRELUDE + script], capture_output=True, env=poisoning, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")
