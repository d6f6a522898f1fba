"""A table as terminal text, Markdown, LaTeX, CSV or a data frame. Each format escapes the users' names."""

import csv
import io
import re
import textwrap
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stages.reporting.formatting import heading, number
from stages.reporting.tables import Cell, Heading, Table

MISSING = "-"
TEXT_WIDTH = 120  # of a table in a file or a log
_LATEX_NAMES = {
    "\\": "textbackslash",
    "~": "textasciitilde",
    "^": "textasciicircum",
    "<": "textless",
    ">": "textgreater",
    "|": "textbar",
    "`": "textasciigrave",
}
_LATEX_SYMBOLS = {"±": "pm", "≤": "leq", "≥": "geq", "≈": "approx", "λ": "lambda", "Δ": "Delta"}  # which pdfLaTeX lacks
_LATEX_SYMBOLS |= {letter: unicodedata.name(letter).split()[-1].lower() for letter in "αβγδεζηθικμνξπρστυφχψω"}
_LATEX = str.maketrans(
    {character: f"\\{name}{{}}" for character, name in _LATEX_NAMES.items()}
    | {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # else read as part of the `\\` before them
    | {character: f"$\\{name}$" for character, name in _LATEX_SYMBOLS.items()}
)
# The rules are booktabs' if that is loaded. With graphicx, a table that is too wide shrinks to the line.
_LATEX_DEFINITIONS = r"""\providecommand{\toprule}{\hline}
\providecommand{\midrule}{\hline}
\providecommand{\bottomrule}{\hline}
\ifdefined\cmidrule
\providecommand{\grouprule}[1]{\cmidrule(lr){#1}}
\else
\providecommand{\grouprule}[1]{\cline{#1}}
\fi
\ifdefined\resizebox
\providecommand{\fittoline}[1]{\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{#1}}
\else
\providecommand{\fittoline}[1]{{#1}}
\fi"""


def terminal(table: Table, width: int | None = None) -> str:
    """A table that is too wide is folded into parts. Without a terminal's `width`, each note keeps to one line."""
    from tabulate import tabulate

    def headers(part: Table) -> list[str]:
        groups = [name if index == 0 else "" for name, length in part.groups for index in range(length)]
        names = [one.name for one in part.headings]
        return [f"{group}\n{name}" for group, name in zip(groups, names, strict=True)] if any(groups) else names

    def body(part: Table) -> list[list[str]]:
        return _body(part, str, lambda text: f"{text}*")

    def width_of(header: str, *cells: str) -> int:  # tabulate pads a header by two, and parts columns by two
        return max([max(map(len, header.split("\n"))) + 2, *map(len, cells)]) + 2

    widths = [width_of(*column) for column in zip(headers(table), *body(table), strict=True)]
    parts = [
        tabulate(body(one), headers(one), disable_numparse=True) for one in table.folded(widths, width or TEXT_WIDTH)
    ]
    below = [" ".join([_caption(table, "* marks the best."), *table.setup]), *(f"Note: {one}" for one in table.notes)]
    if width:
        below = [textwrap.fill(text, width, subsequent_indent="  ", break_on_hyphens=False) for text in below]
    return "\n\n".join([*parts, "\n".join(below)])


def markdown(table: Table) -> str:
    caption = markdown_text(" ".join([_caption(table, "The best is bold."), *table.setup]))
    notes = "\n".join(f"- {markdown_text(note)}" for note in table.notes)
    return "\n\n".join(filter(None, [markdown_grid(table), caption, notes])) + "\n"


def markdown_grid(table: Table) -> str:
    is_one_text = len({one.group for one in table.headings} - {""}) == 1
    header = [markdown_text(one.name if is_one_text else f"{one.group} {one.name}".strip()) for one in table.headings]
    rule = ["---" if index < table.labels else "---:" for index in range(len(header))]
    body = _body(table, markdown_text, lambda text: f"**{text}**")
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *body])


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", text)


def markdown_script(commands: list[str]) -> str:
    script = "\n".join(commands)
    fence = "```" + max(re.findall("`+", script), key=len, default="")
    return f"{fence}sh\n{script}\n{fence}\n"


def latex(table: Table, label: str) -> str:
    """A float for `\\input`, with its caption and its notes."""
    header = []
    if any(name for name, _ in table.groups):
        spans, rules, first = [], [], 1
        for name, length in table.groups:
            spans.append(rf"\multicolumn{{{length}}}{{c}}{{{_latex(name)}}}")
            rules += [rf"\grouprule{{{first}-{first + length - 1}}}"] if name else []
            first += length
        header += [" & ".join(spans) + r" \\", " ".join(rules)]
    header.append(" & ".join(_latex(one.name) for one in table.headings) + r" \\")
    body = [" & ".join(_latex_cell(cell, table.intervals) for cell in row) + r" \\" for row in table.rows]
    if 0 < table.references < len(body):
        body.insert(table.references, r"\midrule")
    columns = "l" * table.labels + "r" * (len(table.headings) - table.labels)
    caption = _latex(" ".join([_caption(table, "The best is bold."), *table.setup]))
    notes = [r"\par\smallskip{\footnotesize\raggedright", *(rf"{_latex(one)}\par" for one in table.notes), "}"]
    lines = [r"\begin{table}[t]", r"\centering", rf"\caption{{{caption}}}", rf"\label{{tab:{label}}}", r"\smallskip"]
    lines += [r"\renewcommand{\arraystretch}{1.4}"] * table.intervals
    lines += [rf"\fittoline{{\small\setlength{{\tabcolsep}}{{4pt}}\begin{{tabular}}{{{columns}}}", r"\toprule", *header]
    lines += [r"\midrule", *body, r"\bottomrule", r"\end{tabular}}", *(notes if table.notes else []), r"\end{table}"]
    return "\n".join([_LATEX_DEFINITIONS, *lines, ""])


def _latex_cell(cell: str | Cell | None, intervals: bool) -> str:
    if not isinstance(cell, Cell):
        return "--" if cell is None else _latex(cell)
    text = rf"\textbf{{{_latex(cell.text)}}}" if cell.is_best else _latex(cell.text)
    if cell.spread:
        return rf"{text}\,{{\scriptsize {_latex(cell.spread)}}}"
    if intervals and cell.bounds and None not in (cell.value, *cell.bounds):
        below, above = (_latex(number(cell.metric, abs(bound - cell.value))) for bound in cell.bounds)  # type: ignore[operator]
        return rf"{text}$^{{+\textrm{{{above}}}}}_{{-\textrm{{{below}}}}}$"
    return text


def _latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", text.translate(_LATEX))


def spreadsheet(table: Table) -> str:
    """Five columns for each metric on each text, so that a value stays a plain number at its full precision."""
    parts = ("", ": low", ": high", ": notes", ": command")
    header = [name for one in table.headings for name in _sheet_names(one, parts)]
    rows = [
        [value for one, cell in zip(table.headings, row, strict=True) for value in _sheet_values(one, cell)]
        for row in table.rows
    ]
    if rows:  # the table's own notes stand once, in its first row
        rows = [[*row, " ".join(table.notes) if row is rows[0] else None] for row in rows]
    return to_csv([[*header, "notes"], *rows])


def _sheet_names(one: Heading, parts: tuple[str, ...]) -> list[str]:
    if one.column is None or one.metric is None:
        return [f"{one.group} {one.metric or one.name}".strip()]
    column = one.column
    described = column.described(key for key in column.named_keys if key != "protocol")
    return [
        f"{column.dataset}, {column.settings['protocol']}, {described}, {heading(one.metric)}{part}" for part in parts
    ]


def _sheet_values(one: Heading, cell: str | Cell | None) -> list[Any]:
    if one.column is None:
        return [cell.value if isinstance(cell, Cell) else cell]
    if not isinstance(cell, Cell) or cell.scores is None:
        return [None] * 5
    runs = len(cell.scores.results)
    notes = ["overflow"] * (cell.value is None) + [f"mean of {runs}, sd {cell.spread[2:]}"] * (runs > 1)
    return [cell.value, *(cell.bounds or [None, None]), "; ".join(notes), cell.scores.command]


def results_sheet(results: list[dict[str, Any]]) -> str:
    """A row for each result. The name and the tags come first."""
    keys = list(dict.fromkeys(["name", *(key for result in results for key in result)]))
    keys.sort(key=lambda key: key != "name" and not key.startswith("tags."))
    return to_csv([keys, *([result.get(key) for key in keys] for result in results)])


def write_rows(path: Path, rows: list[dict[str, Any]]) -> None:
    """Write a CSV file with the rows' keys as its columns, unless there are no rows."""
    if rows:
        path.write_text(to_csv([list(rows[0]), *(list(row.values()) for row in rows)]), "utf-8")


def to_csv(rows: list[list[Any]]) -> str:
    """Write rows as CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    text = io.StringIO()
    csv.writer(text).writerows(
        [f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]", value) else value for value in row]
        for row in rows
    )
    return text.getvalue()


def data_frame(table: Table) -> Any:
    """Rows by name, and columns by dataset and metric. A metric of the model itself has an empty dataset."""
    import pandas as pd

    columns = {}
    for index, one in enumerate(table.headings):
        cells = [row[index] for row in table.rows]
        ends = ["_low", "_high"] * table.intervals + ["_sd"] if one.group else []
        for name in [f"{one.metric}{end}" for end in ("", *ends)] if one.metric else []:
            if any(isinstance(cell, Cell) and name in cell.metrics for cell in cells):
                values = [cell.metrics.get(name) if isinstance(cell, Cell) else None for cell in cells]
                columns[one.column.key if one.column else one.group, name] = values
    levels = [[row[index] for row in table.rows] for index in range(table.labels)]
    names = ["name", *(one.name for one in table.headings[1 : table.labels])]
    rows = pd.MultiIndex.from_arrays(levels, names=names) if table.labels > 1 else pd.Index(levels[0], name="name")
    frame = pd.DataFrame(columns, rows, dtype=float)
    frame.columns = pd.MultiIndex.from_tuples(list(columns), names=["dataset", "metric"])
    frame.attrs["notes"] = table.notes
    return frame


def _caption(table: Table, how_best_is_marked: str) -> str:
    return f"{table.caption} {how_best_is_marked}" if any(cell.is_best for cell in table.cells) else table.caption


def _body(table: Table, escape: Callable[[str], str], as_best: Callable[[str], str]) -> list[list[str]]:
    def text(cell: str | Cell | None) -> str:
        if not isinstance(cell, Cell):
            return MISSING if cell is None else escape(cell)
        value = as_best(escape(cell.text)) if cell.is_best else escape(cell.text)
        return f"{value} {escape(cell.spread or cell.interval * table.intervals)}".strip()

    return [list(map(text, row)) for row in table.rows]
