"""Make documents of the rows: joined or apart, detokenized if the settings say so, chat rendered by its template."""

import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

from stages.corpus.documents import Layout, write_documents
from stages.files import digest_of
from stages.pipeline.records import DERIVED, Counts, Provenance, TextFacts
from stages.pipeline.runtime import Runtime
from stages.ragged import Ragged
from stages.tokens.chat import ChatTemplate, write_rendered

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
    with tempfile.TemporaryDirectory(dir=out) as rendered:
        if facts.chat:
            write_rendered(Ragged.open(rows), inputs.tokenizer, Path(rendered))
            rows = Path(rendered)
            layout = replace(layout, separator="")  # a template ends each conversation itself
        if write_documents(Ragged.open(rows), layout, out / "data") is None:
            runtime.link_all(rows, out / "data")

    documents = Ragged.open(out / "data")
    provenance = replace(
        Provenance.load(inputs.download),
        head_only=settings.eval_rows is not None and settings.eval_rows < row_count,
        text=digest_of({path.name: runtime.md5(path) for path in (out / "data").iterdir()})[:12],
        documents=len(documents),
        bytes=len(documents.values),
    )
    return facts.save(out) | provenance.save(out)
