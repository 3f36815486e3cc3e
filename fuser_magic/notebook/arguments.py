"""Parses the options on a `%%fuse` line."""

from __future__ import annotations

import argparse
import functools
import re
import shlex
import unicodedata
from typing import Any, NoReturn

from IPython.core.error import UsageError

from fuser_magic.jit.options import DEVICES

_QUOTES_AND_DASHES = str.maketrans(
    {"\u2014": "--", "\u2013": "--", "\u201c": '"', "\u201d": '"', "\u2018": "'", "\u2019": "'"}
)
_HELP = {
    "-o": "the results wanted; the cell's other temporaries are not stored, and are unbound afterwards",
    "-q": "show no report",
    "--time": "also time the whole cell, warm and without %%%%fuse, and compare the values",
    "--dry-run": "plan and generate code from shapes and dtypes; run and bind nothing",
    "--device": "auto follows the arrays; cuda copies NumPy arrays there and back",
    "--schedule": "schedule by hand with the function NAME",
    "--threads": "CPU threads; the default obeys affinity, the container's quota and OMP_NUM_THREADS",
    "--fast-math": "allow FMA contraction, reciprocals and reassociation",
    "--force": "fuse even work too small to gain, which loops and helpers otherwise leave to NumPy",
    "--strict": "raise, with line and reason, rather than leave array work unfused",
    "--static": "show plain HTML instead of the widget",
}
_SETTINGS: dict[str, dict[str, Any]] = {  # any other option is a plain flag
    "-o": {"dest": "keep", "action": "append", "metavar": "a,b"},
    "-q": {"dest": "quiet", "action": "store_true"},
    "--device": {"choices": DEVICES},
    "--schedule": {"metavar": "NAME"},
    "--threads": {"type": int, "metavar": "N"},
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"%%fuse: {message}. The options are {', '.join(option_names())}; see %%fuse? for help.")


@functools.cache
def parser() -> argparse.ArgumentParser:
    formatter = functools.partial(argparse.HelpFormatter, width=100)
    made = _Parser(prog="%%fuse", add_help=False, allow_abbrev=False, formatter_class=formatter)
    for name, text in _HELP.items():
        made.add_argument(name, default=None, help=text, **_SETTINGS.get(name, {"action": "store_true"}))
    return made


def option_names() -> list[str]:
    return list(_HELP)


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
        given["keep"] = tuple(dict.fromkeys(" ".join(given["keep"]).replace(",", " ").split()))
        if not given["keep"]:
            parser().error("-o takes at least one name")
    return given


def split_statement(line: str) -> tuple[str, str]:
    """The options at the start of a `%fuse` line, and the statement after them."""
    actions = parser()._actions
    flags = "|".join(action.option_strings[0] for action in actions if action.nargs == 0)
    valued = "|".join(action.option_strings[0] for action in actions if action.nargs != 0)
    options = re.match(rf"(\s*(({flags})|({valued})[\s=]+\w+(\s*,\s*\w+)*|--[a-z][\w-]*(?=\s+\w))(\s+|$))*", line)
    assert options
    return options[0], line[options.end() :].strip()
