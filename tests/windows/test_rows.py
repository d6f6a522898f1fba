"""The samplers of the compression repositories, each beside its rule written out."""

import random

import numpy as np
import pytest
from datasets import Dataset

from stages.messages import UserError
from stages.util.ragged import Ragged
from stages.windows import rows, samplers

RNG = random.Random(0)
DOCUMENTS = [[RNG.randrange(50) for _ in range(RNG.choice([0, 3, 8, 9, 20, 513]))] for _ in range(60)]
DOCUMENTS[7:30:4] = [[1, 2, 3, 7, 7, 7, 7, 7, 9], [1, 2, 3, 4, 7, 7, 7, 7, 9]] * 3
TOKENS = Ragged.of(DOCUMENTS)
ROWS = rows.Rows(TOKENS.__getitem__, TOKENS.lengths + 2)


def shuffled(documents, seed):
    return [documents[index] for index in Dataset.from_dict({"i": range(len(documents))}).shuffle(seed=seed)["i"]]


def drawn(sampler, nsamples, seqlen=8, source=ROWS):
    ids, counts = sampler(source, nsamples, seqlen, 42)
    return [row.tolist() for row in samplers.unpadded(ids)], counts


def test_shuffled_rows_are_cut_but_not_padded():
    assert drawn(rows.shuffled_rows, 20)[0] == [ids[:8] for ids in shuffled(DOCUMENTS, 42) if ids][:20]


def test_first_rows_are_shuffled_among_themselves():
    samples, counts = drawn(rows.first_rows, 20)
    assert samples == [ids[:8] for ids in shuffled(DOCUMENTS[:20], 42) if ids]
    assert counts["missing"] == DOCUMENTS[:20].count([])


def test_truncation_keeps_a_closing_token():
    source = rows.Rows(TOKENS.__getitem__, TOKENS.lengths, closing=1)
    expected = [ids if len(ids) <= 8 else ids[:7] + ids[-1:] for ids in shuffled(DOCUMENTS, 42) if ids]
    assert drawn(rows.shuffled_rows, 100, source=source)[0] == expected


def test_document_heads_leave_out_short_and_repetitive_rows():
    heads = [ids[:8] for ids in shuffled(DOCUMENTS, 42) if len(ids) >= 8 and ids[:8].count(ids[7]) <= 4]
    samples, counts = drawn(rows.document_heads, 100)
    assert samples == heads and counts["missing"] == 100 - len(heads)
    assert [1, 2, 3, 4, 7, 7, 7, 7] in samples and [1, 2, 3, 7, 7, 7, 7, 7] not in samples


def test_packed_rows_fill_whole_blocks():
    stream = sum([ids for ids in shuffled(DOCUMENTS, 42) if 0 < len(ids) <= 512][:10], [])
    assert drawn(rows.packed_rows, 10)[0] == [stream[start : start + 8] for start in range(0, len(stream) - 7, 8)]


@pytest.mark.parametrize(
    ("sampler", "cause"), [(rows.document_heads, "No row has"), (rows.packed_rows, "Raise nsamples")]
)
def test_no_sample_at_all_is_an_error(sampler, cause):
    with pytest.raises(UserError, match=cause):
        drawn(sampler, 2, seqlen=600)


def test_distinct_documents_are_used_once_and_then_run_out():
    long = [index for index, ids in enumerate(DOCUMENTS) if len(ids) >= 20]
    rng, used, expected = random.Random(1), set(), []
    while len(expected) < len(long):
        index = rng.randint(0, len(DOCUMENTS) - 1)
        if index in long and index not in used:
            used.add(index)
            expected.append(DOCUMENTS[index][rng.randint(0, len(DOCUMENTS[index]) - 20) :][:20])

    def draw(nsamples):
        return samplers.from_documents(
            60, ROWS.tokens_of, ROWS.max_tokens, nsamples, 20, random.Random(1), distinct=True
        )

    assert draw(len(long))[0].tolist() == expected
    with pytest.raises(UserError, match=f"Only {len(long)} documents"):
        draw(len(long) + 1)


def test_a_split_stream_keeps_its_last_tenth_for_validation():
    starts = samplers.from_split_stream(100, 500, 500, 8, random.Random(0)).start
    assert (starts[:500].min(), starts[:500].max(), starts[500:].min(), starts[500:].max()) == (0, 81, 81, 91)
    with pytest.raises(UserError, match="too few to split"):
        samplers.from_split_stream(9, 1, 1, 8, random.Random(0))


def test_characters_are_counted_as_python_counts_them(monkeypatch):
    monkeypatch.setattr(samplers, "_BLOCK", 7)
    text = "".join(RNG.choices("aé字🙂", k=90))

    def encode(piece):
        return np.array(list(map(ord, piece[::8])))

    rng = random.Random(3)
    every = [encode(text[rng.randint(0, 90 - 4 - 1) :][:40]) for _ in range(31)]
    ids, counts = samplers.from_characters(Ragged.of_texts([text]), encode, 30, 4, random.Random(3))
    assert ids.tolist() == [row[:4].tolist() for row in every if len(row) >= 4][:-1]
    assert counts["lost_draws"] == [draw for draw, row in enumerate(every) if len(row) < 4] != []
