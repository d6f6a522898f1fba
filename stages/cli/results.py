"""`lmstages results`: list, relabel, remove and restore the results that the home keeps."""

import os
import shutil
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stages.cli.project import graph_of
from stages.config.overrides import typed_entry
from stages.config.schema import KEYS
from stages.messages import UserError, printable, say, wrapped
from stages.reporting.columns import differing_settings, grouped
from stages.reporting.formatting import number, setting
from stages.reporting.rows import short_names
from stages.result import kept
from stages.result.folders import INDEX, holds_results, load_results
from stages.result.private import outputs_of_removed
from stages.result.result import Result
from stages.result.store import ResultStore
from stages.store import locks
from stages.store.dvc_cache import hash_of
from stages.store.home import Home
from stages.store.maintenance import garbage_of
from stages.store.outputs import all_outputs

WHERE: dict[str, Any] = {
    "action": "append",
    "default": [],
    "metavar": "KEY=VALUE",
    "help": "only results with this value, such as tags.bits=4",
}
_LISTED = {"perplexity": "perplexity", "accuracy": "accuracy", "kl_divergence": "KL"}
_OFTEN_SHARED = ("protocol", "seqlen", "reference")
UNDO = "`lmstages results restore NAME` brings one back."
DRY_RUN: dict[str, Any] = {"action": "store_true", "help": "list what would go, and remove nothing"}


def add_arguments(parser: ArgumentParser, name: str) -> None:
    parser.add_argument("--where", **WHERE)
    parser.add_argument("--removed", action="store_true", help="list the results that were removed")
    parser.set_defaults(run=_on_the_store(_show), names=[])
    actions = parser.add_subparsers(metavar="[ACTION]")
    renaming = _add_action(actions, "rename", _rename, "change the name or the tags of results")
    renaming.add_argument("new", nargs="?", metavar="NEW", help="the new name")
    renaming.add_argument("--tag", action="append", default=[], metavar="NAME=VALUE", help="null deletes the tag")
    add_remove(actions)
    _add_action(actions, "restore", _restore, "bring removed results back")


def add_remove(actions: Any) -> None:
    removing = _add_action(actions, "remove", _remove, "take results out of listings, reports and pushes")
    removing.add_argument("-n", "--dry-run", **DRY_RUN)
    removing.add_argument("--purge", action="store_true", help="also delete their files, and their text in the cache")


def _add_action(actions: Any, name: str, run: Callable[[ResultStore, Namespace], None], text: str) -> ArgumentParser:
    parser = actions.add_parser(name, help=text, description=f"{text.capitalize()}.")
    parser.add_argument("names", nargs=1 if name == "rename" else "*", metavar="NAME", help="the results' name")
    parser.add_argument("--where", **WHERE | {"dest": "action_where"})
    parser.set_defaults(run=_on_the_store(run))
    return parser


def _on_the_store(run: Callable[[ResultStore, Namespace], None]) -> Callable[[Namespace], None]:
    return lambda arguments: run(kept.open_store(Home.find()), arguments)


def conditions(words: list[str]) -> list[tuple[str, str]]:
    if wrong := [word for word in words if "=" not in word]:
        raise UserError(f"{wrong[0]!r} is not of the form key=value, as in tags.bits=4 or dataset=wikitext2.")
    return [(key, value) for key, _, value in (word.partition("=") for word in words)]


def results_in(folders: list[Path]) -> list[Result]:
    """The results in folders from `evaluate --out`. A folder that holds such folders stands for them."""
    return load_results(*(one for folder in folders for one in _folders_of_results(folder)))


def _folders_of_results(folder: Path) -> list[Path]:
    """Where dvc.yaml declares the inner folders, those that it no longer declares are left over from earlier runs."""
    if holds_results(folder) or not (inside := sorted(path.parent for path in folder.rglob(INDEX))):
        return [folder]
    nodes = graph_of(Path.cwd()) if Path("dvc.yaml").is_file() and Path(".dvc").is_dir() else {}
    outputs = [Path(out) for node in nodes.values() for out in node.outs if os.path.abspath(folder) != out]
    declared = [out for out in outputs if out.is_relative_to(os.path.abspath(folder))]
    declared = [out for out in declared if holds_results(out) or not out.exists()]
    if not declared:
        return inside
    if left_over := [str(path) for path in inside if Path(os.path.abspath(path)) not in declared]:
        say(f"Left out, since no stage of dvc.yaml makes them: {printable(', '.join(left_over))}")
    return declared


def listing(results: list[Result]) -> str:
    """A table of results. Empty columns are left out, and settings that all rows share are named below it."""
    from tabulate import tabulate

    names = short_names({str(name) for one in results for name in (one.name, one.settings.get("reference")) if name})
    differences = _differences(results)
    rows = [
        {
            "name": names[result.name],
            "tags": " ".join(setting(key, value) for key, value in result.tags.items()),
            "weights": str(result.weights)[:8],
            **{key: str(result.settings.get(key) or "") for key in ("dataset", *_OFTEN_SHARED)},
            "settings": differences.get(result, ""),
            **{
                title: number(key, result.metrics[key]) if key in result.metrics else ""
                for key, title in _LISTED.items()
            },
            "reference": names.get(result.settings.get("reference") or "", ""),
            "": "removed" if result.removed else "superseded" if result.superseded else "",
        }
        for result in results
    ]
    shared = {key: rows[0][key] for key in _OFTEN_SHARED if rows[0][key] and len({row[key] for row in rows}) == 1}
    keys = [key for key in rows[0] if key not in shared and any(row[key] for row in rows)]
    table = tabulate([[printable(row[key]) for key in keys] for row in rows], keys, disable_numparse=True)
    return (
        table + "\n" + wrapped(f"Each has {', '.join(setting(*item) for item in shared.items())}.") if shared else table
    )


def _differences(results: list[Result]) -> dict[Result, str]:
    """The settings that tell apart results whose rows would look alike, such as two types of KV cache."""

    def shown(one: Result) -> str:
        return repr([one.name, one.tags, *map(one.settings.get, ("weights", "dataset", *_OFTEN_SHARED))])

    differences = {}
    for alike in (group for group in grouped(results, shown) if len(group) > 1):
        keys = differing_settings([one.settings for one in alike])
        keys = [key for key in keys if key in KEYS] or keys  # a digest or a version only if no key differs
        for one in alike:
            values = ((key, one.settings.get(key)) for key in keys)
            differences[one] = " ".join(setting(key, value) for key, value in values if value is not None)
    return differences


def _show(store: ResultStore, arguments: Namespace) -> None:
    results = [result for result in kept.all_results(store) if result.removed == arguments.removed]
    results = kept.matching(results, _wanted(arguments))
    if results:
        print(listing(results))
    else:
        say("There is no such result." if _wanted(arguments) or arguments.removed else "There are no results yet.")


def _remove(store: ResultStore, arguments: Namespace) -> None:
    results = _chosen(store, arguments, removed=(False, True) if arguments.purge else (False,))
    if arguments.dry_run:
        say(f"Would {'purge' if arguments.purge else 'remove'} {counted(results)}.")
        return
    for result in results:
        result.remove()
    if arguments.purge:
        _purge(store, results)
    else:
        say(f"Removed {counted(results)}. {UNDO}")


def _purge(store: ResultStore, results: list[Result]) -> None:
    cache, ids = store.caches[-1], {str(result.id) for result in results}
    with locks.clean_lock(cache):
        everything = [one.with_labels(removed=one.id in ids) for one in kept.all_results(store)]
        outputs = outputs_of_removed(everything, all_outputs(cache))
        garbage_of(cache, outputs).remove()
    for folder in (*(f"results/evaluate-{hash_of(result.files)[:16]}" for result in results), "report"):
        shutil.rmtree(cache.state / folder, ignore_errors=True)
    store.purge(ids)
    say(
        wrapped(
            f"Purged {counted(results)}, and {len(outputs)} cached outputs that led to no other result. What was "
            "pushed, or written to out/ or with --out, is still there."
        )
    )


def _restore(store: ResultStore, arguments: Namespace) -> None:
    results = _chosen(store, arguments, removed=(True,))
    for result in results:
        result.restore()
    say(f"Restored {counted(results)}.")


def _rename(store: ResultStore, arguments: Namespace) -> None:
    tags = {key: None if value == "null" else typed_entry("tags", value) for key, value in conditions(arguments.tag)}
    if arguments.new is None and not tags:
        raise UserError("Give the new name, or --tag.")
    results = _chosen(store, arguments, removed=(False,))
    for result in results:
        result.relabel(arguments.new, {key.removeprefix("tags."): value for key, value in tags.items()} or None)
    say(f"Relabelled {counted(results)}.")


def _wanted(arguments: Namespace) -> list[tuple[str, str]]:
    """The conditions that the names and --where set. --where may come before or after the action."""
    words = vars(arguments).get("where", []) + vars(arguments).get("action_where", [])
    return [("name", name) for name in arguments.names] + conditions(words)


def _chosen(store: ResultStore, arguments: Namespace, *, removed: tuple[bool, ...]) -> list[Result]:
    """Find and print the results that the arguments name."""
    if not (wanted := _wanted(arguments)):
        raise UserError("Say which results you mean: give their names, or --where.")
    results = [result for result in kept.matching(kept.all_results(store), wanted) if result.removed in removed]
    if not results:
        what, flag = ("result", "") if False in removed else ("removed result", " --removed")
        words = " and ".join(f"{key}={value}" for key, value in wanted)
        raise UserError(f"No {what} has {words}. `lmstages results{flag}` shows them all.")
    print(listing(results))
    return results


def counted(results: list[Result]) -> str:
    return f"{len(results)} result{'s' * (len(results) != 1)}"
