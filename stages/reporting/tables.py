"""What the tables hold, whatever format they are written in."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stages.reporting.columns import Column, differing, known_facts, row_order
from stages.reporting.figures import Figure
from stages.reporting.formatting import HEAD_ONLY, heading, is_count, number, printable, setting, spread
from stages.scoring.metrics import METRICS

NOT_CANONICAL = "canonical: false"
COMPARISONS = [name for name, metric in METRICS.items() if metric.needs_reference]
LEADING = (
    "size_bytes",
    "perplexity",
    "perplexity_ratio",
    "kl_divergence",
    "top1_agreement",
    "answer_flips",
    "tokens_scored",
)
_WITH_INTERVAL = ("perplexity_ratio", "kl_divergence")  # in that table, which must stay narrow


@dataclass(frozen=True)
class Cell:
    figure: Figure
    metric: str
    marks: tuple[str, ...]  # what must be read with the figure
    metrics: dict[str, Any]  # the figure's, one domain's, or its reference's
    has_interval: bool = True  # whether one is shown

    @property
    def value(self) -> str:
        return number(self.metric, self.metrics[self.metric])

    @property
    def bounds(self) -> list[float | None]:
        keys = (f"{self.metric}_low", f"{self.metric}_high")
        return [self.metrics[key] for key in keys if key in self.metrics and self.has_interval]

    @property
    def spread(self) -> str:
        """Of a mean over a tag."""
        deviation = self.metrics.get(f"{self.metric}_sd")
        return "" if deviation is None or is_count(self.metric) else spread(self.metric, deviation)

    @property
    def interval(self) -> str:
        if self.spread:
            return f"± {self.spread}"
        return f"[{', '.join(number(self.metric, bound) for bound in self.bounds)}]" if self.bounds else ""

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
    is_whole: bool = False  # it is never folded for a terminal


def cell(
    figure: Figure | None, metric: str, marked: list[str], metrics: dict[str, Any] | None = None, interval: bool = True
) -> Cell | None:
    if figure is None:
        return None
    metrics = figure.metrics if metrics is None else metrics
    if metric not in metrics or (is_count(metric) and metrics[metric] is None):
        return None
    facts = known_facts(figure)
    marks = [setting(key, facts[key]) for key in marked if key in facts]
    if not figure.definition.settings["canonical"] and not is_count(metric):
        marks.append(NOT_CANONICAL)
    return Cell(figure, metric, tuple(marks), metrics, interval)


def headlines(column: Column) -> list[str]:
    """The metrics that are published for a protocol, and one that compares across tokenizers if these are mixed."""
    wanted = ["accuracy", "last_token_accuracy", "adjusted_perplexity"]
    if column.settings["protocol"] == "lm_eval" or column.settings.get("words") == "harness":
        wanted.append("word_perplexity")
    wanted.append("perplexity")
    if "tokenizer" in column.mixed:
        wanted.append("bits_per_byte")
    return _present(column.figures, wanted)


def row_labels_in_order(columns: list[Column]) -> list[str]:
    ranks = sorted(row_order(figure, label) for column in columns for label, figure in column.rows.items())
    return list(dict.fromkeys(rank[-1] for rank in ranks))


def overview(columns: list[Column], over: str | None = None) -> Table:
    headings = [(column, metric) for column in columns for metric in headlines(column)]
    header = [[column.dataset, column.qualifiers, heading(metric)] for column, metric in headings]
    rows: list[list[str | Cell | None]] = [
        [label, *(cell(column.rows.get(label), metric, column.mixed) for column, metric in headings)]
        for label in row_labels_in_order(columns)
    ]
    errors = f"as the mean ± standard deviation over {printable(over)}" if over else "with 95% intervals"
    return Table(f"Models by datasets, {errors}", [["model"], *header], rows)


def details(column: Column) -> Table:
    metrics = [metric for metric in METRICS if metric not in COMPARISONS]
    metrics = _present(column.figures, [*metrics, "size_bytes", "bits_per_weight"])
    rows: list[list[str | Cell | None]] = [
        [label, *_cells(column, figure, metrics)] for label, figure in column.rows.items()
    ]
    return Table(column.title, [["model"], *([heading(metric)] for metric in metrics)], rows)


def comparison(column: Column, wanted: Sequence[str] = LEADING) -> Table:
    """Each reference, and then its candidates. It has no rows if no figure had one."""
    metrics = _present([figure for group in column.by_reference.values() for figure in group], list(wanted))
    intervals = _WITH_INTERVAL if wanted == LEADING else metrics
    has_means = any(len(figure.members) > 1 for figure in column.figures)
    rows: list[list[str | Cell | None]] = []
    for reference, figures in column.by_reference.items():
        own = _reference_metrics(figures[0])
        rows.append([f"{reference} (reference)", *(cell(figures[0], metric, [], own, False) for metric in metrics)])
        rows[-1] += [None] * has_means
        for figure in figures:
            marked = next(metric for metric in metrics if not is_count(metric))
            cells = [cell(figure, one, column.mixed * (one == marked), interval=one in intervals) for one in metrics]
            rows.append([column.labels[figure], *cells, *[str(len(figure.members))] * has_means])
    header = [["model"], *([heading(metric)] for metric in metrics), *[["runs"]] * has_means]
    return Table(f"Against a reference: {column.title}", header, rows, is_whole=True)


def domains(column: Column) -> Table:
    """KL divergence in each domain or, without a reference, the column's first metric."""
    figures = [figure for group in column.by_reference.values() for figure in group] or list(column.rows.values())
    figures = [figure for figure in figures if figure.breakdown["domains"]]
    metric = domain_metric(column)
    names = list(dict.fromkeys(name for figure in figures for name in figure.breakdown["domains"]))
    rows: list[list[str | Cell | None]] = []
    for figure in figures:
        parts = [figure.breakdown["domain_mean"], *(figure.breakdown["domains"].get(name, {}) for name in names)]
        rows.append([column.labels[figure], *(cell(figure, metric, [], part) for part in parts)])
    header = [["model"], ["mean over domains"], *([printable(name)] for name in names)]
    return Table(f"By domain, {heading(metric)}: {column.title}", header, rows)


def domain_metric(column: Column) -> str:
    return "kl_divergence" if column.by_reference else headlines(column)[0]


def _reference_metrics(candidate: Figure) -> dict[str, Any]:
    """What a candidate's result says of its reference."""
    own = {key.removeprefix("reference_"): value for key, value in candidate.metrics.items() if "reference_" in key}
    identical = {"perplexity_ratio": 1, "kl_divergence": 0, "top1_agreement": 1}
    known = {key: value for key, value in own.items() if not key.endswith("_sd")}
    return known | identical | {"tokens_scored": candidate.metrics["tokens_scored"]}


def cautions(columns: list[Column]) -> list[str]:
    """Where the tables invite a comparison that does not hold."""
    found = []
    by_dataset = defaultdict(list)
    for column in columns:
        by_dataset[column.dataset].append(column.settings)
    for dataset, settings in by_dataset.items():
        keys = differing(settings)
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
    return [metric for metric in metrics if any(cell(figure, metric, []) for figure in figures)]
