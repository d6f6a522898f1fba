"""The bounds that `--require` sets on a command's numbers."""

import operator
import re
import sys
from argparse import ArgumentParser
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from stages.messages import UserError, printable, say

UNMET = 3  # the exit status
_OPERATORS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_BOUND = re.compile(r"\s*(.+?)\s*(<=|>=|<|>)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*")


@dataclass(frozen=True)
class Bound:
    metric: str
    sign: str
    limit: str

    @classmethod
    def parse(cls, text: str, is_metric: Callable[[str], object], examples: Iterable[str]) -> "Bound":
        match = _BOUND.fullmatch(text)
        if match is None:
            raise UserError(
                f"--require {text!r} is not a metric, one of {' '.join(_OPERATORS)} and a number. Quote it."
            )
        if not is_metric(match[1]):
            raise UserError(f"--require {text!r} names no metric. Some are: {', '.join(examples)}.")
        return cls(*match.groups())

    def failure(self, subject: str, value: float | None, why_missing: str) -> str | None:
        """A message if the value misses this bound, or None. A missing or overflowed value misses every bound."""
        if value is not None and _OPERATORS[self.sign](value, float(self.limit)):
            return None
        found = why_missing if value is None else f"it is {value:.6g}"
        return f"{subject}: {self.metric}{self.sign}{self.limit} is not met: {found}."


def add_require(parser: ArgumentParser, example: str) -> None:
    text = f"end with status {UNMET} unless, say, '{example}'"
    parser.add_argument("--require", action="append", default=[], metavar="BOUND", help=text)


def exit_if_unmet(failures: list[str]) -> None:
    for failure in failures:
        say(printable(failure))
    if failures:
        sys.exit(UNMET)
