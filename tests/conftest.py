import math
import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parent))
os.environ["FUSER_MAGIC_RAISE"] = "1"  # a fault of the compiler must fail a test, and not fall back to NumPy


@pytest.fixture(scope="session", autouse=True)
def private_folders():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSER_MAGIC_CACHE_DIR", os.path.join(folder, "kernels"))
        patch.setenv("IPYTHONDIR", os.path.join(folder, "ipython"))
        yield


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_interrupts():
    """A shell starts `pytest &` with SIGINT ignored, and the processes that tests start would inherit that too."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(autouse=True)
def steady_clock(request, monkeypatch):
    """What a test sees fused must not depend on the machine's load, unless the test is about the clock."""
    if not request.node.get_closest_marker("goes_by_the_clock"):
        monkeypatch.setattr("fuser_magic.jit.policy.Policy.allowance", math.inf)
        monkeypatch.setattr("fuser_magic.jit.policy.Policy.may_probe", True)
        monkeypatch.setattr("fuser_magic.jit.policy._LONGEST_PROBE", 0)
        monkeypatch.setattr("fuser_magic.jit.trial._TOO_SHORT_TO_TIME", math.inf)
        monkeypatch.setattr("fuser_magic.jit.policy.Policy.is_hot", lambda *_: True)
        monkeypatch.setattr("fuser_magic.jit.race._CLEAR_WIN", 0)


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "goes_by_the_clock: the policy waits, measures and backs off as it does for users"
    )


@pytest.fixture
def notebook():
    from cells import Notebook

    with Notebook() as opened:
        yield opened


@pytest.fixture
def regions_only(monkeypatch):
    """Keeps whole loops from being compiled, so that their bodies become regions."""
    monkeypatch.setattr("fuser_magic.jit.options.Options.compiles_loops", False)
