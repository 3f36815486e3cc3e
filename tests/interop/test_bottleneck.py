"""pandas and xarray hand some reductions to Bottleneck, which has dtypes and warnings of its own."""

import numpy as np
import pytest
import xarray as xr
from comparing import check

import fuser_magic

pytest.importorskip("bottleneck")

SETUP = """
d = xr.DataArray(rng.random((5, 20)), dims=("x", "y"))
r, line, s = d.astype("float32"), d[0].astype("float32"), pd.Series(rng.random(50))
wild = d.copy()
wild.values[:2, 0] = np.inf, -np.inf
"""


@pytest.mark.parametrize(
    "cell",
    [
        "y = r.mean(); z = r.std(); w = r - r.mean()",
        "y = r.max(); z = r.var(...); w = r.mean(['x', 'y']); v = line.mean('y')",
        "y = wild.mean(); z = wild.std()",
        "y = wild.mean(['x', 'y'])",
        "y = s.std(); z = s.min(); w = s.astype('float32') / s.max()",
    ],
)
def test_reductions_have_the_librarys_types_and_warnings(notebook, cell):
    check(notebook, SETUP, cell, exact=False, reason="")


@pytest.mark.parametrize(
    "cell", ["y = d - d.mean()", "y = r - r.mean('x')", "y = wild.mean('x')", "y = wild.sum('x')", "y = s - s.mean()"]
)
def test_the_others_still_fuse(notebook, cell):
    check(notebook, SETUP, cell, exact=False, kernels=3)


def test_numbagg_accumulates_float32_in_float64(notebook):
    pytest.importorskip("numbagg")
    check(notebook, SETUP + "r *= 3e38", "y = r.mean('y'); z = r.std('y')", exact=False, kernels=3)


def test_a_compiled_region_follows_the_option():
    def centred(a):
        return a - a.mean()

    fused, a = fuser_magic.fuse(centred, force=True), xr.DataArray(np.ones((3, 4), np.float32))
    for is_used in False, True, False:
        with xr.set_options(use_bottleneck=is_used, use_numbagg=False):
            assert fused(a).dtype == centred(a).dtype
        assert is_used or not fuser_magic.last_report().to_dict()["unfused"]
