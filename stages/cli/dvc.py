"""The stages as `dvc repro` runs them, in the project around the working directory."""

from argparse import ArgumentParser
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stages.cli.summary import summary
from stages.config.overrides import from_params
from stages.messages import UserError, say, warn
from stages.result import kept
from stages.result.result import Result
from stages.run.graph import Declaration, declarations, read_declarations
from stages.run.request import Request
from stages.scoring.last_model import keeping_last_model
from stages.store.dvc_cache import Store, hash_of, run_key
from stages.store.home import Home
from stages.store.outputs import StoredOutput, check_out, open_output
from stages.util.files import json_bytes, md5_of, write_atomically

if TYPE_CHECKING:
    from stages.run.build import Build

DVC_YAML = Path("dvc.yaml")


def add_arguments(parser: ArgumentParser, name: str) -> None:
    parser.set_defaults(run=lambda _: configure())


def configure() -> None:
    """Write each step's settings file. This runs on every `dvc repro`, so it has a memo like any request."""
    _check_graph()
    request = _request()
    answer = _configuration(request)
    for path, settings in answer["settings"].items():
        write_atomically(Path(path), json_bytes(settings))
    _prepare_restores(request.home, answer["labels"])
    for message in dict.fromkeys(answer["warnings"]):
        warn(message)


def run_step(name: str) -> None:
    """DVC calls this only on a cache miss or with --force, so the step is computed again."""
    request, declared = _request(), declarations()[name]
    settings, written = _configuration(request)["settings"][declared.settings_file], Path(declared.settings_file)
    if not written.exists() or written.read_bytes() != json_bytes(settings):
        raise UserError(f"{written} is out of date. Run `dvc repro` without -s, so that `configure` runs first.")
    later = "score" if name == "reference" else None
    with keeping_last_model():  # which unloads the model that was tried before the reference is loaded
        (output,) = replace(request, force="step", warns=False, into=Path(declared.output), ahead_of=later).make(name)
    configuration = _configuration(request)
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


def _request() -> Request:
    from stages.models.served import is_url

    home = Home(Path.cwd())
    params = from_params(home.params)
    if is_url(str(params.get("model"))):
        raise UserError("DVC would cache a server's scores, though its weights can change. Use `lmstages evaluate`.")
    return Request(home, {}, params)


def _configuration(request: Request) -> dict[str, Any]:
    def resolve_all(build: "Build") -> dict[str, Any]:
        from stages.run.checks import warn_if_one_file_serves_both_roles

        build.pins.will_score = True
        steps = map(build.resolver.step, declarations())
        settings = {step.declaration.settings_file: build.runner.settings_file(step) for step in steps}
        warn_if_one_file_serves_both_roles(build.resolver, build.runner, [build.resolver.step("report")])
        labels = None if build.resolver.step("evaluate").skip_reason else build.labels()
        return {"settings": settings, "warnings": build.resolver.warnings + build.resolver.hints, "labels": labels}

    return request.ask(["configure", md5_of(DVC_YAML.read_bytes())], resolve_all)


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
