"""The notebook cases, through the real capture and launch code, under emulation."""

import pytest
from cells import load_cases
from emulation import emulated
from on_device import NOT_FOR_CUPY, check_case_by_copying, check_case_on_cupy

CASES = load_cases("core", "programs")


@pytest.mark.parametrize("name", CASES)
@emulated
def test_case_by_copying(name):
    check_case_by_copying(CASES[name])


@pytest.mark.parametrize("name", [name for name in CASES if name not in NOT_FOR_CUPY])
@emulated
def test_case_on_cupy_arrays(name):
    check_case_on_cupy(CASES[name])
