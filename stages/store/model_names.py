"""The names under which evaluations were asked for. A name is in no cache key, so it is kept in a note."""

import time
from collections import defaultdict
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from stages.store.dvc_cache import Store
from stages.store.notes import notes_in, read_notes, write_note
from stages.store.results import StoredResult, is_of_stage, open_result

NOT_RECORDED = "(not recorded)"


@dataclass(frozen=True)
class ModelName:
    model: str
    command: str  # that reproduces the figure
    is_fallback: bool = False  # a bare commit or digest, which is shown only for weights that have no other name
    is_given: bool = False  # by the key `name`, and not taken from the model's path
    tags: dict[str, Any] = field(default_factory=dict)
    size_bytes: int | None = None
    is_removed: bool = False  # this hides the earlier notes, also those that a pull brings back


def record_name(store: Store, tree: str, name: ModelName) -> None:
    """Note that the evaluation folder with this hash is the newest to go by this name.

    Asking for it again with no tags, or no size, leaves those that it has.
    """
    note_name = f"evaluation of {name.model}"
    notes = read_notes(store, note_name)
    earlier = next((_name_in(note.fact) for note in notes if note.fact.get("evaluation") == tree), None)
    if earlier and not earlier.is_removed:
        name = replace(name, tags=name.tags or earlier.tags, size_bytes=name.size_bytes or earlier.size_bytes)
    fact = asdict(name) | {"evaluation": tree}
    if not notes or notes[0].fact != fact:
        write_note(store, note_name, fact, time.time())


def named_evaluations(stores: list[Store]) -> list[tuple[StoredResult, ModelName]]:
    """Each stored evaluation under each of its names, newest first."""
    records = [(store, record) for store in stores for record in store.records()]
    results = (open_result(store, record) for store, record in records if is_of_stage(record, "evaluate"))
    evaluations = [result for result in results if result and "definition" in result.counts]
    by_tree = {result.tree: result for result in evaluations}
    by_format1_note = {f"name {result.record.path.parent.name}": result for result in evaluations}
    newest: dict[tuple[str, str], tuple[StoredResult, ModelName]] = {}
    for note in notes_in([record for _, record in records]):
        if result := by_tree.get(note.fact.get("evaluation", "")):
            name = _name_in(note.fact)
        elif result := by_format1_note.get(note.name):
            command = note.fact["command"].replace("stages.evaluate ", "stages.evaluate --defaults ", 1)
            name = ModelName(note.fact["model"], command)
        else:
            continue
        newest.setdefault((result.tree, name.model), (result, name))
    have_names = {tree for tree, _ in newest}
    named = [*newest.values(), *((one, _unknown_name(one)) for tree, one in by_tree.items() if tree not in have_names)]
    named = _tell_format1_commits_apart(named)
    removed = {(result.tree, name.model) for result, name in named if name.is_removed}
    return [(result, name) for result, name in named if (result.tree, name.model) not in removed]


def _name_in(fact: dict[str, Any]) -> ModelName:
    return ModelName(**{one.name: fact[one.name] for one in fields(ModelName) if one.name in fact})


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
