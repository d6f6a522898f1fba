"""Make documents of the rows: joined or apart, detokenized if the settings say so, chat rendered by its template."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from stages.config.overrides import flat_entries
from stages.config.schema import Config
from stages.corpus import streams
from stages.corpus.documents import Layout, row_starts, write_documents
from stages.corpus.sources import MAY_HOLD_CONVERSATIONS
from stages.corpus.unparsed import UnparsedRows
from stages.messages import UserError
from stages.pipeline.records import Counts, Provenance, Runtime, TextFacts
from stages.planning.context import Context
from stages.planning.datasets import (
    dataset_of,
    samples_replies,
)
from stages.planning.settings import bos_of, eval_draws, fill
from stages.planning.stage import BOTH_ROLES, Input, Need, Stage, Step, upstream_of
from stages.store.segment_cache import Task
from stages.tokens.chat import ChatTemplate
from stages.tokens.given_ids import scored_ranges
from stages.tokens.prompts import Conversation, conversations_in, prompts_in, without_evaluated
from stages.tokens.rendering import Rendered, Renderer
from stages.util.executor import Executor
from stages.util.files import digest_of
from stages.util.keys import DERIVED
from stages.util.ragged import Ragged
from stages.util.segments import Segments, open_documents
from stages.util.spans import RANGES, Spans
from stages.windows.rows import JOINED_SAMPLERS


@dataclass(frozen=True)
class Settings:
    documents: str
    separator: str | None
    line_format: str
    detokenizer: str | None
    detokenize_by: str | None
    eval_rows: int | None
    train_rows: int | None
    drop_final_newline: bool
    count_words: bool = field(metadata=DERIVED)
    find_replies: bool = field(default=False, metadata=DERIVED)
    find_bos: bool = field(default=False, metadata=DERIVED)  # that a chat template writes, so that it can be removed
    chat_template_kwargs: dict[str, Any] | None = None
    as_originals: bool = field(default=False, metadata=DERIVED)
    as_prompts: bool = field(default=False, metadata=DERIVED)  # each document is a prompt, for a model to answer
    needs_tools: bool = field(default=False, metadata=DERIVED)  # a prompt is left out if the template drops its tools
    keeps_segments: bool = field(default=False, metadata=DERIVED)  # evaluation needs its text in one file


@dataclass(frozen=True)
class Inputs:
    download: Path
    tokenizer: ChatTemplate = ChatTemplate({})  # given for a source whose rows may be conversations
    evaluated: Path | None = None  # the evaluation's rows, whose prompts calibration leaves out


def run(settings: Settings, inputs: Inputs, out: Path, runtime: Runtime) -> Counts:
    facts, rows = TextFacts.load(inputs.download), inputs.download / "data"
    if unparsed := UnparsedRows.open(rows):
        runtime.link_all(rows, out / "data")
        text = digest_of(runtime.md5(unparsed.path))[:12]
        return facts.save(out) | replace(Provenance.load(inputs.download), text=text, documents=len(unparsed)).save(out)
    layout = Layout(
        documents=settings.documents,
        separator=settings.separator or "",
        lines=settings.line_format,
        detokenizer=settings.detokenizer,
        detokenize_by=settings.detokenize_by or "row",
        head=settings.eval_rows or settings.train_rows,
        drop_final_newline=settings.drop_final_newline,
        count=settings.count_words,
    )
    if facts.ids or facts.choices:
        layout = Layout(documents=settings.documents, separator="", head=layout.head)
    provenance, segments = Provenance.load(inputs.download), Segments.open(rows)
    if segments and _goes_by_segment(settings, facts, layout):
        written, found = _write_by_segment(settings, inputs, layout, segments, out, runtime)
        text = digest_of([written.separator, [segment.md5 for segment in written.segments]])
        provenance = replace(provenance, documents=written.count, bytes=written.size)
    else:
        found = _write_whole(settings, inputs, layout, out, runtime)
        documents = Ragged.open(out / "data")
        texts = [path for path in (out / "data").iterdir() if path.stem not in RANGES]
        text = digest_of({path.name: runtime.md5(path) for path in texts})
        is_head = settings.eval_rows is not None and settings.eval_rows < len(open_documents(rows))
        provenance = replace(provenance, documents=len(documents), bytes=len(documents.values), head_only=is_head)
    facts = replace(facts, chat=facts.chat or settings.as_prompts)
    provenance = replace(provenance, chat=facts.chat, notes=provenance.notes + found.warnings(), text=text[:12])
    return facts.save(out) | provenance.save(out)


def _write_whole(settings: Settings, inputs: Inputs, layout: Layout, out: Path, runtime: Runtime) -> Rendered:
    facts, labels = TextFacts.load(inputs.download), Spans.open(inputs.download / "data")
    rows = open_documents(inputs.download / "data")
    used = min(len(rows), layout.head or len(rows))
    found = _unmasked(rows, used) if facts.masked else Rendered(list(range(used)) if labels else [])
    with tempfile.TemporaryDirectory(dir=out) as rendered:
        if facts.chat or settings.as_prompts:
            found = _render(settings, inputs, used, Path(rendered))
            rows, facts = Ragged.open(Path(rendered)), replace(facts, chat=True)
            layout = replace(layout, separator="", head=None)  # a template ends each conversation itself
        if write_documents(rows, layout, out / "data") is None:
            if rows.folder:
                runtime.link_all(rows.folder, out / "data")
            else:
                streams.write(streams.read(rows), out / "data")
        if labels or facts.masked or (facts.chat and (settings.find_replies or settings.find_bos)):
            documents = Ragged.open(out / "data")
            starts = np.append(row_starts(rows, layout, documents), len(documents.values))
            _spans(settings, facts, starts, labels, found).save(out / "data")
    return found


def _goes_by_segment(settings: Settings, facts: TextFacts, layout: Layout) -> bool:
    """Whether each row's text depends on that row alone, and no span has to be kept."""
    spans_rows = layout.head or layout.lines != "plain" or (layout.detokenizer and layout.detokenize_by == "text")
    return settings.keeps_segments and not (spans_rows or facts.masked or (facts.chat and settings.find_bos))


def _write_by_segment(
    settings: Settings, inputs: Inputs, layout: Layout, rows: Segments, out: Path, runtime: Runtime
) -> tuple[Segments, Rendered]:
    """The rows stay apart in their files. If they are to be joined, the list of segments says by what."""
    is_chat, found = TextFacts.load(inputs.download).chat, Rendered()
    separator = None if layout.documents in ("rows", "articles") else "" if is_chat else layout.separator
    if not (is_chat or layout.detokenizer):
        for segment in set(rows.segments):
            runtime.link(rows.data / segment.name, out / "data" / segment.name)
        (written := Segments(out / "data", rows.segments, separator)).save()
        return written, found

    renderer = _renderer(settings, inputs) if is_chat else None
    apart = Layout(documents="rows", detokenizer=layout.detokenizer)
    how = [
        layout.detokenizer,
        is_chat and [inputs.tokenizer.chat, settings.chat_template_kwargs, settings.as_originals],
    ]
    firsts = rows.first_rows
    key, each = digest_of(how), zip(rows.each(), firsts, strict=True)
    tasks = [Task([key, one.segments[0].md5], (one, first), one.size) for one, first in each]
    work = partial(_write_segment, renderer, apart)
    made = runtime.segments.make("Making documents", work, tasks, Executor(), max_threads=1)
    for one, first in zip(made, firsts, strict=True):
        for what, row in one.counts.items():
            found.left_out.setdefault(what, first + row)
    return runtime.segments.write(made, out, separator), found


def _write_segment(
    renderer: Renderer | None, layout: Layout, task: tuple[Segments, int], out: Path, _: Executor
) -> dict[str, int]:
    """Returns what the chat template leaves out, each with the segment's first row that has it."""
    rows, first, left_out = task[0].documents(), task[1], {}
    if renderer:
        rendered, renderer.found = out / "rendered" if layout.detokenizer else out, Rendered()
        left_out = renderer.write(conversations_in(rows, len(rows), first), len(rows), rendered).left_out
        rows = Ragged.open(rendered)
    write_documents(rows, layout, out)
    return {what: row - first for what, row in left_out.items()}


def _renderer(settings: Settings, inputs: Inputs) -> Renderer:
    options = {name: getattr(settings, name) for name in ("find_replies", "as_originals", "as_prompts")}
    return Renderer(inputs.tokenizer, settings.chat_template_kwargs or {}, **options)


def _render(settings: Settings, inputs: Inputs, count: int, out: Path) -> Rendered:
    renderer = _renderer(settings, inputs)
    if not settings.as_prompts:
        return renderer.write(conversations_in(open_documents(inputs.download / "data"), count), count, out)
    if TextFacts.load(inputs.download).ids:
        raise UserError("replies=sampled needs prompts or conversations, but the rows are ids.")
    prompts = list(_prompts_of(inputs.download, count))
    notes = [f"Rows left out because they hold no prompt: {count - len(prompts):,}."] * (len(prompts) < count)
    if not prompts:
        raise UserError("replies=sampled needs prompts, but no row has a message of the user's.")
    if settings.needs_tools and not all(renderer.shows_tools(prompt) for _, prompt in prompts if "tools" in prompt):
        with_tools = sum("tools" in prompt for _, prompt in prompts)
        prompts = [(row, prompt) for row, prompt in prompts if "tools" not in prompt]
        notes.append(f"The chat template does not take tools, so the {with_tools} prompts with tools are left out.")
    if inputs.evaluated:
        prompts, more = without_evaluated(prompts, _prompts_of(inputs.evaluated))
        notes += more
    renderer.found.notes += notes
    return renderer.write(prompts, len(prompts), out)


def _prompts_of(download: Path, count: int | None = None) -> Iterator[tuple[int, Conversation]]:
    rows = open_documents(download / "data")
    return prompts_in(rows, count or len(rows), TextFacts.load(download).chat)


def _unmasked(rows: Ragged, count: int) -> Rendered:
    ranges = [(row, start, stop) for row in range(count) for start, stop in scored_ranges(rows[row]).tolist()]
    return Rendered(list(range(count)), ranges)


def _spans(settings: Settings, facts: TextFacts, starts: np.ndarray, labels: Spans, found: Rendered) -> Spans:
    """`starts` has the first byte of each row or rendered document, and then the end of the last."""

    def placed(ranges: list[tuple[int, int, int]]) -> np.ndarray:
        array = np.array(ranges, np.int64).reshape(-1, 3)
        return array[:, 1:] + starts[array[:, :1]]

    spans = Spans()
    if labels.names and labels.domains is not None:
        domains = labels.domains[found.rows, 1]
        # A domain whose prompts were all left out has a note already.
        kept = np.unique(domains) if settings.needs_tools else np.arange(len(labels.names))
        spans = Spans.of_rows(starts[:-1], [labels.names[one] for one in kept], np.searchsorted(kept, domains))
    if facts.masked or (facts.chat and settings.find_replies):
        spans = replace(spans, replies=placed(found.replies))
    if facts.chat and settings.find_replies:
        edges = np.unique(starts[np.flatnonzero(np.diff(found.rows, prepend=-1, append=-1))])
        spans = replace(spans, conversations=np.stack([edges[:-1], edges[1:]], 1))
    return replace(spans, openings=placed(found.openings)) if settings.find_bos and found.openings else spans


def settings_for(config: Config, role: str) -> Settings:
    dataset, protocol, is_eval = dataset_of(config, role), config.protocol, role == "eval"
    if is_eval:
        needs_rows_apart = eval_draws(config) is not None
    else:
        needs_rows_apart = dataset.sampler not in JOINED_SAMPLERS or config.chunker != "pack" or config.eos_between

    as_prompts = samples_replies(config, role)
    if as_prompts:
        documents = "rows"
    elif is_eval and protocol.documents:
        documents = protocol.documents
    elif dataset.documents:
        documents = dataset.documents
    else:
        documents = "rows" if needs_rows_apart else "joined"

    detokenizer, detokenize_by = dataset.detokenizer, dataset.detokenize_by
    if is_eval and protocol.detokenize and not detokenizer and dataset.line_format != "plain":
        detokenizer, detokenize_by = dataset.line_format, "text"
    if detokenizer and (documents, detokenize_by, dataset.line_format) == ("rows", "article", "wikitext"):
        raise UserError("dataset.detokenize_by=article joins rows, so it cannot go with dataset.documents=rows.")

    may_be_chat = dataset.source in MAY_HOLD_CONVERSATIONS
    joins_rows = documents == "joined" or (documents == "file" and dataset.line_format == "plain")
    return fill(
        Settings,
        config,
        role,
        documents=documents,
        separator=dataset.separator if joins_rows and dataset.separator else None,
        detokenizer=detokenizer,
        detokenize_by=detokenize_by if detokenizer else None,
        eval_rows=dataset.eval_rows if is_eval else None,
        train_rows=None if is_eval else dataset.train_rows,
        drop_final_newline=is_eval and protocol.drop_final_newline,
        count_words=is_eval
        and not needs_rows_apart
        and not protocol.passage
        and protocol.windows not in ("replies", "choices"),
        find_replies=is_eval and protocol.windows == "replies" and not as_prompts,
        find_bos=may_be_chat and bos_of(config, role) != "tokenizer" and not as_prompts,
        as_prompts=as_prompts,
        keeps_segments=not is_eval,
        needs_tools=dataset.source == "prompts",
        chat_template_kwargs=config.chat_template_kwargs if may_be_chat else None,
        as_originals=may_be_chat and config.as_originals,
    )


def plan_step(context: Context, role: str) -> Step:
    dataset, settings, inputs = context.data(role).dataset, settings_for(context.config_for(role), role), []
    if dataset.source in MAY_HOLD_CONVERSATIONS and dataset.encoding == "tokenizer":
        frozen = context.tokenizer_step(role)
        open_template = partial(ChatTemplate.open, source=frozen.externals["source"].value)
        inputs.append(Input("tokenizer", frozen, ("chat.json",), open_template))
    if role == "train" and settings.as_prompts and samples_replies(context.config, "eval"):
        rows = context.step("download@eval")
        inputs += [Input("evaluated", rows, ("data",))] * (not rows.skip_reason)
    return context.new_step(f"detokenize@{role}", settings, inputs)


def _also_reads(config: Config, role: str) -> list[str]:
    """Calibration on sampled replies leaves the evaluation's prompts out, so it reads the keys that choose those."""
    if role == "eval" or not samples_replies(config, role):
        return []
    names = ("path", "id", "subset", "revision", "text_field", "lines", "eval_split")
    return ["dataset.eval_split", "eval_dataset", *(f"eval_dataset.{name}" for name in names)]


def _unread(context: Context, steps: list[Step]) -> Iterator[tuple[str, str]]:
    if not (arguments := context.config.chat_template_kwargs):
        return
    chats = [
        step
        for step in steps
        if step.settings.as_prompts or context.outputs.result(step.input("download").step, ()).counts.get("chat")
    ]
    if not chats:
        yield "chat_template_kwargs", "the rows are not conversations"
    for frozen in upstream_of(chats, "tokenizer")[-1:]:
        template = ChatTemplate(context.frozen(frozen).chat)
        for key in flat_entries("chat_template_kwargs", arguments):
            if template.chat and not template.reads(key.partition(".")[2]):
                yield key, "the chat template has no such argument"


_DATASET_KEYS = ("line_format", "documents", "separator", "detokenizer", "detokenize_by", "sampler", "protocol")
_PROTOCOL_KEYS = ("name", "windows", "documents", "detokenize", "drop_final_newline", "passage", "bos")
NO_OWN_DOCUMENTS = Need(
    lambda config, _: not config.protocol.documents, "a protocol that has no documents of its own, such as gptq"
)
STAGE = Stage(
    name="detokenize",
    plan=plan_step,
    run=run,
    inputs=Inputs,
    after=("download",),
    roles=BOTH_ROLES,
    per_role=True,
    keys=(
        *("protocol", "chat_template_kwargs", "as_originals", "chunker", "eos_between", "bos"),
        *(f"dataset.{name}" for name in (*_DATASET_KEYS, "train_rows", "eval_rows", "eval_draws")),
        *(f"protocol.{name}" for name in (*_PROTOCOL_KEYS, "specials_as_text")),
    ),
    needs={
        "dataset.separator": Need(
            lambda config, role: settings_for(config, role).separator or not dataset_of(config, role).separator,
            "rows that are joined, but here they are kept apart",
        ),
        "dataset.detokenize_by": Need(lambda config, role: dataset_of(config, role).detokenizer, "dataset.detokenizer"),
        "dataset.documents": Need(
            lambda config, role: settings_for(config, role).documents == dataset_of(config, role).documents,
            "a protocol that has no documents of its own; protocol.documents changes those",
        ),
        "dataset.eval_draws": NO_OWN_DOCUMENTS,
    },
    also_reads=_also_reads,
    unread=_unread,
)
