"""List, verify, clean, push and pull the cache. List, rename, remove and restore results."""

import argparse
from collections import defaultdict
from datetime import datetime

from stages.cli import results
from stages.cli.errors import run_command
from stages.messages import UserError, say
from stages.reporting.formatting import describe
from stages.result import kept
from stages.result.overlap import record_overlaps
from stages.result.store import ResultStore
from stages.store import locks, maintenance
from stages.store.dvc_cache import hash_of
from stages.store.home import Home
from stages.store.outputs import StoredOutput, all_outputs, open_output
from stages.store.remote import Remote

_DRY_RUN = {"action": "store_true", "help": "list what would go, and remove nothing"}


def main() -> None:
    parser = argparse.ArgumentParser("python -m stages.cache", description=__doc__)
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("list", help="each cached output's last use, size and settings")
    actions.add_parser("verify", help="hash every file again, and remove the cache's damaged ones")
    clean = actions.add_parser("clean", help="remove unused outputs and what killed runs left; results stay")
    clean.add_argument("--older-than", type=float, default=30, metavar="DAYS", help="since last use (default: 30)")
    clean.add_argument("--figures", action="store_true", help="remove old scores too, so that their models run again")
    clean.add_argument("-n", "--dry-run", **_DRY_RUN)  # type: ignore[arg-type]
    for name, text in (("push", "send the remote what it lacks"), ("pull", "fetch all that the remote has")):
        actions.add_parser(name, help=text).add_argument("-r", "--remote", help="its name (default: DVC's)")
    _add_actions_on_results(actions)
    arguments = parser.parse_args()

    home = Home.find()
    store = kept.open_store(home)
    cache = store.caches[0]
    if arguments.action == "list":
        say(f"{_print_outputs(store, all_outputs(cache))} outputs in {cache.root}")
    elif arguments.action == "verify":
        _verify(store)
    elif arguments.action == "clean":
        _clean(home, store, arguments.older_than, figures=arguments.figures, dry_run=arguments.dry_run)
    elif arguments.action in ("push", "pull"):
        getattr(results, arguments.action)(store, Remote(home, cache, arguments.remote))
    else:
        arguments.run(store, arguments)


def _add_actions_on_results(actions: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parsers = {}
    for name, run, text in (
        ("results", results.show, "list the results"),
        ("rename", results.rename, "change results' name or tags"),
        ("remove", results.remove, "take results out of the listings and reports"),
        ("restore", results.restore, "bring removed results back"),
    ):
        parsers[name] = actions.add_parser(name, help=text)
        parsers[name].add_argument("names", nargs=1 if name == "rename" else "*", metavar="NAME", help="their name")
        parsers[name].add_argument("--where", **results.WHERE)
        parsers[name].set_defaults(run=run)
    parsers["results"].add_argument("--removed", action="store_true", help="those that were removed")
    parsers["rename"].add_argument("new", nargs="?", metavar="NEW", help="the new name")
    parsers["rename"].add_argument("--tag", action="append", default=[], metavar="NAME=VALUE", help="null removes it")
    parsers["remove"].add_argument("-n", "--dry-run", **_DRY_RUN)  # type: ignore[arg-type]


def _verify(store: ResultStore) -> None:
    checked, damaged = maintenance.verify(store.caches[0])
    faults = ["These were damaged, and will be made or pulled again:", *map(str, damaged)] if damaged else []
    if lost := store.damage():
        faults += [*lost, "A pull, or a result's own command, mends that."]
    if faults:
        raise UserError("\n".join(faults))
    say(f"All {checked} files of the cache are intact, and so are all the results.")


def _clean(home: Home, store: ResultStore, days: float, *, figures: bool, dry_run: bool) -> None:
    if not days >= 0:  # this also refuses NaN
        raise UserError(f"--older-than must be a number of days from 0 up, not {days}.")
    cache = store.caches[0]
    record_overlaps(store, kept.all_results(store))  # while the samples are still there
    with locks.clean_lock(cache):
        garbage = maintenance.find_garbage(cache, home.root / "dvc.lock", days, figures=figures)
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


if __name__ == "__main__":
    run_command(main)
