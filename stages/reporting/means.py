"""Replaces the rows that differ only in one tag, such as the seed, by their mean and spread."""

import re
from collections import Counter

from stages.messages import UserError
from stages.reporting.columns import grouped
from stages.reporting.formatting import printable, setting
from stages.reporting.rows import Row, Scores, short_names, with_marks


def over_tag(rows: list[Row], tag: str) -> list[Row]:
    """Rows are averaged if they share their other tags, their options, their reference, and their name less the tag."""
    tagged = [row for row in rows if tag in row.tags and not (row.is_outdated or row.is_reference)]
    if rows and not tagged:
        known = sorted({name for row in rows for name in row.tags})
        raise UserError(f"No result has the tag {tag!r}. Their tags are: {', '.join(known) or 'none'}.")
    means: dict[Row, Row] = {}
    has_references = sum(row.is_reference for row in rows) > 1
    for same_tags in grouped(tagged, lambda row: repr(sorted(_other_tags(row, tag).items()))):
        stems = _stems(same_tags, tag)
        groups = grouped(same_tags, lambda row: repr([stems[row], _way(row), id(row.reference)]))  # noqa: B023
        keys = [key for key in _way(same_tags[0]) if len({repr(_way(row)[key]) for row in same_tags}) > 1]
        for group in groups:
            mean, stem = _mean(group, tag), stems[group[0]]
            names = [setting(key, value) for key, value in mean.tags.items()]
            if len(set(stems.values())) > 1 or not names or (stem and "*" not in stem):
                names.insert(0, stem)
            marks = [setting(key, _way(group[0])[key]) for key in keys]
            against = f" against {reference.label}" if has_references and (reference := mean.reference) else ""
            mean.label = with_marks(", ".join(filter(None, names)), marks) + against
            means |= dict.fromkeys(group, mean)
    return list(dict.fromkeys(means.get(row, row) for row in rows))


def _other_tags(row: Row, tag: str) -> dict[str, object]:
    return {key: value for key, value in row.tags.items() if key != tag}


def _way(row: Row) -> dict[str, object]:
    return row.options | {"tokenizer": min(str(result.settings.get("tokenizer")) for result in row.results)}


def _stems(rows: list[Row], tag: str) -> dict[Row, str]:
    """Each row's name without the tag's value, so that w4-s0 and w4-s1 are both w4-s*.

    Names that lack the value stay whole. Only where other tags name the group, and every run has a name of its own,
    are the names taken to say nothing.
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
