"""`lmstages overlap` finds test text in a training corpus."""

import csv
import json
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stages
from stages import UserError
from stages.corpus import groups
from stages.util.ragged import Ragged
from stages.windows import search
from tests.projects import edit_json, prose, run_here, write_shards

pytestmark = pytest.mark.filterwarnings("ignore::stages.messages.DataWarning")
TEST = {"path": "corpus/test.txt"}


@pytest.fixture(params=["by_file", "whole"])
def shards(request, project, monkeypatch):
    if request.param == "by_file":
        monkeypatch.setattr(groups, "LARGE_BYTES", 0)
        monkeypatch.setattr(groups, "GROUP_BYTES", 300)
    write_shards("shards", range(6))


def plant(name, row, text):
    rows = Path("shards", name).read_text().splitlines()
    rows.insert(row - 1, json.dumps({"text": text}))
    Path("shards", name).write_text("\n".join(rows))


def passage(start, stop):
    return " ".join(Path("corpus/test.txt").read_text().split()[start:stop])


def overlap(text=TEST, **settings):
    folder = stages.build("overlap", **{"dataset.path": "shards", "eval_dataset": text, "model": "model"} | settings)
    with (folder / "rows.csv").open(encoding="utf-8") as file:
        rows = [(row["file"], int(row["row"])) for row in csv.DictReader(file)]
    return json.loads((folder / "overlap.json").read_text()), rows, folder


def test_a_clean_corpus_has_none_and_leaves_no_note(shards):
    finding, rows, _ = overlap()
    assert (finding["of_text"], rows) == (0, [])
    assert stages.perplexity("model", dataset=TEST).notes == []


def test_a_planted_text_and_one_passage_are_traced_to_their_rows(shards, capsys):
    plant("004.jsonl", 3, f"{prose(20, 77)} {passage(100, 130)} {prose(20, 78)}")
    finding, rows, _ = overlap(**{"dataset.validation_share": 0.2})  # held-out rows move no row's number
    assert rows == [("004.jsonl", 3)] and 0.05 < finding["of_text"] < 30 / 400
    plant("001.jsonl", 6, passage(0, 400))
    finding, rows, _ = overlap(**{"dataset.eval_split": None})
    assert (finding["of_text"], finding["passages"], rows) == (1, 2, [("001.jsonl", 6), ("004.jsonl", 3)])
    capsys.readouterr()
    run_here(
        "overlap", "dataset.path=shards", "dataset.eval_split=null", "eval_dataset.path=corpus/test.txt", "model=model"
    )
    said = "".join(capsys.readouterr())
    assert "holds 100% of" in said and "001.jsonl, row 6:" in said


@pytest.mark.parametrize("separator", ["\n", "\n\n"])
def test_a_copy_is_found_whole_however_its_rows_were_joined(shards, separator):
    rows = [passage(start, start + 20) for start in range(0, 400, 20)]
    Path("rows.jsonl").write_text("".join(json.dumps({"text": row}) + "\n" for row in rows))
    plant("002.jsonl", 1, separator.join(rows))
    assert overlap({"path": "rows.jsonl"}, **{"dataset.eval_split": None})[0]["of_text"] == 1
    joined = overlap({"path": "rows.jsonl", "documents": "joined", "separator": " | "}, **{"dataset.eval_split": None})
    assert 0.5 < joined[0]["of_text"] < 0.9


def test_the_finding_is_a_note_on_earlier_and_later_results_for_that_text_alone(shards):
    plant("001.jsonl", 1, passage(0, 200))
    stages.perplexity("sibling", dataset=TEST)
    overlap()
    stages.perplexity("stranger", dataset=TEST | {"detokenizer": "wikitext"}, protocol="lm_eval", seqlen=8)
    stages.perplexity(
        "model", dataset={"name": "mixture", "sources": [TEST, {"name": "pydocs"}]}, budget=99, name="mix"
    )
    stages.perplexity("model", dataset={"path": "corpus/train.txt"})
    noted = {one.name: any("The training data in shards" in note for note in one.notes) for one in stages.results()}
    assert noted == {"sibling": True, "stranger": True, "mix": True, "model": False}


def test_questions_are_counted_and_their_template_is_not(shards):
    template = prose(12, 500)
    questions = [
        {"context": f"{template} | {prose(15, 600 + n)}", "choices": ["a", "b"], "label": 0} for n in range(15)
    ]
    Path("questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in questions))
    plant("000.jsonl", 2, template)
    plant("003.jsonl", 4, f"see {prose(15, 607)} a")
    finding, rows, folder = overlap({"path": "questions.jsonl"}, protocol="choices")
    assert (finding["questions_found"], finding["questions_checked"], rows) == (1, 15, [("003.jsonl", 4)])
    assert (folder / "questions.csv").read_text().splitlines()[1].startswith("7,")


@pytest.mark.parametrize("count", [2, 30])
def test_a_chat_template_s_own_text_is_no_overlap(project, count):
    template = prose(20, 900) + "{% for m in messages %}<e>{{ m.content }}{% endfor %}"
    edit_json("model/tokenizer_config.json", chat_template=template)
    Path("shards").mkdir()

    def write(name, seeds):
        rows = ({"prompt": prose(9, seed), "completion": prose(9, -seed - 5000)} for seed in seeds)
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))

    write("chat.jsonl", range(count))
    write("shards/a.jsonl", range(100, 130))
    assert overlap({"path": "chat.jsonl"})[1] == []
    write("shards/a.jsonl", [100, 101, 1])
    assert overlap({"path": "chat.jsonl"})[1] == [("a.jsonl", 3)]


@pytest.mark.parametrize("shards", ["by_file"], indirect=True)
def test_a_new_file_alone_is_searched(shards, capsys):
    plant("004.jsonl", 1, passage(0, 50))
    overlap(**{"dataset.eval_split": None})
    write_shards("shards", [2], seed=1)
    plant("002.jsonl", 2, passage(50, 150))
    capsys.readouterr()
    assert overlap(**{"dataset.eval_split": None})[1] == [("002.jsonl", 2), ("004.jsonl", 1)]
    assert "Searching: 1 of 6 segments" in capsys.readouterr().err


def test_mistakes_are_named(project):
    write_shards("shards", range(2))
    Path("short.txt").write_text("ab")
    with pytest.raises(UserError, match="no document of 13 tokens"):
        overlap({"path": "short.txt"})
    with pytest.raises(UserError, match="each of its sources"):
        stages.build("overlap", dataset={"name": "mixture", "sources": [{"path": "shards"}]}, eval_dataset=TEST)


@given(seed=st.integers(0, 10_000), block=st.sampled_from([7, 16, 1 << 20]))
def test_the_search_finds_what_sets_of_tuples_do(seed, block):
    rng = np.random.default_rng(seed)
    ids = rng.permutation(300).astype(np.uint16)
    text, starts = np.split(ids, [40, 45]), rng.integers(290, size=(8, 3))
    rows = [np.concatenate([ids[start : start + rng.integers(30)] for start in row]) for row in starts]

    def grams_of(row):
        return [tuple(row[start : start + 13]) for start in range(len(row) - 12)]

    wanted, grams = [gram for document in text for gram in grams_of(document)], search.TextGrams(Ragged.of(text))
    with patch.object(search, "BLOCK", block):
        found = grams.search(Ragged.of(rows))
    counts = {number: sum(gram in wanted for gram in grams_of(row)) for number, row in enumerate(rows)}
    assert {row[0]: row[1] for row in found.get("rows", [])} == {row: count for row, count in counts.items() if count}
    present = {gram for row in rows for gram in grams_of(row)}
    assert grams.are_found(found.get("found", [])).tolist() == [gram in present for gram in wanted]
    assert found == grams.search(Ragged.of(rows))
