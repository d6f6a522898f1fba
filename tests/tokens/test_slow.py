"""`slow_tokenizer` gives the ids of transformers 4's slow tokenizers, however the text is cut."""

import json
import os
import pickle
import shutil

import pytest
from transformers import AutoTokenizer

from stages.messages import UserError
from stages.tokens.frozen import CannotFreeze
from stages.tokens.slow import encoder as slow_encoder
from stages.tokens.slow.freezing import freeze_fast, freeze_slow
from stages.tokens.slow.saved import SavedTokenizer
from stages.tokens.source import NamedTokenizer
from stages.tokens.tokenizer import PythonTokenizer, as_tokenizer, from_frozen
from stages.util.libraries import has_slow_tokenizers
from tests.tokens.slow_toys import ADDED, MODELS, PROSE, SETTINGS, awkward_texts, plain_slow, write_slow_tokenizer

needs_transformers_4 = pytest.mark.skipif(
    not has_slow_tokenizers(), reason="compares with transformers 4's own classes"
)
pytestmark = pytest.mark.filterwarnings("ignore::stages.messages.DataWarning")
every_toy = pytest.mark.parametrize(("model", "settings"), [(model, name) for model in MODELS for name in SETTINGS])


def slow(folder):
    return from_frozen(freeze_slow(SavedTokenizer(str(folder), None)))


def ids_of(tokenizer, texts, **options):
    tokens = tokenizer.encoder(**options).encode_all(texts)
    return [tokens[index].tolist() for index in range(len(tokens))]


def cached_folder(name):
    from huggingface_hub import hf_hub_download

    AutoTokenizer.from_pretrained(name, use_fast=False), AutoTokenizer.from_pretrained(name)
    return os.path.dirname(hf_hub_download(name, "config.json"))


@every_toy
def test_cuts_and_distinct_words_change_no_id(tmp_path, eager, monkeypatch, model, settings):
    write_slow_tokenizer(tmp_path, model, ADDED, **SETTINGS[settings])
    texts, tokenizer = [*awkward_texts(60), PROSE[:5000]], slow(tmp_path)
    expected = list(map(plain_slow(tmp_path), texts))
    for worth_cutting in (0, 10**9):
        monkeypatch.setattr(slow_encoder, "WORTH_CUTTING", worth_cutting)
        assert ids_of(tokenizer, texts) == expected
    bounds = tokenizer.encoder().max_tokens([len(text.encode()) for text in texts])
    assert all(len(ids) <= bound for ids, bound in zip(expected, bounds, strict=True))
    assert tokenizer.encoder().can_cut == (model != "unigram") or settings != "legacy"


@needs_transformers_4
@every_toy
def test_the_ids_are_those_of_the_slow_class(tmp_path, eager, model, settings):
    family = "Gemma" if (model, settings) == ("gemma", "legacy") else "Llama"
    write_slow_tokenizer(tmp_path, model, ADDED, **SETTINGS[settings], tokenizer_class=f"{family}Tokenizer")
    original, texts = AutoTokenizer.from_pretrained(tmp_path, use_fast=False), awkward_texts(60, seed=1)
    for tokenizer in (slow(tmp_path), as_tokenizer(original)):
        assert not isinstance(tokenizer, PythonTokenizer)
        assert ids_of(tokenizer, texts) == [original(text).input_ids for text in texts]
    assert as_tokenizer(original).digest == slow(tmp_path).digest
    original.split_special_tokens = True
    assert ids_of(as_tokenizer(original), texts) == [original(text).input_ids for text in texts]


@needs_transformers_4
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "qwen"])
def test_byte_level_ids_are_those_of_the_slow_and_the_fast_class(name, tmp_path):
    folder = cached_folder("openai-community/gpt2" if name == "qwen" else name)
    if name == "qwen":
        pytest.importorskip("transformers", "4.40", reason="before that, Qwen's slow class dropped the merges of #")
        for file in ("vocab.json", "merges.txt"):
            shutil.copyfile(f"{folder}/{file}", tmp_path / file)
        (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer"}')
        folder = tmp_path
    # Python's regex library and Rust's know different versions of Unicode.
    texts = [text.translate(dict.fromkeys([0x31350, 0xA7CB, 0x1DF6])) for text in awkward_texts(100)]
    original = AutoTokenizer.from_pretrained(folder, use_fast=False)
    for tokenizer in (slow(folder), as_tokenizer(original)):
        assert not isinstance(tokenizer, PythonTokenizer)
        assert ids_of(tokenizer, texts) == [original(text).input_ids for text in texts]
    fast = AutoTokenizer.from_pretrained(folder)
    assert not isinstance(as_tokenizer(fast), PythonTokenizer)
    assert ids_of(from_frozen(freeze_fast(SavedTokenizer(str(folder), None))), texts) == fast(texts).input_ids


@needs_transformers_4
def test_a_changed_slow_object_is_frozen_as_it_is_and_a_subclass_is_called(tmp_path):
    original = AutoTokenizer.from_pretrained(write_slow_tokenizer(tmp_path), use_fast=False)
    before = as_tokenizer(original).frozen.key
    original.add_tokens(["object"])
    original.add_bos_token = False
    assert as_tokenizer(original).frozen.key != before
    assert ids_of(as_tokenizer(original), [PROSE[:999]]) == [original(PROSE[:999]).input_ids]
    original._tokenize = lambda text: ["<s>"]
    with pytest.warns(UserWarning, match="far slower"):
        assert ids_of(as_tokenizer(original), ["a"]) == [[1]]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("no_space", ["Hello ▁world", "a ▁ <unk> ▁b", "a <s> b"]),
        ("one_space", ["▁Hello ▁world", "▁a ▁ <unk> ▁b", "▁a <s> b"]),
        ("legacy", ["▁Hello ▁world", "▁a ▁ <unk> ▁ ▁b", "▁a <s> ▁b"]),
    ],
)
def test_mistral_s_settings_decide_where_a_space_is_added(shared, tmp_path, settings, expected):
    shutil.copyfile(shared / "tokenizers/mistral-7b-v0.1/tokenizer.model", tmp_path / "tokenizer.model")
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "LlamaTokenizer"} | SETTINGS[settings])
    )
    tokenizer = slow(tmp_path)
    pieces = tokenizer.vocabulary() | {0: "<unk>", 1: "<s>"}
    rows = ids_of(tokenizer, ["Hello world", "a <unk> b", "a<s>b"], add_special_tokens=False)
    assert [" ".join(map(pieces.get, ids)) for ids in rows] == expected


@pytest.mark.parametrize("settings", SETTINGS)
def test_ids_decode_to_their_text_and_an_encoder_can_be_pickled(tmp_path, settings):
    tokenizer, text = slow(write_slow_tokenizer(tmp_path, **SETTINGS[settings])), "Naïve 字  objects\nof 12."
    ids = pickle.loads(pickle.dumps(tokenizer.encoder())).encode(text)
    assert tokenizer.decoder().decode(ids) == text


def test_the_first_llama_conversions_get_their_bos(tmp_path):
    write_slow_tokenizer(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "LLaMATokenizer", "bos_token": "", "eos_token": ""}'
    )
    with pytest.warns(UserWarning, match="early Llama"):
        assert ids_of(slow(tmp_path), ["", "</s>"]) == [[1], [1, 2]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "needs tokenizer.model"), (b"version https://git-lfs", "tokenizer.model"), (b"", "cannot")],
)
def test_a_missing_or_damaged_model_file_is_named(tmp_path, content, cause):
    (write_slow_tokenizer(tmp_path) / "tokenizer.model").unlink()
    if content is not None:
        (tmp_path / "tokenizer.model").write_bytes(content)
    with pytest.raises(UserError, match=cause):
        slow(tmp_path)


def test_a_slow_class_that_is_not_restated_is_called_or_refused():
    folder = cached_folder("google-bert/bert-base-uncased")
    with pytest.raises(CannotFreeze):
        slow(folder)
    named = NamedTokenizer(
        "google-bert/bert-base-uncased", folder.rpartition("/")[2], False, "key", slow_tokenizer=True
    )
    if has_slow_tokenizers():
        assert named.freeze().options["kind"] == "python"
    else:
        with pytest.raises(UserError, match="only with that version installed.*slow_tokenizer=false"):
            named.freeze()
