import json

import numpy as np
import pytest

from stages.export import megatron
from stages.messages import UserError
from stages.util.ragged import Ragged


def read(prefix):
    """Documents, by the format's definition."""
    index, data = (prefix.with_suffix(suffix).read_bytes() for suffix in (".idx", ".bin"))
    dtype = {8: "<u2", 4: "<i4", 5: "<i8"}[index[17]]
    count, entries = np.frombuffer(index, "<u8", 2, 18).tolist()
    lengths, offsets = np.frombuffer(index, "<i4", count, 34), np.frombuffer(index, "<i8", count, 34 + 4 * count)
    bounds = np.frombuffer(index, "<i8", offset=34 + 12 * count)
    assert len(bounds) == entries
    sequences = [np.frombuffer(data, dtype, *place).tolist() for place in zip(lengths, offsets, strict=True)]
    return dtype, [sum(sequences[first:last], []) for first, last in zip(bounds, bounds[1:], strict=False)]


def test_the_bytes_of_a_worked_example(tmp_path):
    megatron.write_indexed(Ragged.of([[1, 2], [300]]), 50257, tmp_path / "a.b", eod=50256)
    assert (tmp_path / "a.b.bin").read_bytes().hex(" ") == "01 00 02 00 50 c4 2c 01 50 c4"
    wide = [number.to_bytes(8, "little") for number in range(7)]
    header = b"MMIDIDX\0\0" + wide[1] + b"\x08" + wide[2] + wide[3]
    body = b"\3\0\0\0\2\0\0\0" + wide[0] + wide[6] + wide[0] + wide[1] + wide[2]
    assert (tmp_path / "a.b.idx").read_bytes() == header + body


@pytest.mark.parametrize(("size", "dtype"), [(65_499, "<u2"), (65_500, "<i4"), (262_144, "<i4"), (2**32, "<i8")])
def test_ids_of_any_vocabulary_survive(tmp_path, size, dtype):
    documents = [[], [0, size - 1], [], [7]]
    megatron.write_indexed(Ragged.of(documents, np.uint32), size, tmp_path / "out")
    assert read(tmp_path / "out") == (dtype, documents)


def test_a_tokenize_folder_with_no_eod_for_an_empty_document(build, gpt2, texts, tmp_path):
    megatron.write_megatron(build("tokenize"), tmp_path / "out", eod=50256)
    assert read(tmp_path / "out") == (
        "<u2",
        [ids + [50256] * (ids[-1:] not in ([], [50256])) for ids in gpt2(texts).input_ids],
    )


def test_what_cannot_be_written_leaves_nothing(tmp_path):
    with pytest.raises(UserError, match="no output of the tokenize stage"):
        megatron.write_megatron(tmp_path, tmp_path / "out")
    (tmp_path / "manifest.json").write_text(json.dumps({"stage": "tokenize", "counts": {"deferred": True}}))
    with pytest.raises(UserError, match="dataset.defer=false"):
        megatron.write_megatron(tmp_path, tmp_path / "out")
    with pytest.raises(UserError, match="dataset.documents=rows"):
        megatron.write_indexed(Ragged(np.empty(0), np.array([0, 2**31])), 9, tmp_path / "out")
    with pytest.raises(UserError, match="no tokens"):
        megatron.write_indexed(Ragged.of([[]]), 9, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["manifest.json"]
