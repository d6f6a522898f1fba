"""The report as one HTML file that loads nothing and runs no script."""

import json
from pathlib import Path
from typing import Any

from stages.reporting import tables
from stages.reporting.charts.canvas import Chart
from stages.reporting.charts.gallery import Gallery
from stages.reporting.columns import MARKED, Column, known_facts
from stages.reporting.figures import Figure
from stages.reporting.formatting import is_on, setting
from stages.reporting.tables import Table
from stages.scoring.metrics import METRICS

MOST_PASSAGES = 30  # models of a column whose worst passages are shown


def page(columns: list[Column], overview: Table, warnings: list[str], gallery: Gallery, pairs: list[Table]) -> str:
    """`pairs` has each column's table of neighbours."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    figures = [figure for column in columns for figure in column.figures]
    return environment.get_template("page.html").render(
        overview=overview,
        warnings=warnings,
        sections=[_section(*parts) for parts in zip(columns, gallery.leading, gallery.details, pairs, strict=True)],
        by_seqlen=gallery.by_seqlen,
        anchors={figure: f"figure-{number}" for number, figure in enumerate(figures, 1)},
        metrics=[metric for key, metric in METRICS.items() if any(key in figure.metrics for figure in figures)],
        has_means=any(len(figure.members) > 1 for figure in figures),
    )


def _section(column: Column, leading: list[Chart], charts: list[Chart], neighbours: Table) -> dict[str, Any]:
    facts = known_facts(column.figures[0])
    shared = column.settings | {key: facts[key] for key in MARKED if key in facts and key not in column.mixed}
    with_passages = [figure for figure in column.figures if figure.reference][:MOST_PASSAGES]
    return {
        "column": column,
        "settings": [setting(key, value) for key, value in sorted(shared.items()) if is_on(value)],
        "comparison": tables.comparison(column),
        "distribution": tables.comparison(column, tables.COMPARISONS),
        "domains": tables.domains(column),
        "details": tables.details(column),
        "neighbours": neighbours,
        "leading": leading,
        "charts": charts,
        "losses": [(figure, passages) for figure in with_passages if (passages := _passages(figure))],
    }


def _passages(figure: Figure) -> list[dict[str, Any]]:
    """The stored passages, each token with a `shade` from -1 (gains most) to 1 (loses most)."""
    passages = json.loads((figure.folder / "passages.json").read_bytes())
    tokens = [token for passage in passages for token in passage["tokens"]]
    largest = max((abs(token["nll"] - token["reference_nll"]) for token in tokens), default=1)
    for token in tokens:
        token["shade"] = (token["nll"] - token["reference_nll"]) / max(largest, 1e-9)
    return passages
