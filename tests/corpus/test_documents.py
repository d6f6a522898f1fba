import re
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stages.corpus import streams
from stages.corpus.detokenizers import DETOKENIZERS
from stages.corpus.documents import Layout, write_documents
from stages.util.ragged import Ragged
from tests.corpus.helpers import rows, texts


def made(source, **layout):
    """The documents, and their original counts if those were asked for."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder)
        summary = write_documents(Ragged.of_texts(source), Layout(**layout), out)
        if summary is None:
            assert not list(out.iterdir())
            return source, None
        documents = texts(Ragged.open(out))
        assert summary == {"documents": len(documents), "bytes": len("".join(documents).encode())}
        return documents, np.load(out / "original.npy").tolist() if layout.get("count") else None


def plain_counts(text):
    return [len(text.encode()), len(text.split()), len(re.split(r"\s+", text)), len(text.strip().split(" "))]


def plain_pages(text):
    pages = [[]]
    for line in text.split("\n"):
        if re.fullmatch("= (.* )?=", line.replace("= = =", "===").replace("= =", "==").strip()):
            pages.append([])
        pages[-1].append(line)
    *others, last = map("\n".join, pages)
    return [*filter(str.strip, others), last]


ROWS = st.lists(st.text("ab ,()\n\té🙂\u2003\x1c", max_size=12), min_size=1, max_size=8)
WIKI_ROWS = st.lists(st.sampled_from(["", " = É = \n", " = = b = = \n", " a ( b . \n", " c ) = d \n"]), min_size=1)
PIECES = st.sampled_from([1, 2, 5, 13, 1000])


@settings(max_examples=200)
@given(
    ROWS,
    PIECES,
    st.fixed_dictionaries(
        {
            "documents": st.sampled_from(["joined", "rows", "file", "articles"]),
            "separator": st.sampled_from(["", " ", "\n\n", "é"]),
            "detokenizer": st.sampled_from([None, "wikitext"]),
            "detokenize_by": st.sampled_from(["row", "article", "text"]),
            "head": st.none() | st.integers(1, 9),
            "drop_final_newline": st.booleans(),
            "count": st.booleans(),
        }
    ),
)
def test_documents_equal_plain_string_operations(source, piece, layout):
    def assemble(items):
        items = [layout["separator"].join(items)] if layout["documents"] in ("joined", "file") else items
        return [text.removesuffix("\n") for text in items] if layout["drop_final_newline"] else items

    used, change = source[: layout["head"]], DETOKENIZERS.get(layout["detokenizer"], str)
    whole = layout["detokenize_by"] == "text" or layout["documents"] in ("rows", "articles") or len(used) == 1
    expected = list(map(change, assemble(used))) if whole else assemble(list(map(change, used)))
    with patch.object(streams, "PIECE_BYTES", piece):
        documents, counts = made(source, **layout)
    assert documents == expected
    assert counts == (list(map(plain_counts, assemble(used))) if layout["count"] else None)


@given(WIKI_ROWS, PIECES)
def test_wikitext_rows_give_back_their_file_and_its_pages(source, piece):
    text = "".join(row or " \n" for row in source)
    pages, change = plain_pages(text), DETOKENIZERS["wikitext"]
    with patch.object(streams, "PIECE_BYTES", piece):
        assert made(source, documents="file", lines="wikitext")[0] == [text]
        assert made(source, documents="file", lines="wikitext", drop_final_newline=True)[0] == [text[:-1]]
        found = made(
            source, documents="articles", lines="wikitext", detokenizer="wikitext", detokenize_by="article", count=True
        )
    assert found == (list(map(change, pages)), list(map(plain_counts, pages)))


@given(ROWS, PIECES)
def test_ptb_rows_give_back_their_file(source, piece):
    with patch.object(streams, "PIECE_BYTES", piece):
        assert made(source, documents="file", lines="ptb")[0] == ["".join(f" {row} \n" for row in source)]


@pytest.mark.parametrize(
    ("unit", "expected"),
    [("row", " x (\n y ) (\n = B =\n ) z\n"), ("article", " x (y) (\n = B =\n) z\n"), ("text", " x (y) (= B =) z\n")],
)
def test_the_unit_of_detokenizing_matters(unit, expected):
    source = [" x ( \n", " y ) ( \n", " = B = \n", " ) z \n"]
    assert made(source, lines="wikitext", separator="", detokenizer="wikitext", detokenize_by=unit)[0] == [expected]


def test_separators_of_ptb_and_ptb_new():
    assert made(["a b", "c"])[0] == ["a b\n\nc"]
    assert made(["d", "e"], separator=" ")[0] == ["d e"]


def test_unchanged_rows_are_not_copied(tmp_path):
    assert write_documents(Ragged.of_texts(["a", "b"]), Layout(documents="rows"), tmp_path) is None


def test_real_wikitext(corpora):
    source, text = rows("wikitext-2-raw", "test"), (corpora / "wikitext-2-raw/wiki.test.raw").read_text("utf-8")
    assert made(source, documents="file", lines="wikitext", count=True) == ([text], [plain_counts(text)])
    pages = made(source, documents="articles", lines="wikitext")[0]
    assert len(pages) == 62 and pages == plain_pages(text)
