"""Models behind vLLM's API, on a loopback server."""

import html
import json
import urllib.parse
from pathlib import Path

import pytest
import torch
from numpy.testing import assert_allclose
from transformers import AutoModelForCausalLM

import stages
from stages import UserError
from tests.models.plain import evaluate, own_nll
from tests.models.vllm_server import Server
from tests.projects import contents, perplexity_in, run_here, words_of, write_model
from tests.scoring.ggufs import write_llama

pytestmark = pytest.mark.filterwarnings("ignore:About the model")
KEY = "sk-very-secret"


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("stages.models.http_client.FIRST_WAIT", 0.01)
    with Server("llama") as running:
        yield running


@pytest.mark.parametrize("protocol", ["gptq", "sliding", "lm_eval", "lambada"])
def test_a_server_gives_the_checkpoint_s_metrics_but_no_kl_divergence(server, protocol):
    settings = {"reference": write_llama("other", seed=1), "protocol": protocol}
    served, local = evaluate(server.url, **settings), evaluate("llama", **settings)
    for name in {"perplexity", "perplexity_ratio", "top1_agreement", "accuracy"} & set(local.metrics):
        assert served.metrics[name] == pytest.approx(local.metrics[name], rel=1e-4)
    assert not [name for name in served.metrics if name.startswith("kl_")]
    assert "cannot give a KL divergence" in " ".join(served.notes)


def test_it_is_scored_on_every_call_and_its_result_is_kept(server):
    first = evaluate(server.url)
    assert_allclose(first.nll, own_nll(server.model), atol=1e-4)
    folder = run_here("evaluate", *words_of(first.command))
    assert perplexity_in(folder) == first.perplexity and folder == first.folder
    assert [(one.name, one.settings["engine"]) for one in stages.results()] == [("served", "vllm")]
    server.model = AutoModelForCausalLM.from_pretrained(write_llama("other", seed=1))
    second = evaluate(server.url)
    assert_allclose(second.nll, own_nll(server.model), atol=1e-4)
    assert second.weights != first.weights and len(stages.results(superseded=True)) == 2


@pytest.mark.parametrize("ending", ["/v1/", "", "/", "/v1/completions", "/v1/chat/completions", "/v1#served"])
def test_a_url_as_people_paste_it(server, ending):
    assert evaluate(server.url.removesuffix("/v1") + ending, limit=2).name == "served"


def test_one_of_several_models_must_be_named(server):
    server.cards.append({"id": "lora", "root": "adapters/lora", "parent": "served"})
    with pytest.raises(UserError, match="serves served, lora. Name one"):
        evaluate(server.url)
    assert evaluate(f"{server.url}#lora", limit=2).name == server.requests[-1]["model"] == "lora"


@pytest.mark.parametrize(("batch_size", "expected"), [(None, range(2, 9)), (1, [1])])
def test_several_requests_are_in_flight(server, batch_size, expected):
    server.delay = 0.02
    evaluate(server.url, batch_size=batch_size, limit=10)
    assert server.max_in_flight in expected


def test_retries_are_bounded(server):
    server.failures = [429, 0, 503]
    assert_allclose(evaluate(server.url).nll, own_nll(server.model), atol=1e-4)
    for status, tries in ((500, 5), (400, 1), (307, 1)):
        server.failures, server.requests = [status] * 100, []
        with pytest.raises(UserError, match=f"answered {status}: The engine is busy"):
            evaluate(server.url)
        assert len(server.requests) == tries


def test_a_silent_server_times_out(server, monkeypatch):
    monkeypatch.setattr("stages.models.served.TIMEOUT", 0.05)
    server.delay = 0.3
    with pytest.raises(UserError, match="did not answer within 0.05 seconds"):
        evaluate(server.url)


def lower_all(choice):
    for entries in choice["prompt_logprobs"][1:]:
        for entry in entries.values():
            entry["logprob"] -= 100


def rule_out_the_last(choice):
    choice["prompt_logprobs"][-1][str(choice["prompt_token_ids"][-1])]["logprob"] = -9999.0


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda choice: choice["prompt_token_ids"].insert(0, 1), "other ids than it was sent"),
        (lambda choice: choice["prompt_logprobs"].pop(), "other ids than it was sent"),
        (lambda choice: choice.update(prompt_logprobs=None), "gave no prompt_logprobs"),
        (lower_all, "not log-probabilities"),
        (rule_out_the_last, "not finite in window 0"),
    ],
)
def test_a_wrong_answer_is_refused(server, edit, message):
    server.edit = edit
    with pytest.raises(UserError, match=message):
        evaluate(server.url)
    assert not stages.results()


def test_refusals_come_before_the_reference_runs(server, monkeypatch):
    monkeypatch.setattr("stages.scoring.scorer.write_reference", None)
    with pytest.raises(UserError, match="at most 63. Set seqlen=63"):
        evaluate(server.url, reference="llama", seqlen=64)
    with pytest.raises(UserError, match="tokenizer does not match the model"):
        evaluate(server.url, reference=write_model(Path("stranger"), tokenizer_seed=5))
    with pytest.raises(UserError, match="cannot be the reference"):
        evaluate("llama", reference=server.url)
    server.sends_logits = True
    with pytest.raises(UserError, match="not log-probabilities"):
        evaluate(server.url, reference="llama")


def test_a_server_s_model_that_is_not_here_needs_a_tokenizer(server):
    server.cards[0]["root"] = "/models/elsewhere"
    with pytest.raises(UserError, match="Set `tokenizer`"):
        evaluate(server.url)
    assert evaluate(server.url, "llama", limit=2).tokens_scored == 62


def test_the_key_goes_only_to_the_server(server, tmp_path, monkeypatch, capsys):
    server.key = KEY
    with pytest.raises(UserError, match="401.*\nSet LMSTAGES_API_KEY"):
        evaluate(server.url)
    monkeypatch.setenv("LMSTAGES_API_KEY", "sk-wrong")
    with pytest.raises(UserError, match=r"Bearer \*\*\*"):
        evaluate(server.url)
    with pytest.raises(UserError, match="may hold no password") as refusal:
        evaluate(server.url.replace("//", f"//me:{KEY}@"))
    monkeypatch.setenv("LMSTAGES_API_KEY", f"{KEY}\n")
    with Server("llama") as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        run_here("report", f"model={server.url}", "dataset.path=corpus", "seqlen=32", "reference=llama", "-v")
    assert KEY not in "".join(capsys.readouterr()) + str(refusal.value)
    assert not [path for path, content in contents(tmp_path).items() if KEY.encode() in content]


def test_a_report_puts_a_server_beside_models_with_kl_divergence(server):
    with torch.no_grad():
        server.model.lm_head.weight.mul_(0.9)
    results = [evaluate(model, reference="llama") for model in (write_llama("other", seed=1), server.url)]
    frame = stages.table(results, ["perplexity", "kl_divergence", "top1_agreement"])["corpus"]
    assert frame.loc["served"].isna().tolist() == [False, True, False]
    assert "served ran on a vLLM server" in stages.write_report(results, "report").read_text()
    assert stages.compare(*results).kl_difference is None


def test_a_server_whose_weights_change_during_a_run_is_refused(server):
    other = AutoModelForCausalLM.from_pretrained(write_llama("other", seed=1))

    def swap(_):
        server.model = other if len(server.replies) > 5 else server.model

    server.edit = swap
    with pytest.raises(UserError, match="changed during the run"):
        evaluate(server.url)
    assert stages.results() == []


@pytest.mark.parametrize("escape", [json.dumps, repr, html.escape, urllib.parse.quote])
def test_a_key_that_the_server_echoes_in_any_escaping_is_masked(server, monkeypatch, escape):
    monkeypatch.setenv("LMSTAGES_API_KEY", "sk-very\"sec'ret")
    server.answer = lambda path, authorization, body: (401, {"detail": escape(authorization)})
    with pytest.raises(UserError) as refusal:
        evaluate(server.url)
    assert "***" in str(refusal.value) and "very" not in str(refusal.value)
