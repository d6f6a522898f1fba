"""The stages as `dvc repro` runs them, in the project around the working directory.

`configure` runs before the user's own stages. So it plans with a stand-in for each model or corpus that those make, and
DVC hashes the real one as a dependency. When DVC later runs a step, the step is planned again with the real one.
"""

import os
import shutil
from argparse import ArgumentParser
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stages.cli.project import graph_of, made_before, request_in
from stages.cli.summary import summary
from stages.messages import UserError, say, warn
from stages.planning.graph import Declaration, declarations, read_declarations
from stages.result import kept
from stages.result.result import Result
from stages.run.request import Output, Request
from stages.scoring.last_model import keeping_last_model
from stages.store.dvc_cache import Store, hash_of, run_key
from stages.store.home import Home
from stages.store.outputs import StoredOutput, check_out, check_out_into, open_output
from stages.util.files import json_bytes, md5_of, write_atomically

if TYPE_CHECKING:
    from stages.planning.context import Context
    from stages.planning.stage import Step
    from stages.run.runner import Runner

DVC_YAML = Path("dvc.yaml")


def add_arguments(parser: ArgumentParser, name: str) -> None:
    parser.set_defaults(run=lambda _: configure())


def configure() -> None:
    """Write each step's settings file. This runs on every `dvc repro`, so it has a memo like any request."""
    _check_graph()
    request = _request()
    answer = _configuration(request)
    _check_dependencies(answer["awaited"])
    for path, settings in answer["settings"].items():
        write_atomically(Path(path), json_bytes(settings))
    _prepare_restores(request.home, answer["labels"])
    for message in dict.fromkeys(answer["warnings"]):
        warn(message)


def run_step(name: str) -> None:
    from stages.run.steps import checked_steps, make_steps, output_of

    request, declared = _request(), declarations()[name]
    configuration = _configuration(request)
    settings, written = configuration["settings"][declared.settings_file], Path(declared.settings_file)
    if not written.exists() or written.read_bytes() != json_bytes(settings):
        raise UserError(f"{written} is out of date. Run `dvc repro` without -s, so that `configure` runs first.")
    awaited = set(request.made.outputs) - made_before(name, graph_of(request.home.root))
    current = replace(request, made=replace(request.made, awaited=tuple(awaited)))
    with keeping_last_model(), current.running() as (context, runner):
        if name == "reference":  # a model that would be refused is refused first
            checked_steps(context, "score", {})
        (step,) = checked_steps(context, name, {})
        # DVC calls this only on a cache miss or with --force. Under a stand-in's key, its miss need not be ours.
        if name not in configuration["awaiting"]:
            runner.replace(step)
        make_steps(context, runner, [step])
        shutil.rmtree(declared.output, ignore_errors=True)
        check_out_into(Path(declared.output), runner.result(step), runner.result(step).listing)
        output = request.finish(Output(**output_of(context, runner, step)))
    _prepare_restores(request.home, configuration["labels"])
    if name.startswith(("download", "tokenize@")):  # later stages would repeat their warnings
        said = [] if name.startswith("download") else output.counts.get("notes", [])
        for message in dict.fromkeys(one for one in output.warnings if one not in said + configuration["warnings"]):
            warn(message)
    if text := summary(output):
        say(text)


def _check_graph() -> None:
    """A stage that lists too few inputs would be served from DVC's cache after they have changed."""
    own = read_declarations(DVC_YAML)
    for name, declared in own.items():
        if name in declarations() and not set(declared.deps) >= set(declarations()[name].deps):
            raise UserError(
                f"dvc.yaml is that of an earlier release: its {name} stage lacks an input. Run `lmstages init` on an "
                "empty folder, and copy the dvc.yaml from there over yours."
            )


def _check_dependencies(awaited: dict[str, list[str]]) -> None:
    """`awaited` has the paths that each step reads and that a stage of the user's makes."""
    nodes, missing = graph_of(Path.cwd()), dict[str, None]()
    for name in (name for name in awaited if name in nodes):
        for path in awaited[name]:
            if not any(Path(os.path.abspath(path)).is_relative_to(dep) for dep in nodes[name].deps):
                missing[f"Add this line to the deps of `{name.partition('@')[0]}`:\n      - {path}"] = None
    if missing:
        cause = "A stage of dvc.yaml reads what one of your stages makes, but DVC does not know to run yours first."
        raise UserError("\n".join([cause, *missing]))


def _request() -> Request:
    from stages.models.model import is_url

    request = request_in(Home(Path.cwd()))
    if is_url(str(request.params.get("model"))):
        raise UserError("DVC would cache a server's scores, though its weights can change. Use `lmstages evaluate`.")
    return request


def _configuration(request: Request) -> dict[str, Any]:
    def plan_all(context: "Context", runner: "Runner") -> dict[str, Any]:
        from stages.pipeline.download import warn_if_one_file_serves_both_roles

        context.pins.will_score = True
        steps = {name: context.step(name) for name in declarations()}
        settings = {name: runner.settings_file(step) for name, step in steps.items()}
        for step in (steps[name] for name in ("download@train", "download@eval") if not steps[name].skip_reason):
            is_both = settings["download@train"] == settings["download@eval"]
            warn_if_one_file_serves_both_roles(context, step, will_serve_both=is_both)
        scored = steps["evaluate"]
        get_labels = None if scored.skip_reason or scored.is_awaiting else scored.stage.labels
        return {
            "settings": {steps[name].declaration.settings_file: content for name, content in settings.items()},
            "awaited": {name: _awaited_by(step) for name, step in steps.items()},
            "awaiting": [name for name, step in steps.items() if step.is_awaiting],
            "labels": get_labels and get_labels(context),
            "warnings": context.warnings + context.hints,
        }

    with_stand_ins = replace(request, made=replace(request.made, awaited=request.made.outputs))
    return with_stand_ins.ask(["configure", md5_of(DVC_YAML.read_bytes())], plan_all)


def _awaited_by(step: "Step") -> list[str]:
    """The awaited paths that the step reads itself, or through an input that dvc.yaml does not list."""
    through_dvc = {earlier for source in step.inputs if source.listed for earlier in source.step.upstream()}
    own = (earlier for earlier in step.upstream() if earlier not in through_dvc)
    return sorted({external.awaited for one in own for external in one.externals.values() if external.awaited})


def _prepare_restores(home: Home, labels: dict[str, Any] | None) -> None:
    """Prepare the cache for DVC, which restores outputs without running our code.

    This removes damaged files, which DVC would not notice, marks the outputs as used, and keeps the result.
    """
    store = Store.of(home)
    found: dict[Declaration, StoredOutput] = {}
    for declared in read_declarations(DVC_YAML).values():
        hashes = {declared.settings_file: md5_of(Path(declared.settings_file).read_bytes())}
        for producer, result in found.items():
            paths = {dep: producer.path_in_output(dep) for dep in declared.deps}
            hashes |= {dep: hash_of(result.listing, path) for dep, path in paths.items() if path is not None}
        for record in store.records(run_key(declared.command, hashes, declared.output)):
            if stored := open_output(store, record):
                found[declared] = stored
                is_whole = store.has_all(stored.hashes)
                record.touch()
                if stored.stage == "evaluate" and labels and is_whole:
                    kept.keep(kept.open_store(home), Result.of_folder(check_out(stored, store), labels))
                break
