"""What the evaluate command adds: a line of JSON for each result, bounds that must hold, and a sweep's table."""

import json
import operator
import re
import sys
from argparse import Namespace
from dataclasses import dataclass
from typing import Any

from stages.cli.sweep import make_each
from stages.messages import UserError, say
from stages.reporting import formats
from stages.reporting.formatting import printable
from stages.reporting.study import Study
from stages.reporting.tables import main_table
from stages.request.output import Output
from stages.request.request import Request
from stages.result.result import Result
from stages.scoring.metrics import METRICS, RESERVED_NAMES

UNMET = 3  # the exit status
FLAGS: dict[str, dict[str, Any]] = {
    "--json": {"action": "store_true", "help": "print each result as a line of JSON, before its folder"},
    "--require": {
        "action": "append",
        "default": [],
        "metavar": "BOUND",
        "help": f"end with status {UNMET} unless this holds, as in 'kl_divergence<=0.02'; may be repeated",
    },
}
_OPERATORS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_BOUND = re.compile(r"\s*(.+?)\s*(<=|>=|<|>)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*")


@dataclass(frozen=True)
class Bound:
    metric: str
    sign: str
    limit: str

    @classmethod
    def parse(cls, text: str) -> "Bound":
        match = _BOUND.fullmatch(text)
        if match is None:
            raise UserError(
                f"--require {text!r} is not a metric, one of {' '.join(_OPERATORS)} and a number. Quote it."
            )
        name = match[1].rpartition(".")[2]
        if name not in RESERVED_NAMES and not re.fullmatch(r"\w*accuracy\w*", name):
            raise UserError(f"--require {text!r} names no metric. Some are: {', '.join(METRICS)}.")
        return cls(*match.groups())

    def failure(self, result: dict[str, Any]) -> str | None:
        """A figure that is missing or has overflowed meets no bound."""
        value = result.get(self.metric)
        if value is not None and _OPERATORS[self.sign](value, float(self.limit)):
            return None
        found = "the result has no such figure" if value is None else f"it is {value:.6g}"
        return f"{result['name']}: {self.metric}{self.sign}{self.limit} is not met: {found}."


def evaluate(requests: list[Request], arguments: Namespace) -> None:
    bounds = list(map(Bound.parse, arguments.require))
    failures: list[str] = []
    results: dict[str | None, Result] = {}

    def inspect(output: Output) -> None:
        assert output.result
        results[output.result.id] = output.result
        result = output.result.to_dict()
        failures.extend(filter(None, (bound.failure(result) for bound in bounds)))
        if arguments.json:
            print(json.dumps(result))

    try:
        make_each("evaluate", requests, arguments, inspect)
    finally:
        if len(requests) > 1 and results:
            say(f"\n{formats.terminal(main_table(Study.of(list(results.values()))))}\n")
        for failure in failures:
            say(printable(failure))
    if failures:
        sys.exit(UNMET)
