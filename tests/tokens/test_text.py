"""Passages, conversations, and ids back to text."""

import json
import random

import numpy as np
import pytest

from stages.messages import UserError
from stages.tokens import chat, decoder
from stages.tokens.frozen import freeze
from stages.tokens.loading import load_tokenizer
from stages.tokens.passages import encode_passages
from stages.tokens.prompts import conversations_in
from stages.tokens.rendering import Renderer
from stages.tokens.tokenizer import as_tokenizer
from stages.util.ragged import Ragged
from stages.windows.plan import Plan
from tests.tokens import toys

PASSAGE = "He left.\n\nAnna"
MESSAGES = [{"role": "user", "content": "Héllo {{ x }}"}, {"role": "assistant", "content": "Hi."}]


@pytest.mark.parametrize(
    ("text", "rule", "context", "target"),
    [
        (PASSAGE, "harness", "He", " left.\n\nAnna"),
        ("He saw \n Annabel", "harness", "He saw", " \n Annabel"),
        (PASSAGE, "strict", "He left.", " Anna"),
        (" Anna saw  Anna\n", "strict", "Anna saw", " Anna"),
        ("He saw Annabel", "last_token", "He saw Ann", "abel"),
    ],
)
def test_passage_rules(text, rule, context, target):
    tokenizer = toys.named("real_gpt2")
    tokens, lengths = encode_passages(as_tokenizer(tokenizer), ["a b", text], rule)
    assert (tokenizer.decode(tokens[1][: lengths[1]]), tokenizer.decode(tokens[1][lengths[1] :])) == (context, target)


@pytest.mark.parametrize("rule", ["harness", "strict", "last_token"])
def test_a_passage_has_one_bos_and_no_eos(rule):
    tokens, lengths = encode_passages(as_tokenizer(toys.named("wordpiece")), ["the object of the"], rule)
    assert tokens[0].tolist() == toys.named("wordpiece")("the object of the").input_ids[:-1]
    assert lengths.tolist() == [len(tokens[0]) - 1]


@pytest.mark.parametrize("rule", ["harness", "strict", "last_token"])
@pytest.mark.parametrize("text", ["", " \n", "word"])
def test_a_passage_that_cannot_be_divided_is_named(rule, text):
    with pytest.raises(UserError, match="Passage 2"):
        encode_passages(as_tokenizer(toys.named("real_gpt2")), ["a b", text], rule)


def render(rows, tokenizer, folder):
    renderer = Renderer(chat.ChatTemplate(freeze(tokenizer).chat), {}, find_replies=False)
    renderer.write(conversations_in(Ragged.of_texts(rows), len(rows)), len(rows), folder)
    documents = Ragged.open(folder)
    return [documents.text(index) for index in range(len(documents))]


def test_chat_rows_equal_apply_chat_template(tmp_path):
    tokenizer = load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    expected = tokenizer.apply_chat_template(MESSAGES, tokenize=False)
    assert render([json.dumps(MESSAGES), "[]", ""], tokenizer, tmp_path) == [expected, "", ""]


def test_a_template_gives_one_bos_and_a_fixed_date(tmp_path):
    template = "{{ bos_token }}{{ strftime_now('%Y') }}{% for m in messages %} {{ m.content }}{% endfor %}"
    (text,) = render([json.dumps(MESSAGES)], toys.wrap(toys.sentencepiece(), chat_template=template), tmp_path)
    assert text == "<s>2025 Héllo {{ x }} Hi."
    assert as_tokenizer(toys.named("mistral")).encoder(add_special_tokens=False).encode(text).tolist().count(1) == 1


@pytest.mark.parametrize(
    ("template", "message"),
    [(None, "no chat template"), ("{{ raise_exception('Roles must alternate') }}", "conversation 1: Roles must")],
)
def test_a_missing_or_refusing_template_is_explained(template, message, tmp_path):
    with pytest.raises(UserError, match=message):
        render([json.dumps(MESSAGES)], toys.wrap(toys.byte_level(), chat_template=template), tmp_path)


@pytest.mark.parametrize("tokenizer", ["gpt2", "real_gpt2", "mistral", "llama_legacy", "real_mistral"], indirect=True)
def test_pieces_and_measures_add_up_to_the_text(tokenizer, monkeypatch):
    monkeypatch.setattr(decoder, "_BLOCK", 37)
    rng = random.Random(0)
    texts = ["x" + toys.awkward(rng, 80).replace("▁", "").replace("<", "(") for _ in range(8)]
    tokens, view = as_tokenizer(tokenizer).encoder().encode_all(texts), as_tokenizer(tokenizer).decoder()
    assert [view.decode(tokens[index]) for index in range(8)] == texts
    assert len(view.pieces(tokens[0])) == len(tokens[0])

    expected = [[len(text.encode()), len(text.split())] for text in texts]
    assert (
        view.measure(tokens.values, Plan.of(tokens.offsets[:-1], tokens.lengths, 0), tokens.offsets).tolist()
        == expected
    )
    singly = Plan.of(np.arange(len(tokens[0])), 1, 0)
    assert view.measure(tokens[0], singly).sum(axis=0).tolist() == expected[0]


def test_a_window_measures_only_what_it_scores():
    tokenizer = toys.named("real_gpt2")
    ids, view = np.array(tokenizer("He saw Annabel go").input_ids), as_tokenizer(tokenizer).decoder()
    assert view.pieces(ids) == ["He", " saw", " Ann", "abel", " go"]
    assert view.measure(ids, Plan.of([0, 2, 0], [3, 3, 1])).tolist() == [[8, 2], [7, 1], [0, 0]]
    assert view.pieces(tokenizer("🙂").input_ids) == ["", "🙂"]


def test_bos_in_the_text_counts_where_documents_are_known():
    tokens = as_tokenizer(toys.named("mistral")).encoder().encode_all(["a <s> b"])
    plan = Plan.of([0], tokens.lengths, 0)
    assert as_tokenizer(toys.named("mistral")).decoder().measure(tokens.values, plan, tokens.offsets).tolist() == [
        [7, 3]
    ]


def test_other_tokenizers_are_shown_by_their_decoders():
    from transformers import ByT5Tokenizer

    for tokenizer in (toys.named("wordpiece"), toys.named("unigram"), ByT5Tokenizer()):
        assert (
            as_tokenizer(tokenizer).decoder().decode(tokenizer("the objection of a").input_ids) == "the objection of a"
        )
