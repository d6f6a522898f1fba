"""llm-awq's `calib_data.py`."""

from typing import Any

import torch

from stages.compat.common import Repository, as_rows
from stages.messages import UserError

SHUFFLE_SEED = 42


def get_calib_dataset(
    data: str = "pileval", tokenizer: Any = None, n_samples: int = 512, block_size: int = 512
) -> list[torch.Tensor]:
    """As many `[1, block_size]` blocks as `n_samples` short rows fill."""
    if data != "pileval":
        raise UserError(f"llm-awq has only pileval. For {data!r}, use stages.calibration with recipe='awq'.")
    return as_rows(Repository("awq").draw("pile_val", tokenizer, n_samples, block_size, SHUFFLE_SEED)[0])
