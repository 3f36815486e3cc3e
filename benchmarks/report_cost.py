"""Prints what the report costs in a real JupyterLab. It needs Chromium and the `notebooks` extra.

python benchmarks/report_cost.py
"""

import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests" / "display"))

from lab import running_lab
from samples import SETUP, SOFTMAX, THOUSAND_OPERATIONS

TIMER = """
import statistics, time, fuser_magic
from fuser_magic.display.show import show
from IPython.display import clear_output

def report_seconds(cell, repeats):
    seconds = []
    for _ in range(repeats):
        get_ipython().run_cell_magic("fuse", "-q -o y", cell)
        started = time.perf_counter()
        show(fuser_magic.last_report())
        seconds.append(time.perf_counter() - started)
        clear_output()
    return statistics.median(seconds)
"""
CELLS = [
    f"{SETUP}\n{TIMER}",
    f"print('softmax: the report adds %.1f ms' % (1e3 * report_seconds({SOFTMAX!r}, 21)))",
    f"get_ipython().run_cell_magic('fuse', '-q -o y --dry-run', {THOUSAND_OPERATIONS!r})",
    "show(fuser_magic.last_report())",
]

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, running_lab(folder) as lab:
        notebook = lab.open("costs", CELLS)
        notebook.run(0)
        print(notebook.run(1).locator(".jp-OutputArea").inner_text().strip())
        notebook.run(2)
        started = time.perf_counter()
        notebook.report(3).locator(".node", has_text="1,000 operations").wait_for()
        print(f"1,000 operations: the graph is on the page after {time.perf_counter() - started:.2f} s")
