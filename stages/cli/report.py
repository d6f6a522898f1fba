"""The report on every evaluation in the cache."""

from argparse import Namespace
from dataclasses import replace

from stages.cli.stage import make
from stages.messages import say
from stages.reporting.figures import Figure
from stages.reporting.write import write_report
from stages.request.request import Request
from stages.store import locks
from stages.store.dvc_cache import Store, open_stores
from stages.store.home import Home
from stages.store.model_names import NOT_RECORDED, named_evaluations
from stages.store.results import all_results, check_out


def report_on_cache(requests: list[Request], arguments: Namespace) -> None:
    for request in requests:
        if request.given:
            make("evaluate", request)
    stores = open_stores(Home.find())
    with locks.running(stores[-1]):
        samples = set()
        for result in (result for store in stores for result in all_results(store)):
            if result.stage == "sample" and "definition" in result.counts and result.store.has_all(result.hashes):
                result.record.touch()
                samples.add(check_out(result, stores[-1]))
        out = stores[-1].state / "report"
        say(write_report(stored_figures(stores), sorted(samples), out))
    print(out)


def stored_figures(stores: list[Store]) -> list[Figure]:
    figures = []
    fallbacks = set()
    for age, (result, name) in enumerate(named_evaluations(stores)):
        if result.store.has_all(result.hashes):
            result.record.touch()
            figures.append(Figure(check_out(result, stores[-1]), name.model, name.command, recency=-age))
            if name.is_fallback:
                fallbacks.add(figures[-1])

    proper_names = {figure.weights: figure.model for figure in reversed(figures) if figure not in fallbacks}
    renamed = []
    for figure in figures:
        if figure in fallbacks and figure.weights in proper_names:
            # It takes the name, but must not make these weights the newest to have it.
            figure = replace(figure, model=proper_names[figure.weights], recency=-len(figures))
        renamed.append(figure)
    return _mark_stale_commands(renamed)


def _mark_stale_commands(newest_first: list[Figure]) -> list[Figure]:
    """A command names files by their paths. Once those hold something else, it is shown as a comment."""
    newest_weights = {figure.model: figure.weights for figure in reversed(newest_first)}
    newest_folders = {figure.command: figure.folder for figure in reversed(newest_first)}
    marked = []
    for figure in newest_first:
        folder_was_overwritten = figure.weights != newest_weights[figure.model] and " revision=" not in figure.command
        gave_another_figure = figure.folder != newest_folders[figure.command]
        if figure.command != NOT_RECORDED and (folder_was_overwritten or gave_another_figure):
            comment = f"# Its inputs or the code have changed since: {figure.command}".replace("\n", "\n# ")
            figure = replace(figure, command=comment)
        marked.append(figure)
    return marked
