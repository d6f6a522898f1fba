import pickle
import random
import tracemalloc
from types import SimpleNamespace

import gigatoken
import numpy as np
import pytest

from stages.messages import DataWarning, UserError
from stages.tokens import engine, shards, text8
from stages.tokens.encoder import write_tokens
from stages.tokens.tokenizer import as_tokenizer
from stages.util.executor import Executor
from stages.util.ragged import Ragged, RaggedWriter
from tests.tokens import toys

TEXTS = ["", toys.PROSE[:3000], "", "a", toys.awkward(random.Random(0), 900), *toys.PROSE[:1500].split("\n"), ""]


def stored(texts, folder):
    with RaggedWriter(folder, np.uint8) as writer:
        for text in texts:
            writer.write(text.encode(), [len(text.encode())])
    return Ragged.open(folder)


def lists(folder):
    tokens = Ragged.open(folder)
    return [tokens[index].tolist() for index in range(len(tokens))]


@pytest.mark.parametrize("tokenizer", ["gpt2", "mistral", "wordpiece"], indirect=True)
def test_files_are_the_same_whatever_the_shards_and_workers(tokenizer, tmp_path, request):
    documents = stored(TEXTS, tmp_path / "text")
    counts = write_tokens(as_tokenizer(tokenizer).encoder(), documents, tmp_path / "whole", Executor())
    request.getfixturevalue("eager")
    sent = pickle.loads(pickle.dumps(as_tokenizer(tokenizer).encoder(workers=2)))
    assert write_tokens(sent, documents, tmp_path / "parts", Executor(checkpoints=tmp_path / "scratch")) == counts
    assert lists(tmp_path / "parts") == lists(tmp_path / "whole") == tokenizer(TEXTS).input_ids


def test_an_interrupted_run_resumes_from_its_finished_shards(eager, tmp_path, monkeypatch):
    encoder, documents = as_tokenizer(toys.named("mistral")).encoder(), stored(TEXTS, tmp_path / "text")
    encode_shard, calls = encoder.encode_shard, []

    def interrupted_once(documents, shard):
        calls.append(shard)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return encode_shard(documents, shard)

    monkeypatch.setattr(encoder, "encode_shard", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        write_tokens(encoder, documents, tmp_path / "out", Executor(checkpoints=tmp_path / "scratch"))
    write_tokens(encoder, documents, tmp_path / "out", Executor(checkpoints=tmp_path / "scratch"))
    assert calls[4:] == encoder.shards(documents)[3:]
    assert lists(tmp_path / "out") == toys.named("mistral")(TEXTS).input_ids


def test_one_huge_line_is_tokenized_in_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 1 << 16)
    documents = stored([" ".join(toys.PROSE[:200_000].split()) * 40], tmp_path / "text")
    encoder = as_tokenizer(toys.named("gpt2")).encoder()
    assert encoder.engine.fast
    tracemalloc.start()
    write_tokens(encoder, documents, tmp_path / "out", Executor())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(Ragged.open(tmp_path / "out")) == 1
    assert peak < len(documents.values) / 3


def test_special_tokens_in_the_text_are_counted_or_read_as_text(tmp_path):
    documents = stored(["the <unk> rose N", "<unk> \U0010fffd x\U00031351 </s>"], tmp_path / "text")
    for name in ("mistral", "wordpiece"):  # both add <s>, and the second gives <unk> for unknown characters
        counts = write_tokens(as_tokenizer(toys.named(name)).encoder(), documents, tmp_path / "out", Executor())
        assert counts == {"<unk>": 2, "</s>": 1}
    counts = write_tokens(
        as_tokenizer(toys.named("mistral")).encoder(specials_as_text=True), documents, tmp_path / "out", Executor()
    )
    assert counts == {}
    assert 0 not in Ragged.open(tmp_path / "out").values


@pytest.fixture
def wrong_on(monkeypatch, eager):
    """Makes the fast engine give a wrong id for texts that hold some bytes."""
    from_json = gigatoken.Tokenizer.from_json

    def spoil(marker):
        def load(text):
            real = from_json(text)
            return SimpleNamespace(backend=SimpleNamespace(encode=lambda data: real.encode(data) + (marker in data)))

        monkeypatch.setattr(gigatoken.Tokenizer, "from_json", load)

    engine.engine_for.cache_clear()
    yield spoil
    engine.engine_for.cache_clear()


def test_an_engine_that_fails_the_probe_is_never_used(wrong_on):
    wrong_on("é".encode())
    tokenizer = toys.named("gpt2")
    assert as_tokenizer(tokenizer).encoder().encode_all(["é"])[0].tolist() == tokenizer("é").input_ids
    assert as_tokenizer(tokenizer).encoder().engine.fast is None


def test_an_engine_caught_on_real_text_has_all_its_shards_redone(wrong_on, tmp_path):
    wrong_on(b"zebra")
    # The first mistake lies between the excerpts that are checked.
    texts = ["a", "zebra", *"bcdef", *["one zebra"] * 9]
    tokenizer = toys.named("gpt2")
    with pytest.warns(DataWarning, match="different ids for 'one zebra"):
        write_tokens(
            as_tokenizer(tokenizer).encoder(),
            stored(texts, tmp_path / "text"),
            tmp_path / "out",
            Executor(checkpoints=tmp_path),
        )
    assert lists(tmp_path / "out") == tokenizer(texts).input_ids


def test_text8_has_27_symbols(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 2)
    write_tokens(text8.Text8Encoder(), stored(["ab z", "", " y"], tmp_path / "text"), tmp_path / "out", Executor())
    assert lists(tmp_path / "out") == [[0, 1, 26, 25], [], [text8.PAD, 24]]


@pytest.mark.parametrize("character", "A{\né")
def test_text8_refuses_other_characters(character):
    with pytest.raises(UserError) as refusal:
        text8.encode(Ragged.of_texts([f"ab{character}c"]).values)
    assert f"has {character!r}" in str(refusal.value)
