"""Samples replies from a torch model at temperature 1, from its whole distribution.

transformers' `generate` is not used. It would apply the checkpoint's generation_config, go on computing replies that
have ended, and draw every row from one generator, so that a reply would depend on its batch.
"""

import inspect
import math
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map

from stages.messages import UserError
from stages.models.context import long_rope_boundary
from stages.models.pytorch.forward import dtype_of, keeping_rope
from stages.models.pytorch.network import Network
from stages.scoring.draw import draw_tokens
from stages.scoring.session import is_out_of_memory


class _Batch:
    """Prompts that are padded on the left, with the KV cache of what the model has seen of them."""

    def __init__(self, network: Network, prompts: list[np.ndarray], device: torch.device) -> None:
        self._network, width = network, max(map(len, prompts))
        padded = np.stack([np.pad(prompt, (width - len(prompt), 0), "edge") for prompt in prompts])
        self._inputs = torch.from_numpy(padded).to(device)
        self._mask = torch.tensor([[0] * (width - len(one)) + [1] * len(one) for one in prompts], device=device)
        self._cache: Any = None
        inner = network.model.get_base_model() if hasattr(network.model, "get_base_model") else network.model  # type: ignore[operator]
        parameters = inspect.signature(inner.forward).parameters
        self._takes_positions = "position_ids" in parameters
        self._cache_name = "cache" if "cache" in parameters else "past_key_values"  # the second is the older name

    def next_logits(self) -> Tensor:
        """Only the last position goes through the head, which is taken as it is when the model is scored."""
        network, states = self._network, []
        arguments = {"attention_mask": self._mask, self._cache_name: self._cache, "use_cache": True}
        if self._takes_positions:
            arguments["position_ids"] = (self._mask.cumsum(1) - 1).clamp_min(0)[:, -self._inputs.shape[1] :]

        def take_last(_: Any, inputs: tuple[Tensor, ...]) -> Tensor:
            states.append(inputs[0][:, -1])
            return inputs[0][:, :0] if network.head.weight is not None else inputs[0][:, -1:]

        with ExitStack() as hooks:
            if network.output_layer is not None:
                hooks.enter_context(network.output_layer.register_forward_pre_hook(take_last, prepend=True))
            output = network.model(self._inputs, **arguments)
        self._cache = output[self._cache_name]
        is_plain_head = network.head.weight is not None
        return (
            network.head.logits(states[0].to(network.head_device)) if is_plain_head else output.logits[:, -1]
        ).float()

    def extend(self, rows: list[int], tokens: list[int]) -> None:
        """Keep only these rows, and add a token to each."""
        if len(rows) < len(self._mask):
            kept = self._mask.new_tensor(rows)
            self._mask = self._mask[kept]
            if isinstance(self._cache, tuple):  # as under transformers 4
                self._cache = tree_map(lambda values: values[kept.to(values.device)], self._cache)
            else:
                self._cache.reorder_cache(kept)
        self._inputs, self._mask = self._mask.new_tensor(tokens)[:, None], functional.pad(self._mask, (0, 1), value=1)


def sample_batch(
    network: Network,
    prompts: list[np.ndarray],
    max_lengths: list[int],
    generators: list[np.random.Generator],
    stop_ids: set[int],
    vocab_size: int,
    device: torch.device,
) -> list[list[int]]:
    """A reply to each prompt, through the token that ends it.

    LongRoPE encodes every position otherwise once the input passes a boundary. So all replies are first taken up to
    it, and those that go on are then read again from their start, as each would be alone.
    """
    replies: list[list[int]] = [[] for _ in prompts]

    def goes_on(index: int, longest_input: float) -> bool:
        reply = replies[index]
        has_room = len(reply) < max_lengths[index] and len(prompts[index]) + len(reply) <= longest_input
        return has_room and not stop_ids.intersection(reply[-1:])

    for longest_input in filter(None, [long_rope_boundary(network.model.config), math.inf]):
        if not (active := [index for index in range(len(prompts)) if goes_on(index, longest_input)]):
            continue
        batch = _Batch(network, [np.append(prompts[one], replies[one]).astype(np.int64) for one in active], device)
        with keeping_rope(network.model):
            while True:
                tokens = draw_tokens(batch.next_logits()[:, :vocab_size], [generators[index] for index in active])
                for index, token in zip(active, tokens, strict=True):
                    replies[index].append(token)
                if not (rows := [row for row, index in enumerate(active) if goes_on(index, longest_input)]):
                    break
                batch.extend(rows, [tokens[row] for row in rows])
                active = [active[row] for row in rows]
    return replies


def can_pad(network: Network, probe: Tensor) -> bool:
    """Whether prompts of unequal length may share a batch. A model whose KV cache changes its logits is refused."""
    ids = np.resize(probe.cpu().numpy(), 8)
    expected = network.head.logits(network.states(probe.new_tensor(ids[None, :5]))[0].to(network.head_device))[2:]

    def agrees(prompts: list[np.ndarray]) -> bool:
        try:
            batch, found = _Batch(network, prompts, probe.device), []
            for rows, token in ((list(range(len(prompts))), ids[3]), ([0], ids[4]), ([0], ids[5])):
                found.append(batch.next_logits()[0])
                batch.extend(rows, [token] * len(rows))
        except Exception as error:  # a model without such a cache fails in its own way
            if is_out_of_memory(error):
                raise
            return False
        difference = (torch.stack(found).log_softmax(1) - expected.float().log_softmax(1)).nan_to_num(0, 0, 0)
        return difference.abs().mean().item() <= (0.01 if dtype_of(network.model) == "float32" else 0.25)

    if not network.spans_batch and agrees([ids[:3], ids]):
        return True
    if agrees([ids[:3]]):
        return False
    raise UserError(
        f"{type(network.model).__name__} cannot sample replies: it has no KV cache that gives its own logits. Take "
        "another reference, or leave out replies=sampled."
    )
