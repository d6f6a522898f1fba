"""Plan the windows: chunks for training in the train branch, and the protocol's windows in the eval branch."""

import random
import tempfile
from collections.abc import Callable
from dataclasses import astuple, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from stages.config.schema import KEYS, Config
from stages.messages import NoSuchRole, UserError
from stages.models.model import Model
from stages.pipeline import mixed_chunks
from stages.pipeline.answered import join_replies
from stages.pipeline.detokenize import NO_OWN_DOCUMENTS
from stages.pipeline.records import Counts, Provenance, Runtime, TokenFacts
from stages.pipeline.token_source import EagerTokens, TokenSource, open_tokens
from stages.planning.context import Context
from stages.planning.datasets import samples_replies, source_names, trained_sources
from stages.planning.exported import check_agrees
from stages.planning.settings import bos_of, eval_draws, fill
from stages.planning.stage import BOTH_ROLES, Input, Need, Stage, Step
from stages.store.segment_cache import Task
from stages.tokens.tokenizer import Tokenizer
from stages.util.executor import Executor
from stages.util.files import json_bytes
from stages.util.keys import DERIVED
from stages.util.ragged import Ragged, RaggedWriter
from stages.util.segments import Segments, open_documents
from stages.util.spans import Spans
from stages.windows import chunkers, protocols, specials
from stages.windows.pieces import Pieces, around_replies, by_conversation, glm_totals, range_at
from stages.windows.plan import Plan
from stages.windows.protocols import within_budget
from stages.windows.samplers import Rng, from_documents

WORD_COLUMNS = {"split": 1, "harness": 2, "glm": 3}  # of original.npy, whose first column is bytes


@dataclass(frozen=True)
class TrainSettings:
    chunker: str
    seqlen: int
    stride: int | None
    eos_between: bool
    pad_id: int | None
    pad_to: int | None
    bos: str = "tokenizer"
    mixture: mixed_chunks.Mixture | None = field(default=None, metadata=DERIVED)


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
    budget: int | None = None


@dataclass(frozen=True)
class Inputs:
    tokenize: Path
    tokenizer: Tokenizer
    replies: Path | None = None  # if they were sampled. The documents of `tokenize` are then their prompts
    exported: Model | None = None  # a reference file, which holds this stage's output
    sources: list[Path] = field(default_factory=list)  # the chunks of a mixture's sources


def run(settings: TrainSettings | EvalSettings, inputs: Inputs, out: Path, runtime: Runtime) -> Counts:
    if file := inputs.exported and inputs.exported.exported:
        file.unpack("chunk", out)
        return {"windows": len(Plan.open(out / "data/plan.npy"))}
    if isinstance(settings, TrainSettings) and settings.mixture:
        return mixed_chunks.write(settings.mixture, inputs.sources, out, runtime) | _padding(settings, inputs.tokenizer)
    with tempfile.TemporaryDirectory(dir=out) as joined:
        if inputs.replies:
            inputs = Inputs(join_replies(inputs.tokenize, inputs.replies, Path(joined), runtime), inputs.tokenizer)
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
                len(rows),
                rows.tokens_of,
                rows.max_tokens,
                settings.eval_draws,
                settings.seqlen,
                rng,
                lengths_of=rows.lengths_of,
            )
        ids = Ragged.of([spans.ravel()])
    else:
        ids = tokens.all_ids()
    if settings.eval_windows:
        return Ragged(ids.values, np.minimum(ids.offsets, settings.eval_windows * settings.seqlen))
    return ids


def _plan_training(settings: TrainSettings, inputs: Inputs, out: Path, runtime: Runtime) -> Counts:
    source, data, tokenizer = inputs.tokenize / "data", out / "data", inputs.tokenizer
    special_ids = tokenizer.frozen.specials
    bos, eos = special_ids.get("bos"), special_ids["eos"]
    if settings.bos in ("document", "window"):
        bos = specials.bos_token(special_ids | {"bos": bos})
    if settings.eos_between and eos is None:
        raise UserError("This tokenizer has no EOS token to put between documents. Set eos_between=false.")
    facts = replace(TokenFacts.load(inputs.tokenize), seqlen=settings.seqlen)
    if settings.bos != "tokenizer":
        facts = replace(facts, bos=settings.bos, bos_id=bos)
    edges = specials.Edges(settings.bos, bos, eos if settings.eos_between else None)
    if facts.deferred or not edges:
        _copy_with(specials.Edit(np.empty(0, np.int64)), source, data, runtime)
    else:
        edit_of = partial(edges.edit_of, spell=tokenizer.decoder().spell)
        if segments := Segments.open(source):
            _edit_segments(edit_of, [astuple(edges), tokenizer.frozen.ids_key], segments, out, runtime)
        else:
            _copy_with(edit_of(Ragged.open(source)), source, data, runtime)

    provenance = replace(Provenance.load(inputs.tokenize), eos_id=edges.eos)
    counts = facts.save(out) | provenance.save(out) | _padding(settings, tokenizer)
    if facts.deferred:
        return counts
    rule = chunkers.Rule(settings.chunker, settings.seqlen, settings.stride, bos if settings.bos == "window" else None)
    plan, chunk_counts = rule.apply(open_documents(data).offsets)
    if Segments.open(data):
        rule.save(data)
    else:
        plan.save(data / "plan.npy")
    return counts | chunk_counts


def _padding(settings: TrainSettings, tokenizer: Tokenizer) -> Counts:
    pad_id = _default_pad_id(tokenizer) if settings.pad_id is None else settings.pad_id
    return {"pad_id": pad_id, "width": settings.seqlen if settings.pad_to is None else settings.pad_to}


def _edit_segments(
    edit_of: Callable[[Ragged], specials.Edit], key: list[Any], ids: Segments, out: Path, runtime: Runtime
) -> None:
    """`key` identifies `edit_of`. Of a single document, only the segments at its two ends change."""

    def write(task: tuple[Segments, specials.Edit | None], folder: Path, _: Executor) -> Counts:
        documents, edit = task[0].documents(), task[1]
        (edit_of(documents) if edit is None else edit).write(documents, Spans(), folder)
        return {}

    if ids.separator is None:
        tasks = [Task([key, one.segments[0].md5], (one, None), one.size) for one in ids.each()]
    else:
        edits = edit_of(ids.documents()).by_stretch(ids.starts)
        tasks = [
            Task([repr(edit), segment.md5], (Segments(ids.data, [segment], ""), edit), segment.size)
            for segment, edit in zip(ids.segments, edits, strict=True)
        ]
    made = runtime.segments.make("Placing BOS and EOS", write, tasks, Executor(workers=runtime.executor.workers))
    runtime.segments.write(made, out, ids.separator)


def _copy_with(edit: specials.Edit, source: Path, data: Path, runtime: Runtime) -> None:
    if edit:
        edit.write(Ragged.open(source), Spans.open(source), data).save(data)
    else:
        runtime.link_all(source, data)
        Spans.open(source).save(data)
    if (source / "context.npy").exists():  # such documents can only lose the BOS that opens them
        lost = Ragged.open(source).lengths - Ragged.open(data).lengths
        np.save(data / "context.npy", np.load(source / "context.npy") - lost)


def _plan_evaluation(settings: EvalSettings, inputs: Inputs, out: Path, runtime: Runtime) -> Counts:
    source, data, tokenizer = inputs.tokenize / "data", out / "data", inputs.tokenizer
    selected = evaluation_ids(settings, open_tokens(inputs.tokenize, lambda: tokenizer, runtime.unpacked.of))
    if settings.eval_draws and Spans.open(source):
        raise UserError("dataset.eval_draws takes random spans, which have no domains or replies. Use budget instead.")
    if settings.eval_draws:
        with RaggedWriter(data, np.min_scalar_type(tokenizer.vocab_size)) as writer:
            writer.write(selected.values, [len(selected.values)])
    else:
        # Unless `bos` leaves that to the tokenizer, the plan adds any BOS. So one that the text has is taken out.
        own_bos = None if settings.bos == "tokenizer" else tokenizer.frozen.specials["bos"]
        _copy_with(specials.Edit(specials.opening_bos(Ragged.open(source), own_bos)), source, data, runtime)
        selected = evaluation_ids(settings, EagerTokens(Ragged.open(data)))
    spans = Spans.open(data)
    if settings.windows == "replies" and spans.replies is None:
        raise UserError(
            "protocol=chat needs conversations. If the rows have both kinds, set dataset.text_field=messages."
        )

    choices = np.load(source / "choices.npy") if settings.windows == "choices" else None
    whole_plan = protocols.plan(
        selected.offsets,
        settings.windows,
        seqlen=settings.seqlen,
        stride=settings.stride,
        bos=settings.bos,
        specials=tokenizer.frozen.specials,
        context=np.load(data / "context.npy") if (data / "context.npy").exists() else None,
        questions=None if choices is None else choices[:, 0],
    )
    if spans.conversations is not None:
        whole_plan = by_conversation(whole_plan, selected.offsets, spans.conversations)
    head = whole_plan.first_groups(settings.limit)
    if choices is None:
        plan = _chosen_windows(head, spans, settings.budget)
    else:
        plan = _chosen_questions(head, spans, settings.budget)
        np.save(data / "choices.npy", choices[np.isin(choices[:, 0], plan.group)])
    plan.save(data / "plan.npy")
    counts = {"windows": len(plan), "stride": settings.stride, "pad_id": _default_pad_id(tokenizer)}
    counts |= _measure_text(settings, Pieces.of(plan, spans).plan, inputs, data)
    provenance = Provenance.load(inputs.tokenize)
    is_cut_short = len(head) < len(whole_plan) or selected.offsets[-1] < len(selected.values)
    if is_cut_short and not settings.eval_draws:  # the first of some random spans are still random
        provenance = replace(provenance, head_only=True)
    if spans.conversations is not None:
        notes = _count_conversations(head, plan, selected.offsets, spans.conversations, settings, data)
        provenance = replace(provenance, notes=provenance.notes + notes)
    elif choices is not None and (cut := np.unique(plan.group[~np.isin(plan.start, selected.offsets)])).size:
        note = f"{len(cut):,} questions lost the start of their context at seqlen={settings.seqlen}."
        provenance = replace(provenance, notes=[*provenance.notes, note])
    facts = TokenFacts(tokenizer.vocab_size, seqlen=settings.seqlen, has_choices=choices is not None)
    return facts.save(out) | provenance.save(out) | counts


def _chosen_questions(plan: Plan, spans: Spans, budget: int | None) -> Plan:
    if budget is None:
        return plan
    firsts = np.unique(plan.group, return_index=True)[1]
    chosen = within_budget(np.bincount(plan.group, plan.scored), spans.domain_at(plan.start[firsts]), budget)
    return plan[np.isin(plan.group, chosen)]


def _chosen_windows(plan: Plan, spans: Spans, budget: int | None) -> Plan:
    if spans.replies is not None:
        plan = around_replies(plan, spans)
        if not len(plan):
            raise UserError(
                "No conversation has a reply of the assistant's within seqlen, and no other token is to be scored. "
                "Raise seqlen, or check the rows' roles, weights and labels."
            )
    if budget is None:
        return plan
    pieces = Pieces.of(plan, spans)
    tokens = np.bincount(pieces.window, pieces.plan.scored, len(plan))
    by_size = np.argsort(pieces.plan.scored, kind="stable")
    domain = np.zeros(len(plan), np.int64)
    domain[pieces.window[by_size]] = pieces.domain[by_size]  # that of its largest piece
    return plan[within_budget(tokens, domain, budget)]


def _count_conversations(
    head: Plan, plan: Plan, offsets: np.ndarray, conversations: np.ndarray, settings: EvalSettings, data: Path
) -> list[str]:
    """Write how many conversations there were and how many were cut, and return the warnings."""
    windows = head if settings.budget is None else head[np.isin(head.start, plan.start)]
    windows = windows[range_at(windows.start, conversations) >= 0]
    is_cut = windows.start + windows.length < offsets[np.searchsorted(offsets, windows.start, "right")]
    count, cut = len(np.unique(windows.group)), len(np.unique(windows.group[is_cut]))
    unscored = len(np.setdiff1d(windows.group, plan.group))
    (data / "conversations.json").write_bytes(json_bytes({"conversations": count, "conversations_cut": cut}))
    notes = [f"{cut:,} of {count:,} conversations were cut at seqlen={settings.seqlen}."] * bool(cut)
    return notes + [f"Conversations with no reply within seqlen, and so not scored: {unscored:,}."] * bool(unscored)


def _measure_text(settings: EvalSettings, plan: Plan, inputs: Inputs, data: Path) -> Counts:
    """Write the bytes and words that each piece scores and, for GLM's metrics, the totals that they divide by."""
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
            if settings.budget:
                counts["glm"] = glm_totals(plan, text)
            (data / "glm.json").write_bytes(json_bytes(counts["glm"]))
    np.save(data / "text.npy", text)
    return counts


def _default_pad_id(tokenizer: Tokenizer) -> int:
    for name in ("pad", "eos"):
        if tokenizer.frozen.specials[name] is not None:
            return tokenizer.frozen.specials[name]
    return 0


def _train_settings(config: Config, seqlen: int) -> TrainSettings:
    if config.pad_to and config.pad_to < seqlen:
        raise UserError(f"pad_to={config.pad_to} is less than seqlen={seqlen}. Raise it, or leave it out.")
    stride = config.stride if config.protocol.stride is None else None  # a protocol that overlaps takes it for itself
    return fill(TrainSettings, config, "train", seqlen=seqlen, stride=stride, bos=bos_of(config, "train"))


def _eval_settings(config: Config, seqlen: int) -> EvalSettings:
    dataset, protocol = config.eval_dataset, config.protocol
    if dataset.encoding != "tokenizer":
        raise NoSuchRole("Scoring needs the model's own tokenizer. Set dataset.encoding=tokenizer.")
    if protocol.stride is None:
        stride = None
    elif config.stride is None:
        stride = min(protocol.stride, max(seqlen // 2, 1))
    else:
        stride = config.stride
    return fill(
        EvalSettings,
        config,
        "eval",
        seqlen=seqlen,
        stride=stride,
        eval_draws=eval_draws(config),
        eval_windows=None if protocol.documents else dataset.eval_windows,
    )


def plan_step(context: Context, role: str) -> Step:
    if role == "eval" and (file := context.models.reference_file):
        # Keys of params.yaml that calibration reads too may be meant for that.
        only_for_evaluation = (key for key in context.overrides if key in KEYS and KEYS[key].rules.role == "eval")
        check_agrees(context.models, context.overrides, only_for_evaluation)
        context.warnings += file.facts["notes"]
        exported = context.models.required_reference.weights(context.pins)
        return context.new_step("chunk@eval", EvalSettings(**file.facts["chunk"]), exported=exported)
    if role == "train" and context.config.dataset.source == "mixture" and context.config.dataset.split:
        return _plan_mixture(context)
    context.require(f"tokenize@{role}")
    settings_for = _train_settings if role == "train" else _eval_settings
    settings = settings_for(context.config_for(role), context.models.seqlen(role))
    is_sampled = samples_replies(context.config, role)
    inputs = [Input("replies", context.step(f"replies@{role}"), ("data",))] if is_sampled else []
    return context.new_step(f"chunk@{role}", settings, inputs)


def _plan_mixture(context: Context) -> Step:
    config, seqlen = context.config, context.models.seqlen("train")
    weighted = trained_sources(config, context.overrides, seqlen)
    sources = [context.of_source(overrides) for overrides, _ in weighted]
    names = source_names([source.config.dataset for source in sources])
    mixture = mixed_chunks.Mixture(names, [weight for _, weight in weighted], config.dataset.tokens, config.seed)
    chunks = [
        Input("sources", one.require("chunk@train"), ("data", "provenance.json"), repeated=True) for one in sources
    ]
    return context.new_step("chunk@train", replace(_train_settings(config, seqlen), mixture=mixture), chunks)


STAGE = Stage(
    name="chunk",
    plan=plan_step,
    run=run,
    inputs=Inputs,
    after=("replies",),
    roles=BOTH_ROLES,
    per_role=True,
    libraries=("numpy",),
    keys=(
        *("seqlen", "sample_seqlen", "whole_context", "stride", "pad_id", "pad_to", "limit", "budget"),
        *("dataset.eval_windows", "protocol.words", "protocol.seqlen", "protocol.stride", "dataset.tokens"),
    ),
    also_reads=lambda config, role: ["seed"] if role == "train" and config.dataset.source == "mixture" else [],
    summary=lambda step, counts: mixed_chunks.summary(counts),
    needs={
        "stride": Need(
            lambda config, role: (config.protocol.stride is not None) == (role == "eval"),
            "a protocol that overlaps, such as protocol=sliding, or else training chunks",
        ),
        "protocol.stride": Need(
            lambda config, _: config.protocol.windows in ("sliding", "overlapping"),
            "windows that overlap, as under protocol=sliding",
        ),
        "dataset.eval_windows": NO_OWN_DOCUMENTS,
    },
)
