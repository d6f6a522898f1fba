"""Write the report's files."""

from pathlib import Path

from stages.files import write_atomically
from stages.reporting import formats, tables
from stages.reporting.columns import arrange
from stages.reporting.figures import Figure
from stages.reporting.overlap import overlaps
from stages.reporting.page import page

NOTHING = "Nothing has been evaluated yet. Start with: python -m stages.evaluate"


def write_report(figures: list[Figure], samples: list[Path], out: Path) -> str:
    """Report on `figures` in the folder `out`, checking them against the calibration `samples`.

    Returns the tables and warnings for the terminal.
    """
    columns = arrange(figures)
    warnings = [*tables.cautions(columns), *map(str, overlaps(columns, samples))]
    overview = tables.overview(columns)
    shown = [table for table in (overview, *map(tables.comparison, columns)) if table.rows]
    commands = list(dict.fromkeys(figure.command for column in columns for figure in column.figures))
    summary = formats.terminal(shown, warnings) if columns else NOTHING
    files = {
        "report.html": page(columns, warnings),
        "table.md": formats.markdown(shown, warnings, commands),
        "table.csv": formats.spreadsheet(overview),
        "table.tex": formats.latex(shown, warnings, commands),
        "table.txt": "\n".join([summary, "", *commands, ""]),
    }
    for name, text in files.items():
        write_atomically(out / name, text.encode(errors="backslashreplace"))  # a path need not be UTF-8
    return summary
