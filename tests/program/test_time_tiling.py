"""Stencil loops that are tiled in time give the bits, and the warnings, of one iteration after another."""

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from fuser_magic.backends.cpu import executable, time_tiling
from fuser_magic.backends.cpu.machine_code import driver
from fuser_magic.backends.cpu.tasks import threaded_copy

STENCILS = {
    "heat": ("u[1:-1, 1:-1] += 0.1 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1])", 1),
    "upwind": ("u[3:, 1:] = u[:-3, 1:] * v[3:, 1:] + u[3:, :-1] * 0.5", 3),
    "downwind": ("u[:-2, :-1] = u[2:, 1:] * 0.5 + u[:-2, :-1] * v[0, 1:]", 2),
    "solid": ("w[1:-1, 1:-1, 1:] = (w[2:, 1:-1, 1:] + w[:-2, :-2, 1:] + w[1:-1, 2:, :-1]) / 3", 1),
    "line": ("s[1:-1] = (s[2:] + s[:-2]) * 0.5", 1),
    "along rows": ("u[:, 1:] = u[:, :-1] * v[:, 1:] + 1", 1),
    "overflowing": ("u[1:-1, 1:] = (u[2:, 1:] + u[:-2, :-1]) * 1e20", 1),
}
UNBOUNDED = {
    "periodic": "u = (np.roll(u, 1, 0) + np.roll(u, -1, 0)) * 0.5",
    "mirrored": "u = u[::-1] * 0.5 + u",
    "one row": "u = u[0] * 0.5 + u",
    "transposed": "u[:40, :40] = u[:40, :40].T * 0.5 + u[:40, :40]",
}


@pytest.fixture
def tilings(monkeypatch, regions_only):
    """Arrays of any size are tiled, and this lists how."""
    seen = []

    def noted(*arguments):
        seen.append(time_tiling.time_tiling(*arguments))
        return seen[-1]

    monkeypatch.setattr(time_tiling, "_FEWEST_BYTES", 0)
    monkeypatch.setattr(executable, "time_tiling", noted)
    return seen


def check(notebook, statement, rows, iterations, threads):
    setup = f"u, v = rng.random(({rows}, 203)), rng.random(({rows}, 203))\n"
    setup += f"w, s = rng.random(({rows}, 13, 21)), rng.random({rows} * 203)"
    cell = f"for t in range({iterations}):\n    {statement}"
    notebook.check({"setup": setup, "cell": cell, "exact": True}, f"--force --threads {threads}")


@pytest.mark.parametrize("name", STENCILS)
def test_a_tiled_stencil_keeps_its_bits(notebook, tilings, name):
    statement, reach = STENCILS[name]

    @settings(max_examples=4, phases=[Phase.generate], deadline=None, derandomize=True, database=None)
    @given(st.integers(100, 300), st.integers(17, 45), st.integers(1, 5), st.integers(2, 16), st.integers(1, 1 << 16))
    def agrees(rows, iterations, threads, depth, bytes_per_call):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(time_tiling, "_DEEPEST", depth)
            patch.setattr(time_tiling, "_BYTES_PER_CALL", bytes_per_call)
            check(notebook, statement, rows, iterations, threads)
        assert tilings[-1].reach == reach
        tilings.clear()

    agrees()


SOLIDS = {
    "heat": ("w[1:-1, 1:-1, 1:-1] += 0.1 * (w[2:, 1:-1, 1:-1] + w[:-2, 1:-1, 1:-1] + w[1:-1, :-2, 2:])", 1, 1),
    "lopsided": ("w[2:, :-3, 1:] = (w[:-2, 3:, 1:] + w[2:, :-3, :-1] + w[1:-1, 1:-2, 1:]) / 3", 2, 3),
    "overflowing": ("w[1:-1, 1:, 1:] = (w[2:, 1:, 1:] + w[:-2, :-1, :-1] + w[1:-1, 1:, 1:]) * 1e20", 1, 1),
}  # fmt: skip


@pytest.mark.parametrize("name", SOLIDS)
def test_large_planes_are_taken_in_strips_with_the_same_bits(notebook, tilings, monkeypatch, name):
    statement, *reach = SOLIDS[name]
    monkeypatch.setattr("fuser_magic.schedule.auto.cpu._LARGE_PLANE", 0)
    monkeypatch.setattr("fuser_magic.program.passes.double_buffering.CACHED_BYTES", 0)

    @settings(max_examples=4, phases=[Phase.generate], deadline=None, derandomize=True, database=None)
    @given(st.integers(70, 90), st.integers(30, 60), st.integers(17, 30), st.integers(1, 3), st.integers(1, 1 << 14))
    def agrees(planes, rows, iterations, threads, bytes_per_strip):
        case = {
            "setup": f"w = rng.random(({planes}, {rows}, 71))",
            "cell": f"for t in range({iterations}):\n    {statement}",
        }
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(time_tiling, "_BYTES_PER_STRIP", bytes_per_strip)
            notebook.check({**case, "exact": True}, f"--force --threads {threads}")
        assert [tilings[-1].reach, tilings[-1].skew] == reach and tilings[-1].strip < tilings[-1].height

    agrees()


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("key", ["1:-1, 2:-3", "3:, :-1", "1:-1:2, 1:", "-2:0:-1, 1:"])
def test_a_back_buffer_has_all_that_the_loop_does_not_write(notebook, regions_only, order, key):
    case = {
        "setup": f"u = rng.random((801, 803)).copy('{order}')",
        "cell": f"for t in range(40):\n    u[{key}] = u[{key}] * 0.5 + u[::-1, ::-1][{key}] * 0.25",
    }
    notebook.check({**case, "exact": True, "kernels": 2}, "--force")


@pytest.mark.parametrize("order", "CF")
def test_a_threaded_copy_is_a_copy(order):
    driver()
    source = np.random.default_rng(0).random((1201, 1103)).copy(order)
    copy = threaded_copy(source, 3)
    assert copy.strides == source.strides and np.array_equal(copy, source) and not np.shares_memory(copy, source)


@pytest.mark.parametrize("name", UNBOUNDED)
def test_a_loop_whose_tasks_reach_anywhere_is_not_tiled(notebook, tilings, name):
    check(notebook, UNBOUNDED[name], 200, 31, 2)
    assert not any(tiling.reach for tiling in tilings)


INTERIOR = "v[1:-1, 1:-1] = (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:]) * 0.3"
EXCHANGES = {
    "two arrays": ("", f"{INTERIOR}; u, v = v, u", True),
    "by way of a third name": ("", f"{INTERIOR}; old = u; u = v; v = old", True),
    "leapfrog": ("", f"{INTERIOR} - v[1:-1, 1:-1]; u, v = v, u", True),
    "overflowing": ("", f"{INTERIOR} * 1e30; u, v = v, u", True),
    "with views kept": ("", f"{INTERIOR}; row, pair = u[3], (u, v); u, v = v, u", False),
    "pointwise": ("", "v[1:] = u[1:] * 0.5 + v[1:] * 0.25; u, v = v, u", False),
    "its own neighbours": ("", "v[1:] = v[:-1] * 0.5 + u[1:]; u, v = v, u", False),
    "both written": ("", f"{INTERIOR}; u[0] = u[0] + 1; u, v = v, u", False),
    "an element of one": ("", f"{INTERIOR} + float(u[5, 5]); u, v = v, u", False),
    "an alias of one": ("z = u", f"{INTERIOR} + z[2:, 2:] * 0.1; u, v = v, u", False),
    "an element of an alias": ("z = u", f"{INTERIOR} + float(z[5, 5]); u, v = v, u", False),
    "overlapping": ("v = u[::-1]", f"{INTERIOR}; u, v = v, u", False),
    "other layouts": ("v = v.copy('F')", f"{INTERIOR}; u, v = v, u", False),
    "read-only": ("u.flags.writeable = False", f"{INTERIOR}; u, v = v, u", False),
    "three in turn": ("z = u + 1", f"{INTERIOR} + z[2:, 2:] * 0.1; u, v, z = v, z, u", False),
}


@pytest.mark.parametrize("iterations", [18, 23])
@pytest.mark.parametrize("name", EXCHANGES)
def test_arrays_that_change_places_end_as_in_python(notebook, tilings, name, iterations):
    more, statement, is_tiled = EXCHANGES[name]
    setup = f"u, v = rng.random((150, 203)), rng.random((150, 203))\nfirst = u\n{more}"
    case = {"setup": setup, "cell": f"for t in range({iterations}):\n    {statement}", "exact": True}
    notebook.check(case | {"raises": "ValueError"} if name == "read-only" else case, "--force --threads 2")
    assert not is_tiled or tilings[-1].reach == 1
