"""The built-in prompts: what they hold, and how they are answered, alone and in a mixture."""

import hashlib
import json
import re
from collections import Counter

import numpy as np
import pytest

import stages
from stages import UserError
from stages.corpus.sources import PROMPTS
from tests.pipeline.test_sampled_replies import TEMPLATE, write_rows
from tests.projects import edit_json, prose, run_here
from tests.scoring.ggufs import write_llama

pytestmark = [pytest.mark.usefixtures("work"), pytest.mark.filterwarnings("ignore::stages.messages.DataWarning")]
DOMAINS = ["code", "conversation", "documents", "knowledge", "languages", "mathematics", "tools", "turns"]
SHORT = {"model": "chat", "reply_tokens": 2}


def rows(split):
    return [json.loads(line) for line in (PROMPTS / f"{split}.jsonl").read_text("utf-8").splitlines()]


def chat_model(template=TEMPLATE):
    edit_json(f"{write_llama('chat', max_position_embeddings=8192)}/tokenizer_config.json", chat_template=template)


def test_version_1_never_changes():
    digests = [
        hashlib.sha256((PROMPTS / f"{split}.jsonl").read_bytes()).hexdigest()[:16] for split in ("train", "test")
    ]
    assert digests == ["8984974371d37d59", "93f6ae64d59e5d12"]


def test_the_halves_share_no_question_no_tool_and_no_run_of_words():
    def pieces(split):
        texts = [message["content"] for row in rows(split) for message in row["messages"] if message["content"]]
        words = [re.findall(r"\w+", text.casefold()) for text in texts]
        runs = {tuple(some[start : start + 8]) for some in words for start in range(len(some) - 7)}
        tools = {tool["function"]["name"] for row in rows(split) for tool in row.get("tools", [])}
        return runs | tools | {row["messages"][-1]["content"].casefold() for row in rows(split)}

    assert len(pieces("train")) > 3000 and not pieces("train") & pieces("test")


@pytest.mark.parametrize("split", ["train", "test"])
def test_any_first_rows_take_all_kinds_evenly(split):
    domains = [row["domain"] for row in rows(split)]
    assert len(domains) == 200 and all(sorted(domains[start : start + 8]) == DOMAINS for start in range(0, 200, 8))


def test_each_kind_is_a_domain_and_tools_are_left_out_for_a_template_without_them():
    chat_model()
    result = stages.perplexity(dataset="prompts", limit=14, **SHORT)
    assert {name: one["windows"] for name, one in result.domains.items()} == dict.fromkeys(set(DOMAINS) - {"tools"}, 2)
    assert result.notes == ["The chat template does not take tools, so the 25 prompts with tools are left out."]
    assert (result.settings["replies"], result.settings["protocol"]) == ("sampled", "chat")
    chat_model("{{ tools | tojson if tools }}" + TEMPLATE.replace("m.content", "m.content ~ m.get('tool_calls', '')"))
    result = stages.perplexity(dataset="prompts", limit=8, **SHORT)
    assert sorted(result.domains) == DOMAINS and not result.notes


def test_given_replies_are_refused():
    with pytest.raises(UserError, match="come without replies"):
        stages.perplexity("llama", dataset="prompts", replies="given")


def test_a_mixture_answers_its_prompts_and_keeps_its_plain_text():
    chat_model()
    asked = write_rows({"prompt": prose(3, seed)} for seed in range(6))["path"]
    own = {"dataset": {"path": asked}, "replies": "sampled", "reply_tokens": 6}
    sources = [{"path": asked, "replies": "sampled"}, {"path": "corpus"}]
    mixed = stages.perplexity("chat", dataset={"name": "mixture", "sources": sources}, reply_tokens=6, seqlen=64)
    alone = stages.perplexity("chat", seqlen=64, **own)
    assert mixed.settings["scored"] == {asked: "replies", "corpus": "text"} and "kl_estimate" not in mixed.metrics
    assert mixed.array("targets")[: alone.tokens_scored].tolist() == alone.array("targets").tolist()
    assert mixed.domains[asked]["loss"] == pytest.approx(alone.loss, rel=1e-5)

    sources = [{"name": "prompts", "train_rows": 3}, {"path": "corpus"}]
    folder = stages.build("sample", dataset={"name": "mixture", "sources": sources}, nsamples=4, seqlen=512, **SHORT)
    assert Counter(np.load(folder / "lengths.npy") == 512) == {True: 2, False: 2}


def test_a_chat_model_on_raw_text_alone_is_pointed_to_the_prompts(capsys):
    chat_model()
    write_rows([{"messages": [{"role": "user", "content": "a b"}, {"role": "assistant", "content": prose(40)}]}])

    def is_pointed(model, paths):
        run_here("evaluate", model, f"dataset.path={paths}", "seqlen=32", "limit=1")
        return "Try dataset=prompts" in capsys.readouterr().err

    assert is_pointed("chat", "corpus")
    assert not is_pointed("llama", "corpus") and not is_pointed("chat", "corpus,prompts.jsonl")
