"""What the tables hold, whatever format they are written in."""

from collections.abc import Sequence
from dataclasses import dataclass

from stages.reporting.columns import Column, differing, known_facts
from stages.reporting.figures import Figure
from stages.reporting.formatting import HEAD_ONLY, number, setting
from stages.scoring.metrics import METRICS

NOT_CANONICAL = "canonical: false"
COMPARISONS = [name for name, metric in METRICS.items() if metric.needs_reference]


@dataclass(frozen=True)
class Cell:
    figure: Figure
    metric: str
    marks: tuple[str, ...]  # what must be read with the figure

    @property
    def value(self) -> str:
        return number(self.metric, self.figure.metrics[self.metric])

    @property
    def interval(self) -> str:
        keys = [key for key in (f"{self.metric}_low", f"{self.metric}_high") if key in self.figure.metrics]
        return "[" + ", ".join(number(self.metric, self.figure.metrics[key]) for key in keys) + "]" if keys else ""

    def __str__(self) -> str:
        marks = f"({'; '.join(self.marks)})" if self.marks else ""
        return " ".join(filter(None, [self.value, self.interval, marks]))


@dataclass(frozen=True)
class Table:
    """The first `labels` columns hold text, and the others cells or None."""

    title: str
    header: list[list[str]]  # the lines of each column's heading
    rows: list[list[str | Cell | None]]
    labels: int = 1


def cell(figure: Figure | None, metric: str, marked: list[str]) -> Cell | None:
    if figure is None or metric not in figure.metrics:
        return None
    facts = known_facts(figure)
    marks = [setting(key, facts[key]) for key in marked if key in facts]
    if not figure.definition.settings["canonical"]:
        marks.append(NOT_CANONICAL)
    return Cell(figure, metric, tuple(marks))


def headlines(column: Column) -> list[str]:
    """The metrics that are published for a protocol, and one that compares across tokenizers if these are mixed."""
    wanted = ["accuracy", "last_token_accuracy", "adjusted_perplexity"]
    if column.settings["protocol"] == "lm_eval" or column.settings.get("words") == "harness":
        wanted.append("word_perplexity")
    wanted.append("perplexity")
    if "tokenizer" in column.mixed:
        wanted.append("bits_per_byte")
    return _present(column.figures, wanted)


def overview(columns: list[Column]) -> Table:
    headings = [(column, metric) for column in columns for metric in headlines(column)]
    header = [[column.dataset, column.qualifiers, METRICS[metric].name] for column, metric in headings]
    rows: list[list[str | Cell | None]] = [
        [label, *(cell(column.rows.get(label), metric, column.mixed) for column, metric in headings)]
        for label in sorted({label for column in columns for label in column.rows})
    ]
    return Table("Models by datasets, with 95% intervals", [["model"], *header], rows)


def details(column: Column) -> Table:
    metrics = _present(column.figures, [metric for metric in METRICS if metric not in COMPARISONS])
    rows: list[list[str | Cell | None]] = [
        [label, *_cells(column, figure, metrics)] for label, figure in column.rows.items()
    ]
    return Table(column.title, [["model"], *([METRICS[metric].name] for metric in metrics)], rows)


def comparison(column: Column) -> Table:
    """Each model beside its reference. It has no rows if none had one."""
    rows: list[list[str | Cell | None]] = [
        [column.labels[figure], column.references[figure], *_cells(column, figure, COMPARISONS)]
        for figure in column.figures
        if figure.reference
    ]
    header = [["model"], ["reference"], *([METRICS[metric].name] for metric in COMPARISONS)]
    return Table(f"Against a reference: {column.title}", header, rows, labels=2)


def cautions(columns: list[Column]) -> list[str]:
    """Where the tables invite a comparison that does not hold."""
    found = []
    for dataset in dict.fromkeys(column.dataset for column in columns):
        keys = differing([column.settings for column in columns if column.dataset == dataset])
        if keys:
            found.append(f"Do not compare across the columns of {dataset}: they differ in {', '.join(keys)}.")
    for column in columns:
        if column.mixed:
            advice = " Across tokenizers, compare bits per byte." if "tokenizer" in column.mixed else ""
            if advice and column.settings.get("limit"):
                advice += " Beware that a limit on windows ends at another place in the text for each tokenizer."
            found.append(f"The figures of {column.title} differ in {' and '.join(column.mixed)}, as marked.{advice}")
        if not column.settings["canonical"]:
            found.append(f"The text of {column.title} is not the published split ({NOT_CANONICAL}).")
    heads = [column.title for column in columns if any(figure.head_only for figure in column.figures)]
    if heads:
        found.append(f"The windows of {' and of '.join(heads)} are {HEAD_ONLY}")
    old = sorted({row for column in columns for row, figure in column.rows.items() if figure.is_format1})
    if old:
        found.append(
            f"Figures of {', '.join(old)} are stored in format 1, whose intervals are too narrow below 30 windows. "
            "Running their commands replaces them."
        )
    return found


def _cells(column: Column, figure: Figure, metrics: Sequence[str]) -> list[Cell | None]:
    """The cells of one evaluation. Only the first carries its marks."""
    return [cell(figure, metric, [] if index else column.mixed) for index, metric in enumerate(metrics)]


def _present(figures: list[Figure], metrics: list[str]) -> list[str]:
    return [metric for metric in metrics if any(metric in figure.metrics for figure in figures)]
