"""Writes the report's files."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stages.messages import UserError
from stages.reporting import formats, tables
from stages.reporting.charts.gallery import draw_all, file_stem
from stages.reporting.model_card import model_card
from stages.reporting.page import page
from stages.reporting.rows import short_names
from stages.reporting.study import Study
from stages.result.result import Result
from stages.util.files import json_bytes, read_cached_json, write_atomically

NOTHING = "Nothing has been evaluated yet. Start with: lmstages evaluate"


@dataclass(frozen=True)
class View:
    """What the user chose to see."""

    metrics: Any = None  # of the main table
    over: str | None = None  # a tag to average over
    x: str | None = None  # a tag or a metric for the main chart; None is the size
    series: str | None = None  # a tag whose values each get a line
    intervals: bool = False  # in the main table's text formats
    tags: Any = None  # that get columns in the main table


def write_report(results: list[Result], out: Path, view: View = View(), width: int | None = None) -> str:
    """Report on `results`, in their order, in the folder `out`. Returns the main table, for a terminal of `width`."""
    results = [result.as_shared() for result in results]
    study = Study.of(results, view.over, view.tags)
    metrics = tables.checked_metrics(study, view.metrics)
    main, gallery = tables.main_table(study, metrics, view.intervals), draw_all(study, metrics, view.x, view.series)
    used = Counter[str]()
    others = {
        column: {file_stem(kind, column, used): table for kind, table in tables.other_tables(study, column).items()}
        for column in study.columns
    }
    commands = list(dict.fromkeys(scores.command for row in study.rows for scores in row.cells.values()))
    summary = formats.terminal(main) if results else NOTHING
    files: dict[str, str | bytes] = {
        "report.html": page(study, main, others, gallery),
        "table.md": f"{formats.markdown(main)}\n## Commands\n\n{formats.markdown_script(commands)}",
        "table.csv": formats.spreadsheet(main),
        "table.tex": formats.latex(main, "main"),
        "table.txt": "\n".join([summary, "", *commands, ""]),
        "results.csv": formats.results_sheet(_flat(results)),
        "model_card.md": model_card(study, metrics, gallery.leading),
    }
    for name, table in (item for named in others.values() for item in named.items()):
        files |= {f"tables/{name}.md": formats.markdown(table), f"tables/{name}.tex": formats.latex(table, name)}
    for chart in gallery.charts:
        files |= {f"figures/{chart.name}.{suffix}": content for suffix, content in chart.files.items()}
    _write_files(files, out)
    return formats.terminal(main, width) if results else NOTHING


def _flat(results: list[Result]) -> list[dict[str, Any]]:
    flat = [result.to_dict() for result in results]
    short = short_names({one[key] for one in flat for key in ("name", "reference") if one[key]})
    return [one | {"name": short[one["name"]], "reference": short.get(one["reference"])} for one in flat]


def _write_files(files: dict[str, str | bytes], out: Path) -> None:
    """The tables and charts of an earlier report in the folder are removed, and no other file is touched."""
    if not (out / "figures/.written.json").exists() and (taken := [name for name in files if (out / name).exists()]):
        raise UserError(f"{out / taken[0]} is not from an earlier report. Nothing was changed. Name another folder.")
    for folder in ("figures", "tables"):
        names = sorted(Path(name).name for name in files if name.startswith(f"{folder}/"))
        for name in set(read_cached_json(out / folder / ".written.json") or []) - set(names):
            (out / folder / Path(name).name).unlink(missing_ok=True)
        write_atomically(out / folder / ".written.json", json_bytes(names))
    for name, content in files.items():  # a path in a name need not be UTF-8
        write_atomically(
            out / name, content if isinstance(content, bytes) else content.encode(errors="backslashreplace")
        )
