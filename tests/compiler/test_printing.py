"""The text form of each stage, which the dump and the tour show."""

import pytest
from example_graphs import EXAMPLES, build, filled
from interpreting import plan
from tracing import Trace

from fuser_magic.fusion.groups import find_groups


def softmax():
    trace = Trace()
    e = trace.input(filled(20, 30), "x").exp().named("e")
    return trace.finish(y=e / e.sum(1).named("total")[:, None]).graph


def test_a_graph_prints_one_line_for_each_value():
    assert str(softmax()).splitlines() == [
        "x: float64[20, 30] = input()",
        "e: float64[20, 30] = exp(x)",
        "total: float64[20] = sum(e, axes=(1,))",
        "%1: float64[20, 1] = view(total[i0])",
        "y: float64[20, 30] = divide(e, %1)",
        "return y",
    ]


def test_a_reused_name_is_numbered_and_constants_print_in_place():
    trace = Trace()
    x = trace.input(filled(30), "x")
    assert str(trace.finish(x=x[1::2] * 2).graph).splitlines()[1:] == [
        "%1: float64[15] = view(x[2*i0 + 1])",
        "x.2: float64[15] = multiply(%1, 2.0)",
        "return x.2",
    ]


def test_a_group_prints_its_stages_and_its_boundary():
    assert str(*find_groups(softmax())).splitlines() == [
        "sources: x",
        "stage total: loops over [20, 30], inlines e",
        "stage y: loops over [20, 30], inlines e, %1",
        "stored: y",
        "boundary: none",
    ]
    second = find_groups(build("share_of_total").graph)[1]
    assert str(second).endswith(f"boundary: {second.boundary.reason}")


def test_a_schedule_and_its_nest_print_their_loops():
    ((nested, _),) = plan(softmax())
    assert str(nested.schedule).splitlines() == [
        "scheduler: persistent",
        "stage e[I20:threads, I4, I8:vector]",
        "stage total_rf[I20:threads, R4, I8:vector]",
        "stage total[I20:threads, R8:vector]",
        "inline view[I20:threads, B1, B8:vector]",
        "stage y[I20:threads, I4, I8:vector]",
    ]
    assert str(nested).splitlines() == [
        "for i0 in range(20):  # threads",
        "    for i1 in range(4):",
        "        compute e[I8:vector]",
        "        reduce total_rf[I8:vector]",
        "    reduce total[R8:vector]",
        "    for i2 in range(4):",
        "        compute y[I8:vector]",
    ]


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_text_is_the_same_each_time(name):
    def texts():
        graph = build(name).graph
        return [str(graph), *(f"{nested.schedule.group}{nested.schedule}{nested}" for nested, _ in plan(graph))]

    assert texts() == texts()
