import pytest

pytest.register_assert_rewrite("comparing")


@pytest.fixture(scope="module")
def notebook():
    """One for many tests, since closing a shell is slow once these libraries are loaded."""
    from cells import Notebook

    with Notebook() as opened:
        yield opened
