"""Which results stand. Listings, the API and reports all take the answer from `read`.

A result that is replaced records its successor, together with its own `turn`. Asking for it again raises that turn,
which voids the record. No clock is compared, so two results that were made without knowing of each other both stand.
"""

import time
from typing import Any

from stages.messages import printable, say
from stages.result.definition import Definition
from stages.result.store import Fields, ResultStore

Stored = dict[str, Fields]  # by id


def read(store: ResultStore) -> Stored:
    """Every result's fields, with `superseded`. The oldest comes first."""
    stored = dict(sorted(store.read().items(), key=lambda item: (item[1].get("asked_at") or 0, item[0])))
    proper = [one for one in stored.values() if not (one.get("is_fallback") or one["removed"])]
    names = {one["settings"].get("weights"): one["name"] for one in proper}
    for one in stored.values():
        one["settings"] = one.get("aligned", one["settings"])
        if one.get("is_fallback") and (name := names.get(one["settings"].get("weights"))):
            one |= {"name": name, "asked_at": 0}  # a bare commit borrows the name, but is not the newest to have it
    for one in stored.values():
        one["superseded"] = _is_superseded(one, stored)
    return stored


def _is_superseded(result: Fields, stored: Stored) -> bool:
    """Removing or losing a successor does not bring the result back, but giving that successor other labels does."""
    seen, pending = {result["id"]}, [result]
    while pending:
        one = pending.pop()
        for successor in {key for key, turn in one["successors"].items() if turn >= one.get("turn", 0)} - seen:
            if successor not in stored or are_alike(stored[successor], result):
                return True
            seen.add(successor)
            pending.append(stored[successor])
    return False


def are_alike(first: Fields, second: Fields) -> bool:
    """Whether name, tags, reference and definition are the same. Unnamed models must be in the same folder too."""
    sources = {None if one.get("is_named") else one.get("source") for one in (first, second)}
    return (
        (first["name"], first["tags"]) == (second["name"], second["tags"])
        and (None in sources or len(sources) == 1)
        and Definition.from_flat(first["settings"]).run_key == Definition.from_flat(second["settings"]).run_key
    )


def next_turn(stored: Stored, result: Fields) -> dict[str, Any]:
    """The fields that put a result after every other that this home knows, whatever their clocks said."""
    turns = (one.get("turn", 0) for one in stored.values() if are_alike(one, result))
    latest = max((one.get("asked_at") or 0 for one in stored.values()), default=0)
    return {"turn": max(turns, default=0) + 1, "asked_at": max(time.time(), latest + 1e-3)}


def rivals(stored: Stored, result: Fields) -> list[Fields]:
    """The other results that the same request would replace."""
    others = (one for one in stored.values() if one["id"] != result["id"] and not one["superseded"])
    return [one for one in others if are_alike(one, result)]


def replace(store: ResultStore, others: list[Fields], by: Fields, *, is_relabelled: bool = False) -> None:
    for other in others:
        store.write(other["id"], {"successors": {by["id"]: other.get("turn", 0)}})
        has_other_weights = other["settings"].get("weights") != by["settings"].get("weights")
        if not other["removed"] and (has_other_weights or is_relabelled):
            which = "had other weights and is" if has_other_weights else "is"
            say(f"This replaces an earlier result named {printable(other['name'])}, which {which} kept too.")


def after_relabelling(store: ResultStore, result_id: str, was_superseded: bool) -> None:
    """A result that takes labels which are in use replaces their holder, unless that had replaced it before."""
    stored = read(store)
    result = stored[result_id]
    if result["superseded"] and not was_superseded:
        say(f"A newer result named {printable(result['name'])} replaced this one earlier, and does so again.")
    elif not (result["superseded"] or result["removed"]) and (others := rivals(stored, result)):
        store.write(result_id, next_turn(stored, result))
        replace(store, others, result, is_relabelled=True)
