import json

import numpy as np
import pytest
from samples import AWKWARD, AWKWARD_SETUP, SOFTMAX, SPLIT

import fuser_magic
from fuser_magic.display.tabs import code, graph, replay, trial

CELLS = {
    "softmax": SOFTMAX,
    "full reduction": "y = (x * x).sum()",
    "column reduction": "y = (x - x.mean(axis=0)) / x.std(axis=0)",
    "transpose": "y = x[:, :64] + x[:, :64].T",
    "stencil": "t = np.exp(x)\ny = t[2:] + t[1:-1] + t[:-2]",
    "concat": "y = np.concatenate([x * 2, x + 1])",
    "reshape": "y = (x * 2).reshape(64, 20, 10).max(axis=2)",
    "in place": "y = x\ny[::2] *= -1",
    "a name assigned twice": "y = x * 2\ny = y / y.sum(axis=1, keepdims=True)",
    "no input": "y = np.arange(1000) * 2",
}


def frames_of(report, producer, consumer):
    pairs = replay.of_kernel(report, 0)["pairs"]
    return replay.of_kernel(report, 0, pairs.index([producer, consumer]))["frames"]


def split(tensor, axis, factor):
    return {"tensor": tensor, "method": "split", "arguments": [axis, factor]}


@pytest.mark.parametrize("name", CELLS)
def test_every_replay_ends_with_the_real_loops(report_of, name):
    report = report_of(CELLS[name], "-o y --dry-run")
    for number, kernel in enumerate(report.kernels):
        real = {(tensor.name, str(tensor.domain)) for tensor in kernel.planned.nest.schedule.tensors}
        for pair in range(len(replay.of_kernel(report, number)["pairs"])):
            last = json.loads(json.dumps(replay.of_kernel(report, number, pair)))["frames"][-1]
            assert {(last[role]["name"], last[role]["text"]) for role in ("producer", "consumer")} <= real


@pytest.mark.parametrize("name", CELLS)
def test_the_copied_function_is_a_legal_schedule(notebook, report_of, name):
    report = report_of(CELLS[name], "-o y")
    directives = json.loads(json.dumps(trial.first_directives(report, 0)["directives"]))
    assert directives
    expected = notebook["y"].copy()
    notebook.restart()
    report_of(CELLS[name], "-o y --schedule tuned", setup=trial.attempt(report, 0, directives)["function"])
    np.testing.assert_allclose(notebook["y"], expected, rtol=1e-4, atol=1e-5)


def test_a_trial_starts_from_the_real_schedule(notebook, report_of):
    report = report_of(SOFTMAX, "-o y")
    notebook.run(trial.attempt(report, 0, trial.first_directives(report, 0)["directives"])["function"])
    by_hand = notebook.fuse("-o y --schedule tuned", SOFTMAX)
    assert by_hand["kernels"][0]["tensors"] == report.to_dict()["kernels"][0]["tensors"]


def test_replay_marks_the_mismatch_and_the_compute_at_position(report_of):
    tiled = "def tiled(s):\n    s['t'].compute_at(s['y'].split(0, 32).split(2, 64).reorder({1: 2}), 2)"
    frames = frames_of(report_of("t = np.exp(x)\ny = t * t", "-o y --schedule tiled", tiled), "t", "y")
    assert [frame["outcome"] for frame in frames[:7]] == [
        *("start", "scheduled", "scheduled", "scheduled", "created", "created", "ordered")
    ]
    assert [frame["mismatch"] for frame in frames[:2]] == [None, 0]
    assert (frames[-1]["computeAt"], frames[-1]["mismatch"]) == (2, None)
    assert "`[I32, I64]` at a time" in frames[-1]["sentence"]


def test_replay_marks_a_forwarded_broadcast(report_of):
    flat = "c = x[:, 0].copy()\ndef flat(s):\n    s['y'].merge(0).split(0, 4)"
    report = report_of("t = np.exp(c)\nb = t[:, None]\ny = b + x", "-o y --schedule flat", flat)
    frames = frames_of(report, "t", "b")
    assert "forwarded" in [frame["outcome"] for frame in frames]
    assert frames[-1]["forwarded"] and frames[-1]["mismatch"] is None


def test_replay_shows_an_rfactor_making_its_producer(report_of):
    staged = "def staged(s):\n    s['y'].split(1, 16).rfactor([1])"
    frames = frames_of(report_of("y = x.sum(axis=1)", "--schedule staged", staged), "y_rf", "y")
    assert frames[0]["producer"] is None
    assert (frames[-1]["producer"]["text"], frames[-1]["consumer"]["text"]) == ("[I64, R13, I16]", "[I64, R16]")
    assert [step["frozen"] for step in frames[-1]["producer"]["history"]] == [True]


@pytest.mark.parametrize(
    ("directive", "refusal"),
    [
        (split("y", 0, 0), "a factor must be at least 1"),
        (split("y", 5, 4), "axis 5 is out of range"),
        (split("y", 0, 10**12), "numbers here go up to"),
        (split("nobody", 0, 4), "there is no tensor named"),
        ({"tensor": "y", "method": "reorder", "arguments": [[0, 0]]}, "names an axis twice"),
        ({"tensor": "y", "method": "operands", "arguments": [0]}, "a step is one of"),
        ({"tensor": "e", "method": "compute_at", "arguments": ["y", 2]}, "inlining stops at a reduction"),
    ],
)
def test_an_illegal_trial_is_refused_in_words(report_of, directive, refusal):
    assert refusal in trial.attempt(report_of(SOFTMAX, "-o y --dry-run"), 0, [directive])["refusal"]


def test_timing_a_trial_touches_nothing_of_the_users(notebook, report_of):
    report = report_of("x[::-2] += x[::2] * k", setup="k = 3.0")
    before, names = notebook["x"].copy(), set(notebook.names)
    assert all(
        each["seconds"] > 0 for each in trial.time_both(report, 0, trial.first_directives(report, 0)["directives"])
    )
    np.testing.assert_array_equal(notebook["x"], before)
    assert set(notebook.names) == names and fuser_magic.last_report() is report


def test_scratch_data_has_a_limit(report_of):
    report = report_of("y = x + 1", "--dry-run", "import fuser_magic\nx = fuser_magic.meta((10**6, 10**6), 'f4')")
    with pytest.raises(fuser_magic.FuseError, match=r"would take 8\.00 TB"):
        trial.time_both(report, 0, [])


def test_spans_count_letters_and_not_bytes(report_of):
    overview = graph.overview(report_of(AWKWARD, setup=AWKWARD_SETUP))
    (item,) = (item for item in overview["drawing"]["items"] if item["title"] == "exp")
    ((line, start, _, end),) = item["spans"]
    assert overview["sources"][0]["lines"][line - 1][start:end] == "np.exp(größe)"


def test_listings(report_of):
    report = report_of(SPLIT)
    assert '<span class="fm-k">for</span>' in code.listing(report, 0, "loops")
    assert "&lt;" in code.listing(report, 0, "source")  # a vector type
    assert "ret" in code.listing(report, 0, "assembly")
