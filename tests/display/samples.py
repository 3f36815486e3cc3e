"""Cells that several of the display tests run."""

SETUP = "%load_ext fuser_magic\nimport numpy as np\nx = np.random.default_rng(0).random((512, 1024), dtype=np.float32)"
SOFTMAX = "e = np.exp(x - x.max(axis=-1, keepdims=True))\ny = e / e.sum(axis=-1, keepdims=True)"
SPLIT = "t = x * 2\nz = t / t.sum()\nq = np.sort(z)\nw = q + 1"

LOOP = "s = 0.0\nfor i in range(1000):\n    s += i / 3\n    if i % 400 == 399:\n        print(end='')"

AWKWARD_NAME = r"""d['<b id="oops">\\N{|}]&amp; é中$x$']"""
AWKWARD_SETUP = f"d = {{}}\n{AWKWARD_NAME} = x"
AWKWARD = f"größe = {AWKWARD_NAME} * 2\nπ = größe + np.exp(größe)"

THOUSAND_OPERATIONS = "y = x\n" + "".join(f"y = y * 0.{n} + x\n" for n in range(500, 1000))
