import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stages.messages import UserError
from stages.windows.samplers import interleave, shares


@given(st.lists(st.integers(0, 50), min_size=1, max_size=6).filter(any), st.integers(0, 300))
def test_shares_add_up_and_stay_within_one_of_their_quota(weights, nsamples):
    counts = shares(weights, nsamples)
    assert sum(counts) == nsamples
    assert np.abs(counts - np.array(weights) * nsamples / sum(weights)).max() < 1


def test_ties_go_to_the_earlier_source_however_weights_are_written():
    assert shares([1, 1, 1], 128) == [43, 43, 42]
    assert shares([0.3, 0.1], 2) == shares([3, 1], 2) == [2, 0]


@pytest.mark.parametrize("weights", [[], [0, 0], [2, -1], [float("nan")], [float("inf")]])
def test_bad_weights_are_refused(weights):
    with pytest.raises(UserError, match="weights"):
        shares(weights, 4)


def test_interleaving_keeps_every_row_and_follows_the_seed():
    rows = np.arange(40).reshape(20, 2)
    mixed = interleave([rows[:15], rows[15:]], 0).tolist()
    assert sorted(mixed) == rows.tolist() != mixed
    assert mixed == interleave([rows], 0).tolist() != interleave([rows], 1).tolist()
