"""The benchmark's whole programs, cut short, against NumPy."""

import tomllib
from pathlib import Path

import numpy as np
import pytest

PROGRAMS = tomllib.loads((Path(__file__).parents[2] / "benchmarks/cases/field_programs.toml").read_text())


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_numpys_results(notebook, name):
    program = PROGRAMS[name]
    notebook.run(program["setup"] + "\n" + program["small"])
    notebook.run(program["cell"])
    expected = {result: notebook[result] for result in program["keep"]}
    report = notebook.fuse("--force -o " + ",".join(expected), program["cell"])
    assert 1 <= len(report["kernels"]) <= program["kernels"]
    for result, want in expected.items():
        room = 1000 * np.finfo(np.float32 if name == "photo_pipeline" else np.result_type(want, 1.0)).eps
        np.testing.assert_allclose(notebook[result], want, 0, room * abs(want).max(), strict=True)
