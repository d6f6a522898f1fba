"""A model on the hub is the one that is there now, and a failed request is no answer."""

import shutil
import time
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

import stages
from stages.messages import DataWarning
from tests.corpus.hub import Hub
from tests.models.plain import evaluate
from tests.projects import contents, edit_json, run_here
from tests.scoring.ggufs import write_llama


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as hub:
        hub.use(monkeypatch, tmp_path / "hub")
        yield hub


@pytest.fixture
def waits(monkeypatch):
    """The seconds that retries would have waited."""
    seconds = []
    monkeypatch.setattr("stages.util.hub.time", type("Clock", (), {"sleep": seconds.append}))
    return seconds


def push(hub, folder, repository="team/model"):
    return hub.add(repository, {str(path): data for path, data in contents(Path(folder)).items()})


@pytest.mark.parametrize("keys", [("model", "reference"), ("reference", "model")])
def test_a_gate_sees_the_push_that_was_made_a_moment_ago(hub, keys):
    words = [f"{keys[0]}=team/model", f"{keys[1]}=llama", "dataset.path=corpus", "--require", "kl_divergence<=0.01"]
    push(hub, "llama")
    time.sleep(0.05)  # so that the request leaves a memo
    run_here("evaluate", *words), run_here("evaluate", *words)
    hub.requests.clear()
    run_here("evaluate", *words)
    assert len(hub.requests) == 1
    push(hub, write_llama(Path("damaged"), seed=1))
    with pytest.raises(SystemExit, match="3"):
        run_here("evaluate", *words)


def test_calibration_and_a_model_in_memory_reuse_a_recent_commit(hub):
    push(hub, "llama")
    model = AutoModelForCausalLM.from_pretrained("team/model")
    evaluate(model)
    hub.requests.clear()
    stages.calibration({"path": "corpus"}, "team/model", 2, 8), evaluate(model)
    assert hub.requests == []


def test_if_the_hub_cannot_be_asked_the_commit_is_named_each_time(hub, waits):
    commit, first = push(hub, "llama"), evaluate("team/model")
    hub.failing["config.json"] = (503, {})
    for _ in range(2):
        with pytest.warns(DataWarning, match=f"did not answer.*using commit {commit[:12]}"):
            assert evaluate("team/model").perplexity == first.perplexity
    hub.failing.clear()
    push(hub, write_llama(Path("newer"), seed=1))
    assert evaluate("team/model").perplexity != first.perplexity


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("name", ["config.json", "adapter_config.json", "tokenizer_config.json"])
@pytest.mark.parametrize("failure", [429, 403, "stall"])
def test_only_a_404_means_that_a_file_is_missing(hub, waits, monkeypatch, failure, name, pinned):
    edit_json("llama/config.json", max_position_embeddings=8192)
    commit = push(hub, "llama")
    settings = {"protocol": "lm_eval", "seqlen": None, "revision": commit if pinned else None}
    hub.failing[name] = (failure, {})
    with monkeypatch.context() as patch, pytest.raises(stages.UserError, match="team/model|429|403|timed out"):
        patch.setenv("HF_HUB_ETAG_TIMEOUT", "0.1" if failure == "stall" else "10")
        evaluate("team/model", **settings)
    hub.failing.clear()
    result, local = evaluate("team/model", **settings), evaluate("llama", **settings | {"revision": None})
    assert (result.settings["seqlen"], result.settings["tokenizer"]) == (8192, local.settings["tokenizer"])


def test_a_config_that_is_not_in_the_hub_s_cache_is_not_taken_to_be_missing(hub, tmp_path, monkeypatch):
    push(hub, "llama")
    stages.build("tokenizer", model="team/model")
    next(tmp_path.glob("hub/*/snapshots/*/config.json")).unlink()
    shutil.rmtree(tmp_path / "home")
    hub.failing["config.json"] = (403, {})
    with pytest.warns(DataWarning), pytest.raises(stages.UserError, match="context is not known"):
        evaluate("team/model", seqlen=None)


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"RateLimit": '"resolvers";r=0;t=55'}, [55] * 5),
        ({"RateLimit": '"resolvers";r=900;t=55'}, [1, 2, 4, 8, 8]),
        ({"Retry-After": 3}, [3, 3, 4, 8, 8]),
        ({"Retry-After": 3600}, []),
    ],
)
def test_a_retry_waits_as_long_as_the_hub_asks(hub, waits, headers, expected):
    push(hub, "llama")
    hub.failing["config.json"] = (429, headers)
    with pytest.raises(stages.UserError, match="429"):
        evaluate("team/model")
    assert waits == expected


def test_old_weights_beside_new_shards_are_refused_in_a_folder_and_on_the_hub(hub):
    AutoModelForCausalLM.from_pretrained(write_llama(Path("new"), 1)).save_pretrained("sharded", max_shard_size="99KB")
    shutil.copytree("sharded", "llama", dirs_exist_ok=True)
    push(hub, "llama")
    for name in ("llama", "team/model"):
        with pytest.raises(stages.UserError, match="model.safetensors, and .*model.safetensors.index.json"):
            evaluate(name)
    for shard in Path("llama").glob("model-*"):  # transformers leaves the index when it saves one file over shards
        shard.unlink()
    assert evaluate("llama").tokens_scored > 0
