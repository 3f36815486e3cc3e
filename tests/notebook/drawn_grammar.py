"""The grammar of drawn programs: the variables' values, the statements, and the changes that come between runs.

The array expressions are few and short, so that most kernels come from the cache: the variety is in the Python around
them. All the arithmetic is exact under the promise. In a form, `{array}` and the like are drawn anew each time.
"""

import re


def forms(text):
    """Forms are separated by ` | ` or a new line. `3: form` is three times as likely, and `\\n` breaks a line."""
    parts = [re.fullmatch(r"(?:(\d+): )?(.*)", part.strip()) for part in re.split(r" \| |\n", text.strip())]
    return [part[2].replace("\\n", "\n") for part in parts for _ in range(int(part[1] or 1))]


MODELS = forms("""
    5: Plain({data}) | Child({data}) | Slotted({data}) | 2: Shared({data}) | Heir({data}) | Abstract() | Abstract
    Governed({data}) | Governed | Point({data}, 2.0) | Record({data}) | 2: Managed({data}) | Overridden({data})
    Cached({data}) | 2: warmed(Cached({data})) | Described({data}) | Lazy({data}) | 2: Fallback({data})
    Forwarding(Plain({data})) | LoggedReads({data}) | Audited({data}) | Disguised({data}) | Opinionated({data})
    Bunch({data}) | module_of({data}) | 2: types.SimpleNamespace(x={data}, w=2.0, apply=double)
""")
FUNCTIONS = forms("""
    double | identity | 2: scaled | shifted | by_global | noisy | bump | rebind | retune | remember | picky | careful
    repeated | logged(double) | accumulator({data}) | 2: multiplier(2.0) | counter() | Functor() | lambda v: v + b
    functools.partial(scaled, by=3.0) | functools.partial(np.add, b) | o.apply | Plain({data}).apply | np.negative | abs
""")
# Each variable's values. They are bound in this order, and a reduced program prefers the first value.
VARIABLES = {
    "a": forms("data(1)"),
    "b": forms("12: data(2) | a | a[:] | a[::-1]"),
    "c": forms("8: data(3) | b"),
    "short": forms("np.ones(3)"),
    "m": forms("data(4, (3, 18))"),
    "k": forms("8: 2.0 | 0.5 | 3 | np.float64(2) | -0.0 | Gain(2.0)"),
    "n": forms("5: 1 | 0 | -1 | np.int64(2) | Position()"),
    "flag": forms("2: True | 2: False | None | [] | 0.0 | 2: Truth()"),
    "places": forms("np.arange(18) % 5"),
    "e": forms("data(5) | 2: Convertible() | 2: Reflected() | data(5).view(Intercepting) | list(data(5)) | 2.0"),
    "o": MODELS,
    "p": MODELS + ["o"] * 12,
    "table": forms("""
        5: dict(x={data}, w=2.0) | LoggedDict(x={data}, w=2.0) | Defaulting(x={data})
        getattr(o, "__dict__", dict(x=a, w=2.0))
        collections.OrderedDict(x={data}, w=2.0) | collections.ChainMap(dict(x={data}), dict(w=2.0))
    """),
    "table2": forms("dict(x={data}, w=0.5) | table"),
    "items": forms("5: [{data}, {data}] | LoggedList([{data}, b]) | collections.deque([{data}, b]) | ({data}, b)"),
    "kept": forms("4: [] | LoggedList() | collections.deque(maxlen=2)"),
    "weights": forms("2: (2.0, 0.5) | 2: [2.0, 0.5] | range(2) | [] | Series() | Countdown() | LoggedList([2.0])"),
    "stream": forms("2: feed() | iter([a, b] * 200)"),
    "f": FUNCTIONS,
    "g": FUNCTIONS + ["f"] * 4,
    "rng": forms("np.random.default_rng(1) | np.random.Generator(np.random.MT19937(1))"),
    "same_rng": forms("rng | np.random.Generator(rng.bit_generator) | np.random.default_rng(1)"),
}
TEMPORARIES = "t", "u"  # arrays that are assigned before they are read, which `-o` may drop

GRAMMAR = {
    "data": forms("2: data(7) | 2: data(8) | 2: data(9) | 2: data(10) | a | b"),
    "model": forms("3: o | p"),
    "function": forms("3: f | g | 2: {model}.apply"),
    "name": forms("3: a | 2: b | c"),
    "mapping": forms("3: table | table2"),
    "place": forms('5: {name} | 4: {model}.x | {mapping}["x"] | items[0] | items[1]'),
    "array": forms("14: {place} | 5: {temporary} | m[n] | items[n]"),
    "operand": forms("""
        24: {array} | 4: {function}({array}) | ({array} if {test} else {array}) | next(stream) | abs({array})
        getattr({model}, "x")
    """),
    "number": forms("""
        10: k | 12: {model}.w | 2: {mapping}["w"] | 2: 2.0 | 3: {counter} | (k if {test} else 2.0) | len(kept)
        Spy()["{local}"] | getattr({model}, "w", 2.0) | (flag and k or 2.0) | first({name}) | {name}.flat[0]
    """),
    "value": forms("""
        16: {operand} * {number} | 6: {operand} + {operand} | 3: {function}({array}) | {array} + e
        {array} * {number} + {operand} | {rare_value}
    """),
    "rare_value": forms("""
        {array} + rng.random(18) | {array} + same_rng.random(18) | {array} * rng.integers(3) | {array}[places]
        sum([{array} * j for j in weights], a) | sum((f(j) for j in items), a) | [j * k for j in items][n]
        {array}.copy() | {array} * ({array} > 0).sum() | (lambda v: v * {number})({array}) | {array} * {name}[n]
        scaled(*[{array}], **dict(by={number})) | np.multiply({array}, {number}) | [f(a) for _ in range(20)][-1]
    """),
    "test": forms("""
        6: flag | not flag | 2: k > 1 | {model}.w > 1 | {array} is {array} | o is p | table is table2 | flag is None
        isinstance({model}, Plain) | hasattr({model}, "w") | "w" in table | len(kept) < 2 | ({array} > 9).any()
        type({model}) is Plain | kept | n == 1 | flag and k > 1 | k < 1 or flag or kept
        0 < k < {model}.w
    """),
    "computation": forms("""
        8: {new} = {value} | 6: {place} = {value} | 4: {place} += {operand} | 3: {place} *= {number}
        {array}[...] = {value} | np.multiply({array}, {number}, out={array}) | kept.append({value})
        {place}, {place} = {array}, {value} | m[n] += {array} | {name} = {model}.x = {value} | {function}({value})
        ({new} := {value})
    """),
    "action": forms("""
        3: {new} = {array} | 3: {place} = {array} | {new} = {array}[:] | {new} = m[n] | a, b = b, a | 3: k = k + 1
        3: {model}.w = {number} | {model}.w += 1 | {mapping}["w"] = {number} | type({model}).w = 3.0 | p = o
        o, p = p, o | table2 = table | f = g | n = 0 | flag = not flag | kept.append({array}) | {array}[1] = {number}
        2: {function}({array}) | 2: log.append(first({array})) | print(first({array})) | 3: peek("{local}")
        2: log.append({array} is {array}) | log.append(first(eval("{local}"))) | {deletion} | {definition}
        log.append(first(locals().get("{local}"))) | items.reverse() | items[0], items[1] = items[1], items[0]
        setattr({model}, "w", 3.0) | globals()["k"] = 3.0 | {new}, {new} = m[n], m[n]\\nlog.append({is_same_object})
        kept.append([j * {number} for j in items]) | kept.append(lambda: {name}) | kept += [{array}]
        {new}, *rest = items | log.append(rng.random()) | Plain.step({model}) | {list_locals}
    """),
    "definition": forms("""
        def f(v):\\n    return v * {number} | def f(v, by={number}):\\n    return v * by | f = lambda v: v + {name}
        def g(v):\\n    v += {name}\\n    return v | f = multiplier({number}) | f = {model}.apply
        class Local:\\n    x, w = {array}, {number}\\n    apply = staticmethod(double)\\np = Local()
        o = Plain({array}, {number})
    """),
    "mistake": forms("""
        {new} = {array} + short | {place} += short | {new} = {array}[places + 99] | {new} = m[7] * k | items[7]
        {new} = {array} * {model}.missing | {new} = {array} * {mapping}["missing"] | {new} = {array} * undefined
        raise Failure(first({array})) | assert {test}, first(a) | {new} = picky({array}) | k = 1 / (k - k)
        {new} = scaled({array}, 1, 2) | {new}, {new} = {array} * k, | places += {array}
        with np.errstate(all="raise"):\\n    {new} = {array} / 0.0
    """),
    "short_loop": forms("""
        3: for i in range(2): | 3: for i in weights: | 2: for i in ticks(2): | for i, {new} in enumerate(items):
        for i, {new} in zip(weights, items): | for i in (j * k for j in weights):
    """),
    "long_loop": forms("6: for i in range(20): | 2: for i in range(21): | for i in ticks(18):"),
    "context": forms("Scope(False) | Scope(True) | swapped() | np.errstate(all='ignore')"),
    "catcher": forms("Scope(True) | contextlib.suppress(Exception)"),
}

# Half of the programs start from forms that all fuse. They compile to one region, a native loop or the warm path of
# `@fuse`, and the change then tests its guards. In the others, user code breaks the graph every few steps.
FUSING_MODELS = forms("""
    3: Plain({data}) | Slotted({data}) | Shared({data}) | Heir({data}) | Record({data}) | warmed(Cached({data}))
    Fallback({data}) | Bunch({data}) | module_of({data}) | types.SimpleNamespace(x={data}, w=2.0, apply=double)
""")
FUSING_FUNCTIONS = forms("""
    2: double | 2: scaled | shifted | by_global | bump | rebind | retune | multiplier(2.0) | accumulator({data})
    lambda v: v + b | o.apply | np.negative
""")
FUSING_VARIABLES = {
    **{"o": FUSING_MODELS, "p": FUSING_MODELS, "f": FUSING_FUNCTIONS, "g": FUSING_FUNCTIONS},
    **{name: VARIABLES[name][:1] for name in ("k", "n", "table", "items", "kept")},
    "flag": ["True", "False"],
    "weights": ["(2.0, 0.5)", "[2.0, 0.5]"],
}
FUSING_GRAMMAR = {
    "model": forms("o | p"),
    "mapping": forms("table | table2"),
    "array": forms("14: {place} | 5: {temporary} | m[n]"),
    "operand": forms("12: {array} | 3: {function}({array}) | ({array} if flag else {array}) | abs({array})"),
    "number": forms('4: k | 5: {model}.w | {mapping}["w"] | len(weights)'),
    "value": forms("5: {operand} * {number} | 3: {operand} + {operand} | {function}({array})"),
    "test": forms("2: flag | k > 1 | {model}.w > 1 | flag is None"),
    "computation": forms("""
        3: {new} = {value} | 4: {place} = {value} | 3: {place} += {operand} | 2: {place} *= {number}
        {place}, {place} = {array}, {value} | {array}[...] = {value}
    """),
    "action": forms("""
        2: {place} = {array} | k = k + 1 | 3: {model}.w = {number} | {mapping}["w"] = {number} | {new} = m[n]
        {new} = {array} | a, b = b, a | {deletion} | 2: {model}.w += 1
    """),
    "short_loop": forms("for i in range(2): | for i in weights: | for i, {new} in enumerate(items):"),
    "long_loop": forms("for i in range(20): | for i in range(21):"),
}

# These make two places that the body uses share memory, or two holders one object.
REALIASINGS = forms("""
    3: {0} = {1} | {0} = {1}[:] | 2: {0} = {1}[::-1] | 2: whole = data(11, 19)\\n{0}, {1} = whole[1:], whole[:-1]
""")
SHARED_HOLDERS = {
    ("o", "p"): forms("3: p = o | p.__dict__ = o.__dict__ | p = type(o)"),
    ("table", "table2"): forms("table2 = table"),
    ("o", "table"): forms("table = vars(o)"),
}

# Besides these, any variable may get another of its values. A change is drawn only if the program uses what it alters.
CHANGES = {
    "a": """
        3: a = data(11) | a[...] = data(12) | a = a.astype("f4") | a = data(11).astype(int) | a = data(11, (2, 18))
        a = data(11, 36)[::2] | a = frozen(data(11)) | a, b = data(11, 19)[1:], data(11, 19)[:-1] | a = np.ones(1)
        whole = data(11, 19)\\na, b = whole[1:], whole[:-1] | a, b, c = data(1, 20), data(2, 20), data(3, 20)
        a = np.ma.masked_less(data(11), 0) | a = m[1] | 2: a, b = b, a
    """,
    "b": "3: b = a | b = a[:] | b = a[::-1] | b = data(12) | b = b.astype('f4')",
    "c": "c = a | del c",
    "m": "m = data(5, (4, 18)) | m = np.asfortranarray(m) | m = [a, b, a]",
    "k": "3: k = 3.0 | k = np.float32(2) | k = True | k = data(6) | k = 2j | del k",
    "flag": "flag = not flag",
    "n": "n = 2 | n = 7 | n = True",
    "places": "places[3] = 99 | places = places[::-1]",
    "o": """
        2: o.w = 3.0 | 4: del o.w | o.x = a | o.x = data(11) | del o.x | o.apply = noisy | o.apply = identity
        2: vars(o)["w"] = 5.0 | 2: type(o).w = 5.0 | del type(o).w | type(o).apply = lambda self, v: v + b
        type(o).w = property(lambda self: first(a), lambda self, value: log.append("set w")) | type(o).w = Computed()
        type(o).x = Stored()\\ntype(o).x.name = "x" | type(o).__getattribute__ = LoggedReads.__getattribute__
        type(o).__setattr__ = Audited.__setattr__ | type(o).__getattr__ = Fallback.__getattr__\\ndel o.w
        o.__class__ = Audited | o.__class__ = Described | o.__dict__ = dict(x=b, w=5.0) | o = type(o)(data(11))
    """,
    "p": "3: p = o | p.__dict__ = o.__dict__ | p.x = o.x | del p.w | p.w = 5.0 | p = type(o)",
    "table": 'table["w"] = 3.0 | table["x"] = a | del table["w"] | table = vars(o) | table = dict(table)',
    "table2": "table2 = table | table2 = dict(table)",
    "items": "items[1] = items[0] | items.append(a) | items.reverse() | items[0] = a | items = [a, a]",
    "kept": "kept.clear() | kept = log",
    "weights": "weights += type(weights)([3.0]) | weights = [3.0, 2.0, 0.5] | weights = iter([2.0, 3.0])",
    "rng": "rng.random() | rng.random(dtype='f4') | rng.bit_generator.advance(5)",
    "f": """
        2: f.__code__ = (lambda v, by=0: v + b).__code__ | f.__defaults__ = (3.0,) | f = logged(f)
        f.__closure__[0].cell_contents = 3.0 | f.keywords["by"] = 0.5
    """,
    "g": "g.__code__ = (lambda v, by=0: v + b).__code__ | g.__defaults__ = (3.0,) | g = f",
    "double": "double.__code__ = noisy.__code__ | double = identity",
    "scaled": "2: scaled.__defaults__ = (3.0,) | scaled.__defaults__ = None",
    "shifted": '2: shifted.__kwdefaults__["by"] = 3.0 | shifted.__kwdefaults__ = dict(by=b)',
    "Plain": "Plain.apply = lambda self, v: v + self.x | Plain.apply.__code__ = (lambda self, v: v).__code__",
    "Shared": "Shared.w = 3.0 | o.w = 5.0",
    "Cached": "del o.w | o = Cached(a) | p = Cached(o.x)",
    "Fallback": "del o.w | del o.x | del p.w",
    "Lazy": "o.w = 3.0 | del o.w",
    "module_of": "del o.w",
    "Heir": "Heir.w = 5.0 | Heir.__bases__ = (Lazy,)",
    "Managed": "Managed.w = property(lambda self: 5.0) | Managed.w.fget.__code__ = (lambda self: k).__code__",
    "Functor": "Functor.__call__ = lambda self, v: v",
    "abs": "2: abs = noisy | abs = np.negative",
    "range": "range = logged_range",
    "len": "len = lambda sized: 3",
    "sum": "sum = lambda terms, start: start",
    "enumerate": "enumerate = lambda values: zip(weights, values)",
    "isinstance": "isinstance = lambda value, kind: flag",
}
CHANGES = {name: forms(text) for name, text in CHANGES.items()}
