"""`lmstages compare`: two results side by side on each text that both were scored on, with a paired test."""

from argparse import ArgumentParser, Namespace

from stages.cli.results import WHERE, conditions, listing
from stages.messages import UserError, wrapped
from stages.reporting.columns import columns_of, grouped
from stages.reporting.formatting import heading, number, printable
from stages.reporting.tables import difference_text, verdict
from stages.result import kept
from stages.result.comparison import compare
from stages.result.result import Result
from stages.store.home import Home

_DIFFERENCES = {"perplexity": "perplexity_ratio", "kl_divergence": "kl_difference"}


def add_arguments(parser: ArgumentParser, name: str) -> None:
    parser.add_argument("names", nargs=2, metavar="NAME", help="a name that `lmstages results` shows")
    parser.add_argument("--where", **WHERE)
    parser.set_defaults(run=_run)


def _run(arguments: Namespace) -> None:
    standing = [one for one in kept.all_results(kept.open_store(Home.find())) if not (one.removed or one.superseded)]
    standing = kept.matching(standing, conditions(arguments.where))
    firsts, seconds = (_by_text(standing, name) for name in arguments.names)
    pairs = [(_only_one(firsts[text]), _only_one(seconds[text])) for text in firsts if text in seconds]
    if not pairs:
        compare(*(next(iter(found.values()))[0] for found in (firsts, seconds)))  # its error says how the two differ
    print("\n\n".join(_table(*pair) for pair in pairs))
    a, b = map(printable, arguments.names)
    print(
        wrapped(
            f"\nThe ratio is {a} / {b}, and a difference is {a} - {b}. Intervals are 95%, paired by window or question."
        )
    )


def _by_text(results: list[Result], name: str) -> dict[str, list[Result]]:
    """The results with this name, grouped by the tokens that they scored."""
    groups = grouped([one for one in results if one.name == name], lambda result: result.scored_digest)
    if not groups:
        raise UserError(f"No result is named {name!r}. `lmstages results` lists them.")
    return {group[0].scored_digest: group for group in groups}


def _only_one(group: list[Result]) -> Result:
    """The result that a name stands for on one text. One with a reference is preferred, for its KL divergence."""
    chosen = [one for one in group if "kl_divergence" in one.metrics] or group
    if len(chosen) > 1 or len({one.weights for one in group}) > 1:
        raise UserError(f"Several results are named {group[0].name!r}. Choose with --where.\n{listing(group)}")
    return chosen[0]


def _table(a: Result, b: Result) -> str:
    from tabulate import tabulate

    found, (column,) = compare(a, b), columns_of([a])
    accuracy = a.settings.get("accuracy")
    metrics = _DIFFERENCES | (
        {accuracy: "accuracy_difference"} if accuracy in ("accuracy", "last_token_accuracy") else {}
    )
    rows = [
        [
            heading(metric),
            *(number(metric, one.metrics.get(metric, 0)) for one in (a, b)),
            difference_text(found, name),
            verdict(found, {name: name}).partition(",")[0],
        ]
        for metric, name in metrics.items()
        if found[name] is not None
    ]
    headers = ["", printable(a.name), printable(b.name), "ratio or difference", "differ?"]
    return f"{column.heading}: {column.described(column.named_keys)}\n{tabulate(rows, headers, disable_numparse=True)}"
