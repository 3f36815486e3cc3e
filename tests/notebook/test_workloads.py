"""The speed suite at full size under `%autofuse`, where there is no `-o` and so every name is stored."""

import tomllib
from pathlib import Path

import pytest
from cells import assert_same_run

from fuser_magic import last_report

WORKLOADS = tomllib.loads((Path(__file__).parents[2] / "benchmarks" / "cases" / "workloads.toml").read_text())
WIDER_BOUNDS = {
    "haversine": 1e-7,  # km. Near the antipode, arcsin magnifies a difference in the last place of `h`
    "column_zscore": 1e-11,  # NumPy adds 200,000 rows one by one, and is the less accurate side
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_autofuse_keeps_to_the_kernel_count(notebook, name):
    case = WORKLOADS[name] | ({"atol": WIDER_BOUNDS[name]} if name in WIDER_BOUNDS else {})
    plain = notebook.observe(case, "")
    notebook.run("%config FuserMagics.quiet = True")
    assert_same_run(plain, notebook.observe(case, "", before="%autofuse on"), case)
    report = last_report().to_dict()
    assert 1 <= len(report["kernels"]) <= case["kernels"] and not report["unfused"]
