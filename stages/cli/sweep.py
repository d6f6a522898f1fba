"""Runs a command's requests. A sweep runs in the order that loads the fewest models, and prints in the order given."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

from stages.cli.help import COMMANDS
from stages.cli.summary import summary
from stages.config.overrides import Overrides, to_word
from stages.messages import UserError, say, say_if_verbose, wrapped
from stages.run.request import Output, Request
from stages.scoring.last_model import keeping_last_model
from stages.scoring.run_options import ONLY_FOR_THE_MODEL, OPTION_KEYS
from stages.util.out_folder import write_out_folder
from stages.util.ray_cluster import disconnect_ray, keeping_gpus

_SCORING_STAGES = ("score", "evaluate")
_HOW_IT_LOADS = (*(key for key in OPTION_KEYS if key not in ONLY_FOR_THE_MODEL), "device", "max_memory")
_FOR_SOME_MODELS = {*OPTION_KEYS, "device", "batch_size", "max_memory", "gpu_layers", "cpu_moe"} - {"trust_remote_code"}
_FOR_TEXTS = ("seqlen", "stride", "budget")
_MODEL_KEYS = ("model", "revision", *_HOW_IT_LOADS)
_REFERENCE_KEYS = ("reference", "reference_revision", *_HOW_IT_LOADS, "reference_dtype")


def make_each(stage: str, requests: list[Request], arguments: Namespace) -> None:
    made: list[tuple[Request, Output]] = []
    for request, output in each_output(stage, requests, arguments):
        made.append((request, output))
        if text := summary(output):
            say(text)
        if not arguments.out:
            print(output.folder, flush=True)
    if arguments.out:
        write_outputs(made, arguments.out)
        print(arguments.out)


def write_outputs(made: list[tuple[Request, Output]], out: Path) -> list[Path]:
    """Copy the outputs, and return the folder of each. Several get subfolders named after what varies, as seed=1."""
    files: dict[str, Path] = {}
    folders = []
    for request, output in made:
        varying = _varying(request, [one for one, _ in made])
        name = ",".join(f"{key}={quote(str(value), safe=' ')}" for key, value in varying.items())
        role = output.step.partition("@")[2] if sum(one is request for one, _ in made) > 1 else ""
        files |= {Path(name, role, file).as_posix(): output.folder / file for file in output.files}
        folders.append(out / name / role)
    write_out_folder(out, files)
    return folders


def each_output(stage: str, requests: list[Request], arguments: Namespace) -> Iterator[tuple[Request, Output]]:
    """The outputs in the order of the requests. In a sweep, a request that fails does not stop the others."""
    finished: dict[int, list[Output]] = {}
    if COMMANDS[stage].evaluates:
        requests = _without_windows_for_tasks(requests)
    if stage in _SCORING_STAGES:
        requests = _with_keys_that_apply(requests)
    failed = given = 0
    for index, outcome in _Sweep(stage, requests, arguments.force).outcomes():
        if isinstance(outcome, UserError):
            if len(requests) == 1:
                raise outcome
            failed += 1
            say(wrapped(f"Error for {_what_varies(requests[index], requests)}: {outcome}"))
        finished[index] = [] if isinstance(outcome, UserError) else outcome
        while given in finished:
            yield from ((requests[given], output) for output in finished[given])
            given += 1
    if failed:
        raise UserError(f"{failed} of {len(requests)} runs failed.")


class _Sweep:
    def __init__(self, stage: str, requests: list[Request], force: bool) -> None:
        self._stage, self._requests = stage, requests
        self._forced: set[str] | None = set() if force else None  # the keys that were computed again already
        self._tried: set[str] = set()  # only one model is tried for each reference

    def outcomes(self) -> Iterator[tuple[int, list[Output] | UserError]]:
        """Each request's index, and its outputs or its error. All the references run first, and then each model."""
        requests, order = self._requests, list(range(len(self._requests)))
        errors: dict[int, UserError | None] = {}
        with keeping_last_model(), keeping_gpus():
            if self._stage == "reference":
                order = _grouped(requests, _REFERENCE_KEYS)
            elif self._stage in _SCORING_STAGES and len(requests) > 1:
                compared = [index for index in _grouped(requests, _REFERENCE_KEYS) if _has_reference(requests[index])]
                order = _grouped(requests, _MODEL_KEYS)
                for index in (index for index in order if index in compared):
                    errors[index] = _or_error(self._check, requests[index])
                for index in compared:
                    errors[index] = errors[index] or _or_error(self._run_reference, requests[index])
                if compared:  # the last reference is still loaded, and may be one of the models
                    loaded = _values(requests[compared[-1]], _REFERENCE_KEYS)[: len(_MODEL_KEYS)]
                    order.sort(key=lambda index: _values(requests[index], _MODEL_KEYS) != loaded)
            for number, index in enumerate(order, 1):
                if len(requests) > 1:
                    say_if_verbose(f"[{number}/{len(requests)}] {_what_varies(requests[index], requests)}")
                outcome = errors.get(index) or _or_error(make, self._stage, requests[index], self._forced)
                if number == len(order):
                    with _running():
                        disconnect_ray()
                yield index, outcome

    def _check(self, request: Request) -> None:
        """Raise whatever would refuse the request. This tries its model, unless another has passed."""

        def check(context: Any, _: Any) -> bool:
            from stages.run.steps import checked_steps

            context.tried = self._tried
            return bool(checked_steps(context, self._stage, request.checked))

        with _running():
            request.ask(["check", self._stage], check)

    def _run_reference(self, request: Request) -> None:
        def run(context: Any, runner: Any) -> bool:
            from stages.run.steps import checked_steps, make_steps

            make_steps(context, runner, checked_steps(context, "reference", {}), self._forced)
            return True

        with _running():
            request.ask("run the reference", run, lambda _: self._forced is None)


def make(stage: str, request: Request, forced: set[str] | None = None) -> list[Output]:
    with _running():
        if stage == "download":  # afterwards, everything up to `sample` must run offline
            replace(request, is_strict=False).make("tokenizer", forced=forced)
        return request.make(stage, forced=forced, warns=stage != "evaluate")  # its table has the notes


def _varying(request: Request, requests: list[Request]) -> Overrides:
    return {key: value for key, value in request.given.items() if any(one.given.get(key) != value for one in requests)}


def _what_varies(request: Request, requests: list[Request]) -> str:
    return " ".join(to_word(*item) for item in _varying(request, requests).items())


def _or_error(work: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return work(*arguments)
    except UserError as error:
        return UserError(str(error))  # without its traceback, which would keep the model in memory


def _without_windows_for_tasks(requests: list[Request]) -> list[Request]:
    """A key such as `seqlen` that is meant for a text does not bind a task.

    It is meant for a text if the sweep has one, or if it stands in params.yaml while the task was typed.
    """
    if not any(key in request.params | request.given for request in requests for key in _FOR_TEXTS):
        return requests
    are_tasks = [_or_error(_is_task, request) is True for request in requests]
    changed = []
    for request, is_task in zip(requests, are_tasks, strict=True):
        if is_task and request.given.keys() & {"dataset", "eval_dataset"}:
            request = replace(request, params=_without(request.params, _FOR_TEXTS))
        if is_task and not all(are_tasks):
            request = replace(request, given=_without(request.given, _FOR_TEXTS))
        changed.append(request)
    return _distinct(changed)


def _is_task(request: Request) -> bool:
    return request.ask("is a task", lambda context, _: context.config.protocol.windows in ("choices", "passages"))


def _with_keys_that_apply(requests: list[Request]) -> list[Request]:
    """In a sweep over several kinds of model, a key such as `kv_cache` goes only to the models that read it.

    A key that no model reads stays, and is refused.
    """
    keys = {key for request in requests for key in request.given} & _FOR_SOME_MODELS
    models = [repr(_values(request, ("model", "engine"))) for request in requests]
    if not keys or len(set(models)) < 2:
        return requests
    from stages.planning.unread_keys import by_models

    unread: dict[str, set[str]] = {}
    for model, request in zip(models, requests, strict=True):
        with suppress(UserError), request.running() as (context, _):  # the request raises it again when it runs
            unread[model] = unread.get(model, set()) | {key for key, _ in by_models(context.models)}
    keys = {key for key in keys if not all(key in one for one in unread.values())}
    pairs = zip(models, requests, strict=True)
    return _distinct([replace(one, given=_without(one.given, keys & unread.get(model, set()))) for model, one in pairs])


def _without(overrides: Overrides, keys: Any) -> Overrides:
    return {key: value for key, value in overrides.items() if key not in keys}


def _distinct(requests: list[Request]) -> list[Request]:
    return list({repr(request.given): request for request in requests}.values())


def _running() -> AbstractContextManager[Any]:
    return redirect_stdout(sys.stderr)  # stdout is for folders alone, but Ray and models' own code print there


def _has_reference(request: Request) -> bool:
    return bool((request.params | request.given).get("reference"))


def _values(request: Request, keys: tuple[str, ...]) -> list[str]:
    return [repr((request.params | request.given).get(key)) for key in keys]


def _grouped(requests: list[Request], keys: tuple[str, ...]) -> list[int]:
    """The requests' indices, sorted by the value of each key in turn. Values keep the order in which they came."""
    values = [_values(request, keys) for request in requests]
    columns = [list(dict.fromkeys(column)) for column in zip(*values, strict=True)]
    ranks = [[column.index(value) for column, value in zip(columns, row, strict=True)] for row in values]
    return sorted(range(len(requests)), key=ranks.__getitem__)
