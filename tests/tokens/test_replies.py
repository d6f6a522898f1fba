"""`protocol=chat` equals a plain masked computation."""

import json

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer

import stages
from stages.messages import DataWarning
from tests.scoring.tiny import tiny
from tests.tokens import toys
from tests.tokens.templates import SPECIALS, TEMPLATES, render_with_replies

pytestmark = [pytest.mark.usefixtures("work"), pytest.mark.filterwarnings("ignore::stages.messages.DataWarning")]


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


# Its keys are in order, since `tojson` sorts them under older versions of transformers.
CALL = {"function": {"arguments": {"times": 2, "word": "object"}, "name": "look_up"}, "type": "function"}
CONVERSATIONS = [
    {"messages": turns("Say: the object", "the object", "the object", "the object")},
    {
        "messages": turns(
            "Une question ?", "12 cafe\u0301s, 字 and 🙂", "assistant", "assistant\nuser", "No reply follows"
        )
    },
    {"messages": [{"role": "system", "content": "Be a value."}, *turns("A", "of a value")]},
    {
        "messages": [
            *turns("Look it up"),
            {"role": "assistant", "content": "", "tool_calls": [CALL, CALL]},
            {"role": "tool", "content": "found"},
            {"role": "assistant", "content": "It is found."},
        ],
        "tools": [{"function": {"name": "look_up"}, "type": "function"}],
    },
]
# These rewrite a turn once another follows it.
REWRITING = ("thinking only in the last turn", "another token ends the last turn", "a note before the last question")
KINDS = {
    "byte-level": toys.byte_level,
    "composing": lambda: toys.byte_level(normalizers.NFC()),
    "SentencePiece": toys.sentencepiece,
    "legacy SentencePiece": lambda: toys.sentencepiece(legacy=True),
}


def bytes_only():
    """A token for each byte, so that a test can see where a reply starts."""
    alphabet = ["<unk>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return backend


def subjects(kind, template):
    tokenizer = toys.wrap(
        bytes_only() if kind == "bytes" else KINDS[kind](), chat_template=template, additional_special_tokens=SPECIALS
    )
    return tiny(vocab_size=len(tokenizer), max_position_embeddings=512), tokenizer


@torch.no_grad()
def masked_losses(model, tokenizer, seqlen, conversations=CONVERSATIONS, scored=slice(None)):
    """The replies' ids and losses, one conversation at a time."""
    targets, losses = [], []
    for conversation in conversations:
        text, replies = render_with_replies(tokenizer.chat_template, conversation, **tokenizer.special_tokens_map)
        encoding = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        ids, ends = torch.tensor(encoding.input_ids[:seqlen]), [end for _, end in encoding.offset_mapping[:seqlen]]
        starts = [start for start, _ in encoding.offset_mapping[:seqlen]]
        mask = [
            any(end > low and start < high for low, high in replies[scored])
            for start, end in zip(starts, ends, strict=True)
        ]
        nll = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        targets.append(ids[1:][mask[1:]])
        losses.append(nll[mask[1:]])
    return torch.cat(targets).numpy(), torch.cat(losses).numpy()


@pytest.mark.parametrize("style", [style for style in TEMPLATES if style not in REWRITING])
@pytest.mark.parametrize("kind", KINDS)
def test_only_the_replies_are_scored(kind, style):
    model, tokenizer = subjects(kind, TEMPLATES[style])
    result = stages.perplexity(model, tokenizer, CONVERSATIONS, protocol="chat")
    targets, losses = masked_losses(model, tokenizer, 512)
    scored = np.load(result.folder / "targets.npy")
    assert tokenizer.convert_ids_to_tokens(scored.tolist()) == tokenizer.convert_ids_to_tokens(targets.tolist())
    assert_allclose(result.nll, losses, atol=1e-4)
    assert result.perplexity == pytest.approx(np.exp(losses.mean()), rel=1e-4)
    assert (result.tokens_scored, result.windows, result.conversations_cut) == (len(targets), 4, 0)


@pytest.mark.parametrize("style", REWRITING)
@pytest.mark.parametrize("kind", KINDS)
def test_a_reply_that_would_be_rewritten_is_scored_as_the_last_turn(kind, style):
    model, tokenizer = subjects(kind, TEMPLATES[style])
    losses = []
    for conversation in CONVERSATIONS:
        for end, message in enumerate(conversation["messages"], 1):
            start = conversation | {"messages": conversation["messages"][:end]}
            if message["role"] == "assistant":
                losses += masked_losses(model, tokenizer, 512, [start], slice(-1, None))[1].tolist()
    result = stages.perplexity(model, tokenizer, CONVERSATIONS, protocol="chat")
    assert_allclose(result.nll, losses, atol=1e-4)
    assert result.conversations == 4 < result.windows


def test_conversations_are_cut_at_seqlen_and_counted():
    model, tokenizer = subjects("byte-level", TEMPLATES["chatml"])
    with pytest.warns(DataWarning, match="of 4 conversations were cut at seqlen=40") as caught:
        result = stages.perplexity(model, tokenizer, CONVERSATIONS, 40, reference=model, protocol="chat")
    assert_allclose(result.nll, masked_losses(model, tokenizer, 40)[1], atol=1e-4)
    texts = [render_with_replies(tokenizer.chat_template, one)[0] for one in CONVERSATIONS]
    assert 0 < result.conversations_cut == sum(len(tokenizer(text).input_ids) > 40 for text in texts)
    assert any("no reply within seqlen" in str(warning.message) for warning in caught)
    assert len(np.load(result.folder / "kl.npy")) == result.tokens_scored


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}", "leaves out message 4"),
        ("{% for m in messages | reverse %}{{ m.role }}: {{ m.content }};{% endfor %}", "cannot be found"),
        ("{{ messages[-1].content }}", "cannot be found"),
        (TEMPLATES["chatml"].replace("<|start|>assistant", "<|start|>bot"), "generation prompt ends with"),
    ],
)
def test_a_template_whose_replies_cannot_be_found_is_refused(template, message):
    with pytest.raises(stages.UserError, match=message):
        stages.perplexity(*subjects("byte-level", template), CONVERSATIONS, protocol="chat")


def test_plain_text_has_no_replies():
    with pytest.raises(stages.UserError, match="protocol=chat needs conversations"):
        stages.perplexity("llama", dataset={"path": "corpus"}, protocol="chat")


@pytest.mark.parametrize("protocol", ["chat", "documents", "gptq"])
def test_a_template_s_bos_is_not_doubled_and_can_be_left_out(protocol):
    model, tokenizer = subjects("legacy SentencePiece", TEMPLATES["headers and trimming"])
    settings = {"dataset": CONVERSATIONS, "model": tokenizer, "protocol": protocol, "seqlen": 64, "role": "eval"}
    usual, without = (np.load(stages.build("chunk", bos=bos, **settings) / "data/values.npy") for bos in (None, "none"))
    assert (usual == 1).sum() == 4
    assert_array_equal(without, usual[usual != 1])
    if protocol != "gptq":
        own, added = (
            stages.perplexity(model, tokenizer, CONVERSATIONS, protocol=protocol, bos=b) for b in (None, "document")
        )
        assert_allclose(added.nll, own.nll, atol=1e-4)


def test_real_conversations_under_a_real_template(corpora):
    name, path = "HuggingFaceTB/SmolLM2-135M-Instruct", corpora / "chat/oasst.messages.jsonl"
    tokenizer, rows = AutoTokenizer.from_pretrained(name), list(map(json.loads, path.read_text("utf-8").splitlines()))
    data = stages.build("tokenize", dataset={"path": path}, model=name, protocol="chat", role="eval") / "data"
    ids, replies = np.load(data / "values.npy"), np.load(data / "replies.npy")
    expected = [
        turn["content"] + "<|im_end|>" for row in rows for turn in row["messages"] if turn["role"] == "assistant"
    ]
    found = [tokenizer.decode(ids[start:stop], clean_up_tokenization_spaces=False) for start, stop in replies]
    assert [text.lstrip() for text in found] == [text.lstrip() for text in expected]
