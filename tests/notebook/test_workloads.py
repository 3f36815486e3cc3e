"""The speed suite at full size under `%autofuse`, where there is no `-o` and so every name is stored."""

import tomllib
from pathlib import Path

import pytest

WORKLOADS = tomllib.loads((Path(__file__).parents[2] / "benchmarks" / "cases" / "workloads.toml").read_text())
WIDER_BOUNDS = {
    "haversine": 1e-7,  # km. Near the antipode, arcsin magnifies a difference in the last place of `h`
    "column_zscore": 1e-11,  # NumPy adds 200,000 rows one by one, and is the less accurate side
    # In these, terms of ordinary size cancel.
    "gelu": 1e-6,
    "layer_norm": 2e-6,
    "lstm_cell": 1e-6,
    "black_scholes": 2e-13,
    "gravity": 1e-12,
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_autofuse_keeps_to_the_kernel_count(notebook, name):
    case = WORKLOADS[name] | ({"atol": WIDER_BOUNDS[name]} if name in WIDER_BOUNDS else {})
    report = notebook.check_under_autofuse(case).to_dict()
    assert 1 <= len(report["kernels"]) <= case["kernels"] and not report["unfused"]
