import itertools
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stages.messages import UserError
from stages.util.ragged import Ragged
from stages.util.spans import Spans
from stages.windows import chunkers, specials
from tests.windows import plain

PLAIN = {
    "pack": lambda documents, *sizes: plain.packed(list(itertools.chain(*documents)), *sizes),
    "documents": plain.per_document,
    "mistral_auto": plain.mistral_auto,
    "mistral_indexed": plain.mistral_indexed,
}


def numbered(lengths):
    tokens = itertools.count()
    return [list(itertools.islice(tokens, length)) for length in lengths]


def windows(documents, chunker, seqlen, stride):
    tokens = Ragged.of(documents)
    plan, counts = chunkers.chunk(tokens.offsets, chunker, seqlen, stride)
    ids = [plan.window(tokens.values, index).tolist() for index in range(len(plan))]
    assert counts == {"windows": len(ids), "tokens_dropped": len(tokens.values) - len(set(itertools.chain(*ids)))}
    return [(row, [-100] * skip + row[skip:]) for row, skip in zip(ids, plan.score_from.tolist(), strict=True)]


@pytest.mark.parametrize("chunker", PLAIN)
@pytest.mark.parametrize("rows", [0, 1, 2, 7, 1000, 1001, 2300])
def test_windows_equal_the_plain_rule(chunker, rows):
    rng = random.Random(rows)
    for _ in range(40 if rows < 10 else 3):
        documents = numbered(rng.choice([0, 1, rng.randrange(20)]) for _ in range(rows))
        seqlen = rng.randint(1, 12)
        stride = rng.randint(1, seqlen)
        assert windows(documents, chunker, seqlen, stride) == PLAIN[chunker](documents, seqlen, stride)


@pytest.mark.parametrize(
    ("chunker", "total", "seqlen", "stride", "expected"),
    [
        ("mistral_indexed", 10, 4, 4, "0123 4567"),
        ("mistral_indexed", 3, 4, 4, ""),
        ("mistral_indexed", 11, 4, 3, "0123 -456 -789"),
        ("mistral_indexed", 9, 4, 2, "0123 --45"),
        ("mistral_indexed", 9, 4, 3, "0123 -456 -78"),
        ("mistral_auto", 9, 4, 2, "0123 --45 --67"),
        ("mistral_auto", 9, 4, 3, "0123 -456"),
        ("documents", 10, 4, None, "0123 4567 89"),
        ("glm", 8, 6, 2, "01234 ---56 ---7"),
        ("glm", 8, 6, None, "01234 567"),
    ],
)
def test_worked_examples(chunker, total, seqlen, stride, expected):
    labels = [labels for _, labels in windows(numbered([total]), chunker, seqlen, stride)]
    assert ["".join("-" if label < 0 else str(label) for label in row) for row in labels] == expected.split()


def test_packing_loses_only_the_final_remainder():
    offsets = np.arange(2501) * 3
    assert chunkers.chunk(offsets, "pack", 7)[1]["tokens_dropped"] == 7500 % 7
    assert chunkers.chunk(offsets, "mistral_auto", 7)[1]["tokens_dropped"] == 2 * (3000 % 7) + 1500 % 7


def test_offsets_past_32_bits():
    plan, _ = chunkers.chunk(np.array([0, 2**33 + 5]), "pack", 2**30)
    assert plan.start[-1] == 7 * 2**30


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(("pack", 4, 5), "stride=5"), (("pack", 4, 0), "stride=0"), (("glm", 1), "seqlen=1")],
)
def test_bad_settings_are_named(arguments, cause):
    with pytest.raises(UserError, match=cause):
        chunkers.chunk(np.array([0, 9]), *arguments)


@given(
    st.lists(st.tuples(st.integers(0, 9), *[st.booleans()] * 3), min_size=1, max_size=8),
    st.integers(1, 12),
    st.sampled_from([0, 70_000]),
)
def test_an_edit_equals_the_same_on_lists(tmp_path_factory, cases, block, token):
    lengths, loses_first, gets_bos, gets_eos = map(np.array, zip(*cases, strict=True))
    documents, out = numbered(lengths.tolist()), tmp_path_factory.mktemp("edited")
    ids = Ragged.of(documents, np.uint16)
    edit = specials.Edit(ids.offsets[:-1][loses_first & (lengths > 0)], gets_bos, gets_eos, 7, token)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(specials, "BLOCK", block)
        edit.write(ids, Spans(), out)
    expected = [
        [7] * bos + list(one[lost:]) + [token] * eos for one, (_, lost, bos, eos) in zip(documents, cases, strict=True)
    ]
    assert [one.tolist() for one in Ragged.open(out)] == expected
