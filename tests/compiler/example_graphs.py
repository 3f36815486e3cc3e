"""Typical cells as graphs. `build(name)` traces one at a size that suits the interpreter, or at its full size."""

from typing import NamedTuple

import numpy as np
from tracing import Trace

F32 = np.float32


class Example(NamedTuple):
    function: object
    kernels: int  # the most that it may need
    small: tuple
    full: tuple


EXAMPLES = {}


def example(kernels, small, full=None):
    def register(function):
        EXAMPLES[function.__name__] = Example(function, kernels, small, full or small)
        return function

    return register


def build(name, full=False):
    trace, found = Trace(), EXAMPLES[name]
    rng = np.random.default_rng(0)

    def array(*shape, dtype=np.float64):
        return trace.input(rng.uniform(0.1, 1, shape).astype(dtype))

    return trace.finish(**found.function(trace, array, *(found.full if full else found.small)) or {})


def filled(*shape, dtype=np.float64):
    return np.random.default_rng(shape).uniform(0.1, 1, shape).astype(dtype)


# ---- the speed suite


@example(1, (203,), (8_000_000,))
def axpy_chain(t, array, n):
    return {"y": 2.5 * array(n) + array(n) * array(n) - array(n) / 3}


@example(1, (19, 150), (2048, 4096))
def gelu(t, array, rows, columns):
    h = array(rows, columns, dtype=F32) + array(columns, dtype=F32)
    return {"y": 0.5 * h * (1 + (0.7978845608 * (h + 0.044715 * h * h * h)).tanh())}


@example(1, (203,), (2_000_000,))
def haversine(t, array, n):
    lat1, lat2, lon1, lon2 = (array(n) for _ in range(4))
    h = ((lat2 - lat1) / 2).sin().square() + lat1.cos() * lat2.cos() * ((lon2 - lon1) / 2).sin().square()
    return {"km": 12742 * h.sqrt().apply("arcsin")}


@example(1, (203,), (2_000_000,))
def black_scholes(t, array, n):
    spot, strike, years, vol = array(n), array(n), array(n), t.scalar(np.float64(0.25))
    d1 = ((spot / strike).log() + 0.06125 * years) / (vol * years.sqrt())
    d2 = d1 - vol * years.sqrt()
    discounted = strike * (-0.03 * years).exp()
    call = spot * (0.5 + 0.5 * (d1 / 2**0.5).apply("erf")) - discounted * (0.5 + 0.5 * (d2 / 2**0.5).apply("erf"))
    return {"call": call, "put": call - spot + discounted}


@example(1, (19, 150), (8192, 1024))
def softmax(t, array, rows, columns):
    x = array(rows, columns, dtype=F32).named("x")
    e = (x - x.max(-1, keepdims=True)).exp().named("e")
    return {"y": e / e.sum(-1, keepdims=True)}


@example(1, (19, 150), (8192, 768))
def layer_norm(t, array, rows, columns):
    h = array(rows, columns, dtype=F32) + array(rows, columns, dtype=F32)
    scaled = (h - h.mean(-1, keepdims=True)) / (h.var(-1, keepdims=True) + 1e-5).sqrt()
    return {"y": scaled * array(columns, dtype=F32) + array(columns, dtype=F32)}


@example(3, (70, 21), (200_000, 40))
def column_zscore(t, array, rows, columns):
    table = array(rows, columns)
    return {"z": (table - table.mean(0)) / table.var(0).sqrt()}


@example(1, (1203,), (4_000_000,))
def log_likelihood(t, array, n):
    samples, scale = array(n), array(n)
    return {"loglik": (-0.5 * ((samples - t.scalar(np.float64(0.9))) / scale).square() - scale.log()).sum()}


@example(1, (21, 18, 16), (50_000, 32, 16))
def nearest_centroid(t, array, n, k, width):
    return {"nearest": (array(n, 1, width, dtype=F32) - array(1, k, width, dtype=F32)).square().sum(-1).min(1)}


@example(1, (37,), (1500,))
def gravity(t, array, n):
    pos = filled(n, 3)
    delta = t.input(pos[None]) - t.input(pos[:, None])
    r2 = delta.square().sum(-1) + 0.01
    return {"acc": (delta * (array(n) / (r2 * r2.sqrt()))[:, :, None]).sum(1)}


@example(1, (18, 37), (1024, 1024))
def lstm_cell(t, array, rows, width):
    gates = array(rows, 4 * width, dtype=F32) + array(rows, 4 * width, dtype=F32)
    i, f, g, o = (gates[:, k * width : (k + 1) * width] for k in range(4))
    i, f, o = (1 / (1 + (-gate).exp()) for gate in (i, f, o))
    c_next = f * array(rows, width, dtype=F32) + i * g.tanh()
    return {"state": t.concat([o * c_next.tanh(), c_next], 1)}


@example(1, (70,), (2500,))
def symmetrize(t, array, n):
    a = filled(n, n)
    return {"y": 0.5 * (t.input(a) + t.input(a.T)) * array(n, n)}


@example(1, (18, 19), (1440, 2560))
def image_grade(t, array, rows, columns):
    rgb = t.input((filled(rows, columns, 3) * 255).astype(np.uint8)).astype(F32) / 255
    luma = (rgb * array(3, dtype=F32)).sum(-1)[:, :, None]
    return {"graded": (luma + 1.3 * (rgb - luma)).apply("maximum", 0).apply("minimum", 1) * 255}


@example(1, (70, 90), (2400, 2400))
def blur_edges(t, array, height, width):
    image = filled(height, width, dtype=F32)
    rows = ((t.input(image[:-2]) + 2 * t.input(image[1:-1]) + t.input(image[2:])) / 4).named("rows")
    smooth = ((rows[:, :-2] + 2 * rows[:, 1:-1] + rows[:, 2:]) / 4).named("smooth")
    gx, gy = smooth[1:-1, 2:] - smooth[1:-1, :-2], smooth[2:, 1:-1] - smooth[:-2, 1:-1]
    return {"edges": (gx.square() + gy.square()).sqrt()}


@example(2, (23,), (1000,))
def heat_step(t, array, n):
    u = filled(n, n)
    centre, around = (
        t.input(u[1:-1, 1:-1]),
        [t.input(v) for v in (u[2:, 1:-1], u[:-2, 1:-1], u[1:-1, 2:], u[1:-1, :-2])],
    )
    t.write(u[1:-1, 1:-1], centre + 0.2 * (sum(around[1:], around[0]) - 4 * centre))


@example(1, (18, 300), (2000, 2000))
def game_of_life(t, array, height, width):
    board = t.input((filled(height, width) < 0.4).astype(np.uint8))
    rows = board + board.roll(1, 0) + board.roll(-1, 0)
    around = rows + rows.roll(1, 1) + rows.roll(-1, 1) - board
    return {"alive": around.equals(3) | (board.equals(1) & around.equals(2))}


@example(1, (203,), (4_000_000,))
def adam_step(t, array, n):
    arrays, grad = filled(3, n, dtype=F32), array(n, dtype=F32)
    w, m, v = map(t.input, arrays)
    m, v = m * 0.9 + 0.1 * grad, v * 0.999 + 0.001 * grad.square()
    w = w - 1e-3 * (m / t.scalar(F32(0.52))) / ((v / t.scalar(F32(0.007))).sqrt() + 1e-8)
    for target, value in zip(arrays, (w, m, v)):
        t.write(target, value)


@example(1, (203,), (2000,))
def small_ode(t, array, n):
    prey, hunters, dt = array(n), array(n), t.scalar(np.float64(1e-3))
    meetings = prey * hunters
    return {
        "prey": prey + dt * (1.1 * prey - 0.4 * meetings),
        "hunters": hunters + dt * (0.1 * meetings - 0.4 * hunters),
    }


# ---- shapes, layouts and reductions


@example(1, (203,), (70_001,))
def every_name_kept(t, array, n):
    tripled = array(n) * 3
    return {"t": tripled, "u": tripled - 1, "y": tripled * (tripled - 1)}


@example(2, (19, 37), (301, 517))
def own_shapes(t, array, rows, columns):
    scaled = array(rows, 1) * 3
    return {"scaled": scaled, "table": scaled - array(columns)}


@example(1, (19, 75), (401, 503))
def odd_strides(t, array, rows, columns):
    cube = filled(3, rows, columns)
    return {"face": t.input(cube[1, ::-1, ::-2]) * 2 + t.input(cube[2, :, ::2])}


@example(1, ())
def rank_zero(t, array):
    return {"value": array().square() - 1}


@example(1, (70, 37), (2001, 333))
def column_sums(t, array, rows, columns):
    return {"y": array(rows, columns).square().sum(0).sqrt()}


@example(1, (3, 18, 19, 9), (17, 33, 65, 9))
def several_axes(t, array, *shape):
    return {"y": (array(*shape) - 0.5).apply("absolute").max((0, 2), keepdims=True)}


@example(1, (19, 150), (500, 1001))
def sibling_reductions(t, array, rows, columns):
    x = array(rows, columns)
    return {"lo": x.min(1), "hi": x.max(1), "energy": x.square().sum(1)}


@example(2, (1203,), (300_007,))
def share_of_total(t, array, n):
    y = array(n).square()
    return {"y": y, "share": y / y.sum()}


@example(1, (1203,), (500_000,))
def counting(t, array, n):
    x = t.input((filled(n) * 100).astype(np.int8))
    some, every = x.equals(17).reduce("bitwise_or"), (x < 99).reduce("bitwise_and")
    return {"n": (x < 30).astype(np.int64).sum(), "total": x.astype(np.int64).sum(), "some": some, "every": every}


@example(1, (37,), (9001,))
def unit_vectors(t, array, n):
    v = array(n, 3)
    return {"unit": v / v.square().sum(1).sqrt()[:, None]}


@example(1, (19, 37), (900, 301))
def argmin(t, array, rows, columns):
    d = (array(rows, columns) - 0.5).apply("absolute")
    return {"best": t.apply("where", d.equals(d.min(1, keepdims=True)), t.iota(columns), columns).min(1)}


@example(1, (19, 37), (2000, 3000))
def costly_row(t, array, rows, columns):
    return {"y": array(columns).exp().sin() * array(rows, columns)}


# ---- views of computed values, concats and gathers


@example(1, (203,), (300_001,))
def slope(t, array, n):
    y = array(n).square()
    return {"slope": (y[2:] - y[:-2]) / 2}


@example(1, (5003,), (3_000_001,))
def costly_slope(t, array, n):
    y = array(n).exp()
    return {"curvature": y[2:] - 2 * y[1:-1] + y[:-2]}


@example(1, (18, 19), (128, 192))
def pooling(t, array, rows, columns):
    return {"pooled": array(2 * rows, 2 * columns, dtype=F32).square().reshape(rows, 2, columns, 2).max((1, 3)) + 1}


@example(1, (19, 37), (1000, 1001))
def block_sums(t, array, blocks, length):
    return {"y": array(blocks * length).square().reshape(blocks, length).sum(1)}


@example(1, (18, 19, 37), (70, 31, 129))
def work_after_a_concat(t, array, first, second, columns):
    return {"y": t.concat([array(first, columns) + 1, array(second, columns) * 2], 0).square().sum(1)}


@example(1, (18, 150), (200, 301))
def roll_diff_and_pad(t, array, rows, columns):
    u = filled(rows, columns)
    padded = t.concat([t.full((rows, 1), np.float64(0)), t.input(u[:, 1:]) - t.input(u[:, :-1])], 1)
    whole = t.input(u)
    return {"y": whole.roll(1, 0) + whole.roll(-2, 1) + padded}


def _colours(t, x, y):
    return t.concat([(x * y)[:, :, None], (x - y)[:, :, None], t.full((*x.shape, 1), np.float64(1))], 2)


@example(1, (18, 19), (200, 301))
def interleaved(t, array, *shape):
    return {"rgb": _colours(t, array(*shape), array(*shape))}


@example(1, (18, 19), (200, 301))
def allocate_then_fill(t, array, *shape):
    return {"out": _colours(t, array(*shape), array(*shape)) * 255}


@example(1, (37,), (9001,))
def stacked_rows(t, array, n):
    s = filled(3, n)
    x, y, z = map(t.input, s)
    return {"next": t.input(s) + 0.01 * t.concat([v[None] for v in (10 * (y - x), x * (28 - z) - y, x * y - z)], 0)}


@example(1, (23, 37), (1000, 1000))
def new_interior(t, array, *shape):
    old = array(*shape) * 2
    middle = t.concat([old[1:-1, :1], old[2:, 1:-1] + old[:-2, 1:-1], old[1:-1, -1:]], 1)
    return {"new": t.concat([old[:1], middle, old[-1:]], 0)}


@example(1, (203,), (90_001,))
def table_gather(t, array, n):
    return {"y": array(256).gather(t.input((filled(n) * 500).astype(np.int64) - 256)) * 2 + 1}


@example(2, (19, 37), (9001, 300))
def embedding(t, array, n, width):
    return {"y": array(50, width).exp().gather(t.input((filled(n) * 50).astype(np.int64))) + 1}


@example(1, (19, 37), (300, 400))
def grids(t, array, rows, columns):
    x, y = t.iota(columns).astype(np.float64) / columns, t.iota(rows).astype(np.float64)[:, None] / rows
    return {"z": (-(x.square() + y.square())).exp() + 1}


def _draws(t, n):
    """The shape of a generator that jumps ahead: a state for each block of 1024, and two tables for within it."""
    rng = np.random.default_rng(1)
    state, a, c = (t.input(rng.integers(0, 2**64, size, np.uint64)) for size in (-(-n // 1024), 1024, 1024))
    bits = state[:, None].apply("multiply_high", a[None]) + c[None]
    return bits.apply("right_shift", 11).astype(np.float64).reshape(-1)[:n] * 2.0**-53


@example(1, (18_001,), (400_001,))
def count_draws(t, array, n):
    return {"inside": (_draws(t, n) < 0.5).astype(np.int64).sum()}


@example(1, (19, 170), (301, 333))
def noisy_rows(t, array, rows, columns):
    return {"y": _draws(t, rows * columns).reshape(rows, columns) + array(columns)}


# ---- writes


@example(1, (19, 37), (2000, 300))
def centre_in_place(t, array, *shape):
    x = t.input(target := filled(*shape))
    t.write(target, x - x.mean(1, keepdims=True))


@example(1, (203,), (90_001,))
def swap(t, array, n):
    first, second = filled(2, n)
    old_first, old_second = t.input(first), t.input(second)
    t.write(first, old_second)
    t.write(second, old_first * 2)


@example(1, (203,), (90_001,))
def read_before_write(t, array, n):
    current, previous = filled(2, n)
    old = t.input(current)
    t.write(previous, old)
    t.write(current, old * 10)
    return {"half": old / 2}


@example(2, (203,), (300_001,))
def reverse_in_place(t, array, n):
    target = filled(n)
    t.write(target, t.input(target[::-1]) * 2)
