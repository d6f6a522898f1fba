"""Rows to documents: joined, kept apart, grouped into articles or given back as their file, and detokenized."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stages.corpus import streams
from stages.corpus.detokenizers import DETOKENIZERS
from stages.corpus.streams import Stream, cut_texts
from stages.messages import UserError
from stages.util.ragged import Ragged

DOCUMENTS = ("joined", "rows", "articles", "file")
LINE_FORMATS = ("plain", "wikitext", "ptb")
DETOKENIZE_BY = ("row", "article", "text")


@dataclass(frozen=True, kw_only=True)
class Layout:
    documents: str = "joined"
    separator: str = "\n\n"
    lines: str = "plain"  # how rows were made from a file's lines, which `file` and `articles` undo
    detokenizer: str | None = None
    detokenize_by: str = "row"
    head: int | None = None  # use only the first rows
    drop_final_newline: bool = False
    count: bool = False  # write original.npy


def write_documents(rows: Ragged, layout: Layout, out: Path) -> dict[str, int] | None:
    """Write the documents and count them. If they would equal the rows, write nothing and return None."""
    count = len(rows.offsets[1:][: layout.head])
    has_articles = layout.lines == "wikitext"
    as_articles = has_articles and layout.documents == "articles"
    as_file_lines = as_articles or (layout.documents == "file" and layout.lines != "plain")
    separator = "" if as_file_lines else layout.separator

    # Masks over the rows: which closes a document, and which closes a unit of detokenizing.
    every, final = np.ones(count, bool), np.arange(count) == count - 1
    by_article = layout.detokenizer is not None and layout.detokenize_by == "article"
    article_ends = _before_titles(rows, count) | final if has_articles and (as_articles or by_article) else every
    document_ends = {"rows": every, "articles": article_ends}.get(layout.documents, final)
    unit_ends = {"row": every, "article": article_ends, "text": document_ends}[layout.detokenize_by]

    changed = as_file_lines or layout.detokenizer or layout.drop_final_newline or count < len(rows)
    if not (changed or layout.count) and document_ends.all():
        return None

    def lines() -> streams.Stream:
        return streams.file_lines(rows, layout.lines, count) if as_file_lines else streams.read(rows, count)

    def finish(documents: streams.Stream) -> streams.Stream:
        """As lm-evaluation-harness does, drop a blank first article and the line feed that ends all but the last."""
        index = np.arange(document_ends.sum())
        trimmed = layout.drop_final_newline | (as_articles & (index < len(index) - 1))
        if trimmed.any():
            documents = streams.drop_newline(documents, trimmed)
        if as_articles and len(index) > 1:
            first_article_rows = range(document_ends.argmax() + 1)
            if not any(rows.text(row).strip() for row in first_article_rows):
                documents = streams.select(documents, index > 0)
        return documents

    def original() -> streams.Stream:
        return finish(streams.join(lines(), separator, document_ends))

    if layout.detokenizer is None:
        documents = original()
    elif np.array_equal(unit_ends, document_ends):
        documents = streams.rewrite(original(), DETOKENIZERS[layout.detokenizer])
    else:
        units = streams.rewrite(streams.join(lines(), separator, unit_ends), DETOKENIZERS[layout.detokenizer])
        documents = finish(streams.join(units, separator, document_ends[unit_ends]))
    written, size = streams.write(documents, out)
    if layout.count:
        np.save(out / "original.npy", count_text(original()))
    return {"documents": written, "bytes": size}


def row_starts(rows: Ragged, layout: Layout, documents: Ragged) -> np.ndarray:
    """Where each row that is used starts among the documents' bytes."""
    starts = np.array(rows.offsets[:-1][: layout.head])
    if len(documents) == len(starts):
        return np.array(documents.offsets[:-1])
    if layout.detokenizer or layout.lines != "plain":
        raise UserError("Rows that are joined and rewritten lose their domains. Set protocol=documents.")
    return np.minimum(starts + np.arange(len(starts)) * len(layout.separator.encode()), len(documents.values))


def _before_titles(rows: Ragged, count: int) -> np.ndarray:
    """Marks each row that comes just before an article's title, by lm-evaluation-harness's rule."""
    mask, start = np.zeros(count, bool), 0
    for values, _ in streams.read(rows, count):
        signs = start + np.flatnonzero(values == ord("="))
        for row in np.unique(np.searchsorted(rows.offsets, signs, "right") - 1).tolist():
            line = rows.text(row).replace("= = =", "===").replace("= =", "==").strip()
            if row and line.startswith("= ") and line.endswith(" ="):
                mask[row - 1] = True
        start += len(values)
    return mask


@dataclass
class _Tally:
    """One document's counts, gathered piece by piece."""

    size: int = 0
    words: int = 0
    inner_spaces: int = 0  # between the first word and the last
    trailing_spaces: int = 0  # since the last word; they become inner if another follows
    first: str = ""  # the first and last characters so far
    last: str = ""

    def add(self, text: str) -> None:
        if not text:
            return
        self.size += len(text.encode())
        if body := text.rstrip():
            if self.words:
                self.inner_spaces += self.trailing_spaces + body.count(" ")
            else:
                self.inner_spaces += body.lstrip().count(" ")
            self.trailing_spaces = 0
            word_goes_on = self.last != "" and not self.last.isspace() and not text[0].isspace()
            self.words += len(body.split()) - word_goes_on
        self.trailing_spaces += text.count(" ", len(body))
        if not self.first:
            self.first = text[0]
        self.last = text[-1]

    def counts(self) -> tuple[int, int, int, int]:
        harness = max(self.words + self.first.isspace() + self.last.isspace(), 1)
        return self.size, self.words, harness, self.inner_spaces + 1


def count_text(documents: Stream) -> np.ndarray:
    r"""[documents, 4]: bytes, then the lengths of `split()`, `re.split(r"\s+")` and `strip().split(" ")`."""
    blocks = [np.empty((0, 4), np.int64)]
    tally = _Tally()
    for values, ends in documents:
        *texts, rest = cut_texts(values, ends)
        block = np.empty((len(texts), 4), np.int64)
        for index, text in enumerate(texts):
            tally.add(text)
            block[index], tally = tally.counts(), _Tally()
        tally.add(rest)
        blocks.append(block)
    return np.concatenate(blocks)
