"""Which charts a report has, and what their files are called."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from stages.reporting import tables
from stages.reporting.charts import profiles, tradeoff
from stages.reporting.charts.canvas import Chart
from stages.reporting.columns import Column
from stages.reporting.rows import Row, Scores
from stages.reporting.study import Study
from stages.scoring.metrics import METRICS

_FOLLOW_SEQLEN = ("seqlen", "stride", "scored_tokens")


@dataclass
class Gallery:
    leading: list[Chart] = field(default_factory=list)  # those of the main table
    details: dict[Column, list[Chart]] = field(default_factory=dict)

    @property
    def charts(self) -> list[Chart]:
        return [*self.leading, *(chart for charts in self.details.values() for chart in charts)]


def file_stem(kind: str, column: Column, used: Counter[str]) -> str:
    """Make a file name of a user's text, keeping only its plain characters."""
    stem = "-".join(re.findall("[a-z0-9]+", f"{kind} {column.dataset}".lower()))[:80]
    used[stem] += 1
    return stem if used[stem] == 1 else f"{stem}_{used[stem]}"


def draw_all(study: Study, metrics: list[str] | None, x: str | None, series: str | None) -> Gallery:
    gallery, used = Gallery(), Counter[str]()
    axis = tradeoff.Axis.of(study, x, series)
    for column in study.columns:
        details, ranking = [], tables.ranking_metric(study, column)
        kind = "kl" if ranking == "kl_divergence" else "quality"
        for contest in study.contests(column):
            for metric in _leading_metrics(study, column, metrics, has_own_axis=x is not None):
                word = "kl" if metric == "kl_divergence" else metric if x or metrics else "quality"
                name = file_stem(f"{word}-by-{axis.word}", column, used)
                gallery.leading += filter(None, [tradeoff.draw(name, column, contest, metric, axis)])
            scores, where = _by_label(contest, column), _where(column, contest[0])
            if contest[0].cells[column].domains:
                details.append(profiles.by_domain(file_stem(f"{kind}-by-domain", column, used), where, scores, ranking))
            if kind == "kl" and column.settings.get("windows") != "choices":
                details.append(profiles.by_position(file_stem("kl-by-position", column, used), where, scores))
        name, everyone = file_stem("intervals", column, used), _by_label(study.rows_in(column), column)
        details.append(profiles.intervals(name, column.heading, everyone, tables.usual_metrics(column)[0]))
        gallery.details[column] = details
    for column, row, lines in _seqlen_series(study):
        where = f"{column.dataset}, against {row.reference.label if row.reference else ''}"
        gallery.details[column].append(profiles.by_seqlen(file_stem("kl-by-seqlen", column, used), where, lines))
    return gallery


def _leading_metrics(study: Study, column: Column, metrics: list[str] | None, has_own_axis: bool) -> list[str]:
    if metrics:
        return [name for name in metrics if not METRICS[name].is_count]
    if has_own_axis:
        return tables.usual_metrics(column)
    if column.has_mixed_tokenizers:
        return ["bits_per_byte"]
    return [tables.ranking_metric(study, column)]


def _by_label(rows: list[Row], column: Column) -> dict[str, Scores]:
    return {row.label: row.cells[column] for row in rows}


def _where(column: Column, row: Row) -> str:
    return f"{column.heading}, against {row.reference.label}" if row.reference else column.heading


def _seqlen_series(study: Study) -> list[tuple[Column, Row, dict[str, list[Scores]]]]:
    """For the columns that differ only in the length of their windows, each model's scores against one reference."""
    groups: dict[tuple[str, Row], tuple[Column, Row, dict[str, list[Scores]]]] = {}
    for column in sorted(study.columns, key=lambda column: column.settings["seqlen"]):
        settings = repr(sorted((key, value) for key, value in column.settings.items() if key not in _FOLLOW_SEQLEN))
        for row in (row for contest in study.contests(column) for row in contest):
            if row.reference and "kl_divergence" in row.cells[column].metrics:
                *_, lines = groups.setdefault((settings, row.reference), (column, row, defaultdict(list)))
                lines[row.label].append(row.cells[column])
    return [group for group in groups.values() if any(map(_has_several_lengths, group[2].values()))]


def _has_several_lengths(line: list[Scores]) -> bool:
    return len({scores.results[0].settings["seqlen"] for scores in line}) > 1
