"""Runs a command's requests. A sweep runs in the order that loads the fewest models, and prints in the order given."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, redirect_stdout, suppress
from dataclasses import replace
from typing import Any

from stages.cli.summary import summary
from stages.config.overrides import to_word
from stages.messages import UserError, say, say_if_verbose, wrapped
from stages.run.request import Output, Request
from stages.scoring.last_model import keeping_last_model
from stages.scoring.run_options import OPTION_KEYS
from stages.util.ray_cluster import disconnect_ray, keeping_gpus

_SCORING_STAGES = ("score", "evaluate", "report")
_HOW_IT_LOADS = (*(key for key in OPTION_KEYS if key != "kv_cache"), "device", "max_memory")
_FOR_SOME_MODELS = ("engine", "kv_cache", "dtype", "logits", "device", "batch_size", "max_memory")
_MODEL_KEYS = ("model", "revision", *_HOW_IT_LOADS)
_REFERENCE_KEYS = ("reference", "reference_revision", *_HOW_IT_LOADS, "reference_dtype")


def make_each(stage: str, requests: list[Request], arguments: Namespace) -> None:
    for output in each_output(stage, requests, arguments):
        if text := summary(output):
            say(text)
        print(output.folder, flush=True)


def each_output(stage: str, requests: list[Request], arguments: Namespace) -> Iterator[Output]:
    """The outputs in the order of the requests. In a sweep, a request that fails does not stop the others."""
    finished: dict[int, list[Output]] = {}
    requests = _with_keys_that_apply(requests) if stage in _SCORING_STAGES else requests
    failed = given = 0
    for index, outcome in _outcomes(stage, requests, arguments):
        if isinstance(outcome, UserError):
            if len(requests) == 1:
                raise outcome
            failed += 1
            say(wrapped(f"Error for {_what_varies(requests[index], requests)}: {outcome}"))
        finished[index] = [] if isinstance(outcome, UserError) else outcome
        while given in finished:
            yield from finished[given]
            given += 1
    if failed:
        raise UserError(f"{failed} of {len(requests)} runs failed.")


def _what_varies(request: Request, requests: list[Request]) -> str:
    keys = [key for key, value in request.given.items() if any(one.given.get(key) != value for one in requests)]
    return " ".join(to_word(key, request.given[key]) for key in keys)


def _outcomes(
    stage: str, requests: list[Request], arguments: Namespace
) -> Iterator[tuple[int, list[Output] | UserError]]:
    """Each request's index, and its outputs or its error. All the references run first, and then each model's runs."""
    shared: dict[str, Any] = {"force": arguments.force, "forced": set(), "needed_references": set()}
    requests = [replace(request, **shared) for request in requests]
    order = list(range(len(requests)))
    errors: dict[int, UserError | None] = {}
    with keeping_last_model(), keeping_gpus():
        if stage == "reference":
            order = _grouped(requests, _REFERENCE_KEYS)
        elif stage in _SCORING_STAGES and len(requests) > 1:
            with_reference = [index for index in _grouped(requests, _REFERENCE_KEYS) if _has_reference(requests[index])]
            order = _grouped(requests, _MODEL_KEYS)
            for index in (index for index in order if index in with_reference):  # this tries a model, and may refuse it
                errors[index] = _or_error(_make_ahead, "chunk@eval", stage, replace(requests[index], force=False))
            for index in with_reference:
                errors[index] = errors[index] or _or_error(_make_ahead, "reference", stage, requests[index])
            if with_reference:  # the last is still loaded, and may be one of the models
                loaded = _values(requests[with_reference[-1]], _REFERENCE_KEYS)[: len(_MODEL_KEYS)]
                order.sort(key=lambda index: _values(requests[index], _MODEL_KEYS) != loaded)
        for number, index in enumerate(order, 1):
            request = requests[index]
            if len(requests) > 1:
                say_if_verbose(f"[{number}/{len(requests)}] {_what_varies(request, requests)}")
            outcome = errors.get(index) or _or_error(make, stage, request)
            if number == len(order):
                with _running():
                    disconnect_ray()
            yield index, outcome


def make(stage: str, request: Request) -> list[Output]:
    with _running():
        if stage == "download":  # afterwards, everything up to `sample` must run offline
            replace(request, is_strict=False).make("tokenizer")
        return request.make(stage)


def _or_error(work: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return work(*arguments)
    except UserError as error:
        return UserError(str(error))  # without its traceback, which would keep the model in memory


def _make_ahead(step: str, stage: str, request: Request) -> None:
    """Make only an earlier step, unless the request for `stage` would be refused."""
    with _running():
        replace(request, ahead_of=stage, wants_files=False, warns=False).make(step)


def _with_keys_that_apply(requests: list[Request]) -> list[Request]:
    """In a sweep over several kinds of model, a key such as `kv_cache` goes only to the models that read it.

    A key that no model reads stays, and is refused.
    """
    keys = {key for request in requests for key in request.given} & set(_FOR_SOME_MODELS)
    models = [repr(_values(request, ("model", "engine"))) for request in requests]
    if not keys or len(set(models)) < 2:
        return requests
    from stages.run.unread_keys import by_models

    unread: dict[str, set[str]] = {}
    for model, request in zip(models, requests, strict=True):
        with suppress(UserError):  # the request raises it again when it runs
            found = {key for key, _ in by_models(request.build().resolver.models)}
            unread[model] = unread.get(model, set()) | found
    keys = {key for key in keys if not all(key in one for one in unread.values())}
    distinct: dict[str, Request] = {}
    for model, request in zip(models, requests, strict=True):
        given = {key: value for key, value in request.given.items() if key not in keys & unread.get(model, set())}
        distinct.setdefault(repr(given), replace(request, given=given))
    return list(distinct.values())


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
