"""The options on a `%%fuse` line."""

from __future__ import annotations

import argparse
import functools
import re
import shlex
import unicodedata
from typing import Any, NoReturn

from IPython.core.error import UsageError

_QUOTES_AND_DASHES = str.maketrans(
    {"\u2014": "--", "\u2013": "--", "\u201c": '"', "\u201d": '"', "\u2018": "'", "\u2019": "'"}
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"%%fuse: {message}. The options are {', '.join(option_names())}; see %%fuse? for help.")


@functools.cache
def parser() -> argparse.ArgumentParser:
    made = _Parser(
        prog="%%fuse",
        add_help=False,
        allow_abbrev=False,
        formatter_class=functools.partial(argparse.HelpFormatter, width=100),
    )
    add = functools.partial(made.add_argument, default=None)
    add(
        "-o",
        dest="keep",
        action="append",
        metavar="a,b",
        help="the results wanted; the cell's other temporaries are not stored, and are unbound afterwards",
    )
    add("-q", dest="quiet", action="store_true", help="show no report")
    add(
        "--time",
        action="store_true",
        help="also time the whole cell, warm and without %%%%fuse, and compare the values",
    )
    add("--dry-run", action="store_true", help="plan and generate code from shapes and dtypes; run and bind nothing")
    add(
        "--device",
        choices=("auto", "cpu", "cuda"),
        help="auto follows the arrays; cuda copies NumPy arrays there and back",
    )
    add("--schedule", metavar="NAME", help="schedule by hand with the function NAME")
    add(
        "--threads",
        type=int,
        metavar="N",
        help="CPU threads; the default obeys affinity, the container's quota and OMP_NUM_THREADS",
    )
    add("--fast-math", action="store_true", help="allow FMA contraction, reciprocals and reassociation")
    add(
        "--force",
        action="store_true",
        help="fuse even work too small to gain, which loops and helpers otherwise leave to NumPy",
    )
    add("--strict", action="store_true", help="raise, with line and reason, rather than leave array work unfused")
    add("--static", action="store_true", help="show plain HTML instead of the widget")
    return made


def option_names() -> list[str]:
    return [name for action in parser()._actions for name in action.option_strings]


@functools.lru_cache(maxsize=64)
def parse(line: str) -> dict[str, Any]:
    """The options that the line gives. `keep` is a tuple of names."""
    text = re.sub(r"\s*,\s*(?=[^\s,-])", ",", unicodedata.normalize("NFKC", line).translate(_QUOTES_AND_DASHES))
    try:
        words = shlex.split(text, comments=True)
    except ValueError as error:
        parser().error(str(error).lower())
    given = {name: value for name, value in vars(parser().parse_args(words)).items() if value is not None}
    if "keep" in given:
        given["keep"] = tuple(
            dict.fromkeys(name for group in given["keep"] for name in group.replace(",", " ").split())
        )
        if not given["keep"]:
            parser().error("-o takes at least one name")
    return given


def split_statement(line: str) -> tuple[str, str]:
    """The options at the start of a `%fuse` line, and the statement after them."""
    flags, valued = (
        "|".join(name for a in parser()._actions if (a.nargs == 0) == bare for name in a.option_strings)
        for bare in (True, False)
    )
    options = re.match(rf"(\s*(({flags})|({valued})[\s=]+\w+(\s*,\s*\w+)*|--[a-z][\w-]*(?=\s+\w))(\s+|$))*", line)
    assert options
    return options[0], line[options.end() :].strip()
