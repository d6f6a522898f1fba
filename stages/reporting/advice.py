"""Which file to download: the models in order of size, those that a smaller one clearly beats, and a sentence."""

import os
import re
from dataclasses import dataclass

from stages.messages import in_units
from stages.reporting.columns import Column, grouped
from stages.reporting.formatting import in_words
from stages.reporting.rows import Row
from stages.reporting.study import Study
from stages.reporting.tables import Cell, Heading, Table, totals_of
from stages.result.comparison import difference
from stages.scoring.run_options import ONLY_FOR_THE_MODEL, RunOptions

MARK = "†"
_MAX_STEPS = 4  # files that the sentence names
_METRICS = {"bits_per_weight": "bits a weight", "kl_divergence": "KL", "top1_agreement": "top-1 agreement"}


@dataclass(frozen=True)
class Advice:
    column: Column  # the text that it rests on
    names: dict[Row, str]  # a short name for each model, from the smallest to the largest
    table: Table
    sentence: str


def advice_on(study: Study) -> Advice | None:
    """None unless some model has a size and a KL divergence. Chat is preferred, and then the text with most tokens."""
    contests = [(column, rows) for column in study.columns for rows in _contests(study, column)]
    if not contests:
        return None

    def rank(contest: tuple[Column, list[Row]]) -> tuple[int, bool, int]:
        column, rows = contest
        return len(rows), column.settings.get("windows") == "replies", rows[0].cells[column].metrics["tokens_scored"]

    column, rows = max(contests, key=rank)
    rows.sort(key=lambda row: (size_of(row), row.cells[column].metrics["kl_divergence"]))
    names, kl = (
        dict(zip(rows, _short_names(rows), strict=True)),
        {row: totals_of(row.cells[column])["kl"] for row in rows},
    )

    def beats(first: Row, second: Row) -> bool:
        value, margin = difference(kl[first], kl[second])
        return margin is not None and value + margin < 0

    winners = {
        row: next((one for one in reversed(rows[:place]) if beats(one, row)), None) for place, row in enumerate(rows)
    }
    ladder = rows[:1]  # each is clearly better than the one before
    for row in rows[1:]:
        ladder += [row] * beats(row, ladder[-1])
    body: list[list[str | Cell | None]] = []
    for row in rows:
        metrics = row.cells[column].metrics | {
            "size_bytes": size_of(row),
            "bits_per_weight": row.metric("bits_per_weight"),
        }
        cells = [
            None if metrics.get(name) is None else Cell(name, {name: metrics[name]})
            for name in ("size_bytes", *_METRICS)
        ]
        body.append([names[row] + f" {MARK}" * bool(winners[row]), *cells])
    caption = (
        f"Measured against {rows[0].reference.label if rows[0].reference else 'the original'} on "
        f"{rows[0].cells[column].metrics['tokens_scored']:,} tokens of {column.heading}. KL says how far a file's "
        "predictions are from the original's, and 0 is the same. Top-1 agreement is how often both pick the same token."
    )
    if any(result.model_file for row in rows for result in row.results):
        caption += " Size is the whole file's, and bits count only its weights."
    if beaten := [f"{names[winner]} beats {names[row]}" for row, winner in winners.items() if winner]:
        caption += f" {MARK} A file that is no larger has a clearly lower KL, by a paired test: {in_words(beaten, 8)}."
    table = Table(caption, [Heading(name) for name in ("file", "size", *_METRICS.values())], body)
    return Advice(column, names, table, _sentence(ladder, names, has_interval=len(kl[rows[0]].units) > 1))


def size_of(row: Row) -> int | None:
    """The bytes to download. A file is larger than its weights, and a size that the user gave counts as it is."""
    results = row.results
    is_labelled = any(result.labels.size_label for result in results)
    file = None if is_labelled else next((result.model_file for result in results if result.model_file), None)
    return file["bytes"] if file else row.metric("size_bytes")


def runs_as_usual(row: Row) -> bool:
    return all(row.options[key] in (None, getattr(RunOptions, key)) for key in ONLY_FOR_THE_MODEL)


def _contests(study: Study, column: Column) -> list[list[Row]]:
    """The groups of models that were compared with one reference on the same tokens of this text."""
    if column.settings.get("windows") in ("choices", "passages"):
        return []
    rows = [row for contest in study.contests(column) for row in contest if runs_as_usual(row) and size_of(row)]
    rows = [row for row in rows if row.cells[column].metrics.get("kl_divergence") is not None]
    return grouped(rows, lambda row: (row.reference, row.cells[column].results[0].scored_digest))


def _short_names(rows: list[Row]) -> list[str]:
    """A file's name without its folder, its suffix, and a start that all the files share."""
    names = [re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", re.split("[/:]", row.name)[-1]) for row in rows]
    if len(set(names)) < len(names) or any(result.labels.is_named for row in rows for result in row.results):
        return [row.label for row in rows]
    shared = re.match(r".*-|", os.path.commonprefix(names) if len(names) > 1 else "")
    short = [name.removeprefix(shared[0] if shared else "") for name in names]
    return short if all(name[:1].isalpha() for name in short) else names  # a bare 4GB is no name


def _sentence(ladder: list[Row], names: dict[Row, str], has_interval: bool) -> str:
    def named(row: Row) -> str:
        return f"{names[row]} ({in_units(size_of(row) or 0)})"

    if len(names) == 1:
        return f"Only {named(ladder[0])} was measured."
    if not has_interval:
        return "The text has too few windows to say which file is better."
    # Of files that have one size, only the best is worth naming.
    steps = list({size_of(row): row for row in ladder}.values())[::-1]
    if len(steps) == 1:
        return f"Take {named(steps[0])}: no larger file is clearly closer to the original."
    others = [named(row) for row in steps[1:_MAX_STEPS]] + ["the next smaller file without a mark"] * (
        len(steps) > _MAX_STEPS
    )
    larger = " No larger file is clearly better." * (steps[0] is not list(names)[-1])
    return f"Take {named(steps[0])} if it fits in your memory; otherwise {', then '.join(others)}.{larger}"
