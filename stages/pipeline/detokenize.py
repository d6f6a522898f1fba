"""Make documents of the rows: joined or apart, detokenized if the settings say so, chat rendered by its template."""

import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from stages.corpus.documents import Layout, row_starts, write_documents
from stages.files import digest_of
from stages.messages import UserError
from stages.pipeline.records import DERIVED, Counts, Provenance, TextFacts
from stages.pipeline.runtime import Runtime
from stages.ragged import Ragged
from stages.spans import Spans
from stages.tokens.chat import ChatTemplate, Rendered, write_rendered

LIBRARIES = ()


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


@dataclass(frozen=True)
class Inputs:
    download: Path
    tokenizer: ChatTemplate = ChatTemplate({})  # given for a source whose rows may be conversations


def run(settings: Settings, inputs: Inputs, out: Path, runtime: Runtime) -> Counts:
    facts, rows = TextFacts.load(inputs.download), inputs.download / "data"
    row_count = len(Ragged.open(rows))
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
    if settings.find_replies and not facts.chat:
        raise UserError(
            "protocol=chat needs conversations. If the rows have both kinds, set dataset.text_field=messages."
        )
    if facts.ids:
        layout = Layout(documents=settings.documents, separator="", head=layout.head)
    found, labels = Rendered(), Spans.open(rows)
    with tempfile.TemporaryDirectory(dir=out) as rendered:
        if facts.chat:
            found = write_rendered(Ragged.open(rows), inputs.tokenizer, Path(rendered), settings.find_replies)
            rows = Path(rendered)
            layout = replace(layout, separator="")  # a template ends each conversation itself
        if write_documents(Ragged.open(rows), layout, out / "data") is None:
            runtime.link_all(rows, out / "data")
        if labels or settings.find_replies or (settings.find_bos and found.openings):
            starts = row_starts(Ragged.open(rows), layout, Ragged.open(out / "data"))
            _spans(settings, starts, labels, found).save(out / "data")
    documents, provenance = Ragged.open(out / "data"), Provenance.load(inputs.download)
    texts = [path for path in (out / "data").iterdir() if path.name not in ("replies.npy", "openings.npy")]
    provenance = replace(
        provenance,
        notes=provenance.notes + list(found.notes.values()),
        head_only=settings.eval_rows is not None and settings.eval_rows < row_count,
        text=digest_of({path.name: runtime.md5(path) for path in texts})[:12],
        documents=len(documents),
        bytes=len(documents.values),
    )
    return facts.save(out) | provenance.save(out)


def _spans(settings: Settings, starts: np.ndarray, labels: Spans, found: Rendered) -> Spans:
    """`starts` has the first byte of each row that is used."""

    def placed(ranges: list[tuple[int, int, int]]) -> np.ndarray:
        used = np.array([one for one in ranges if one[0] < len(starts)], np.int64).reshape(-1, 3)
        return used[:, 1:] + starts[used[:, :1]]

    spans = Spans()
    if labels.names and labels.domains is not None:
        spans = Spans.of_rows(starts, labels.names, labels.domains[: len(starts), 1])
    if settings.find_replies:
        spans = replace(spans, replies=placed(found.replies))
    return replace(spans, openings=placed(found.openings)) if settings.find_bos and found.openings else spans
