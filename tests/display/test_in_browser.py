"""The widget, in a real JupyterLab."""

import json
import re
from pathlib import Path

import pytest
from lab import CHROMIUM, running_lab
from playwright.sync_api import expect
from samples import AWKWARD, AWKWARD_NAME, AWKWARD_SETUP, LOOP, SETUP, SOFTMAX, SPLIT, THOUSAND_OPERATIONS

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="there is no Chromium on PATH")

CELLS = {
    "setup": f"{SETUP}\n{AWKWARD_SETUP}",
    "softmax": f"%%fuse -o y\n{SOFTMAX}",
    "split": f"%%fuse --time\n{SPLIT}",
    "awkward": f"%%fuse\n{AWKWARD}",
    "thousand": f"get_ipython().run_cell_magic('fuse', '-o y --dry-run', {THOUSAND_OPERATIONS!r})",
    "loop": f"%%fuse --force\n{LOOP}\ny = x * 2\nfor i in range(300_000):\n    t = str(i)",
    "count": "import ipywidgets.widgets.widget as module\nlen(module._instances)",
}
TABS = "Graph", "Replay", "Try a schedule", "Code", "Timing"


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    with running_lab(tmp_path_factory.mktemp("lab")) as lab:
        notebook = lab.open("widget", CELLS.values())
        notebook.run(0)
        yield notebook


@pytest.fixture
def widget_of(opened):
    yield lambda name: opened.report(list(CELLS).index(name))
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
    expect(panel.get_by_role("row", name="kernel 2")).to_contain_text("loop of 1,000 iterations")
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
    panel = tab(widget_of("softmax"), "Replay")
    expect(panel.locator(".fm-compute-at")).to_have_text("compute at 1")
    panel.get_by_role("slider").fill("0")
    panel.get_by_label("Next step").click()
    expect(panel.locator(".fm-mismatch")).to_be_visible()
    panel.get_by_label("Producer → consumer").select_option(label="sum_rf → sum")
    expect(panel.locator(".fm-tag", has_text="rfactor").first).to_be_visible()
    expect(panel.get_by_label("Loop nest so far")).to_contain_text("reduce(sum_rf)")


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
    assert 's["y"].split(1, 4)' in panel.page.evaluate("navigator.clipboard.readText()")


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
    panel.get_by_label("Producer → consumer").select_option(label=f"{AWKWARD_NAME} → größe")
    expect(panel.locator(".fm-sentence")).to_contain_text(AWKWARD_NAME)
    expect(tab(widget, "Code")).to_contain_text(AWKWARD_NAME)
    expect(widget.page.locator("#oops")).to_have_count(0)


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
