"""Groups figures into the columns of a table. Only figures that may be compared share one."""

import json
import re
from collections import defaultdict
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from stages.definition import RUN_FACTS
from stages.reporting import format1
from stages.reporting.figures import Figure, settings_key
from stages.reporting.formatting import printable, setting
from stages.reporting.rows import differing_facts, distinct_results, newest_first, reference_labels, row_labels

# Facts about the model that are marked where they differ within a column.
MARKED = (*RUN_FACTS, "scorer", "tokenizer")
Group = tuple[dict[str, Any], list[Figure]]  # the settings of a column, and its figures


@dataclass(frozen=True)
class Column:
    """One text, scored in one way."""

    settings: dict[str, Any]  # with the labels of its dataset, split and protocol
    qualifiers: str  # the protocol, seqlen, and whatever else tells it from its neighbours
    labels: dict[Figure, str]  # each figure's row
    references: dict[Figure, str]  # the name of the reference, for each figure that has one

    @property
    def figures(self) -> list[Figure]:
        return list(self.labels)

    @property
    def dataset(self) -> str:
        return printable(self.settings["dataset"])

    @property
    def title(self) -> str:
        return f"{self.dataset} ({self.qualifiers})"

    @cached_property
    def mixed(self) -> list[str]:
        """The facts about the model in which its figures differ."""
        return differing_facts(self.figures, MARKED)

    @cached_property
    def by_reference(self) -> dict[str, list[Figure]]:
        """The figures that have a reference, under its name."""
        groups = defaultdict(list)
        for figure in self.labels:
            if figure.reference:
                groups[self.references[figure]].append(figure)
        return dict(groups)

    @cached_property
    def contests(self) -> list[list[Figure]]:
        """The standing figures that are ranked against each other: those of each reference, or else all."""
        groups = list(self.by_reference.values()) or [list(self.rows.values())]
        return list(filter(None, ([figure for figure in group if not figure.superseded] for group in groups)))

    @cached_property
    def rows(self) -> dict[str, Figure]:
        """One figure for each row. A model that was scored both alone and beside a reference is shown once."""
        rows: dict[str, Figure] = {}
        for figure, label in self.labels.items():
            rows.setdefault(label, figure)
        return rows


def known_facts(figure: Figure) -> dict[str, Any]:
    return {key: value for key, value in figure.definition.model.flat().items() if value is not None}


def row_order(figure: Figure, label: str) -> tuple[Any, ...]:
    """The caller's order, or else that of the names, in which w4 comes before w16."""
    words = [(int(part), "") if index % 2 else (0, part) for index, part in enumerate(re.split("([0-9]{1,18})", label))]
    return figure.place or 0, words, label


def differing(columns: list[dict[str, Any]]) -> list[str]:
    """The settings in which these columns differ. Across formats, only those that both record can be compared."""
    keys = {key for settings in columns for key in settings}
    if len({settings.get("format") for settings in columns}) > 1:
        keys &= {"format", "dataset", "split", "protocol", *format1.SHARED_SETTINGS}
    return [key for key in sorted(keys) if len({repr(settings.get(key)) for settings in columns}) > 1]


def arrange(figures: list[Figure]) -> list[Column]:
    """The columns, in an order that does not depend on that of the figures."""
    figures = list(dict.fromkeys(figures))
    groups = _merge_format1([part for group in _by_settings(figures) for part in _by_scored_tokens(group)])
    labels = row_labels(figures, [distinct_results(members) for _, members in groups])
    references = reference_labels(list(labels))
    everything = [settings | _column_labels(members) for settings, members in groups]

    neighbours = defaultdict(list)
    for settings in everything:
        neighbours[settings["dataset"], settings["protocol"]].append(settings)
    distinguishing = {labels: differing(group) for labels, group in neighbours.items()}
    columns = []
    for settings, (_, members) in zip(everything, groups, strict=True):
        keys = ["seqlen", *(key for key in ("stride", "limit", "budget", "format", "recipe") if settings.get(key))]
        keys += [key for key in distinguishing[settings["dataset"], settings["protocol"]] if key != "recipe"]
        named = [setting(key, settings.get(key)) for key in dict.fromkeys(keys) if key != "format" or key in settings]
        shown = sorted((figure for figure in members if figure in labels), key=lambda one: _order(one, labels[one]))
        qualifiers = ", ".join([printable(settings["protocol"]), *named])
        columns.append(Column(settings, qualifiers, {figure: labels[figure] for figure in shown}, references))
    return sorted(columns, key=lambda one: (one.dataset, one.settings["protocol"], one.settings["seqlen"], one.title))


def _by_settings(figures: list[Figure]) -> list[Group]:
    groups = defaultdict(list)
    for figure in figures:
        groups[settings_key(figure)].append(figure)
    return [(json.loads(settings), members) for settings, members in groups.items()]


def _by_scored_tokens(group: Group) -> list[Group]:
    """Under one tokenizer, equal settings must score the same tokens. Figures from other code may not have."""
    settings, figures = group
    tokenizers = {figure.definition.model.tokenizer for figure in figures}
    if len({(figure.definition.model.tokenizer, figure.scored_digest) for figure in figures}) == len(tokenizers):
        return [group]
    parts = defaultdict(list)
    for figure in figures:
        parts[f"{figure.metrics['tokens_scored']}:{figure.scored_digest}"].append(figure)
    return [(settings | {"scored_tokens": tokens}, members) for tokens, members in parts.items()]


def _merge_format1(groups: list[Group]) -> list[Group]:
    """A column of format 1 joins a current one if a figure of each shows that they score the same tokens alike."""
    merged = [(settings, list(figures)) for settings, figures in groups if not figures[0].is_format1]
    current = {_evidence(figure): figures for _, figures in merged for figure in figures}
    for settings, figures in groups:
        if figures[0].is_format1:
            twins = [current[evidence] for evidence in map(_evidence, figures) if evidence in current]
            if twins:
                twins[0].extend(figures)
            else:
                merged.append((settings, figures))
    return merged


def _evidence(figure: Figure) -> tuple[Any, ...]:
    definition, metrics = figure.definition, figure.metrics
    settings = [definition.settings.get(key) for key in format1.SHARED_SETTINGS]
    text = [figure.scored_digest, metrics["words_scored"], metrics["bytes_scored"]]
    return (definition.labels.protocol, definition.model.tokenizer, *settings, *text)


def _column_labels(figures: list[Figure]) -> dict[str, str]:
    """One text may have gone by several names, such as those of a folder before and after it was renamed."""
    labels = [asdict(figure.definition.labels) for figure in newest_first(figures)]
    keys = ("dataset", "split", "protocol")
    joined = {key: " / ".join(dict.fromkeys(str(one[key]) for one in labels)) for key in keys}
    if recipes := sorted({one["recipe"] for one in labels} - {None}):
        joined["recipe"] = "+".join(recipes)
    return joined


def _order(figure: Figure, label: str) -> tuple[Any, ...]:
    return *row_order(figure, label), figure.reference or "", figure.command, json.dumps(figure.metrics)
