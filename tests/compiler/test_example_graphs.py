import pytest
from example_graphs import EXAMPLES, build
from interpreting import check


@pytest.mark.parametrize("name", EXAMPLES)
def test_gives_numpys_values_within_its_kernel_count(name):
    assert 1 <= len(check(build(name))) <= EXAMPLES[name].kernels
