import pytest
from cells import load_cases

CASES = load_cases("core", "programs", "python", "corners", "loops")

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.mark.parametrize("options", ["--force", pytest.param("", id="by_default"), "--force --threads 1"])
@pytest.mark.parametrize("name", CASES)
def test_the_cell_means_what_it_meant(notebook, name, options):
    notebook.check(CASES[name], options)


@pytest.mark.parametrize("name", CASES)
def test_and_does_under_autofuse(notebook, name):
    notebook.check_under_autofuse(CASES[name])


@pytest.mark.parametrize("options", ["", "--threads 1"])
def test_float32_sums_do_not_drift(notebook, options):
    # The oracle is the exact sum, since NumPy 2.1's own is 50 short of it.
    notebook.run("w = np.full(20_000_000, 0.3, np.float32)")
    report = notebook.fuse(options, "total = (w * w).sum()")
    assert len(report["kernels"]) == 1
    assert notebook["total"] == pytest.approx(20_000_000 * float(notebook["w"][0] ** 2), rel=1e-6)
