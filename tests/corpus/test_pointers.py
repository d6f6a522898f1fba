"""Files that only stand for data, files of other formats, and paths that look like patterns."""

import json
from pathlib import Path

import pyarrow as pa
import pytest

from stages.messages import UserError
from tests.corpus.helpers import load, rows

LFS = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 12345\n"
DVC = f"outs:\n- md5: {'a' * 32}\n  size: 5\n  hash: md5\n  path: a.txt\n"


@pytest.mark.parametrize("name", ["b.txt", "b.jsonl", "b.parquet", "b.jsonl.gz", "b.csv"])
def test_a_git_lfs_pointer_is_refused_with_the_command_that_fetches_the_data(save, name):
    save("data/a.txt", "Text")
    with pytest.raises(UserError, match=rf"{name} is a Git LFS pointer.*`git lfs pull`"):
        load(Path(save(f"data/{name}", LFS)).parent)


def test_a_dvc_pointer_is_no_text(save):
    folder = Path(save("data/a.txt.dvc", DVC)).parent
    for path in (folder, folder / "*", folder / "a.txt", folder / "a.txt.dvc"):
        with pytest.raises(UserError, match="dvc pull"):
            load(path)
    save("data/a.txt", "Text")
    assert rows(folder / "*") == rows(folder) == ["Text"]


def test_only_what_the_user_typed_is_a_pattern(save, monkeypatch):
    save("run1/data/a.txt", "Theirs")
    monkeypatch.chdir(Path(save("run[1]/data/a.txt", "Ours")).parents[1])
    assert rows(Path("data/*.txt")) == rows(Path("../run[1]/data/*")) == rows(Path("*/a.txt")) == ["Ours"]


def test_a_field_is_read_whatever_the_file_s_name_or_the_file_is_refused(save):
    record = json.dumps({"history": [{"role": "user", "content": "Q"}], "info": 1}, indent=2)
    assert json.loads(rows(save("run.traj", record), text_field="history")[0]) == [{"role": "user", "content": "Q"}]
    for name, content in (("run.txt", record), ("run.log", "Plain text")):
        with pytest.raises(UserError, match="plain text, which has no field 'history'"):
            load(save(name, content), text_field="history")


def test_other_formats_are_read_or_named(save):
    assert rows(save("a.jsonl.zstd", pa.compress(b'{"text": "A"}\n', "zstd", asbytes=True))) == ["A"]
    with pytest.raises(UserError, match="a spreadsheet. Save it as CSV"):
        load(save("a.xlsx", b"PK\3\4\0\0"))
    save("text.idx", b"MMIDIDX\0\0")
    with pytest.raises(UserError, match="Megatron"):
        load(save("text.bin", b"\1\0\2\0"))
