"""A model's own replies: how they are sampled, stored, scored and calibrated on."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import stages
from stages import UserError
from stages.models.pytorch import sampling
from stages.scoring.draw import draw_tokens
from stages.scoring.metrics import summarize
from stages.scoring.scorer import sample_replies, write_reference
from stages.scoring.session import Sampling
from stages.util.executor import Executor
from stages.util.ragged import Ragged
from stages.windows.plan import Plan
from tests.models.vllm_server import Server
from tests.projects import command, edit_json, perplexity_in, prose, ran, run_here, shell, words_of
from tests.scoring.ggufs import convert, write_llama
from tests.scoring.tiny import FAMILIES, as_model, job, run, tiny
from tests.tensors.damage import damaged

pytestmark = [pytest.mark.usefixtures("work"), pytest.mark.filterwarnings("ignore::stages.messages.DataWarning")]
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<e>{% endfor %}{{ 'a:' if add_generation_prompt }}"
PROMPTS = [prose(2 + seed % 4, seed) for seed in range(12)]


def write_rows(rows, path="prompts.jsonl"):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"path": path}


def chat_model(folder, seed=0):
    edit_json(f"{write_llama(folder, seed)}/tokenizer_config.json", chat_template=TEMPLATE)
    return folder


@pytest.fixture(autouse=True)
def prompts(work):
    chat_model("llama")
    write_rows({"prompt": prompt} for prompt in PROMPTS)


def on_replies(model="llama", **settings):
    usual = {"dataset": {"path": "prompts.jsonl"}, "replies": "sampled", "reply_tokens": 8}
    return stages.perplexity(model, **usual | settings)


def sampled(model, prompts, tokens=6, stop_ids=(), seed=0, executor=None, **settings):
    ids = Ragged.of(prompts)
    its_job = job(ids, Plan.of(ids.offsets[:-1], ids.lengths), sampling=Sampling(seed, tokens, stop_ids), **settings)
    return [reply.tolist() for reply in sample_replies(as_model(model), its_job, executor or Executor())[0]]


UNEVEN = [np.random.default_rng(size).integers(3, 300, size) for size in (5, 12, 2, 9, 20)]


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "mamba"])
def test_batches_and_the_kv_cache_give_the_replies_of_a_plain_loop(family):
    model, stop_ids, expected = tiny(family), (2, *range(3, 40)), []
    for number, prompt in enumerate(UNEVEN):
        generators, ids = Sampling(0, 6, ()).generators([prompt], np.array([number])), prompt.tolist()
        while len(ids) == len(prompt) or (ids[-1] not in stop_ids and len(ids) < len(prompt) + 6):
            ids += draw_tokens(model(torch.tensor([ids])).logits[:, -1].detach(), generators)
        expected.append(ids[len(prompt) :])
    assert (
        sampled(model, UNEVEN, stop_ids=stop_ids) == sampled(model, UNEVEN, stop_ids=stop_ids, batch_size=2) == expected
    )
    assert sampled(model, UNEVEN, stop_ids=stop_ids, seed=1) != expected


def test_tokens_follow_the_whole_distribution_whatever_the_generation_config_says():
    model = tiny()
    vars(model.generation_config).update(top_k=1, temperature=0.1, repetition_penalty=5.0, suppress_tokens=[5])
    counts = np.bincount(np.ravel(sampled(model, [UNEVEN[2]] * 6000, tokens=1)), minlength=300)
    expected = 6000 * model(torch.tensor(UNEVEN[2][None])).logits[0, -1].softmax(0).detach().numpy()
    assert 220 < ((counts - expected) ** 2 / expected).sum() < 390  # chi-square, with 299 degrees of freedom


def test_a_killed_run_resumes(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("stages.models.pytorch.session.CPU_SAMPLED_TOKENS", 30)
    expected, calls, sample_batch = sampled(tiny(), UNEVEN), [], sampling.sample_batch

    def dying(*arguments):
        calls.append(arguments)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return sample_batch(*arguments)

    monkeypatch.setattr(sampling, "sample_batch", dying)
    with pytest.raises(KeyboardInterrupt):
        sampled(tiny(), UNEVEN, executor=Executor(checkpoints=tmp_path))
    assert sampled(tiny(), UNEVEN, executor=Executor(checkpoints=tmp_path)) == expected
    assert "Resuming: 2 of" in capsys.readouterr().err


def test_every_model_scores_the_very_ids_that_the_reference_sampled_once(capsys):
    convert("llama", "a.gguf", "Q8_0")
    results = [on_replies(model, reference="llama") for model in (chat_model("other", 1), "a.gguf")]
    results += [on_replies("other", reference="llama", force=True), on_replies(), on_replies(seqlen=60)]
    assert ran(capsys.readouterr().err).count("replies@eval") == 1
    folder = stages.build(
        "replies", model="llama", dataset={"path": "prompts.jsonl"}, replies="sampled", reply_tokens=8, role="eval"
    )
    for result in results:
        assert result.array("targets").tolist() == Ragged.open(folder / "data").values.tolist()
    assert (results[0].conversations, results[0].settings["protocol"]) == (12, "chat")
    assert "kl_estimate" not in results[-1].metrics
    assert on_replies("other").settings["text"] != results[0].settings["text"] != on_replies(seed=1).settings["text"]


def test_a_reply_follows_the_last_prompt_in_any_layout():
    tokenizer, turns = AutoTokenizer.from_pretrained("llama"), [{"role": "user", "content": PROMPTS[0]}]
    answer = {"role": "assistant", "content": "unused"}
    rows = [
        {"messages": turns},
        {"messages": [*turns, answer]},
        {"prompt": turns},
        {"prompt": PROMPTS[0], "completion": "unused"},
    ]
    rows += [{name: PROMPTS[0]} for name in ("prompt", "instruction", "question", "text")]
    assert len({on_replies(dataset=write_rows([row])).scored_digest for row in rows}) == 1
    dataset = write_rows([{"messages": [*turns, answer, *turns, answer]}])
    data = (
        stages.build("chunk", model="llama", dataset=dataset, replies="sampled", reply_tokens=3, role="eval") / "data"
    )
    prompt = tokenizer(f"u:{PROMPTS[0]}<e>a:unused<e>u:{PROMPTS[0]}<e>a:").input_ids
    assert Ragged.open(data).values[:-3].tolist() == prompt and Plan.open(data / "plan.npy").scored.tolist() == [3]


def test_limit_answers_only_the_first_prompts_and_domains_are_kept():
    dataset = write_rows({"prompt": prompt, "kind": "ab"[index % 2]} for index, prompt in enumerate(PROMPTS))
    whole, head = on_replies(dataset=dataset | {"domain": "kind"}), on_replies(limit=3)
    assert head.array("targets").tolist() == whole.array("targets")[: head.tokens_scored].tolist() and head.head_only
    assert [metrics["windows"] for metrics in whole.domains.values()] == [6, 6]


def test_a_server_gets_an_estimate_of_kl_only_on_sampled_replies():
    local = on_replies(chat_model("other", 1), reference="llama", seqlen=60, seed=3)
    with Server("other") as server:
        served = on_replies(server.url, reference="llama", seqlen=60, seed=3)
        given = stages.perplexity(server.url, dataset={"path": "corpus"}, reference="llama", seqlen=32)
    assert served.kl_estimate == pytest.approx(np.mean(local.nll - local.array("reference_nll")), rel=1e-4)
    assert served.kl_estimate_low < local.kl_divergence < served.kl_estimate_high
    assert "kl_estimate" not in given.metrics and ("prompts.jsonl", "kl_estimate") in stages.table([local, served])
    assert perplexity_in(run_here("evaluate", *words_of(local.command))) == local.perplexity


@pytest.mark.parametrize("bits", [8, 4, 3])
def test_the_estimate_s_interval_holds_the_exact_kl_divergence_in_about_95_percent_of_trials(bits, tmp_path):
    """Each of 400 trials has 16 replies of its own. The exact KL divergence is that of all the trials together."""
    reference, prompts = tiny(intermediate_size=64), UNEVEN[:4] * 1600
    replies = sampled(reference, prompts, tokens=8)
    ids = Ragged.of(map(np.append, prompts, replies))
    plan = Plan.of(ids.offsets[:-1], ids.lengths, list(map(len, prompts)))
    write_reference(as_model(reference), job(ids, plan), Executor(), tmp_path)
    arrays = run(damaged(tiny(intermediate_size=64), bits=bits), ids, plan, reference=tmp_path).arrays
    ends, held = np.cumsum(plan.scored)[15::16][:-1], []
    for trial, values in enumerate(zip(*(np.split(array, ends) for array in arrays.values()), strict=True)):
        windows = plan[16 * trial : 16 * trial + 16]
        found = summarize(dict(zip(arrays, values, strict=True)), windows, np.ones((16, 2)), is_sampled=True)
        held.append(found["kl_estimate_low"] <= arrays["kl"].mean() <= found["kl_estimate_high"])
    print(f"coverage at {bits} bits: {np.mean(held):.1%}")
    assert 0.92 <= np.mean(held) <= 0.98


def test_calibration_never_shares_a_prompt_with_evaluation():
    write_rows(({"prompt": prompt} for prompt in PROMPTS[:8]), "chats/train.jsonl")
    write_rows(({"prompt": f" {prompt.upper()}"} for prompt in PROMPTS[6:]), "chats/test.jsonl")
    settings = {"replies": "sampled", "reply_tokens": 8, "model": "llama"}

    def prompts_in(dataset, **more):
        ids = Ragged.open(stages.build("chunk", dataset=dataset, role="train", **settings | more) / "data")
        return [AutoTokenizer.from_pretrained("llama").decode(row)[2:].partition("<e>")[0] for row in ids]

    assert prompts_in({"path": "chats"}) == PROMPTS[:6]
    assert prompts_in({"path": "prompts.jsonl"}, eval_dataset={"path": "chats/train.jsonl"}) == PROMPTS[8:]
    assert prompts_in({"path": "prompts.jsonl"}, eval_dataset="wikitext2") == PROMPTS
    assert len(prompts_in({"path": "prompts.jsonl", "eval_split": "validation", "validation_share": 0.25})) == 9
    with pytest.raises(UserError, match="calibration may not share any"):
        prompts_in({"path": "prompts.jsonl"})


def test_draws_and_an_imatrix_s_text_come_from_the_same_replies(capsys):
    words = ["dataset.path=prompts.jsonl", "eval_dataset=wikitext2", "replies=sampled", "reply_tokens=8", "seqlen=16"]
    run_here("sample", *words, "model=llama", "nsamples=4", "seed=0,1")
    run_here("export", "text", "imatrix.txt", *words, f"model={chat_model('other', 1)}", "reference=llama")
    assert ran(capsys.readouterr().err).count("replies@train") == 1 and "<e>a:" in Path("imatrix.txt").read_text()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reference": lambda ids: ids}, "cannot sample replies"),
        ({"max_memory": "250kB"}, "Raise max_memory"),
        ({"protocol": "gptq"}, "needs protocol=chat"),
        ({"bos": "none"}, "Leave bos out"),
        ({"dataset": "wikitext2"}, "would ignore replies"),
        ({"replies": "given"}, "would ignore reply_tokens"),
        ({"replies": "given", "reply_tokens": 512}, "set replies=sampled"),
        ({"dataset": [[5, 6, 7]]}, "the rows are ids"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(UserError, match=message):
        on_replies(**settings)


def test_a_model_is_refused_before_its_reference_samples(monkeypatch):
    edit_json(f"{chat_model('broken')}/config.json", num_hidden_layers=3)
    monkeypatch.setattr("stages.scoring.scorer.sample_replies", None)
    with pytest.raises(UserError, match="lacks 9 of the weights"):
        on_replies("broken", reference="llama")
    with Server("llama") as server, pytest.raises(UserError, match="cannot sample replies"):
        on_replies(server.url)


def test_a_model_in_memory_samples_what_its_folder_does_and_is_left_as_it_was():
    model = AutoModelForCausalLM.from_pretrained("llama").train()
    assert on_replies(model).scored_digest == on_replies().scored_digest and model.training


def test_a_project_s_dvc_yaml_needs_no_new_stage():
    command("init", ".")
    params = {"model": "llama", "dataset.path": "prompts.jsonl", "replies": "sampled", "reply_tokens": 8, "seqlen": 32}
    params |= {"dataset.eval_split": "validation", "dataset.validation_share": 0.5, "nsamples": 2}
    Path("params.yaml").write_text(json.dumps(params))
    shell("dvc", "repro")
    assert "stages.replies" not in Path("dvc.yaml").read_text()
    assert json.loads(Path("out/evaluate/metrics.json").read_text())["conversations"] == 6


@pytest.mark.newest
def test_under_long_rope_each_reply_is_the_one_that_its_prompt_gets_alone():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [5.0] * 4}
    sizes = {"original_max_position_embeddings": 11, "rope_scaling": rope, "rope_theta": 10.0}
    model, expected = tiny("phi3", **FAMILIES["llama"], **sizes), []
    for number, prompt in enumerate(UNEVEN):  # some stay below the boundary, one crosses it and some start above
        generators, ids = Sampling(0, 6, ()).generators([prompt], np.array([number])), prompt.tolist()
        while len(ids) == len(prompt) or (ids[-1] != 2 and len(ids) < len(prompt) + 6):
            ids += draw_tokens(model(torch.tensor([ids]), use_cache=False).logits[:, -1].detach(), generators)
        expected.append(ids[len(prompt) :])
    assert sampled(model, UNEVEN) == sampled(model, UNEVEN, batch_size=1) == expected


def replies_of(model, **settings):
    usual = {"dataset.path": "prompts.jsonl", "replies": "sampled", "reply_tokens": 8, "role": "eval"}
    replies = Ragged.open(stages.build("replies", model=model, **usual | settings) / "data")
    return [replies[index].tolist() for index in range(len(replies))]


def test_an_eos_id_that_is_added_to_the_generation_config_ends_the_replies():
    first = replies_of("llama")[0]
    edit_json("llama/generation_config.json", eos_token_id=[2, first[2]])
    assert replies_of("llama")[0] == first[:3]


@pytest.mark.newest
def test_a_reply_of_a_gguf_file_ends_at_its_end_of_turn():
    first = replies_of("llama")[0]
    convert("llama", "turns.gguf", settings={"eot_token_id": first[2]})
    assert replies_of("turns.gguf", tokenizer="llama", engine="transformers")[0] == first[:3]


def test_prompts_on_lines_are_not_taken_for_one_and_mt_bench_s_are_read():
    expected = on_replies().scored_digest
    Path("prompts.txt").write_text("\n".join(PROMPTS) + "\n")
    with pytest.raises(UserError, match="dataset.lines=true"):
        on_replies(dataset={"path": "prompts.txt"})
    assert on_replies(dataset={"path": "prompts.txt", "lines": True}).scored_digest == expected
    for field in ("turns", "prompt"):
        rows = write_rows(({"category": "a", field: [one, "And then?"]} for one in PROMPTS), f"{field}.jsonl")
        result = on_replies(dataset=rows)
        assert result.scored_digest == expected and "only the first is a prompt" in " ".join(result.notes)
