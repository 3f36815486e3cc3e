import json

import numpy as np
import pytest
from example_graphs import build, filled
from interpreting import check, plan, run, statements
from tracing import Trace

from fuser_magic.errors import ScheduleError
from fuser_magic.loops.ir import Loop
from fuser_magic.schedule.core.record import PlainData


def pointwise(rows=101, columns=203):
    trace = Trace()
    t = trace.input(filled(rows, columns), "x").exp().named("t")
    return trace.finish(y=t * t + trace.input(filled(columns), "b"))


def normalised(rows=20, columns=30):
    trace = Trace()
    e = trace.input(filled(rows, columns), "x").exp().named("e")
    return trace.finish(y=e / e.sum(1).named("total")[:, None])


def shifted():
    trace = Trace()
    t = trace.input(filled(20, 30), "x").exp().named("t")
    return trace.finish(y=t[2:, 1:] - t[:-2, :-1])


def both_kept():
    trace = Trace()
    t = trace.input(filled(20, 30), "x").exp()
    return trace.finish(t=t, y=t[2:] - t[:-2])


def tiled(s):
    y = s["y"].split(0, 32).split(2, 64).reorder({1: 2})
    y.parallelize(0, "threads")
    s["t"].compute_at(y, 2)


def test_the_tiled_example():
    ((nested, kernel),) = plan(pointwise().graph, tiled)
    schedule = nested.schedule
    assert (schedule["y"].domain.extents, nested.inlined_at(schedule["t"])) == ([4, 4, 32, 64], 2)
    assert [(buffer.name, buffer.size) for buffer in kernel.scratch] == [("t", 32 * 64)]
    assert (kernel.phases[0].tasks.value, len(statements(kernel, Loop))) == (4, 6)
    check(pointwise(35, 67), tiled)


def test_store_at_keeps_a_rolling_window():
    ((_, kernel),) = check(shifted(), lambda s: s["t"].compute_at(s["y"], 1).store_at(s["y"], 0))
    assert [buffer.size.value for buffer in kernel.scratch] == [3 * 30]


@pytest.mark.parametrize("name", ["heat_step", "swap", "reverse_in_place", "centre_in_place", "embedding", "lstm_cell"])
def test_one_kernel_by_hand_spans_what_fusion_would_cut(name):
    check(build(name), lambda s: s[s.names[-1]].split(-1, 4).parallelize(-1, "vector").parallelize(0, "threads"))


def test_the_record_is_plain_data():
    ((nested, _),) = plan(pointwise().graph, tiled)
    plain = PlainData()
    entries = json.loads(json.dumps([entry for step in nested.schedule.record for entry in plain.step(step)]))
    replayed = [(e["transform"], e["outcome"], e["after"]) for e in entries if e["action"] == "compute_at(y, 2)"]
    assert replayed == [
        ("split(I101, 32)", "created", "[I4, I4, I32, I64]"),
        ("split(I203, 64)", "created", "[I4, I4, I32, I64]"),
    ]
    assert {entry["outcome"] for entry in entries if entry["tensor"] == "b"} == {"created", "skipped"}


ILLEGAL = {
    "unknown tensor": (pointwise, lambda s: s["z"], ["'z'", "there are x, t,"]),
    "an input": (pointwise, lambda s: s["x"].split(0, 2), ["`x` is an input", "these have: t,"]),
    "axis": (pointwise, lambda s: s["y"].split(2, 4), ["`y`", "axis 2 is out of range", "its axes are 0 to 1"]),
    "factor": (pointwise, lambda s: s["y"].split(1, 0), ["`y`", "axis 1", "at least 1"]),
    "fraction": (pointwise, lambda s: s["y"].split(1, 2.5), ["`y`", "whole number"]),
    "shrinking": (pointwise, lambda s: s["y"].resize(0, -1, 0), ["`y`", "axis 0", "uncomputed"]),
    "reorder": (pointwise, lambda s: s["y"].reorder({0: 1, 1: 1}), ["`y`", "named twice"]),
    "parallel type": (pointwise, lambda s: s["y"].parallelize(0, "gpu"), ["`y`", "axis 0", "serial, unroll, vector"]),
    "R with I": (normalised, lambda s: s["total"].merge(0), ["`total`", "axes 0 and 1", "merges only with another"]),
    "rfactor": (normalised, lambda s: s["total"].rfactor([0]), ["`total`", "reduction axes are [1]"]),
    "racing total": (
        normalised,
        lambda s: s["total"].reorder({1: 0}).parallelize(0, "threads"),
        ["`total`", "axis 0", "would race", "rfactor"],
    ),
    "inner threads": (pointwise, lambda s: s["y"].parallelize(1, "threads"), ["`y`", "axis 1", "only the outermost"]),
    "open vector": (pointwise, lambda s: s["y"].parallelize(1, "vector"), ["`y`", "axis 1", "Split off a fixed"]),
    "wide vector": (pointwise, lambda s: s["y"].split(1, 512).parallelize(2, "vector"), ["`y`", "axis 2", "256 lanes"]),
    "long unroll": (pointwise, lambda s: s["y"].split(1, 512).parallelize(2, "unroll"), ["`y`", "axis 2", "256 times"]),
    "not a consumer": (pointwise, lambda s: s["y"].compute_at(s["t"], 1), ["`y`", "a tensor that uses it, not t"]),
    "position": (pointwise, lambda s: s["t"].compute_at(s["y"], 3), ["`t`", "position 3", "0 to 2"]),
    "through a reduction": (
        normalised,
        lambda s: s["total"].compute_at(s["y"], 2),
        ["`total`", "stops at a reduction", "axis 1", "positions 0 to 1"],
    ),
    "needed again": (normalised, lambda s: s["e"].compute_at(s["total"], 2), ["`e`", "axis 1", "positions 0 to 1"]),
    "inside a vector": (
        pointwise,
        lambda s: s["t"].compute_at(s["y"].split(1, 8).parallelize(2, "vector"), 3),
        ["`t`", "axis 2 is a vector axis", "positions 0 to 2"],
    ),
    "racing buffer": (
        shifted,
        lambda s: s["t"].compute_at(s["y"].parallelize(0, "threads"), 1).store_at(s["y"], 0),
        ["`t`", "axis 0 would race", "positions 1 to 1"],
    ),
    "store alone": (shifted, lambda s: s["t"].store_at(s["y"], 0), ["`t`", "needs a compute_at"]),
    "scattered halo": (
        shifted,
        lambda s: s["t"].compute_at(s["y"].merge(0).split(0, 7), 1),
        ["`t`", "several offsets", "outer parts of splits"],
    ),
    "a result twice": (both_kept, lambda s: s["t"].compute_at(s["y"], 1), ["`t`", "exactly once", "position 0"]),
}


@pytest.mark.parametrize("case", ILLEGAL)
def test_an_illegal_schedule_is_refused_with_its_reason(case):
    traced, schedule, phrases = ILLEGAL[case]
    with pytest.raises(ScheduleError) as raised:
        plan(traced().graph, schedule)
    assert [phrase for phrase in phrases if phrase not in str(raised.value)] == [], str(raised.value)


def test_a_long_float32_sum_is_accurate_under_any_schedule():
    trace = Trace()
    trace.finish(y=trace.input(np.full(3000, 0.3, np.float32)).sum())
    arrays, _ = run(trace, plan(trace.graph, lambda s: None))
    assert arrays[trace.graph.outputs[0].node] == np.float32(3000 * float(np.float32(0.3)))


def test_a_padded_broadcast_axis_neither_spoils_nor_reads_unset_elements():
    trace = Trace()
    t = trace.input(filled(1, 5)).sqrt().named("t")
    trace.finish(y=1 / t)
    check(trace, lambda s: s["t"].resize(0, 1, 1), checked=False)
    check(trace, lambda s: s["t"].resize(0, 1, 1).parallelize(0, "vector"), checked=False)
