"""Computes once what windows have in common at their start, such as a question's context and its shots.

A row of a batch holds a tree of tokens. Position ids and an attention mask give each token only its own window's past.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stages.models.context import context_of, original_context, text_setting
from stages.models.pytorch.forward import keeping_rope
from stages.models.pytorch.network import Network
from stages.scoring import batches
from stages.scoring.batches import TokenTree
from stages.scoring.devices import upload
from stages.scoring.session import is_out_of_memory
from stages.windows.plan import Plan

USUAL_ROW = 256  # tokens, after which a row takes no new question. Attention costs more in a longer one
MAX_WINDOW = 4096  # beyond this, the mask would be large
# Some models apply these to the places in a row, and the others leave them out when they are given a mask.
_ATTENTION_LIMITS = ("sliding_window", "attention_chunk_size", "window_size", "attention_window_size", "floor_scale")


@dataclass(frozen=True)
class TreeBatch(batches.Batch):
    position_ids: np.ndarray
    may_attend: np.ndarray  # [rows, tokens, tokens]

    def arguments(self, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
        is_hidden = ~upload(torch.from_numpy(self.may_attend), device)[:, None]
        mask = torch.zeros(is_hidden.shape, dtype=dtype, device=device).masked_fill_(is_hidden, torch.finfo(dtype).min)
        return {"position_ids": upload(torch.from_numpy(self.position_ids), device), "attention_mask": mask}


def max_row(config: Any, longest: int) -> int | None:
    """The most tokens that a row may hold under this config, or None if the longest window does not fit in one."""
    limits = [
        context_of(config).tokens,
        original_context(config),
        *(text_setting(config, key) for key in _ATTENTION_LIMITS),
    ]
    tokens = min(
        [
            max(USUAL_ROW, longest * 3 // 2) + longest,
            *(limit for limit in limits if isinstance(limit, int) and limit > 0),
        ]
    )
    return tokens if longest <= min(tokens, MAX_WINDOW) else None


def tree_batches(
    ids: np.ndarray, plan: Plan, row_limit: int, batch_tokens: int, batch_size: int | None
) -> Iterator[TreeBatch]:
    """The plan's windows in their order, in batches of at most `batch_size` windows or else about `batch_tokens`."""
    rows, first = [TokenTree()], 0
    for index in range(len(plan)):
        inputs = plan.window(ids, index)[:-1].tolist()
        # A long context, such as shots, is shared by several questions only if the row may grow past it.
        is_long_enough = len(rows[-1].tokens) >= max(USUAL_ROW, len(inputs) * 3 // 2)
        is_full = index - first == batch_size
        ends_row = is_full or (is_long_enough and plan.group[index] != plan.group[index - 1])
        if ends_row or not rows[-1].add(inputs, row_limit):
            padded = (len(rows) + 1) * max(len(inputs), *(len(row.tokens) for row in rows))
            if is_full or (not batch_size and padded > batch_tokens):
                yield _batch(ids, plan[first:index], rows)
                rows, first = [], index
            rows.append(TokenTree())
            rows[-1].add(inputs, row_limit)
    yield _batch(ids, plan[first:], rows)


def _batch(ids: np.ndarray, plan: Plan, rows: list[TokenTree]) -> TreeBatch:
    width = max(len(row.tokens) for row in rows)
    inputs, position_ids = np.zeros((2, len(rows), width), np.int64)
    may_attend = np.tile(np.eye(width, dtype=bool), (len(rows), 1, 1))
    positions, scored = [], iter(plan.scored.tolist())
    for number, row in enumerate(rows):
        inputs[number], done = row.tokens + row.tokens[-1:] * (width - len(row.tokens)), 0
        for path in map(np.array, row.paths):
            new = np.flatnonzero(path >= done)
            position_ids[number, path[new]] = new
            may_attend[number][np.ix_(path[new], path)] = new[:, None] >= np.arange(len(path))
            positions.append(number * width + path[-next(scored) :])
            done += len(new)
    return TreeBatch(inputs, np.concatenate(positions), plan.targets(ids).astype(np.int64), position_ids, may_attend)


def gives_own_states(network: Network, probe: Tensor, vocab_size: int, dtype: torch.dtype, row_limit: int) -> bool:
    """Whether a window in a tree gets the states that it gets alone, whatever else the tree holds.

    That fails for a recurrent layer, which sees the other branches, and for any layer that goes by a token's place in
    the row. Such a layer may act only late in a row, so the window is also tried at the end of the longest.
    """
    generator, shared = np.random.default_rng(0), probe[:2].tolist()
    window = [*shared, *generator.integers(vocab_size, size=5).tolist()]

    def in_a_tree(others: int) -> Tensor:
        decoy = [*shared, (window[len(shared)] + 1) % vocab_size, *generator.integers(vocab_size, size=others).tolist()]
        plan = Plan.of([0, len(decoy)], [len(decoy), len(window)])
        (batch,) = tree_batches(
            np.array(decoy + window), replace(plan, group=plan.group * 0), 2 * len(decoy + window), 0, 2
        )
        inputs = torch.from_numpy(batch.inputs).to(probe.device)
        return network.states(inputs, **batch.arguments(probe.device, dtype))[
            0, batch.positions[1 - len(window) :]
        ].float()

    try:
        with keeping_rope(network.model):
            alone = network.states(probe.new_tensor([window[:-1]]))[0].float()
            first, second, late = in_a_tree(8), in_a_tree(8), in_a_tree(max(row_limit - len(window) + 1, 8))
    except Exception as error:  # a model that takes no such mask fails in its own way
        if is_out_of_memory(error):
            raise
        return False
    rounding = 1e-3 if dtype.itemsize > 2 else 4 * torch.finfo(dtype).eps
    is_own = all((states - alone).norm() <= rounding * alone.norm() for states in (first, late))
    return is_own and bool((first - second).norm() <= 1e-5 * alone.norm())
