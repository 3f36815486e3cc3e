"""What a real kernel sends to a notebook."""

import ast
import json

import nbformat
import pytest
from nbclient import NotebookClient
from nbconvert import HTMLExporter
from samples import SETUP, SOFTMAX

WIDGET = "application/vnd.jupyter.widget-view+json"
CENSUS = """
import gc, ipywidgets
from fuser_magic import Report
gc.collect()
live = [each for each in gc.get_objects() if isinstance(each, (ipywidgets.Widget, Report))]
count = len(live), sum(array() is not None for array in results)
del live
count
"""


def executed(*cells, **options):
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    return NotebookClient(notebook, timeout=120, kernel_name="python3", **options).execute()


@pytest.fixture(scope="module")
def softmax():
    return executed(SETUP, f"%%fuse -o y\n{SOFTMAX}")


def test_one_small_output_holds_all_three_forms(softmax):
    (output,) = softmax.cells[1].outputs  # so nothing went to stderr
    assert output.data.keys() == {WIDGET, "text/html", "text/plain"}
    assert output.data[WIDGET]["model_id"] in json.dumps(softmax.metadata.widgets)
    assert len(nbformat.writes(softmax).encode()) < 150_000


def test_an_export_shows_the_graph_and_the_table(softmax):
    saved = nbformat.v4.new_notebook(cells=softmax.cells)  # as Jupyter saves it, without the widgets' state
    html, _ = HTMLExporter().from_notebook_node(saved)
    assert 'aria-label="Fusion graph"' in html and ">e = exp</text>" in html and ">persistent</td>" in html


def test_static_brief_and_progress_outputs():
    progress = (
        "from fuser_magic.display.progress import Progress\n"
        "with Progress() as quick:\n    quick('Timing', 0.1)\n"
        "Progress(delay=0)('Timing <it>', 0.5)"
    )
    heavy = "big = np.tile(x, (16, 1))\nfor _ in range(40):\n    big = np.sin(big) * 0.5 + np.cos(big)"
    notebook = executed(SETUP, f"%%fuse --static\n{SOFTMAX}", progress, "%autofuse on", heavy)
    (static,), (bar,), _, (brief,) = (cell.outputs for cell in notebook.cells[1:])
    assert static.data.keys() == {"text/html", "text/plain"} and "<svg" in static.data["text/html"]
    assert '<progress value="0.50"></progress> Timing &lt;it&gt;' in bar.data["text/html"]
    assert brief.data["text/plain"].startswith("fuse: ") and "\n" not in brief.data["text/plain"]


def test_rerunning_a_cell_leaks_no_widgets_or_arrays():
    tracking = "import weakref\nresults = []"
    cell = f"get_ipython().run_cell_magic('fuse', '-o y', {SOFTMAX!r})\nresults.append(weakref.ref(y))"
    cells = executed(SETUP, tracking, cell, CENSUS, *[cell] * 200, CENSUS, store_widget_state=False).cells
    first, last = (ast.literal_eval(cells[place].outputs[0].data["text/plain"]) for place in (3, -1))
    assert first == last == (3, 1)  # the widget, its layout and its report; and `y` itself
    assert WIDGET in cells[-2].outputs[0].data
    assert cells[-3].outputs[0].data.keys() == {"text/html", "text/plain"}
