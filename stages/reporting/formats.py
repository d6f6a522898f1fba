"""Tables as terminal text, Markdown, CSV and LaTeX. Names come from users, so each format escapes all its text."""

import csv
import io
import re
import textwrap
import unicodedata
from collections.abc import Callable
from typing import Any

from stages.reporting.formatting import number
from stages.reporting.tables import Cell, Table

MISSING = "-"
TERMINAL_WIDTH = 120  # fixed, so that the same results give the same bytes
LATEX_HEADING_WIDTH = 12  # characters
LATEX_NAMES = {
    "\\": "textbackslash",
    "~": "textasciitilde",
    "^": "textasciicircum",
    "<": "textless",
    ">": "textgreater",
    "|": "textbar",
    "`": "textasciigrave",
}
LATEX = str.maketrans(
    {character: f"\\{name}{{}}" for character, name in LATEX_NAMES.items()}
    | {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # else read as part of the `\\` before them
    | {"±": r"$\pm$"}
)
LATEX_DEFINITIONS = r"""\providecommand{\toprule}{\hline}
\providecommand{\midrule}{\hline}
\providecommand{\bottomrule}{\hline}
\ifdefined\resizebox
\providecommand{\fittoline}[1]{\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{#1}}
\else
\providecommand{\fittoline}[1]{{#1}}
\fi"""


def terminal(tables: list[Table], warnings: list[str]) -> str:
    blocks = []
    for table in tables:
        depth = max(map(len, table.header))
        header = list(zip(*([""] * (depth - len(lines)) + lines for lines in table.header), strict=True))
        columns = [_padded(column, depth) for column in zip(*header, *_body(table, str), strict=True)]
        blocks.append(table.title)
        for part in [columns] if table.is_whole else _folded(columns[: table.labels], columns[table.labels :]):
            blocks.append("\n".join("  ".join(row).rstrip() for row in zip(*part, strict=True)))
    blocks.append("\n".join(f"Warning: {warning}" for warning in warnings))
    return "\n\n".join(filter(None, blocks))


def markdown(tables: list[Table], warnings: list[str], commands: list[str]) -> str:
    blocks = [block for table in tables for block in (f"## {_markdown(table.title)}", _markdown_table(table))]
    blocks += [f"**Warning:** {_markdown(warning)}" for warning in warnings]
    script = "\n".join(commands)
    fence = "```" + max(re.findall("`+", script), key=len, default="")
    return "\n\n".join([*blocks, "## Commands", f"{fence}sh\n{script}\n{fence}\n"])


def model_card(tables: list[Table], meanings: list[str], warnings: list[str]) -> str:
    """A block to paste into a model card: the figures and what they mean, with no command and so no path."""
    blocks = [block for table in tables for block in (f"**{_markdown(table.title)}**", _markdown_table(table))]
    notes = "\n".join(f"- {_markdown(note)}" for note in [*meanings, *warnings])
    return "\n\n".join(["## Evaluation", *blocks, notes]) + "\n"


def _markdown_table(table: Table) -> str:
    header = [_markdown(", ".join(lines)) for lines in table.header]
    rule = ["---" if index < table.labels else "---:" for index in range(len(header))]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *_body(table, _markdown)])


def results_sheet(results: list[dict[str, Any]]) -> str:
    """A row for each result. The name and the tags come first."""
    keys = list(dict.fromkeys(["name", *(key for result in results for key in result)]))
    keys.sort(key=lambda key: key != "name" and not key.startswith("tags."))
    return _csv([keys, *([result.get(key) for key in keys] for result in results)])


def spreadsheet(table: Table) -> str:
    """Five columns for each of the table's, so that a figure stays a plain number at its full precision."""
    parts = ("", ": low", ": high", ": notes", ": command")
    rows: list[list[object]] = [["model", *(", ".join(lines) + part for lines in table.header[1:] for part in parts)]]
    for label, *cells in table.rows:
        rows.append([label])
        for cell in cells:
            if isinstance(cell, Cell):
                figure = cell.figure
                rows[-1] += [figure.metrics.get(cell.metric + end) for end in ("", "_low", "_high")]
                overflow = ["overflow"] if figure.metrics[cell.metric] is None else []
                spread = [f"mean of {len(figure.members)}, sd {cell.spread}"] if cell.spread else []
                rows[-1] += ["; ".join([*cell.marks, *overflow, *spread]), figure.command]
            else:
                rows[-1] += [None] * len(parts)
    return _csv(rows)


def latex(tables: list[Table], warnings: list[str], commands: list[str]) -> str:
    """Tables for `\\input`. They use booktabs and graphicx where those are loaded. All else is in comments."""
    blocks = [LATEX_DEFINITIONS, "\n\n\\bigskip\n".join(map(_tabular, tables))]
    comments = [*(f"Warning: {warning}" for warning in warnings), *commands]
    blocks.append("\n".join(f"% {line}" for comment in comments for line in comment.splitlines()))
    return "\n\n".join(blocks) + "\n"


def _tabular(table: Table) -> str:
    """Its title is its first row, since a float's caption is for the author to write."""
    header = [_stacked(lines) for lines in table.header]
    rows = [[MISSING if cell is None else _latex_cell(cell) for cell in row] for row in table.rows]
    top, *body = (" & ".join(row) + r" \\" for row in [header, *rows])
    columns = "l" * table.labels + "r" * (len(header) - table.labels)
    title = rf"\multicolumn{{{len(header)}}}{{@{{}}l}}{{{_latex(table.title)}}} \\"
    begin = (
        rf"\noindent\fittoline{{\footnotesize\setlength{{\tabcolsep}}{{3pt}}\begin{{tabular}}{{@{{}}{columns}@{{}}}}"
    )
    return "\n".join([begin, r"\toprule", title, top, r"\midrule", *body, r"\bottomrule", r"\end{tabular}}"])


def _stacked(lines: list[str]) -> str:
    narrow = [part for line in lines for part in textwrap.wrap(line, LATEX_HEADING_WIDTH, break_long_words=False)]
    return r"\shortstack[r]{" + r" \\ ".join(map(_latex, narrow)) + "}"


def _latex_cell(cell: str | Cell) -> str:
    if isinstance(cell, str):
        return _latex(cell)
    text, value = _latex(cell.value), cell.metrics[cell.metric]
    if cell.spread:
        text += rf"\,{{\tiny$\pm${_latex(cell.spread)}}}"
    elif cell.bounds and None not in (value, *cell.bounds):
        below, above = (_latex(number(cell.metric, abs(bound - value))) for bound in cell.bounds)
        text += rf"$^{{+\textrm{{{above}}}}}_{{-\textrm{{{below}}}}}$"
    return text + (rf" {{\tiny({_latex('; '.join(cell.marks))})}}" if cell.marks else "")


def _csv(rows: list[list[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([_no_formula(value) for value in row] for row in rows)
    return text.getvalue()


def _body(table: Table, escape: Callable[[str], str]) -> list[list[str]]:
    return [[MISSING if cell is None else escape(str(cell)) for cell in row] for row in table.rows]


def _padded(column: tuple[str, ...], depth: int) -> list[str]:
    """Lines of equal width, with a rule below the first `depth`."""
    width = max(map(_width, column))
    return [text + " " * (width - _width(text)) for text in (*column[:depth], "-" * width, *column[depth:])]


def _folded(labels: list[list[str]], columns: list[list[str]]) -> list[list[list[str]]]:
    """Split a table that is too wide into parts, each of which repeats the labels."""
    parts: list[list[list[str]]] = []
    for column in columns:
        if not parts or _width("  ".join(lines[0] for lines in (*parts[-1], column))) > TERMINAL_WIDTH:
            parts.append([*labels])
        parts[-1].append(column)
    return parts


def _width(text: str) -> int:
    """Terminal cells: none for a combining mark, and two for a wide East Asian character."""
    spacing = [character for character in text if not unicodedata.combining(character)]
    return len(spacing) + sum(unicodedata.east_asian_width(character) in "WF" for character in spacing)


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", text)


def _latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", text.translate(LATEX))


def _no_formula(value: object) -> object:
    """A leading apostrophe makes a spreadsheet take the rest as text."""
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]", value) else value
