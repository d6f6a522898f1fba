"""The evaluations that a home keeps: finding them by their labels and settings, and removing them."""

import difflib
import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from stages.config.overrides import plain_value
from stages.messages import UserError
from stages.reporting.figures import Figure, with_new_digests, with_superseded_marked
from stages.store import maintenance
from stages.store.dvc_cache import Store
from stages.store.model_names import NOT_RECORDED, ModelName, named_evaluations, record_name
from stages.store.results import check_out


def as_figure(folder: Path, name: ModelName, recency: float | None = None) -> Figure:
    return Figure(folder, name.model, name.command, recency, name.tags, name.size_bytes, name.is_given)


def stored_figures(stores: list[Store]) -> list[Figure]:
    """Newest first."""
    figures = []
    fallbacks = set()
    for age, (result, name) in enumerate(named_evaluations(stores)):
        if result.store.has_all(result.hashes):
            result.record.touch()
            figures.append(as_figure(check_out(result, stores[-1]), name, -age))
            if name.is_fallback:
                fallbacks.add(figures[-1])

    proper_names = {figure.weights: figure.model for figure in reversed(figures) if figure not in fallbacks}
    renamed = []
    for figure in figures:
        if figure in fallbacks and figure.weights in proper_names:
            # It takes the name, but must not make these weights the newest to have it.
            figure = replace(figure, model=proper_names[figure.weights], recency=-len(figures))
        renamed.append(figure)
    return with_superseded_marked(_mark_stale_commands(with_new_digests(renamed)))


def matching(figures: list[Figure], conditions: Iterable[tuple[str, Any]]) -> list[Figure]:
    """The figures whose `to_dict` has all these values. Values are compared as text, so that 4 is "4"."""
    wanted: dict[str, set[str]] = {}
    for key, value in conditions:
        choices = value if isinstance(value, list | tuple | set | range) else [value]
        wanted.setdefault("name" if key == "model" else key, set()).update(map(_as_text, choices))
    if not wanted or not figures:
        return figures
    flat = [figure.to_dict() for figure in figures]
    known = {key for values in flat for key in values}
    if unknown := [key for key in wanted if key not in known and not key.startswith("tags.")]:
        close = [key for key in known if key == f"tags.{unknown[0]}"] or difflib.get_close_matches(unknown[0], known, 1)
        raise UserError(f"No result has a {unknown[0]}." + (f" Did you mean {close[0]}?" if close else ""))
    return [
        figure
        for figure, values in zip(figures, flat, strict=True)
        if all(_as_text(values.get(key)) in choices for key, choices in wanted.items())
    ]


def remove(stores: list[Store], doomed: list[tuple[str, Path]]) -> None:
    """Remove the results with these names and folders. Their files go too, unless another name has them."""
    unwanted, folders = {(name, folder.name) for name, folder in doomed}, {folder.name for _, folder in doomed}
    results = {}
    for result, name in named_evaluations(stores):
        # A commit or a digest may be shown under its weights' proper name.
        if (name.model, result.folder_name) in unwanted or (name.is_fallback and result.folder_name in folders):
            record_name(stores[-1], result.tree, replace(name, is_removed=True))
            results[result.tree] = result
    remaining = {result.tree for result, _ in named_evaluations(stores)}
    maintenance.remove_evaluations(stores[-1], [result for tree, result in results.items() if tree not in remaining])


def _as_text(value: Any) -> str:
    value = plain_value(value)
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def _mark_stale_commands(newest_first: list[Figure]) -> list[Figure]:
    """A command names files by their paths. Once those hold something else, it is shown as a comment."""
    newest_weights = {figure.model: figure.weights for figure in reversed(newest_first)}
    newest_folders = {figure.command: figure.folder for figure in reversed(newest_first)}
    marked = []
    for figure in newest_first:
        folder_was_overwritten = figure.weights != newest_weights[figure.model] and " revision=" not in figure.command
        folder_was_overwritten &= not figure.is_named  # one name may stand for several folders
        gave_another_figure = figure.folder != newest_folders[figure.command]
        is_repeatable = figure.command != NOT_RECORDED and not figure.definition.model.in_memory
        if is_repeatable and (folder_was_overwritten or gave_another_figure):
            comment = f"# Its inputs or the code have changed since: {figure.command}".replace("\n", "\n# ")
            figure = replace(figure, command=comment)
        marked.append(figure)
    return marked
