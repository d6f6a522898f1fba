"""The report on the evaluations in the cache."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from stages.cli.sweep import outcomes
from stages.messages import UserError, say
from stages.reporting.write import write_report
from stages.request.request import Request
from stages.store import locks
from stages.store.dvc_cache import Store, open_stores
from stages.store.home import Home
from stages.store.results import check_out, is_of_stage, open_result
from stages.stored import matching, stored_figures

WHERE: dict[str, Any] = {
    "action": "append",
    "default": [],
    "metavar": "KEY=VALUE",
    "help": "only results with this label or setting, such as tags.bits=4; may be repeated",
}
FLAGS = {
    "--where": WHERE,
    "--over": {"metavar": "TAG", "help": "show the mean and spread over this tag"},
    "--out": {"type": Path, "metavar": "DIR", "help": "the folder to write to"},
}


def report_on_cache(requests: list[Request], arguments: Namespace) -> None:
    wanted = conditions(arguments.where)
    if arguments.out and arguments.out.exists() and not arguments.out.is_dir():
        raise UserError(f"--out {arguments.out} is a file. Name a folder.")
    if requests[0].given:
        for _, outcome in outcomes("evaluate", requests, arguments):
            if isinstance(outcome, UserError):
                raise outcome
    stores = open_stores(Home.find())
    with locks.running(stores[-1]):
        figures = matching(stored_figures(stores), wanted)
        if wanted and not figures:
            raise UserError(f"No result has {' and '.join(arguments.where)}. results.csv of a whole report lists them.")
        out = arguments.out.expanduser().absolute() if arguments.out else stores[-1].state / "report"
        say(write_report(figures, _stored_samples(stores), out, arguments.over))
    print(out)


def conditions(words: list[str]) -> list[tuple[str, str]]:
    if wrong := [word for word in words if "=" not in word]:
        raise UserError(f"{wrong[0]!r} is not of the form key=value, as in tags.bits=4 or dataset=wikitext2.")
    return [(key, value) for key, _, value in (word.partition("=") for word in words)]


def _stored_samples(stores: list[Store]) -> list[Path]:
    samples = set()
    for store in stores:
        for result in (open_result(store, record) for record in store.records() if is_of_stage(record, "sample")):
            if result and "definition" in result.counts and store.has_all(result.hashes):
                result.record.touch()
                samples.add(check_out(result, stores[-1]))
    return sorted(samples)
