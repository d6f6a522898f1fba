"""Domains, `protocol=documents`, mixtures and `budget`."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from transformers import AutoModelForCausalLM, AutoTokenizer

import stages
from stages.windows.protocols import within_budget
from tests.projects import perplexity_in, prose, ran, run_here, words_of
from tests.scoring.tiny import tiny
from tests.tokens import toys

pytestmark = pytest.mark.usefixtures("work")


FILES = {
    "code/__init__.py": "def f(x):\n    return x + 1\n" * 3,
    "code/test_f.py": "assert f(1) == 2\n" * 4,
    "prose/a.txt": prose(70, 1),
    "prose/deep/b.txt": prose(25, 2),
    "prose/c.txt": "a",
}
ROWS = [{"text": prose(9 + 7 * n, n) + " é字", "meta": {"kind": "ab"[n % 3 == 0]}} for n in range(7)]


@pytest.fixture
def mixed():
    for name, text in FILES.items():
        Path("mixed", name).parent.mkdir(parents=True, exist_ok=True)
        Path("mixed", name).write_text(text)
    return {"path": "mixed", "domain": "folder", "eval_split": "all"}


@torch.no_grad()
def losses_in_windows(model, ids, seqlen):
    """For each token its loss, or NaN where a window starts."""
    losses = []
    for window in torch.tensor(ids).split(seqlen):
        logits = model(window[None]).logits[0, :-1]
        losses += [np.nan, *torch.nn.functional.cross_entropy(logits, window[1:], reduction="none").tolist()]
    return np.array(losses)


def test_a_folder_of_code_and_prose_is_scored_by_domain_in_one_pass(mixed, capsys):
    model, tokenizer = AutoModelForCausalLM.from_pretrained("llama"), AutoTokenizer.from_pretrained("llama")
    result = stages.perplexity("llama", dataset=mixed, seqlen=32, protocol="documents", reference=tiny(vocab_size=320))
    assert ran(capsys.readouterr().err).count("score") == 1 and list(result.domains) == ["code", "prose"]
    for domain, metrics in result.domains.items():
        texts = [text for name, text in FILES.items() if name.startswith(domain)]
        losses = np.concatenate([losses_in_windows(model, tokenizer(text).input_ids, 32) for text in texts])
        assert metrics["tokens_scored"] == np.isfinite(losses).sum()
        assert metrics["loss"] == pytest.approx(np.nanmean(losses), abs=1e-5)
        assert metrics["kl_divergence_low"] <= metrics["kl_divergence"] <= metrics["kl_divergence_high"]
    code, prose_ = result.domains.values()
    assert result.tokens_scored == code["tokens_scored"] + prose_["tokens_scored"]
    assert result.domain_mean["kl_divergence"] == pytest.approx((code["kl_divergence"] + prose_["kl_divergence"]) / 2)
    assert result.to_dict()["domains.code.bits_per_byte"] == code["bits_per_byte"]


@pytest.mark.parametrize("kind", ["gpt2", "neox", "llama_legacy", "wordpiece"])
def test_in_joined_text_a_token_belongs_to_the_row_in_which_it_ends(kind):
    tokenizer, text = toys.named(kind), "\n\n".join(row["text"] for row in ROWS)
    model = tiny(vocab_size=len(tokenizer))
    result = stages.perplexity(model, tokenizer, ROWS, 16, **{"dataset.domain": "meta.kind"})
    encoding = tokenizer(text, return_offsets_mapping=True)
    length = len(encoding.input_ids) // 16 * 16
    losses = losses_in_windows(model, encoding.input_ids[:length], 16)
    row_ends = np.cumsum([len(row["text"]) + 2 for row in ROWS])
    rows = np.searchsorted(row_ends, np.maximum.accumulate([end for _, end in encoding.offset_mapping[:length]]))
    kinds = np.array([ROWS[row]["meta"]["kind"] for row in rows])
    for domain in "ab":
        assert result.domains[domain]["tokens_scored"] == np.isfinite(losses[kinds == domain]).sum()
        assert result.domains[domain]["loss"] == pytest.approx(np.nanmean(losses[kinds == domain]), abs=1e-5)
    assert result.windows == length // 16 == len((result.folder / "windows.csv").read_text().splitlines()) - 1


@pytest.mark.parametrize("protocol", ["gptq", "sliding", "lm_eval", "glm", "lambada"])
def test_asking_for_domains_loads_no_model_and_changes_no_figure(protocol, capsys):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    plain = stages.perplexity("llama", dataset={"path": "rows.jsonl"}, seqlen=16, protocol=protocol)
    capsys.readouterr()
    result = stages.perplexity(
        "llama", dataset={"path": "rows.jsonl", "domain": "meta.kind"}, seqlen=16, protocol=protocol
    )
    assert "score" not in ran(capsys.readouterr().err) and plain.domains == {}
    assert result.metrics == pytest.approx(plain.metrics)
    assert {"perplexity", "word_perplexity", *plain.metrics.keys() & {"accuracy", "adjusted_perplexity"}} <= set(
        result.domains["a"]
    )


def test_a_mixture_s_domains_are_its_sources(mixed):
    Path("it's, a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    sources = [{"path": "corpus"}, {"path": "it's, a.jsonl", "weight": 9}]
    result = stages.perplexity("llama", dataset={"name": "mixture", "sources": sources}, seqlen=16)
    assert list(result.domains) == ["corpus", "it's, a.jsonl"]
    for source in sources:
        alone = stages.perplexity("llama", dataset={"path": source["path"]}, seqlen=16)
        for metric in ("perplexity", "perplexity_low", "bits_per_byte", "tokens_scored"):
            assert result.domains[source["path"]][metric] == pytest.approx(alone.metrics[metric])
    assert perplexity_in(run_here("evaluate", *words_of(result.command))) == result.perplexity


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ({"path": "rows.jsonl", "domain": "kind"}, "No row has a field 'kind'"),
        ({"path": "corpus", "domain": "kind"}, "plain text"),
    ],
)
def test_a_domain_that_the_rows_lack_is_refused(dataset, message):
    Path("rows.jsonl").write_text(json.dumps(ROWS[0]))
    with pytest.raises(stages.UserError, match=message):
        stages.perplexity("llama", dataset=dataset)


def test_a_budget_spreads_over_the_whole_text_at_any_length():
    Path("long.txt").write_text(prose(4000))
    whole = stages.perplexity("llama", dataset={"path": "long.txt"}, seqlen=16)
    for seqlen in (16, 64):
        result = stages.perplexity("llama", dataset={"path": "long.txt"}, seqlen=seqlen, budget=1000)
        starts = np.load(result.folder / "plan.npy")[0]
        assert abs(result.tokens_scored - 1000) <= seqlen and not result.head_only
        assert np.histogram(starts, 4, (0, 16 * whole.windows))[0].min() >= len(starts) // 4 - 1
    everything = stages.perplexity("llama", dataset={"path": "long.txt"}, seqlen=16, budget=10**9)
    assert_allclose(everything.nll, whole.nll)


def test_a_budget_is_even_over_domains_and_a_small_one_leaves_its_rest():
    tokens = np.random.default_rng(0).integers(1, 100, 3003)
    domain = np.repeat([0, 1, 2], [2500, 3, 500])
    chosen = within_budget(tokens, domain, 9000)
    spent = np.bincount(domain[chosen], tokens[chosen])
    assert len(set(chosen)) == len(chosen) and spent[1] == tokens[domain == 1].sum()
    assert spent.sum() == pytest.approx(9000, rel=0.03) and spent[0] == pytest.approx(spent[2], rel=0.05)
    assert len(within_budget(tokens, domain, 1)) == 3
