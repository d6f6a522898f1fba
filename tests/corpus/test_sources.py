import json
import os
import shutil
import subprocess
import sys

import pytest

from stages.corpus.holdout import held_out
from stages.corpus.sources import SplitQuery, splits
from stages.messages import UserError
from tests.corpus.helpers import MemoryPins, find, load, rows

pytestmark = pytest.mark.usefixtures("hub")  # so that a copy that goes unnoticed is asked of this server alone


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("LMSTAGES_DATA", str(tmp_path))


def test_pydocs_keeps_its_test_topics_out_of_train():
    train, test = rows("pydocs"), rows("pydocs", "eval")
    paragraphs = [text for row in test for text in row.split("\n\n") if len(text) > 100]
    assert sum(map(len, test)) > 40_000 and len(train) > 60
    assert not any(text in row for row in train for text in paragraphs)


@pytest.mark.parametrize(
    ("source", "split", "count"),
    [
        ("ptb", "validation", 3370),
        ("wikitext-2-raw", "validation", 3760),
        ("wikitext-103-raw", "test", 4358),
        ("wikitext-2", "test", 4358),
        ("lambada", "test", 5153),
        ("lambada_openai", "test", 5153),
    ],
)
def test_real_copies_are_canonical(corpora, source, split, count):
    counts = load(source, split)[1]
    assert (counts["rows"], counts["canonical"], counts["notes"]) == (count, True, [])


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("ptb", "ptb/ptb.test.txt"),
        ("wikitext-2-raw", "wikitext-2-raw/wiki.test.raw"),
        ("lambada_openai", "lambada/lambada_test.jsonl"),
    ],
)
def test_copies_are_judged_by_their_rows(shared, data, save, source, name):
    original = (shared / "corpora" / name).read_bytes()
    save(name, original)
    key, expected = find(source, "test").key, load(source, "test")
    save(name, b"\xef\xbb\xbf" + original.replace(b"\n", b"\r\n"))
    assert load(source, "test") == expected
    save(name, original.replace(b" the ", b" teh ", 1))
    counts = load(source, "test")[1]
    assert not counts["canonical"] and "its text differs" in counts["notes"][0] and find(source, "test").key != key


def test_a_short_copy_runs_but_is_not_canonical(data, save):
    save("wikitext-2-raw/wiki.test.raw", " \n = A = \n b \n")
    found, counts = load("wikitext-2-raw", "test")
    assert found == ["", " = A = \n", " b \n"]
    assert not counts["canonical"] and "3 rows, not 4,358" in counts["notes"][0]


def test_a_short_text8_is_cut_90_5_5(data, save):
    save("text8/text8", " " + "a" * 179 + "b" * 10 + "c" * 10 + "\n")
    assert [rows("text8", split) for split in ("train", "validation", "test")] == [
        [" " + "a" * 179],
        ["b" * 10],
        ["c" * 10],
    ]
    assert not load("text8")[1]["canonical"]


def test_a_data_folder_that_is_not_there(monkeypatch, tmp_path):
    monkeypatch.setenv("LMSTAGES_DATA", str(tmp_path / "typo"))
    with pytest.raises(UserError, match="typo, which is not a folder"):
        find("ptb")


def test_file_and_folder_names_give_the_splits(save, tmp_path):
    for name in ("b_train2.txt", "a.Train.txt", "contest.txt", "valid/x.txt", "myTest.txt", "README.md", ".hidden.txt"):
        save(f"set/{name}", name)
    folder = tmp_path / "set"
    assert rows(folder) == rows(folder, "train-rest") == ["a.Train.txt", "b_train2.txt", "contest.txt"]
    assert (rows(folder, "validation"), rows(folder, "eval")) == (["valid/x.txt"], ["myTest.txt"])
    assert rows(folder / "**" / "[bx]*.txt", "eval") == ["valid/x.txt"]
    assert splits(SplitQuery(source="files", split="train", path=str(folder)), MemoryPins()) == [
        "train",
        "validation",
        "test",
    ]
    assert not find(folder, "eval").shared


def test_one_file_serves_both_roles(save):
    path = save("notes [1].test.txt", "text")
    assert find(path, "eval").shared and find(path, "eval").key == find(path).key
    assert rows(path, "test") == ["text"]


def test_a_key_is_the_splits_own_content(save, tmp_path):
    save("a/train.txt", "one")
    save("a/test.txt", "two")
    key = find(tmp_path / "a").key
    shutil.move(tmp_path / "a", tmp_path / "b")
    save("b/test.txt", "changed")
    assert find(tmp_path / "b").key == key and str(tmp_path) not in json.dumps(key)
    save("b/train.txt", "One")
    assert find(tmp_path / "b").key != key


@pytest.mark.parametrize("pattern", ["", "*/*/*.txt", "**/*.txt"])
def test_a_new_file_changes_something_watched(save, tmp_path, pattern):
    save("set/a/b/one.txt", "one")
    (tmp_path / "set/c/d").mkdir(parents=True)
    watched = find(tmp_path / "set" / pattern).watched
    for path in watched:
        os.utime(path, (0, 0))
    save("set/c/d/two.txt", "two")
    assert any(os.stat(path).st_mtime for path in watched)


def test_files_of_other_kinds_are_not_left_out_silently(save, tmp_path):
    save("set/a.txt", "a")
    save("set/b.c", "b")
    assert rows(tmp_path / "set") == ["a"] and "b.c" in find(tmp_path / "set").warnings[0]
    assert rows(tmp_path / "set/*.c") == ["b"]


@pytest.mark.parametrize(
    ("names", "split", "message"),
    [
        ([], "train", "matches no file"),
        (["ptb.py"], "train", "loading script.*JSON Lines"),
        (["test1.txt", "test2.txt"], "train", "no train split, only test"),
        (["a.txt"], "validation", "leaves no rows"),
    ],
)
def test_paths_that_cannot_be_used(save, tmp_path, names, split, message):
    for name in names:
        save(f"set/{name}", "text")
    with pytest.raises(UserError, match=message):
        rows(tmp_path / "set", split)


def test_a_seeded_validation_split(save):
    lines = [f"row {n}" for n in range(100)]
    settings = {"source": save("a.txt", "\n".join(lines)), "lines": True, "validation_share": 0.1, "split_seed": 3}
    train, validation = held_out(100, 0.1, 3)
    assert rows(split="validation", **settings) == [lines[n] for n in validation]
    assert rows(split="train-rest", **settings) == [lines[n] for n in train]
    assert len(validation) == 10 and sorted([*train, *validation]) == list(range(100))


def test_held_out_rows_are_those_that_datasets_picks():
    from datasets import Dataset

    expected = Dataset.from_dict({"n": range(333)}).train_test_split(0.05, seed=7)["test"]["n"]
    assert held_out(333, 0.05, 7)[1].tolist() == sorted(expected)


def test_text_files_need_no_heavy_imports(save):
    code = (
        "import sys; from tests.corpus.helpers import Path, find, rows; find('c4'); rows(Path(sys.argv[1]));"
        "print({'pyarrow', 'huggingface_hub', 'datasets', 'torch'} & set(sys.modules))"
    )
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    assert subprocess.check_output([sys.executable, "-c", code, save("a.txt", "a")], text=True, cwd=root) == "set()\n"
