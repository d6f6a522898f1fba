import gzip
import io
import re
import time
import zipfile
from dataclasses import replace

import pytest
from huggingface_hub import constants

from stages.corpus.catalog import CORPORA
from stages.corpus.sources import SplitQuery, splits
from stages.messages import UserError
from tests.corpus.helpers import MemoryPins, find, load, rows
from tests.corpus.hub import Hub, parquet, sha256

SHARD = "en/c4-train.00000-of-01024.json.gz"
DOCUMENTS = gzip.compress(b'{"text": "one", "url": "a"}\n{"text": "two", "url": "b"}\n')
PLACES = {"c4": "c4/c4-train.00000-of-01024.json.gz", "ptb": "ptb/ptb.train.txt"}


@pytest.fixture
def publish(hub, monkeypatch):
    """Serve `data` as the one file of a published split, and pin its hash."""

    def publish(name, split, data):
        corpus = CORPORA[name]
        (file,) = corpus.splits[split].files
        origin = corpus.origin if "repo" in corpus.origin else {"url": hub.url}
        pinned = replace(corpus.splits[split], files={file: sha256(data)})
        monkeypatch.setitem(CORPORA, name, replace(corpus, origin=origin, splits=corpus.splits | {split: pinned}))
        if "repo" in origin:
            hub.add(origin["repo"], {file: data}, commit=origin["revision"])
        else:
            hub.plain[f"/{file}"] = data

    return publish


@pytest.fixture(params=["c4", "ptb"])
def source(request, publish, monkeypatch):
    """One corpus from the hub and one from a plain server, each with the rows `one` and `two`."""
    monkeypatch.setattr(time, "sleep", lambda _: None)
    publish(request.param, "train", DOCUMENTS if request.param == "c4" else b" one \n two \n")
    return request.param


def fails(source, cause):
    with pytest.raises(UserError, match=cause) as error:
        rows(source)
    assert next(iter(CORPORA[source].splits["train"].files)) in str(error.value)
    assert f"$LMSTAGES_DATA/{PLACES[source]}" in str(error.value)


def test_c4_is_fetched_by_file_and_commit_whatever_became_of_its_config(hub, publish):
    publish("c4", "train", DOCUMENTS)
    hub.add("allenai/c4", {SHARD: gzip.compress(b'{"text": "new"}')}, configs=[{"config_name": "renamed"}])
    found, counts = load("c4")
    assert found == ["one", "two"] and counts["canonical"] and counts["notes"] == []
    assert hub.downloads() == [SHARD.removeprefix("en/")]


def test_a_wrong_hash_is_refused_and_not_remembered(hub, source):
    hub.altered = True
    fails(source, "not the pinned")
    hub.altered = False
    assert rows(source) == ["one", "two"]


def test_a_cut_connection_leaves_nothing_behind(hub, source):
    hub.cuts = 100
    fails(source, "Could not fetch")
    hub.cuts = 0
    assert rows(source) == ["one", "two"]


def test_a_missing_file(hub, source):
    hub.revisions.clear()
    hub.plain.clear()
    fails(source, "404")
    assert len(hub.requests) == 1


@pytest.mark.newest  # an older client reads the setting only when it makes its session
def test_offline(hub, source, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    fails(source, "offline mode")
    assert hub.requests == []


def test_a_silent_server_is_asked_once_whatever_the_clients_timeouts(hub, source, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", str(10**9))
    for module in ("stages.corpus.hub", "stages.util.hub"):
        monkeypatch.setattr(f"{module}.DATASET_TIMEOUT", 0.3)
    hub.silent = True
    fails(source, "timed out")
    assert len(hub.requests) <= 1


def test_a_server_that_has_stopped(monkeypatch, tmp_path):
    with Hub() as server:
        server.use(monkeypatch, tmp_path)
    fails("c4", "Could not fetch")


def test_the_hubs_cache_serves_offline_and_is_repaired_online(hub, publish, monkeypatch, tmp_path):
    publish("c4", "train", DOCUMENTS)
    rows("c4")
    next(tmp_path.rglob("*.json.gz")).write_bytes(gzip.compress(b'{"text": "altered"}'))
    assert rows("c4") == ["one", "two"] and len(hub.downloads()) == 2
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert rows("c4") == ["one", "two"]


def test_a_copy_that_is_missing_falls_through_to_the_network(source, monkeypatch, tmp_path):
    monkeypatch.setenv("LMSTAGES_DATA", str(tmp_path))
    assert rows(source) == ["one", "two"]
    assert str(tmp_path / PLACES[source]) in find(source).watched


def test_a_copy_with_the_published_hash_has_the_downloads_key_and_counts(hub, publish, save, monkeypatch, tmp_path):
    publish("c4", "train", DOCUMENTS)
    key, result = find("c4").key, load("c4")
    save(PLACES["c4"], DOCUMENTS)
    monkeypatch.setenv("LMSTAGES_DATA", str(tmp_path))
    hub.requests.clear()
    assert (find("c4").key, load("c4"), hub.requests) == (key, result, [])


def test_wikitexts_text_file_gives_what_its_parquet_file_does(publish, shared, monkeypatch):
    with (shared / "corpora/wikitext-2-raw/wiki.test.raw").open(encoding="utf-8") as file:
        publish("wikitext-2-raw", "test", parquet(text=[line if line.strip() else "" for line in file]))
    key, result = find("wikitext-2-raw", "test").key, load("wikitext-2-raw", "test")
    monkeypatch.setenv("LMSTAGES_DATA", str(shared / "corpora"))
    assert (find("wikitext-2-raw", "test").key, load("wikitext-2-raw", "test")) == (key, result)
    assert len("\n\n".join(result[0])) == 1_294_336


def test_text8_comes_out_of_its_zip(publish):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("text8", "a" * 90 + "bb bb" + "ccccc")
    publish("text8", "validation", file.getvalue())
    found, counts = load("text8", "validation")
    assert found == ["bb bb"] and counts["canonical"]


def test_redpajamas_backup_is_listed_and_named(hub):
    origin = CORPORA["pajama"].origin
    files = {f"data/train-0000{n}-of-00002-f00.parquet": parquet(text=[f"shard {n}"], meta=["{}"]) for n in (1, 0)}
    hub.add(origin["repo"], files | {"README.md": b"card"}, commit=origin["revision"])
    found, counts = load("pajama")
    assert found == ["shard 0", "shard 1"] and not counts["canonical"]
    assert origin["repo"] in counts["notes"][0]


def test_with_redpajama_gone_nothing_else_is_used(hub):
    with pytest.raises(UserError, match=r"404.*RedPajama-Data-1T-Sample has left.*\$LMSTAGES_DATA/redpajama/"):
        rows("pajama")
    assert len(hub.requests) == 1


@pytest.mark.parametrize("name", ["wikitext", "Salesforce/wikitext"])
def test_bare_and_full_ids_are_the_same_dataset(hub, name):
    hub.add("Salesforce/wikitext", {"small/train-0.parquet": parquet(text=["a @-@ b"]), "large/train-0.parquet": b"?"})
    assert rows("hub", id=name, subset="small") == ["a @-@ b"]


def test_a_known_hub_dataset_uses_the_local_copy(hub, corpora):
    assert find("hub", "test", id="wikitext", subset="wikitext-2-v1") == find("wikitext-2", "test")
    assert hub.requests == []


def test_the_card_defines_subsets_and_splits(hub):
    files = {f"{name}.jsonl": b'{"body": "%s"}\n' % name.encode() for name in ("x/a2", "x/a1", "x/b", "y/c", "y/d")}
    first = [
        {"split": "train", "path": "x/a*"},
        {"split": "dev", "path": ["x/b.jsonl"]},
        {"split": "sft", "path": "y/*"},
    ]
    configs = [{"config_name": "first", "data_files": first}, {"config_name": "second", "data_dir": "y"}]
    hub.add("me/data", files, configs=configs)
    settings = {"id": "me/data", "text_field": "body"}
    assert rows("hub", "eval", subset="first", **settings) == ["x/b"]
    assert hub.downloads() == ["b.jsonl"]
    assert rows("hub", subset="first", **settings) == ["x/a1", "x/a2"]
    assert rows("hub", "sft", subset="first", **settings) == rows("hub", subset="second", **settings) == ["y/c", "y/d"]
    assert splits(SplitQuery(source="hub", split="train", subset="first", **settings), MemoryPins())[:2] == [
        "train",
        "validation",
    ]
    for subset in (None, "third"):
        with pytest.raises(UserError, match="dataset.subset to one of: first, second"):
            rows("hub", subset=subset, **settings)
    hub.altered = True
    with pytest.raises(UserError, match="not the pinned git:"):
        hub.add("me/other", {"train.txt": b"text"})
        rows("hub", id="me/other")


def test_without_a_card_file_names_give_the_splits(hub):
    files = {"data/train-0.parquet": parquet(text=list("abcd")), "stats.json": b"{}", "README.md": b"card"}
    hub.add("me/data", files)
    assert rows("hub", id="me/data") == list("abcd")
    held = rows("hub", "eval", id="me/data")
    assert len(held) == 1 and sorted(held + rows("hub", "train-rest", id="me/data")) == list("abcd")
    hub.add("me/data", {"all.csv": b"text\na\n"})
    assert find("hub", "eval", id="me/data").shared


def test_the_commit_is_remembered(hub):
    pins = MemoryPins()
    old = hub.add("me/data", {"train.txt": b"old"})
    key = find("hub", pins=pins, id="me/data").key
    new = hub.add("me/data", {"train.txt": b"new"})
    assert find("hub", pins=pins, id="me/data").key == key and key["origin"]["revision"] == old
    assert len(hub.requests) == 2  # its commit, and its files
    assert rows("hub", pins=pins, id="me/data") == ["old"]
    assert rows("hub", pins=pins, id="me/data", revision=new) == ["new"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (
            "ptb_text_only",
            "ptb.py is a loading script, and those are never run. Set dataset=files and dataset.path to txt",
        ),
        ("me/absent", "me/absent: the server answered 404"),
        ("unowned", "OWNER/NAME"),
    ],
)
def test_datasets_that_cannot_be_read(hub, name, message):
    hub.add("ptb-text-only/ptb_text_only", {"ptb.py": b"raise SystemExit", "dataset_infos.json": b"{}"})
    with pytest.raises(UserError, match=re.escape(message)):
        rows("hub", id=name)
    assert hub.downloads() == []
