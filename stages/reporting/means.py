"""Replaces the results that differ only in one tag, such as the seed, by their mean and spread."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from stages.messages import UserError
from stages.reporting.columns import Column
from stages.reporting.figures import Figure
from stages.reporting.formatting import printable, setting


@dataclass(frozen=True)
class Mean(Figure):
    """Its own folder is its first member's. Where a figure has an interval, it has a standard deviation."""

    of: tuple[Figure, ...] = ()

    @property
    def members(self) -> tuple[Figure, ...]:
        return self.of

    @cached_property
    def metrics(self) -> dict[str, Any]:
        return _mean_and_spread([member.metrics for member in self.of])

    @cached_property
    def breakdown(self) -> dict[str, Any]:
        each = [member.breakdown for member in self.of]
        domains = {name: _mean_and_spread([one["domains"][name] for one in each]) for name in each[0]["domains"]}
        return {"domains": domains, "domain_mean": _mean_and_spread([one["domain_mean"] for one in each])}

    def array(self, name: str) -> np.ndarray:
        if name == "targets":
            return super().array(name)
        return np.sum([member.array(name) for member in self.of], axis=0) / len(self.of)


def over_tag(columns: list[Column], tag: str) -> list[Column]:
    """Results are averaged if they share a column, a reference, a tokenizer and all their other tags."""
    tagged = [figure for column in columns for figure in column.figures if tag in figure.tags and not figure.superseded]
    if columns and not tagged:
        known = sorted({name for column in columns for figure in column.figures for name in figure.tags})
        raise UserError(f"No result has the tag {tag!r}. Their tags are: {', '.join(known) or 'none'}.")
    names = _group_names(tagged, columns, tag)
    return [_averaged(column, names, tag) for column in columns]


def _group_names(figures: list[Figure], columns: list[Column], tag: str) -> dict[Figure, str]:
    """A group is named by its other tags. Where those do not tell models apart, what their names share does."""
    column_of = {figure: index for index, column in enumerate(columns) for figure in column.figures}
    by_tags = defaultdict(list)
    for figure in figures:
        by_tags[tuple(sorted((name, str(value)) for name, value in figure.tags.items() if name != tag))].append(figure)
    names = {}
    for others, group in by_tags.items():
        places = {(column_of[one], one.reference, str(one.tags[tag])) for one in group}
        stems = {one: _without(columns[column_of[one]].labels[one], one, tag) for one in group}
        needs_name = len(places) < len(group) or (not others and len(set(stems.values())) == 1)
        described = [setting(name, value) for name, value in group[0].tags.items() if name != tag]
        for figure in group:
            names[figure] = ", ".join([stems[figure], *described] if needs_name else described) or f"mean over {tag}"
    return names


def _without(label: str, figure: Figure, tag: str) -> str:
    """The row's name without the tag's value, so that w4-s0 and w4-s1 are both w4-s*."""
    name = label.partition(" #")[0]
    before, found, after = name.rpartition(printable(str(figure.tags[tag])))
    is_whole_number = not before[-1:].isdigit() and not after[:1].isdigit()
    return f"{before}*{after}" if found and is_whole_number else name


def _averaged(column: Column, names: dict[Figure, str], tag: str) -> Column:
    groups: dict[Any, list[Figure]] = defaultdict(list)
    for figure in column.figures:
        alike = names.get(figure), column.references.get(figure), figure.definition.model.tokenizer
        groups[alike if figure in names else figure].append(figure)
    labels, references = {}, {}
    for group in groups.values():
        first = figure = group[0]
        if first in names:
            if len({str(member.tags[tag]) for member in group}) < len(group):
                raise UserError(
                    f"{', '.join(column.labels[member] for member in group)} have the same tags, {tag} included, so "
                    "their mean would mix different models. Give each a tag that tells it apart."
                )
            command = "\n".join(member.command for member in group)
            figure = Mean(first.folder, names[first], command, place=first.place, of=tuple(group))
        labels[figure] = names.get(first, column.labels[first])
        if first.reference:
            references[figure] = column.references[first]
    return replace(column, labels=labels, references=references)


def _mean_and_spread(members: list[dict[str, Any]]) -> dict[str, Any]:
    """Each metric's mean and, as X_sd, its sample standard deviation. An overflow in one member is one in the mean."""
    if len(members) == 1:
        return members[0]
    means: dict[str, Any] = {}
    for name, first in members[0].items():
        if isinstance(first, bool):
            means[name] = first
        elif not name.endswith(("_low", "_high")) and all(name in member for member in members):
            values = np.array([member[name] for member in members], float)
            is_finite = np.isfinite(values).all()
            means[name] = float(values.mean()) if is_finite else None
            if is_finite:
                means[f"{name}_sd"] = float(values.std(ddof=1))
    return means
