"""The comparer itself: it passes what is the same, and fails what is not."""

import pytest
from cells import load_cases, stored_case
from same_values import assert_same

PRELUDE = """
import collections, dataclasses, functools, math, threading, types, weakref
import numpy as np
class Slotted:
    __slots__ = "x", "y"
    def __init__(self, x):
        self.x = x
class Open:
    def __init__(self, x):
        self.x = x
class Listed(list):
    pass
@dataclasses.dataclass
class Record:
    x: float
def adder(n):
    return lambda v: v + n
def started(steps):
    generator = (n for n in range(5))
    for _ in range(steps):
        next(generator)
    return generator
def module_of(x):
    module = types.ModuleType("m")
    module.x = x
    return module
a = np.arange(6.0)
"""
# Each pair differs, and each side is the same as a second evaluation of itself.
PAIRS = """
b"a" | b"b"
bytearray(b"a") | bytearray(b"b")
None | 0
1 | True
{1} | {2}
slice(1, 2) | slice(1, 3)
collections.deque([1.0]) | collections.deque([2.0])
collections.deque([1], 2) | collections.deque([1], 3)
dict(x=1, y=2) | dict(y=2, x=1)
collections.defaultdict(list) | collections.defaultdict(set)
collections.namedtuple("P", "x")(1) | collections.namedtuple("P", "y")(1)
ValueError("a") | ValueError("b")
Slotted(1) | Slotted(2)
Open(a) | Open(a + 1)
Listed([1]) | Listed([2])
Record(1.0) | Record(2.0)
types.SimpleNamespace(x=1) | types.SimpleNamespace(y=1)
lambda v: v + 1 | lambda v: v + 2
lambda v=1: v | lambda v=2: v
adder(1) | adder(2)
Open(1).__init__ | Open(2).__init__
functools.partial(max, 1) | functools.partial(max, 2)
type("C", (), dict(x=1)) | type("C", (), dict(x=2))
type("C", (Open,), {}) | type("C", (), {})
int | float
math | types
module_of(1) | module_of(2)
started(1) | started(2)
iter([1]) | iter([2])
np.random.default_rng(1) | np.random.default_rng(2)
np.array([1e9, 1e-6]) | np.array([1e9, -1e-6])
np.array([1.0, np.inf]) | np.array([1.0, 1e308])
np.array([1.0, np.nan]) | np.array([1.0, 0.0])
np.array([1e9, 1e-6j]) | np.array([1e9, -1e-6j])
a | a.astype("f4")
a.reshape(2, 3) | np.asfortranarray(a.reshape(2, 3))
np.array([None, 1]) | np.array([None, 2])
np.ma.masked_less(a, 1) | np.ma.masked_less(a, 2)
[a, a] | [a, a[:]]
[a[:3], Open(a[2:])] | [a[:3], Open(a[2:].copy())]
[[]] * 2 | [[], []]
"""
LABELLED_PAIRS = """
pd.Series(a) | pd.Series(a + 1)
pd.Series(a) | pd.Series(a, index=a)
pd.Series(a, name="x") | pd.Series(a, name="y")
pd.Series(["x"]) | pd.Series(["y"])
pd.DataFrame(dict(x=a)) | pd.DataFrame(dict(x=-a))
pd.DataFrame(dict(x=a)) | pd.DataFrame(dict(y=a))
xr.DataArray(a) | xr.DataArray(a + 1)
xr.DataArray(a, dims="x") | xr.DataArray(a, dims="y")
xr.DataArray(a, dict(x=a)) | xr.DataArray(a, dict(x=a + 1))
xr.Dataset(dict(v=("x", a))) | xr.Dataset(dict(v=("x", a + 1)))
"""


def value_of(text, **names):
    exec(PRELUDE, names)
    return eval(text, names)


def check_pair(pair, case=None, **names):
    first, second = pair.split(" | ")
    for text in first, second:
        assert_same(value_of(text, **names), value_of(text, **names), case)
    for want, have in (first, second), (second, first):
        with pytest.raises(AssertionError):
            assert_same(value_of(want, **names), value_of(have, **names), case)


@pytest.mark.parametrize("pair", PAIRS.strip().splitlines())
def test_a_difference_is_seen(pair):
    check_pair(pair)


@pytest.mark.parametrize("pair", LABELLED_PAIRS.strip().splitlines())
def test_a_difference_in_labelled_arrays_is_seen(pair):
    check_pair(pair, pd=pytest.importorskip("pandas"), xr=pytest.importorskip("xarray"))


@pytest.mark.parametrize(
    "pair", ["0.0 | -0.0", "1.0 | 1 + 2e-16", "complex(1, 0.0) | complex(1, -0.0)", "a * 0j | (a * 0j).conj()"]
)
def test_only_an_exact_comparison_sees_signs_of_zero_and_last_bits(pair):
    assert_same(*map(value_of, pair.split(" | ")))
    check_pair(pair, {"exact": True})


def test_an_absolute_bound_must_be_asked_for():
    want, have = value_of("np.array([1.0, 1e-17])"), value_of("np.array([1.0, -1e-17])")
    assert_same(want, have, {"atol": 1e-16})
    for case in {}, {"atol": {"float32": 1e-6}}:
        with pytest.raises(AssertionError):
            assert_same(want, have, case)


def test_a_type_without_a_rule_fails():
    with pytest.raises(AssertionError, match="no rule"):
        assert_same(value_of("threading.Lock()"), value_of("threading.Lock()"))


def test_none_of_the_users_code_runs():
    calls = []

    def make(x):
        def spy(*arguments):
            calls.append(arguments)

        hooks = dict.fromkeys(["__getattribute__", "__eq__", "__hash__", "__repr__", "__iter__", "__len__"], spy)
        kind = type("Meta", (type,), hooks)("Nosy", (list,), hooks | {"__class__": property(spy), "y": property(spy)})
        nosy = kind([1])
        nosy.x, nosy.itself = x, nosy
        return nosy

    assert_same(make(1), make(1))
    with pytest.raises(AssertionError):
        assert_same([make(1)], [make(2)])
    assert not calls


@pytest.mark.parametrize("case", [{}, {"kernels": 0}, {"kernels": 1, "fuses_nothing": "why"}, {"kernel": 1}])
def test_a_stored_case_must_say_what_it_fuses(case):
    with pytest.raises(ValueError, match="the_name"):
        stored_case("the_name", {"cell": "1", **case})


def test_a_stored_case_runs_again_on_other_data(notebook):
    notebook.check(load_cases("core")["select_and_clip"])
    assert notebook["x"][0, 0] == value_of("np.random.default_rng(1).standard_normal()")
