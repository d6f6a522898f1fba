"""The report as one HTML file. It loads nothing, and reads without its one script."""

import base64
import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from stages.reporting import formats
from stages.reporting.advice import advice_on, size_of
from stages.reporting.charts.gallery import Gallery
from stages.reporting.columns import Column, grouped
from stages.reporting.explanations import about_setting, about_text
from stages.reporting.formatting import in_words, setting
from stages.reporting.rows import Row
from stages.reporting.study import Study, how_it_ran
from stages.reporting.tables import Cell, Table, totals_of
from stages.result.definition import is_on
from stages.scoring.metrics import METRICS, t_percentile

MAX_PASSAGES = 30  # models of a column whose worst tokens and passages are shown
MAX_COLUMNS = 8  # of numbers in one grid, which then fits a printed page


def page(study: Study, main: Table, others: dict[Column, dict[str, Table]], gallery: Gallery) -> str:
    import jinja2

    folder = Path(__file__).parent
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    script = (folder / "page.js").read_text("utf-8")
    cells = [(row, column, scores) for row in study.rows for column, scores in row.cells.items()]
    shown = {
        one.metric for table in (main, *(t for ts in others.values() for t in ts.values())) for one in table.headings
    }
    leading = {one.metric for one in main.headings}
    return environment.get_template("page.html").render(
        study=study,
        main=main,
        advice=advice if (advice := advice_on(study)) and len({size_of(row) for row in advice.names}) > 1 else None,
        others=others,
        gallery=gallery,
        summary=_summary(study, main),
        method=_method(study),
        leading_metrics=[metric for key, metric in METRICS.items() if key in leading],
        other_metrics=[metric for key, metric in METRICS.items() if key in shown - leading],
        other_settings=_other_settings(study),
        anchors={scores: f"command-{number}" for number, (*_, scores) in enumerate(cells, 1)},
        worst={column: _worst(study, column) for column in study.columns},
        pairs=_data_for_pairs(study),
        parts=lambda table: table.folded([0] * table.labels + [1] * len(table.headings), MAX_COLUMNS),
        formats=formats,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _summary(study: Study, main: Table) -> str:
    models = len(study.rows) - len(study.references)
    text = f"{models} model{'s' * (models != 1)} on {in_words([column.heading for column in study.columns])}"
    if study.references:
        text += f", compared with {in_words([row.label for row in study.references])} on the same tokens"
    wins = [sum(isinstance(cell, Cell) and cell.is_best for cell in row) for row in main.rows]
    contested = sum(
        any(isinstance(cell, Cell) and cell.is_best for cell in cells) for cells in zip(*main.rows, strict=True)
    )
    if contested and wins.count(max(wins)) == 1:
        where = "every column" if max(wins) == contested else f"{max(wins)} of {contested} columns"
        text += f". {main.rows[wins.index(max(wins))][0]} is the best in {where}"
    return f"{text}."


def _method(study: Study) -> list[tuple[str, str]]:
    """Each text, and each setting that the main table names, with its sentence."""
    entries = [(column.heading, about_text(column)) for column in study.columns]
    entries += _explained(study, lambda column: column.named_keys)
    if len(grouped(study.rows, how_it_ran)) == 1:
        entries.append(("engine", f"Every model {how_it_ran(study.rows[0])}."))
    return entries


def _other_settings(study: Study) -> list[tuple[str, str]]:
    def keys(column: Column) -> list[str]:
        on = [key for key, value in sorted(column.settings.items()) if is_on(value) and value != "None"]
        return [key for key in on if key not in ("dataset", "canonical", *column.named_keys)]

    return _explained(study, keys)


def _explained(study: Study, keys_of: Any) -> list[tuple[str, str]]:
    """Pair each explanation with the values that it explains. A value names its texts unless all texts share it."""
    pairs = [(column, key) for column in study.columns for key in keys_of(column)]
    entries = []
    for same in grouped(pairs, lambda pair: about_setting(pair[1], pair[0].settings)):
        terms = []
        for alike in grouped(same, lambda pair: setting(pair[1], pair[0].settings.get(pair[1]))):
            column, key = alike[0]
            texts = "" if len(alike) == len(study.columns) else f" ({in_words([one.heading for one, _ in alike])})"
            terms.append(setting(key, column.settings.get(key)) + texts)
        entries.append((", ".join(terms), about_setting(same[0][1], same[0][0].settings)))
    return entries


def _worst(study: Study, column: Column) -> list[tuple[Row, list[Any], list[Any]]]:
    """Each model's worst tokens and passages, the model with the largest KL divergence first."""
    rows = [
        row for row in study.rows_in(column) if "kl_divergence" in row.cells[column].metrics and not row.is_reference
    ]
    rows.sort(key=lambda row: -(row.cells[column].metrics["kl_divergence"] or 0))
    found = []
    for row in rows[:MAX_PASSAGES]:
        result = row.cells[column].results[0]
        passages = result.json("passages") or []
        tokens = [token for passage in passages for token in passage["tokens"]]
        for token in tokens:  # where no KL divergence was stored, the extra loss stands in for it
            token["harm"] = max(token.get("kl", token["nll"] - token["reference_nll"]), 0)
        largest = max((token["harm"] for token in tokens), default=0) or 1
        for token in tokens:
            token["shade"] = token["harm"] / largest
        found += [(row, result.json("tokens") or [], passages)] if passages else []
    return found


def _data_for_pairs(study: Study) -> dict[str, Any]:
    """What the script needs to compare any two rows, as `stages.compare` does."""
    columns: list[dict[str, Any]] = []
    most_runs = 1
    for column in study.columns:
        rows = {}
        units: dict[str, dict[str, Any]] = {}
        for row in study.rows_in(column):
            scores = row.cells[column]
            tokens, found = scores.results[0].scored_digest, totals_of(scores)
            units[tokens] = {name: one.units.tolist() for name, one in found.items()} | units.get(tokens, {})
            sums = {name: _rounded(one.sums.mean(0)) for name, one in found.items()}
            if row.is_reference:
                sums["kl"] = [0] * len(next(iter(sums.values())))
            rows[study.rows.index(row)] = {
                "tokens": tokens,
                "reference": study.rows.index(row if row.is_reference else row.reference or row),
                "runs": len(scores.results),
                "variances": {name: one.variance for name, one in found.items()},
                "sums": sums,
            }
            most_runs = max(most_runs, len(scores.results))
        columns.append({"heading": column.heading, "units": units, "rows": rows})
    counts = {len(one) - 1 for column in columns for each in column["units"].values() for one in each.values()}
    return {
        "columns": columns,
        "t": {count: t_percentile(count) for count in {*counts, *range(1, 2 * most_runs)} - {0}},
    }


def _rounded(values: np.ndarray) -> list[float]:
    return [float(f"{value:.8g}") for value in values]
