"""The Python API. It ignores params.yaml, and shares the cache of `dvc repro`.

Wherever `**settings` is taken, any key of the command line may be given. A dataset is a name, a `Path`, a mapping
such as `{"path": ...}`, or rows in memory. A tokenizer is an object, a hub id or a folder.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from stages import stored
from stages.config.tags import flat_tags, tags_in
from stages.files import TemporaryFolder
from stages.loader_data import documents, draw, evaluation_ids, splits, tokens
from stages.messages import UserError
from stages.reporting.figures import Figure, with_superseded_marked
from stages.request.arguments import as_python_call, is_name, request_for_role, request_from
from stages.result import Result
from stages.store import locks
from stages.store.dvc_cache import open_stores
from stages.store.home import Home
from stages.store.model_names import ModelName
from stages.windows.rows import unpadded

if TYPE_CHECKING:
    import torch

__all__ = ["Result", "build", "calibration", "perplexity", "results", "write_report"]
__all__ += ["documents", "draw", "evaluation_ids", "splits", "tokens"]  # programs may import these from here


class _Default(str):
    """An argument's default, which can be told from the same text given by the caller."""


class _DefaultNumber(int):
    """The same for a number. A recipe's value takes its place."""


_DEFAULT_DATASET = _Default("wikitext2")
_NSAMPLES, _SEQLEN, _SEED = map(_DefaultNumber, (128, 2048, 0))


def build(stage: str, **settings: Any) -> Path:
    """Make a stage and whatever it lacks upstream, and return its folder: the train branch's, where there are two."""
    return request_from(settings).make(stage)[-1].folder


def calibration(
    dataset: Any,
    tokenizer: Any,
    nsamples: int = _NSAMPLES,
    seqlen: int | None = _SEQLEN,
    seed: int = _SEED,
    **settings: Any,
) -> "torch.Tensor | list[torch.Tensor]":
    """Calibration samples as an int64 `[nsamples, seqlen]` tensor, read from the sample stage's output.

    A sampler whose samples may differ in length gives a list of 1-D tensors. With a recipe, `dataset` may be None.
    """
    import torch

    given = {"nsamples": nsamples, "seqlen": seqlen, "seed": seed}
    for name in [name for name, value in given.items() if isinstance(value, _DefaultNumber)]:
        given[name] = None if settings.get("recipe") else int(given[name] or 0)
    request = request_for_role(dataset, tokenizer, "train", given | settings)
    (output,) = replace(request, quiet=("chunk@train", "sample")).make("sample")  # these two take no time to speak of
    ids = np.load(output.folder / "input_ids.npy")
    return list(map(torch.from_numpy, unpadded(ids))) if "lengths.npy" in output.files else torch.from_numpy(ids)


def perplexity(
    model: Any,
    tokenizer: Any = None,
    dataset: Any = _DEFAULT_DATASET,
    seqlen: int | None = None,
    *,
    reference: Any = None,
    force: bool = False,
    **settings: Any,
) -> Result:
    """Score a model: a hub id, a path, or any module or function that maps ids to logits, which is left as it is.

    With `name`, the result of a model in memory is kept like any other. `force` scores a cached one again.
    """
    if is_name(model):
        label = str(model)
    else:
        from stages.models.memory import MemoryModel

        label, tokenizer = MemoryModel(model).label, MemoryModel(model).name if tokenizer is None else tokenizer
        if isinstance(tokenizer, str) and not tokenizer:
            raise UserError("This model does not name its tokenizer. Pass one: perplexity(model, tokenizer).")
    if dataset is _DEFAULT_DATASET:
        usual = None if settings.get("recipe") else "wikitext2"
        dataset = "files" if "dataset.path" in settings else usual
    given = {"dataset": dataset, "seqlen": seqlen, "tokenizer": tokenizer, **settings}
    if is_name(model):
        given["model"] = model
    elif is_name(tokenizer):
        given["model"] = given.pop("tokenizer")  # so that `revision` is the tokenizer's
    given["reference"] = reference if is_name(reference) else None
    request = request_from(given)

    arguments = {"model": model, "tokenizer": tokenizer, "dataset": dataset, "seqlen": seqlen, "reference": reference}
    call = as_python_call("perplexity", arguments | settings)
    objects = replace(
        request.objects, model=None if is_name(model) else model, reference=None if is_name(reference) else reference
    )
    if objects.call or objects.reference is not None or objects.model is not None:
        objects = replace(objects, call=call)
    request = replace(request, objects=objects, force=force)

    folder = TemporaryFolder()
    (output,) = request.make("evaluate", copy_to=folder.path)
    if output.evaluation:
        return Result.of(stored.as_figure(output.folder, ModelName(**output.evaluation["name"])), label)
    size = request.given.get("size_bytes")
    figure = Figure(folder.path, label, call, tags=tags_in(request.given), size_bytes=size and int(size))
    return Result.of(figure, keep=folder)


def results(*, tags: Mapping[str, Any] | None = None, superseded: bool = False, **values: Any) -> list[Result]:
    """The results that the home keeps, oldest first. `values` are entries of `Result.to_dict()` that they must have.

    A list stands for any of its values. With `superseded`, those that a newer one has replaced are listed too.
    """
    stores = open_stores(Home.find())
    wanted = {key: value for key, value in values.items() if value is not None} | flat_tags(tags or {})
    with locks.running(stores[-1]):
        figures = stored.matching(stored.stored_figures(stores), wanted.items())
        return [Result.of(figure) for figure in reversed(figures) if superseded or not figure.superseded]


def write_report(
    results: Result | Iterable[Result] | Mapping[str, Result | Iterable[Result]],
    folder: str | Path,
    samples: Iterable[str | Path] = (),
    *,
    over: str | None = None,
) -> Path:
    """Write the tables, the charts and the page for these results, in their order, and return the page.

    A mapping's keys name the models, each with one result or several. `over` is a tag to average over.
    `samples` are folders from `build("sample")`, to be checked for overlap with the evaluation text.
    """
    from stages.reporting import write

    if not isinstance(over, str | None):
        raise UserError(f"over is the name of one tag, not {over!r}.")
    # These lists keep the results, and so their temporary folders, until the report is written.
    if isinstance(results, Mapping):
        groups = {name: [some] if isinstance(some, Result) else list(some) for name, some in results.items()}
        figures = [
            replace(result.as_figure(), model=str(name), recency=None, is_named=True, superseded=False)
            for name, group in groups.items()
            for result in group
        ]
    else:
        results = [results] if isinstance(results, Result) else list(results)
        figures = with_superseded_marked([result.as_figure() for result in results])
    figures = [replace(figure, place=place) for place, figure in enumerate(figures)]
    write.write_report(figures, [Path(sample) for sample in samples], Path(folder), over)
    return Path(folder) / "report.html"
