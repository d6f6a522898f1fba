"""The choice of types, beside trying every choice."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stages.allocation.knapsack import Knapsack, Option

BITS = {"two": 2.1, "three": 3.4, "four": 4.25, "four and a half": 4.5, "six": 6.5, "eight": 8.5}


def options_for(sizes, seed):
    rng = np.random.default_rng(seed)
    return {
        f"tensor {index}": [
            Option(int(size * bits), scale * size * 4**-bits * rng.uniform(0.8, 1.2), name)
            for name, bits in BITS.items()
        ]
        for index, (size, scale) in enumerate(zip(sizes, rng.lognormal(0, 1, len(sizes)), strict=True))
    }


def totals(options, chosen):
    return np.sum([one[:2] for name, some in options.items() for one in some if one.type == chosen[name]], 0)


@given(st.integers(0, 1000), st.floats(0, 1))
def test_a_choice_fits_and_none_of_its_size_is_much_better(seed, share):
    options = options_for([4000, 1000, 300, 300, 100], seed)
    knapsack = Knapsack(options)
    room = int(knapsack.min_bytes + share * (knapsack.max_bytes - knapsack.min_bytes))
    size, kl = totals(options, knapsack.choose(room))
    every = np.array([[one[:2] for one in choice] for choice in itertools.product(*options.values())]).sum(1)
    assert size <= room and kl <= 1.2 * every[every[:, 0] <= size, 1].min()


@pytest.mark.parametrize("share", [0.05, 0.3, 0.5, 0.9])
def test_a_model_s_worth_of_tensors_fills_the_room_and_lies_on_the_curve(share):
    options = options_for([30_000, *[2000, 1000, 250] * 60], 0)
    knapsack = Knapsack(options)
    room = int(knapsack.min_bytes + share * (knapsack.max_bytes - knapsack.min_bytes))
    size, kl = totals(options, knapsack.choose(room))
    bound = np.interp(room, *knapsack.curve())  # which mixes two types of one tensor
    assert 0.995 * room <= size <= room and bound <= kl <= 1.1 * bound
