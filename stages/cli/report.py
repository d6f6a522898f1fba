"""The report on the results that the home keeps."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from stages.cli.results import WHERE, conditions
from stages.cli.sweep import outcomes
from stages.messages import UserError, say
from stages.reporting.write import View, write_report
from stages.request.request import Request
from stages.result import kept
from stages.store.home import Home

FLAGS: dict[str, dict[str, Any]] = {
    "--where": WHERE,
    "--metrics": {"metavar": "NAMES", "help": "the main table's metrics, such as perplexity,kl_divergence"},
    "--intervals": {"action": "store_true", "help": "show 95%% intervals in the main table"},
    "--over": {"metavar": "TAG", "help": "show the mean and spread over this tag"},
    "--x": {"metavar": "KEY", "help": "what the main chart is drawn against, such as tags.bits or sparsity"},
    "--series": {"metavar": "TAG", "help": "a line in that chart for each value of this tag, such as tags.method"},
    "--out": {"type": Path, "metavar": "DIR", "help": "the folder to write to"},
}


def report_on_results(requests: list[Request], arguments: Namespace) -> None:
    wanted = conditions(arguments.where)
    if arguments.out and arguments.out.exists() and not arguments.out.is_dir():
        raise UserError(f"--out {arguments.out} is a file. Name a folder.")
    if requests[0].given:
        for _, outcome in outcomes("evaluate", requests, arguments):
            if isinstance(outcome, UserError):
                raise outcome
    store = kept.open_store(Home.find())
    results = kept.matching([result for result in kept.all_results(store) if not result.removed], wanted)
    if wanted and not results:
        raise UserError(f"No result has {' and '.join(arguments.where)}. results.csv of a whole report lists them.")
    results.sort(key=lambda result: result.kept_at or 0)
    out = arguments.out.expanduser().absolute() if arguments.out else store.caches[-1].state / "report"
    view = View(arguments.metrics, arguments.over, arguments.x, arguments.series, arguments.intervals)
    say(write_report(kept.for_a_report(results, store), out, view))
    print(out)
