"""Every way of encoding gives the ids of one call to the tokenizer."""

import pickle
import random

import numpy as np
import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from stages.messages import DataWarning
from stages.tokens import engine, fast_engine
from stages.tokens.backend import Backend
from stages.tokens.tokenizer import as_tokenizer
from stages.util.ragged import Ragged
from tests.tokens import toys

pytestmark = pytest.mark.filterwarnings("error:gigatoken and tokenizers")
EVERY = pytest.mark.parametrize("tokenizer", [*toys.TOYS, *toys.REAL], indirect=True)


def documents(seed, count=60):
    rng = random.Random(seed)
    return ["", *(toys.awkward(rng, rng.choice([0, 1, 3, 10, 40, 200])) for _ in range(count)), toys.PROSE[:2000], ""]


def assert_exact(encoder, tokenizer, texts, **options):
    tokens = encoder.encode_all(texts)
    assert len(tokens) == len(texts)
    for index, text in enumerate(texts):
        assert tokens[index].tolist() == tokenizer(text, verbose=False, **options).input_ids, ascii(text)


@EVERY
@pytest.mark.filterwarnings("ignore:.*go to the tokenizer at once")
def test_cut_parallel_and_fast_ids_equal_one_call(tokenizer, eager, monkeypatch):
    assert_exact(as_tokenizer(tokenizer).encoder(), tokenizer, documents(0))
    monkeypatch.setattr(engine, "WORTH_THREADS", 0)
    assert_exact(as_tokenizer(tokenizer).encoder(), tokenizer, documents(6, 20))
    for text in ("", " a b ", toys.PROSE[:3000], toys.PROSE[:1200] + "".join(documents(5, 10))):
        assert as_tokenizer(tokenizer).encoder().encode(text).tolist() == tokenizer(text, verbose=False).input_ids
    plain = as_tokenizer(tokenizer).encoder()
    plain.use_fast_engine = False
    assert_exact(plain, tokenizer, documents(1))
    plain = as_tokenizer(tokenizer).encoder(workers=2, add_special_tokens=False)
    plain.use_fast_engine = False
    assert_exact(plain, tokenizer, documents(2, 10), add_special_tokens=False)

    texts = documents(3) + ["\ufdfa" * 9, "\u0958" * 9, "<s>a" * 9]
    lengths = [len(ids) for ids in tokenizer(texts, verbose=False).input_ids]
    assert (
        as_tokenizer(tokenizer).encoder().max_tokens(np.array([len(text.encode()) for text in texts])) >= lengths
    ).all()


@pytest.mark.newest
@pytest.mark.parametrize("tokenizer", ["flagged", "neox", "always", "wordpiece", "real_mistral"], indirect=True)
def test_special_tokens_can_be_read_as_text(tokenizer, eager):
    texts = [*documents(4), "the <unk> rose N"]
    assert_exact(as_tokenizer(tokenizer).encoder(specials_as_text=True), tokenizer, texts, split_special_tokens=True)


@pytest.mark.parametrize(
    "tokenizer",
    ["gpt2", "neox", "missing_bytes", "mistral", "real_gpt2", pytest.param("real_smollm2", marks=pytest.mark.newest)],
    indirect=True,
)
def test_the_fast_engine_takes_ordinary_text(tokenizer, eager, monkeypatch):
    encoder = as_tokenizer(tokenizer).encoder()
    slow = []
    encode_slowly = encoder.engine._encode_slowly
    monkeypatch.setattr(encoder.engine, "_encode_slowly", lambda *args: slow.extend(args[0]) or encode_slowly(*args))
    assert_exact(encoder, tokenizer, [toys.PROSE[:5000] + " a\x04b café “so” 🙂 " + toys.PROSE[:5000]])
    assert 0 < len(b"".join(slow)) < 100


@pytest.mark.parametrize("tokenizer", ["single_digits"], indirect=True)
def test_the_fast_engine_needs_no_step_for_single_digits(tokenizer, eager):
    encoder, rng = as_tokenizer(tokenizer).encoder(), random.Random(0)
    atoms = [" ", " ", "  ", "\n", "\t", "\xa0", "\u3000", "1", "23", "½", "٣", "the", "'s", ".", "字"]
    texts = ["".join(rng.choices(atoms, k=rng.choice([3, 6, 400]))) for _ in range(600)]
    assert encoder.engine.fast.first_difference(["the   1"]) and not len(encoder.engine.fast.fallback.find(b"a 1\n2"))
    assert_exact(encoder, tokenizer, texts)
    assert as_tokenizer(toys.named("digits")).encoder().engine.fast is None  # it has tokens such as "10"


@pytest.mark.parametrize("tokenizer", ["neox", "mistral", "single_digits"], indirect=True)
def test_the_engines_agree_on_every_proven_character(tokenizer):
    fast = as_tokenizer(tokenizer).encoder().engine.fast
    # The ideographs and syllables that are skipped lie inside ranges of one kind.
    points = [*range(0x3500), *range(0x3500, 0xF900, 17), *range(0xF900, 0x20000), *range(0x20000, 0x110000, 257)]
    proven = list(filter(fast.fallback.is_safe, map(chr, points)))
    texts = ["".join(f"a{c}1{c}. {c}  {c}" for c in proven[start : start + 50]) for start in range(0, len(proven), 50)]
    texts = [text for text in texts if not len(fast.fallback.find(text.encode()))]
    assert len(texts) > 290
    assert len(proven) > 15_000
    assert fast.first_difference(texts) is None


@pytest.mark.parametrize(
    "options",
    [
        {"pattern": r"\S+ \S+|\s+|\S+"},
        {"normalizer": normalizers.Replace("e o", "!")},
        {"normalizer": normalizers.Replace(Regex("^."), "")},
        {"pre_tokenizer": pre_tokenizers.ByteLevel(False, use_regex=False)},
    ],
)
def test_a_backend_that_is_not_understood_is_not_cut(options, eager):
    tokenizer = toys.wrap(toys.byte_level(**options))
    with pytest.warns(DataWarning, match="at once"):
        assert_exact(as_tokenizer(tokenizer).encoder(), tokenizer, [toys.PROSE[:3000], "a b"])


@pytest.mark.parametrize("tokenizer", ["gpt2", "mistral", "wordpiece"], indirect=True)
@pytest.mark.parametrize("text", ["你好世界，再见。" * 200, "12,345,6\n" * 400, "привет мир " * 200])
def test_text_without_english_words_is_cut_too(tokenizer, text, eager):
    encoder = as_tokenizer(tokenizer).encoder()
    assert_exact(encoder, tokenizer, [text])
    assert len(encoder.shards(Ragged.of_texts([text]))) > 5


def test_a_tokenizer_without_a_backend_is_called():
    from transformers import ByT5Tokenizer

    tokenizer = ByT5Tokenizer()
    assert_exact(as_tokenizer(tokenizer).encoder(), tokenizer, documents(5, 5))
    assert as_tokenizer(tokenizer).encoder(add_special_tokens=False).encode("ab").tolist() == [100, 101]
    assert as_tokenizer(tokenizer).encoder().max_tokens(np.array([1]))[0] > 1 << 40


@pytest.mark.parametrize("tokenizer", list(toys.TOYS), indirect=True)
def test_short_and_long_texts_are_scanned_alike_for_the_fallback(tokenizer, monkeypatch):
    backend = Backend(as_tokenizer(tokenizer).frozen.backend)
    texts = [text.encode() for text in documents(7)] * 2  # the second time, every character has its verdict
    found = []
    for short in (1 << 20, -1):
        monkeypatch.setattr(fast_engine, "_SHORT", short)
        finder = fast_engine.FallbackFinder(backend, False, set())
        found.append([finder.find(text).tolist() for text in texts])
    assert found[0] == found[1] and any(found[0]) and not all(found[0])


@pytest.mark.parametrize("tokenizer", list(toys.TOYS)[:1], indirect=True)
def test_an_encoder_looks_its_engine_up_once_and_is_pickled_without_it(tokenizer):
    """A lookup compares megabytes of JSON, and a draw encodes thousands of documents."""
    encoder = as_tokenizer(tokenizer).encoder()
    unused, ids, lookups = pickle.dumps(encoder), encoder.encode("a b").tolist(), engine.engine_for.cache_info()
    assert encoder.encode("a b").tolist() == ids and engine.engine_for.cache_info() == lookups
    assert pickle.dumps(encoder) == unused


def test_no_documents_give_no_ids():
    tokens = as_tokenizer(toys.named("mistral")).encoder().encode_all([])
    assert (len(tokens), len(tokens.values), tokens.values.dtype) == (0, 0, np.uint16)


def test_ids_past_65535_survive(eager):
    backend = Tokenizer(models.WordLevel({"<unk>": 0, "<s>": 1, "</s>": 2, "a": 3, "b": 70_000}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    assert as_tokenizer(toys.wrap(backend)).encoder().encode("a b c").tolist() == [3, 70_000, 0]
