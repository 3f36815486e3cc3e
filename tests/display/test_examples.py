from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[2] / "examples").glob("*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_an_example_fuses_and_plots(path):
    notebook = nbformat.read(path, as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in cells), "examples are stored without their outputs"

    NotebookClient(notebook, timeout=120).execute()
    outputs = [output for cell in cells for output in cell.outputs]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    for cell in cells:
        if cell.source.startswith("%%fuse") and " -q" not in cell.source.splitlines()[0]:
            texts = [output.get("data", {}).get("text/plain", "") for output in cell.outputs]
            (report,) = (text for text in texts if text.startswith("fuse: "))
            assert "Nothing fused" not in report and "stderr" not in str(cell.outputs), cell.source
