"""How work is divided among threads: the tasks of a kernel, and the iterations of a loop."""

import pytest

from fuser_magic.program.passes import interchange

STATE = """
x, y = rng.uniform(0.5, 2, (2, 9001))
rows, square = rng.random((301, 40)), rng.random((90, 90))
small = rng.integers(1, 9, 9001)
"""
INDEPENDENT = {
    "pointwise": "x, y = x + 0.01 * y, y - 0.01 * x",
    "in place": "x += 0.01 * y; y -= 0.01 * x",
    "within rows": "rows = rows / rows.max(axis=1, keepdims=True) + 0.1",
    "from a fixed neighbour": "x = 0.5 * x + y[::-1]",
    "with a result that no iteration reads": "x = x * 0.9; half = x / 2",
    "overflowing": "x = x * 1e20",
    "overflowing in place": "x *= 1e20",
    "dividing integers by zero": "small = 100 // (small - 1) % 7",
}
COUPLED = {
    "reversed": "x = x[::-1] * 0.5 + x",
    "rolled": "x = np.roll(x, 1) * 0.5 + y",
    "transposed": "square = square + 0.5 * square.T",
    "from one element": "x = x * 0.5 + x[4000]",
    "from one row": "rows = rows * 0.5 + rows[150]",
    "from a maximum": "x = x / x.max() + y",
    "shifted in place": "x[1:] = 0.5 * x[:-1] + y[1:]",
    "concatenated": "x = np.concatenate([x[1:], y[:1]]) * 0.5",
}


@pytest.mark.parametrize("iterations", [40, 4001])
@pytest.mark.parametrize("name", [*INDEPENDENT, *COUPLED])
def test_only_independent_tasks_are_interchanged(notebook, monkeypatch, name, iterations):
    answers, ask = set(), interchange._has_independent_tasks

    def spy(*arguments):
        answers.add(answer := ask(*arguments))
        return answer

    monkeypatch.setattr(interchange, "_has_independent_tasks", spy)
    iterations = iterations if name in INDEPENDENT else min(iterations, 41)
    cell = f"for _ in range({iterations}):\n    {(INDEPENDENT | COUPLED)[name]}"
    report = notebook.check({"setup": STATE, "cell": cell, "exact": True, "kernels": 3}, "--force --threads 3")
    assert any(answers) == (name in INDEPENDENT)
    assert report.to_dict()["kernels"][0]["launches"] == iterations


@pytest.mark.parametrize("iterations", [17, 18])
@pytest.mark.parametrize(
    "cell",
    [
        "for i in range(3, 3 + 2 * N, 2):\n    x, y = y + 1, x * 0.5\nelse:\n    print(i)",
        "first = x\nfor i in range(N):\n    x = np.roll(x, 1) + y",
        "for i in range(N):\n    old, half = x, [x[::2]]\n    x = x * 0.5 + 1",
        "for i in range(N):\n    old, half = x.copy(), x[::2]\n    x *= 0.5\nelse:\n    print(i)",
        "for i in range(N):\n    x *= 0.5\n    i = 'rebound'",
        "def f():\n    global i\n    i = -1\n    x[:] = x * 0.5\nfor i in range(N):\n    f()",
        "names = globals()\nfor i in range(N):\n    x += names['i']\ndel names",
        "for j in range(N):\n    for i in range(N):\n        x[1:] = x[:-1] * 0.5 + y[1:]\n    y -= x",
        "box = [0]\nfor box[0] in range(N):\n    x = x * 0.5 + box[0]",
        "for j in range(N):\n    for i in range(N + j):\n        x = x * 0.5 + y\n    y = y - x",
        "def f(x):\n    for i in range(N):\n        x = x * 0.5 + 1\n    return i, x\nout = f(x), f(y)",
    ],
)
def test_a_loop_in_one_call_ends_as_it_would_in_python(notebook, cell, iterations):
    notebook.check({"setup": f"{STATE}N = {iterations}", "cell": cell, "exact": True, "kernels": 3})


@pytest.mark.parametrize(
    "cell",
    [
        "residual = a - b; cost = (residual**2).sum()",
        "a += b; largest = a.max()",
        "by_row = (a * b).sum(axis=1); total = a.sum()",
        "total = a[:, :-1].sum()",
        "total = image.sum(); by_channel = image.sum(axis=0).sum(axis=0)",
        "scaled = a.reshape(-1, 30) * 2; by_column = scaled.sum(axis=0)",
    ],
)
def test_all_the_work_around_a_total_is_divided(notebook, cell):
    setup = "a, b = rng.random((2, 100, 6000)); image = rng.random((300, 400, 3))"
    report = notebook.check({"setup": setup, "cell": cell, "kernels": 2})
    for planned in report.record.launched[0].kernels:
        first, *combining = planned.kernel.phases
        assert first.tasks.value >= 8
        assert len(combining) <= 1
