"""Groups results into rows. A row is one set of weights, run in one way, against at most one reference."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePath
from typing import Any

import numpy as np

from stages.messages import UserError, printable
from stages.reporting.columns import Column, grouped
from stages.reporting.formatting import setting
from stages.result.result import Result
from stages.scoring.run_options import ONLY_FOR_THE_MODEL, RESOLVED_OPTIONS, RunOptions

_SAME_AS_ITSELF = {"perplexity_ratio": 1, "kl_divergence": 0, "kl_p50": 0, "kl_p99": 0, "top1_agreement": 1}


@dataclass(eq=False)
class Scores:
    """What one row has in one column: a result, the mean of several, or what a result says of its reference."""

    results: list[Result]
    prefix: str = ""  # `reference_` for the last

    @cached_property
    def metrics(self) -> dict[str, Any]:
        return self._combined([result.metrics for result in self.results])

    @cached_property
    def domains(self) -> dict[str, dict[str, Any]]:
        return {name: self._combined([one.domains[name] for one in self.results]) for name in self.results[0].domains}

    @property
    def domain_mean(self) -> dict[str, Any]:
        return self._combined([result.domain_mean for result in self.results])

    @property
    def command(self) -> str:
        first = self.results[0]
        if self.prefix:
            fallback = f"# The reference was scored as a part of: {first.command}".replace("\n", "\n# ")
            return first.reference_command or fallback
        return "\n".join(result.command for result in self.results)

    def array(self, name: str) -> np.ndarray:
        return np.mean([result.array(self.prefix + name) for result in self.results], axis=0)

    def _combined(self, each: list[dict[str, Any]]) -> dict[str, Any]:
        if not self.prefix:
            return each[0] if len(each) == 1 else _mean_and_spread(each)
        own = {key.removeprefix(self.prefix): value for key, value in each[0].items() if key.startswith(self.prefix)}
        return own | _SAME_AS_ITSELF | {"tokens_scored": each[0].get("tokens_scored")}


@dataclass(eq=False)
class Row:
    name: str
    weights: str | None
    options: dict[str, Any]  # how it was run
    cells: dict[Column, Scores] = field(default_factory=dict)
    reference: "Row | None" = None
    is_reference: bool = False
    is_outdated: bool = False  # later results have taken its name
    tags: dict[str, Any] = field(default_factory=dict)
    answers: list[Result] = field(default_factory=list)  # its results, and those left out for repeating one of them
    label: str = ""  # its name, and whatever tells it from the other rows

    @property
    def results(self) -> list[Result]:
        """The row's own results, without those of models that used it as their reference."""
        return [result for scores in self.cells.values() if not scores.prefix for result in scores.results]

    def metric(self, name: str) -> Any:
        """A metric that is the same on every text, such as the size. The newest result's label counts."""
        newest_first = sorted(self.cells.values(), key=lambda scores: -(scores.results[0].labels.asked_at or 0))
        labelled_first = sorted(
            newest_first, key=lambda scores: bool(scores.prefix) or not scores.results[0].labels.size_label
        )
        return next((one.metrics[name] for one in labelled_first if one.metrics.get(name) is not None), None)


def rows_of(results: list[Result], columns: list[Column]) -> list[Row]:
    """The references, and then the models in the order of the results, with each name's earlier weights after it."""
    column_of = {result: column for column in columns for result in column.results}
    references = _references(results, column_of)
    rows = [
        row
        for same_weights in grouped(_without_repeats(results, column_of), _name_and_weights)
        for same_run in _by_run(same_weights, column_of)
        for row in _rows_of_run(same_run, column_of, references)
    ]
    rows = _labelled(rows)
    distinct = list(dict.fromkeys(references.values()))
    rows = [row for row in rows if not _merged_into_reference(row, distinct)]
    _label_references(distinct, rows)
    for row in rows if len(distinct) > 1 else []:
        row.label += f" against {row.reference.label}" if row.reference else ""
    _make_labels_unique([*distinct, *rows])
    return [*distinct, *rows]


def _name_and_weights(result: Result) -> tuple[Any, ...]:
    return result.name, result.weights, result.superseded


def _without_repeats(results: list[Result], column_of: dict[Result, Column]) -> list[Result]:
    """Leave out a superseded result if one that stands has the same weights and the same numbers."""

    def place(result: Result) -> tuple[Any, ...]:
        return result.name, result.weights, column_of[result], result.definition.run_key, repr(result.tags)

    standing = {place(result): result for result in results if not result.superseded}
    return [one for one in results if not (one.superseded and _repeats(one, standing.get(place(one))))]


def _references(results: list[Result], column_of: dict[Result, Column]) -> dict[Result, Row]:
    """The row of each result's reference."""
    rows = {}
    compared = [result for result in results if result.definition.reference_key]
    for same_weights in grouped(compared, lambda result: (result.definition.reference_key or ())[0]):
        keys = _differing(same_weights, [f"reference_{name}" for name in RESOLVED_OPTIONS])
        for group in grouped(same_weights, lambda result: repr([result.settings.get(key) for key in keys])):  # noqa: B023
            newest = _newest_first(group)[0]
            facts = newest.definition.model
            row = Row(str(newest.settings["reference"]), facts.reference_weights, facts.options("reference_"))
            row.is_reference = True
            for result in _newest_first(group):
                rows[result] = row
                row.cells.setdefault(column_of[result], Scores([result], "reference_"))
    return {result: rows[result] for result in compared}


def _by_run(same_weights: list[Result], column_of: dict[Result, Column]) -> list[list[Result]]:
    """Group the results of one set of weights by how they ran.

    Different options always give different rows. A different tokenizer or tag does so only within one column, since it
    may depend on the dataset.
    """
    keys = _differing(same_weights, list(RESOLVED_OPTIONS))
    in_columns = grouped(same_weights, column_of.__getitem__)
    keys += [key for key in ("tokenizer", "bos_id") if any(_differing(some, [key]) for some in in_columns)]
    by_tags = any(len({repr(sorted(one.tags.items())) for one in some}) > 1 for some in in_columns)

    def run(result: Result) -> str:
        return repr([[result.settings.get(key) for key in keys], by_tags and sorted(result.tags.items())])

    return grouped(same_weights, run)


def _rows_of_run(results: list[Result], column_of: dict[Result, Column], references: dict[Result, Row]) -> list[Row]:
    """Make a row for each reference.

    Results with no reference fill empty cells, and a differing rerun gets a new row.
    """
    rows, newest_first = [], _newest_first(results)
    for reference in dict.fromkeys(references[one] for one in results if one in references) or [None]:
        layers: list[dict[Column, Scores]] = []
        own = [result for result in newest_first if references.get(result) is reference]
        for result in dict.fromkeys([*own, *(result for result in newest_first if result not in references)]):
            column = column_of[result]
            if not any(_is_answered(result, cells.get(column)) for cells in layers):
                if all(column in cells for cells in layers):
                    layers.append({})
                next(cells for cells in layers if column not in cells)[column] = Scores([result])
        for cells in layers:
            first, *others = _newest_first([scores.results[0] for scores in cells.values()])
            in_order = {column: cells[column] for column in dict.fromkeys(column_of.values()) if column in cells}
            row = Row(first.name, first.weights, first.definition.model.options(), in_order, reference)
            row.tags = {
                key: value for key, value in first.tags.items() if all(o.tags.get(key) == value for o in others)
            }
            row.answers = [one for one in results if _is_answered(one, cells.get(column_of[one]))]
            rows.append(row)
    return rows


def _is_answered(result: Result, cell: Scores | None) -> bool:
    return cell is not None and (result is cell.results[0] or _repeats(result, cell.results[0]))


def _repeats(result: Result, shown: Result | None) -> bool:
    if shown is None:
        return False
    if result.definition.reference_key is None and shown.definition.reference_key is not None:
        return True  # the same weights, run in the same way, and without a reference
    pairs = [(result.metrics.get(key), shown.metrics.get(key)) for key in ("loss", "accuracy", "kl_divergence")]
    return all(a == b or (None not in (a, b) and math.isclose(a, b, rel_tol=1e-5, abs_tol=1e-9)) for a, b in pairs)  # type: ignore[arg-type]


def _labelled(rows: list[Row]) -> list[Row]:
    short, ordered = short_names({row.name for row in rows}), []
    for named in grouped(rows, lambda row: row.name):
        tags = [key for key in dict.fromkeys(key for row in named for key in row.tags) if _tag_differs(named, key)]
        has_sources = len({_source(row) for row in named} - {None}) > 1
        identities = {row: repr([[row.tags.get(key) for key in tags], has_sources and _source(row)]) for row in named}
        for alike in grouped(named, identities.__getitem__):
            marks = [setting(key, alike[0].tags[key]) for key in tags if key in alike[0].tags]
            marks += [printable(str(_source(alike[0])).partition("#")[0])] if has_sources and _source(alike[0]) else []
            ordered += _label_by_age(alike, printable(short[alike[0].name]), marks)
    return ordered


def _label_by_age(rows: list[Row], name: str, marks: list[str]) -> list[Row]:
    """Label rows that share a name and tags. The newest weights that stand get the plain name."""
    newest_first = _newest_first([result for row in rows for result in row.answers])
    is_dated = all(result.labels.asked_at is not None for result in newest_first)
    newest_first.sort(key=lambda result: result.superseded)
    ages = {key: age for age, key in enumerate(dict.fromkeys(map(_name_and_weights, newest_first)))}
    rivals = _rival_weights(newest_first) if is_dated else set()
    rows = sorted(rows, key=lambda row: ages[_name_and_weights(row.results[0])])
    for same_weights in grouped(rows, lambda row: _name_and_weights(row.results[0])):
        first = same_weights[0].results[0]
        age, digest = ages[_name_and_weights(first)], str(first.weights)[:8]
        state = (
            ["superseded"] if first.superseded else ["earlier"] * bool(age and is_dated and first.weights not in rivals)
        )
        number = f" #{age + 1}" if age and not (is_dated or state) else ""
        keys = _differing([row.results[0] for row in same_weights], [*RESOLVED_OPTIONS, "tokenizer", "bos_id"])
        for key in ONLY_FOR_THE_MODEL:  # a file's name alone would stand for the usual value
            if key not in keys and any(
                row.options[key] not in (None, getattr(RunOptions, key)) for row in same_weights
            ):
                keys.append(key)
        runs = Counter[str]()
        for row in same_weights:
            own = [setting(key, value) for key in keys if (value := row.results[0].settings.get(key)) is not None]
            runs[run := repr([own, id(row.reference)])] += 1
            own = [*state, *[digest] * bool(state or first.weights in rivals), *own]
            if runs[run] > 1 and is_dated:
                own.append(f"earlier run {runs[run] - 1}")
            row.is_outdated = bool(state) or (is_dated and runs[run] > 1)
            row.label = with_marks(name + number, [*marks, *own])
    return rows


def _rival_weights(newest_first: list[Result]) -> set[str | None]:
    """The newest weights and any others that stand for the same request, as two homes may make without knowing."""
    standing = [one for one in newest_first if one.id and not (one.superseded or one.labels.is_fallback)]
    requests = {one.definition.run_key for one in standing if one.weights == standing[0].weights}
    rivals = {one.weights for one in standing if one.definition.run_key in requests}
    return rivals if len(rivals) > 1 else set()


def _merged_into_reference(row: Row, references: list[Row]) -> bool:
    """A model that is also a reference is shown once, with its own results where it has them."""
    for reference in references:
        is_same = row.weights == reference.weights and not _options_differ(row.options, reference.options)
        is_same &= not any(result.differs_from_its_digest for result in row.results)
        if is_same and row.reference in (None, reference) and not reference.label and not row.is_outdated:
            reference.label, reference.tags = row.label, row.tags
            reference.cells |= row.cells
            return True
    return False


def _label_references(references: list[Row], models: list[Row]) -> None:
    short, taken = short_names({row.name for row in references}), {row.label for row in models}
    for named in grouped(references, lambda row: row.name):
        keys = [key for key in RESOLVED_OPTIONS if len({row.options[key] for row in named} - {None}) > 1]
        for row in (row for row in named if not row.label):
            marks = [setting(key, row.options[key]) for key in keys if row.options[key]]
            marks += [str(row.weights)[:8]] if row.weights and len({one.weights for one in named}) > 1 else []
            row.label = with_marks(printable(short[row.name]), marks)
            if row.label in taken:
                row.label = with_marks(row.label, ["reference"])


def _make_labels_unique(rows: list[Row]) -> None:
    for same in grouped(rows, lambda row: row.label):
        for number, row in enumerate(same[1:], 2):
            row.label += f" #{number}"


def with_marks(name: str, marks: list[str]) -> str:
    return f"{name} ({', '.join(marks)})" if marks else name


def short_names(names: Iterable[str]) -> dict[str, str]:
    """An absolute path is cut to the fewest last parts that no other name ends with."""
    parts = {name: PurePath(name).parts for name in names}
    endings = Counter(its[-count:] for its in parts.values() for count in range(1, len(its) + 1))
    short = {}
    for name, its in parts.items():
        unique = (its[-count:] for count in range(1, len(its)) if endings[its[-count:]] == 1)
        short[name] = "/".join(next(unique, its[-1:])) if os.path.isabs(name) else name
    return short


def _newest_first(results: list[Result]) -> list[Result]:
    """Results that are not kept have no time, and stay in the order in which they were given."""
    if any(result.labels.asked_at is None for result in results):
        return results
    return sorted(results, key=lambda result: -(result.labels.asked_at or 0))


def _differing(results: list[Result], keys: list[str]) -> list[str]:
    """The keys whose values differ between the results. Values that were not recorded are ignored."""
    return [key for key in keys if len({result.settings.get(key) for result in results} - {None}) > 1]


def _options_differ(first: dict[str, Any], second: dict[str, Any]) -> bool:
    return any(first[key] != second[key] and None not in (first[key], second[key]) for key in first)


def _tag_differs(rows: list[Row], key: str) -> bool:
    return len({repr(row.tags.get(key)) for row in rows}) > 1


def _source(row: Row) -> str | None:
    return next((result.source for result in row.results if not result.labels.is_named), None)


def _mean_and_spread(members: list[dict[str, Any]]) -> dict[str, Any]:
    """Each metric's mean, and its sample standard deviation as X_sd. A metric is None if any member overflowed."""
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


def over_tag(rows: list[Row], tag: str) -> list[Row]:
    """Average rows over a tag, such as the seed.

    They must share their other tags, options, reference and name's stem.
    """
    tagged = [row for row in rows if tag in row.tags and not (row.is_outdated or row.is_reference)]
    if rows and not tagged:
        known = sorted({name for row in rows for name in row.tags})
        raise UserError(f"No result has the tag {tag!r}. Their tags are: {', '.join(known) or 'none'}.")
    means: dict[Row, Row] = {}
    marks: dict[Row, list[str]] = {}
    for same_tags in grouped(tagged, lambda row: repr(sorted(_other_tags(row, tag).items()))):
        stems = _stems(same_tags, tag)
        keys = [key for key in _way(same_tags[0]) if len({repr(_way(row)[key]) for row in same_tags}) > 1]
        for group in grouped(same_tags, lambda row: repr([stems[row], _way(row), id(row.reference)])):  # noqa: B023
            mean = _mean(group, tag)
            mean.name, marks[mean] = stems[group[0]], [setting(key, _way(group[0])[key]) for key in keys]
            means |= dict.fromkeys(group, mean)
    has_references = sum(row.is_reference for row in rows) > 1
    for named in grouped(marks, lambda mean: mean.name):  # a label has only the tags that tell its row from others
        keys = list(dict.fromkeys(key for mean in named for key in mean.tags))
        keys = [key for key in keys if _tag_differs(named, key)] or ([] if named[0].name else keys)
        for mean in named:
            tags = [setting(key, mean.tags[key]) for key in keys if key in mean.tags]
            name, own = (mean.name, [*tags, *marks[mean]]) if mean.name else (", ".join(tags), marks[mean])
            against = f" against {mean.reference.label}" if has_references and mean.reference else ""
            mean.label = with_marks(name, own) + against
    return list(dict.fromkeys(means.get(row, row) for row in rows))


def _other_tags(row: Row, tag: str) -> dict[str, object]:
    return {key: value for key, value in row.tags.items() if key != tag}


def _way(row: Row) -> dict[str, object]:
    return row.options | {"tokenizer": min(str(result.settings.get("tokenizer")) for result in row.results)}


def _stems(rows: list[Row], tag: str) -> dict[Row, str]:
    """Each row's name with `*` for the tag's value, so that w4-s0 and w4-s1 are both w4-s*.

    A name without the value stays whole. If all the names are unrelated and other tags identify the group, the names
    are ignored.
    """
    short = short_names({row.name for row in rows})
    choices = {}
    for row in rows:
        name, value = printable(short[row.name]), re.escape(printable(str(row.tags[tag])))
        places = reversed(list(re.finditer(rf"(?<!\d){value}(?!\d)", name)))
        choices[row] = [f"{name[: place.start()]}*{name[place.end() :]}" for place in places] or [name]
    counts = Counter(stem for stems in choices.values() for stem in stems)
    stems = {row: max(choices[row], key=counts.__getitem__) for row in rows}
    are_arbitrary = all("*" not in stem and counts[stem] == 1 for stem in stems.values())
    has_each_value_once = len({repr(row.tags[tag]) for row in rows}) == len(rows) > 1
    return dict.fromkeys(rows, "") if are_arbitrary and has_each_value_once and len(rows[0].tags) > 1 else stems


def _mean(rows: list[Row], tag: str) -> Row:
    if len({repr(row.tags[tag]) for row in rows}) < len(rows):
        raise UserError(
            f"{', '.join(row.label for row in rows)} have the same tags, {tag} included, so their mean would mix "
            "different models. Give each a tag that tells it apart."
        )
    columns = dict.fromkeys(column for row in rows for column in row.cells)
    cells = {one: Scores([row.cells[one].results[0] for row in rows if one in row.cells]) for one in columns}
    return Row(rows[0].name, None, rows[0].options, cells, rows[0].reference, tags=_other_tags(rows[0], tag))
