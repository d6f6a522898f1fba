"""The report as one HTML file that loads nothing and runs no script."""

import json
from pathlib import Path
from typing import Any

from stages.reporting import tables
from stages.reporting.charts import chart
from stages.reporting.columns import MARKED, Column, known_facts
from stages.reporting.figures import Figure
from stages.reporting.formatting import is_on, setting
from stages.scoring.metrics import METRICS


def page(columns: list[Column], warnings: list[str]) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    overview = tables.overview(columns)
    labels = [str(row[0]) for row in overview.rows]
    figures = [figure for column in columns for figure in column.figures]
    return environment.get_template("page.html").render(
        overview=overview,
        warnings=warnings,
        sections=[_section(column, labels) for column in columns],
        anchors={figure: f"figure-{number}" for number, figure in enumerate(figures, 1)},
        metrics=[metric for key, metric in METRICS.items() if any(key in figure.metrics for figure in figures)],
    )


def _section(column: Column, labels: list[str]) -> dict[str, Any]:
    facts = known_facts(column.figures[0])
    shared = column.settings | {key: facts[key] for key in MARKED if key in facts and key not in column.mixed}
    return {
        "column": column,
        "settings": [setting(key, value) for key, value in sorted(shared.items()) if is_on(value)],
        "details": tables.details(column),
        "comparison": tables.comparison(column),
        "chart": chart(column, labels),
        "losses": [(figure, passages) for figure in column.figures if (passages := _passages(figure))],
    }


def _passages(figure: Figure) -> list[dict[str, Any]]:
    """The stored passages, each token with a `shade` from -1 (gains most) to 1 (loses most)."""
    if not figure.reference:
        return []
    passages = json.loads((figure.folder / "passages.json").read_bytes())
    tokens = [token for passage in passages for token in passage["tokens"]]
    largest = max((abs(token["nll"] - token["reference_nll"]) for token in tokens), default=1)
    for token in tokens:
        token["shade"] = (token["nll"] - token["reference_nll"]) / max(largest, 1e-9)
    return passages
