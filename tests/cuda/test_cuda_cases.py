"""The notebook cases, through the real capture and launch code, under emulation."""

import pytest
from cells import load_cases
from emulation import emulated
from on_device import NOT_FOR_CUPY, check_case_by_copying, check_case_on_cupy

CASES = load_cases("core", "programs")


def runs_of(case):
    """With `again` only the second run is compared here, so such a case is also checked without it."""
    first = {key: value for key, value in case.items() if key != "again"}
    return [first, case] if "again" in case else [case]


@pytest.mark.parametrize("name", CASES)
@emulated
def test_case_by_copying(name):
    for case in runs_of(CASES[name]):
        check_case_by_copying(case)


@pytest.mark.parametrize("name", [name for name in CASES if name not in NOT_FOR_CUPY])
@emulated
def test_case_on_cupy_arrays(name):
    for case in runs_of(CASES[name]):
        check_case_on_cupy(case)
