"""Write the report's files."""

from pathlib import Path
from typing import Any

from stages.files import json_bytes, read_cached_json, write_atomically
from stages.reporting import formats, tables
from stages.reporting.charts.canvas import Chart
from stages.reporting.charts.gallery import draw_all
from stages.reporting.columns import Column, arrange
from stages.reporting.figures import Figure
from stages.reporting.formatting import printable
from stages.reporting.means import over_tag
from stages.reporting.neighbours import neighbours
from stages.reporting.overlap import overlaps
from stages.reporting.page import page
from stages.reporting.rows import short_names
from stages.scoring.metrics import METRICS

NOTHING = "Nothing has been evaluated yet. Start with: python -m stages.evaluate"


def write_report(figures: list[Figure], samples: list[Path], out: Path, over: str | None = None) -> str:
    """Report on `figures` in the folder `out`, checking them against the calibration `samples`.

    `over` is a tag to average over. Returns the tables and warnings for the terminal.
    """
    each = arrange(figures)
    over = over.removeprefix("tags.") if over else None
    columns = over_tag(each, over) if over else each
    cautions = tables.cautions(each)
    warnings = [*cautions, *map(str, overlaps(each, samples))]
    overview, pairs = tables.overview(columns, over), list(map(neighbours, columns))
    comparisons = [table for table in map(tables.comparison, columns) if table.rows]
    domains = [table for table in map(tables.domains, columns) if table.rows]
    main = [table for table in (*comparisons, overview, *domains) if table.rows]
    shown = [*main, *(table for table in pairs if table.rows)]
    commands = list(dict.fromkeys(figure.command for column in each for figure in column.figures))
    summary = formats.terminal(shown, warnings) if columns else NOTHING
    gallery = draw_all(columns)
    files = {
        "report.html": page(columns, overview, warnings, gallery, pairs),
        "table.md": formats.markdown(shown, warnings, commands),
        "table.csv": formats.spreadsheet(overview),
        "table.tex": formats.latex(main, warnings, commands),
        "table.txt": "\n".join([summary, "", *commands, ""]),
        "results.csv": formats.results_sheet(_results(each)),
        "model_card.md": formats.model_card(main, _meanings(main, over), cautions),
    }
    for name, text in files.items():
        write_atomically(out / name, text.encode(errors="backslashreplace"))  # a path need not be UTF-8
    _write_charts(gallery.charts, out / "figures")
    return summary


def _results(columns: list[Column]) -> list[dict[str, Any]]:
    figures = sorted((figure for column in columns for figure in column.figures), key=lambda one: one.place or 0)
    short = short_names({name for figure in figures for name in (figure.model, figure.reference) if name})
    return [one.to_dict() | {"name": short[one.model], "reference": short.get(one.reference or "")} for one in figures]


def _meanings(shown: list[tables.Table], over: str | None) -> list[str]:
    used = {cell.metric for table in shown for row in table.rows for cell in row if isinstance(cell, tables.Cell)}
    errors = f"± is the standard deviation over {printable(over)}." if over else "Brackets hold 95% intervals."
    return [f"{metric.name}: {metric.meaning}" for key, metric in METRICS.items() if key in used] + [errors]


def _write_charts(charts: list[Chart], folder: Path) -> None:
    """The charts of an earlier report in the folder are removed, and no other file."""
    files = {f"{chart.name}.svg": chart.svg.encode(errors="backslashreplace") for chart in charts}
    files |= {f"{chart.name}.pdf": chart.pdf for chart in charts}
    written = folder / ".written.json"
    for name in set(read_cached_json(written) or []) - set(files):
        (folder / Path(name).name).unlink(missing_ok=True)
    for name, content in files.items():
        write_atomically(folder / name, content)
    write_atomically(written, json_bytes(sorted(files)))
