import pytest
from cells import assert_same_run, load_cases

CASES = load_cases("core", "programs", "python")

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.mark.parametrize("options", ["--force", "", "--force --threads 1"])
@pytest.mark.parametrize("name", CASES)
def test_the_cell_means_what_it_meant(notebook, name, options):
    notebook.check(CASES[name], options)


@pytest.mark.parametrize("name", CASES)
def test_and_does_under_autofuse(notebook, name):
    case = CASES[name]
    plain = notebook.observe(case, "")
    notebook.run("%config FuserMagics.quiet = True")
    assert_same_run(plain, notebook.observe(case, "", before="%autofuse on"), case)
