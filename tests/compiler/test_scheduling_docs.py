"""Keeps the output on the two pages true."""

import doctest
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from interpreting import plan
from tracing import Trace, Traced

from fuser_magic.errors import ScheduleError

DOCS = Path(__file__).parents[2] / "docs"
SETUP, *BLOCKS = re.findall(r"```\w+\n(.*?)```", (DOCS / "scheduling.md").read_text(), re.DOTALL)


def test_the_domains_page():
    result = doctest.testfile(str(DOCS / "domains.md"), module_relative=False)
    assert result.attempted and not result.failed


def tensors_after(definition, cell):
    namespace, trace = {"np": np}, Trace()
    exec(SETUP + definition, namespace)
    (name, kept), body = re.match(r"%%fuse --schedule (\w+) -o (\w+)", cell).groups(), cell.partition("\n")[2]
    values = {"np": SimpleNamespace(exp=Traced.exp), **{array: trace.input(namespace[array]) for array in "xb"}}
    exec(body, values)
    for variable, value in values.items():
        if isinstance(value, Traced):
            value.named(variable)
    ((nested, _),) = plan(trace.finish(**{kept: values[kept]}).graph, namespace[name])
    return [f"{t.name} {t.domain.extents} inlined at {nested.inlined_at(t)}" for t in nested.schedule.tensors]


@pytest.mark.parametrize("first", range(0, len(BLOCKS), 3))
def test_the_scheduling_page(first):
    definition, cell, output = BLOCKS[first : first + 3]
    try:
        lines = tensors_after(definition, cell)
    except ScheduleError as error:
        lines = [f"ScheduleError: {error}"]
    assert set(output.splitlines()) <= set(lines)
