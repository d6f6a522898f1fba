"""Which charts a report has, and what their files are called."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from stages.reporting import tables
from stages.reporting.charts import profiles
from stages.reporting.charts.canvas import Chart, colours_for
from stages.reporting.charts.size import by_size
from stages.reporting.columns import Column
from stages.reporting.figures import Figure

_FOLLOW_SEQLEN = ("seqlen", "stride", "scored_tokens")


@dataclass
class Gallery:
    """The lists have an entry for each column."""

    leading: list[list[Chart]] = field(default_factory=list)
    details: list[list[Chart]] = field(default_factory=list)
    by_seqlen: list[tuple[str, Chart]] = field(default_factory=list)  # each under its dataset's name

    @property
    def charts(self) -> list[Chart]:
        return [chart for some in self.leading + self.details for chart in some] + [one for _, one in self.by_seqlen]


def draw_all(columns: list[Column]) -> Gallery:
    gallery, used = Gallery(), Counter[str]()
    colours = colours_for(_best_first(columns))

    def name(kind: str, column: Column) -> str:
        """Only plain characters of a user's text reach a file's name."""
        stem = "-".join([kind, *re.findall("[a-z0-9]+", column.dataset.lower())])[:80]
        used[stem] += 1
        return stem if used[stem] == 1 else f"{stem}_{used[stem]}"

    for column in columns:
        leading: list[Chart] = []
        details = []
        for contest in column.contests:
            rows, metric = {column.labels[figure]: figure for figure in contest}, _size_metric(column)
            kind = "kl" if column.by_reference else "quality"
            leading += filter(None, [by_size(name(f"{kind}-by-size", column), column.title, rows, metric)])
            if contest[0].breakdown["domains"]:
                details.append(
                    profiles.by_domain(name(f"{kind}-by-domain", column), rows, tables.domain_metric(column))
                )
            if column.by_reference:
                details.append(profiles.by_position(name("kl-by-position", column), rows, colours))
        details.append(profiles.intervals(name("intervals", column), column.rows, tables.headlines(column)[0], colours))
        gallery.leading.append(leading)
        gallery.details.append(details)
    for column, series in _seqlen_series(columns):
        gallery.by_seqlen.append((column.dataset, profiles.by_seqlen(name("kl-by-seqlen", column), series, colours)))
    return gallery


def _size_metric(column: Column) -> str:
    if column.by_reference:
        return "kl_divergence"
    return "bits_per_byte" if "tokenizer" in column.mixed else "perplexity"


def _best_first(columns: list[Column]) -> list[str]:
    ranked = (sorted((figure.metrics["loss"], label) for label, figure in column.rows.items()) for column in columns)
    return list(dict.fromkeys(label for pairs in ranked for _, label in pairs))


def _seqlen_series(columns: list[Column]) -> list[tuple[Column, dict[str, list[Figure]]]]:
    """For the columns that differ only in the length of their windows, each model's figures against one reference."""
    groups: dict[str, tuple[Column, dict[str, list[Figure]]]] = {}
    for column in sorted(columns, key=lambda column: column.settings["seqlen"]):
        settings = sorted((key, value) for key, value in column.settings.items() if key not in _FOLLOW_SEQLEN)
        for contest in column.contests if column.by_reference else []:
            _, series = groups.setdefault(repr([settings, column.references[contest[0]]]), (column, defaultdict(list)))
            for figure in contest:
                series[column.labels[figure]].append(figure)
    return [(column, series) for column, series in groups.values() if any(map(_has_several_lengths, series.values()))]


def _has_several_lengths(figures: list[Figure]) -> bool:
    return len({figure.definition.settings["seqlen"] for figure in figures}) > 1
