"""Keeps the tour true: its output, its links and the source that it quotes."""

import doctest
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/tour.md").read_text("utf-8")
SETUP, CELL, *QUOTED = map(textwrap.dedent, re.findall(r"```python\n(.*?) *```", PAGE, re.DOTALL))
OUTPUTS = re.findall(r"```text\n--- (\w+)\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture(scope="module")
def dumped():
    script = f"""
import IPython
shell = IPython.InteractiveShell.instance()
for cell in {SETUP!r}, {CELL!r}:
    shell.run_cell(cell).raise_error()
"""
    environment = {**os.environ, "FUSER_MAGIC_DISABLE_FEATURES": "avx"}
    run = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    return re.findall(r"^--- (\w+)\n(.*?)(?=^--- |\Z)", run.stderr, re.DOTALL | re.MULTILINE)


def unnumbered(text):
    """LLVM's register numbers depend on the processor."""
    return re.sub(r"%v\.\d+", "%v", text)


@pytest.mark.parametrize(("stage", "shown"), OUTPUTS, ids=[stage for stage, _ in OUTPUTS])
def test_the_output_is_real(dumped, stage, shown):
    texts = [unnumbered(text) for name, text in dumped if name == stage]
    assert any(doctest.OutputChecker().check_output(unnumbered(shown), text, doctest.ELLIPSIS) for text in texts), texts


def test_every_stage_is_shown(dumped):
    assert {stage for stage, _ in dumped} == {stage for stage, _ in OUTPUTS}


@pytest.mark.parametrize("page", ["tour.md", "architecture.md"])
def test_each_link_leads_to_what_it_names(page):
    links = re.findall(r"\[(?:`([\w.]+)`|[^\]]+)\]\(\.\./([^)]+)\)", (ROOT / "docs" / page).read_text("utf-8"))
    assert links
    for names, path in links:
        source = (ROOT / path).read_text("utf-8")
        for name in filter(None, names.split(".")):
            assert re.search(rf"(def |class |^){name}\b", source, re.MULTILINE), f"{path} does not define {name}"


@pytest.mark.parametrize("quoted", QUOTED)
def test_quoted_source_is_real(quoted):
    assert any(quoted in path.read_text("utf-8") for path in (ROOT / "fuser_magic/frontend/ops").rglob("*.py"))
