"""Runs a command's requests. A sweep runs in the order that loads each model once, and prints in the order given."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from stages import cluster
from stages.cli.summary import summary
from stages.config.overrides import to_word
from stages.messages import UserError, say
from stages.models.last_loaded import keeping_last_model
from stages.request.output import Output
from stages.request.request import Request
from stages.run_options import OPTION_KEYS

if TYPE_CHECKING:
    from stages.request.build import Build

Inspect = Callable[[Output], None]  # is given each output before its folder is printed
_SCORING_STAGES = ("score", "evaluate", "report")
_HOW_IT_LOADS = (*OPTION_KEYS, "device")
_MODEL_KEYS = ("model", "revision", *_HOW_IT_LOADS)
_REFERENCE_KEYS = ("reference", "reference_revision", *_HOW_IT_LOADS, "reference_dtype")


def make_each(stage: str, requests: list[Request], arguments: Namespace, inspect: Inspect | None = None) -> None:
    """In a sweep, a combination that fails does not stop the others."""
    finished: dict[int, list[Output]] = {}
    failed = printed = 0
    for index, outcome in outcomes(stage, requests, arguments):
        if isinstance(outcome, UserError):
            if not arguments.multirun:
                raise outcome
            failed += 1
            say(f"Error: {outcome}")
        finished[index] = [] if isinstance(outcome, UserError) else outcome
        for output in finished[index]:
            say(summary(output))
        while printed in finished:
            for output in finished[printed]:
                if inspect:
                    inspect(output)
                print(output.folder, flush=True)
            printed += 1
    if failed:
        raise UserError(f"{failed} of {len(requests)} runs failed.")


def outcomes(
    stage: str, requests: list[Request], arguments: Namespace
) -> Iterator[tuple[int, list[Output] | UserError]]:
    """Each request's index, and its outputs or its error. All the references run first, and then each model's runs."""
    forced: set[str] = set()
    requests = [replace(request, force=arguments.force, forced=forced) for request in requests]
    order, errors = list(range(len(requests))), {}
    with keeping_last_model():
        if stage == "reference":
            order = _grouped(requests, _REFERENCE_KEYS)
        elif stage in _SCORING_STAGES and len(requests) > 1:
            with_reference = [index for index in _grouped(requests, _REFERENCE_KEYS) if _has_reference(requests[index])]
            errors = {index: _or_error(_run_reference, requests[index]) for index in with_reference}
            order = _grouped(requests, _MODEL_KEYS)
            if with_reference:  # the last is still loaded, and may be one of the models
                loaded = _values(requests[with_reference[-1]], _REFERENCE_KEYS)[: len(_MODEL_KEYS)]
                order.sort(key=lambda index: _values(requests[index], _MODEL_KEYS) != loaded)
        for number, index in enumerate(order, 1):
            request = requests[index]
            if arguments.multirun:
                say(f"[{number}/{len(requests)}] {' '.join(to_word(*item) for item in request.given.items())}")
            yield index, errors.get(index) or _or_error(make, stage, request)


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


def _run_reference(request: Request) -> None:
    def run(build: "Build") -> bool:
        build.run_reference(request.forced if request.force else None)
        return True

    with _running():
        request.ask("run the reference", run)  # a repeated sweep is answered from the memo


@contextmanager
def _running() -> Iterator[None]:
    with redirect_stdout(sys.stderr):  # stdout is for folders alone, but Ray and models' own code print there
        yield
        cluster.disconnect()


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
