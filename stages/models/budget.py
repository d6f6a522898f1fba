"""A device's memory, shared between a model's weights, its reference's head and a batch.

Loading asks what the weights may take, and a session asks how large a batch fits in the rest.
"""

from dataclasses import dataclass
from typing import Any

from typing_extensions import Self

from stages.models.context import text_setting
from stages.scoring.batches import input_lengths
from stages.scoring.reference_file import stored_array
from stages.scoring.session import Job, is_out_of_memory
from stages.util.libraries import available_memory, free_mps_memory

USABLE_SHARE = 0.9  # of the free memory; the rest is for fragmentation and libraries' workspaces
_ASSUMED_WIDTH = 4096  # of a model that does not state its hidden size
_LOGIT_BYTES = 16  # for each logit of a block: the model's, the reference's, their difference and a copy of the head
_TRIAL_LOGITS = 96  # rows in the trial that finds the head: 24 tokens, in up to four copies


@dataclass(frozen=True)
class Budget:
    token_bytes: int  # a layer's activations for one token, with a margin of about a half
    min_batch: int  # the bytes of the longest window's activations, or of the trial's logits if those take more
    reference_head: int  # bytes
    cache_bytes: int  # the keys and values of one token, in all layers

    @classmethod
    def of(cls, config: Any, job: Job, dtype: str | None) -> Self:
        def size(*names: str) -> int:
            return next((value for name in names if isinstance(value := text_setting(config, name), int)), 0)

        hidden = size("hidden_size") or _ASSUMED_WIDTH
        inner = size("moe_intermediate_size", "intermediate_size") or 4 * hidden
        itemsize = 2 if dtype in ("float16", "bfloat16") else 4
        token_bytes = itemsize * (8 * hidden + 4 * inner) * (size("num_experts_per_tok") or 1)
        min_batch = max(token_bytes * int(input_lengths(job.plan).max()), 4 * _TRIAL_LOGITS * job.vocab_size)
        heads = size("num_attention_heads") or 1
        key_width = (size("head_dim") or hidden // heads) * (size("num_key_value_heads") or heads)
        cache_bytes = itemsize * 2 * key_width * size("num_hidden_layers")
        return cls(token_bytes, min_batch, reference_head_bytes(job), cache_bytes)

    def for_weights(self, device: str, *, with_head: bool = True) -> int:
        """The bytes that weights may take. On a CPU the reference's head takes none, as it is mapped from its file."""
        head = self.reference_head if with_head and device != "cpu" else 0
        return max(0, usable_bytes(device) - head - self.min_batch)

    def for_layers(self, device: str) -> int:
        """The bytes that a model may take when it runs layer by layer. The rest is for a batch of several windows."""
        return self.for_weights(device, with_head=False) * 3 // 4

    def holds_head(self, device: str) -> bool:
        """Whether the reference's head fits beside the loaded weights and a window."""
        return self.for_weights(device) > 0

    def batch_tokens(self, device: str, reserved: int) -> int:
        """The tokens of a batch that fits beside the loaded weights and `reserved` more bytes."""
        return max(1, (usable_bytes(device) - reserved) // self.token_bytes)

    def block_logits(self, batch_tokens: int) -> int:
        """The logits that the head may compute at once. They take the room of a batch, which has finished by then."""
        return batch_tokens * self.token_bytes // _LOGIT_BYTES


def reference_head_bytes(job: Job) -> int:
    matrices = [stored_array(job.reference, name) for name in ("weight.npy", "bias.npy")] if job.reference else []
    return sum(matrix.nbytes for matrix in matrices if matrix is not None)


def usable_bytes(device: str) -> int:
    return int(USABLE_SHARE * _free_bytes(device))


def _free_bytes(device: str) -> int:
    import torch

    if device.startswith("mps"):
        return free_mps_memory()
    if not device.startswith("cuda"):
        return available_memory()
    try:
        free, _ = torch.cuda.mem_get_info(torch.device(device))
    except RuntimeError as error:
        if is_out_of_memory(error):  # the card has no room even for this process's context
            return 0
        raise
    return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
