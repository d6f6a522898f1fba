"""A draw from a shard that is stored unparsed equals one from its parsed rows."""

import bz2
import gzip
import hashlib
import io
import json
import lzma
import re
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow
import pytest

import stages
from stages.corpus.unparsed import UnparsedRows, write_unparsed
from stages.store.digests import stamp
from stages.store.dvc_cache import Store
from tests.projects import prose, run_here

pytestmark = pytest.mark.filterwarnings("ignore::stages.messages.DataWarning")
TEXTS = [f'{prose(5 + 7 * seed % 40, seed)} "é\n字\\' for seed in range(60)]
LINES = [json.dumps({"text": text, "url": "u"}, ensure_ascii=bool(len(text) % 2)) + "\n" for text in TEXTS]


@pytest.fixture
def shard(project, monkeypatch):
    (project / "c4").mkdir()
    monkeypatch.setenv("LMSTAGES_DATA", str(project))
    monkeypatch.setattr("stages.corpus.unparsed.BLOCK_BYTES", 500)
    path = project / "c4/c4-train.00000-of-01024.json.gz"
    return lambda lines: path.write_bytes(gzip.compress("".join(lines).encode()))


@pytest.mark.parametrize("odd", [None, "\n", '{"text": null}\n', '{"url": "u", "text": "a b"}\n', '{"text": "a"}\r\n'])
@pytest.mark.parametrize("sampler", ["documents", "shuffled_rows"])
def test_the_ids_are_those_of_the_parsed_rows(shard, odd, sampler):
    shard([*LINES[:40], odd or "", *LINES[40:]])
    settings = {"model": "model", "nsamples": 20, "seqlen": 30}
    quick, plain = (
        stages.build("sample", dataset={"name": "c4", "sampler": sampler, "defer": defer}, **settings)
        for defer in (True, False)
    )
    assert np.load(quick / "input_ids.npy").tolist() == np.load(plain / "input_ids.npy").tolist()
    assert (stages.build("download", dataset="c4", role="train") / "data/rows.jsonl.gz").exists() == (odd is None)
    assert len(unpacked_copies()) == (odd is None)
    run_here("cache", "verify")


def drawn(seed, defer=True):
    return stages.calibration({"name": "c4", "defer": defer}, "model", 20, 30, seed=seed).tolist()


def unpacked_copies():
    return list(Path(".stages/unpacked").glob("*"))


@pytest.mark.parametrize("remote", ["directory"], indirect=True)
def test_the_cache_holds_the_compressed_shard_and_a_teammate_unpacks_it(shard, remote, monkeypatch):
    shard(LINES)
    drawn(0)
    run_here("cache", "push")
    shutil.rmtree(".dvc/cache")
    shutil.rmtree(".stages")
    run_here("cache", "pull")
    cached = [path.read_bytes() for path in Path(".dvc/cache/files").rglob("*") if path.is_file()]
    assert next(Path("c4").iterdir()).read_bytes() in cached and "".join(LINES).encode() not in cached
    monkeypatch.setattr("stages.pipeline.download.write_lines", None)
    assert drawn(1) == drawn(1, defer=False)


def test_an_unpacked_copy_is_reused_until_it_changes_or_the_cache_is_verified(shard, monkeypatch):
    monkeypatch.setattr("stages.store.digests.SMALL_BYTES", 0)
    shard(LINES)
    drawn(0)
    (copy,) = unpacked_copies()
    first = stamp(copy)
    drawn(1)
    assert stamp(copy) == first
    copy.write_bytes(copy.read_bytes().replace(b"a", b"b"))
    assert drawn(2) == drawn(2, defer=False)
    second = stamp(copy)
    run_here("cache", "verify")
    assert drawn(3) == drawn(3, defer=False) and stamp(copy) != second


def test_clean_removes_an_unpacked_copy_with_its_shard(shard):
    shard(LINES)
    drawn(0)
    run_here("cache", "clean")
    assert len(unpacked_copies()) == 1
    run_here("cache", "clean", "--older-than", "0")
    assert unpacked_copies() == []


@pytest.mark.parametrize("compression", ["gz", "bz2", "xz", "zst", "lz4", "zip"])
def test_every_compression_is_stored_as_it_is_and_unpacks_again(tmp_path, monkeypatch, compression):
    monkeypatch.setattr("stages.corpus.unparsed.BLOCK_BYTES", 500)
    path, content = tmp_path / f"val.jsonl.{compression}", "".join(LINES).encode()
    if compression == "zip":
        with zipfile.ZipFile(path, "w") as archive:  # not compressed, so the copy lags behind the reading
            archive.writestr("val.jsonl", content)
    else:
        packers = {"gz": gzip, "bz2": bz2, "xz": lzma, "zst": pyarrow.Codec("zstd"), "lz4": pyarrow.Codec("lz4")}
        path.write_bytes(packers[compression].compress(content))
    md5, rows = write_unparsed(path, tmp_path, tmp_path / "lines"), UnparsedRows.open(tmp_path)
    assert (rows.path.read_bytes(), md5) == (path.read_bytes(), hashlib.md5(path.read_bytes()).hexdigest())
    copy = Store.private(tmp_path).unpacked.of(rows.path)
    assert copy.read_bytes() == (tmp_path / "lines").read_bytes() == content
    assert [replace(rows, path=copy).text(index) for index in range(len(rows))] == TEXTS


PLAIN = [b'{"text":""}\n', b'{"text": "a"}\n', b'{"text":"}\\n{", "url": "u"}\n', b'{"text":"%b"}\n' % (b"a" * 28)]
ODD = [b"\n", b"}\n", b"{}\n", b'{"text":null}\n', b'{"text":"a"}', b'{"text":"a",\n', b' {"text":"a"}\n']
ODD += [b'{"text":"a"}\r\n', b'\xef\xbb\xbf{"text":"a"}\n', b'{"text":"%b"}\n' % (b"a" * 29)]


@pytest.mark.parametrize("block_bytes", [2, 3, 5, 10, 11, 12, 13, 31, 1000])
def test_lines_are_found_and_checked_wherever_a_block_ends(tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr("stages.corpus.unparsed.BLOCK_BYTES", block_bytes)
    monkeypatch.setattr("stages.corpus.readers.opening.MAX_ROW_BYTES", 40)
    path = tmp_path / "shard.jsonl"
    files = [[], PLAIN, *([line] for line in PLAIN + ODD)]
    files += [[*PLAIN[:place], line, *PLAIN[place:]] for line in ODD for place in range(len(PLAIN) + 1)]
    for content in map(b"".join, files):
        path.write_bytes(content)
        lines = io.BytesIO(content).readlines()
        are_plain = [re.fullmatch(rb'{"text": ?".*}\n', line) and len(line) <= 40 for line in lines]
        md5, rows = write_unparsed(path, tmp_path, tmp_path / "unpacked"), UnparsedRows.open(tmp_path)
        if lines and all(are_plain):
            assert rows.lengths.tolist() == list(map(len, lines)) and rows.offsets[0] == 0
            assert (md5, rows.path.read_bytes()) == (hashlib.md5(content).hexdigest(), content)
        else:
            assert (md5, rows) == (None, None), content


def test_a_broken_line_is_named_when_it_is_drawn(shard):
    shard(['{"text": "' + prose(90) + '" broken}\n'])
    with pytest.raises(stages.UserError, match="Line 1 of the dataset is not valid JSON"):
        stages.calibration("c4", "model", 1, 8)
