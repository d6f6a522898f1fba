import json
import pickle

import numpy as np
import pytest
from torch.utils.data import DataLoader, DistributedSampler

from stages.export.training import ChunkDataset, Steps
from stages.messages import UserError
from stages.util.ragged import RaggedWriter
from stages.windows.plan import Plan
from tests.windows import plain


@pytest.fixture(scope="module")
def dataset(build):
    return ChunkDataset(build("chunk", chunker="documents", seqlen=16, stride=12, pad_id=9))


def test_items_are_padded_and_labelled(dataset, gpt2, texts):
    expected = [
        {
            "input_ids": ids + [9] * (16 - len(ids)),
            "attention_mask": [1] * len(ids) + [0] * (16 - len(ids)),
            "labels": labels + [-100] * (16 - len(ids)),
        }
        for ids, labels in plain.per_document(gpt2(texts).input_ids, 16, 12)
    ]
    assert [{name: column.tolist() for name, column in item.items()} for item in dataset] == expected


def test_a_prefix_and_large_ids(tmp_path):
    with RaggedWriter(tmp_path / "data", np.uint32) as writer:
        writer.write(np.array([70_000, 2**32 - 1, 5]), [3])
    Plan.of([0, 2], [2, 1], score_from=[0, 0], prefix=[1, -1]).save(tmp_path / "data/plan.npy")
    (tmp_path / "manifest.json").write_text(json.dumps({"stage": "chunk", "counts": {"seqlen": 2, "pad_id": 0}}))
    assert [item["labels"].tolist() for item in ChunkDataset(tmp_path)] == [[-100, 70_000, 2**32 - 1], [5, -100, -100]]


def test_text8_rows_are_padded_to_one_more(build, tmp_path):
    (tmp_path / "a.txt").write_text("ab zc")
    dataset = {"name": "files", "path": str(tmp_path / "a.txt"), "encoding": "text8"}
    chunks = ChunkDataset(build("chunk", dataset=dataset, chunker="documents", seqlen=4, pad_to=5))
    assert [item["input_ids"].tolist() for item in chunks] == [[0, 1, 26, 25, 26], [2, 26, 26, 26, 26]]


def test_workers_get_a_path_and_give_the_same_batches(dataset):
    assert len(pickle.dumps(dataset)) < 500
    alone, shared = (
        [batch["input_ids"].tolist() for batch in DataLoader(pickle.loads(pickle.dumps(dataset)), 8, num_workers=count)]
        for count in (0, 2)
    )
    assert alone == shared


def test_a_resumed_run_sees_what_an_unbroken_one_does(dataset):
    seen = []
    for rank in (0, 1):
        sampler, unbroken = DistributedSampler(dataset, 2, rank, seed=5, drop_last=True), []
        for epoch in range(3):
            sampler.set_epoch(epoch)
            unbroken += list(DataLoader(dataset, 8, sampler=sampler, drop_last=True).batch_sampler)
        per_epoch, stop = len(unbroken) // 3, len(unbroken) - 1
        for start in range(stop + 1):
            steps = Steps(sampler, 8, start=start, stop=stop)
            assert (list(steps), len(steps)) == (unbroken[start:stop], stop - start)
        (batch,) = DataLoader(dataset, batch_sampler=Steps(sampler, 8, start=9, stop=10))
        assert batch["labels"].tolist() == [dataset[index]["labels"].tolist() for index in unbroken[9]]
        seen += sum(unbroken[:per_epoch], [])
    assert len(seen) == len(set(seen))


def test_mistakes_are_named(build, dataset, tmp_path):
    with pytest.raises(UserError, match="dataset.defer=false"):
        ChunkDataset(build("chunk", **{"dataset.defer": True, "dataset.sampler": "documents"}))
    with pytest.raises(UserError, match="chunk stage"):
        ChunkDataset(tmp_path)
    with pytest.raises(UserError, match="batch_size=999"):
        Steps(DistributedSampler(dataset, 1, 0), 999, stop=1)
    with pytest.raises(UserError, match="start=2"):
        Steps(DistributedSampler(dataset, 1, 0), 1, start=2, stop=1)
