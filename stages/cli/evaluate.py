"""`lmstages evaluate`: the main table of its results, a line of JSON for each, and bounds that must hold."""

import json
import operator
import re
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import dataclass, replace
from typing import Any

from stages.cli import stage
from stages.cli.summary import summary
from stages.cli.sweep import each_output
from stages.messages import UserError, say, say_if_verbose, terminal_width, wrapped
from stages.reporting import formats, tables
from stages.reporting.formatting import printable
from stages.reporting.study import Study
from stages.run.request import Output, Request
from stages.scoring.metrics import METRICS, RESERVED_NAMES

UNMET = 3  # the exit status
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
        """A message if the result misses this bound, or None. A missing or overflowed metric misses every bound."""
        value = result.get(self.metric)
        if value is not None and _OPERATORS[self.sign](value, float(self.limit)):
            return None
        found = "the result has no such metric" if value is None else f"it is {value:.6g}"
        return f"{result['name']}: {self.metric}{self.sign}{self.limit} is not met: {found}."


def add_arguments(parser: ArgumentParser, name: str) -> None:
    stage.add_arguments(parser, name, _evaluate)
    parser.add_argument("--metrics", metavar="NAMES", help="the table's metrics, such as perplexity,kl_p99")
    parser.add_argument("--json", action="store_true", help="print each result as a line of JSON too")
    bound = f"end with status {UNMET} unless, say, 'kl_divergence<=0.02'"
    parser.add_argument("--require", action="append", default=[], metavar="BOUND", help=bound)


def _evaluate(requests: list[Request], arguments: Namespace) -> None:
    bounds, outputs = list(map(Bound.parse, arguments.require)), []
    tables.checked_metrics(Study.of([]), arguments.metrics)
    shows_each_folder = arguments.json or not sys.stdout.isatty()
    failures: list[str] = []
    try:
        for output in each_output("evaluate", [replace(one, warns=False) for one in requests], arguments):
            assert output.result
            outputs.append(output)
            say_if_verbose(summary(output))
            values = output.result.to_dict()
            failures += filter(None, (bound.failure(values) for bound in bounds))
            if shows_each_folder:
                print(*[json.dumps(values)] * arguments.json, output.folder, sep="\n", flush=True)
    finally:
        if outputs:
            say(_tables_and_notes(outputs, arguments.metrics))
        for failure in failures:
            say(printable(failure))
    if not shows_each_folder:
        print(outputs[-1].folder)
    if failures:
        sys.exit(UNMET)


def _tables_and_notes(outputs: list[Output], metrics: str | None) -> str:
    """The tables and the notes as text. Intervals are shown if there is a single result."""
    results = {output.result.id: output.result for output in outputs if output.result}
    study = Study.of(list(results.values()))
    main = tables.main_table(study, tables.checked_metrics(study, metrics), intervals=len(results) == 1)
    by_domain = (tables.domain_table(study, column) for column in study.columns)
    shown = [*(replace(table, intervals=False) for table in by_domain if table.rows), main]
    noted = {note for result in results.values() for note in result.notes}
    hints = dict.fromkeys(warning for output in outputs for warning in output.warnings if warning not in noted)
    text = "\n\n".join(formats.terminal(table, terminal_width()) for table in shown)
    return "\n".join([text, *(wrapped(f"Note: {hint}") for hint in hints)])
