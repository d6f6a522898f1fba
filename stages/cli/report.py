"""`lmstages report`: the report on folders of results, or on the results that the home keeps.

Given keys, it first makes that evaluation.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from stages.cli import stage
from stages.cli.results import WHERE, conditions, results_in
from stages.cli.sweep import each_output
from stages.messages import UserError, say, terminal_width, warn
from stages.reporting.write import View, write_report
from stages.result import kept
from stages.run.request import Request
from stages.store.dvc_cache import open_stores
from stages.store.home import Home

_FLAGS: dict[str, dict[str, Any]] = {
    "--where": WHERE,
    "--metrics": {"metavar": "NAMES", "help": "the main table's metrics, such as perplexity,kl_p99"},
    "--tags": {"metavar": "NAMES", "help": "tags that get a column, such as method,bits"},
    "--intervals": {"action": "store_true", "help": "show 95%% intervals in the main table"},
    "--over": {"metavar": "TAG", "help": "show the mean and spread over this tag"},
    "--x": {"metavar": "KEY", "help": "the main chart's axis, such as tags.bits or sparsity"},
    "--series": {"metavar": "TAG", "help": "draw a line for each value of this tag"},
}


def add_arguments(parser: ArgumentParser, name: str) -> None:
    for flag, options in _FLAGS.items():
        parser.add_argument(flag, **options)
    stage.add_out(parser, "the folder to write to")
    stage.add_arguments(parser, name, _report, "[FOLDER ...] ")


def _report(requests: list[Request], arguments: Namespace) -> None:
    wanted = conditions(arguments.where)
    if arguments.out and arguments.out.exists() and not arguments.out.is_dir():
        raise UserError(f"--out {arguments.out} is a file. Name a folder.")
    home = Home.find()
    if arguments.folders:
        if requests[0].given or arguments.force:
            raise UserError("A report on folders scores nothing, so it takes no keys. Choose among them with --where.")
        results = results_in(list(map(Path, arguments.folders)))
    else:
        if requests[0].given:
            for _, output in each_output("evaluate", requests, arguments):
                for message in dict.fromkeys(output.warnings):
                    warn(message)
        results = [result for result in kept.all_results(kept.open_store(home)) if not result.removed]
        results.sort(key=lambda result: result.labels.kept_at or 0)
    results = kept.matching(results, wanted)
    if wanted and not results:
        raise UserError(f"No result has {' and '.join(arguments.where)}. `lmstages results` lists them.")
    out = arguments.out or open_stores(home)[-1].state / "report"
    view = View(arguments.metrics, arguments.over, arguments.x, arguments.series, arguments.intervals, arguments.tags)
    say(write_report(kept.for_a_report(results, home), out, view, terminal_width()))
    print(out)
