"""The Python API. It ignores params.yaml, and shares the cache of `dvc repro`.

Wherever `**settings` is taken, any key of the command line may be given. A dataset is a name, a `Path`, a mapping
such as `{"path": ...}`, or rows in memory. A tokenizer is an object, a hub id or a folder.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from stages.config.overrides import flat_entries
from stages.messages import UserError
from stages.result import kept
from stages.result.comparison import compare
from stages.result.folders import load_results
from stages.result.overlap import Sample, with_overlaps
from stages.result.result import Result
from stages.run.arguments import as_python_call, is_name, request_for_role, request_from
from stages.run.request import Request
from stages.scoring.reference_file import is_reference_file
from stages.store.home import Home
from stages.util.files import read_json
from stages.windows.samplers import unpadded

if TYPE_CHECKING:
    import pandas as pd
    import torch

    from stages.allocation.format import Format

__all__ = [
    "Result",
    "allocate",
    "build",
    "calibration",
    "compare",
    "load_results",
    "perplexity",
    "results",
    "sensitivity",
    "table",
    "write_report",
]


class _Default(str):
    """A default text argument. Its type tells it apart from the same text passed by the caller."""


class _DefaultNumber(int):
    """A numeric argument's default, which a recipe's value replaces."""


Results = Result | Iterable[Result] | Mapping[str, Result | Iterable[Result]]
_DEFAULT_DATASET = _Default("wikitext2")
_NSAMPLES, _SEQLEN, _SEED = map(_DefaultNumber, (128, 2048, 0))


def build(stage: str, **settings: Any) -> Path:
    """Make a stage and whatever it lacks upstream, and return its folder: the train branch's, where there are two."""
    return replace(request_from(settings), is_strict=True).make(stage)[-1].folder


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
        is_decided = settings.get("recipe") or (
            name == "seqlen" and {"sample_seqlen", "whole_context"} & settings.keys()
        )
        given[name] = None if is_decided else int(given[name] or 0)
    request = request_for_role(dataset, tokenizer, "train", given | settings)
    (output,) = replace(request, quiet=("chunk@train", "sample"), is_strict=True).make("sample")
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
    request = _request_for_models("perplexity", model, tokenizer, dataset, seqlen, reference, settings)
    (output,) = request.make("evaluate", forced=set() if force else None, holds_result=True)
    assert output.result
    return output.result


def sensitivity(
    model: Any,
    tokenizer: Any = None,
    dataset: Any = _DEFAULT_DATASET,
    seqlen: int | None = None,
    *,
    reference: Any = None,
    force: bool = False,
    **settings: Any,
) -> "pd.DataFrame":
    """A row for each tensor of the model, with the KL divergence from `reference` that it would cause alone.

    `attrs` has the measured `kl_divergence` of all the tensors, the estimates' `kl_sum`, the sums by `layers` and
    `kinds`, the tokens that reached the `experts`, the `notes`, and the `folder` with the heat map.
    """
    import pandas as pd

    request = _request_for_models("sensitivity", model, tokenizer, dataset, seqlen, reference, settings)
    (output,) = request.make("sensitivity", forced=set() if force else None)
    found = read_json(output.folder / "sensitivity.json")
    frame = pd.DataFrame(found.pop("tensors")).astype({"layer": "Int64", "kl_measured": float})
    frame.attrs = found | {"folder": output.folder}
    return frame


def allocate(
    model: str | Path,
    dataset: Any = _DEFAULT_DATASET,
    *,
    target_size: str | int,
    reference: Any = None,
    quantize: str | Path | None = None,
    force: bool = False,
    **settings: Any,
) -> "pd.DataFrame":
    """A row for each tensor of a GGUF file, or of `"mlx"`, with the type that it has in the best file of this size.

    `quantize` is a path for the format's own quantizer to write. `attrs` has the file's `bytes`, `bits` and estimated
    `kl`, those of the nearest `stock` type, the `notes`, the `folder`, and the quantizer's `command`.
    """
    import pandas as pd

    from stages.allocation.format import ALLOCATION, check_is_new

    if not is_name(model):
        raise UserError('allocate takes the path of a GGUF file, or "mlx". A model in memory can be its `reference`.')
    tokenizer, seqlen = settings.pop("tokenizer", None), settings.pop("seqlen", None)
    settings |= {"target_size": str(target_size)}
    request = with_target_format(
        _request_for_models("allocate", model, tokenizer, dataset, seqlen, reference, settings)
    )
    if destination := quantize and Path(quantize).expanduser():
        check_is_new(destination)
    (output,) = request.make("allocate", forced=set() if force else None)
    quantizer, found = quantizer_of(request), read_json(output.folder / ALLOCATION)
    if destination:
        found["bytes"] = quantizer.quantize(output.folder, destination)
    frame = pd.DataFrame(found.pop("tensors")).astype({"kl": float, "stock_kl": float})
    frame.attrs = found | {"folder": output.folder, "command": quantizer.shell_command(output.folder)}
    return frame


def with_target_format(request: Request) -> Request:
    """`allocate mlx` names a format in the model's place. The model is then the reference."""
    if request.given.get("model") != "mlx":
        return request
    given = request.params | request.given
    if not given.get("reference") or request.given.get("target_format") not in (None, "mlx"):
        raise UserError(
            "`allocate mlx` converts the checkpoint that `reference` names. Set that, and no target_format."
        )
    original = {"model": given["reference"], "revision": given.get("reference_revision"), "target_format": "mlx"}
    return replace(request, given=request.given | original)


def quantizer_of(request: Request) -> "Format":
    from stages.pipeline.prices import format_of

    with request.running() as (context, _):
        return format_of(context).value


def _request_for_models(
    function: str,
    model: Any,
    tokenizer: Any,
    dataset: Any,
    seqlen: int | None,
    reference: Any,
    settings: dict[str, Any],
) -> Request:
    if tokenizer is None and not is_name(model):
        from stages.models.lookup import in_memory

        if not (tokenizer := in_memory(model).name):
            raise UserError(f"This model does not name its tokenizer. Pass one: {function}(model, tokenizer).")
    if dataset is _DEFAULT_DATASET:
        usual = None if settings.get("recipe") or (is_name(reference) and is_reference_file(reference)) else "wikitext2"
        dataset = "files" if "dataset.path" in settings else usual
    given = {"dataset": dataset, "seqlen": seqlen, "tokenizer": tokenizer, **settings}
    if is_name(model):
        given["model"] = model
    elif is_name(tokenizer):
        given["model"] = given.pop("tokenizer")  # so that `revision` is the tokenizer's
    given["reference"] = reference if is_name(reference) else None
    request = request_from(given)

    arguments = {"model": model, "tokenizer": tokenizer, "dataset": dataset, "seqlen": seqlen, "reference": reference}
    call = as_python_call(function, arguments | settings)
    objects = replace(
        request.objects, model=None if is_name(model) else model, reference=None if is_name(reference) else reference
    )
    if objects.call or objects.reference is not None or objects.model is not None:
        objects = replace(objects, call=call)
    return replace(request, objects=objects, is_strict=True)


def results(
    *, tags: Mapping[str, Any] | None = None, superseded: bool = False, removed: bool = False, **values: Any
) -> list[Result]:
    """The results that the home keeps, oldest first. `values` are entries of `Result.to_dict()` that they must have.

    A list stands for any of its values. With `superseded`, those that a newer one has replaced are listed too. With
    `removed`, only those that were removed are.
    """
    wanted = {key: value for key, value in values.items() if value is not None} | flat_entries("tags", tags or {})
    found = kept.matching(kept.all_results(kept.open_store(Home.find())), wanted.items())
    return [one for one in found if one.removed == removed and (superseded or removed or not one.superseded)]


def table(
    results: Results,
    metrics: Sequence[str] | None = None,
    *,
    over: str | None = None,
    intervals: bool = False,
    tags: Sequence[str] | None = None,
) -> "pd.DataFrame":
    """The main table: rows by name, the reference first, and columns by dataset and metric.

    Its notes are in `attrs["notes"]`. `over` is a tag to average over, `intervals` adds each metric's bounds, and
    `tags` become levels of the index.
    """
    from stages.reporting import formats, tables
    from stages.reporting.study import Study

    study = Study.of(_for_a_report(results, over), over, tags)
    frame = formats.data_frame(tables.main_table(study, tables.checked_metrics(study, metrics), intervals))
    return frame if metrics else frame.loc[:, frame.columns.get_level_values("dataset") != ""]


def write_report(
    results: Results,
    folder: str | Path,
    samples: Iterable[str | Path] = (),
    *,
    metrics: Sequence[str] | None = None,
    over: str | None = None,
    x: str | None = None,
    series: str | None = None,
    intervals: bool = False,
    tags: Sequence[str] | None = None,
) -> Path:
    """Write the tables, the charts and the page for these results, in their order, and return the page.

    `metrics` and `tags` are the main table's columns, and `over` is a tag to average over. The main chart is drawn
    against `x`, with a line for each value of the tag `series`. `samples` are folders from `build("sample")` of other
    homes, which are checked for overlap with the evaluation text as this home's are.
    """
    from stages.reporting import write

    shown = with_overlaps(_for_a_report(results, over), [Sample.of_folder(Path(sample)) for sample in samples])
    write.write_report(shown, Path(folder), write.View(metrics, over, x, series, intervals, tags))
    return Path(folder) / "report.html"


def _for_a_report(results: Results, over: Any) -> list[Result]:
    """Make a list of the results that a caller gave. A mapping goes from a model's name to its result or results."""
    if not isinstance(over, str | None):
        raise UserError(f"over is the name of one tag, not {over!r}.")
    named: Iterable[tuple[Any, Any]] = results.items() if isinstance(results, Mapping) else [(None, results)]
    listed = [(name, one) for name, some in named for one in ([some] if isinstance(some, Result) else some)]
    if wrong := [one for _, one in listed if not isinstance(one, Result)]:
        raise UserError(f"Expected results, as stages.results() lists them, not a {type(wrong[0]).__name__}.")
    anew: dict[str, Any] = {"is_named": True, "id": None, "asked_at": None, "superseded": False}
    shown = [one if name is None else one.with_labels(name=str(name), **anew) for name, one in listed]
    return kept.for_a_report(shown, Home.find())
