"""A hub repository's splits are the files that `datasets` itself loads from a copy of it."""

import json

import pytest

from stages.messages import UserError
from tests.corpus.helpers import find, rows
from tests.corpus.hub import parquet

ULTRACHAT = [f"{split}_{kind}" for split in ("train", "test") for kind in ("sft", "gen")]
CARD = [{"config_name": "default", "data_files": [{"split": one, "path": f"data/{one}-*"} for one in ULTRACHAT]}]
SHARDS = [f"data/{split}-00000-of-00001-3a.parquet" for split in ULTRACHAT]
LAYOUTS = {
    "UltraChat": (SHARDS, CARD),
    "UltraChat with no card": (SHARDS, None),
    "a changelog": (["rows.parquet", "README.md", "CHANGELOG.md"], None),
    "two documents": (["data/train-00000-of-00001.parquet", "NOTES.md", "CHANGELOG.md"], None),
    "words": (["a_train.parquet", "eval/b.parquet", "other.parquet"], None),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_splits_are_those_that_datasets_loads(hub, save, tmp_path, layout):
    import datasets

    names, configs = LAYOUTS[layout]
    files = {name: parquet(text=[name]) if name.endswith("parquet") else b"# Notes" for name in names}
    hub.add("me/data", files, configs=configs)
    for name, content in (
        files | {"README.md": f"---\nconfigs: {json.dumps(configs)}\n---\n"} if configs else files
    ).items():
        save(f"copy/{name}", content)
    for split, expected in datasets.load_dataset(str(tmp_path / "copy"), cache_dir=str(tmp_path / "cache")).items():
        assert rows("hub", split, id="me/data") == list(expected["text"]) != ["# Notes"]
    if names == SHARDS:
        with pytest.raises(UserError, match="no train split, only .*train_sft"):
            rows("hub", id="me/data")


def test_all_of_two_thousand_files_are_found(hub):
    hub.add("me/data", {f"data/train-{number:05}-of-02000.jsonl": b"%d" % number for number in range(2000)})
    assert len(find("hub", id="me/data").names) == 2000


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_asked_again(hub, status, monkeypatch):
    monkeypatch.setattr("stages.util.hub.WAITS", (0,))
    hub.add("me/data", {"train.jsonl": b'{"text": "a"}'})
    hub.busy_once = status
    assert rows("hub", id="me/data") == ["a"]


def test_the_client_s_variable_sets_how_long_a_listing_may_take(hub, monkeypatch):
    monkeypatch.setattr("stages.util.hub.DATASET_TIMEOUT", 0.05)
    hub.add("me/data", {"train.jsonl": b'{"text": "a"}'})
    hub.delay = 0.2
    with pytest.raises(UserError, match="Could not fetch the file list"):
        rows("hub", id="me/data")
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "60")
    assert rows("hub", id="me/data") == ["a"]


def test_a_card_cannot_name_files_elsewhere(hub):
    hub.add("me/data", {"a.jsonl": b"{}"}, configs=[{"config_name": "default", "data_files": "../../*.jsonl"}])
    with pytest.raises(UserError, match="outside the repository"):
        rows("hub", id="me/data")
