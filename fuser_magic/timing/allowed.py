"""The allow-list: library code that touches nothing but its arguments, and so can be run again."""

from __future__ import annotations

import sys
from collections.abc import Iterable

import numpy as np

from fuser_magic.draws import rand_like

# Modules whose public names are all allowed, except those given.
_ALL_BUT = {
    "numpy": "fromfile fromregex genfromtxt info load loadtxt memmap save savetxt savez savez_compressed "
    "set_printoptions setbufsize seterr seterrcall show_config show_runtime",
    "numpy.fft": "",
    "numpy.linalg": "",
    "numpy.lib.stride_tricks": "as_strided",  # `as_strided` may reach memory that was not copied
    "numpy.polynomial": "set_default_printstyle",
    "scipy.constants": "",
    "scipy.fft": "register_backend set_global_backend",
    "scipy.linalg": "clarkson_woodruff_transform",  # it draws from the global generator
    "scipy.ndimage": "",
    "scipy.signal": "",
    "scipy.special": "seterr",
    "cmath": "",
    "itertools": "",
    "math": "",
    "operator": "attrgetter methodcaller",
}
# Modules of which only the names given are allowed.
_ONLY = {
    "builtins": "__build_class__ abs all any bin bool bytes callable chr classmethod complex dict divmod enumerate "
    "filter float format frozenset hex int isinstance issubclass iter len list map max min next object ord pow print "
    "property range repr reversed round set slice sorted staticmethod str sum super tuple type zip "
    "ArithmeticError AssertionError Exception FloatingPointError IndexError KeyError NotImplemented "
    "NotImplementedError OverflowError RuntimeError StopIteration TypeError ValueError ZeroDivisionError",
    "collections": "Counter defaultdict deque",
    "copy": "copy deepcopy",
    "cupy": "asnumpy",
    "dataclasses": "dataclass field",
    "functools": "partial reduce",
    "numpy.lib": "",
    "numpy.random": "Generator MT19937 PCG64 PCG64DXSM Philox RandomState SFC64 SeedSequence default_rng",
    "random": "",  # its functions, like those of `numpy.random`, are methods of a generator that gets copied
    "scipy": "",
    "scipy.integrate": "cumulative_trapezoid dblquad odeint quad simpson solve_ivp trapezoid",
    "scipy.optimize": "bisect brentq curve_fit fsolve least_squares minimize minimize_scalar newton root root_scalar",
    "scipy.spatial": "",
    "scipy.spatial.distance": "cdist pdist squareform",
    "time": "monotonic perf_counter process_time time",
    "types": "SimpleNamespace",
}
_LIKE_NUMPY = {"cupy": "numpy", "cupy.fft": "numpy.fft", "cupy.linalg": "numpy.linalg"}
MODULES = frozenset({*_ALL_BUT, *_ONLY, *_LIKE_NUMPY})

# The attributes of allowed objects that lead to a file, a raw address or the interpreter's frames.
_ESCAPES = frozenset({"tofile", "dump", "ctypes", "cffi", "device", "gi_frame", "cr_frame", "ag_frame", "tb_frame"})
_HARMLESS_SPECIALS = "__init__", "__call__", "__class__", "__name__", "__qualname__"


def allows_attribute(name: str) -> bool:
    return name in _HARMLESS_SPECIALS or not (name in _ESCAPES or (name.startswith("__") and name.endswith("__")))


def library_objects() -> dict[int, object]:
    """The allowed functions, classes and constants of the modules imported so far, by their ids."""
    found = [vars(sys.modules[module]).get(name) for module in MODULES & sys.modules.keys() for name in _names(module)]
    return {id(each): each for each in (*found, rand_like) if not issubclass(type(each), type(np) | dict | list)}


def _names(module: str) -> Iterable[str]:
    names, model = set(_ONLY.get(module, "").split()), _LIKE_NUMPY.get(module, module)
    if model in _ALL_BUT and model in sys.modules:
        contents = vars(sys.modules[model])
        public = {name for name in contents.get("__all__", contents) if not name.startswith("_")}
        names |= public - {"test", *_ALL_BUT[model].split()}
    return names
