"""Layouts and data that take a path of their own through the scheduler or the checks."""

import warnings

import numpy as np
import pytest

from fuser_magic import fuse, last_report

RNG = np.random.default_rng(0)


def assert_fuses_as_numpy(function, *arrays):
    def outcome(call):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            return call(*arrays), {str(warning.message).split()[0] for warning in caught}

    (expected, numpys), (actual, ours) = outcome(function), outcome(fuse(force=True, strict=True)(function))
    np.testing.assert_allclose(actual, expected, rtol=1e-12)
    assert ours == numpys
    assert last_report().to_dict()["kernels"]


@pytest.mark.parametrize("shape", [(203, 181), (19, 4099), (70001, 17), (18, 21, 101)])
@pytest.mark.parametrize("axis", [None, 0, -1])
def test_reductions_of_operands_in_opposite_orders(shape, axis):
    def normalised(a, b):
        return a * b / (a * b).sum(axis=axis, keepdims=True) + (a - b).max(axis=axis, keepdims=True) + 2

    assert_fuses_as_numpy(normalised, RNG.random(shape), np.asfortranarray(RNG.random(shape)))


@pytest.mark.parametrize("shape", [(37, 53), (99, 3), (21, 35, 3)])
@pytest.mark.parametrize("times", [2, 3, 20])
def test_upsampling(shape, times):
    def upsampled(a):
        return np.repeat(np.repeat(a, times, 0), times, 1) * 2

    assert_fuses_as_numpy(upsampled, RNG.random(shape))


@pytest.mark.parametrize("missing", [np.nan, np.inf])
@pytest.mark.parametrize("odd_one", [1.0, -1.0, 0.0, 1e308, np.inf])
def test_a_fault_is_found_among_values_that_are_not_finite(missing, odd_one):
    def mixed(a, b):
        return a * 2 - np.log(b * 4)

    a, b = np.full(101, missing), np.ones(101)
    b[99] = odd_one
    assert_fuses_as_numpy(mixed, a, b)
