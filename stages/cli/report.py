"""`lmstages report`: the report on the results that the home keeps. Given keys, it first makes that evaluation."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from stages.cli import stage
from stages.cli.results import WHERE, conditions
from stages.cli.sweep import each_output
from stages.messages import UserError, say, terminal_width
from stages.reporting.write import View, write_report
from stages.result import kept
from stages.run.request import Request
from stages.store.home import Home

_FLAGS: dict[str, dict[str, Any]] = {
    "--out": {"type": Path, "metavar": "DIR", "help": "the folder to write to"},
    "--where": WHERE,
    "--metrics": {"metavar": "NAMES", "help": "the main table's metrics, such as perplexity,kl_p99"},
    "--intervals": {"action": "store_true", "help": "show 95%% intervals in the main table"},
    "--over": {"metavar": "TAG", "help": "show the mean and spread over this tag"},
    "--x": {"metavar": "KEY", "help": "the main chart's axis, such as tags.bits or sparsity"},
    "--series": {"metavar": "TAG", "help": "draw a line for each value of this tag"},
}


def add_arguments(parser: ArgumentParser, name: str) -> None:
    for flag, options in _FLAGS.items():
        parser.add_argument(flag, **options)
    stage.add_arguments(parser, name, _report)


def _report(requests: list[Request], arguments: Namespace) -> None:
    wanted = conditions(arguments.where)
    if arguments.out and arguments.out.exists() and not arguments.out.is_dir():
        raise UserError(f"--out {arguments.out} is a file. Name a folder.")
    if requests[0].given:
        list(each_output("evaluate", requests, arguments))
    store = kept.open_store(Home.find())
    results = kept.matching([result for result in kept.all_results(store) if not result.removed], wanted)
    if wanted and not results:
        raise UserError(f"No result has {' and '.join(arguments.where)}. `lmstages results` lists them.")
    results.sort(key=lambda result: result.kept_at or 0)
    out = arguments.out.expanduser().absolute() if arguments.out else store.caches[-1].state / "report"
    view = View(arguments.metrics, arguments.over, arguments.x, arguments.series, arguments.intervals)
    say(write_report(kept.for_a_report(results, store), out, view, terminal_width()))
    print(out)
