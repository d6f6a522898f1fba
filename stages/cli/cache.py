"""`lmstages cache`: list, verify, clean, push and pull the cache, and the results beside it."""

from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime

from stages.cli import results
from stages.messages import UserError, printable, say, wrapped
from stages.reporting.formatting import describe
from stages.result import kept, old_formats, standing
from stages.result.overlap import record_overlaps
from stages.result.private import outputs_of_removed
from stages.result.result import Result
from stages.result.store import Fields, ResultStore
from stages.store import locks, maintenance
from stages.store.dvc_cache import hash_of, open_stores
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
    may_be_damaged = arguments.action in ("verify", "pull")
    store = ResultStore(open_stores(home)) if may_be_damaged else kept.open_store(home)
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
    withheld = outputs_of_removed(kept.all_results(store), all_outputs(remote.store))
    count = maintenance.push(remote.store, remote, {output.tree for output in withheld}) + store.push(remote)
    say(f"Pushed {count} files. They hold the text that was scored and sampled.")
    if withheld:
        say(f"Left out {len(withheld)} cached outputs, which come from the text of removed results.")


def _pull(store: ResultStore, remote: Remote) -> None:
    remote.check_exists()
    count = store.mend_log(remote)
    old_formats.migrate(store)
    before = standing.read(store)
    count += store.pull(remote) + maintenance.pull(remote.store, remote)
    old_formats.migrate(store, after_a_new_result=True)
    say(f"Pulled {count} files.")
    after, changes = standing.read(store), defaultdict[str, list[Result]](list)
    for fields in after.values():
        for change in _changes(before.get(fields["id"]), fields):
            changes[change].append(Result.of_fields(fields, store))
    for change, changed in changes.items():
        undo = f"\n{results.UNDO}" if change == "Removed" else ""
        say(f"\n{change} {results.counted(changed)}:\n{results.listing(changed)}{undo}")
    for message in dict.fromkeys(_conflicts(before, after)):
        say(wrapped(printable(message)))


def _changes(old: Fields | None, new: Fields) -> list[str]:
    if old is None:
        return [] if new["removed"] else ["Added"]
    happened = {
        "Removed": new["removed"] > old["removed"],
        "Restored": new["removed"] < old["removed"] or new["superseded"] < old["superseded"],
        "Superseded": new["superseded"] > old["superseded"],
        "Relabelled": any(old.get(key) != new.get(key) for key in ("name", "tags", "size_label")),
    }
    return [change for change in happened if happened[change]]


def _conflicts(before: standing.Stored, after: standing.Stored) -> Iterator[str]:
    """What two homes did without knowing of each other."""
    for result in (one for one in after.values() if one != before.get(one["id"])):
        for key, lost, won in result["overruled"]:
            if (key, lost, won) not in before.get(result["id"], result)["overruled"]:
                yield f"{result['name']} was relabelled in two homes at once: {key} is {won}, and not {lost}."
        rivals = [] if result["superseded"] or result["removed"] else standing.rivals(after, result)
        if any(
            not one["removed"] and one["settings"].get("weights") != result["settings"].get("weights") for one in rivals
        ):
            yield (
                f"Two homes gave the name {result['name']} to different weights, and both results stand. Remove or "
                "rename one, or score the right one again."
            )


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
    purged = store.purged()
    record_overlaps(store, [one for one in kept.all_results(store) if one.id not in purged])  # while samples are there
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
    settings = {key: _shortened(value) for key, value in settings.items() if value != []}
    if model_names:
        settings = {"model": " and ".join(model_names)} | settings
    last_use = datetime.fromtimestamp(result.record.last_use)
    return f"{last_use:%Y-%m-%d %H:%M}  {size:>10}  {result.stage:<10}  {describe(settings)}"


def _shortened(value: object) -> object:
    """A corpus is identified by the hashes of all its files, which would fill the screen."""
    return f"{str(value)[:200]}…" if len(str(value)) > 200 else value
