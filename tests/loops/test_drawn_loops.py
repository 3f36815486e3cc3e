"""Drawn loops give plain Python's bits, types, aliases, output, errors and warnings.

Each program has a seed of its own, counted up from FUSER_MAGIC_SEED. For a long run, which prints failures as it goes:

    FUSER_MAGIC_SEED=1000000 FUSER_MAGIC_EXAMPLES=10000 pytest -s tests/loops/test_drawn_loops.py
"""

import os

from loop_grammar import draw_program
from loop_runs import compare, reduced

EXAMPLES = int(os.environ.get("FUSER_MAGIC_EXAMPLES", 100))
FIRST_SEED = int(os.environ.get("FUSER_MAGIC_SEED", 0))
ENOUGH_TO_COUNT, MANY_ITERATIONS = 100, 10


def failure_of(program, notebook):
    try:
        compare(program, notebook)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def test_drawn_loops_agree_with_plain_python(notebook):
    failed, compiled, stayed = [], 0, 0
    for seed in range(FIRST_SEED, FIRST_SEED + EXAMPLES):
        program = draw_program(seed)
        try:
            loops = compare(program, notebook)
        except Exception as error:
            failed.append(seed)
            smallest = reduced(program, lambda smaller: failure_of(smaller, notebook))
            message = failure_of(smallest, notebook) or error
            print(f"\n# seed {seed}: {message}", smallest.setup, smallest.loop, smallest.change, sep="\n", flush=True)
        else:
            compiled += any(loop["iterations"] >= MANY_ITERATIONS for loop in loops)
            stayed += any(loop["iterations"] - exits_of(loop) >= MANY_ITERATIONS for loop in loops)
    print(f"\n# {EXAMPLES} programs: {compiled} ran many iterations natively, and {stayed} many with no exit")
    assert not failed, f"{len(failed)} of {EXAMPLES} programs differ from plain Python, and are printed: {failed[:20]}"
    if EXAMPLES >= ENOUGH_TO_COUNT:
        assert compiled > 0.6 * EXAMPLES
        assert stayed > 0.5 * EXAMPLES


def exits_of(loop):
    return sum(each["count"] for each in loop["exits"])
