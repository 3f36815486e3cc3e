"""Draws a program from the grammar: its variables' first values, a body, and the changes between its runs."""

import random
import re
from dataclasses import dataclass, field

from drawn_definitions import DEFINITIONS
from drawn_grammar import (
    CHANGES,
    FUSING_GRAMMAR,
    FUSING_VARIABLES,
    GRAMMAR,
    REALIASINGS,
    SHARED_HOLDERS,
    TEMPORARIES,
    VARIABLES,
)


@dataclass(frozen=True)
class Program:
    body: str
    changes: list  # one comes before each run after the first
    variables: dict = field(default_factory=dict)  # those that do not have their first value
    form: str = "cell"  # or "function", whose body ends by returning
    parameters: tuple = ()  # of the function; its other variables are global
    drops_temporaries: bool = False  # by `-o`
    force: bool = True

    def setup(self):
        """The source of each definition and variable that the program needs."""
        sources = DEFINITIONS | {name: f"{name} = {self.value_of(name)}" for name in VARIABLES}
        needed = reachable("\n".join([self.body, *self.changes, *self.parameters]), sources)
        return {name: source for name, source in sources.items() if name in needed}

    def value_of(self, name):
        return self.variables.get(name) or VARIABLES[name][0].replace("{data}", "data(7)")


def words(text):
    return set(re.findall(r"(?<![.\w])\w+", text))


def reachable(text, sources):
    found, fresh = set(), words(text)
    while fresh:
        found |= fresh
        fresh = words(" ".join(sources.get(name, "") for name in fresh)) - found
    return found


def indented(lines):
    return [f"    {line}" for line in lines]


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.form = self.random.choice(["cell", "function"])
        self.all_fuses = self.chance(0.5)
        self.grammar = GRAMMAR | FUSING_GRAMMAR if self.all_fuses else GRAMMAR
        self.variables = VARIABLES | FUSING_VARIABLES if self.all_fuses else VARIABLES
        self.temporaries = []  # those that are certainly bound at this point
        self.assigned = []  # those that the statement being drawn binds
        self.places = []
        self.separation = None  # undoes the last realiasing, since a region compiled for shared memory is guarded too
        self.loops = 0

    def chance(self, probability):
        return self.random.random() < probability

    def expand(self, form):
        return re.sub(r"\{(\w+)\}", lambda match: self.draw(match[1]), form)

    def draw(self, symbol):
        choose = self.random.choice
        match symbol:
            case "new":
                self.assigned.append(choose(TEMPORARIES))
                return self.assigned[-1]
            case "is_same_object":
                return " is ".join(self.assigned[-2:])
            case "temporary":
                return choose(self.temporaries) if self.temporaries else self.draw("place")
            case "local":
                return choose([*self.temporaries * 3, "a"])
            case "place" if self.places and self.chance(0.35):  # hazards need one place to be used twice
                return choose(self.places)
            case "place":
                self.places.append(self.expand(choose(self.grammar[symbol])))
                return self.places[-1]
            case "counter":
                return "i" if self.loops else "k"
            case "deletion":
                return f"del {self.temporaries.pop()}" if self.temporaries and not self.loops else "pass"
            case "list_locals":
                return "list_locals()" if self.form == "function" else "pass"
        return self.expand(choose(self.grammar[symbol]))

    def simple(self, symbol):
        self.assigned = []
        lines = self.draw(symbol).split("\n")
        self.temporaries += [name for name in dict.fromkeys(self.assigned) if name not in self.temporaries]
        return lines

    def block(self, computations, actions, depth):
        symbols = ["computation"] * computations + ["action"] * actions
        self.random.shuffle(symbols)
        return [line for symbol in symbols for line in self.statement(symbol, depth)]

    def statement(self, symbol, depth):
        if depth and symbol == "computation" and self.chance(0.35):
            compounds = [self.loop] * 3 + [self.branch, self.attempt, self.attempt, self.managed, self.while_loop]
            return self.random.choice([self.loop] * 3 + [self.branch] if self.all_fuses else compounds)(depth - 1)
        return self.simple(symbol)

    def suite(self, head, draw_lines):
        """What a suite binds may be unbound after it, since it may be skipped or cut short."""
        before = list(self.temporaries)
        lines = [*head, *indented(draw_lines())]
        self.temporaries = [name for name in before if name in self.temporaries]
        return lines

    def inner(self, depth):
        return self.block(1, self.chance(0.4), depth)

    def loop(self, depth):
        def body():
            head = self.simple("long_loop" if not self.loops and self.chance(0.55) else "short_loop")
            self.loops += 1
            lines = self.inner(depth)
            if self.chance(0.15):
                lines += [f"if {self.draw('test')}:", self.random.choice(["    break", "    continue"])]
            self.loops -= 1
            return [*head, *indented(lines)]

        lines = [line[4:] for line in self.suite([], body)]
        return lines + (self.suite(["else:"], lambda: self.simple("action")) if self.chance(0.1) else [])

    def while_loop(self, depth):
        if self.loops:
            return self.branch(depth)
        self.loops += 1
        lines = self.suite(["i = 0", f"while (i := i + 1) < 3 and ({self.draw('test')}):"], lambda: self.inner(0))
        self.loops -= 1
        return lines

    def branch(self, depth):
        lines = self.suite([f"if {self.draw('test')}:"], lambda: self.inner(depth))
        return lines + (self.suite(["else:"], lambda: self.inner(0)) if self.chance(0.5) else [])

    def risky(self, depth):
        lines = self.inner(depth)
        if self.chance(0.7):
            lines += self.simple("mistake") + (self.simple("action") if self.chance(0.5) else [])
        return lines

    def attempt(self, depth):
        lines = self.suite(["try:"], lambda: self.risky(depth))
        note = "log.append((type(error).__name__, str(error), error.__traceback__.tb_lineno))"
        lines += self.suite(["except Exception as error:"], lambda: [note, *self.block(0, self.chance(0.3), 0)])
        for clause in "else:", "finally:":
            if self.chance(0.25):
                lines += self.suite([clause], lambda: self.simple(self.random.choice(["action", "computation"])))
        return lines

    def managed(self, depth):
        if self.chance(0.5):
            return self.suite([f"with {self.draw('catcher')}:"], lambda: self.risky(depth))
        return self.suite([f"with {self.draw('context')}:"], lambda: self.inner(depth))

    def body(self):
        """Some are straight-line code, since only a function that is one region takes the warmest path."""
        if self.chance(0.3):
            lines = self.block(1 + self.all_fuses, self.chance(0.4), 0)
        else:
            lines = self.block(self.random.choice([1, 2, 2]), self.random.choice([0, 1, 1, 2, 3]), 2)
        if self.chance(0.04):
            lines += self.simple("mistake") + self.simple("action")
        results = ", ".join(self.temporaries) or self.draw("array")
        if self.form == "function":
            lines.append(f"return {self.draw('value') if self.chance(0.3) else results}")
        elif self.chance(0.4):
            lines.append(results)
        return "\n".join(lines)

    def change(self, program):
        if self.separation and self.chance(0.6):
            return self.separation
        lines = [self.realiasing(program) or self.alteration(program) for _ in range(self.random.choice([1, 1, 2]))]
        if self.chance(0.7):  # on the old data, a stale result would often be right by luck
            lines[:0] = [f"{place}[...] = data({14 + n})" for n, place in enumerate(sorted(set(self.places))[:8])]
        if "k" in program.parameters and self.chance(0.1):
            lines.append("work.__defaults__ = (5.0,)")
        return "\n".join(lines)

    def realiasing(self, program):
        holders = [lines for pair, lines in SHARED_HOLDERS.items() if words(program.body).issuperset(pair)]
        if holders and self.chance(0.3):
            return self.random.choice(self.random.choice(holders))
        if len(places := sorted(set(self.places))) > 1 and self.chance(0.25):
            pair = self.random.sample(places, 2)
            self.separation = f"{pair[0]} = data(13)"
            return self.random.choice(REALIASINGS).format(*pair)
        return None

    def alteration(self, program):
        direct = words(program.body)
        names = [name for name in sorted(direct | program.setup().keys()) if name in CHANGES or name in VARIABLES]
        weights = [(3 if name in ("o", "f", "g", "flag") else 1) * (3 if name in direct else 1) for name in names]
        (name,) = self.random.choices(names or ["a"], weights or [1])
        values = (self.variables if self.chance(0.5) else VARIABLES).get(name, [])
        if name in CHANGES and (len(set(values)) < 2 or self.chance(0.65)):
            return self.random.choice(CHANGES[name])
        return f"{name} = {self.expand(self.random.choice(values))}"

    def program(self):
        body = self.body()
        is_cell = self.form == "cell"
        variables = {name: self.expand(self.random.choice(values)) for name, values in self.variables.items()}
        if self.all_fuses and self.chance(0.6):  # guards on types then pass when `p` becomes `o`
            variables["p"] = variables["o"]
        parameters = () if is_cell else tuple(name for name in VARIABLES if name in words(body) and self.chance(0.6))
        drops, force = is_cell and self.chance(0.3), self.chance(0.9 if is_cell else 0.98)
        program = Program(body, [], variables, self.form, parameters, drops, force)
        program.changes.extend(self.change(program) for _ in range(self.random.choice([1, 2])))
        return program


def draw_program(seed):
    return Writer(seed).program()
