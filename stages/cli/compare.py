"""`lmstages compare`: two models side by side on each text that both were scored on, with a paired test."""

import glob
from argparse import ArgumentParser, Namespace
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

from stages.cli.bounds import Bound, add_require, exit_if_unmet
from stages.cli.results import WHERE, conditions, listing, results_in
from stages.cli.stage import add_out
from stages.messages import UserError, printable, wrapped
from stages.reporting.columns import columns_of, grouped
from stages.reporting.formatting import heading, number
from stages.reporting.tables import difference_text, verdict
from stages.result import kept
from stages.result.comparison import Comparison, compare_runs
from stages.result.folders import holds_results
from stages.result.result import Result
from stages.store.home import Home
from stages.util.files import json_bytes
from stages.util.out_folder import check_out_folder, write_out_folder

_DIFFERENCES = {"perplexity": "perplexity_ratio", "kl_divergence": "kl_difference"}
_NAMES = [name + end for name in (*_DIFFERENCES.values(), "accuracy_difference") for end in ("", "_low", "_high")]
Runs = list[Result]  # one result, or several that differ in the tag that is averaged over


def add_arguments(parser: ArgumentParser, name: str) -> None:
    parser.add_argument("names", nargs=2, metavar="NAME", help="a result's name, or a folder from evaluate --out")
    parser.add_argument("--where", **WHERE)
    parser.add_argument("--over", metavar="TAG", default="seed", help="compare the means over this tag [seed]")
    parser.add_argument(
        "--domain", metavar="NAMES", help="compare on these domains, such as code,tools, or on each with all"
    )
    add_require(parser, "kl_difference_low<=0")
    add_out(parser, "write the differences to metrics.json in this folder")
    parser.set_defaults(run=_run)


def _run(arguments: Namespace) -> None:
    bounds = [Bound.parse(text, _NAMES.__contains__, _NAMES) for text in arguments.require]
    if arguments.out:
        check_out_folder(arguments.out)
    tag = arguments.over.removeprefix("tags.")
    firsts, seconds = (_by_text(name, arguments.where) for name in arguments.names)
    pairs = [(_runs(firsts[text], tag), _runs(seconds[text], tag)) for text in firsts if text in seconds]
    if not pairs:
        first, second = (next(iter(found.values()))[:1] for found in (firsts, seconds))
        compare_runs(first, second)  # which says how they differ
    a, b = names = list(map(printable, arguments.names))
    columns = columns_of([first[0] for first, _ in pairs])
    column_of = {result: column for column in columns for result in column.results}
    found: dict[str, Comparison] = {}
    for (first, second), domain in _with_domains(pairs, arguments.domain):
        column, differences = column_of[first[0]], compare_runs(first, second, domain)
        key, title = (name + f", {printable(domain)}" if domain else name for name in (column.key, column.heading))
        found[key if key not in found else f"{key} #{len(found) + 1}"] = differences
        print(f"{title}: {column.described(column.named_keys)}\n{_table(first, second, differences, names, domain)}\n")
    closing = f"The ratio is {a} / {b}, and a difference is {a} - {b}. Intervals are 95%, paired by window or question."
    if any(len(runs) > 1 for pair in pairs for runs in pair):
        closing += f" Means are over {printable(tag)}, and their intervals also cover the spread of the runs."
    alone = [
        runs[0].settings["dataset"]
        for text, runs in (firsts | seconds).items()
        if text not in firsts or text not in seconds
    ]
    if alone:
        closing += f" Only one of the two was scored on these tokens of {printable(', '.join(dict.fromkeys(alone)))}."
    print(wrapped(closing))
    if arguments.out:
        known = {text: {name: value for name, value in one.items() if value is not None} for text, one in found.items()}
        write_out_folder(arguments.out, {"metrics.json": json_bytes(known)})
    unpaired = [f"The bounds could not be checked on {name}." for name in dict.fromkeys(alone) if bounds]
    exit_if_unmet([failure for bound in bounds for failure in _failures(bound, found)] + unpaired)


def _with_domains(pairs: list[tuple[Runs, Runs]], asked: str | None) -> list[tuple[tuple[Runs, Runs], str | None]]:
    """Each pair with each domain that was asked for, or else with None for its whole text."""
    if asked is None:
        return [(pair, None) for pair in pairs]
    known = list(dict.fromkeys(name for first, _ in pairs for name in first[0].domains))
    names = [asked] if asked in known else known if asked == "all" else [name.strip() for name in asked.split(",")]
    if not names or not set(names) <= set(known):
        raise UserError(
            f"--domain is {asked!r}, but the results' domains are: {printable(', '.join(known)) or 'none'}."
        )
    return [(pair, name) for pair in pairs for name in names if name in pair[0][0].domains]


def _failures(bound: Bound, found: dict[str, Comparison]) -> list[str]:
    """A bound must hold on every text to which its metric applies, and there must be one."""
    metric = bound.metric.removesuffix("_low").removesuffix("_high")
    texts = [text for text, differences in found.items() if differences[metric] is not None]
    why = "too few windows give no interval" if texts else "the two have no such difference"
    return list(filter(None, (bound.failure(text, found[text][bound.metric], why) for text in texts or found)))


def _by_text(name: str, where: list[str]) -> dict[str, list[Result]]:
    """The results that a name or a folder stands for, grouped by the tokens that they scored. It may hold a `*`."""
    paths = [Path(name)] if Path(name).exists() else sorted(map(Path, glob.glob(name)))
    if folders := [path for path in paths if holds_results(path) or any(map(holds_results, path.glob("*/")))]:
        results = results_in(folders)
    else:
        standing = [
            one for one in kept.all_results(kept.open_store(Home.find())) if not (one.removed or one.superseded)
        ]
        results = [one for one in standing if one.name == name] or [
            one for one in standing if fnmatchcase(one.name, name)
        ]
    if not results:
        raise UserError(f"No result is named {name!r}, and it is no folder of results. `lmstages results` lists them.")
    if not (results := kept.matching(results, conditions(where))):
        raise UserError(f"There are results named {name!r}, but none has {' and '.join(where)}.")
    return {group[0].scored_digest: group for group in grouped(results, lambda result: result.scored_digest)}


def _runs(group: list[Result], tag: str) -> Runs:
    """What a name stands for on one text. Results with a reference are preferred, for their KL divergence."""
    chosen = [one for one in group if "kl_divergence" in one.metrics] or group
    is_whole = {one.weights for one in chosen} == {one.weights for one in group}
    ways = {
        repr([sorted(item for item in one.tags.items() if item[0] != tag), one.definition.run_key]) for one in chosen
    }
    are_runs = len(ways) == 1 and len({one.tags.get(tag) for one in chosen} - {None}) == len(chosen)
    if not is_whole or (len(chosen) > 1 and not are_runs):
        raise UserError(
            f"Several results are named {group[0].name!r}, and they differ in more than the tag {tag}. Choose with "
            f"--where, or average over another tag with --over.\n{listing(group)}"
        )
    return chosen


def _table(first: Runs, second: Runs, found: Comparison, names: list[str], domain: str | None) -> str:
    from tabulate import tabulate

    def mean(runs: Runs, metric: str) -> float | None:
        values = [(run.domains[domain] if domain else run.metrics).get(metric, 0) for run in runs]
        return None if None in values else float(np.mean(values))

    accuracy = first[0].settings.get("accuracy")
    metrics = _DIFFERENCES | (
        {accuracy: "accuracy_difference"} if accuracy in ("accuracy", "last_token_accuracy") else {}
    )
    rows = [
        [
            heading(metric),
            *(number(metric, mean(runs, metric)) for runs in (first, second)),
            difference_text(found, name),
            verdict(found, {name: name}).partition(",")[0],
        ]
        for metric, name in metrics.items()
        if found[name] is not None
    ]
    titles = [
        name + f" (mean of {len(runs)})" * (len(runs) > 1) for name, runs in zip(names, (first, second), strict=True)
    ]
    return tabulate(rows, ["", *titles, "ratio or difference", "differ?"], disable_numparse=True)
