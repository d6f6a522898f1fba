"""The repositories' perplexity functions and other helpers, on a small Llama and a free text."""

import json
import random
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from stages import UserError, perplexity
from stages.compat import auto_round, awq, efficientqat, llm_pruner, optimum, quarot, smoothquant, svd_llm, wanda
from stages.util.libraries import has_slow_tokenizers
from tests.compat import plain_wanda
from tests.projects import FREE_TEXT, shell
from tests.tokens.slow_toys import write_llama

pytestmark = pytest.mark.filterwarnings("ignore::stages.messages.DataWarning")
PARAGRAPHS = [line.strip() for line in FREE_TEXT.read_text("utf-8").splitlines() if len(line) > 200]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("scripts")
    write_llama(root / "llama")
    rows = "".join(json.dumps({"text": text}) + "\n" for text in PARAGRAPHS)
    files = {f"wikitext-2-raw/wiki.{split}.raw": FREE_TEXT.read_text("utf-8") for split in ("train", "test")}
    for name, text in (files | {"redpajama/rows.jsonl": rows, "bookcorpus/a.txt": "\n".join(PARAGRAPHS)}).items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text, "utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LMSTAGES_DATA", str(root))
        yield root


@pytest.fixture(scope="module")
def tokenizer(root):
    return AutoTokenizer.from_pretrained(root / "llama", use_fast=False)


@pytest.fixture
def model(root):
    model = AutoModelForCausalLM.from_pretrained(root / "llama").eval()
    model.seqlen = 64
    return model


@pytest.mark.skipif(not has_slow_tokenizers(), reason="such scripts call a layer in a way that transformers 5 refuses")
def test_a_pruning_script_gives_the_same_with_only_its_import_changed(root, tmp_path):
    script = Path(__file__).with_name("prune_script.py").read_text()
    shutil.copyfile(plain_wanda.__file__, tmp_path / "data.py")
    (tmp_path / "before.py").write_text(script)
    (tmp_path / "after.py").write_text(script.replace("from data import", "from stages.compat.wanda import"))
    before, after = (shell(sys.executable, tmp_path / name, root / "llama") for name in ("before.py", "after.py"))
    assert after.stdout == before.stdout and len({line.split()[1] for line in after.stdout.splitlines()}) == 3
    assert "far slower" not in after.stderr


def test_every_perplexity_function_gives_the_plain_loop_s_figure(model, tokenizer, monkeypatch, capsys):
    monkeypatch.setattr(smoothquant, "EVALUATION_SEQLEN", 64)
    encoding = quarot.get_loaders("wikitext2", model=tokenizer, eval_mode=True)
    figures = [
        wanda.eval_ppl(None, model, tokenizer, "cpu"),
        quarot.evaluator(model, encoding, "cpu", SimpleNamespace(bsz=5)),
        efficientqat.test_ppl(model, tokenizer, ppl_seqlen=64)["wikitext2"],
        llm_pruner.PPLMetric(model, tokenizer, ["wikitext2"], 64, device="cpu")["wikitext2"],
        svd_llm.ppl_eval(model, tokenizer, ["wikitext2"], 64, device="cpu")["wikitext2"],
        smoothquant.Evaluator({"text": plain_wanda.rows("test")}, tokenizer, "cpu", None).evaluate(model).item(),
        perplexity(model, tokenizer).perplexity,
    ]
    assert figures == pytest.approx([plain_wanda.eval_ppl(None, model, tokenizer, "cpu")] * 7, rel=1e-5)
    assert str(figures[4]) in capsys.readouterr().out
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in model.modules())


def test_svd_llm_says_how_many_batches_it_leaves_out(model, tokenizer):
    calls = []

    def spoil_first(_, __, logits):
        calls.append(None)
        return logits * torch.nan if len(calls) == 1 else logits

    model.lm_head.register_forward_hook(spoil_first)
    with pytest.warns(UserWarning, match="leaves out 1 batches"):
        assert svd_llm.ppl_eval(model, tokenizer, ["wikitext2"], 64, 4, "cpu")["wikitext2"] > 1


@pytest.mark.parametrize("batch_size", [1, 3])
def test_svd_llm_s_batches_close_at_a_kept_draw(tokenizer, batch_size):
    text, rng, batches, batch = "\n\n".join(plain_wanda.rows("train")), random.Random(3), [], []
    for draw in range(41):
        ids = tokenizer(text[rng.randint(0, len(text) - 500 - 1) :][:5000]).input_ids
        if len(ids) >= 500:
            if batch and draw % batch_size == 0:
                batches, batch = [*batches, batch], []
            batch.append(ids[:500])
    found = svd_llm.get_calib_train_data("wikitext2", tokenizer, 40, 500, batch_size=batch_size)
    assert [each["input_ids"].tolist() for each in found] == batches and sum(map(len, batches)) < 40


def test_smoothquant_s_scales_are_the_largest_inputs_over_its_rows(root, model, tokenizer):
    path = root / "redpajama/rows.jsonl"
    rows = smoothquant.get_rows(tokenizer, path, 4, 50)
    assert all(row[0].tolist() in [tokenizer(text).input_ids[:50] for text in PARAGRAPHS] for row in rows)
    final = torch.cat([model.model(row)[0][0] for row in rows])
    assert torch.equal(smoothquant.get_act_scales(model, tokenizer, path, 4, 50)["lm_head"], final.abs().amax(0))


def test_efficientqat_shuffles_redpajama_before_it_splits(tokenizer):
    from datasets import Dataset

    texts, rng, expected = Dataset.from_dict({"text": PARAGRAPHS}).shuffle(seed=2)["text"], random.Random(2), []
    split = int(0.9 * len(texts))
    for first, last in [(0, split - 1)] * 5 + [(split, len(texts) - 1)] * 2:
        ids = tokenizer(texts[rng.randint(first, last)]).input_ids
        expected.append([ids[rng.randint(0, len(ids) - 17) :][:16]])
    train, validation = efficientqat.get_loaders("redpajama", tokenizer, 5, 2, 2, 16)
    assert [inputs.tolist() for inputs, _ in train + validation] == expected and len(validation) == 2


def test_llm_pruner_takes_a_line_of_bookcorpus_for_each_example(tokenizer):
    examples = llm_pruner.get_examples("bookcorpus", tokenizer, len(PARAGRAPHS), 40).tolist()
    lines = [str(tokenizer(text).input_ids) for text in PARAGRAPHS]
    assert sorted(next(n for n, line in enumerate(lines) if str(ids)[1:-1] in line) for ids in examples) == list(
        range(len(lines))
    )


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda tokenizer: wanda.get_loaders("ptb", tokenizer=tokenizer), "Use one of c4, wikitext2"),
        (lambda tokenizer: wanda.get_loaders("c4"), "pass the model's hub id"),
        (lambda tokenizer: optimum.get_dataset("ptb", tokenizer), "no dataset 'ptb'"),
        (lambda tokenizer: optimum.get_dataset("c4", tokenizer, split="test"), "choose from train"),
        (lambda tokenizer: awq.get_calib_dataset("c4", tokenizer), "recipe='awq'"),
        (lambda tokenizer: auto_round.get_dataloader(tokenizer, 8, "mbpp"), "recipe='auto_round'"),
        (lambda tokenizer: svd_llm.get_test_data("wikitext2", tokenizer, 10**6), "too few for one window"),
    ],
)
def test_a_call_that_the_original_could_not_serve_is_explained(tokenizer, call, cause):
    with pytest.raises(UserError, match=cause):
        call(tokenizer)
