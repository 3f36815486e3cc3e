"""`multiply_add` rounds once on every target, and in the interpreter."""

from fractions import Fraction

import numpy as np
import pytest
from elementwise import TARGETS, apply, assert_identical

from fuser_magic.backends.cpu import operations
from fuser_magic.loops.interpreter import reference_function

pytestmark = [pytest.mark.parametrize("dtype", ["f4", "f8"]), pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def emit(*operands):
    return operations.apply("multiply_add", operands, operands[0].dtype, operands[0].dtype)


@pytest.mark.parametrize("target", TARGETS)
def test_the_interpreter_and_the_processor_agree(dtype, target):
    limits, rng = np.finfo(dtype), np.random.default_rng(0)
    ends = [0, limits.smallest_subnormal, limits.tiny, limits.eps / 2, 0.5, 1, 1 + limits.eps, 1.5, limits.max, np.inf]
    special = np.reshape(np.meshgrid(*[np.array([*ends, *np.negative(ends), np.nan], dtype)] * 3), (3, -1))
    ordinary = (rng.normal(size=(3, 5000)) * 2.0 ** rng.integers(-30, 30, (3, 5000))).astype(dtype)
    operands = np.concatenate([special, ordinary], 1)
    assert_identical(apply(emit, *operands, target=target), reference_function("multiply_add")(*operands), *operands)


def test_it_recovers_the_rounding_error_of_a_product(dtype):
    x, y = np.random.default_rng(0).normal(size=(2, 100)).astype(dtype)
    errors = [Fraction(a) * Fraction(b) - Fraction(c) for a, b, c in zip(x.tolist(), y.tolist(), (x * y).tolist())]
    assert list(map(Fraction, apply(emit, x, y, -(x * y)).tolist())) == errors
