"""Tables as terminal text, Markdown, CSV and LaTeX. Names come from users, so each format escapes all its text."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable

from stages.reporting.tables import Cell, Table

MISSING = "-"
TERMINAL_WIDTH = 120  # fixed, so that the same results give the same bytes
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
)


def terminal(tables: list[Table], warnings: list[str]) -> str:
    blocks = []
    for table in tables:
        depth = max(map(len, table.header))
        header = list(zip(*([""] * (depth - len(lines)) + lines for lines in table.header), strict=True))
        columns = [_padded(column, depth) for column in zip(*header, *_body(table, str), strict=True)]
        blocks.append(table.title)
        for part in _folded(columns[: table.labels], columns[table.labels :]):
            blocks.append("\n".join("  ".join(row).rstrip() for row in zip(*part, strict=True)))
    blocks.append("\n".join(f"Warning: {warning}" for warning in warnings))
    return "\n\n".join(filter(None, blocks))


def markdown(tables: list[Table], warnings: list[str], commands: list[str]) -> str:
    blocks = []
    for table in tables:
        header = [_markdown(", ".join(lines)) for lines in table.header]
        rule = ["---" if index < table.labels else "---:" for index in range(len(header))]
        rows = [f"| {' | '.join(row)} |" for row in [header, rule, *_body(table, _markdown)]]
        blocks += [f"## {_markdown(table.title)}", "\n".join(rows)]
    blocks += [f"**Warning:** {_markdown(warning)}" for warning in warnings]
    script = "\n".join(commands)
    fence = "```" + max(re.findall("`+", script), key=len, default="")
    return "\n\n".join([*blocks, "## Commands", f"{fence}sh\n{script}\n{fence}\n"])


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
                rows[-1] += ["; ".join([*cell.marks, *overflow]), figure.command]
            else:
                rows[-1] += [None] * len(parts)
    text = io.StringIO()
    csv.writer(text).writerows([_no_formula(value) for value in row] for row in rows)
    return text.getvalue()


def latex(tables: list[Table], warnings: list[str], commands: list[str]) -> str:
    """Fragments for `\\input` that need no package."""
    blocks = []
    for table in tables:
        header = [r"\shortstack{" + r" \\ ".join(map(_latex, lines)) + "}" for lines in table.header]
        top, *body = (" & ".join(row) + r" \\" for row in [header, *_body(table, _latex)])
        begin = r"\begin{tabular}{" + "l" * table.labels + "r" * (len(header) - table.labels) + "}"
        lines = [f"% {table.title}", begin, r"\hline", top, r"\hline", *body, r"\hline", r"\end{tabular}"]
        blocks.append("\n".join(lines))
    blocks += [rf"\noindent Warning: {_latex(warning)}" for warning in warnings]
    blocks.append("\n".join(f"% {line}" for command in commands for line in command.splitlines()))
    return "\n\n".join(blocks) + "\n"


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
