"""Names the rows of a report. A row is one model, in every column."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

from stages.reporting.figures import REFERENCE_VARIANTS, VARIANTS, Figure
from stages.reporting.formatting import printable, setting


def differing_facts(figures: list[Figure], keys: tuple[str, ...]) -> list[str]:
    """Those of these facts about the model that have several values. One that was not recorded has none."""
    return [key for key in keys if len({figure.definition.model.get(key) for figure in figures} - {None}) > 1]


def newest_first(figures: list[Figure]) -> list[Figure]:
    """Figures of models in memory have no time, and keep the order in which they were given."""
    if any(figure.recency is None for figure in figures):
        return figures
    return sorted(figures, key=lambda figure: (figure.is_format1, -(figure.recency or 0)))


def distinct_results(column: list[Figure]) -> list[Figure]:
    """Of the figures that differ only in labels, or in the version of the code that made them, the newest."""
    kept: dict[tuple[Any, ...], list[Figure]] = defaultdict(list)
    for figure in newest_first(column):
        facts = figure.definition.model
        alike = kept[figure.model, figure.weights, facts.get("dtype"), facts.get("engine"), figure.scored_digest]
        if not any(_have_equal_figures(figure, other) for other in alike):
            alike.append(figure)
    return [figure for alike in kept.values() for figure in alike]


def row_labels(everything: list[Figure], columns: list[list[Figure]]) -> dict[Figure, str]:
    """The row of each figure in `columns`. `everything` also has the figures that were left out as repeats."""
    names = _model_names(everything)
    by_model = defaultdict(list)
    for figure in (figure for column in columns for figure in column):
        by_model[figure.model, figure.identity].append(figure)
    variants = {model: differing_facts(figures, VARIANTS) for model, figures in by_model.items()}

    labels = {}
    for column in columns:
        taken: dict[tuple[str, str | None], int] = defaultdict(int)
        for figure in newest_first(column):
            label = names[figure.model, figure.identity]
            if keys := variants[figure.model, figure.identity]:
                label += f" ({', '.join(setting(key, figure.definition.model.get(key)) for key in keys)})"
            # The same model can still give another figure, as after a change to the scorer. None may hide another.
            slot = label, figure.definition.model.reference_weights or figure.reference
            taken[slot] += 1
            if taken[slot] > 1:
                label += f" #{taken[slot]}" if figure.recency is None else f" (earlier run {taken[slot] - 1})"
            labels[figure] = label
    return labels


def reference_labels(figures: list[Figure]) -> dict[Figure, str]:
    """Each reference's name, and whatever tells apart the weights and the ways of running that it has stood for."""
    by_name = defaultdict(list)
    for figure in figures:
        if figure.reference:
            by_name[figure.reference].append(figure)
    labels, short = {}, short_names(by_name)
    for name, members in by_name.items():
        variants = differing_facts(members, REFERENCE_VARIANTS)
        has_several_weights = differing_facts(members, ("reference_weights",))
        for figure in members:
            facts = figure.definition.model
            values = {key.removeprefix("reference_"): facts.get(key) for key in variants}
            marks = [setting(key, value) for key, value in values.items() if value]
            if has_several_weights and facts.reference_weights:
                marks.append(facts.reference_weights[:8])
            labels[figure] = printable(short[name]) + (f" ({', '.join(marks)})" if marks else "")
    return labels


def short_names(names: Iterable[str]) -> dict[str, str]:
    """An absolute path is cut to the fewest last parts that no other name ends with."""
    parts = {name: PurePath(name).parts for name in names}
    endings = Counter(its[-count:] for its in parts.values() for count in range(1, len(its) + 1))
    short = {}
    for name, its in parts.items():
        unique = (its[-count:] for count in range(1, len(its)) if endings[its[-count:]] == 1)
        short[name] = "/".join(next(unique, [name])) if os.path.isabs(name) else name
    return short


def _model_names(figures: list[Figure]) -> dict[tuple[str, str | None], str]:
    """A name for each model's weights. The newest weights under a name keep it plain."""
    by_name = defaultdict(list)
    for figure in figures:
        by_name[figure.model].append(figure)
    names, short = {}, short_names(by_name)
    for name, members in by_name.items():
        are_dated = all(figure.recency is not None for figure in members)
        identities = dict.fromkeys(figure.identity for figure in newest_first(members))
        for rank, weights in enumerate(identities):
            if rank == 0:
                suffix = ""
            elif are_dated:
                suffix = f" (superseded, {str(weights)[:8]})"
            else:
                suffix = f" #{rank + 1}"
            names[name, weights] = printable(short[name]) + suffix
    return names


def _have_equal_figures(one: Figure, other: Figure) -> bool:
    if one.recency is None and one.tags != other.tags:  # the caller gave both, as with two seeds that changed nothing
        return False
    if (one.reference is None) != (other.reference is None):
        return False
    if differing_facts([one, other], ("reference_weights",)):
        return False
    compared = ["loss"] if one.reference is None else ["loss", "reference_perplexity", "kl_divergence"]
    return all(_are_close(one.metrics[key], other.metrics[key]) for key in compared)


def _are_close(first: float | None, second: float | None) -> bool:
    if first is None or second is None:  # an overflow
        return first == second
    return math.isclose(first, second, rel_tol=1e-5, abs_tol=1e-9)
