"""The worked cases of the domain library, with their literal domains."""

import itertools

import numpy as np
import pytest
from interpreting import check, statements
from tracing import Trace

from fuser_magic.domains import (
    ScheduleError,
    TensorDomain,
    best_effort_replay,
    consumer_as_producer,
    first_mismatch,
    producer_as_consumer,
    replay_transformations,
)
from fuser_magic.loops.indexing import Indexing
from fuser_magic.loops.ir import Load
from fuser_magic.symbolic import Variable

of = TensorDomain.of


def points_where(guards, extents):
    """How many points of the loops i0, i1, ... pass every guard."""
    return sum(
        all(guard.fold(lambda counter, point=point: point[int(counter.name[1:])]) > 0 for guard in guards)
        for point in itertools.product(*map(range, extents))
    )


def test_every_split_that_may_not_divide_is_guarded():
    assert str(of("[I15]").split(0, 6).split(0, 2).split(2, 4)) == "[I2, I2, I2, I4]"
    trace = Trace()
    trace.finish(y=trace.input(np.arange(15.0)) + 1)
    ((nested, _),) = check(trace, lambda s: s["y"].split(0, 6).split(0, 2).split(2, 4))
    (stage,) = nested.stages
    counters = [Variable(f"i{depth}", axis.extent) for depth, axis in enumerate(stage.loops)]
    guards = Indexing(stage, counters).all_guards
    assert points_where([guard for guard in guards if guard.offset == 15], [2, 2, 2, 4]) == 19
    assert points_where(guards, [2, 2, 2, 4]) == 15


def test_merges_and_splits_do_not_commute():
    assert str(of([2, 5]).merge(0).split(0, 4)) == "[I3, I4]"
    assert str(of([2, 5]).split(1, 4).merge(0, 1)) == "[I4, I4]"
    assert str(of([2, 3, 4]).merge(2, 0)) == "[I8, I3]"


def test_rfactor():
    domain = of("[I8, R100]").split(1, 16)
    assert str(domain) == "[I8, R7, R16]"
    assert str(domain.rfactor([1])) == "([I8, R7, I16], [I8, R16])"
    assert str(domain.rfactor([2])) == "([I8, I7, R16], [I8, R7])"
    for axes in [0], [1, 2], []:
        with pytest.raises(ScheduleError, match="whose reduction axes are"):
            domain.rfactor(axes)


def test_a_producer_takes_only_the_shared_loops():
    consumer = of([22, 105]).split(0, 2).split(-1, 3).split(-1, 5)
    assert consumer.extents == [11, 2, 35, 1, 5]
    replayed = producer_as_consumer(of([22, 105]), consumer, 2)
    assert (replayed.domain.extents, replayed.position) == ([11, 2, 105], 2)


def test_forwarding_over_a_broadcast():
    t2 = of("[I6, I10]").merge(0).split(0, 4)
    t1 = producer_as_consumer(of("[I6, B1]"), t2).domain
    t0 = producer_as_consumer(of("[I6]"), t1)
    assert (t2.extents, t1.extents, t0.domain.extents, t0.position) == ([15, 4], [2, 4], [2, 4], 2)
    assert [event.outcome for event in t0.events] == ["forwarded", "created"]

    trace = Trace()
    column = (trace.input(np.arange(6.0)) + 1).named("t0")[:, None].named("t1")
    trace.finish(t2=column * trace.input(np.ones((6, 10))))
    ((nested, kernel),) = check(trace, lambda s: s["t2"].merge(0).split(0, 4))
    for tensor in nested.schedule["t0"], nested.schedule["t1"]:
        assert (tensor.domain.extents, nested.inlined_at(tensor)) == ([2, 4], 2)
    assert str(statements(kernel, Load)[0].index) == "((4*i0 + i1) // 10)"


def test_a_consumer_drops_the_reduction_axes():
    replayed = consumer_as_producer(of("[I8]"), of("[I8, R100]").split(0, 4), 3)
    assert (str(replayed.domain), replayed.position) == ("[I2, I4]", 2)


def test_replay_cannot_contradict_rfactor():
    producer, _ = of("[I8, R100]").split(1, 16).rfactor([1])
    with pytest.raises(ScheduleError, match="which rfactor froze"):
        consumer_as_producer(producer, of([8, 100]).split(1, 8))
    assert str(consumer_as_producer(producer, of([8, 100]).split(1, 16).split(0, 2)).domain) == "[I4, I2, R7, I16]"


def test_first_mismatch():
    a = of([8, 12]).split(1, 4)
    assert first_mismatch(a, of([8, 12]).split(1, 4)) == 3
    assert first_mismatch(a, of([8, 12]).split(1, 3)) == 1
    assert first_mismatch(a, of([8, 12]).split(1, 4).reorder({0: 1})) == 0


def test_a_value_needed_after_its_reduction_holds_one_row():
    trace = Trace()
    e = trace.input(np.linspace(0, 1, 19 * 23).reshape(19, 23)).exp().named("e")
    trace.finish(y=e / e.sum(1, keepdims=True))
    ((nested, kernel),) = check(trace, lambda s: None)
    assert nested.inlined_at(nested.schedule["e"]) == 1
    assert [buffer.size.value for buffer in kernel.scratch if buffer.name == "e"] == [23]


def test_strict_replay_raises_where_lenient_replay_skips():
    target, ours = of([8, 12]).split(0, 2).split(2, 4), of([8])
    axis_map = {target.root[0]: ours.root[0]}
    with pytest.raises(ScheduleError, match=r"cannot replay split\(I12, 4\)"):
        replay_transformations(target.history, axis_map)
    replay = replay_transformations(target.history, axis_map, strict=False)
    assert (str(replay.leaves), [event.outcome for event in replay.events]) == ("[I4, I2]", ["created", "skipped"])


def test_best_effort_replay_creates_nothing():
    target, ours = of([8, 12]).split(0, 2).split(2, 4), of([8, 12]).split(0, 2).split(2, 3)
    replay = best_effort_replay(target.history, ours, dict(zip(target.root, ours.root)))
    assert [event.outcome for event in replay.events] == ["matched", "skipped"]
    assert [replay.axis_map.get(axis) for axis in target.loop] == [*ours.loop[:2], None, None]


def test_slices_and_reshapes_lie_between_root_and_logical_axes():
    trace = Trace()
    x = trace.input(np.ones((6, 40))) + 1
    trace.finish(y=x[:, 2:-2].named("cut").reshape(2, 108).named("flat") * 2)
    ((nested, _),) = check(trace, lambda s: None)
    cut, flat = nested.schedule["cut"].domain, nested.schedule["flat"].domain
    assert str((cut.root, cut.frozen, cut.logical)) == "((I6, I40), (resize(I40, -2, -2),), (I6, I36))"
    assert str((flat.frozen, flat.logical)) == "((merge(I6, I36), split(I216, 108)), (I2, I108))"
