"""The table model, and the tables of a study. What a table holds does not depend on its format."""

import difflib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from stages.messages import UserError, printable
from stages.reporting.columns import Column, grouped
from stages.reporting.explanations import about_sources
from stages.reporting.formatting import heading, in_words, number, spread
from stages.reporting.rows import Row, Scores
from stages.reporting.study import Study
from stages.result.comparison import Totals, differences, totals
from stages.scoring.metrics import METRICS, mean_over_domains

MEAN = "mean"  # the heading of the mean over tasks
_ACCURACIES = ("accuracy", "last_token_accuracy")


@dataclass(frozen=True)
class Cell:
    metric: str
    metrics: dict[str, Any]  # the row's in this column, or in one domain of it
    scores: Scores | None = None  # what it comes from, unless the metric is one of the model
    is_best: bool = False
    is_blank: bool = False  # a reference's comparison with itself
    runs: int | None = None  # set if its mean has fewer runs than the rest of its row

    @property
    def value(self) -> float | None:
        return self.metrics[self.metric]

    @property
    def text(self) -> str:
        return "" if self.is_blank else number(self.metric, self.value)

    @property
    def bounds(self) -> list[float | None]:
        keys = (f"{self.metric}_low", f"{self.metric}_high")
        return [self.metrics[key] for key in keys if key in self.metrics and not self.is_blank]

    @property
    def interval(self) -> str:
        return f"[{', '.join(number(self.metric, bound) for bound in self.bounds)}]" if self.bounds else ""

    @property
    def spread(self) -> str:
        """The standard deviation of a mean over a tag, as text."""
        deviation = self.metrics.get(f"{self.metric}_sd")
        text = "" if deviation is None or METRICS[self.metric].is_count else f"± {spread(self.metric, deviation)}"
        return text if self.runs is None else f"{text} (n={self.runs})".strip()


@dataclass(frozen=True)
class Heading:
    name: str
    column: Column | None = None  # the text whose group of columns it is in
    metric: str | None = None
    is_mean: bool = False  # over the tasks

    @property
    def group(self) -> str:
        return self.column.heading if self.column else MEAN * self.is_mean


@dataclass(frozen=True)
class Table:
    """The first `labels` columns name a row. The others hold cells, text, or None where there is no number."""

    caption: str
    headings: list[Heading]
    rows: list[list[str | Cell | None]]
    labels: int = 1
    references: int = 0  # how many of the first rows are references
    intervals: bool = False  # whether text formats show them
    setup: list[str] = field(default_factory=list)  # sentences on how each text was scored
    notes: list[str] = field(default_factory=list)

    @property
    def groups(self) -> list[tuple[str, int]]:
        """Each run of headings in one group, and its length."""
        runs: list[tuple[str, int]] = []
        for one in self.headings:
            is_same = runs and runs[-1][0] == one.group
            runs = [*runs[:-1], (one.group, runs[-1][1] + 1)] if is_same else [*runs, (one.group, 1)]
        return runs

    @property
    def cells(self) -> list[Cell]:
        return [cell for row in self.rows for cell in row if isinstance(cell, Cell)]

    def folded(self, widths: Sequence[float], limit: float) -> list["Table"]:
        """Parts that are each no wider than `limit` and repeat the labels. A group is cut only if it must be."""
        labels, parts = list(range(self.labels)), [[]]  # type: ignore[var-annotated]
        for group in grouped(range(self.labels, len(self.headings)), lambda index: self.headings[index].group):
            for piece in [group] if sum(widths[i] for i in labels + group) <= limit else [[i] for i in group]:
                if parts[-1] and sum(widths[index] for index in labels + parts[-1] + piece) > limit:
                    parts.append([])
                parts[-1] += piece
        return [self._only(labels + part) for part in parts]

    def _only(self, indices: list[int]) -> "Table":
        rows = [[row[index] for index in indices] for row in self.rows]
        return replace(self, headings=[self.headings[index] for index in indices], rows=rows)


def checked_metrics(study: Study, metrics: Any) -> list[str] | None:
    """The names that a user gave, as a list or parted by commas."""
    if metrics is None:
        return None
    names = [str(name).strip() for name in (metrics.split(",") if isinstance(metrics, str) else metrics)]
    names = list(dict.fromkeys("size_bytes" if name == "size" else name for name in names))
    if not names:
        raise UserError("metrics is empty. Name some, such as perplexity and kl_divergence, or leave it out.")
    for name in names:
        if name not in METRICS:
            close = difflib.get_close_matches(name, METRICS, 1) or [one for one in METRICS if one.startswith(name)]
            advice = f"Did you mean {close[0]}?" if close else f"Choose from {', '.join(METRICS)}."
            raise UserError(f"There is no metric named {name!r}. {advice}")
        if study.results and not any(name in result.metrics for result in study.results):
            raise UserError(f"No result has {name}." + " It needs a reference." * METRICS[name].needs_reference)
    return names


def usual_metrics(column: Column) -> list[str]:
    """What is published for the column's protocol, and one metric that compares across tokenizers if those differ."""
    known = {name for result in column.results for name in result.metrics}
    if accuracies := [name for name in _ACCURACIES if name in known]:
        return accuracies
    is_harness = column.settings["protocol"] == "lm_eval" or column.settings.get("words") == "harness"
    names = ["adjusted_perplexity", *["word_perplexity"] * is_harness, "perplexity"]
    names += [*["bits_per_byte"] * column.has_mixed_tokenizers, "kl_divergence"]
    names += ["kl_estimate"] * any("kl_divergence" not in result.metrics for result in column.results)
    return [name for name in names if name in known]


def main_table(
    study: Study, metrics: Sequence[str] | None = None, intervals: bool = False, columns: list[Column] | None = None
) -> Table:
    """A row for each model, the references first, and a group of columns for each text."""
    columns = study.columns if columns is None else columns
    rows = [row for row in study.rows if any(column in row.cells for column in columns)]
    of_model = [name for name in metrics if METRICS[name].of_model] if metrics else ["size_bytes"]
    parts = [(Heading(_short(name), None, name), _model_cells(rows, name)) for name in of_model]
    if study.over:
        parts.append((Heading("runs"), [None if row.is_reference else str(_runs(row)) for row in rows]))
    for column in columns:
        for name in [name for name in metrics if not METRICS[name].of_model] if metrics else usual_metrics(column):
            parts.append((Heading(_short(name), column, name), _text_cells(rows, column, name)))
    parts += [(Heading(_short(name), None, name, True), cells) for name, cells in _means(rows, columns, metrics)]
    parts = [(one, cells) for one, cells in parts if any(isinstance(cell, str) or _is_shown(cell) for cell in cells)]
    headings = [Heading(printable(name)) for name in ("model", *study.tags)] + [one for one, _ in parts]
    labels = [[row.label, *(printable(str(row.tags.get(tag, ""))) for tag in study.tags)] for row in rows]
    body = [[*labels[index], *(cells[index] for _, cells in parts)] for index in range(len(rows))]
    references = sum(row.is_reference for row in rows)
    caption = _caption(study, headings, intervals)
    return Table(caption, headings, body, 1 + len(study.tags), references, intervals, _setup(columns), study.notes)


def _means(rows: list[Row], columns: list[Column], metrics: Sequence[str] | None) -> Iterator[tuple[str, list[Any]]]:
    """The unweighted mean over tasks, for each row with as many runs of each. There is none if a task appears twice."""
    columns = [column for column in columns if column.settings.get("windows") in ("choices", "passages")]
    for name in (name for name in metrics or ["accuracy"] if name in ("accuracy", "accuracy_norm", "answer_flips")):
        tasks = [column for column in columns if any(name in result.metrics for result in column.results)]
        if len(tasks) < 2 or len({column.dataset for column in tasks}) < len(tasks):
            continue
        cells = {}
        whole = [row for row in rows if all(task in row.cells and name in row.cells[task].metrics for task in tasks)]
        for row in (row for row in whole if len({len(row.cells[task].results) for task in tasks}) == 1):
            keys = (name, f"{name}_low", f"{name}_high")
            each = [{key: row.cells[task].metrics.get(key) for key in keys} for task in tasks]
            cells[row] = Cell(name, mean_over_domains(each))
        yield (
            name,
            list(map((_with_best_marked(cells) if all(task.is_one_text for task in tasks) else cells).get, rows)),
        )


def _short(metric: str) -> str:
    return METRICS[metric].short or heading(metric)


def _is_shown(cell: Any) -> bool:
    return cell is not None and not cell.is_blank


def _runs(row: Row) -> int:
    return max(len(scores.results) for scores in row.cells.values())


def _model_cells(rows: list[Row], metric: str) -> list[Any]:
    values = [row.metric(metric) for row in rows]
    return [None if value is None else Cell(metric, {metric: value}) for value in values]


def _text_cells(rows: list[Row], column: Column, metric: str) -> list[Any]:
    cells: dict[Row, Cell] = {}
    for row in (row for row in rows if column in row.cells):
        scores, is_blank = row.cells[column], row.is_reference and METRICS[metric].needs_reference
        if metric in scores.metrics or is_blank:
            runs = len(scores.results) if len(scores.results) < _runs(row) else None
            itself = {metric: float(metric in ("perplexity_ratio", "top1_agreement"))}
            cells[row] = Cell(metric, itself if is_blank else scores.metrics, scores, is_blank=is_blank, runs=runs)
    return list(map((_with_best_marked(cells) if has_a_best(column, metric) else cells).get, rows))


def has_a_best(column: Column, metric: str) -> bool:
    """Models of different tokenizers are ranked only on the same text, and not per token."""
    if METRICS[metric].needs_reference or not column.has_mixed_tokenizers:
        return True
    return column.is_one_text and metric not in ("perplexity", "token_perplexity", "loss")


def _with_best_marked(cells: dict[Row, Cell]) -> dict[Row, Cell]:
    """Mark the best value, and any that prints the same. References and outdated weights are not considered."""
    rivals = [row for row, cell in cells.items() if not (row.is_reference or row.is_outdated or cell.value is None)]
    marked = dict(cells)
    for group in grouped(rivals, lambda row: row.reference if METRICS[cells[row].metric].needs_reference else None):
        metric = cells[group[0]].metric
        if (best := METRICS[metric].best) and len({cells[row].text for row in group}) > 1:
            text = number(metric, best(cells[row].value for row in group))
            marked |= {row: replace(cells[row], is_best=True) for row in group if cells[row].text == text}
    return marked


def _caption(study: Study, headings: list[Heading], intervals: bool) -> str:
    metrics = list(dict.fromkeys(one.metric for one in headings if one.column and one.metric))
    texts = list(dict.fromkeys(one.group for one in headings if one.column))
    what = in_words([heading(name) for name in metrics], 9) or "the models"
    caption = f"{what[0].upper()}{what[1:]}" + (f" on {in_words(texts)}." if texts else ".")
    if means := [one.metric for one in headings if one.is_mean]:
        tasks = [one.group for one in headings if one.column and one.metric == means[0]]
        caption += f" The mean is over {in_words(tasks, 12)}."
    if references := [row.label for row in study.references]:
        caption += f" The reference{'s are' if len(references) > 1 else ' is'} {in_words(references)}."
    if len(references) > 1 and any(METRICS[name].needs_reference for name in metrics):
        caption += " A metric that needs a reference is ranked for each reference apart."
    if study.over:
        caption += f" ± is the standard deviation over {printable(study.over)}."
    return caption + " Intervals are 95%." * intervals


def _setup(columns: list[Column]) -> list[str]:
    def described(column: Column) -> str:
        counts = {result.metrics.get("questions") for result in column.results}
        count = f", {counts.pop():,} questions" if len(counts) == 1 and None not in counts else ""
        return f"{column.described(column.named_keys)}{count}. {about_sources(column)}".strip()

    return [
        f"{in_words([one.heading for one in group])}: {described(group[0])}" for group in grouped(columns, described)
    ]


def other_tables(study: Study, column: Column) -> dict[str, Table]:
    """The column's other tables that have any rows, by a word for their files."""
    study = replace(study, tags=())
    shown = {name: metric for name, metric in METRICS.items() if not metric.on_request}
    own = [name for name, metric in shown.items() if not metric.needs_reference]
    compared = [name for name, metric in shown.items() if metric.needs_reference]
    comparison = main_table(study, compared, True, [column])
    tables = {
        "comparison": replace(comparison, rows=comparison.rows[comparison.references :], references=0, notes=[]),
        "neighbours": _neighbours(study, column),
        "domains": domain_table(study, column),
        "units": replace(main_table(study, own, True, [column]), notes=[]),
    }
    return {kind: table for kind, table in tables.items() if table.rows and any(map(_is_content, table.headings))}


def _is_content(one: Heading) -> bool:
    return one.name not in ("model", "runs")


def ranking_metric(study: Study, column: Column) -> str:
    has_kl = any("kl_divergence" in result.metrics for result in column.results)
    return "kl_divergence" if has_kl and study.contests(column) else usual_metrics(column)[0]


def domain_table(study: Study, column: Column) -> Table:
    metric = ranking_metric(study, column)
    rows = [row for row in study.rows_in(column) if metric in row.cells[column].domain_mean]
    rows = [row for row in rows if row.cells[column].domains and not (row.is_reference and metric == "kl_divergence")]
    names = list(dict.fromkeys(name for row in rows for name in row.cells[column].domains))
    by_domain = []
    for name in (None, *names):
        parts = {
            row: row.cells[column].domains.get(name, {}) if name else row.cells[column].domain_mean for row in rows
        }
        cells = {row: Cell(metric, part, row.cells[column]) for row, part in parts.items() if metric in part}
        by_domain.append(_with_best_marked(cells) if has_a_best(column, metric) else cells)
    body: list[list[Any]] = [[row.label, *(cells.get(row) for cells in by_domain)] for row in rows]
    headings = [Heading(printable(name)) for name in ("model", "mean over domains", *names)]
    what = heading(metric)
    return Table(f"{what[0].upper()}{what[1:]} in each domain of {column.heading}.", headings, body, intervals=True)


def totals_of(scores: Scores) -> dict[str, Totals]:
    return totals(scores.results, scores.prefix)


def _neighbours(study: Study, column: Column) -> Table:
    """Pair each model with the next best, ranked by KL divergence if there is a reference, else by loss or accuracy."""
    shown = {"perplexity_ratio": "perplexity ratio", "kl_difference": "KL difference"}
    shown |= {"accuracy_difference": "accuracy difference"}
    key = "kl_divergence" if ranking_metric(study, column) == "kl_divergence" else "loss"
    is_task = column.settings.get("windows") == "choices"
    key, sign = ("accuracy", -1) if is_task and key == "loss" else (key, 1)
    rows = []
    used: dict[str, None] = {}
    for contest in study.contests(column):
        for same_tokens in grouped(contest, lambda row: row.cells[column].results[0].scored_digest):
            ranked = sorted(same_tokens, key=lambda row: sign * (row.cells[column].metrics.get(key) or 0))
            each = [totals_of(row.cells[column]) for row in ranked]
            for (better, worse), (first, second) in zip(pairwise(ranked), pairwise(each), strict=True):
                found = differences(second, first)
                used |= {name: None for name in shown if found[name] is not None}
                rows.append(([better.label, worse.label, verdict(found, shown)], found, _flips(first, second, column)))
    has_flips = any(flips for *_, flips in rows)
    body: list[list[Any]] = [
        [*labels, *(difference_text(found, name) for name in used), *[flips] * has_flips]
        for labels, found, flips in rows
    ]
    names = ["model", "the next", "do they differ?", *map(shown.__getitem__, used), *["answers that flip"] * has_flips]
    caption = f"Each model and the next best on {column.heading}: the next against the model, with 95% intervals."
    return Table(caption, list(map(Heading, names)), body, labels=2)


def verdict(found: dict[str, Any], shown: dict[str, str]) -> str:
    tested = [name for name in shown if found[f"{name}_low"] is not None]
    clear = [
        name for name in tested if not found[f"{name}_low"] <= (name == "perplexity_ratio") <= found[f"{name}_high"]
    ]
    if clear:
        return f"yes, in {in_words([shown[name].split()[0] for name in clear])}"
    return "not clearly" if tested else "too few windows"


def difference_text(found: dict[str, Any], name: str) -> str | None:
    values = [found[name + end] for end in ("", "_low", "_high") if found[name + end] is not None]
    style = {"perplexity_ratio": ".5g", "kl_difference": "+.3g", "accuracy_difference": "+.2%"}[name]
    texts = [format(value, style) for value in values]
    return f"{texts[0]} [{', '.join(texts[1:])}]" if texts[1:] else next(iter(texts), None)


def _flips(first: dict[str, Totals], second: dict[str, Totals], column: Column) -> str | None:
    """The share of passages or questions that only one of the two gets right."""
    has_answers = column.settings.get("passage") or column.settings.get("windows") == "choices"
    if not (has_answers and "correct" in first and "correct" in second):
        return None
    return f"{(first['correct'].sums[:, None] != second['correct'].sums[None]).mean():.2%}"
