"""The text, tokens and draws that the drop-in loaders take from the pipeline."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from stages.messages import NoSuchRole, warn
from stages.pipeline import chunk, sample
from stages.pipeline.token_source import open_tokens
from stages.run.arguments import request_for_role, request_from
from stages.run.request import Request
from stages.tokens.tokenizer import Tokenizer
from stages.util.ragged import Ragged
from stages.util.segments import open_documents
from stages.windows.samplers import Samples, check_size

if TYPE_CHECKING:
    from stages.planning.context import Context

# The drop-in loaders must give the originals' tokens, whatever defaults a project's conf/config.yaml has.
_ORIGINALS = {"chunker": "pack", "eos_between": False, "specials_as_text": None, "stride": None, "pad_to": None}
_ORIGINALS |= {"bos": None, "as_originals": True, "chat_template_kwargs": None, "rebuilt_tokenizer": True}


def splits(dataset: Any) -> list[str]:
    """Which of train, validation and test the dataset has."""
    from stages.planning.datasets import existing_splits

    request = request_from({"dataset": dataset})
    return request.ask("splits", lambda context, _: existing_splits(context.config.dataset, context.pins))


def documents(dataset: Any, role: str = "train") -> Ragged:
    """The documents' text, as read-only maps."""
    return open_documents(request_from({"dataset": dataset, "role": role}).make("detokenize")[-1].folder / "data")


def tokens(dataset: Any, tokenizer: Any, role: str = "train", **settings: Any) -> Ragged:
    """The documents' ids, as read-only maps."""
    request = request_for_role(dataset, tokenizer, role, _ORIGINALS | {"dataset.defer": False} | settings)
    return open_documents(request.make("tokenize")[-1].folder / "data")


def draw(dataset: Any, tokenizer: Any, nsamples: int, seqlen: int, rng: Any) -> np.ndarray:
    """`[nsamples, seqlen]` ids as the sample stage draws them, but from the caller's random generator."""
    return draw_samples(dataset, tokenizer, seqlen, rng, {"nsamples": nsamples})[0]


def draw_samples(
    dataset: Any, tokenizer: Any, seqlen: int, rng: Any, varying: dict[str, Any], **settings: Any
) -> Samples:
    """Draw samples, and return the sampler's counts too. `varying` has the settings that need no new request."""
    check_size(varying["nsamples"], seqlen)
    request = request_for_role(dataset, tokenizer, "train", _ORIGINALS | {"seqlen": seqlen, "nsamples": 1} | settings)
    (output,) = replace(request, quiet=("chunk@train",)).make("chunk")
    drawing = sample.Settings(**_settings_of(request, "sample") | varying)
    ids, counts = sample.draw(drawing, output.folder, *_readers_of(request, "sample"), rng)
    for message in sample.shortfall(counts, drawing.nsamples):
        warn(message)
    return ids, counts


def evaluation_ids(dataset: Any, tokenizer: Any, seqlen: int, rng: Any = None, **settings: Any) -> np.ndarray:
    """The flat int64 ids that the `gptq` protocol cuts into windows."""
    request = request_for_role(
        dataset, tokenizer, "eval", _ORIGINALS | {"seqlen": seqlen, "bos": "tokenizer"} | settings
    )
    (output,) = request.make("tokenize")
    chunking = chunk.EvalSettings(**_settings_of(request, "chunk@eval"))
    ids = chunk.evaluation_ids(chunking, open_tokens(output.folder, *_readers_of(request, "chunk@eval")), rng)
    return np.array(ids.values[: ids.offsets[-1]], np.int64)


def _settings_of(request: Request, name: str) -> dict[str, Any]:
    def resolve(context: "Context", _: Any) -> dict[str, Any]:
        step = context.step(name)
        if step.skip_reason:
            raise NoSuchRole(step.skip_reason)
        return asdict(step.settings)

    return request.ask(["settings", name], resolve)


def _readers_of(request: Request, name: str) -> tuple[Callable[[], Tokenizer], Callable[[Path], Path]]:
    """What the step of this name reads deferred tokens with: functions that give its tokenizer and unpack a shard."""

    @cache
    def tokenizer() -> Tokenizer:
        with request.running() as (context, runner):
            return runner.open_input(context.step(name).input("tokenizer"))

    return tokenizer, lambda shard: request.stores()[-1].unpacked.of(shard)
