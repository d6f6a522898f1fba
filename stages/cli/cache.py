"""`lmstages cache`: list, verify, clean, push and pull the cache, and the results beside it."""

from argparse import ArgumentParser, Namespace
from collections import defaultdict
from datetime import datetime

from stages.cli import results
from stages.messages import UserError, say
from stages.reporting.formatting import describe
from stages.result import kept, old_formats
from stages.result.overlap import record_overlaps
from stages.result.result import Result
from stages.result.store import ResultStore
from stages.store import locks, maintenance
from stages.store.dvc_cache import hash_of
from stages.store.home import Home
from stages.store.outputs import StoredOutput, all_outputs, open_output
from stages.store.remote import Remote


def add_arguments(parser: ArgumentParser, name: str) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    actions.add_parser("list", help="show each cached output's last use, size and settings")
    actions.add_parser("verify", help="hash every file again, and remove damaged ones")
    clean = actions.add_parser("clean", help="remove unused outputs; results stay")
    clean.add_argument("--older-than", type=float, default=30, metavar="DAYS", help="since last use (default: 30)")
    clean.add_argument("--scores", action="store_true", help="remove old scores too, so models run again")
    clean.add_argument("-n", "--dry-run", **results.DRY_RUN)
    for action, text in (("push", "send the remote what it lacks"), ("pull", "fetch all that the remote has")):
        actions.add_parser(action, help=text).add_argument("-r", "--remote", help="its name (default: DVC's)")
    results.add_remove(actions)
    parser.set_defaults(run=_run)


def _run(arguments: Namespace) -> None:
    home = Home.find()
    store = kept.open_store(home)
    cache = store.caches[0]
    if arguments.action == "list":
        say(f"{_print_outputs(store, all_outputs(cache))} outputs in {cache.root}")
    elif arguments.action == "verify":
        _verify(store)
    elif arguments.action == "clean":
        _clean(home, store, arguments.older_than, scores=arguments.scores, dry_run=arguments.dry_run)
    else:
        (_push if arguments.action == "push" else _pull)(store, Remote(home, cache, arguments.remote))


def _push(store: ResultStore, remote: Remote) -> None:
    say(f"Pushed {maintenance.push(remote.store, remote) + store.push(remote)} files.")


def _pull(store: ResultStore, remote: Remote) -> None:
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
    for change, changed in changes.items():
        if changed:
            undo = f"\n{results.UNDO}" if change == "Removed" else ""
            say(f"\n{change} {results.counted(changed)}:\n{results.listing(changed)}{undo}")


def _verify(store: ResultStore) -> None:
    checked, damaged = maintenance.verify(store.caches[0])
    faults = ["These were damaged, and will be made or pulled again:", *map(str, damaged)] if damaged else []
    if lost := store.damage():
        faults += [*lost, "A pull, or a result's own command, mends that."]
    if faults:
        raise UserError("\n".join(faults))
    say(f"All {checked} files of the cache are intact, and so are all the results.")


def _clean(home: Home, store: ResultStore, days: float, *, scores: bool, dry_run: bool) -> None:
    if not days >= 0:  # this also refuses NaN
        raise UserError(f"--older-than must be a number of days from 0 up, not {days}.")
    cache = store.caches[0]
    record_overlaps(store, kept.all_results(store))  # while the samples are still there
    with locks.clean_lock(cache):
        garbage = maintenance.find_garbage(cache, home.root / "dvc.lock", days, scores=scores)
        outputs = (open_output(cache, record) for record in garbage.records)
        count, size = _print_outputs(store, [output for output in outputs if output]), garbage.size
        if not dry_run:
            garbage.remove()
    say(f"{'Would remove' if dry_run else 'Removed'} {count} outputs, {size / 1e6:.1f} MB in all.")


def _print_outputs(store: ResultStore, outputs: list[StoredOutput]) -> int:
    """A line for each distinct folder, however many records hold it. Returns their number."""
    names: dict[str, dict[str, None]] = defaultdict(dict)
    for result in kept.all_results(store):
        names[hash_of(result.files)][result.name] = None
    distinct = {output.tree: output for output in reversed(outputs)}
    for tree in dict.fromkeys(output.tree for output in outputs):
        print(_line(distinct[tree], list(names[tree])))
    return len(distinct)


def _line(result: StoredOutput, model_names: list[str]) -> str:
    paths = [result.store.path(md5) for md5 in set(result.listing.values())]
    size = "not here"
    if all(path.exists() for path in paths):
        size = f"{sum(path.stat().st_size for path in paths) / 1e6:.1f} MB"
    settings = result.counts.get("definition", result.manifest["settings"])
    settings = {key: value for key, value in settings.items() if key not in ("code", "unlisted_inputs")}
    if model_names:
        settings = {"model": " and ".join(model_names)} | settings
    last_use = datetime.fromtimestamp(result.record.last_use)
    return f"{last_use:%Y-%m-%d %H:%M}  {size:>10}  {result.stage:<10}  {describe(settings)}"
