"""Inputs that cover each function's domain, and its error on them in units in the last place."""

import mpmath as mp
import numpy as np
import scipy.special
from elementwise import apply

from fuser_magic.backends.cpu.math import FUNCTIONS

EXACT = {"floor_divide", "remainder", "fmod"}
APPROXIMATE = [name for name in FUNCTIONS if name not in (*EXACT, "multiply_add")]
SCIPY = {"erf", "erfc", "expit", "gammaln"}
LONG_DOUBLE_IS_WIDER = np.finfo(np.longdouble).nmant >= 63

MPMATH = {
    "exp2": lambda x: mp.power(2, x),
    "log2": lambda x: mp.log(x, 2),
    "logaddexp": lambda x, y: max(x, y) + mp.log1p(mp.exp(-abs(x - y))),
    "cbrt": lambda x: mp.sign(x) * mp.cbrt(abs(x)),
    "erfc": lambda x: mp.erfc(min(max(x, -50), 50)),
    "expit": lambda x: 1 / (1 + mp.exp(-x)),
    "gammaln": lambda x: mp.loggamma(x).real,
}


def ufunc(name):
    return getattr(scipy.special if name in SCIPY else np, name)


def inputs(name, dtype, count):
    """About `count` arguments: from every binade, densely where the result varies, and around the hard points."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    n = count // 8
    low, high = float(np.log(info.smallest_subnormal)), float(np.log(info.max))

    def signed(x):
        return x * rng.choice([-1, 1], n)

    def log_uniform(low, high):
        return np.exp(rng.uniform(low, high, n))

    def around(points):
        return rng.choice(points, n) * (1 + signed(log_uniform(np.log(info.eps), -2)))

    def mixture():
        edges = [low, high, high + np.log(2), low / np.log(2), high / np.log(2), np.sqrt(-low)]
        return [
            signed(log_uniform(low, high)),
            signed(log_uniform(-20, 30)),
            *(rng.uniform(-limit, limit, n) for limit in (1, 4, 30, -1.5 * low)),
            around([-1, -0.5, 0.5, 1, 1.5, 2, 3]),
            around([*edges, float(info.max) / 2, float(info.smallest_normal)]),
        ]

    with np.errstate(all="ignore"):
        x = mixture()
        if name in ("sin", "cos", "tan"):
            x[-1] = np.rint(log_uniform(0, 12 if dtype == np.float32 else 29)) * np.pi / 2
        if name in ("log", "log2", "log10", "arccosh", "gammaln", "power"):
            x = [abs(part) for part in x]
        if name in ("arcsin", "arccos", "arctanh"):
            x = [np.where(abs(part) > 1, 1 / part, part) for part in x]
        x = np.concatenate(x).astype(dtype)
        if ufunc(name).nin == 1:
            return (x,)
        related = rng.uniform(low, high, len(x)) / np.log(x) if name == "power" else x * rng.uniform(-3, 3, len(x))
        unrelated = rng.permutation(np.concatenate(mixture()))
        return x, np.where(rng.random(len(x)) < 0.5, related, unrelated).astype(dtype)


def uses_mpmath(name, dtype):
    return dtype == np.float64 and (name in SCIPY - {"expit"} or not LONG_DOUBLE_IS_WIDER)


def true_values(name, arguments):
    """The result rounded to the arguments' dtype, and how far the true value lies above that in ULP."""
    dtype = arguments[0].dtype
    if not uses_mpmath(name, dtype):
        wide = [x.astype(np.float64 if dtype == np.float32 else np.longdouble) for x in arguments]
        if name == "logaddexp":  # NumPy's own loses bits in the difference
            exact = np.maximum(*wide) + np.log1p(np.exp(-abs(wide[0] - wide[1])))
        else:
            exact = ufunc(name)(*wide)
        rounded = exact.astype(dtype)
        return rounded, ((exact - rounded) / ulp(rounded)).astype(np.float64)
    function = MPMATH.get(name) or getattr(mp, name.replace("arc", "a"))
    rounded, excess = ufunc(name)(*arguments), np.zeros(len(arguments[0]))
    # mpmath has no signed zero, so NumPy stays the reference for special values.
    ordinary = np.isfinite(rounded) & np.isfinite(arguments).all(axis=0) & np.all(arguments, axis=0)
    if name == "gammaln":  # SciPy overflows on the way for subnormal arguments
        ordinary |= (arguments[0] != 0) & (abs(arguments[0]) < 1)
    with mp.workprec(100):
        for i in np.flatnonzero(ordinary):
            exact = function(*(mp.mpf(x[i]) for x in arguments))
            rounded[i] = float(exact)
            excess[i] = float((exact - rounded[i]) / ulp(rounded[i]))
    return rounded, excess


def ulp(x):
    return np.spacing(np.minimum(abs(x), np.nextafter(np.finfo(x.dtype).max, x.dtype.type(0))))


def errors(name, arguments, results):
    """The error of each of `results`, which are candidates for `name(*arguments)`."""
    with np.errstate(all="ignore"):
        rounded, excess = true_values(name, arguments)
        unit = ulp(rounded)
        if name == "logaddexp":  # the sum can cancel, so its error is measured against the terms
            larger = np.maximum(*arguments)
            unit = np.maximum(unit, np.maximum(ulp(larger), ulp(rounded - larger)))
        found = []
        for result in results:
            error = abs((result - rounded).astype(np.float64) / unit - excess * (ulp(rounded) / unit))
            same_special = ~np.isfinite(rounded) & ((result == rounded) | (np.isnan(result) & np.isnan(rounded)))
            found.append(np.where(same_special, 0, np.where(np.isnan(error), np.inf, error)))
        return found


def worst_errors(name, dtype, count, targets):
    """For each target, the largest error and the arguments that give it."""
    arguments = inputs(name, dtype, count)
    found = errors(name, arguments, [apply(FUNCTIONS[name], *arguments, target=target) for target in targets])
    return {target: (e.max(), [float(x[e.argmax()]) for x in arguments]) for target, e in zip(targets, found)}
