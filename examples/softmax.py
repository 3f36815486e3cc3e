"""Runs a softmax cell under `%%fuse --time` in an IPython shell, and prints its report."""

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

SETUP = """\
%load_ext fuser_magic
import numpy as np
x = np.random.default_rng(0).standard_normal((8192, 1024), dtype=np.float32)
"""
SOFTMAX = """\
%%fuse -o y --time
e = np.exp(x - x.max(axis=-1, keepdims=True))
y = e / e.sum(axis=-1, keepdims=True)
"""

shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
for cell in SETUP, SOFTMAX:
    print(cell)
    shell.run_cell(cell).raise_error()
