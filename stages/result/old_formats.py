"""Upgrades what earlier releases stored. No other module knows their formats.

In formats 1 and 2, a result was a cached output of the evaluate stage, and its labels were dated notes in the
run-cache. Each is copied into the result store once, and left where it was.
"""

import json
import math
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from stages.models.folder import main_weights_files
from stages.models.model import weights_digest
from stages.result import standing
from stages.result.definition import ModelFacts
from stages.result.evaluation import paths_in, read_evaluation, result_id
from stages.result.store import Fields, ResultStore
from stages.store import notes
from stages.store.dvc_cache import Record, Store
from stages.store.notes import notes_in
from stages.store.outputs import StoredOutput, is_of_stage, open_output
from stages.util.files import digest_of, read_cached_json, read_json, write_atomically

NOT_RECORDED = "# The command was not recorded."
_NARROW = (
    "A release of format 1 made this result. Its intervals are too narrow below 30 windows, until it is run again."
)
_EVALUATE, _NAME_NOTES = "python -m stages.evaluate ", ("note evaluation of ", "note name ")
# The settings that both formats record in the same way.
_SHARED = ("seqlen", "stride", "limit", "bos", "separator", "detokenizer", "specials_as_text", "canonical")
_LABELS = ("dataset", "split", "protocol", "reference", "recipe")
_SHARD = re.compile(r".*-\d+-of-\d+\.(safetensors|bin)")


def migrate(store: ResultStore, *, after_a_new_result: bool = False) -> None:
    """Bring the results of earlier releases up to date. This writes to the log once, and listings only read it."""
    _import_old_results(store)
    marker = store.caches[-1].state / "migrated.json"
    early = sorted(result_id for result_id, fields in store.read().items() if "turn" not in fields)
    if early and (after_a_new_result or read_cached_json(marker) != early):
        stored = list(store.read().values())
        for before, after in zip(stored, _aligned(stored, store), strict=True):
            if after["settings"] != before.get("aligned", before["settings"]):
                store.write(before["id"], {"aligned": after["settings"]})
        _record_successors(store)
        with suppress(OSError):
            write_atomically(marker, json.dumps(early).encode())


def _record_successors(store: ResultStore) -> None:
    """Earlier releases let the later of two results replace the other, and did not always record that."""
    stored, named = standing.read(store), defaultdict[str, list[Fields]](list)
    for result in sorted(stored.values(), key=lambda one: ("turn" in one, one.get("asked_at") or 0), reverse=True):
        later = named[result["name"]]
        if "turn" not in result and not result["superseded"]:
            lost = result.get("replaced_by") if result.get("replaced_by") not in stored else None
            if successor := lost or next(
                (one["id"] for one in reversed(later) if standing.are_alike(one, result)), None
            ):
                store.write(result["id"], {"successors": {successor: 0}})
        later.append(result)


def _import_old_results(store: ResultStore) -> None:
    """Copy the old results that are new in the caches, as they are after an upgrade or after a pull."""
    for cache in store.caches:
        marker = store.caches[-1].state / f"imported-{digest_of(str(cache.root))[:8]}.json"
        done = read_cached_json(marker) or {"records": [], "missing": []}
        commands = notes.commands(cache)
        names = {name for name, command in commands.items() if command.startswith((_EVALUATE, *_NAME_NOTES))}
        has_more_files = any(cache.path(md5).exists() for md5 in done["missing"])
        new = notes.records_named(cache, sorted(names if has_more_files else names - set(done["records"])))
        if not new:
            continue
        if not all(map(_is_current, (open_output(cache, record) for record in new))):
            done["missing"] = _import_all(store, cache, notes.records_named(cache, sorted(names)))
        with suppress(OSError):
            write_atomically(marker, json.dumps(done | {"records": sorted(names)}).encode())


def _is_current(output: StoredOutput | None) -> bool:
    return output is not None and output.manifest["format"] > 2


def _import_all(store: ResultStore, cache: Store, records: list[Record]) -> list[str]:
    """Import every old result, and return the hashes of the files that some of them still lack."""
    evaluations, missing = [], []
    for record in (record for record in records if is_of_stage(record, "evaluate")):
        if (output := open_output(cache, record)) is None:
            listing = cache.listing(record.outputs[0])
            missing.append(listing.get("manifest.json", "") if listing else record.outputs[0])
        elif not _is_current(output) and "definition" in output.counts:
            evaluations.append(output)
            missing += [md5 for md5 in output.hashes if not cache.has(md5)]
    kept = {(_tree(fields), fields["asked_as"]["name"]): fields for fields in store.read().values()}
    for output, label, time in _named(evaluations, records):
        if set(output.hashes).isdisjoint(missing):
            _import(store, output, label, time, kept.get((output.listing["manifest.json"], label["model"])))
    for note in notes_in(records):  # the files of a result that was removed here have gone, but its note is left
        for fields in (one for one in kept.values() if one.get("old_tree") == note.fact.get("evaluation", "")):
            if note.fact.get("is_removed") and note.fact["model"] == fields["asked_as"]["name"]:
                store.write(fields["id"], {"removed": True}, note.time)
    return [md5 for md5 in missing if md5 and not cache.has(md5)]


def _tree(fields: Fields) -> str:
    return fields["files"]["manifest.json"]


def _import(store: ResultStore, output: StoredOutput, label: Fields, time: float, kept: Fields | None) -> None:
    paths = {name: output.store.path(md5) for name, md5 in output.listing.items()}
    asked = {"name": label["model"], "tags": label.get("tags", {})}
    # Format 1 recorded no time. Its results come before all others, in the order of their last use.
    fields = asked | {
        "size_label": label.get("size_bytes"),
        "asked_at": time or output.record.last_use / 1e3,
        "removed": label.get("is_removed", False),
    }
    if kept is None:
        fields |= _upgraded(paths, label["command"]) | {"asked_as": asked, "old_tree": output.tree}
        fields |= {"is_named": label.get("is_given", False), "is_fallback": label.get("is_fallback", False)}
        store.add_files(paths, output.listing)
    if kept is None or time > kept["kept_at"]:  # a colleague's old release may have labelled it since
        store.write(kept["id"] if kept else result_id(output.listing, asked["name"], {}), fields, time)


def _named(evaluations: list[StoredOutput], records: list[Record]) -> list[tuple[StoredOutput, Fields, float]]:
    """Each evaluation under each of its names, with the time of its latest note."""
    by_tree = {output.tree: output for output in evaluations}
    by_format1_note = {f"name {output.record.path.parent.name}": output for output in evaluations}
    newest: dict[tuple[str, str], tuple[StoredOutput, Fields, float]] = {}
    for note in notes_in(records):
        if output := by_tree.get(note.fact.get("evaluation", "")):
            label = note.fact
        elif output := by_format1_note.get(note.name):
            command = note.fact["command"].replace("stages.evaluate ", "stages.evaluate --defaults ", 1)
            label = {"model": note.fact["model"], "command": command}
        else:
            continue
        newest.setdefault((output.tree, label["model"]), (output, label, note.time))
    named = list(newest.values())
    for tree in by_tree.keys() - {tree for tree, _ in newest}:
        weights = by_tree[tree].counts["definition"].get("weights", tree)
        name = _format1_model(by_tree[tree]).get("id", f"checkpoint {weights[:8]}")
        named.append((by_tree[tree], {"model": name, "command": NOT_RECORDED, "is_fallback": True}, 0))
    return _tell_format1_commits_apart(named)


def _format1_model(output: StoredOutput) -> dict[str, Any]:
    return output.manifest["settings"].get("model", {})


def _tell_format1_commits_apart(named: list[Any]) -> list[Any]:
    """Tell apart the revisions of a hub model, which format 1 recorded under one name."""
    commits: dict[str, set[str | None]] = defaultdict(set)
    for output, label, _ in named:
        commits[label["model"]] |= {_format1_model(output).get("commit")} - {None}
    renamed = []
    for output, label, time in named:
        if (commit := _format1_model(output).get("commit")) and len(commits[label["model"]]) > 1:
            label = label | {"model": f"{label['model']}@{commit[:8]}", "is_fallback": True}
        renamed.append((output, label, time))
    return renamed


def _upgraded(paths: dict[str, Path], command: str) -> Fields:
    fields, manifest = read_evaluation(paths), read_json(paths["manifest.json"])
    fields["command"] = command
    settings = fields["settings"]
    if manifest["format"] == 1:
        settings |= _format1_settings(manifest, command)
        fields["measured"].setdefault("head_only", settings.get("limit") is not None)
        fields["own_notes"].append(_NARROW)
    if settings.get("logits") is None:  # a release without that key took the logits as the model rounded them
        settings["logits"] = "float32" if settings.get("dtype") == "float32" else "model"
    if settings.get("reference") and settings.get("reference_dtype") is None and not settings.get("reference_engine"):
        settings |= {"reference_dtype": settings.get("dtype"), "reference_logits": settings["logits"]}
    return fields


def _format1_settings(manifest: dict[str, Any], command: str) -> dict[str, Any]:
    """Format 1 recorded fewer settings, and another digest of the text. The protocol's name stood for its settings."""
    definition, model = manifest["counts"]["definition"], manifest["settings"]["model"]
    # These two changed the scores but were recorded only in the command.
    values: dict[str, Any] = {"eval_windows": None, "eval_draws": None}
    values |= {key: int(count) for key, count in re.findall(r" eval_dataset\.(eval_windows|eval_draws)=(\d+)", command)}
    values |= {"format": 1, "text": f"{definition['protocol']}:{definition['text']}", "scorer": "1"}
    values["trust_remote_code"] = model.get("trust_remote_code", False)
    if "files" in model:
        model = {"files": _weights_among(model["files"], with_code=values["trust_remote_code"])}
    elif "commit" in model:
        model = {"id": model.get("id"), "commit": model["commit"]}
    return values if "in_memory" in model else values | {"weights": weights_digest(model)}


def _weights_among(files: dict[str, str], *, with_code: bool) -> dict[str, str]:
    """Format 1 hashed nearly every file of a model's folder. Keep those that are hashed now, going by their names."""
    names = main_weights_files(files)
    for index in [name for name in names if name.endswith(".index.json")]:
        suffix = index.split(".")[1]
        names += [name for name in files if _SHARD.fullmatch(name) and name.endswith(suffix)]
    if with_code:
        names += [name for name in files if name.startswith(("modeling", "configuration")) and name.endswith(".py")]
    return {name: files[name] for name in names}


def _aligned(results: list[Fields], store: ResultStore) -> list[Fields]:
    """Update the settings of results from the first scorer, so that they line up with newer results.

    An old result takes the settings of a newer one that scored the same tokens in the same way. It takes the weights'
    digest from a newer one with the same name and losses, since the first scorer hashed folders differently.
    """
    old = [fields for fields in results if fields["settings"].get("scorer") in (None, "1")]
    if not old:
        return results
    old = [_with_reference_weights(fields, old) for fields in old]
    old_ids = {fields["id"] for fields in old}
    new = [fields for fields in results if fields["id"] not in old_ids]
    twins, digests = {_evidence(fields): fields["settings"] for fields in new}, _new_digests(old, new, store)
    lent = {_way_of_scoring(one): twins[_evidence(one)] for one in old if _evidence(one) in twins}
    changed = {}
    for fields in old:
        settings = fields["settings"]
        if settings.get("format") == 1 and (twin := lent.get(_way_of_scoring(fields))):
            own = {key: value for key, value in settings.items() if key in _LABELS or _is_about_a_model(key)}
            settings = {key: value for key, value in twin.items() if not _is_about_a_model(key)} | own
        for key, known_as in _known_as(fields).items():
            settings = settings | {key: digests.get(known_as, settings.get(key))}
        changed[fields["id"]] = fields | {"settings": settings}
    return [changed.get(fields["id"], fields) for fields in results]


def _with_reference_weights(fields: Fields, old: list[Fields]) -> Fields:
    """Add the reference's digest, which format 1 did not record, from a result with its name and its perplexity."""
    settings = fields["settings"]
    for other in old if settings.get("reference") and not settings.get("reference_weights") else []:
        own, as_reference = other["measured"]["perplexity"], fields["measured"]["reference_perplexity"]
        if other["name"] == settings["reference"] and math.isclose(own or 0, as_reference or -1, rel_tol=1e-5):
            return fields | {"settings": settings | {"reference_weights": other["settings"].get("weights")}}
    return fields


def _way_of_scoring(fields: Fields) -> str:
    return repr(sorted(item for item in fields["settings"].items() if not _is_about_a_model(item[0])))


def _is_about_a_model(key: str) -> bool:
    return key.startswith("reference_") or key in ModelFacts.names()


def _known_as(fields: Fields) -> dict[str, str | None]:
    settings = fields["settings"]
    return {
        "weights": settings.get("weights"),
        "reference_weights": settings.get("reference_weights") or settings.get("reference"),
    }


def _new_digests(old: list[Fields], new: list[Fields], store: ResultStore) -> dict[str | None, str]:
    rescored = defaultdict(list)
    digests: dict[str | None, str] = {}
    for fields in new:
        rescored[fields["name"], fields["scored_digest"]].append(fields)
    for before in old:
        for after in rescored[before["name"], before["scored_digest"]]:
            for (key, known_as), name in zip(_known_as(before).items(), ("nll.npy", "reference_nll.npy"), strict=True):
                if known_as and after["settings"].get(key):
                    then, now = (np.load(store.file(one["files"][name], name)) for one in (before, after))
                    if np.allclose(then, now, rtol=0, atol=1e-4):
                        digests[known_as] = after["settings"][key]
    return digests


def _evidence(fields: Fields) -> tuple[Any, ...]:
    settings = (fields["settings"].get(key) for key in ("protocol", "tokenizer", *_SHARED))
    return *settings, fields["scored_digest"], fields["measured"]["words_scored"], fields["measured"]["bytes_scored"]


def pickled_fields(state: dict[str, Any], folder: Path) -> Fields:
    """The fields of a result that an earlier release pickled. `folder` holds its files."""
    labels = {
        "name": state.get("name", state["model"]),
        "tags": state.get("tags", {}),
        "asked_at": state.get("recency"),
    }
    labels |= {"size_label": state["metrics"].get("size_bytes"), "is_named": state.get("_is_named", False)}
    return _upgraded(paths_in(folder), state["command"]) | labels
