"""Reduces a failing drawn program by greedy deletion, and prints it as a script that fails again."""

import ast
from dataclasses import replace

from cells import Notebook
from drawn_grammar import VARIABLES
from drawn_programs import words
from drawn_runs import call_source, cell_options, compare, function_source


def failure_of(program, shell):
    """The message of the first difference, if there is one."""
    try:
        compare(program, shell)
    except Exception as error:
        return message_of(error)
    return None


def message_of(error):
    return str(error).strip() if isinstance(error, AssertionError) else f"the comparison raised {error!r}"


def reduced(program, fails):
    while smaller := next((other for other in simplifications(program) if is_valid(other) and fails(other)), None):
        program = smaller
    return program


def is_valid(program):
    try:
        compile(function_source(program) if program.form == "function" else program.body, "<reduced>", "exec")
    except SyntaxError:
        return False
    return bool(program.body.strip())


def simplifications(program):
    changes = program.changes
    for place in reversed(range(len(changes))):
        yield replace(program, changes=changes[:place] + changes[place + 1 :])
    for body in shorter_texts(program.body):
        yield replace(program, body=body, parameters=tuple(name for name in program.parameters if name in words(body)))
    for place, change in enumerate(changes):
        for shorter in shorter_texts(change):
            yield replace(program, changes=[*changes[:place], shorter, *changes[place + 1 :]])
    for name in sorted(program.variables.keys() & program.setup().keys()):
        yield replace(program, variables={key: value for key, value in program.variables.items() if key != name})
    if program.drops_temporaries:
        yield replace(program, drops_temporaries=False)


def shorter_texts(text):
    """The text without one statement, or with the body of a compound statement in its place."""
    lines = text.split("\n")
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.stmt):
            before, after = lines[: node.lineno - 1], lines[node.end_lineno :]
            yield "\n".join(before + after)
            if isinstance(node, ast.For | ast.While | ast.If | ast.With | ast.Try):
                inner = lines[node.body[0].lineno - 1 : node.body[-1].end_lineno]
                yield "\n".join(before + [line[4:] for line in inner] + after)


def script(program, seed, message):
    variables = {name: value for name, value in program.variables.items() if name in program.setup()}
    if program.form == "cell":
        heading = f"%%fuse {cell_options(program)}"
    else:
        heading = f"{function_source(program).splitlines()[1]} called as {call_source(program)}"
    first_values = [source for name, source in program.setup().items() if name in VARIABLES]
    comments = [f"Seed {seed}: {message}", "; ".join(first_values), heading]
    return "\n".join(
        [
            *(f"# {line}" for comment in comments for line in comment.splitlines()),
            "from drawn_failures import rerun",
            "from drawn_programs import Program",
            f"body = '''\\\n{program.body}\n'''.rstrip()",
            f"rerun(Program(body, {program.changes}, {variables}, {program.form!r}, {program.parameters}, "
            f"drops_temporaries={program.drops_temporaries}, force={program.force}))",
        ]
    )


def rerun(program):
    """What a printed script calls. Run it with tests and tests/notebook on PYTHONPATH."""
    print(*program.setup().values(), sep="\n")
    with Notebook() as notebook:
        notebook.run("del np, rng")
        compare(program, notebook.shell)
