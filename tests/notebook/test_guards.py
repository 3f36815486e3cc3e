"""Guards run none of the user's code, trust nothing that they have not checked, and keep nothing of the user's."""

import gc
import warnings
import weakref

import numpy as np
import pytest

from fuser_magic import fuse, last_report

MODEL = """
import collections, enum, functools, sys, types
log, x = [], rng.integers(1, 9, (8, 9)).astype(float)
class Model:
    def __init__(self): self.w = x + 1
    def scaled(self, v): return v * self.w
m = Model()
"""
USES_W = "x *= 2\ny = x * m.w + 1\nx += 1"
LOGGED = "lambda *args: (log.append(x.sum()), 3)[1]"

# The first run compiles the cell for plain objects. The change must make the second take the user's code, in order.
CHANGES = {
    "a property": f"Model.w = property({LOGGED})",
    "a cached property": f"Model.w = functools.cached_property({LOGGED}); Model.w.__set_name__(Model, 'w'); del m.w",
    "__getattr__": f"Model.__getattr__ = {LOGGED}; del m.w",
    "__getattribute__": f"Model.__getattribute__ = {LOGGED}",
    "a data descriptor": f"Model.w = type('D', (), dict(__get__={LOGGED}, __set__=None))()",
    "a descriptor": f"Model.w = type('D', (), dict(__get__={LOGGED}))(); del m.w",
    "a new base": f"m.__class__ = type('Model', (type('Base', (), dict(w=property({LOGGED}))),), dict())",
    "a class attribute": "Model.w = 7; del m.w",
    "a metaclass": f"m = type('Meta', (type,), dict(w=property({LOGGED}), __hash__=None))('C', (), dict())",
    "a module's __getattr__": f"m = types.ModuleType('m'); m.__getattr__ = {LOGGED}",
    "a proxy": f"m = type('P', (), dict(__class__=property({LOGGED}), w=5))()",
    "a dict of its own": f"m.__dict__ = type('D', (dict,), dict(__getitem__={LOGGED}))(w=4)",
    "a slot": "m = type('S', (), dict(__slots__=['w']))(); m.w = x",
    "an empty slot": f"m = type('S', (), dict(__slots__=['w'], __getattr__={LOGGED}))()",
    "a named tuple": "m = collections.namedtuple('T', 'w')(x)",
    "an enum": "m = enum.IntEnum('E', 'w')",
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_how_an_attribute_is_found(notebook, change):
    case = {"setup": MODEL, "cell": USES_W, "again": CHANGES[change], "exact": True}
    plain, fused = (notebook.observe(case, line) for line in ("", "%%fuse -q --force\n"))
    assert fused["error"] == plain["error"] is None
    for name in "log", "x", "y":
        assert repr(fused["names"][name]) == repr(plain["names"][name])
    assert notebook.fuse("--force", "z = x * 2 + 1")["kernels"]


CASES = {
    "a setter that comes later": {
        "cell": "m.w = x * 2\nx += 1",
        "again": "Model.w = property(None, lambda self, v: log.append(x.sum()))",
    },
    "__setattr__ that comes later": {
        "cell": "m.w = x * 2\nx += 1",
        "again": "Model.__setattr__ = lambda *args: log.append(x.sum())",
    },
    "a method that is replaced": {"cell": "y = m.scaled(x) + 1", "again": "Model.scaled = lambda self, v: v - 1"},
    "a method that an instance hides": {"cell": "y = m.scaled(x) + 1", "again": "m.scaled = lambda v: v - 1"},
    "a store that hides a method": {"cell": "m.scaled = np.negative\ny = m.scaled(x) + 1"},
    "objects that share their attributes": {
        "before": "other = Model()",
        "cell": "m.w = x * 2\ny = other.w + 1",
        "again": "other.__dict__ = m.__dict__",
    },
    "a module that is the namespace": {
        "before": "here = types.ModuleType('here'); here.k = 1",
        "cell": "k = x * 2\ny = here.k + x",
        "again": "here = sys.modules['__main__']",
    },
    "an entry that is an attribute": {"before": "d = vars(m)", "cell": "d['w'] = x * 3\ny = m.w + 1"},
    "two views": {"before": "i = 1", "cell": "p = x[i]\nq = x[i]\ny = p * q\nsame = p is q"},
    "two methods": {"cell": "p = m.scaled\nq = m.scaled\ny = p(x) + 1\nsame = p is q, p == q\ndel p, q"},
    "a builtin that is hidden": {"cell": "y = abs(-x) + 1", "again": "abs = np.negative"},
    "defaults that come later": {
        "before": "def f(v, *, by=2):\n    return v * by",
        "cell": "y = f(x) + 1",
        "again": "f.__kwdefaults__['by'] = 5",
    },
    "a partial": {
        "before": "f = functools.partial(np.roll, axis=0)",
        "cell": "y = f(x, 1) + 1",
        "again": "f.keywords['axis'] = 1",
    },
    "a class that a proxy claims": {
        "cell": "y = x * (2 if isinstance(m, int) else 3) + 1\ndel m",
        "again": "m = type('P', (), dict(__class__=int))()",
    },
    "a finalizer": {
        "before": "held = None",
        "cell": "x += 1\nheld = None\nx += 1",
        "again": "held = type('F', (), dict(__del__=lambda self: log.append(x.sum())))()",
    },
    "a finalizer inside a list": {
        "cell": "x += 1\nheld = None\nx += 1",
        "again": "held = [type('F', (), dict(__del__=lambda self: log.append(x.sum())))()]",
    },
    "the truth of an object in a test": {
        "before": "class No:\n    def __bool__(self): return bool(log.append(1))\nno = No()",
        "cell": "y = x * 2 + 1\nif no and y: pass\nif not (no and y): z = 1 if (no and m.scaled(x)) else y + 1\n"
        "while no if y is not x else 1: pass",
    },
    "a callee that reads its caller's variables": {
        "before": "def peek(): return sorted(sys._getframe(1).f_locals), sys._getframe(1).f_locals['t'][0, 0]\n"
        "def f(v):\n    t = 0\n    print(end='')\n    t = v * 2\n    u = t + 1\n    return peek(), v is v and peek()",
        "cell": "y = f(x)",
    },
    "a method of an operand that reads them, in a loop": {
        "before": "p = 2\nclass P:\n    def __radd__(self, v): return sys._getframe(1).f_locals['t'].sum()\n"
        "def f(v, p):\n    for _ in range(20):\n        t = v * 2\n        v = t - v + 1\n    return 1 + p",
        "cell": "y = f(x, p)",
        "again": "p = P()",
    },
    "a callee that reads a temporary by a name that it works out": {
        "before": "def peek(name): return globals()[name].sum()",
        "cell": "t = x * 2\nu = t + 1\ny = peek(chr(116))",
        "keep": ["y"],
    },
    "a lambda that returns a lambda": {
        "before": "k, scale = 3, lambda k: lambda v: v * k",
        "cell": "f = scale(x)\ny = scale(2)(x) + f(x)",
    },
    "a callee that reads a comprehension's variable": {
        "before": "k = 0\ndef peek(v): return v * sys._getframe(1).f_locals['k']",
        "cell": "y = [peek(x + 1) for k in (1, 2)]",
    },
    "an unbound variable in a branch": {
        "before": "def f(v):\n    u = v * 2 + 1\n    try: return t + 1 if u is not v else 0\n"
        "    except UnboundLocalError: t = u\n    return t",
        "cell": "y = f(x)",
    },
    "a variable that only `del` makes local": {
        "before": "k = 2\ndef f(v, c=0):\n    u = v * k\n    if c: del k\n    return u",
        "cell": "z = x * 2 + 1\ntry: y = f(x)\nexcept UnboundLocalError: y = None",
    },
    "a global that a comprehension also names": {
        "before": "def f(v):\n    global g\n    print([g for g in 'ab'])\n    g = v * 2\n    return g + 1",
        "cell": "y = f(x)",
    },
    "a library's object that holds a callback": {
        "before": "shifted = np.vectorize(lambda v: v + t[0, 0])",
        "cell": "t = x * 2 + 1\ny = shifted(x)",
        "keep": ["y"],
    },
    "a library's function that looks at its caller": {
        "cell": "t = x * 2 + 1\ny = np.array(np.bmat('t t'))",
        "keep": ["y"],
    },
    "an iterable whose `__iter__` stops, and an iterator with none": {
        "before": "class Stops:\n    def __iter__(self): raise StopIteration\n"
        "class Once:\n    def __next__(self): return next(m.items)\n"
        "class Many:\n    def __iter__(self): m.items = iter('ab'); return Once()",
        "cell": "y = x * 2 + 1\nfor c in Many(): log.append(c)\ndel m\ntry:\n    for c in Stops(): pass\n"
        "except StopIteration: log.append('stopped')",
    },
    "a class as a key": {
        "before": "class Key(float):\n    def __init__(self, v): log.append(v)\np = 2",
        "cell": "y = x * max(p, 3, key=Key) + 1",
    },
    "a callable that cannot be hashed": {"cell": "y = np.poly1d([1, 2])(x * 2) + 1"},
    "a `sum` of the user's": {
        "before": "sum = iter\ndef f(v):\n    t = v * 2\n"
        "    g = sum(t[i] for i in range(2))\n    t = v * 3\n    return g",
        "cell": "y = list(f(x))",
    },
    "the order of a call's arguments, and of formatting": {
        "before": "class Text(str):\n    def __format__(self, spec): log.append(spec); return self\n"
        "def items():\n    yield log.append('items')",
        "cell": "y = x * 2 + 1\nprint(*items(), end=log.append('end'))\n"
        "print(f'{Text(1)}{np.sort(y)[0]}', '<the frame>')",
    },
    "an annotation of an attribute": {"cell": "y = x * 2 + 1\nm.w: log.append(1) = y * 2"},
    "an object that only a dead variable keeps": {
        "before": "class F:\n    def __del__(self): log.append('gone')\n"
        "def f(v):\n    kept = F()\n    w = v * 2 + 1\n    log.append('used')\n    return w",
        "cell": "y = f(x)",
    },
}


@pytest.mark.parametrize("name", CASES)
def test_what_guards_must_notice(notebook, name):
    case = {"exact": True, **CASES[name]}
    case["setup"] = "\n".join([MODEL, case.pop("before", "")])
    notebook.check(case)
    notebook.restart()
    notebook.run(case["setup"])
    assert notebook.fuse("--force", case["cell"])["kernels"]


def test_observing_a_call_asks_nothing_of_the_users_objects(notebook):
    setup = """
class Spy:
    def __getattribute__(self, name): log.append(name); raise AttributeError(name)
    def __call__(self, *args): return self
    def __add__(self, other): return self
    def __getitem__(self, key): return self
    def __setitem__(self, key, value): pass
    __array_ufunc__ = lambda *args: None
"""
    cell = "s = Spy()\ny = x * 2 + 1\nt = s(y, s) + y\nt[s] = t[0]\nz = [s, y]\nlen(z)\ndel s, t, z"
    assert notebook.check({"setup": MODEL + setup, "cell": cell}).kernels and not notebook["log"]


def test_no_cache_keeps_a_class_a_function_or_an_array(notebook):
    notebook.run("""
from fuser_magic import fuse
def make():
    w = np.ones(99)
    class Model:
        bias = w * 2
        def scaled(self, v): return v * w + self.bias
    @fuse(force=True)
    def f(m, v, n): return f(m, m.scaled(v), n - 1) if n and isinstance(m, Model) else v + 1
    return Model(), f, w
m, f, w = make()
""")
    for _ in range(5):
        assert notebook.fuse("--force", "y = m.scaled(w) + f(m, w, 1)")["kernels"]
        notebook.run("y = f(m, w, 1)")
    notebook.fuse("", "y = w + 1")
    probes = [weakref.ref(each) for each in (type(notebook["m"]), notebook["f"], notebook["f"].__code__, notebook["w"])]
    notebook.run("del m, f, w")
    gc.collect()
    assert [probe() for probe in probes] == [None] * 4


@pytest.mark.parametrize("first_line", ["%%fuse -q --strict", "# as plain Python"])
def test_warnings_come_in_order_from_their_own_lines(notebook, first_line):
    notebook.run("x = np.zeros((9, 9))\ndef inner(v):\n    w = v - 1\n    return np.sqrt(w)")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        notebook.run(f"{first_line}\na = 1 / x\nb = inner(x)\nc = np.exp(x + 999)\nd = c + b + (a * x)")
    assert [(warning.lineno, str(warning.message).split()[-1]) for warning in caught] == [
        (2, "divide"),
        (4, "sqrt"),
        (4, "exp"),
        (5, "multiply"),
    ]
    assert caught[1].filename == notebook["inner"].__code__.co_filename != caught[0].filename


def heat(grid, probe):
    for _ in range(50):
        if probe[0] < 5:
            grid[0] += 1.0


def heat_and_add(grid, probe):
    for _ in range(50):
        grid[0] += probe[0] / 8 + 1


@pytest.mark.parametrize("function", [heat, heat_and_add])
def test_a_peeked_array_that_comes_to_alias_a_written_one(function, regions_only):
    fused = fuse(force=True)(function)
    for row in 1, 0, 1:
        want, have = np.zeros((2, 2, 99))
        function(want, want[row])
        fused(have, have[row])
        np.testing.assert_array_equal(have, want)
        assert last_report().kernels


def first_warnings(function, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(*args)
    return list(dict.fromkeys((each.category, each.filename, each.lineno, str(each.message)) for each in caught))


def diffuse(u):
    for _ in range(400):
        u[1:-1] += 10.0 * (u[2:] - 2 * u[1:-1] + u[:-2])


def grow_in_place(u):
    for _ in range(60):
        u += u
        u -= 0.25 * u
        u *= 1e10


def grow(u):
    for _ in range(60):
        u = u + u
        u = u - 0.25 * u
        u = u * 1e10
    return u


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("function", [diffuse, grow_in_place, grow])
def test_a_native_loop_warns_in_the_order_of_first_occurrence(function, threads):
    u = np.random.default_rng(0).random(30_000)
    u[-1] = 1e200  # so the last tile is the first to overflow
    fused, want = fuse(force=True, threads=threads)(function), first_warnings(function, u.copy())
    assert len(want) > 1
    for _ in range(2):  # the second run starts with the checked variants
        assert first_warnings(fused, u.copy()) == want
        assert last_report().kernels


def test_a_write_to_a_result_of_broadcast_arrays_stays_with_numpy():
    def update(y):
        y += 1
        return y * 2

    def broadcast():
        return np.broadcast_arrays(np.ones((1, 99)), np.ones(99))[1]

    fused, want = fuse(force=True)(update), first_warnings(update, broadcast())
    assert len(want) == 1
    assert not first_warnings(fused, np.ones(99)[None].view())
    assert not last_report().to_dict()["unfused"]
    for each in fused, fuse(force=True)(update):
        assert first_warnings(each, y := broadcast()) == want
        assert (y == 2).all() and last_report().kernels


def test_the_annotations_of_an_inlined_def_are_looked_up(notebook):
    setup = "x, T = np.ones(99), int\ndef f(u):\n    def g(v: T) -> float: return v * 2 + 1\n    return g(u)"
    case = {"setup": setup, "cell": "z = x * 3 + 1\ny = f(x) + 1"}
    assert not notebook.check(case | {"kernels": 1}).to_dict()["unfused"]
    notebook.check(case | {"again": "del T"})


def test_a_forced_run_changes_no_later_default_run(notebook):
    notebook.run("x = np.ones(3)\ndef f(v):\n    print(end='')\n    return v * 2 + 1")
    fused = [bool(notebook.fuse(options, "y = f(x)")["kernels"]) for options in ("", "--force", "")]
    assert fused == [False, True, False]
    assert (notebook["y"] == 3).all()
