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


@pytest.fixture
def notebook():
    from cells import Notebook

    with Notebook() as opened:
        yield opened


@pytest.fixture
def regions_only(monkeypatch):
    """Keeps whole loops from being compiled, so that their bodies become regions."""
    monkeypatch.setattr("fuser_magic.jit.options.Options.compiles_loops", False)
