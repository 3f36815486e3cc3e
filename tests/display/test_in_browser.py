"""The widget, in a real JupyterLab."""

import json
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from lab import CHROMIUM, VIEWPORT, running_lab
from playwright.sync_api import expect
from samples import (
    AWKWARD,
    AWKWARD_NAME,
    AWKWARD_SETUP,
    HELPERS,
    LOOP,
    SETUP,
    SOFTMAX,
    SPLIT,
    STENCIL,
    THOUSAND_OPERATIONS,
)

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="there is no Chromium on PATH")

CROSSING = "def crossed(s):\n    s['y'].merge(0, 2).split(0, 64).split(0, 4).split(3, 8).split(2, 8).reorder({3: 0})"
CELLS = {
    "setup": f"{SETUP}\n{AWKWARD_SETUP}\n{HELPERS}\n{CROSSING}",
    "softmax": f"%%fuse -o y\n{SOFTMAX}",
    "split": f"%%fuse --time\n{SPLIT}",
    "awkward": f"%%fuse\n{AWKWARD}",
    "thousand": f"get_ipython().run_cell_magic('fuse', '-o y --dry-run', {THOUSAND_OPERATIONS!r})",
    "loop": f"%%fuse --force\n{LOOP}\ny = x * 2\nfor i in range(5_000_000):\n    t = str(i)",
    "helpers": "%%time\n%%fuse --force\ny = smooth(x)\nz = ranked(y)\nn = sum(range(9_000_000))",
    "stencil": f"%%fuse -o lap\n{STENCIL}",
    "merged": "%%fuse --schedule crossed\ny = np.exp(x.reshape(8, 64, 1024)) + 1",
    "count": "import ipywidgets.widgets.widget as module\nlen(module._instances)",
}
TABS = "Graph", "Replay", "Try a schedule", "Code", "Timing"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with running_lab(tmp_path_factory.mktemp("lab")) as running:
        yield running


@pytest.fixture(scope="module")
def opened(lab):
    notebook = lab.open("widget", CELLS.values())
    notebook.run(0)
    return notebook


@pytest.fixture
def widget_of(opened):
    yield lambda name: opened.report(list(CELLS).index(name))
    opened.page.set_viewport_size(VIEWPORT)
    errors, opened.errors = opened.errors, []
    assert errors == []
    assert opened.hosts <= {"127.0.0.1", None}  # None for data: addresses


def tab(widget, name):
    widget.get_by_role("tab", name=name).click()
    return widget.get_by_role("tabpanel", name=name)


def marked(panel):
    return "".join(panel.locator("mark").all_text_contents())


def test_a_node_marks_its_source_and_the_reverse(widget_of):
    widget = widget_of("softmax")
    expect(widget.locator("summary")).to_contain_text("5 operations in 1 kernel")
    panel = tab(widget, "Graph")
    panel.locator(".node", has_text="e = exp").click()
    expect(panel.locator(".fm-card")).to_contain_text("scratch buffer")
    assert marked(panel) == "np.exp(x - x.max(axis=-1, keepdims=True))"
    panel.locator(".fm-source").get_by_text("e.sum(").click()
    expect(panel.locator(".fm-selected")).to_contain_text("sum")


def test_a_compiled_loop_is_a_kernel_in_every_tab(widget_of):
    widget = widget_of("loop")
    expect(widget.locator("summary")).to_contain_text("left to Python: line 6")
    panel = tab(widget, "Graph")
    expect(panel).to_contain_text("The loop on line 8 is not compiled")
    panel.locator(".node", has_text="1,000 iterations").click()
    expect(panel.locator(".fm-card")).to_contain_text("left line 6 to Python 2 times, since print is not compiled")
    assert marked(panel).startswith("for i in range(1000):") and marked(panel).endswith("print(end='')")

    panel = tab(widget, "Code")
    panel.get_by_label("Kernel").select_option(label="kernel 2 · loop · lines 3-6")
    expect(panel.get_by_label("Generated code")).to_contain_text("@loop(")
    expect(panel.get_by_role("button", name="Loop nest")).to_have_count(0)
    panel.get_by_role("button", name="Assembly").click()
    expect(panel.get_by_label("Generated code")).to_contain_text(".globl")

    expect(tab(widget, "Replay").get_by_role("slider")).to_be_visible()
    expect(tab(widget, "Try a schedule").get_by_role("button", name="Time it")).to_be_visible()
    panel = tab(widget, "Timing")
    expect(panel.get_by_role("row", name=re.compile("^kernel 2"))).to_contain_text("loop of 1,000 iterations")
    expect(panel).to_contain_text("Kernel 2 left line 6 to Python")
    expect(widget.locator(".fm-alert")).to_have_count(0)


def test_the_graph_pans_zooms_and_collapses(widget_of):
    panel = tab(widget_of("softmax"), "Graph")
    node, page = panel.locator(".node", has_text="e = exp"), panel.page
    node.hover()
    before = node.bounding_box()
    page.mouse.down()
    page.mouse.move(before["x"] + before["width"] / 2 + 50, before["y"] + before["height"] / 2, steps=5)
    page.mouse.up()
    assert node.bounding_box()["x"] == pytest.approx(before["x"] + 50, abs=3)
    panel.get_by_label("Zoom in").click()
    assert node.bounding_box()["width"] == pytest.approx(before["width"] * 1.25, abs=3)
    panel.get_by_role("button", name="Collapse all").click()
    expect(panel.locator(".node")).to_have_count(2)
    panel.locator(".node", has_text="kernel 1").dblclick()
    expect(node).to_be_visible()


def test_the_keyboard_reaches_everything(widget_of):
    widget = widget_of("softmax")
    keyboard = widget.page.keyboard
    widget.get_by_role("application").focus()
    keyboard.press("ArrowUp")
    expect(widget.locator(".fm-selected")).to_contain_text("y = divide")
    widget.get_by_role("tab", name="Graph").focus()
    keyboard.press("ArrowRight")
    widget.get_by_role("slider").focus()
    keyboard.press("Home")
    expect(widget.locator(".fm-sentence")).to_contain_text("e is [I512, I1024]")
    keyboard.press("ArrowRight")
    expect(widget.locator(".fm-sentence")).to_contain_text("The schedule applies split(1,")


def test_stepping_through_a_replay(widget_of):
    panel, total = tab(widget_of("softmax"), "Replay"), "e.sum(axis=-1, keepdims=True)"
    expect(panel.locator(".fm-compute-at")).to_have_text("compute at 1")
    panel.get_by_role("slider").fill("0")
    panel.get_by_label("Next step").click()
    expect(panel.locator(".fm-mismatch")).to_be_visible()
    panel.get_by_label("Producer → consumer").select_option(label=f"{total}, stage 1 → {total}")
    expect(panel.locator(".fm-frozen circle").first).to_be_visible()
    expect(panel.get_by_label("Loop nest as it runs")).to_contain_text(f"reduce({total}, stage 1)")


def test_trying_a_schedule(widget_of):
    panel = tab(widget_of("softmax"), "Try a schedule")
    factor = panel.get_by_label("factor of step 1", exact=True)
    factor.fill("0")
    expect(panel.get_by_role("alert")).to_contain_text("a factor must be at least 1")
    expect(panel.get_by_role("button", name="Time it")).to_be_disabled()
    factor.fill("4")
    expect(panel.get_by_role("img")).to_have_accessible_name(re.compile(r"y is \[I512, I256, I4\]"))
    panel.get_by_role("button", name="Time it").click()
    expect(panel.locator(".fm-timings")).to_contain_text("x its speed")
    panel.get_by_role("button", name="Copy function").click()
    expect(panel.get_by_role("button", name="Copied")).to_be_visible()
    assert 'k["y"].split(1, 4)' in panel.page.evaluate("navigator.clipboard.readText()")


def test_code_timing_and_saving(widget_of):
    widget = widget_of("split")
    expect(tab(widget, "Graph").locator(".fm-card")).to_contain_text("has seen all of its data")
    panel = tab(widget, "Code")
    for form, word in ("Loop nest", "phase of"), ("LLVM IR", "define"), ("Assembly", ".text"):
        panel.get_by_role("button", name=form).click()
        expect(panel.get_by_label("Generated code")).to_contain_text(word)
    for words in "Speed-up", "against a copy's", "sort not fused", "Largest difference":
        expect(tab(widget, "Timing")).to_contain_text(words)
    with widget.page.expect_download() as download:
        widget.get_by_label("Save as JSON").click()
    assert len(json.loads(Path(download.value.path()).read_text("utf-8"))["kernels"]) == 3


def test_the_users_text_shows_as_typed(widget_of):
    widget = widget_of("awkward")
    assert AWKWARD_NAME in widget.locator(".node text").all_text_contents()
    expect(widget.locator(".fm-source")).to_contain_text(AWKWARD.splitlines()[0])
    widget.locator(".node", has_text="exp").click()
    expect(widget.locator("mark")).to_have_text("np.exp(größe)")
    panel = tab(widget, "Replay")
    panel.get_by_label("Producer → consumer").select_option(index=0)
    expect(panel.locator(".fm-sentence")).to_contain_text(AWKWARD_NAME[:12])
    expect(tab(widget, "Code")).to_contain_text(AWKWARD_NAME)
    expect(widget.page.locator("#oops")).to_have_count(0)


def test_a_helper_shows_its_source_and_the_chain_of_calls(widget_of):
    widget = widget_of("helpers")
    panel = tab(widget, "Graph")
    panel.locator(".node", has_text="add").first.click()
    expect(panel.locator(".fm-calls")).to_have_text(re.compile(r"line 3 → line \d+ of smooth\(\) → .* of neighbours"))
    assert marked(panel) == "smooth(x)neighbours(u)a[:-2] + a[2:]"
    panel = tab(widget, "Timing")
    expect(panel.get_by_role("row", name="sum(range(")).to_contain_text(re.compile(r"\d%.*~.*Python"))
    expect(panel.get_by_label("Time by line in ranked()")).to_contain_text("np.sort(doubled) + 1")


COUNT_CROSSED = """(root, [lines, things]) => [...root.querySelectorAll(things)].filter((thing) => {
    const box = thing.getBoundingClientRect();
    return [...root.querySelectorAll(lines)].some((path) => {
        const points = Array.from({length: 201}, (_, n) => path.getPointAtLength((path.getTotalLength() * n) / 200));
        const inside = points.map((point) => point.matrixTransform(path.getScreenCTM())).map(
            ({x, y}) => x > box.left && x < box.right && y > box.top && y < box.bottom);
        return inside.includes(true) && !inside[0] && !inside[200] && path.parentNode !== thing.parentNode;
    });
}).length"""


@pytest.mark.parametrize("name", ["softmax", "split", "helpers"])
def test_no_edge_crosses_a_kernels_title(widget_of, name):
    panel = tab(widget_of(name), "Graph")
    expect(panel.locator(".title").first).to_be_attached()
    assert panel.evaluate(COUNT_CROSSED, [".edge path", ".title text"]) == 0


def test_a_stencil_shows_its_halo_and_explains_it(widget_of):
    panel = tab(widget_of("stencil"), "Replay")
    expect(panel.locator(".fm-sentence")).to_contain_text("rolling buffer keeps 3")
    expect(panel.locator(".fm-axis", has_text="halo")).to_contain_text("I3")
    expect(panel.get_by_label("Terms")).to_contain_text("halo extra elements")
    quiet = panel.locator(".fm-quiet").first.evaluate("element => getComputedStyle(element).color")
    expect(panel.locator(".fm-mismatch")).to_have_css("fill", quiet)


@pytest.mark.parametrize("width", [1280, 760])
def test_a_replay_fits_and_can_be_read(opened, widget_of, width):
    opened.page.set_viewport_size({"width": width, "height": 1100})
    panel = tab(widget_of("merged"), "Replay")
    picture = panel.get_by_label("Histories of")
    expect(picture.locator("text", has_text="merge").first).to_be_visible()
    assert picture.evaluate("element => element.scrollWidth <= element.clientWidth")
    assert picture.evaluate(COUNT_CROSSED, [".fm-transform path", ".fm-transform circle, .fm-axis > rect"]) == 0
    assert picture.locator("svg").evaluate(
        """(svg) => [...svg.querySelectorAll("text")].every((text) => {
            const [box, all] = [text.getBoundingClientRect(), svg.getBoundingClientRect()];
            const size = parseFloat(getComputedStyle(text).fontSize) * text.getScreenCTM().a;
            return size >= 11 && box.left >= all.left && box.right <= all.right && box.bottom <= all.bottom;
        })"""
    )


def test_keys_scroll_a_replay_that_cannot_fit(opened, widget_of):
    opened.page.set_viewport_size({"width": 420, "height": 1100})
    picture = tab(widget_of("merged"), "Replay").get_by_label("Histories of")
    picture.press("ArrowRight")
    expect(picture).not_to_have_js_property("scrollLeft", 0)


def test_editing_steps_keeps_the_edits_and_the_focus(widget_of):
    panel = tab(widget_of("split"), "Try a schedule")
    rows, picker = panel.locator(".fm-directives li"), panel.get_by_label("Kernel", exact=True)
    picker.select_option(index=1)
    expect(panel.get_by_label("Schedule function")).to_contain_text('s.kernel("z", line=3)')
    count = rows.count()
    panel.get_by_role("button", name="Add a step").click()
    expect(rows).to_have_count(count + 1)
    expect(rows.locator("select:focus")).to_be_in_viewport()
    expect(panel.get_by_label("Schedule function")).to_contain_text(", 4)")
    expect(panel.get_by_role("alert")).to_have_count(0)
    picker.select_option(index=2)
    expect(panel.get_by_label("Schedule function")).to_contain_text('s.kernel("w"')
    picker.select_option(index=1)
    expect(rows).to_have_count(count + 1)

    panel.get_by_label("Move step 1 down").click()
    expect(panel.get_by_label("Move step 2 down")).to_be_focused()
    panel.get_by_label(f"Remove step {count + 1}").click()
    expect(panel.get_by_label(f"Remove step {count}")).to_be_focused()
    panel.get_by_role("button", name="Reset").click()
    expect(panel.get_by_role("button", name="Reset")).to_be_focused()
    expect(panel).to_contain_text("add --schedule tuned to this cell's options")
    panel.get_by_label(f"axis of step {count}").fill("9")
    expect(panel.get_by_role("alert")).to_contain_text(f"Step {count} is refused")
    expect(rows.last).to_have_class("fm-refused")


def expect_a_static_graph(page):
    picture = page.locator(".fuser-report .fuser-graph")
    expect(picture).to_have_css("background-image", re.compile("data:image/svg"))
    first, last = (picture.get_by_text(text, exact=True).bounding_box() for text in ("e = exp", "y = divide"))
    assert last["y"] > first["y"] + 50
    expect(page.get_by_text("model not found")).to_have_count(0)


def test_a_report_outlives_its_kernel(lab):
    notebook = lab.open("saved", [SETUP, CELLS["softmax"], "from IPython.display import HTML\nHTML('a<svg id=z />')"])
    page = notebook.page
    notebook.run(0)
    widget = notebook.report(1)
    notebook.run(2)
    panel = tab(widget, "Try a schedule")
    expect(panel.get_by_role("button", name="Copy function")).to_be_visible()
    page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")

    panel.get_by_label("factor of step 1", exact=True).fill("4")
    expect(panel.get_by_role("alert")).to_contain_text("Run the cell again")
    expect(panel.get_by_role("button", name="Copy function")).to_be_visible()
    expect(tab(widget, "Code").get_by_role("alert")).to_contain_text("Run the cell again")
    for format, words in ("SVG", "e = exp"), ("DOT", "digraph"), ("JSON", '"profile"'):
        with page.expect_download() as download:
            widget.get_by_label(f"Save as {format}").click()
        assert words in Path(download.value.path()).read_text("utf-8")

    page.reload()
    expect(page.locator("svg#z")).to_be_attached(timeout=90_000)
    expect_a_static_graph(page)

    changed = nbformat.read(lab.folder / "saved.ipynb", as_version=4)
    changed.cells[0].source += "\n# this voids the signature"
    nbformat.write(changed, lab.folder / "untrusted.ipynb")
    page.goto(f"{lab.address}doc/tree/untrusted.ipynb?token={lab.token}")
    expect(page.locator(".fuser-report")).to_be_visible(timeout=90_000)
    expect_a_static_graph(page)
    expect(page.locator("svg#z")).to_have_count(0)
    page.close()


def test_an_executed_export_needs_no_network(lab):
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, [SETUP, CELLS["softmax"]])))
    nbformat.write(notebook, lab.folder / "exported.ipynb")
    command = [sys.executable, "-m", "nbconvert", "--execute", "--to", "html", "exported.ipynb"]
    subprocess.run(command, cwd=lab.folder, check=True, capture_output=True)
    page = lab.browser.new_page()
    page.route("http*://*/**", lambda route: route.abort())
    page.goto((lab.folder / "exported.html").as_uri())
    expect_a_static_graph(page)
    page.close()


def test_a_thousand_operations_appear_collapsed(widget_of):
    widget = widget_of("thousand")
    expect(widget.locator(".node")).to_have_count(2)
    expect(widget.locator(".node", has_text="kernel 1")).to_contain_text("1,000 operations")


def test_a_rerun_closes_the_widget_that_it_replaces(opened, widget_of):
    def count():
        return opened.run(list(CELLS).index("count")).locator(".jp-OutputArea-output").inner_text()

    widget_of("softmax")
    before = count()
    widget_of("softmax")
    assert count() == before


def test_colours_follow_the_theme_and_nothing_overflows_a_narrow_page(widget_of):
    widget = widget_of("split")
    page, label = widget.page, widget.locator(".node text").first
    expect(label).to_have_css("fill", re.compile(r"rgba?\(0, 0, 0"))
    page.emulate_media(color_scheme="dark")
    expect(label).to_have_css("fill", re.compile(r"rgba?\(255, 255, 255"))
    page.set_viewport_size({"width": 420, "height": 900})
    for name in TABS:
        expect(tab(widget, name).locator("svg, pre, table").first).to_be_visible()
        assert widget.evaluate("element => element.scrollWidth <= element.clientWidth"), name
