"""The classes and functions that drawn programs use. A program's setup holds only those that it mentions.

Every model has an array `x`, a number `w` and a method `apply`, so any one can replace another between runs.
User code writes to `log`. Where it also logs an element of `a`, a kernel that runs too early or too late shows.
"""

import re

_TEXT = """
import sys
import abc
import types
import functools
import contextlib
import collections
import dataclasses

def data(seed, shape=18):
    return (np.arange(np.prod(shape)) * seed % 23 - seed + 3.0).reshape(shape).copy()

def frozen(array):
    array.flags.writeable = False
    return array

def first(v):
    return float(v.flat[0]) if type(v) is np.ndarray else type(v).__name__

class Plain:
    def __init__(self, x, w=2.0):
        self.x, self.w = x, w
    def apply(self, v):
        return v * self.w
    def step(self):
        self.x += self.w

class Child(Plain):
    def apply(self, v):
        log.append("Child.apply")
        return super().apply(v)

class Slotted:
    __slots__ = "x", "w"
    def __init__(self, x):
        self.x, self.w = x, 3.0
    def apply(self, v):
        return v + self.x

class Shared:
    w = 0.5
    def __init__(self, x):
        self.x = x
    @classmethod
    def apply(cls, v):
        log.append("Shared.apply")
        return v * cls.w

class Heir(Shared):
    @staticmethod
    def apply(v):
        return v * k

class OwnABCMeta(abc.ABCMeta):
    pass  # programs patch the class of a model, which must never be the standard library's

class Abstract(metaclass=OwnABCMeta):
    x, w = data(9), 2.0
    @staticmethod
    def apply(v):
        return v * Abstract.w

class Meta(type):
    @property
    def w(cls):
        log.append(("Meta.w", first(a)))
        return 3.0
    def __getattr__(cls, name):
        log.append(("Meta.getattr", name))
        if name != "x":
            raise AttributeError(name)
        return b
    def __eq__(cls, other):
        log.append("Meta.eq")
        return cls is other
    def __hash__(cls):
        log.append("Meta.hash")
        return 1

class Governed(metaclass=Meta):
    w = 0.5
    def __init__(self, x):
        self.x = x
    @staticmethod
    def apply(v):
        return v * 2.0

class Point(collections.namedtuple("Point", "x w")):
    def apply(self, v):
        return v * self.w

@dataclasses.dataclass(eq=False, repr=False)
class Record:
    x: object
    w: float = 2.0
    def apply(self, v):
        return v + self.x

class Managed:
    def __init__(self, x):
        self._x, self._w = x, 2.0
    @property
    def x(self):
        log.append("Managed.x")
        return self._x
    @x.setter
    def x(self, value):
        log.append(("Managed.set x", first(value)))
        self._x = value
    @property
    def w(self):
        return self._w
    @w.setter
    def w(self, value):
        self._w = value
    def apply(self, v):
        return v * self.w

class Loud(property):
    def __get__(self, instance, owner=None):
        log.append(("Loud.get", first(a)))
        return 3.0

class Overridden(Plain):
    w = Loud(lambda self: 2.0, lambda self, value: log.append("Overridden.set w"))

class Cached:
    def __init__(self, x):
        self.x = x
    @functools.cached_property
    def w(self):
        log.append(("Cached.w", first(a), first(b)))
        return first(self.x)
    def apply(self, v):
        return v * self.w

def warmed(model):
    model.w
    return model

class Stored:
    def __set_name__(self, owner, name):
        self.name = name
    def __get__(self, instance, owner=None):
        if instance is None:
            return self
        log.append(("Stored.get", self.name, first(a)))
        return instance.__dict__[self.name]
    def __set__(self, instance, value):
        log.append(("Stored.set", self.name, first(value)))
        instance.__dict__[self.name] = value

class Described(Plain):
    x, w = Stored(), Stored()

class Computed:
    def __get__(self, instance, owner=None):
        log.append(("Computed.get", first(a)))
        return first(b)

class Lazy:
    w = Computed()
    def __init__(self, x):
        self.x = x
    def apply(self, v):
        return v * self.w

class Fallback(Plain):
    def __getattr__(self, name):
        log.append(("Fallback.getattr", name, first(a)))
        if name not in ("x", "w"):
            raise AttributeError(name)
        return b if name == "x" else 3.0

class Forwarding:
    def __init__(self, target):
        self.target = target
    def __getattr__(self, name):
        log.append(("Forwarding.getattr", name))
        return getattr(self.target, name)

class LoggedReads(Plain):
    def __getattribute__(self, name):
        log.append(("LoggedReads.getattribute", name))
        return object.__getattribute__(self, name)

class Audited(Plain):
    def __setattr__(self, name, value):
        log.append(("Audited.setattr", name, first(value)))
        object.__setattr__(self, name, value)

class Disguised(Plain):
    @property
    def __class__(self):
        log.append("Disguised.class")
        return Plain

class Opinionated(Plain):
    def __eq__(self, other):
        log.append("Opinionated.eq")
        return True
    def __hash__(self):
        log.append("Opinionated.hash")
        return 0
    def __repr__(self):
        log.append("Opinionated.repr")
        return "Opinionated"

class Bunch(dict):
    def __init__(self, x):
        super().__init__(x=x, w=2.0, apply=double)
        self.__dict__ = self

def module_of(x):
    module = types.ModuleType("settings")
    module.x, module.w, module.apply = x, 2.0, double
    module.__getattr__ = lambda name: log.append(("module.getattr", name)) or 3.0
    return module

class LoggedDict(dict):
    def __getitem__(self, key):
        log.append(("LoggedDict.getitem", key, first(a)))
        return dict.__getitem__(self, key)
    def __setitem__(self, key, value):
        log.append(("LoggedDict.setitem", key, first(value)))
        dict.__setitem__(self, key, value)

class Defaulting(dict):
    def __missing__(self, key):
        log.append(("Defaulting.missing", key))
        return b if key == "x" else 3.0

class LoggedList(list):
    def __getitem__(self, place):
        log.append(("LoggedList.getitem", first(a)))
        return list.__getitem__(self, place)
    def __iter__(self):
        log.append("LoggedList.iter")
        return list.__iter__(self)
    def __len__(self):
        log.append("LoggedList.len")
        return list.__len__(self)
    def append(self, value):
        log.append(("LoggedList.append", first(value)))
        list.append(self, value)

class Truth:
    def __init__(self):
        self.asked = 0
    def __bool__(self):
        self.asked += 1
        log.append(("Truth.bool", first(a)))
        return self.asked % 2 == 1

class Position:
    def __index__(self):
        log.append(("Position.index", first(a)))
        return 1

class Gain(float):
    def __rmul__(self, other):
        log.append("Gain.rmul")
        return other * 2.0
    def __gt__(self, other):
        log.append("Gain.gt")
        return True

class Convertible:
    def __array__(self, dtype=None, copy=None):
        log.append(("Convertible.array", first(a)))
        return data(5)

class Reflected:
    __array_ufunc__ = None
    def __radd__(self, other):
        log.append(("Reflected.radd", first(other)))
        return other

class Intercepting(np.ndarray):
    def __array_ufunc__(self, ufunc, method, *inputs, **keywords):
        log.append(("Intercepting.ufunc", ufunc.__name__))
        return data(6)

class Series:
    def __iter__(self):
        log.append(("Series.iter", first(a)))
        return iter((2.0, 0.5))

class Countdown:
    def __init__(self):
        self.left = 0
    def __iter__(self):
        self.left = 3
        return self
    def __next__(self):
        log.append(("Countdown.next", first(a)))
        self.left -= 1
        if self.left < 0:
            raise StopIteration
        a[...] = b
        return float(self.left)

def ticks(count, log=log):
    global k
    try:
        for tick in range(count):
            log.append(("ticks", first(a)))
            k = float(tick)
            yield 2.0
    finally:
        log.append("ticks closed")

def feed():
    while True:
        log.append(("feed", first(a)))
        b[...] = a
        yield a

class Scope:
    def __init__(self, swallows):
        self.swallows = swallows
    def __enter__(self):
        log.append(("Scope.enter", first(a)))
        return self
    def __exit__(self, kind, error, traceback):
        log.append(("Scope.exit", first(a), kind and kind.__name__))
        return self.swallows

@contextlib.contextmanager
def swapped():
    global k
    saved, k = k, 3.0
    try:
        yield
    finally:
        k = saved

class Failure(Exception):
    pass

class Functor:
    def __call__(self, v):
        log.append(("Functor.call", first(v)))
        return v * 2.0

def double(v):
    return v * 2.0

def identity(v):
    return v

def scaled(v, by=2.0):
    return v * by

def shifted(v, *, by=0.5):
    return v + by

def by_global(v):
    return v * k

def noisy(v):
    log.append(("noisy", first(v)))
    return v

def bump(v):
    v += k
    return v

def rebind(v):
    global a
    a = v * k
    return v

def retune(v):
    global k
    k = k + 1
    return v

def remember(v, seen=[]):
    seen.append(v)
    return seen[0]

def picky(v):
    v += k
    if len(log) % 3 == 1:
        raise Failure(first(v))
    log.append("picky")
    return v

def careful(v):
    try:
        return v + short
    except ValueError:
        log.append("careful")
        return v * k

def repeated(v, times=2):
    return repeated(v * k, times - 1) if times else v

def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **keywords):
        log.append("logged")
        return function(*args, **keywords)
    return wrapper

def accumulator(total):
    def add(v):
        nonlocal total
        total = total + v
        return total
    return add

def multiplier(by):
    return lambda v: v * by

def counter():
    calls = 0.0
    def count(v):
        nonlocal calls
        calls += 1
        return v * calls
    return count

def peek(name):
    log.append(("peek", name, first(sys._getframe(1).f_locals.get(name))))

class Spy:
    def __getitem__(self, name):
        log.append(("Spy.getitem", name, first(sys._getframe(1).f_locals.get(name))))
        return 2.0

def list_locals():
    log.append(sorted(sys._getframe(1).f_locals))

def logged_range(*bounds):
    log.append("logged_range")
    return [0, 1, 1]
"""


def _by_name(text):
    imports, *blocks = text.strip().split("\n\n")
    return {re.search(r"(?:import|def|class) (\w+)", block)[1]: block for block in [*imports.split("\n"), *blocks]}


DEFINITIONS = _by_name(_TEXT)
