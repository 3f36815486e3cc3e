import sys
from pathlib import Path

import pytest

sys.path += [str(Path(__file__).parent.parent / folder) for folder in ("compiler", "math")]


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSER_MAGIC_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"
