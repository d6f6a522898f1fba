import json
import sys

import pytest
from tokenizers import normalizers, pre_tokenizers

from stages.messages import DataWarning, UserError
from stages.tokens.frozen import CannotFreeze, Frozen, freeze
from stages.tokens.loading import load_tokenizer
from stages.tokens.tokenizer import as_tokenizer
from tests.projects import shell
from tests.tokens import toys


def parts(frozen):
    return frozen.backend, frozen.specials, frozen.chat


def test_gpt2_and_distilgpt2_are_one_tokenizer():
    frozen = freeze(toys.named("real_gpt2"))
    assert parts(frozen) == parts(freeze(load_tokenizer("distilbert/distilgpt2")))
    assert [frozen.specials[key] for key in ("bos", "pad", "adds_bos", "vocab_size")] == [50256, None, False, 50257]


def test_an_instruct_model_shares_the_backend_but_not_the_specials():
    base, chat = freeze(toys.named("real_smollm2")), freeze(load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct"))
    assert (base.backend, base.specials["vocab_digest"]) == (chat.backend, chat.specials["vocab_digest"])
    assert (base.specials["eos"], chat.specials["eos"]) == (0, 2)
    assert base.chat == {}
    assert "<|im_start|>" in chat.chat["template"]


def test_padding_and_truncation_are_neither_frozen_nor_undone():
    used = toys.wrap(toys.byte_level(), pad_token="</s>")
    used("a b c", truncation=True, padding="max_length", max_length=2)
    before = used.backend_tokenizer.to_str()
    assert parts(freeze(used)) == parts(freeze(toys.wrap(toys.byte_level(), pad_token="</s>")))
    assert len(as_tokenizer(used).encoder().encode(toys.PROSE[:100])) > 2
    assert used.backend_tokenizer.to_str() == before


@pytest.mark.parametrize(
    "change",
    [
        lambda tokenizer: tokenizer.add_tokens(["newword"]),
        lambda tokenizer: setattr(tokenizer, "pad_token", "</s>"),
        pytest.param(lambda tokenizer: setattr(tokenizer, "add_bos_token", True), marks=pytest.mark.newest),
        pytest.param(lambda tokenizer: setattr(tokenizer, "split_special_tokens", True), marks=pytest.mark.newest),
        lambda tokenizer: setattr(tokenizer, "chat_template", "{{ messages }}"),
        lambda tokenizer: setattr(tokenizer.backend_tokenizer, "normalizer", normalizers.Lowercase()),
        lambda tokenizer: setattr(tokenizer.backend_tokenizer.pre_tokenizer, "add_prefix_space", True),
        lambda tokenizer: setattr(tokenizer.backend_tokenizer.model, "continuing_subword_prefix", ""),
    ],
)
def test_freezing_is_remembered_until_the_tokenizer_changes(change):
    tokenizer = toys.wrap(toys.byte_level())
    frozen = freeze(tokenizer)
    assert freeze(tokenizer) is frozen
    change(tokenizer)
    assert parts(freeze(tokenizer)) != parts(frozen)
    assert as_tokenizer(tokenizer).encoder().encode("A newword <s>").tolist() == tokenizer("A newword <s>").input_ids


@pytest.mark.parametrize("tokenizer", ["mistral", "wordpiece", "unigram", "neox"], indirect=True)
def test_a_saved_tokenizer_opens_unchanged(tokenizer, tmp_path):
    freeze(tokenizer).save(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "backend.json",
        "chat.json",
        "options.json",
        "specials.json",
    ]
    opened = Frozen.open(tmp_path)
    assert parts(opened) == parts(freeze(tokenizer))
    ids = tokenizer("a").input_ids
    assert (opened.specials["adds_bos"], opened.specials["adds_eos"]) == (ids[0] == 1, ids[-1] == 2)
    assert opened.specials["vocab_size"] == len(tokenizer)


def test_python_code_in_a_tokenizer_is_run_and_not_frozen():
    class Halves:
        def pre_tokenize(self, text):
            text.split(lambda _, piece: [piece[:1], piece[1:]] if len(str(piece)) > 1 else [piece])

    class Shouting(type(toys.named("gpt2"))):
        def __call__(self, text, **options):
            return super().__call__(text.upper(), **options)

    custom = toys.wrap(toys.byte_level())
    custom.backend_tokenizer.pre_tokenizer = pre_tokenizers.PreTokenizer.custom(Halves())
    for tokenizer in (custom, Shouting(tokenizer_object=toys.byte_level())):
        with pytest.raises(CannotFreeze):
            freeze(tokenizer)
        assert as_tokenizer(tokenizer).encoder().encode("the").tolist() == tokenizer("the").input_ids
        with pytest.raises(UserError, match="no `tokenizers` backend"):
            freeze(tokenizer)


def test_freezing_by_name_spares_torch_and_changes_nothing(tmp_path):
    script = (
        "import shutil, sys, stages; "
        "folder = stages.build('tokenizer', model=sys.argv[1], rebuilt_tokenizer=True); "
        "shutil.copytree(folder, sys.argv[2], dirs_exist_ok=True); "
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    shell(sys.executable, "-c", script, toys.REAL["real_smollm2"], tmp_path, LMSTAGES_HOME=tmp_path / "home")
    assert parts(Frozen.open(tmp_path)) == parts(freeze(toys.named("real_smollm2")))


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"config.json": '{"model_type": "gpt2"}'},
        {"config.json": '{"model_type": "llama"}'},
        {"tokenizer.json": "{"},
    ],
)
def test_a_folder_without_a_usable_tokenizer_names_the_fix(files, tmp_path):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match="tokenizer="):
        load_tokenizer(tmp_path)


def test_only_a_broken_early_llama_has_its_bos_and_eos_repaired(shared, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes((shared / "tokenizers/mistral-7b-v0.1/tokenizer.model").read_bytes())
    (tmp_path / "config.json").write_text('{"model_type": "llama", "bos_token_id": 0, "eos_token_id": 1}')
    config = {"bos_token": "", "eos_token": "", "unk_token": "", "tokenizer_class": "LLaMATokenizer"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "special_tokens_map.json").write_text("{}")
    with pytest.warns(DataWarning, match="early Llama"):
        tokenizer = load_tokenizer(tmp_path)
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id, len(tokenizer)) == (1, 2, 32000)
    assert tokenizer("Hello world").input_ids == [1, 22557, 1526]

    toys.wrap(toys.sentencepiece(legacy=True), bos_token="</s>", eos_token="<s>").save_pretrained(tmp_path / "llama-3")
    assert load_tokenizer(tmp_path / "llama-3").bos_token_id == 2
