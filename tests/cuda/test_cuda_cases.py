"""The notebook cases, through the real capture and launch code, under emulation."""

import pytest
from cells import load_cases
from emulation import emulated
from on_device import check_case_by_copying, check_case_on_cupy

CASES = load_cases("core", "programs")

NOT_FOR_CUPY = (  # they use NumPy's scalar types as constructors, its generator, `ma`, `where=` or `ufunc.outer`
    "subnormals_survive",
    "random_numbers_are_numpys_own",
    "dropout",
    "other_draws_keep_their_order",
    "masked_arrays_keep_their_mask",
    "where_argument",
    "outer_of_a_ufunc",
)


@pytest.mark.parametrize("name", CASES)
@emulated
def test_case_by_copying(name):
    check_case_by_copying(CASES[name])


@pytest.mark.parametrize("name", [name for name in CASES if name not in NOT_FOR_CUPY])
@emulated
def test_case_on_cupy_arrays(name):
    check_case_on_cupy(CASES[name])
