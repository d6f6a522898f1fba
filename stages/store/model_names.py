"""The names under which evaluations were asked for. A name is in no cache key, so it is kept in a note."""

import time
from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from typing import Any

from stages.store.dvc_cache import Store
from stages.store.notes import notes_in, read_notes, write_note
from stages.store.results import StoredResult, all_results

NOT_RECORDED = "(not recorded)"


@dataclass(frozen=True)
class ModelName:
    model: str
    command: str  # that reproduces the figure
    is_fallback: bool = False  # a bare commit or digest, which is shown only for weights that have no other name


def record_name(store: Store, tree: str, name: ModelName) -> None:
    """Note that the evaluation folder with this hash is the newest to go by this name."""
    note_name, fact = f"evaluation of {name.model}", asdict(name) | {"evaluation": tree}
    notes = read_notes(store, note_name)
    if not notes or notes[0].fact != fact:
        write_note(store, note_name, fact, time.time())


def named_evaluations(stores: list[Store]) -> list[tuple[StoredResult, ModelName]]:
    """Each stored evaluation under each of its names, newest first."""
    results = [result for store in stores for result in all_results(store)]
    evaluations = [result for result in results if result.stage == "evaluate" and "definition" in result.counts]
    by_tree = {result.tree: result for result in evaluations}
    by_format1_note = {f"name {result.record.path.parent.name}": result for result in evaluations}

    named = []
    for note in notes_in([record for store in stores for record in store.records()]):
        if result := by_tree.get(note.fact.get("evaluation", "")):
            named.append((result, ModelName(note.fact["model"], note.fact["command"], note.fact["is_fallback"])))
        elif result := by_format1_note.get(note.name):
            command = note.fact["command"].replace("stages.evaluate ", "stages.evaluate --defaults ", 1)
            named.append((result, ModelName(note.fact["model"], command)))
    have_names = {result.tree for result, _ in named}
    named += [(result, _unknown_name(result)) for tree, result in by_tree.items() if tree not in have_names]
    return _tell_format1_commits_apart(named)


def _unknown_name(result: StoredResult) -> ModelName:
    weights = result.counts["definition"].get("weights", result.tree)
    return ModelName(_format1_model(result).get("id", f"checkpoint {weights[:8]}"), NOT_RECORDED, is_fallback=True)


def _format1_model(result: StoredResult) -> dict[str, Any]:
    return result.manifest["settings"].get("model", {})


def _tell_format1_commits_apart(named: list[tuple[StoredResult, ModelName]]) -> list[tuple[StoredResult, ModelName]]:
    """Format 1 named a hub model by its id alone, whatever the revision."""
    commits = defaultdict(set)
    for result, name in named:
        if commit := _format1_model(result).get("commit"):
            commits[name.model].add(commit)
    renamed = []
    for result, name in named:
        commit = _format1_model(result).get("commit")
        if commit and len(commits[name.model]) > 1:
            name = replace(name, model=f"{name.model}@{commit[:8]}", is_fallback=True)
        renamed.append((result, name))
    return renamed
