import numpy as np
import pytest
from comparing import check


@pytest.fixture
def setup(tmp_path):
    return f"""
import tempfile
m = np.memmap(tempfile.TemporaryFile(dir={str(tmp_path)!r}), "float32", "w+", shape=(40, 30))
m[:] = rng.normal(size=m.shape)
x = rng.normal(size=30)
"""


@pytest.mark.parametrize(
    "cell",
    [
        "y = m * 2 + x; same = m",
        "part = m[2:10, ::2]; flipped = m.T; y = np.where(part > 0, part, m[0, 0]); z = np.asarray(m); w = z + 1",
        "y = m.astype('float64') * m.shape[0] + np.clip(m, 0, 1)",
        "alias = m; m *= 2; m += x",
        "m[1:] = m[1:] * 2 + 1",
        "y = np.add(m, 1, out=m)",
        "m[m < 0] = 0",
        "y = m[np.array([3, 1, 2])] * 2",
    ],
)
def test_exact_work_fuses(notebook, setup, cell):
    check(notebook, setup, cell, kernels=2)


def test_reductions_fuse(notebook, setup):
    check(notebook, setup, "y = (m - m.mean(0)) / np.std(m); z = m.sum(); w = np.nanmax(m, 1)", exact=False, kernels=5)


@pytest.mark.parametrize(
    "cell", ["y = m.astype(float); z = m.copy()", "y = np.roll(m, 1); z = m.argmax(0)", "y = m[[1, 2]]; z = m[True]"]
)
def test_what_gives_a_memmap_again_is_left_to_numpy(notebook, setup, cell):
    check(notebook, setup, cell, reason="")


def test_a_loop_over_pieces_has_one_kernel(notebook, setup):
    cell = "y = np.empty(m.shape)\nfor i in range(0, 40, 2):\n    y[i : i + 2] = m[i : i + 2] * 2 + 1"
    assert [kernel["launches"] for kernel in check(notebook, setup, cell)["kernels"]] == [20]


def test_a_read_only_file_is_not_written(notebook, tmp_path):
    np.save(path := tmp_path / "data.npy", np.arange(50.0))
    check(notebook, f"m = np.load({str(path)!r}, mmap_mode='r')", "y = m * 2; m += 1", reason="")
    np.testing.assert_array_equal(np.load(path), np.arange(50.0))


@pytest.mark.parametrize("cell", ["for k in range(40): m[k] = x * k", "for k in range(0, 40, 8): m[k : k + 8] *= 2"])
def test_a_loop_writes_pieces(notebook, setup, cell):
    check(notebook, setup, cell)


@pytest.mark.parametrize("view", ["", "np.asarray"])
@pytest.mark.parametrize(
    "cell",
    ["y = r * 2 + 1; m[:] = 0", "y = r * 2; m += 1; z = r * 2 - y", "m[1:] = r[:-1] * 2 + 1", "m += 1; w *= 2; m -= 3"],
)
def test_maps_of_one_file_share_memory(notebook, tmp_path, cell, view):
    def setup(files):
        saving = "".join(f"np.save({str(tmp_path / name)!r}, np.ones((40, 30)))\n" for name in files)
        maps = (f"{view}(np.load({str(tmp_path / name)!r}, {mode!r}))" for name, mode in zip(files, ("r+", "r", "r+")))
        return f"{saving}m, r, w = {', '.join(maps)}\n"

    for files in ["a.npy", "b.npy", "c.npy"], ["a.npy"] * 3:  # the second reuses the compiled region of the first
        copies = "; m, r, w = map(np.array, (m, r, w))"  # the next setup writes the files again
        assert check(notebook, setup(files), cell + copies, reason="")["kernels"]


def test_a_series_over_a_map_is_left_to_pandas(notebook, setup):
    check(notebook, setup + "s = pd.Series(m[0], copy=False)", "y = s * 2 + 1", reason="")
