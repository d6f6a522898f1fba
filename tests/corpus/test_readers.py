import bz2
import csv
import gzip
import io
import json
import lzma
import tempfile
import threading
import tracemalloc
import zipfile
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stages.corpus import streams
from stages.corpus.documents import Layout, write_documents
from stages.corpus.download import write_rows
from stages.corpus.readers import opening
from stages.corpus.readers.fields import Reading
from stages.corpus.readers.rows import read_file
from stages.messages import UserError
from stages.util.ragged import Ragged
from tests.corpus.helpers import find, load, rows
from tests.corpus.hub import parquet

AWKWARD = ["007", "NA", "null", "2024-01-02", "1e5", 'a "b", c;\td\ne', " é 日本 🙂 ", "", "=1+1"]
CHAT = [{"role": "user", "content": "héllo"}, {"role": "assistant", "content": "2024-01-02", "name": "bot"}]


def table(texts, separator=","):
    file = io.StringIO()
    csv.writer(file, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC).writerows([["id", "text"], *enumerate(texts)])
    return file.getvalue().encode()


def zipped(*contents, name="data"):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for index, content in enumerate(contents):
            archive.writestr(f"{index}{name}", content)
    return file.getvalue()


WRITERS = {
    "jsonl": lambda texts: "".join(json.dumps({"id": 1, "text": text}) + "\n" for text in texts).encode(),
    "json": lambda texts: json.dumps([{"text": text} for text in texts], indent=1, ensure_ascii=False).encode(),
    "line.json": lambda texts: json.dumps(texts).encode(),
    "csv": table,
    "tsv": lambda texts: table(texts, "\t"),
    "parquet": lambda texts: parquet(id=range(len(texts)), text=texts),
}
COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
    "zip": zipped,
}


@pytest.mark.parametrize("form", WRITERS)
def test_no_format_retypes_text_compressed_or_not(save, form):
    data = WRITERS[form](AWKWARD)
    found, counts = load(save(f"a.{form}", data))
    assert found == AWKWARD and (counts["empty_rows"], counts["null_rows"]) == (1, 0)
    for suffix, compress in COMPRESSORS.items():
        assert rows(save(f"a.{form}.{suffix}".upper(), compress(data))) == AWKWARD


@given(
    st.lists(st.text('ab ,;"\\\n\t{}[]é🙂', max_size=30), max_size=8),
    st.sampled_from(list(WRITERS)),
    st.integers(4, 60),
    st.booleans(),
)
def test_rows_do_not_depend_on_where_blocks_end(texts, form, block, windows):
    texts = [*texts, "z"]
    data = WRITERS[form](texts)
    if windows and form != "parquet":
        data = b"\xef\xbb\xbf" + data.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n")
    with tempfile.TemporaryDirectory() as folder, patch.object(opening, "BLOCK_BYTES", block):
        (path := Path(folder, f"a.{form}")).write_bytes(data)
        assert rows(path) == texts


@pytest.mark.parametrize("block", [1, 3, 1000])
@pytest.mark.parametrize("content", ["é a\n\nb\n", "\ufeffé a\r\n\r\nb\r\n", "é a\r\rb\r"])
def test_txt_is_one_text_or_a_row_per_line(save, monkeypatch, block, content):
    monkeypatch.setattr(opening, "BLOCK_BYTES", block)
    assert rows(save("a.txt", content)) == ["é a\n\nb\n"]
    assert rows(save("a.txt", content), lines=True) == rows(save("b", content.rstrip()), lines=True) == ["é a", "", "b"]


@pytest.mark.parametrize(
    ("name", "content", "nulls"),
    [
        ("a.jsonl", '{"text": "a", "x": 1}\n\n{"text": null, "x": "1"}\n{"x": [{}]}\n{"x": {}, "text": "b"}', 2),
        ("a.jsonl", '{"x": 1}\nnull\n{"text": "a"}\n{"text": "b"}\n', 2),
        ("a.json", '{\n "text": "a"\n}\n{\n "text": "b"\n}', 0),
        ("a.csv", 'id, "text", note\n1, a, "x, y"\n2, "b", \n', 0),
        ("a.csv", "id,text\n1,a\n2,\nx,b", 1),
        ("a.csv", "sep=;\n\nid; Text \n1,5;a\n  \n2;b\n", 0),
        ("a.csv", "text\ra\r\rb\r", 0),
        ("a.csv", 'note,text\n"",\n"x ""y""",a\n5" nail,b\n', 1),
        ("a.csv", "text,id,\na,1,\nb,2,\n", 0),
        ("a.parquet", parquet(text=pa.array(["a", None, "b"]).dictionary_encode()), 1),
    ],
)
def test_files_as_people_save_them(save, name, content, nulls):
    found, counts = load(save(name, content))
    assert (found, counts["null_rows"], len(counts["notes"])) == (["a", "b"], nulls, min(nulls, 1))


def test_a_block_that_opens_with_null(save, monkeypatch):
    monkeypatch.setattr(opening, "BLOCK_BYTES", 14)
    assert rows(save("a.jsonl", '{"text": "a"}\nnull\n{"text": "b"}\n')) == ["a", "b"]


@pytest.mark.parametrize("form", WRITERS)
def test_a_reader_that_is_abandoned_holds_no_thread(save, monkeypatch, form):
    monkeypatch.setattr(opening, "BLOCK_BYTES", 50)
    before = set(threading.enumerate())
    reader = read_file(save(f"a.{form}", WRITERS[form](AWKWARD)), Reading())
    next(reader)
    assert set(threading.enumerate()) <= before


def test_chat_rows_are_the_same_in_every_format(save):
    paths = [
        save("a.jsonl", json.dumps({"messages": CHAT})),
        save("a.json", json.dumps([{"messages": CHAT}], indent=2)),
        save("a.parquet", parquet(messages=[CHAT])),
        save("a.csv", table([json.dumps(CHAT)]).replace(b"text", b"messages")),
    ]
    for found, counts in [*map(load, paths), load(save("b.jsonl", json.dumps({"turns": CHAT})), text_field="turns")]:
        assert counts["chat"] and list(map(json.loads, found)) == [CHAT]
    assert not load(save("c.jsonl", json.dumps({"messages": CHAT, "text": "a"})))[1]["chat"]


GOOD = '{"text": "a"}\n' * 4


@pytest.mark.parametrize("block", [30, 1000])
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"body": "a", "id": 1}', "no field 'text'. Its fields are: 'body', 'id'"),
        ("a.csv", "body;id\na;1\n", "no field 'text'. Its fields are: 'body', 'id'"),
        ("a.parquet", parquet(body=["a"], id=[1]), "no field 'text'. Its fields are: 'body', 'id'"),
        ("a.jsonl", GOOD + '{"text": "b\n' + GOOD, "line 5: not valid JSON"),
        ("a.jsonl", GOOD + '{"text": "b', "line 5: not valid JSON"),
        ("a.jsonl", GOOD + '{"text": 7}', "line 5: 'text' holds 7"),
        ("a.jsonl", GOOD + '{"text": "\\udc00"}', "line 5: .*surrogate"),
        ("a.jsonl", GOOD.encode() + b'{"text": "\xe9"}', "line 5: .*not UTF-8"),
        ("a.jsonl", GOOD + json.dumps({"text": CHAT}), "line 5: chat messages and plain text"),
        ("a.jsonl", '{"messages": [{"who": "human", "says": "a"}]}', "line 1: .*list of messages"),
        ("a.jsonl", '{"text": ["a", "b"]}', "line 1: .*must be text"),
        ("a.jsonl", '{"text": null}', "no text"),
        ("a.json", '[\n{"text": "a"},\n{"text": b},\n{"text": "c"}]', "line 3: not valid JSON"),
        ("a.json", '[\n{"text": "a"},\n', "never closed"),
        ("a.json", "[" * 5000, "line 1: not valid JSON"),
        ("a.csv", 'text,id\n"a\nb",1\nc, d,2\n', "line 4: .*2 cells"),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', "line 3: a quote is never closed"),
        ("a.tsv", 'text\n"Hello," he said\n', "line 2: .*stray quote"),
        ("a.csv", "text,text\na,b\n", "2 fields named 'text'"),
        ("a.csv", "", "no text"),
        ("a.txt", b"a\n" * 20 + b"caf\xe9\n", "line 21: .*not UTF-8"),
        ("a.txt", "a\n".encode("utf-16"), "line 1: .*not UTF-8"),
        ("a.txt.gz", gzip.compress(b"a" * 99, mtime=0)[:-9], "cut short"),
        ("a.txt.zst", COMPRESSORS["zst"](GOOD.encode())[:-3], "cut short"),
        ("a.txt.gz", b"plain", "misnamed"),
        ("a.zip", zipped("a", "b"), "holds 2 files"),
        ("a.zip", zipped(GOOD, name=".jsonl"), "holds 0.jsonl"),
        ("a.parquet", parquet(text=["a"])[:-9], "cannot be read as parquet"),
        ("a.parquet", parquet(text=[7]), "row 1: 'text' holds 7"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_fault_names_the_file_and_the_cause(save, monkeypatch, block, name, content, message):
    monkeypatch.setattr(opening, "BLOCK_BYTES", block)
    with pytest.raises(UserError, match=message) as error:
        rows(save(name, content))
    assert name in str(error.value)


@pytest.mark.parametrize("form", WRITERS)
def test_a_row_past_the_limit_is_refused(save, monkeypatch, form):
    monkeypatch.setattr(opening, "BLOCK_BYTES", 100)
    monkeypatch.setattr(opening, "MAX_ROW_BYTES", 1000)
    assert rows(save(f"a.{form}", WRITERS[form](["a\n" * 300] * 5))) == ["a\n" * 300] * 5
    with pytest.raises(UserError, match="has a row of more than"):
        rows(save(f"a.{form}", WRITERS[form](["a", "a\n" * 600])))


@pytest.mark.parametrize("name", ["a.txt.gz", "a.parquet"])
def test_a_file_that_unpacks_past_the_limit_is_refused(save, monkeypatch, name):
    monkeypatch.setattr(opening, "ANY_RATIO_BYTES", 1000)
    data = gzip.compress(b"a" * 10**6) if name.endswith("gz") else parquet(text=["a" * 100] * 100_000)
    with pytest.raises(UserError, match="unpacks to more than"):
        rows(save(name, data))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["txt", "jsonl", "json", "csv"])
def test_memory_does_not_grow_with_the_file(save, monkeypatch, tmp_path, form):
    monkeypatch.setattr(opening, "BLOCK_BYTES", 1 << 16)
    monkeypatch.setattr(streams, "PIECE_BYTES", 1 << 16)
    data = b"longerword " * 800_000 if form == "txt" else WRITERS[form](["longerword " * 800] * 1000)
    path = save(f"a.{form}", data)
    rows(save(f"imports.{form}", b"a" if form == "txt" else WRITERS[form](["a"])))
    located = find(path, lines=True)
    tracemalloc.start()
    try:
        write_rows(located.key, located.local, tmp_path / "rows")
        write_documents(Ragged.open(tmp_path / "rows"), Layout(count=True), tmp_path / "documents")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < len(data) / 4
