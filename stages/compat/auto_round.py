"""The `get_dataloader` of auto-round's `calib_dataset.py`, for its default dataset."""

from typing import Any

import torch
from torch.utils.data import DataLoader

from stages.compat.common import Repository, check_truncates_on_the_right, with_mask
from stages.messages import UserError

PILE_10K = ("NeelNanda/pile-10k", "pile-10k")


def get_dataloader(
    tokenizer: Any, seqlen: int, dataset_name: str = PILE_10K[0], seed: int = 42, bs: int = 8, nsamples: int = 512
) -> DataLoader[Any]:
    """Batches of `input_ids` and `attention_mask`, each `[bs, seqlen]`. The last may be smaller."""
    if dataset_name not in PILE_10K:
        raise UserError(
            f"Of auto-round's datasets, only {PILE_10K[0]} is restated here. To draw from {dataset_name!r} by the same "
            "rule, use stages.calibration with recipe='auto_round'."
        )
    check_truncates_on_the_right(tokenizer)
    ids, _ = Repository("auto_round", loads_slow=False).draw("pile_10k", tokenizer, nsamples, seqlen, seed)
    examples: Any = [with_mask(row) for row in torch.from_numpy(ids)]
    return DataLoader(examples, batch_size=bs)
