"""The commands that list, relabel, remove and restore results, and those that share them."""

from argparse import Namespace
from typing import Any

from stages.config.mappings import typed_entry
from stages.messages import UserError, say
from stages.reporting.formatting import number, printable, setting
from stages.result import kept, old_formats
from stages.result.result import Result
from stages.result.store import ResultStore
from stages.store import maintenance
from stages.store.remote import Remote

WHERE: dict[str, Any] = {
    "action": "append",
    "default": [],
    "metavar": "KEY=VALUE",
    "help": "only results with this label or setting, such as tags.bits=4; may be repeated",
}
_LISTED = ("perplexity", "kl_divergence")
_UNDO = "`python -m stages.cache restore NAME` brings one back."


def conditions(words: list[str]) -> list[tuple[str, str]]:
    if wrong := [word for word in words if "=" not in word]:
        raise UserError(f"{wrong[0]!r} is not of the form key=value, as in tags.bits=4 or dataset=wikitext2.")
    return [(key, value) for key, _, value in (word.partition("=") for word in words)]


def listing(results: list[Result]) -> str:
    from tabulate import tabulate

    rows = []
    for result in results:
        tags = " ".join(setting(key, value) for key, value in result.tags.items())
        numbers = [number(key, result.metrics[key]) if key in result.metrics else "" for key in _LISTED]
        settings = [str(result.settings.get(key) or "") for key in ("dataset", "protocol", "seqlen", "reference")]
        state = "removed" if result.removed else "superseded" if result.superseded else ""
        rows.append(list(map(printable, [result.name, tags, str(result.weights)[:8], *settings, *numbers, state])))
    headers = ["name", "tags", "weights", "dataset", "protocol", "seqlen", "reference", "perplexity", "KL", ""]
    return tabulate(rows, headers, disable_numparse=True)


def show(store: ResultStore, arguments: Namespace) -> None:
    results = [result for result in kept.all_results(store) if result.removed == arguments.removed]
    results = kept.matching(results, _wanted(arguments))
    if results:
        print(listing(results))
    say(f"{_counted(results)} in {store.caches[0].root / 'results'}")


def remove(store: ResultStore, arguments: Namespace) -> None:
    results = _chosen(store, arguments, removed=False)
    for result in [] if arguments.dry_run else results:
        result.remove()
    say(f"Would remove {_counted(results)}." if arguments.dry_run else f"Removed {_counted(results)}. {_UNDO}")


def restore(store: ResultStore, arguments: Namespace) -> None:
    results = _chosen(store, arguments, removed=True)
    for result in results:
        result.restore()
    say(f"Restored {_counted(results)}.")


def rename(store: ResultStore, arguments: Namespace) -> None:
    tags = {key: None if value == "null" else typed_entry("tags", value) for key, value in conditions(arguments.tag)}
    if arguments.new is None and not tags:
        raise UserError("Give the new name, or --tag.")
    results = _chosen(store, arguments, removed=False)
    for result in results:
        result.relabel(arguments.new, {key.removeprefix("tags."): value for key, value in tags.items()} or None)
    say(f"Relabelled {_counted(results)}.")


def push(store: ResultStore, remote: Remote) -> None:
    say(f"Pushed {maintenance.push(remote.store, remote) + store.push(remote)} files.")


def pull(store: ResultStore, remote: Remote) -> None:
    remote.check_exists()
    count, before = store.pull(remote, only_damaged=True), {one.id: one for one in kept.all_results(store)}
    count += store.pull(remote) + maintenance.pull(remote.store, remote)
    old_formats.import_old_results(store)
    changes: dict[str, list[Result]] = {name: [] for name in ("Added", "Removed", "Restored", "Relabelled")}
    for result in kept.all_results(store):
        if (old := before.get(result.id)) is None:
            changes["Added"] += [] if result.removed else [result]
        elif old.removed != result.removed:
            changes["Removed" if result.removed else "Restored"].append(result)
        elif (old.name, old.tags, old.size_label) != (result.name, result.tags, result.size_label):
            changes["Relabelled"].append(result)
    say(f"Pulled {count} files.")
    for change, results in changes.items():
        if results:
            say(f"\n{change} {_counted(results)}:\n{listing(results)}" + f"\n{_UNDO}" * (change == "Removed"))


def _wanted(arguments: Namespace) -> list[tuple[str, str]]:
    return [("name", name) for name in arguments.names] + conditions(arguments.where)


def _chosen(store: ResultStore, arguments: Namespace, *, removed: bool) -> list[Result]:
    """They are printed too."""
    if not (wanted := _wanted(arguments)):
        raise UserError("Say which results you mean: give their names, or --where.")
    results = [result for result in kept.matching(kept.all_results(store), wanted) if result.removed == removed]
    if not results:
        what, flag = ("removed result", " --removed") if removed else ("result", "")
        words = " and ".join(f"{key}={value}" for key, value in wanted)
        raise UserError(f"No {what} has {words}. `python -m stages.cache results{flag}` shows them all.")
    print(listing(results))
    return results


def _counted(results: list[Result]) -> str:
    return f"{len(results)} result{'s' * (len(results) != 1)}"
