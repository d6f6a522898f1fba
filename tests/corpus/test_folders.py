"""Every file is used once, as what it is, or the user is told."""

import gzip
import io
import json
import tarfile

import pytest

from stages.corpus.filenames import by_split
from stages.messages import UserError
from tests.corpus.helpers import find, load, rows


@pytest.mark.parametrize(
    "splits",
    [
        {"train": ["Val Kilmer.txt", "blood test results.txt", "intro.txt"]},
        {"train": ["Spring training.txt", "Test cricket.txt"]},
        {"train": ["blood_test_results.txt", "intro.txt", "test_utils.py", "utils.py"]},
        {"train": ["train.jsonl"], "validation": ["eval.jsonl"]},
        {"train": ["corpus.txt"], "test": ["test.txt"]},
        {"train": ["data.jsonl"], "test": ["data_test.jsonl"]},
        {"validation": ["wiki.valid.raw"], "test": ["wiki.test.raw"]},
        {"train": ["extra.csv", "train.csv"], "test": ["final_test.csv"]},
        {"train": ["train/blood test.txt", "train/test_a.py"], "test": ["test/a.txt"]},
        {"train": ["c4-train.00000-of-01024.json.gz"], "validation": ["c4-validation.00000-of-00008.json.gz"]},
        {"train": ["myTrainSet.txt"], "validation": ["myDevSet.txt"]},
        {
            f"{split}_{kind}": [f"data/{split}_{kind}-00000-of-00001-ab.parquet"]
            for split in ("train", "test")
            for kind in ("sft", "gen")
        },
    ],
)
def test_split_words_count_only_where_the_names_mark_splits(splits):
    assert by_split([name for names in splits.values() for name in names]) == splits


def test_a_word_that_is_passed_over_is_reported_and_names_can_be_turned_off(save):
    folder = [save(f"a/{name}.txt", name) for name in ("intro", "notes_test")][0].parent
    assert "notes_test.txt is read as training data" in find(folder).warnings[0]
    save("a/test.txt", "test")
    assert rows(folder, splits_from_names=False) == rows(folder, "all") == ["intro", "notes_test", "test"]
    assert find(folder).others["test"] == ["test.txt"]


def test_a_glob_takes_every_file_that_it_matches(save, tmp_path):
    for name in ("p/__init__.py", "p/q/a.js", "p/README.md", "p/x.css", "p/.hidden.py", "p/__pycache__/b.py"):
        save(name, name)
    assert rows(tmp_path / "p/**/*.{py,js,md}") == ["p/README.md", "p/__init__.py", "p/q/a.js"]
    assert rows(tmp_path / "p/[!R]*") == ["p/__init__.py", "p/x.css"]
    (tmp_path / "p/q/loop").symlink_to(tmp_path / "p")
    assert rows(tmp_path / "p", "all") == ["p/__init__.py", "p/q/a.js", "p/x.css"]


def test_a_script_or_a_card_beside_records_is_no_data(save, tmp_path):
    save("d/a.jsonl", '{"text": "a"}'), save("d/README.md", "card")
    assert rows(tmp_path / "d/*") == ["a"]
    save("d/prepare.py", "pass")
    assert rows(tmp_path / "d", "all") == ["a"] and find(tmp_path / "d").others["left out"] == [
        "README.md",
        "prepare.py",
    ]


def test_rows_held_out_by_content_stay_when_a_shard_is_added(save):
    def held_out_with(shard):
        folder = save(
            f"d/{shard}.jsonl", "".join(json.dumps({"text": f"{shard} {n}"}) + "\n" for n in range(200))
        ).parent
        settings = {"validation_share": 0.1, "split_by_content": True}
        held = rows(folder, "validation", **settings)
        assert sorted(held + rows(folder, "train-rest", **settings)) == sorted(rows(folder))
        return held

    _, before, after = map(held_out_with, "bca")
    assert 20 < len(before) < 60 and [row for row in after if row[0] != "a"] == before


def test_a_saved_dataset_gives_its_rows_and_none_of_its_caches(tmp_path):
    import datasets

    parts = {name: datasets.Dataset.from_dict({"text": [f"{name} {n}" for n in range(5)]}) for name in ("train", "odd")}
    datasets.DatasetDict(parts).save_to_disk(tmp_path / "d", num_shards={"train": 2, "odd": 1})
    datasets.load_from_disk(str(tmp_path / "d")).map(lambda row: {"text": "cached"})
    for name, part in parts.items():
        assert rows(tmp_path / "d", name) == rows(tmp_path / "d" / name) == list(part["text"])
    next((tmp_path / "d/train").glob("data-00001*")).unlink()
    with pytest.raises(UserError, match="data-00001.* is missing"):
        rows(tmp_path / "d")


def tar():
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"))
    return content.getvalue()


LINES = '{"text": "a"}\n{"text": "b"}\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tar.gz", gzip.compress(tar()), "tar archive"),
        ("a.gz", gzip.compress(tar()), "NUL.*tar archive"),
        *(
            (f"a.{form}", LINES.encode(order), "NUL.*UTF-16")
            for form in ("txt", "jsonl", "csv")
            for order in ("utf-16-le", "utf-16-be")
        ),
        ("a.txt", gzip.compress(b"a", mtime=0), "NUL.*like a .gz file"),
        ("a.dat", LINES, "JSON Lines"),
    ],
    ids=lambda value: "bytes" if isinstance(value, bytes) else None,  # gzip's bytes hold the time
)
def test_what_is_no_text_is_refused_with_its_likely_format(save, name, content, message):
    with pytest.raises(UserError, match=message):
        rows(save(name, content))


def test_json_lines_by_another_name_and_a_tsv_that_quotes_nothing(save):
    assert rows(save("a.jsonlines", LINES)) == ["a", "b"]
    assert "seems to hold JSON Lines" in load(save("a.txt", LINES))[1]["notes"][0]
    assert "3 lines were read as one row" in load(save("a.tsv", 'id\ttext\n1\t"So\n2\tit\n3\tgoes"\n'))[1]["notes"][0]
    assert load(save("a.tsv", 'id\ttext\n1\t"So\nit goes"\n'))[1]["notes"] == []
