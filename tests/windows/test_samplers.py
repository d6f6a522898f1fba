import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stages.messages import UserError
from stages.windows import chunkers, samplers


def draw(lengths, nsamples, seqlen, rng, slack=0, **options):
    """Token `t` of document `d` is 1000 d + t. Also returns how often each document was tokenized."""
    calls = Counter()

    def tokens_of(index):
        calls[index] += 1
        return 1000 * index + np.arange(lengths[index])

    most = np.array(lengths, np.int64) + slack
    return *samplers.from_documents(len(lengths), tokens_of, most, nsamples, seqlen, rng, **options), calls


@given(st.lists(st.integers(0, 20), max_size=30), st.integers(0, 99), st.sampled_from([0, 5, 10**9]), st.booleans())
def test_documents_are_drawn_as_the_plain_loop_draws(lengths, seed, slack, longer):
    lengths, ours, theirs = [*lengths, 11], random.Random(seed), random.Random(seed)
    samples, counts, calls = draw(lengths, 6, 10, ours, slack, longer=longer)
    skipped = set()
    for sample in samples:
        while lengths[index := theirs.randint(0, len(lengths) - 1)] < 10 + longer:
            skipped.add(index)
        start = 1000 * index + (theirs.randint(0, lengths[index] - 11) if lengths[index] > 10 else 0)
        assert sample.tolist() == list(range(start, start + 10))
    assert ours.getstate() == theirs.getstate()
    assert counts == {"skipped": len(skipped)}
    assert set(calls.values()) == {1}


def test_a_document_of_exactly_seqlen_is_taken_whole():
    assert draw([8], 2, 8, random.Random(0))[0].tolist() == [list(range(8))] * 2


@pytest.mark.parametrize("slack", [0, 3, 10**9])
def test_no_long_document_fails_with_the_longest_length(slack):
    with pytest.raises(UserError, match=r"seqlen=8.*longest has 7\b"):
        draw([3, 7, 5], 1, 8, random.Random(0), slack)


def test_an_empty_corpus_and_one_short_of_longer_fail_too():
    with pytest.raises(UserError, match="longest has 0"):
        draw([], 1, 8, random.Random(0))
    with pytest.raises(UserError, match="takes 9 tokens, and the longest has 8"):
        draw([8], 1, 8, random.Random(0), longer=True)


def test_long_documents_are_never_skipped():
    samples, counts, _ = draw([20] * 4, 4, 8, random.Random(0))
    assert (samples.shape, counts) == ((4, 8), {"skipped": 0})


def test_the_bound_spares_short_documents_and_a_rare_long_one_is_found():
    samples, _, calls = draw([3] * 9999 + [9], 2, 8, random.Random(0))
    assert calls == {9999: 1}
    assert samples[:, 0].tolist() == [9_999_000] * 2


def test_stream_windows_start_where_randint_says():
    ours, theirs = random.Random(3), random.Random(3)
    samples = samplers.gather(np.arange(100, dtype=np.uint16), samplers.from_stream(100, 5, 8, ours), 8)
    starts = [theirs.randint(0, 91) for _ in range(5)]
    assert samples.dtype == np.int64
    assert samples.tolist() == [list(range(start, start + 8)) for start in starts]
    assert ours.getstate() == theirs.getstate()


def test_a_stream_needs_one_window():
    assert samplers.from_stream(8, 2, 8, random.Random(0)).start.tolist() == [0, 0]
    with pytest.raises(UserError, match="7 tokens.*seqlen=8"):
        samplers.from_stream(7, 2, 8, random.Random(0))
    with pytest.raises(UserError, match="seqlen must be positive"):
        samplers.from_stream(7, 2, 0, random.Random(0))


def test_chunks_are_full_and_never_repeated():
    plan, _ = chunkers.chunk(np.array([0, 10, 13, 21]), "documents", 4)
    assert sorted(samplers.from_chunks(plan, 4, 4, random.Random(0)).start) == [0, 4, 13, 17]
    with pytest.raises(UserError, match="4 full chunks.*nsamples=5"):
        samplers.from_chunks(plan, 5, 4, random.Random(0))


@pytest.mark.parametrize("has_a_long_one", [False, True])
def test_many_short_documents_are_counted_together_and_a_long_one_among_them_is_found(has_a_long_one):
    lengths, alone = np.full(20_000, 3), set()
    lengths[7] = 9 if has_a_long_one else 3

    def draw():
        def tokens_of(index):
            alone.add(index)
            return np.arange(lengths[index])

        return samplers.from_documents(
            len(lengths), tokens_of, np.arange(20_000) + 10, 1, 8, random.Random(0), lengths_of=lengths.take
        )

    if has_a_long_one:
        assert draw()[0].tolist() == [list(range(8))]
    else:
        with pytest.raises(UserError, match="the longest has 3"):
            draw()
        assert len(alone) <= 4000
