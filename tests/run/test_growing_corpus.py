"""A corpus that is cached by file gives the ids and windows of one that is read whole, and a change costs one file."""

import gzip
import json
import os
import random
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import stages
from stages import UserError, build, load_array
from stages.corpus import groups
from stages.export.megatron import write_megatron
from stages.export.training import ChunkDataset
from stages.store import segment_cache
from tests.corpus.hub import Hub, parquet
from tests.projects import command, contents, damage, edit_json, folder_of, prose, shell, write_shards
from tests.tokens import toys
from tests.tokens.slow_toys import write_slow_tokenizer

pytestmark = [pytest.mark.usefixtures("project"), pytest.mark.filterwarnings("ignore::stages.messages.DataWarning")]

SHARDS = {"dataset.path": "shards", "model": "model", "seqlen": 16}
TEMPLATE = "{% for m in messages %}<e>{{ m.role }}: {{ m.content }}\n{% endfor %}"
ROWS = {
    "text": lambda text: {"text": text},
    "chat": lambda text: {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": text}]},
    "ids": lambda text: {"input_ids": [1, *text.encode()]},
    "masked": lambda text: {"input_ids": [1, 2, *text.encode()], "labels": [-100, 2, *text.encode()]},
}


@pytest.fixture
def by_file(monkeypatch):
    """Any corpus of several files counts as large."""
    monkeypatch.setattr(groups, "LARGE_BYTES", 0)
    monkeypatch.setattr(groups, "GROUP_BYTES", 300)


@pytest.fixture
def made(capsys):
    """How many segments each kind of work made since it was last called."""

    def made():
        found = re.findall(r"^(.+): (\d+) of \d+ segments$", capsys.readouterr().err, re.MULTILINE)
        return {title: sum(int(count) for other, count in found if other == title) for title, _ in found}

    return made


def write_awkward(kind):
    rng = random.Random(0)
    Path("shards").mkdir()
    for number in range(12):
        texts = [toys.awkward(rng, rng.choice([0, 1, 5, 60])) for _ in range(rng.choice([0, 1, 6]))]
        texts += ["<e>well @-@ known<e>", "<s> one </s>"] * (number in (0, 5, 11))
        Path(f"shards/{number:02}.jsonl").write_text("".join(json.dumps(ROWS[kind](text)) + "\n" for text in texts))
    shutil.copy("shards/05.jsonl", "shards/05-again.jsonl")


def all_of(settings):
    """What a user can read of the train branch, and whether its ids are in segments."""
    chunks = build("chunk", role="train", **settings)
    counts = json.loads((chunks / "manifest.json").read_text())["counts"]
    found = {name: np.asarray(load_array(chunks, name)).tolist() for name in ("values", "offsets", "plan")}
    found["counts"] = {name: value for name, value in counts.items() if name not in ("text", "rows_digest")}
    found["labels"] = [item["labels"].tolist() for item in ChunkDataset(chunks)]
    if not {"chunker", "stride"} & settings.keys():
        found["samples"] = np.load(build("sample", nsamples=4, **settings) / "input_ids.npy").tolist()
    return found, (chunks / "data/segments.json").exists()


def assert_is_as_whole(settings, monkeypatch, tmp_path, in_segments=True):
    settings = SHARDS | {"dataset.eval_split": None} | settings
    found, has_segments = all_of(settings)
    monkeypatch.setattr(groups, "LARGE_BYTES", 1 << 60)
    monkeypatch.setenv("LMSTAGES_HOME", str(tmp_path / "whole"))
    assert (has_segments, (found, False)) == (in_segments, all_of(settings))


@pytest.mark.parametrize(
    ("kind", "settings", "in_segments"),
    [
        ("text", {}, True),
        ("text", {"dataset.separator": "", "stride": 5}, True),
        (
            "text",
            {"dataset.separator": " ", "bos": "document", "eos_between": True, "dataset.documents": "joined"},
            True,
        ),
        ("text", {"dataset.detokenizer": "wikitext", "specials_as_text": True}, True),
        ("text", {"eos_between": True, "bos": "document"}, True),
        ("text", {"chunker": "documents", "bos": "window"}, True),
        ("text", {"dataset.sampler": "documents", "dataset.detokenizer": "strip"}, True),
        ("text", {"dataset.sampler": "shuffled_rows"}, True),
        (
            "text",
            {"dataset.eval_split": "validation", "dataset.split_by_content": True, "dataset.validation_share": 0.3},
            True,
        ),
        ("text", {"dataset.train_rows": 12}, False),
        ("text", {"dataset.detokenizer": "wikitext", "dataset.detokenize_by": "text"}, False),
        ("chat", {}, True),
        ("chat", {"chunker": "documents"}, True),
        ("chat", {"bos": "window"}, False),
        ("ids", {}, True),
        ("ids", {"eos_between": True}, True),
        ("masked", {"chunker": "documents"}, False),
    ],
)
def test_settings_give_the_windows_of_a_corpus_read_whole(kind, settings, in_segments, by_file, monkeypatch, tmp_path):
    write_awkward(kind)
    edit_json("model/tokenizer_config.json", chat_template=TEMPLATE)
    assert_is_as_whole(settings, monkeypatch, tmp_path, in_segments)


@pytest.mark.parametrize("documents", ["joined", "rows"])
@pytest.mark.parametrize("name", ["prefix_space", "mistral", "across_words", "wordpiece", "unigram", "slow"])
def test_tokenizers_give_the_ids_of_a_corpus_read_whole(name, documents, by_file, monkeypatch, tmp_path):
    write_awkward("text")
    settings = {"model": "toy", "dataset.documents": documents}
    if name == "slow":
        write_slow_tokenizer(Path("toy"))
        settings["dataset.slow_tokenizer"] = True
    else:
        toys.named(name).save_pretrained("toy")
    assert_is_as_whole(settings, monkeypatch, tmp_path)


@pytest.mark.parametrize("sampler", ["documents", "characters"])
def test_deferred_draws_are_those_of_a_corpus_read_whole(sampler, by_file, monkeypatch, tmp_path):
    write_shards("shards", range(6))
    settings = SHARDS | {"dataset.eval_split": None, "dataset.sampler": sampler, "dataset.defer": True}
    drawn = np.load(build("sample", nsamples=4, **settings) / "input_ids.npy")
    monkeypatch.setattr(groups, "LARGE_BYTES", 1 << 60)
    monkeypatch.setenv("LMSTAGES_HOME", str(tmp_path / "whole"))
    assert drawn.tolist() == np.load(build("sample", nsamples=4, **settings) / "input_ids.npy").tolist()


def test_megatron_s_files_are_those_of_a_corpus_read_whole(by_file, monkeypatch, tmp_path):
    write_awkward("text")
    settings = {"dataset.path": "shards", "model": "model", "dataset.eval_split": None, "dataset.documents": "rows"}
    write_megatron(build("tokenize", role="train", **settings), "first/text", 0)
    monkeypatch.setattr(groups, "LARGE_BYTES", 1 << 60)
    monkeypatch.setenv("LMSTAGES_HOME", str(tmp_path / "whole"))
    write_megatron(build("tokenize", role="train", **settings), "second/text", 0)
    assert contents(Path("first")) == contents(Path("second")) != {}


@pytest.mark.parametrize(("settings", "most"), [({}, 2), ({"eos_between": True}, 1)])
def test_a_change_costs_one_file_and_gives_an_empty_cache_s_bytes(settings, most, by_file, made, monkeypatch, tmp_path):
    """In a joined text, the first ids of a file depend on the end of the file before."""
    write_shards("shards", range(0, 20, 2))
    settings = SHARDS | settings | {"role": "train", "dataset.eval_split": None}
    build("chunk", **settings)
    assert made()["Reading"] == 10
    for number, (change, read) in enumerate(
        [
            (lambda: write_shards("shards", [7]), 1),
            (lambda: write_shards("shards", [99]), 1),
            (lambda: write_shards("shards", [4], seed=1), 1),
            (Path("shards/012.jsonl").unlink, 0),
            (lambda: Path("shards/000.jsonl").rename("shards/050.jsonl"), 0),
        ]
    ):
        change()
        folder, counts = build("chunk", **settings), made()
        assert counts["Reading"] == read and counts["Tokenizing"] <= most + (number == 4)
        with monkeypatch.context() as patch:
            patch.setenv("LMSTAGES_HOME", str(tmp_path / f"empty{number}"))
            assert contents(folder) == contents(build("chunk", **settings))
        made()


def test_another_tokenizer_or_field_takes_no_stale_segment(by_file, monkeypatch, tmp_path):
    write_shards("shards", range(3))
    first = build("tokenize", role="train", **{"dataset.path": "shards", "model": "model"})
    for more in ({"model": "stranger"}, {"dataset.text_field": "body"}, {"dataset.separator": " "}):
        other = build("tokenize", role="train", **{"dataset.path": "shards", "model": "model"} | more)
        assert contents(other) != contents(first)
        with monkeypatch.context() as patch:
            patch.setenv("LMSTAGES_HOME", str(tmp_path / next(iter(more))))
            empty = build("tokenize", role="train", **{"dataset.path": "shards", "model": "model"} | more)
        assert contents(other) == contents(empty)


def test_a_damaged_segment_is_not_reused(by_file, monkeypatch, tmp_path):
    write_shards("shards", range(4))
    settings = SHARDS | {"role": "train"}
    path = min(build("chunk", **settings).glob("data/segments/*"))
    damage(path)
    write_shards("shards", [9])
    found = contents(build("chunk", **settings))
    monkeypatch.setenv("LMSTAGES_HOME", str(tmp_path / "empty"))
    assert found == contents(build("chunk", **settings))


def test_a_bad_file_is_named_and_the_others_are_not_read_again(by_file, made):
    write_shards("shards", range(4))
    settings = {"dataset.path": "shards", "dataset.eval_split": None}
    build("download", role="train", **settings)
    Path("shards/008.jsonl").write_text('{"text": "one"}\n{"text": broken\n')
    with pytest.raises(UserError, match=r"008\.jsonl.*line 2"):
        build("download", role="train", **settings)
    write_shards("shards", [8])
    made()
    build("download", role="train", **settings)
    assert made() == {"Reading": 1}


def test_files_of_text_and_of_conversations_do_not_mix(by_file):
    write_shards("shards", range(2))
    Path("shards/005.jsonl").write_text(json.dumps(ROWS["chat"](prose(200))))
    with pytest.raises(UserError, match="005.jsonl"):
        build("download", role="train", **{"dataset.path": "shards"})


def test_reading_resumes_after_a_kill(by_file, capsys, monkeypatch, tmp_path):
    write_shards("shards", range(8))
    settings = {"dataset.path": "shards", "dataset.eval_split": None, "role": "train", "workers": 1}
    if (child := os.fork()) == 0:
        make, done = segment_cache._make, []
        segment_cache._make = lambda *arguments: (
            os.kill(os.getpid(), signal.SIGKILL) if len(done) == 5 else done.append(make(*arguments))
        )
        try:
            build("download", **settings)
        finally:
            os._exit(0)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    damage(min(Path(".stages/work").rglob("values.npy")))
    found = contents(build("download", **settings))
    assert "Resuming: 4 of 8 parts" in capsys.readouterr().err
    monkeypatch.setenv("LMSTAGES_HOME", str(tmp_path / "empty"))
    assert found == contents(build("download", **settings))


def test_a_new_commit_of_a_hub_dataset_fetches_only_its_new_shard(made, monkeypatch, tmp_path):
    texts = [[prose(30, 5 * shard + row) for row in range(5)] for shard in range(3)]
    files = {f"data/train-{shard:05}.parquet": parquet(text=rows) for shard, rows in enumerate(texts)}
    settings = {"dataset": "hub", "dataset.id": "team/text", "dataset.eval_split": None, "role": "train"}
    with Hub() as hub:
        for count in (2, 3):
            hub.use(monkeypatch, tmp_path / f"hub-cache{count}")
            hub.requests.clear()
            commit = hub.add("team/text", dict(list(files.items())[:count]))
            folder = build("download", **settings, **{"dataset.revision": commit})
        assert [name for name in hub.downloads() if name.endswith("parquet")] == ["train-00002.parquet"]
    assert np.asarray(load_array(folder, "values")).tobytes().decode() == "".join(sum(texts, []))


def held_out(**settings):
    folder = build("download", role="eval", **{"dataset.path": "shards"} | settings)
    values, offsets = (load_array(folder, name) for name in ("values", "offsets"))
    return {values[start:stop].tobytes() for start, stop in zip(offsets, offsets[1:], strict=False)}


@pytest.mark.parametrize("share", [0.0005, 0.3])
def test_no_row_is_on_both_sides_and_none_is_lost(share, by_file):
    write_shards("shards", range(5))
    held = held_out(**{"dataset.validation_share": share})
    trained = held_out(**{"dataset.validation_share": share, "dataset.eval_split": "train-rest"})
    assert held and not held & trained and len(held | trained) == 25
    assert (len(held) == 1) == (share < 0.01)


def test_new_files_move_no_held_out_row_and_a_result_says_that_the_set_grew(by_file):
    write_shards("shards", range(5))
    dataset = {"path": "shards", "validation_share": 0.3}
    held, first = held_out(**{"dataset.validation_share": 0.3}), stages.perplexity("model", dataset=dataset)
    assert not any("has changed" in note for note in stages.perplexity("sibling", dataset=dataset).notes)
    write_shards("shards", range(5, 9))
    assert held < held_out(**{"dataset.validation_share": 0.3})
    second = stages.perplexity("model", dataset=dataset)
    assert [any("has changed" in note for note in one.notes) for one in (first, second)] == [False, True]


def test_a_validation_file_is_scored_once_however_the_corpus_grows(by_file, steps):
    write_shards("shards", range(3))
    Path("shards/validation.jsonl.gz").write_bytes(gzip.compress(json.dumps({"text": prose(300)}).encode()))
    first = stages.perplexity("model", dataset={"path": "shards"})
    write_shards("shards", [3])
    steps()
    second = stages.perplexity("model", dataset={"path": "shards"})
    assert (second.id, second.notes, steps()) == (first.id, [], [])
    Path("shards/test.txt").write_text(prose(300, 1))
    assert stages.perplexity("sibling", dataset={"path": "shards", "eval_split": "test"}).notes == []
    assert "has changed" in stages.perplexity("model", dataset={"path": "shards"}).notes[0]


def stored(root):
    return {path.parent.name + path.name: path.stat().st_size for path in Path(root).glob("files/md5/*/*")}


@pytest.mark.parametrize("remote", ["directory"], indirect=True)
def test_repro_push_and_a_colleague_s_pull_move_only_the_new_file(remote, project, tmp_path):
    """No constant is patched here. A field that is not read makes the files large."""
    write_shards("shards", range(17), rows=200, padding=1_000_000)
    Path("params.yaml").write_text("dataset: {name: files, path: shards, validation_share: 0.01}\nmodel: model\n")
    words, colleague = ["role=train"], tmp_path / "colleague"
    shutil.copytree(project, colleague)
    places, sizes = (".dvc/cache", tmp_path / "remote", colleague / ".dvc/cache"), []
    for _ in range(2):
        shell("dvc", "repro", "chunk@train")
        shell("dvc", "push", "--run-cache", "chunk@train", "--with-deps")
        shutil.copytree("shards", colleague / "shards", dirs_exist_ok=True)
        done = command("chunk", *words, "pull=true", cwd=colleague)
        assert "Running" not in done.stderr and contents(folder_of(done)) == contents(Path("out/train/chunk"))
        sizes.append([sum(stored(place).values()) for place in places])
        write_shards("shards", [17], rows=200, padding=1_000_000)
    for before, after in zip(*sizes, strict=True):
        assert 0 < after - before < before / 8

    write_shards(colleague / "shards", [18], rows=200, padding=1_000_000)
    said = command("chunk", *words, "pull=true", cwd=colleague).stderr
    assert "Reading: 1 of 19" in said and re.search("Tokenizing: [12] of", said)
