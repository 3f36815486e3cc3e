import itertools

import numpy as np
import pytest
from elementwise import TARGETS, apply, assert_identical
from ulp_error import APPROXIMATE, errors, inputs, ufunc, uses_mpmath, worst_errors

from fuser_magic.backends.cpu.math import FUNCTIONS

each_function = pytest.mark.parametrize("name", APPROXIMATE)
each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])
each_target = pytest.mark.parametrize("target", TARGETS)


def special_arguments(name, dtype):
    info = np.finfo(dtype)
    sizes = [
        0,
        info.smallest_subnormal,
        info.smallest_normal,
        0.5,
        1,
        2,
        2.5,
        3,
        1001,
        2**24 - 1,
        1e30,
        info.max,
        np.inf,
    ]
    values = np.array([*sizes, *(-float(size) for size in sizes), np.nan], dtype)
    return [np.array(column) for column in zip(*itertools.product(values, repeat=ufunc(name).nin))]


@each_function
@each_dtype
def test_error_is_within_four_ulp(name, dtype):
    count = 3_000 if uses_mpmath(name, dtype) else 100_000
    for target, (error, arguments) in worst_errors(name, dtype, count, TARGETS).items():
        assert error <= 4, f"{name}{arguments} on {target}"


@each_function
@each_dtype
@each_target
def test_special_values_match_numpy(name, dtype, target):
    arguments = special_arguments(name, dtype)
    actual = apply(FUNCTIONS[name], *arguments, target=target)
    with np.errstate(all="ignore"):
        expected = ufunc(name)(*arguments)
    special = ~np.isfinite(expected) | (expected == 0)
    if name == "gammaln":  # SciPy overflows on the way to a finite result
        special &= (arguments[0] == 0) | (abs(arguments[0]) >= np.finfo(dtype).smallest_normal)
    assert_identical(actual[special], expected[special], *(x[special] for x in arguments))
    assert errors(name, [x[~special] for x in arguments], [actual[~special]])[0].max() <= 4


@each_function
@each_dtype
def test_result_depends_on_neither_neighbours_nor_lane_count(name, dtype):
    arguments = [np.concatenate(pair) for pair in zip(inputs(name, dtype, 4_000), special_arguments(name, dtype))]
    expected = apply(FUNCTIONS[name], *arguments)
    for lanes in (1, 3):
        assert_identical(apply(FUNCTIONS[name], *arguments, lanes=lanes), expected, *arguments)


@each_dtype
@each_target
def test_representable_results_that_people_rely_on_are_exact(dtype, target):
    def check(name, *arguments, expected):
        arguments = [x.astype(dtype) for x in np.broadcast_arrays(*map(np.atleast_1d, arguments))]
        actual = apply(FUNCTIONS[name], *arguments, target=target)
        assert_identical(actual, np.atleast_1d(expected).astype(dtype), *arguments)

    info = np.finfo(dtype)
    exponents, n = np.arange(info.minexp - info.nmant, info.maxexp), np.arange(1, 250)
    decades = np.arange(11 if dtype == np.float32 else 19)
    check("exp2", exponents, expected=np.ldexp(1.0, exponents))
    check("log2", np.ldexp(1.0, exponents), expected=exponents)
    check("log10", 10**decades, expected=decades)
    check("power", 10, decades, expected=10**decades)
    check("power", -n, 3, expected=-(n**3))
    check("power", n**2, 0.5, expected=n)
    check("cbrt", n**3, expected=n)
    check("hypot", 3 * n, 4 * n, expected=5 * n)
    check("sin", np.pi / 2, expected=1)
    for name in ("exp", "cos", "cosh", "erfc"):
        check(name, 0, expected=1)
    for name in ("tanh", "erf", "expit"):
        check(name, [50, np.inf], expected=[1, 1])


@pytest.mark.parametrize("name", ["sin", "cos", "tanh", "erf", "expit"])
@each_dtype
def test_bounded_functions_stay_within_one(name, dtype):
    assert np.nanmax(abs(apply(FUNCTIONS[name], *inputs(name, dtype, 100_000)))) <= 1
