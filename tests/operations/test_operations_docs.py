import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_table_in_the_docs_is_up_to_date():
    script, page = (
        runpy.run_path(ROOT / "scripts/operations_table.py"),
        (ROOT / "docs/operations.md").read_text("utf-8"),
    )
    assert script["refreshed"](page) == page, "run python scripts/operations_table.py"
    assert "`np.logaddexp`" in page
