"""Programs with classes, descriptors, closures, exceptions and generators: run, change the environment, run again.

Each program has a seed of its own, counted up from FUSER_MAGIC_SEED. For a long run, which prints failures as it goes:

    FUSER_MAGIC_SEED=1000000 FUSER_MAGIC_EXAMPLES=10000 pytest -s tests/notebook/test_drawn_programs.py -k agree
"""

import gc
import os
import time
from collections import Counter

import pytest
from drawn_failures import failure_of, message_of, reduced, script
from drawn_programs import Program, draw_program
from drawn_runs import compare

EXAMPLES = int(os.environ.get("FUSER_MAGIC_EXAMPLES", 500))
FIRST_SEED = int(os.environ.get("FUSER_MAGIC_SEED", 0))
ENOUGH_TO_COUNT = 200


@pytest.fixture
def shell(notebook):
    """The collector runs only between programs, so that the time at which a generator is closed is repeatable."""
    notebook.run("del np, rng")
    gc.disable()
    yield notebook.shell
    gc.enable()


def described_failure(seed, message, shell):
    program = draw_program(seed)
    if unfair := failure_of(program, None):
        return script(program, seed, f"the grammar is at fault, as plain Python differs from itself: {unfair}")
    smallest = reduced(program, lambda smaller: failure_of(smaller, shell))
    return script(smallest, seed, failure_of(smallest, shell) or f"only after the earlier programs: {message}")


def test_drawn_programs_agree_with_plain_python(shell):
    counts, failed, seconds = Counter(), [], 0.0
    for done, seed in enumerate(range(FIRST_SEED, FIRST_SEED + EXAMPLES), 1):
        started, message = time.perf_counter(), None
        try:
            outcome = compare(draw_program(seed), shell)
            counts.update(name for name, holds in vars(outcome).items() if holds)
        except Exception as error:
            message = message_of(error)
        if done % 20 == 0:
            gc.collect(2 if done % 500 == 0 else 0)
        seconds += time.perf_counter() - started
        if message is not None:
            failed.append(seed)
            print(f"\n{described_failure(seed, message, shell)}", flush=True)
        if done % 1000 == 0 or done == EXAMPLES:
            print(f"\n# {done} programs, {len(failed)} failed, {1000 * seconds / done:.0f} ms each: {dict(counts)}")
    assert not failed, f"{len(failed)} of {EXAMPLES} programs differ from plain Python, and are printed: {failed[:20]}"
    if EXAMPLES >= ENOUGH_TO_COUNT:
        assert counts["launches"] > 0.75 * EXAMPLES
        assert counts["reuses"] > 0.35 * EXAMPLES


def test_plain_python_repeats_itself_and_seldom_raises():
    outcomes = [compare(draw_program(seed)) for seed in range(FIRST_SEED, FIRST_SEED + max(EXAMPLES, ENOUGH_TO_COUNT))]
    assert 0.02 < sum(outcome.raises for outcome in outcomes) / len(outcomes) < 0.2
    assert 0.05 < sum(outcome.raises_later for outcome in outcomes) / len(outcomes) < 0.35


def test_a_program_is_reduced_to_the_statements_that_matter():
    program = Program("t = a * k\nfor i in range(2):\n    k = 1\n    b += a", ["k = 3.0\nb = a", "a = b"], {"k": "3"})
    smallest = reduced(program, lambda smaller: "b += a" in smaller.body and "b = a" in "".join(smaller.changes))
    assert (smallest.body, smallest.changes) == ("b += a", ["b = a"])
