"""A reply is scored and calibrated on as a reasoning model would have produced it."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import stages
from stages.messages import DataWarning
from stages.tokens.chat import ChatTemplate
from stages.tokens.rendering import Renderer
from tests.projects import prose, run_here
from tests.tokens.templates import REASONING_TEMPLATES, TEMPLATES
from tests.tokens.test_replies import CALL, subjects, turns

pytestmark = [pytest.mark.usefixtures("work"), pytest.mark.filterwarnings("ignore::stages.messages.DataWarning")]

PLAIN = turns("Q1", "A1", "Q2", "A2")
INLINE = turns("Q1", "<think>\nR1\n</think>\n\nA1", "Q2", "<think>\nR2\n</think>\n\nA2")
FIELDS = [one | {"reasoning_content": f"R{one['content'][1]}"} if one["role"] == "assistant" else one for one in PLAIN]
# The first reply's document without and with reasoning, and the last reply's with it. « and » mark the replies.
EXPECTED = {
    "opens a block and drops it": [
        "[INST]Q1<|turn|><think>\n«</think>\n\nA1<|end|>»",
        "[INST]Q1<|turn|><think>\n«R1\n</think>\n\nA1<|end|>»",
        "[INST]Q1<|turn|>A1<|end|>[INST]Q2<|turn|><think>\n«R2\n</think>\n\nA2<|end|>»",
    ],
    "closes the block unless thinking": [
        "[INST]Q1<|turn|><think></think>«A1<|end|>»",
        "[INST]Q1<|turn|><think>«R1\n</think>\n\nA1<|end|>»",
        "[INST]Q1<|turn|>A1<|end|>[INST]Q2<|turn|><think>«R2\n</think>\n\nA2<|end|>»",
    ],
    "keeps the last reasoning": [
        "[INST]Q1<|turn|>«<think></think>A1<|end|>»",
        "[INST]Q1<|turn|>«<think>R1</think>A1<|end|>»",
        "[INST]Q1<|turn|>A1<|end|>[INST]Q2<|turn|>«<think>R2</think>A2<|end|>»",
    ],
    "the next turn ends a reply": [
        "[INST]Q1<|turn|><think>«</think>A1<|start|>»",
        "[INST]Q1<|turn|><think>«R1</think>A1<|start|>»",
        "[INST]Q1<|turn|></think>A1<|start|>[INST]Q2<|turn|><think>«R2</think>A2<|start|>»",
    ],
    "its own markup, before calls only": [
        "[INST]Q1<|turn|><|head|><|eot|>«A1<|end|>»",
        "[INST]Q1<|turn|>«<|head|>R1<|eot|>A1<|end|>»",
        "[INST]Q1<|turn|>A1<|end|>[INST]Q2<|turn|>«<|head|>R2<|eot|>A2<|end|>»",
    ],
}


def marked_documents(tokenizer, rows, **settings):
    data = stages.build("tokenize", dataset=rows, model=tokenizer, protocol="chat", role="eval", **settings) / "data"
    ids, offsets, replies = (np.load(data / f"{name}.npy") for name in ("values", "offsets", "replies"))
    texts = [tokenizer.decode([index]) for index in ids]
    for start, stop in replies:
        texts[start], texts[stop - 1] = f"«{texts[start]}", f"{texts[stop - 1]}»"
    return [
        "".join(texts[start:stop]).removeprefix("<|start|>") for start, stop in zip(offsets, offsets[1:], strict=False)
    ]


@pytest.mark.parametrize("style", EXPECTED)
def test_each_reply_follows_its_own_generation_prompt_with_its_reasoning(style):
    _, tokenizer = subjects("bytes", REASONING_TEMPLATES[style])
    plain, first, last = EXPECTED[style]
    assert marked_documents(tokenizer, [PLAIN])[0] == plain
    assert marked_documents(tokenizer, [INLINE]) == marked_documents(tokenizer, [FIELDS]) == [first, last]


def test_the_losses_are_those_of_each_window_and_a_conversation_counts_once():
    model, tokenizer = subjects("bytes", REASONING_TEMPLATES["keeps the last reasoning"])
    result = stages.perplexity(model, tokenizer, [INLINE, PLAIN, INLINE], protocol="chat", limit=1)
    losses = []
    for document in EXPECTED["keeps the last reasoning"][1:]:
        prompt, reply = (tokenizer(part).input_ids for part in document.rstrip("»").split("«"))
        ids = torch.tensor(prompt + reply)
        nll = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        losses += nll[-len(reply) :].tolist()
    assert_allclose(result.nll, losses, atol=1e-4)
    assert (result.windows, result.conversations) == (2, 1) and "perplexity_low" not in result.metrics


@pytest.mark.parametrize("style", EXPECTED)
def test_calibration_and_an_export_keep_all_the_reasoning(style, capsys):
    _, tokenizer = subjects("bytes", REASONING_TEMPLATES[style])
    tokenizer.save_pretrained("llama")
    Path("chat.jsonl").write_text(json.dumps({"messages": INLINE}))
    words = ["model=llama", "dataset.path=chat.jsonl", "dataset.sampler=shuffled_rows", "nsamples=2", "seqlen=99"]
    text = run_here("export", "text", "imatrix.txt", *words).read_text()
    assert "R1" in text and "R2" in text
    assert (
        "llama-imatrix -m MODEL.gguf -f imatrix.txt" in (said := capsys.readouterr().err) and "--parse-special" in said
    )
    with pytest.warns(DataWarning, match="leaves out the reasoning"):
        (ids,) = stages.calibration([INLINE], tokenizer, 1, 200, as_originals=True, **{"dataset.sampler": "first_rows"})
    assert ids.tolist() == tokenizer.apply_chat_template(INLINE, return_dict=False)


def test_chat_template_kwargs_reach_the_template_and_a_row_s_own_win():
    model, tokenizer = subjects("bytes", REASONING_TEMPLATES["closes the block unless thinking"])
    rows = [{"messages": PLAIN[:2]}, {"messages": PLAIN[:2], "chat_template_kwargs": {"enable_thinking": False}}]
    assert marked_documents(tokenizer, rows, chat_template_kwargs={"enable_thinking": True}) == [
        "[INST]Q1<|turn|><think>«</think>\n\nA1<|end|>»",
        "[INST]Q1<|turn|><think></think>«A1<|end|>»",
    ]
    with pytest.warns(DataWarning, match="turns thinking off"):
        assert "R1" not in marked_documents(tokenizer, [INLINE], chat_template_kwargs={"enable_thinking": False})[0]
    with pytest.raises(stages.UserError, match="chat_template_kwargs.enable_thinkng: the chat template has no such"):
        marked_documents(tokenizer, rows, chat_template_kwargs={"enable_thinkng": True})
    with pytest.raises(stages.UserError, match="cannot set chat_template"):
        marked_documents(tokenizer, [rows[0] | {"chat_template_kwargs": {"chat_template": "x"}}])


@pytest.mark.parametrize(
    "word", ["chat_template_kwargs.enable_thinking=False", 'chat_template_kwargs={"enable_thinking": false}']
)
def test_a_typed_false_is_false_and_the_result_s_command_repeats_it(word):
    model, tokenizer = subjects("bytes", REASONING_TEMPLATES["closes the block unless thinking"])
    model.save_pretrained("thinker"), tokenizer.save_pretrained("thinker")
    Path("chat.jsonl").write_text(json.dumps({"messages": PLAIN}))
    run_here("evaluate", "model=thinker", "dataset.path=chat.jsonl", "protocol=chat", word)
    (result,) = stages.results()
    assert result.settings["chat_template_kwargs"] == {"enable_thinking": False}
    assert " chat_template_kwargs.enable_thinking=false" in result.command


@pytest.mark.parametrize("mark", [{"weight": 0}, {"loss": False}, {"train": False}])
def test_a_reply_of_no_weight_is_only_context(mark):
    _, tokenizer = subjects("bytes", TEMPLATES["chatml"])
    (document,) = marked_documents(tokenizer, [[PLAIN[0], PLAIN[1] | mark, PLAIN[2], PLAIN[3] | {"weight": 1}]])
    assert document.count("«") == 1 and "\nA1<|end|>" in document and "«A2<|end|>»" in document


def test_a_role_that_the_template_drops_is_converted_or_refused():
    row = [*turns("Look"), {"role": "assistant", "content": "", "tool_calls": [CALL]}]
    row += [{"role": "function", "content": "Rain"}, {"role": "assistant", "content": "Rain"}]
    known = TEMPLATES["chatml"].replace("in messages", "in messages if m.role in ['user', 'assistant', ROLE]")
    (document,) = marked_documents(subjects("bytes", known.replace("ROLE", "'tool'"))[1], [row])
    assert "tool\nRain" in document
    with pytest.raises(stages.UserError, match="leaves out function messages"):
        marked_documents(subjects("bytes", known.replace("ROLE", "'system'"))[1], [row])


def test_a_mixture_scores_the_replies_of_one_source_and_all_of_another():
    model, tokenizer = subjects("bytes", TEMPLATES["chatml"])
    Path("chat.jsonl").write_text(json.dumps({"messages": PLAIN}))
    Path("text.txt").write_text(prose(100))
    sources = [{"path": "text.txt"}, {"path": "chat.jsonl"}]
    mixed = stages.perplexity(model, tokenizer, {"name": "mixture", "sources": sources}, 128, protocol="chat")
    for source, protocol in zip(sources, ("documents", "chat"), strict=True):
        alone = stages.perplexity(model, tokenizer, source, 128, protocol=protocol)
        assert mixed.domains[source["path"]]["loss"] == pytest.approx(alone.loss, abs=1e-5)
        assert mixed.domains[source["path"]]["tokens_scored"] == alone.tokens_scored
    assert (mixed.conversations, mixed.conversations_cut) == (1, 0)


def test_real_templates():
    """Every reply's answer is scored, and its reasoning too unless a warning says otherwise."""
    if not os.environ.get("CHAT_TEMPLATES"):
        pytest.skip("set CHAT_TEMPLATES to the folder models/templates of llama.cpp's source")
    worked = 0
    for path in Path(os.environ["CHAT_TEMPLATES"]).glob("*.jinja"):
        template = ChatTemplate(
            {"template": path.read_text("utf-8"), "tokens": {"bos_token": "<s>", "eos_token": "</s>"}}
        )
        for messages in (PLAIN[:2], PLAIN, INLINE, FIELDS):
            renderer = Renderer(template, {}, find_replies=True)
            try:
                documents = renderer.documents({"messages": messages}, 0)
            except stages.UserError as error:
                assert "template refuses" in str(error), path.name
                break
            replies = [document.text[slice(*reply)] for document in documents for reply in document.replies]
            assert len(replies) == len(messages) // 2, path.name
            for number, reply in enumerate(replies, 1):
                assert reply.count(f"A{number}") == 1 and not reply.endswith(f"A{number}") and "Q2" not in reply, (
                    path.name
                )
                has_reasoning = messages is INLINE or (messages is FIELDS and not renderer.found.left_out)
                assert reply.count(f"R{number}") == has_reasoning, path.name
        else:
            worked += 1
    assert worked >= 70
