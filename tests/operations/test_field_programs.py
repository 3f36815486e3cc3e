"""The benchmark's whole programs, cut short, against NumPy."""

import tomllib
from pathlib import Path

import pytest
from same_values import assert_same

PROGRAMS = tomllib.loads((Path(__file__).parents[2] / "benchmarks/cases/field_programs.toml").read_text())
# In these, terms cancel in some elements, so those have an absolute bound too.
ABSOLUTE_BOUNDS = {
    "molecular_dynamics": 1e-14,
    "kalman_filter_bank": 1e-14,
    "neural_network": 1e-6,
    "quantum_wave_packet": 1e-14,
    "gaussian_mixture": 1e-13,
    "photo_pipeline": 5e-3,  # its float64 result, of up to 255, is computed in float32
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_numpys_results(notebook, name):
    program = PROGRAMS[name]
    notebook.run(program["setup"] + "\n" + program["small"])
    notebook.run(program["cell"])
    expected = {result: notebook[result] for result in program["keep"]}
    report = notebook.fuse("--force -o " + ",".join(expected), program["cell"])
    assert 1 <= len(report["kernels"]) <= program["kernels"]
    results = {result: notebook[result] for result in expected}
    assert_same(expected, results, {"atol": ABSOLUTE_BOUNDS.get(name, 0), "any_order": True}, name)
