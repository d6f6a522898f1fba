"""Plan the windows: chunks for training in the train branch, and the protocol's windows in the eval branch."""

import random
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from stages.files import json_bytes
from stages.messages import UserError
from stages.pipeline.records import Counts, Provenance, TokenFacts
from stages.pipeline.runtime import Runtime
from stages.pipeline.token_source import TokenSource, open_tokens
from stages.ragged import Ragged, RaggedWriter
from stages.tokens.tokenizer import Tokenizer
from stages.windows import chunkers, protocols
from stages.windows.plan import Plan
from stages.windows.samplers import Rng, from_documents

LIBRARIES = ("numpy",)
WORD_COLUMNS = {"split": 1, "harness": 2, "glm": 3}  # of original.npy, whose first column is bytes


@dataclass(frozen=True)
class TrainSettings:
    chunker: str
    seqlen: int
    stride: int | None
    eos_between: bool
    pad_id: int | None
    pad_to: int | None


@dataclass(frozen=True)
class EvalSettings:
    windows: str
    seqlen: int
    stride: int | None
    bos: str
    limit: int | None
    words: str
    eval_draws: int | None
    eval_windows: int | None


@dataclass(frozen=True)
class Inputs:
    tokenize: Path
    tokenizer: Tokenizer


def run(settings: TrainSettings | EvalSettings, inputs: Inputs, out: Path, runtime: Runtime) -> Counts:
    if isinstance(settings, TrainSettings):
        return _plan_training(settings, inputs, out, runtime)
    return _plan_evaluation(settings, inputs, out, runtime)


def evaluation_ids(settings: EvalSettings, tokens: TokenSource, rng: Rng | None = None) -> Ragged:
    """The documents that the protocol cuts into windows. Their offsets stop where `eval_windows` says."""
    if settings.eval_draws:
        if rng is None:
            rng = random.Random(0)  # the papers always draw C4's evaluation text with seed 0
        with tokens.rows() as rows:
            spans, _ = from_documents(
                len(rows), rows.tokens_of, rows.most_tokens, settings.eval_draws, settings.seqlen, rng
            )
        ids = Ragged.of([spans.ravel()])
    else:
        ids = tokens.all_ids()
    if settings.eval_windows:
        return Ragged(ids.values, np.minimum(ids.offsets, settings.eval_windows * settings.seqlen))
    return ids


def _plan_training(settings: TrainSettings, inputs: Inputs, out: Path, runtime: Runtime) -> Counts:
    facts = replace(TokenFacts.load(inputs.tokenize), seqlen=settings.seqlen)
    source, data, eos = inputs.tokenize / "data", out / "data", inputs.tokenizer.frozen.specials["eos"]
    if not settings.eos_between:
        runtime.link_all(source, data)
    elif eos is None:
        raise UserError("This tokenizer has no EOS token to put between documents. Set eos_between=false.")
    else:
        chunkers.write_with_separator(Ragged.open(source), eos, data)

    provenance = replace(Provenance.load(inputs.tokenize), eos_id=eos if settings.eos_between else None)
    counts = facts.save(out) | provenance.save(out)
    counts["pad_id"] = _default_pad_id(inputs.tokenizer) if settings.pad_id is None else settings.pad_id
    counts["width"] = settings.seqlen if settings.pad_to is None else settings.pad_to
    if facts.deferred:
        return counts
    plan, chunk_counts = chunkers.chunk(Ragged.open(data).offsets, settings.chunker, settings.seqlen, settings.stride)
    plan.save(data / "plan.npy")
    return counts | chunk_counts


def _plan_evaluation(settings: EvalSettings, inputs: Inputs, out: Path, runtime: Runtime) -> Counts:
    source, data, tokenizer = inputs.tokenize / "data", out / "data", inputs.tokenizer
    selected = evaluation_ids(settings, open_tokens(inputs.tokenize, lambda: tokenizer))
    if settings.eval_draws:
        with RaggedWriter(data, np.min_scalar_type(tokenizer.vocab_size)) as writer:
            writer.write(selected.values, [len(selected.values)])
    else:
        runtime.link_all(source, data)

    whole_plan = protocols.plan(
        selected.offsets,
        settings.windows,
        seqlen=settings.seqlen,
        stride=settings.stride,
        bos=settings.bos,
        specials=tokenizer.frozen.specials,
        context=np.load(source / "context.npy") if (source / "context.npy").exists() else None,
    )
    plan = whole_plan.first_groups(settings.limit)
    plan.save(data / "plan.npy")
    counts = {"windows": len(plan), "stride": settings.stride, "pad_id": _default_pad_id(tokenizer)}
    counts |= _measure_text(settings, plan, inputs, data)

    provenance = Provenance.load(inputs.tokenize)
    is_cut_short = len(plan) < len(whole_plan) or selected.offsets[-1] < len(selected.values)
    if is_cut_short and not settings.eval_draws:  # the first of some random spans are still random
        provenance = replace(provenance, head_only=True)
    return TokenFacts(tokenizer.vocab_size, seqlen=settings.seqlen).save(out) | provenance.save(out) | counts


def _measure_text(settings: EvalSettings, plan: Plan, inputs: Inputs, data: Path) -> Counts:
    """Write the bytes and words that each window scores and, for GLM's metrics, the totals that they divide by."""
    ids, decoder = Ragged.open(data), inputs.tokenizer.decoder()
    text = decoder.measure(ids.values, plan, ids.offsets).astype(np.float64)
    counts: Counts = {}
    if (inputs.tokenize / "data/original.npy").exists():
        # Words and bytes are those of the text before detokenizing: each window gets its share of its document's.
        original = np.load(inputs.tokenize / "data/original.npy")[:, [0, WORD_COLUMNS[settings.words]]]
        decoded = decoder.measure(ids.values, Plan.of(ids.offsets[:-1], ids.lengths, 0), ids.offsets)
        document = np.searchsorted(ids.offsets, plan.start + plan.length - 1, "right") - 1
        text *= original[document] / np.maximum(decoded[document], 1)
        if settings.words == "glm":
            reached = int((plan.start + plan.length).max())
            counts["glm"] = {"tokens": reached, "words": round(original[:, 1].sum() * reached / len(ids.values))}
            (data / "glm.json").write_bytes(json_bytes(counts["glm"]))
    np.save(data / "text.npy", text)
    return counts


def _default_pad_id(tokenizer: Tokenizer) -> int:
    for name in ("pad", "eos"):
        if tokenizer.frozen.specials[name] is not None:
            return tokenizer.frozen.specials[name]
    return 0
