"""Small tokenizers of every family, trained on the spot, and the awkward text that they are tried on."""

import json
import random
from functools import cache
from pydoc_data.topics import topics

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

from stages.tokens.cuts import _LOCAL_PATTERNS

PROSE = "".join(topics[name] for name in sorted(topics))
ATOMS = [
    *["the", "of", "object", "a", "I", "Value", "x1", "12345", "7", "New", "York", "'s", "'LL", "’", "'"] * 2,
    *[" "] * 14,
    *["  ", "   ", " " * 9, "\n", "\n\n", "\r\n", "\t", " \n ", "\xa0", "\u2003", "\u2028", "\u3000", "\x85", "\x1c"],
    *[".", ",", ". ", ", ", "!\n", "/", "...", "=", "_", "▁", "Ġ", "##", "\0", "\x04", "\x7f", "\ufeff", "\u200b"],
    *["é", "e\u0301", "\u0301", "\u0323\u0307", "\u1df6\u0316", "Å", "\u212b", "İ", "ß", "ΟΣ", "й", "ﬁ", "\ufdfa", "½"],
    *[
        "字",
        "世界",
        "。",
        "，",
        "한",
        "\u1112\u1161\u11ab",
        "क्षि",
        "مر",
        "\u0600",
        "🙂",
        "👩‍🔬",
        "\U0001fae9",
        "\U00031350",
    ],
    *["\ua7cb", "\U0010ffff", "\ue000", "<s>", "</s>", "<unk>", "<mask>", "<end>", "<|endoftext|>", "[SEP]", "<0x41>"],
]
SPECIALS = ["<unk>", "<s>", "</s>"]
PATTERNS = sorted(_LOCAL_PATTERNS)


def awkward(rng: random.Random, atoms: int) -> str:
    return "".join(rng.choices(ATOMS, k=atoms))


def _set(tokenizer, **components):
    """Older versions of `tokenizers` refuse None."""
    for name, component in components.items():
        if component is not None:
            setattr(tokenizer, name, component)


def _metaspace(**options):
    if "split" in options and not hasattr(pre.Metaspace, "split"):
        pytest.skip("needs tokenizers 0.19, whose Metaspace can leave words unsplit")
    return pre.Metaspace(**options)


def _kept_merges(merges, kept):
    """A merge is two tokens, which older versions write with a space between them."""
    return [pair for pair in merges if "".join(pair).replace(" ", "", isinstance(pair, str)) in kept]


def _trained(model, trainer, normalizer=None, pre_tokenizer=None, decoder=None, template=None):
    tokenizer = Tokenizer(model)
    _set(tokenizer, normalizer=normalizer, pre_tokenizer=pre_tokenizer, decoder=decoder)
    rng = random.Random(0)
    texts = [*PROSE[:8000].split("\n"), *(awkward(rng, 20) for _ in range(300))]
    tokenizer.train_from_iterator([text.replace("s>", "").replace("unk>", "") for text in texts], trainer)
    if template:
        tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 1), ("</s>", 2)])
    return tokenizer


def _bpe_trainer(**options):
    return trainers.BpeTrainer(vocab_size=900, special_tokens=SPECIALS, show_progress=False, **options)


@cache
def _byte_level_json():
    """Trained with no word boundaries, so that its merges show any boundary that is misplaced."""
    trainer = _bpe_trainer(initial_alphabet=pre.ByteLevel.alphabet())
    return _trained(models.BPE(), trainer, None, pre.ByteLevel(False, use_regex=False), decoders.ByteLevel()).to_str()


def byte_level(
    normalizer=None,
    pattern=None,
    prefix=False,
    added=(),
    without="",
    pre_tokenizer=None,
    whole_words=False,
    only_alone="",
):
    data = json.loads(_byte_level_json())
    model = data["model"]
    kept = [token for token in model["vocab"] if not set(token) & set(without + only_alone * (len(token) > 1))]
    model["vocab"] = {token: index for index, token in enumerate(kept)}
    model["merges"] = _kept_merges(model["merges"], model["vocab"])
    if whole_words:  # as in Llama 3, a word that is a token stays whole even if no merges lead to it
        model |= {"ignore_merges": True, "merges": model["merges"][:100]}
    tokenizer = Tokenizer.from_str(json.dumps(data))
    _set(tokenizer, normalizer=normalizer)
    tokenizer.pre_tokenizer = pre_tokenizer or pre.ByteLevel(prefix)
    if pattern:
        steps = [pre.Split(Regex(pattern), "isolated"), pre.ByteLevel(False, use_regex=False)]
        tokenizer.pre_tokenizer = pre.Sequence(steps)
    tokenizer.add_tokens(list(added))
    return tokenizer


def sentencepiece(scheme="first", legacy=False, across_words=False, added=()):
    splitter = _metaspace(split=False) if across_words else pre.Metaspace()
    data = json.loads(_trained(models.BPE(), _bpe_trainer(limit_alphabet=80), None, splitter, None, "<s> $A").to_str())
    vocab = data["model"]["vocab"]
    kept = [token for token in vocab if "<0x" not in token] + [f"<0x{byte:02X}>" for byte in range(256)]
    data["model"] |= {"vocab": {token: index for index, token in enumerate(kept)}, "unk_token": "<unk>"}
    data["model"] |= {"byte_fallback": True, "fuse_unk": True}
    data["model"]["merges"] = _kept_merges(data["model"]["merges"], kept)
    tokenizer = Tokenizer.from_str(json.dumps(data | {"pre_tokenizer": None}))
    if legacy:
        tokenizer.normalizer = norm.Sequence([norm.Prepend("▁"), norm.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = _metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_tokens(list(added))
    return tokenizer


def wordpiece():
    trainer = trainers.WordPieceTrainer(vocab_size=600, special_tokens=SPECIALS, show_progress=False)
    model, template = models.WordPiece(unk_token="<unk>"), "<s> $A </s>"
    return _trained(model, trainer, norm.BertNormalizer(), pre.BertPreTokenizer(), decoders.WordPiece(), template)


def unigram():
    trainer = trainers.UnigramTrainer(vocab_size=400, special_tokens=SPECIALS, unk_token="<unk>", show_progress=False)
    normalizer = norm.Sequence([norm.NFKC(), norm.Strip(), norm.Replace(Regex(" {2,}"), "▁")])
    return _trained(models.Unigram(), trainer, normalizer, pre.Metaspace(), decoders.Metaspace(), "$A </s>")


def _gemma():
    tokenizer = sentencepiece(added=[AddedToken(text, normalized=False) for text in ("\n", "\n\n", "▁▁", "\t")])
    tokenizer.normalizer, tokenizer.pre_tokenizer = norm.Replace(" ", "▁"), pre.Split(" ", "merged_with_previous")
    return tokenizer


def _flagged():
    return [
        AddedToken("<mask>", lstrip=True, normalized=False),
        AddedToken("<end>", rstrip=True, normalized=False),
        AddedToken("of", single_word=True, normalized=False),
        AddedToken("New York", normalized=False),
    ]


TOYS = {
    "gpt2": byte_level,
    "prefix_space": lambda: byte_level(prefix=True, added=_flagged()),
    "neox": lambda: byte_level(norm.NFC(), added=[" " * count for count in (4, 3, 2)]),
    "flagged": lambda: byte_level(added=[*_flagged(), "s>."]),
    "missing_bytes": lambda: byte_level(without="Ąå"),
    "digits": lambda: byte_level(pre_tokenizer=pre.Sequence([pre.Digits(True), pre.ByteLevel(False)])),
    "single_digits": lambda: byte_level(
        pre_tokenizer=pre.Sequence([pre.Digits(True), pre.ByteLevel(False)]), only_alone="0123456789"
    ),
    **{f"pattern{index}": lambda text=text: byte_level(norm.NFC(), text) for index, text in enumerate(PATTERNS)},
    "whole_words": lambda: byte_level(whole_words=True),
    "mistral": sentencepiece,
    "gemma": _gemma,
    "always": lambda: sentencepiece("always", added=_flagged()),
    "never": lambda: sentencepiece("never"),
    "llama_legacy": lambda: sentencepiece(legacy=True, added=["<end>"]),
    "across_words": lambda: sentencepiece(across_words=True),
    "wordpiece": wordpiece,
    "unigram": unigram,
}
REAL = {
    "real_gpt2": "openai-community/gpt2",
    "real_pythia": "EleutherAI/pythia-70m",
    "real_smollm2": "HuggingFaceTB/SmolLM2-135M",
    "real_bert": "google-bert/bert-base-uncased",
    "real_t5": "google-t5/t5-small",
    "real_mistral": None,
}


def wrap(backend, **options):
    from transformers import PreTrainedTokenizerFast

    names = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **(names | options))


@cache
def named(name, shared=None):
    """A transformers tokenizer that tests share, and so must not change."""
    from stages.tokens.loading import load_tokenizer

    return wrap(TOYS[name]()) if name in TOYS else load_tokenizer(REAL[name] or shared / "tokenizers/mistral-7b-v0.1")
