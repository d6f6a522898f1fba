import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stages.messages import UserError
from stages.util.ragged import Ragged
from stages.windows import protocols

BOS, EOS = 900, 901
PLAIN = {"bos": BOS, "eos": EOS, "adds_bos": False}
ADDS_BOS = PLAIN | {"adds_bos": True}
TEN = [list(range(10))]


def cut(documents, windows, seqlen=4, specials=PLAIN, limit=None, **settings):
    """Each window as (tokens, scored tokens)."""
    ids = Ragged.of(documents)
    plan = protocols.plan(ids.offsets, windows, seqlen=seqlen, specials=specials, **settings).first_groups(limit)
    tokens = [plan.window(ids.values, index).tolist() for index in range(len(plan))]
    return [(window, window[len(window) - scored :]) for window, scored in zip(tokens, plan.scored, strict=True)]


def scored(*args, **settings):
    return [targets for _, targets in cut(*args, **settings)]


def test_gptq_drops_the_tail_and_each_first_token():
    assert cut(TEN, "disjoint") == [([0, 1, 2, 3], [1, 2, 3]), ([4, 5, 6, 7], [5, 6, 7])]


def test_sliding_scores_only_what_is_new():
    assert scored(TEN, "sliding", stride=4) == [[1, 2, 3], [5, 6, 7], [9]]
    assert cut(TEN, "sliding", stride=2) == [
        ([0, 1, 2, 3], [1, 2, 3]),
        ([2, 3, 4, 5], [4, 5]),
        ([4, 5, 6, 7], [6, 7]),
        ([6, 7, 8, 9], [8, 9]),
    ]
    assert cut(TEN, "sliding") == cut(TEN, "sliding", stride=2)


def test_a_last_window_of_one_token_is_left_out():
    assert scored([range(9)], "sliding", stride=4) == [[1, 2, 3], [5, 6, 7]]


def test_eight_tokens_give_six_losses_or_with_overlap_all_seven():
    assert sum(map(len, scored([range(8)], "disjoint"))) == 6
    assert sum(scored([range(8)], "sliding", stride=3), []) == [1, 2, 3, 4, 5, 6, 7]


def test_rolling_scores_every_token_and_fills_the_last_input():
    assert cut(TEN, "rolling") == [
        ([BOS, 0, 1, 2, 3], [0, 1, 2, 3]),
        ([3, 4, 5, 6, 7], [4, 5, 6, 7]),
        ([5, 6, 7, 8, 9], [8, 9]),
    ]


def test_only_rolling_scores_the_tokenizers_bos_as_the_harness_does():
    assert cut([[BOS, 1, 2]], "rolling", specials=ADDS_BOS) == [([BOS, BOS, 1, 2], [BOS, 1, 2])]
    assert cut([[BOS, 1, 2]], "sliding", specials=ADDS_BOS) == [([BOS, 1, 2], [1, 2])]


def test_llama_cpp_scores_past_the_middle_and_overwrites_with_bos():
    assert cut(TEN, "second_half") == [([0, 1, 2, 3], [3]), ([4, 5, 6, 7], [7])]
    assert cut(TEN, "second_half", specials=ADDS_BOS) == [([BOS, 1, 2, 3], [3]), ([BOS, 5, 6, 7], [7])]
    assert [len(targets) for targets in scored([range(1024)], "second_half", 512)] == [255, 255]


def test_glm_windows_are_one_shorter_than_seqlen():
    assert cut([range(1, 9)], "overlapping", 6, stride=2) == [
        ([1, 2, 3, 4, 5], [2, 3, 4, 5]),
        ([3, 4, 5, 6, 7], [6, 7]),
        ([5, 6, 7, 8], [8]),
    ]


def test_passages_keep_their_end_and_an_empty_context_gets_a_prefix():
    windows = cut([[1, 2, 3], range(10), [5, 6], [7]], "passages", context=np.array([2, 8, 0, 1]))
    assert windows == [([1, 2, 3], [3]), ([5, 6, 7, 8, 9], [8, 9]), ([BOS, 5, 6], [5, 6])]


def test_bos_in_every_window():
    expected = [([BOS, *range(start, start + 4)], list(range(start, start + 4))) for start in (0, 4, 8)]
    assert cut([range(12)], "disjoint", bos="window") == expected


def test_eos_stands_in_for_a_missing_bos_and_zero_is_a_token():
    assert cut([[1, 2]], "sliding", bos="document", specials=PLAIN | {"bos": None}) == [([EOS, 1, 2], [1, 2])]
    assert cut([[1, 2]], "sliding", bos="document", specials=PLAIN | {"bos": 0}) == [([0, 1, 2], [1, 2])]
    assert cut([[1, 2]], "rolling", bos="none", specials=PLAIN | {"bos": None, "eos": None}) == [([1, 2], [2])]


def test_limit_counts_windows_or_the_documents_that_score_something():
    assert scored(TEN, "sliding", limit=2) == [[1, 2, 3], [4, 5]]
    assert scored([range(5), [], [7], [8]], "rolling", limit=2) == [[0, 1, 2, 3], [4], [7]]
    assert cut(TEN, "disjoint", limit=99) == cut(TEN, "disjoint")


def test_offsets_past_32_bits():
    plan = protocols.plan(np.array([2**33, 2**33 + 8]), "disjoint", seqlen=4, specials=PLAIN)
    assert plan.start.tolist() == [2**33, 2**33 + 4]


@pytest.mark.parametrize(
    ("documents", "windows", "settings", "message"),
    [
        ([[1, 2, 3]], "disjoint", {}, "has 3 tokens and seqlen is 4"),
        ([], "rolling", {}, "no window"),
        ([[1]], "sliding", {}, "no window"),
        ([range(7)], "second_half", {}, "8 tokens, and the text has 7"),
        (TEN, "sliding", {"stride": 5}, "stride=5 .* from 1 to 4"),
        (TEN, "sliding", {"stride": 0}, "stride=0"),
        (TEN, "overlapping", {"stride": 4}, "from 1 to 3"),
        (TEN, "disjoint", {"seqlen": 1}, "seqlen=1"),
        (TEN, "second_half", {"seqlen": 2}, "at least 3"),
        (TEN, "passages", {"context": np.array([5])}, "Passage 1 .* 5 tokens"),
        (TEN, "rolling", {"specials": {"bos": None, "eos": None, "adds_bos": False}}, "bos=none"),
    ],
)
def test_mistakes_are_named(documents, windows, settings, message):
    with pytest.raises(UserError, match=message):
        cut(documents, windows, **settings)


def guide(document, length, stride):
    previous = 0
    for begin in range(0, len(document), stride):
        end = min(begin + length, len(document))
        yield document[begin:end], document[max(previous, begin + 1) : end]
        previous = end
        if end == len(document):
            break


def harness(document, length):
    for done in range(0, len(document), length):
        end = min(done + length, len(document))
        yield [BOS, *document[:end]][-length - 1 :], document[done:end]


def glm(document, seqlen, stride):
    length = seqlen - 1
    for item in range(max(math.ceil((len(document) - length) / stride) + 1, 1)):
        text = document[item * stride : item * stride + length]
        yield text, text[max(length - stride, 1) if item else 1 :]


@st.composite
def corpora(draw):
    """Documents of distinct ids, of which one fills two windows, with a seqlen and a stride."""
    seqlen = draw(st.integers(3, 9))
    lengths = draw(st.permutations([2 * seqlen, *draw(st.lists(st.integers(0, 30), max_size=4))]))
    documents = [list(range(100 * index, 100 * index + length)) for index, length in enumerate(lengths)]
    return documents, seqlen, draw(st.integers(1, seqlen - 1))


@given(corpora())
def test_plans_equal_the_plain_loops(case):
    documents, seqlen, stride = case
    loops = {
        "sliding": lambda document: guide(document, seqlen, stride + 1),
        "disjoint": lambda document: (pair for pair in guide(document, seqlen, seqlen) if len(pair[0]) == seqlen),
        "rolling": lambda document: harness(document, seqlen),
        "overlapping": lambda document: glm(document, seqlen, stride),
    }
    for windows, loop in loops.items():
        expected = [pair for document in documents for pair in loop(document) if pair[1]]
        assert cut(documents, windows, seqlen, stride=stride + (windows == "sliding")) == expected


@given(corpora())
def test_a_bos_from_the_plan_equals_one_from_the_tokenizer(case):
    documents, seqlen, stride = case
    with_bos = [[BOS, *document] for document in documents]
    context = np.array([max(len(document) - 2, 0) for document in documents])
    for windows in ("disjoint", "sliding", "overlapping", "passages", "second_half"):
        bos = "window" if windows == "second_half" else "document"
        expected = cut(with_bos, windows, seqlen, ADDS_BOS, stride=stride, context=context + 1)
        assert cut(documents, windows, seqlen, stride=stride, bos=bos, context=context) == expected


@given(corpora(), st.sampled_from(protocols.BOS))
def test_inputs_fit_and_no_token_is_scored_twice_or_from_nothing(case, bos):
    documents, seqlen, stride = case
    for windows in protocols.WINDOWS:
        has_targets = windows in ("passages", "choices")
        context = np.array([max(len(document) - 2, 0) for document in documents]) if has_targets else None
        found = cut(documents, windows, seqlen, stride=stride, bos=bos, context=context)
        targets = [token for _, tokens in found for token in tokens]
        assert targets == sorted(set(targets)) and BOS not in targets
        for window, tokens in found:
            assert 0 < len(tokens) < len(window) <= seqlen + 1
            assert BOS not in window[1:]
            assert len({token // 100 for token in window if token != BOS}) == 1
            assert bos in ("tokenizer", "document") or (window[0] == BOS) == (bos == "window")
        if bos == "window" and windows in ("sliding", "rolling", "overlapping"):
            assert targets == sum(documents, [])
