import doctest
from pathlib import Path


def test_the_output_on_the_domains_page_is_true():
    result = doctest.testfile(str(Path(__file__).parents[2] / "docs" / "domains.md"), module_relative=False)
    assert result.attempted and not result.failed
