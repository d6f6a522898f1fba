"""The stages as `dvc repro` runs them, in the project around the working directory."""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stages.cli.summary import summary
from stages.config.graph import Declaration, declarations, read_declarations
from stages.config.overrides import from_params
from stages.files import digest_of, json_bytes, md5_of, write_atomically
from stages.messages import UserError, say, warn
from stages.request.request import Request
from stages.result import kept
from stages.result.result import Result
from stages.store.dvc_cache import Store, hash_of, run_key
from stages.store.home import Home
from stages.store.outputs import StoredOutput, check_out, check_out_into, open_output

if TYPE_CHECKING:
    from stages.request.build import Build

DVC_YAML = Path("dvc.yaml")


def configure() -> None:
    """Write each step's settings file. This runs on every `dvc repro`, so it has a memo like any request."""
    request = _request()
    answer = _configuration(request)
    for path, settings in answer["settings"].items():
        write_atomically(Path(path), json_bytes(settings))
    _prepare_restores(request.home, answer["labels"])
    for message in dict.fromkeys(answer["warnings"]):
        warn(message)


def run_step(name: str) -> None:
    from stages.request.file_use import held_out_warnings
    from stages.request.slow_check import slow_tokenizer_warnings

    request = _request()
    build = request.build()
    build.pins.will_score = name in ("reference", "score")
    with build.running():
        step = build.resolver.step(name)
        settings_file = Path(step.declaration.settings_file)
        if not settings_file.exists() or settings_file.read_bytes() != json_bytes(_settings_file(build, name)):
            raise UserError(
                f"{settings_file} is out of date. Run `dvc repro` without -s, so that `configure` runs first."
            )
        # Where DVC's key is ours, it has either found no result or been told to ignore it.
        build.run(step, force=_is_declared_as_in_package(name))
        build.resolver.warnings += held_out_warnings(build.runner, step)
        result, output = build.runner.result(step), build.output(step)
        if step.stage == "tokenize":
            for message in slow_tokenizer_warnings(build.resolver, build.runner, step):
                warn(message)
        shutil.rmtree(step.declaration.output, ignore_errors=True)
        check_out_into(Path(step.declaration.output), result, result.listing)
    output = request.finish(output)
    _prepare_restores(request.home, _configuration(request)["labels"])
    if step.stage == "download":  # later stages would repeat these
        for message in dict.fromkeys(output.warnings):
            warn(message)
    say(summary(output))


def _request() -> Request:
    home = Home(Path.cwd())
    return Request(home, {}, from_params(home.params))


def _configuration(request: Request) -> dict[str, Any]:
    def resolve_all(build: "Build") -> dict[str, Any]:
        from stages.request.checks import warn_if_one_file_serves_both_roles

        build.pins.will_score = True
        settings = {declared.settings_file: _settings_file(build, name) for name, declared in declarations().items()}
        warn_if_one_file_serves_both_roles(build.resolver, build.runner, [build.resolver.step("report")])
        labels = None if build.resolver.step("evaluate").skip_reason else build.labels()
        return {"settings": settings, "warnings": build.resolver.warnings + build.resolver.hints, "labels": labels}

    return request.ask(["configure", md5_of(DVC_YAML.read_bytes())], resolve_all)


def _settings_file(build: "Build", name: str) -> dict[str, Any]:
    """A dvc.yaml from an earlier release lists fewer inputs. There, any change upstream must change this file."""
    step = build.resolver.step(name)
    settings = build.runner.settings_file(step)
    if not _is_declared_as_in_package(name):
        settings["upstream"] = digest_of([build.runner.settings_file(earlier) for earlier in step.upstream()])
    return settings


def _is_declared_as_in_package(name: str) -> bool:
    return read_declarations(DVC_YAML).get(name) == declarations()[name]


def _prepare_restores(home: Home, labels: dict[str, Any] | None) -> None:
    """DVC restores cached results without running our code. This does beforehand what that code would have done.

    It removes damaged files, which DVC would not notice, marks the outputs as used, and keeps the result.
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
