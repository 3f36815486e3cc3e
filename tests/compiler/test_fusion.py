"""What fuses and what is stored, and the shape of the loops that come out."""

import numpy as np
import pytest
from example_graphs import build, filled
from interpreting import check, plan, run, statements
from tracing import Trace, Traced

from fuser_magic.fusion.groups import find_groups
from fuser_magic.graph.nodes import Concat, Empty
from fuser_magic.loops.ir import Apply, Load, Loop, Store
from fuser_magic.loops.printer import print_kernel
from fuser_magic.symbolic import Index, Lane, Size, Variable


def innermost_loops(kernel):
    return [loop for loop in statements(kernel, Loop) if not any(isinstance(inner, Loop) for inner in loop.body)]


def loads_in(loop):
    return [statement for statement in loop.body if isinstance(statement, Load)]


def operations(kernel, op):
    return [statement for statement in statements(kernel, Apply) if statement.op == op]


def only_kernel(name):
    ((_, kernel),) = check(build(name))
    return kernel


def traced(function, *shapes):
    trace = Trace()
    return trace.finish(y=function(trace, *(trace.input(filled(*shape)) for shape in shapes)))


def test_new_sizes_give_the_same_code():
    def code(shape):
        ((_, kernel),) = plan(traced(lambda t, x: (x * 2 + 1).sum(1), shape).graph)
        return print_kernel(kernel, anonymous=True)

    assert code((300, 700)) == code((411, 935))


@pytest.mark.parametrize("name", ["every_name_kept", "adam_step", "swap", "lstm_cell", "interleaved"])
def test_values_pass_between_stages_with_no_buffer(name):
    kernel = only_kernel(name)
    assert not kernel.scratch
    assert all(load.buffer.role == "input" for load in statements(kernel, Load))


def test_pieces_of_one_shape_share_a_loop_and_their_work():
    kernel = only_kernel("lstm_cell")
    assert len(operations(kernel, "exp")) == 3 * len(innermost_loops(kernel))


def test_a_concat_along_a_tiny_axis_stores_interleaved():
    first, *others = (s.index for s in innermost_loops(only_kernel("interleaved"))[0].body if isinstance(s, Store))
    assert sorted(abs((other - first).constant) for other in others) == [1, 2]


@pytest.mark.parametrize("name", ["allocate_then_fill", "stacked_rows", "work_after_a_concat"])
def test_these_concats_choose_their_piece_with_no_test(name):
    assert not [where for where in operations(only_kernel(name), "where") if not where.part_in_sum]


@pytest.mark.parametrize(("name", "loads"), [("game_of_life", 9), ("roll_diff_and_pad", 4), ("count_draws", 3)])
def test_the_interior_has_plain_loads(name, loads):
    interior = [load for load in loads_in(innermost_loops(only_kernel(name))[0]) if load.buffer.role == "input"]
    assert 0 < len(interior) <= loads
    for load in interior:
        assert not load.mask
        assert load.lanes == 1 or load.index.slope(Lane(load.lanes)) == 1


def test_a_stencil_keeps_rows_that_cost_more_to_compute_again():
    assert [(buffer.name, buffer.size.value) for buffer in only_kernel("blur_edges").scratch] == [
        ("rows", 3 * 90),
        ("smooth", 3 * 88),
    ]
    assert not only_kernel("slope").scratch


@pytest.mark.parametrize("shape", [(4, 2100), (4, 60, 40), (6, 7, 40)])
def test_kept_rows_in_strips_and_planes(shape):
    def smoothed(t, x):
        x = x.exp()
        return x[2:, 1:] + x[:-2, 1:] + x[1:-1, :-1]

    ((_, kernel),) = check(traced(smoothed, shape))
    assert [buffer.size.value < 3 * 2200 for buffer in kernel.scratch] == [True]


def test_a_deep_stencil_is_stored_every_few_steps():
    def diffuse(t, x):
        for _ in range(10):
            x = (x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:] + x[1:-1, :-2]) / 4
        return x

    assert 2 <= len(check(traced(diffuse, (25, 60)))) <= 5


def test_a_costly_value_under_a_large_broadcast_is_computed_once():
    def scaled(t, x, weights):
        return (x.exp().sin().named("costly")[None] * weights[:, None]).max(1)

    (nested, _), *_ = plan(traced(scaled, (40_000,), (50,)).graph)
    assert nested.schedule["costly"] in [stage.tensor for stage in nested.stages]


LONG_GRAPHS = {
    "chain": lambda t, x: x * 0.5 + x * 0.5,
    "inputs": lambda t, x: x + t.input(filled(*x.shape)),
    "stencil": lambda t, x: x[2:] + x[:-2] - x[1:-1],
    "rolls": lambda t, x: (x.roll(1, 1) + x) * 0.5,
    "reshapes": lambda t, x: (x * 2).transpose().reshape(*x.shape),
    "concats": lambda t, x: t.concat([x[:, :1], x[:, 1:] * 2], 1) + 1,
    "norms": lambda t, x: x / x.sum(1, keepdims=True),
}


@pytest.mark.parametrize("kind", LONG_GRAPHS)
def test_the_work_inlined_grows_linearly_with_the_graph(kind):
    def repeated(t, x):
        for _ in range(400):
            x = LONG_GRAPHS[kind](t, x)
        return x

    graph = traced(repeated, (900, 20)).graph
    groups = find_groups(graph)
    inlined = sum(
        len(ways) for g in groups for stage in g.space.dims for ways in g.space.bodies[stage].inlined.values()
    )
    assert inlined < 20 * len(graph.nodes)
    assert len(groups) <= (1 if kind in ("chain", "inputs") else 140)
    assert len(groups) > 1 or plan(graph)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("share_of_total", "`share` cannot start until the sum on line 1 has seen all of its data"),
        ("heat_step", "the write on line 1 would overwrite elements that the copy on line 1 has yet to read"),
    ],
)
def test_a_boundary_has_a_reason(name, reason):
    assert [group.boundary and group.boundary.reason for group in find_groups(build(name).graph)] == [None, reason]


def test_a_write_waits_for_a_reader_with_no_temporary():
    trace, target = Trace(), filled(40)
    old, backwards = trace.input(target), trace.input(target[::-1])
    trace.write(target, old + 1)
    planned = check(trace.finish(y=backwards * 2))
    assert [node for nested, _ in planned for node in nested.schedule.group.stored] == list(trace.expected)


def test_writes_that_read_across_each_other_use_a_temporary():
    trace, (first, second) = Trace(), filled(2, 40)
    old_first, old_second = trace.input(first[::-1]), trace.input(second[::-1])
    trace.write(first, old_second)
    trace.write(second, old_first)
    assert len(check(trace.finish())) == 2


def test_a_view_of_a_concat_keeps_only_the_pieces_that_it_touches():
    trace = Trace()
    a, b, c = (trace.input(filled(extent)) for extent in (5, 6, 7))
    whole = trace.concat([trace.concat([a, b], 0), c], 0)
    assert whole.node.operands == (a.node, b.node, c.node)
    assert whole[5:11].node is b.node
    assert whole[12].node is c[1].node
    assert isinstance(whole[::-4].node, Concat)
    check(trace.finish(y=whole[::-4] + 1, z=whole[3:12]))


def test_empty_pieces_are_not_stored():
    trace = Trace()
    x = trace.input(filled(30))
    unset = Traced(trace, trace.builder.empty((20,), x.node.dtype), np.full(20, 55.0))  # what `run` fills arrays with
    assert isinstance(unset[2:].node, Empty)
    assert len(check(trace.finish(y=trace.concat([unset, x + 1], 0), nothing=unset))) == 1


def test_a_concat_of_many_long_pieces_is_stored_before_it_is_read():
    def doubled(t, *pieces):
        return t.concat(pieces, 0) * 2

    assert len(check(traced(doubled, *[(extent,) for extent in range(20, 26)]))) == 2


def test_outputs_with_no_input():
    trace = Trace()
    check(trace.finish(ramp=trace.iota(40), ones=trace.full((3, 20), np.float32(1)), one=trace.full((), np.int8(1))))


def faults_of(trace):
    return run(trace, plan(trace.graph))[1]


@pytest.mark.parametrize(("index", "faults"), [(29, set()), (-30, set()), (30, {"error"}), (-31, {"error"})])
def test_a_gather_out_of_range_flags_an_error(index, faults):
    indices = np.zeros(37, np.int64)
    indices[-1] = index
    assert faults_of(traced(lambda t, table: table.gather(t.input(indices)), (30,))) == faults


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (lambda t, x: t.concat([1 / (x - x), x], 0) + 1, "divide"),
        (lambda t, x: (-x).sqrt().roll(3, 0), "invalid"),
        (lambda t, x: (x * 1e308).sum(), "over"),
        (lambda t, x: (x * 1e4).exp().apply("minimum", 1).sum(), "over"),
    ],
)
def test_real_faults_raise_the_alarm_and_are_classified(function, fault):
    with np.errstate(all="ignore"):
        trace = traced(function, (150,))
    assert faults_of(trace) == {fault}
    assert run(trace, plan(trace.graph), checked=False)[1] == {"alarm"}


@pytest.mark.parametrize(("least", "faults"), [(0, set()), (0.5, {"error"})])
def test_a_failed_check_flags_an_error(least, faults):
    assert faults_of(traced(lambda t, x: t.apply("checked", -x < -least, x), (37,))) == faults


def test_results_that_differ_by_a_tiny_axis_share_a_kernel():
    trace = Trace()
    x = trace.input(filled(40))
    assert len(check(trace.finish(y=x + 1, z=x[:, None] * trace.input(filled(3))))) == 1


def test_a_quotient_loses_the_lanes_that_cannot_change_it():
    counter, lane = Variable("i", Size("n", 100).index).index, Lane(16).index
    assert str((16 * counter + lane) // 1024) == "(i // 64)"
    assert ((16 * counter + lane + 1) // 1024).lanes == 16
    assert (Index.of(7) * counter + 3) // 7 == counter
