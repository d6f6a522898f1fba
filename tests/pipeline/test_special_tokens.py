"""BOS and EOS are there once, `bos` governs calibration, and masked ids are not scored."""

import json
import resource
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from tokenizers import processors

import stages
from stages.export.training import ChunkDataset
from stages.util.ragged import Ragged
from tests.projects import prose, run_here
from tests.scoring.tiny import tiny
from tests.tokens import toys

pytestmark = [pytest.mark.usefixtures("work"), pytest.mark.filterwarnings("ignore::stages.messages.DataWarning")]
BOS, EOS = 1, 2
TEXTS = [prose(30, seed) for seed in range(6)]


@cache
def adding(template):
    backend = toys.sentencepiece(legacy=True)
    backend.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", BOS), ("</s>", EOS)])
    return toys.wrap(backend)


def documents(rows, tokenizer, stage="tokenize", **settings):
    folder = stages.build(
        stage, dataset=rows, model=tokenizer, role="train", **{"dataset.documents": "rows"} | settings
    )
    return [ids.tolist() for ids in Ragged.open(folder / "data")]


def test_a_text_s_own_bos_and_eos_are_not_added_again_except_under_a_recipe():
    tokenizer, rendered = adding("<s> $A </s>"), [f"<s>{TEXTS[0]}</s>", TEXTS[1], f"<s>{TEXTS[2]}", ""]
    once = tokenizer([*TEXTS[:3], ""]).input_ids
    assert documents(rendered, tokenizer) == documents(rendered, tokenizer, "chunk", eos_between=True) == once
    assert documents(rendered, tokenizer, as_originals=True) == tokenizer(rendered).input_ids
    rows = {"dataset.sampler": "first_rows", "slow_tokenizer": False}
    drawn = stages.calibration(rendered[:3], tokenizer, 3, 500, **rows | {"dataset.defer": True})
    assert sorted(ids.tolist() for ids in drawn) == sorted(once[:3])
    assert stages.calibration(rendered[:1], tokenizer, 1, 500, recipe="gptq", **rows)[0][:2].tolist() == [BOS, BOS]


@pytest.mark.parametrize("bos", ["tokenizer", "none", "document", "window"])
def test_a_rendered_text_is_scored_as_the_clean_one_is(bos):
    tokenizer = adding("<s> $A")
    model = tiny(vocab_size=len(tokenizer), bos_token_id=BOS)
    clean, rendered = (
        stages.perplexity(model, tokenizer, [start + text for text in TEXTS], 16, protocol="documents", bos=bos)
        for start in ("", "<s>")
    )
    assert rendered.nll.tolist() == clean.nll.tolist()


def test_the_preview_shows_special_tokens(capsys):
    adding("<s> $A").save_pretrained("llama")
    run_here("sample", "model=llama", "dataset.path=corpus", "dataset.sampler=first_rows", "nsamples=1")
    assert "The first sample starts: <s>" in capsys.readouterr().err


@pytest.mark.parametrize("template", ["$A", "<s> $A"])
@pytest.mark.parametrize("sampler", ["stream", "chunks", "documents", "shuffled_rows", "document_heads", "characters"])
def test_bos_governs_calibration(sampler, template):
    def drawn(bos, **more):
        rows = stages.calibration(TEXTS, adding(template), 4, 12, bos=bos, **{"dataset.sampler": sampler} | more)
        return [row.tolist() for row in rows]

    none, window = drawn("none"), drawn("window")
    assert all(BOS not in row for row in none)
    assert all(row[0] == BOS and BOS not in row[1:] and len(row) == 12 for row in window)
    assert sampler == "chunks" or window == [[BOS, *row[:-1]] for row in none]
    if sampler in ("shuffled_rows", "document_heads"):
        assert drawn("document") == window
    for bos in ("none", "document", "window") if sampler in ("documents", "shuffled_rows") else ():
        assert drawn(bos, **{"dataset.defer": True}) == drawn(bos)


@pytest.mark.parametrize("protocol", ["documents", "chat"])
@pytest.mark.parametrize("form", ["labels", "shifted labels", "completion_mask", "attention_mask"])
def test_masked_ids_and_padding_are_not_scored(form, protocol):
    ids, model = [5, 6, 7, 8, 9, 10, 11, 0, 0, 0], tiny(vocab_size=320)
    labels = [-100, -100, 7, 8, -100, 10, 11, -100, -100, -100]
    row = {
        "labels": {"labels": labels},
        "shifted labels": {"labels": [*labels[1:], -100]},
        "completion_mask": {"completion_mask": [int(label > 0) for label in labels]},
        "attention_mask": {"labels": labels, "attention_mask": [1] * 7 + [0] * 3},
    }[form] | {"input_ids": ids}
    Path("ids.jsonl").write_text(json.dumps(row))
    result = stages.perplexity(model, "llama", Path("ids.jsonl"), protocol=protocol)
    assert result.tokens_scored == 4
    assert_allclose(result.loss, model(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item(), atol=1e-5)
    chunks = ChunkDataset(stages.build("chunk", dataset=[row], model="llama", role="train", seqlen=7))
    assert len(chunks) == 1 and chunks[0]["labels"].tolist() == labels[:7]


def test_a_draw_that_does_not_fit_in_memory_is_refused(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(stages.UserError, match="about 5.10 GB of memory"):
        patch.setattr("stages.pipeline.sample.available_memory", lambda: 2_400_000_000)
        stages.calibration(Path("corpus"), "llama", 1_000_000, 512)
    used, limits = int(Path("/proc/self/statm").read_text().split()[0]) * 4096, resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + 2**31, limits[1]))
    try:
        with pytest.raises(stages.UserError, match="more than is free"):
            stages.calibration(Path("corpus"), "llama", 1_000_000, 512)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert np.load(stages.build("sample", dataset=Path("corpus"), model="llama") / "input_ids.npy").any()
