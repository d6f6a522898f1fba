"""A mixture's chunks, as a training loop and Megatron get them."""

import json
import shlex
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import stages
from stages import UserError
from stages.corpus import groups
from stages.export.training import ChunkDataset
from stages.windows import mixture
from tests.projects import contents, run_here, shell, write_shards

pytestmark = pytest.mark.filterwarnings("ignore::stages.messages.DataWarning")
COMMON = {"model": "model", "seqlen": 16, "role": "train"}


@pytest.fixture
def sources(project, monkeypatch):
    """`web` is cached by file, and `code.jsonl` is not."""
    monkeypatch.setattr(groups, "LARGE_BYTES", 0)
    monkeypatch.setattr(groups, "GROUP_BYTES", 300)
    write_shards("web", range(8))
    write_shards(".", [50])
    Path("050.jsonl").rename("code.jsonl")


def entries(web, code):
    return [{"path": "web", "eval_split": None, "weight": web}, {"path": "code.jsonl", "weight": code}]


def chunks(web=1, code=1, tokens=None, **settings):
    dataset = {"name": "mixture", "sources": entries(web, code), "tokens": tokens}
    return stages.build("chunk", dataset=dataset, **COMMON | settings)


def windows(folder):
    return [tuple(item["labels"].tolist()) for item in ChunkDataset(folder)]


def alone(entry, **settings):
    dataset = {name: value for name, value in entry.items() if name != "weight"}
    return set(windows(stages.build("chunk", dataset=dataset, **COMMON | settings)))


@pytest.mark.parametrize("settings", [{}, {"chunker": "documents", "seqlen": 24}, {"stride": 8, "eos_between": True}])
def test_weights_count_tokens_and_a_source_is_used_up_before_it_repeats(sources, settings):
    mixed = windows(chunks(1, 3, 8000, **settings))
    for entry, share in zip(entries(1, 3), (0.25, 0.75), strict=True):
        own = alone(entry, **settings)
        taken = Counter(window for window in mixed if window in own)
        assert sum(np.not_equal(window, -100).sum() for window in taken.elements()) == approx(8000 * share, abs=12)
        assert max(taken.values()) - min(taken[window] for window in own) <= 1


def test_the_seed_alone_decides_the_order(sources, monkeypatch, tmp_path):
    first, other = windows(chunks(seed=0)), windows(chunks(seed=1))
    monkeypatch.setenv("LMSTAGES_HOME", str(tmp_path / "other"))
    assert windows(chunks(seed=0)) == first != other


def test_new_weights_tokenize_nothing_and_copy_no_ids(sources, steps):
    chunks(1, 1)
    before, _ = set(Path(".dvc/cache/files").glob("md5/*/*")), steps()
    chunks(5, 2)
    assert steps() == ["chunk@train"]
    assert not any(
        path.read_bytes().startswith(b"\x93NUMPY") for path in set(Path(".dvc/cache/files").glob("md5/*/*")) - before
    )


def test_the_command_says_how_often_each_source_is_repeated(sources, capsys):
    words = ["dataset=mixture", "dataset.sources=[{path:web,eval_split:null},{path:code.jsonl}]"]
    run_here("chunk", *words, "model=model", "seqlen=16", "role=train")
    said = " ".join("".join(capsys.readouterr()).split())
    web, code = (len(alone(entry)) for entry in entries(1, 1))
    for name, size in (("web", web), ("code.jsonl", code)):
        times = float(said.split(f"{name}: ")[-1].split("which is ")[1].split()[0])
        assert times == approx((web + code) / 2 / size, rel=0.02)


def test_a_source_that_cannot_be_trained_on_is_named(sources):
    deferred = [{"path": "code.jsonl"}, {"path": "web", "sampler": "documents", "defer": True}]
    with pytest.raises(UserError, match="web is tokenized only as it is drawn from"):
        stages.build("chunk", dataset={"name": "mixture", "sources": deferred}, **COMMON)
    with pytest.raises(UserError, match="code.jsonl is too short"):
        chunks(seqlen=2000)
    with pytest.raises(UserError, match="is a mixture"):
        stages.load_array(chunks(), "values")
    with pytest.raises(UserError, match="the limit is 200,000,000"):
        chunks(tokens=10**13)


def test_megatron_gets_each_source_once_and_the_weights(sources, capsys):
    mixed = ["dataset=mixture", "dataset.sources=[{path:web,eval_split:null,weight:3},{path:code.jsonl}]"]
    run_here("export", "megatron", "mixed/text", *mixed, "model=model")
    said = capsys.readouterr().err
    assert shlex.split(said.partition("--data-path")[2]) == ["3", "mixed/text-web", "1", "mixed/text-code.jsonl"]
    run_here("export", "megatron", "alone/text-web", "dataset.path=web", "dataset.eval_split=null", "model=model")
    run_here("export", "megatron", "alone/text-code.jsonl", "dataset.path=code.jsonl", "model=model")
    assert contents(Path("mixed")) == contents(Path("alone"))


def test_repro_leaves_chunks_that_can_be_trained_on(project):
    write_shards("web", range(2))
    dataset = {"name": "mixture", "sources": [{"path": "web"}, {"path": "corpus", "weight": 2}]}
    Path("params.yaml").write_text(json.dumps({"dataset": dataset, "model": "model", "seqlen": 16}))
    shell("dvc", "repro", "chunk@train")
    assert windows("out/train/chunk") == windows(stages.build("chunk", dataset=dataset, **COMMON)) != []


TRAINING = """
import os, sys, torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler
from stages.export.training import ChunkDataset, Steps

def train(rank, name, start, stop):
    dist.init_process_group("gloo", f"file://{os.getcwd()}/{name}{start}.rendezvous", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(320, 320))
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
    if start:
        for part, state in zip((model, optimizer), torch.load(f"{name}.pt")):
            part.load_state_dict(state)
    dataset = ChunkDataset(sys.argv[1])
    for batch in DataLoader(dataset, batch_sampler=Steps(DistributedSampler(dataset), 4, start=start, stop=stop)):
        logits = model(batch["input_ids"][:, :-1])
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"][:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
    if rank == 0:
        torch.save([model.state_dict(), optimizer.state_dict()], f"{name}.pt")
    dist.barrier()

for run in (("unbroken", 0, 40), ("resumed", 0, 13), ("resumed", 13, 40), ("short", 0, 39)):
    torch.multiprocessing.start_processes(train, run, nprocs=2, start_method="fork")
"""


def test_two_ranks_resume_to_the_same_weights(sources):
    import torch

    folder = chunks(2, 1, tokens=2000)  # 15 steps in an epoch
    shell(sys.executable, "-c", TRAINING, folder, GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0")
    unbroken, resumed, short = (
        torch.load(f"{name}.pt")[0]["module.weight"] for name in ("unbroken", "resumed", "short")
    )
    assert torch.equal(unbroken, resumed) and not torch.equal(unbroken, short)


@given(sources=st.lists(st.tuples(st.integers(1, 9), st.integers(0, 40)), min_size=1, max_size=4), seed=st.integers())
def test_every_stretch_of_the_order_has_the_weights(sources, seed):
    sizes, counts = zip(*sources, strict=True)
    chosen, numbers = mixture.order(sizes, counts, seed)
    for source, (size, count) in enumerate(sources):
        own = numbers[chosen == source]
        assert len(own) == count
        assert all(len(set(epoch)) == len(epoch) for epoch in np.split(own, range(size, count, size)))
        drift = np.cumsum(chosen == source) - np.arange(1, len(chosen) + 1) * count / max(len(chosen), 1)
        assert np.abs(drift).max(initial=0) <= len(sources)
