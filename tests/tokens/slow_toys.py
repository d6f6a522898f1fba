"""Small SentencePiece tokenizers, saved as transformers 4 saved them, and the slow rules in their plainest form."""

import io
import json
import random
import re
from functools import cache
from pydoc_data.topics import topics

import sentencepiece

PROSE = "".join(topics[name] for name in sorted(topics))[:60_000]
LIKE_LLAMA = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
LIKE_LLAMA |= {"remove_extra_whitespaces": False, "allow_whitespace_only_pieces": True}
MODELS = {
    "llama": LIKE_LLAMA,
    "across_words": LIKE_LLAMA | {"split_by_whitespace": False},
    "no_bytes": LIKE_LLAMA | {"byte_fallback": False},
    "gemma": LIKE_LLAMA | {"add_dummy_prefix": False, "user_defined_symbols": ["▁▁", "the▁", "x1"]},
    "unigram": {"model_type": "unigram"},
}
SETTINGS = {
    "no_space": {"legacy": False, "add_prefix_space": None},
    "one_space": {"legacy": False},
    "legacy": {"legacy": True, "add_eos_token": True},
}
ADDED = [{"content": "<end>", "rstrip": True}, {"content": "<mask>", "lstrip": True}, {"content": "New York"}]


@cache
def model_file(name):
    file = io.BytesIO()
    options = {"vocab_size": 700, "minloglevel": 2, "num_threads": 1, "hard_vocab_limit": False} | MODELS[name]
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(PROSE.split("\n")), model_writer=file, **options)
    return file.getvalue()


def write_slow_tokenizer(folder, model="llama", added=(), **settings):
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.model").write_bytes(model_file(model))
    size = sentencepiece.SentencePieceProcessor(model_proto=model_file(model)).get_piece_size()
    flags = dict.fromkeys(("lstrip", "rstrip", "single_word", "normalized", "special"), False)
    tokens = {index: flags | {"content": text, "special": True} for index, text in enumerate(["<unk>", "<s>", "</s>"])}
    tokens |= {index: flags | token for index, token in enumerate(added, size)}
    config = {"tokenizer_class": "LlamaTokenizer", "added_tokens_decoder": tokens, "add_bos_token": True}
    config |= {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def write_llama(folder, context=64, **settings):
    """A random Llama with only a slow tokenizer's files."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=700, max_position_embeddings=context, initializer_range=0.3, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    return write_slow_tokenizer(folder, **settings)


def write_fast_twin(folder, normalizer=None):
    """Add a tokenizer.json that puts a space before the text and nowhere else, as Mistral's does."""
    from tokenizers import normalizers, pre_tokenizers
    from transformers import AutoTokenizer

    backend = AutoTokenizer.from_pretrained(folder).backend_tokenizer
    backend.normalizer = normalizer or normalizers.Sequence([])
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.save(str(folder / "tokenizer.json"))
    return folder


def plain_slow(folder):
    """A function from a text to its ids, with every stretch given to the sentencepiece library whole."""
    from stages.tokens.slow.model import without_dummy_prefix

    config, content = (
        json.loads((folder / "tokenizer_config.json").read_text()),
        (folder / "tokenizer.model").read_bytes(),
    )
    legacy = config.get("legacy", True)
    processor = sentencepiece.SentencePieceProcessor(model_proto=content if legacy else without_dummy_prefix(content))
    added = {token["content"]: token | {"id": int(index)} for index, token in config["added_tokens_decoder"].items()}

    def encode(text):
        if text and not legacy:
            text = ("▁" if config.get("add_prefix_space", True) else "") + text.replace("▁", " ")
        parts = re.split(f"({'|'.join(map(re.escape, added))})", text)
        ids = []
        for index, part in enumerate(parts):
            if index % 2:
                ids.append(added[part]["id"])
                continue
            part = part.lstrip() if index and added[parts[index - 1]]["rstrip"] else part
            part = part.rstrip() if index + 1 < len(parts) and added[parts[index + 1]]["lstrip"] else part
            guard = "<unk>" if not legacy and part.startswith((" ", "▁")) else ""
            encoded = processor.encode(guard + part)[len(processor.encode(guard)) :]
            is_lone_space = index == 0 and not legacy and encoded == [processor.piece_to_id("▁")]
            if not (is_lone_space and parts[1:2] in (["<unk>"], ["<s>"], ["</s>"])):
                ids += encoded
        return [1, *ids, *([2] if config.get("add_eos_token") else [])]

    return encode


def awkward_texts(count, seed=0):
    from tests.tokens.toys import awkward

    rng = random.Random(seed)
    return ["", " ", " <s>", "<s>", "▁</s> a", *(awkward(rng, rng.choice([1, 3, 30, 600])) for _ in range(count))]
