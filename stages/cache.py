"""List, verify, clean, push and pull the cache, or remove results from it. It serves the commands and the API."""

import argparse
from collections import defaultdict
from datetime import datetime

from stages import stored
from stages.cli.errors import run_command
from stages.cli.report import WHERE, conditions
from stages.messages import UserError, say
from stages.reporting.formatting import describe, printable
from stages.store import locks, maintenance
from stages.store.dvc_cache import Store
from stages.store.home import Home
from stages.store.model_names import named_evaluations
from stages.store.remote import Remote
from stages.store.results import FORMAT, StoredResult, all_results, open_result


def main() -> None:
    parser = argparse.ArgumentParser("python -m stages.cache", description=__doc__)
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("list", help="each result's last use, size and settings")
    actions.add_parser("verify", help="hash every file again, and remove the damaged ones")
    clean = actions.add_parser("clean", help="remove unused results and what killed runs left")
    clean.add_argument("--older-than", type=float, default=30, metavar="DAYS", help="since last use (default: 30)")
    clean.add_argument("--figures", action="store_true", help="remove old scores and evaluations too")
    clean.add_argument("-n", "--dry-run", action="store_true", help="list what would go, and remove nothing")
    remove = actions.add_parser("remove", help="remove evaluations from the results and the reports")
    remove.add_argument("names", nargs="*", metavar="NAME", help="their names")
    remove.add_argument("--where", **WHERE)
    remove.add_argument("-n", "--dry-run", action="store_true", help="list what would go, and remove nothing")
    for name, text in (("push", "send the remote what it lacks"), ("pull", "fetch every result from the remote")):
        actions.add_parser(name, help=text).add_argument("-r", "--remote", help="its name (default: DVC's)")
    arguments = parser.parse_args()

    home = Home.find()
    store = Store.of(home)
    if arguments.action == "list":
        say(f"{_print_results(store, all_results(store))} results in {store.root}")
    elif arguments.action == "verify":
        checked, damaged = maintenance.verify(store)
        if damaged:
            raise UserError("\n".join(["These were damaged, and will be made or pulled again:", *map(str, damaged)]))
        say(f"All {checked} files are intact.")
    elif arguments.action == "clean":
        _clean(home, store, arguments.older_than, figures=arguments.figures, dry_run=arguments.dry_run)
    elif arguments.action == "remove":
        _remove(store, [f"name={name}" for name in arguments.names] + arguments.where, dry_run=arguments.dry_run)
    elif arguments.action == "push":
        say(f"Pushed {maintenance.push(store, Remote(home, store, arguments.remote))} files.")
    else:
        say(f"Pulled {maintenance.pull(store, Remote(home, store, arguments.remote))} files.")


def _clean(home: Home, store: Store, days: float, *, figures: bool, dry_run: bool) -> None:
    if not days >= 0:  # this also refuses NaN
        raise UserError(f"--older-than must be a number of days from 0 up, not {days}.")
    with locks.clean_lock(store):
        garbage = maintenance.find_garbage(store, home.root / "dvc.lock", days, figures=figures)
        results = (open_result(store, record) for record in garbage.records)
        count, size = _print_results(store, [result for result in results if result]), garbage.size
        if not dry_run:
            garbage.remove()
    say(f"{'Would remove' if dry_run else 'Removed'} {count} results, {size / 1e6:.1f} MB in all.")


def _remove(store: Store, where: list[str], *, dry_run: bool) -> None:
    if not where:
        raise UserError("Say which results to remove: give their names, or --where.")
    figures = stored.matching(stored.stored_figures([store]), conditions(where))
    if not figures:
        raise UserError(f"No result has {' and '.join(where)}. `python -m stages.cache list` shows them all.")
    for figure in figures:
        print(printable(f"{figure.model}: {describe(figure.definition.flat())}"))
    if not dry_run:
        stored.remove([store], [(figure.model, figure.folder) for figure in figures])
    say(f"{'Would remove' if dry_run else 'Removed'} {len(figures)} results.")


def _print_results(store: Store, results: list[StoredResult]) -> int:
    """A line for each distinct folder, however many records hold it. Returns their number."""
    names: dict[str, list[str]] = defaultdict(list)
    for result, name in named_evaluations([store]):
        if name.model not in names[result.tree]:
            names[result.tree].append(name.model)
    distinct: dict[str, StoredResult] = {}
    for result in results:
        distinct.setdefault(result.tree, result)
    for tree, result in distinct.items():
        print(_line(result, names[tree]))
    return len(distinct)


def _line(result: StoredResult, model_names: list[str]) -> str:
    paths = [result.store.path(md5) for md5 in set(result.listing.values())]
    size = "not here"
    if all(path.exists() for path in paths):
        size = f"{sum(path.stat().st_size for path in paths) / 1e6:.1f} MB"
    settings = result.counts.get("definition", result.manifest["settings"])
    settings = {key: value for key, value in settings.items() if key not in ("code", "unlisted_inputs")}
    if model_names:
        settings = {"model": " and ".join(model_names)} | settings
    if result.manifest["format"] != FORMAT:
        settings["format"] = result.manifest["format"]
    last_use = datetime.fromtimestamp(result.record.last_use)
    return f"{last_use:%Y-%m-%d %H:%M}  {size:>10}  {result.stage:<10}  {describe(settings)}"


if __name__ == "__main__":
    run_command(main)
