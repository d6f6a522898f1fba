"""The table that ends a sweep of evaluations: each run's perplexity beside the settings in which the runs differ."""

from typing import Any

from stages.reporting.formats import terminal
from stages.reporting.formatting import described_value, is_on, number, printable
from stages.reporting.tables import Cell, Table

_NOT_SHOWN = ("recipe", "weights", "reference_weights")  # a run's own words say more than these


def comparison(runs: dict[str, dict[str, Any]]) -> str:
    """`runs` has the counts of each evaluation, under the words that set it apart."""
    definitions = [
        {key: value for key, value in counts["definition"].items() if is_on(value)} for counts in runs.values()
    ]
    keys = sorted({key for definition in definitions for key in definition} - set(_NOT_SHOWN))
    differing = [key for key in keys if len({repr(definition.get(key)) for definition in definitions}) > 1]
    rows: list[list[str | Cell | None]] = []
    for (label, counts), definition in zip(runs.items(), definitions, strict=True):
        figures = [number("perplexity", counts["metrics"]["perplexity"]), f"{counts['metrics']['tokens_scored']:,}"]
        settings = [described_value(definition[key]) if key in definition else None for key in differing]
        rows.append([printable(label), *figures, *settings])
    header = [[name] for name in ("run", "perplexity", "tokens scored", *differing)]
    return terminal([Table("The runs, and the settings in which they differ", header, rows)], [])
