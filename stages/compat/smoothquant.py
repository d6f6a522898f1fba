"""The rows of SmoothQuant's `calibration.py` with the scales that it takes from them, and its `Evaluator`."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stages.compat import loader_data
from stages.compat.common import Repository, as_windows, check_truncates_on_the_right
from stages.compat.losses import perplexity_of_window_means, with_progress
from stages.messages import UserError
from stages.windows.samplers import unpadded

SHUFFLE_SEED = 42
PILE_FILE = "val.jsonl.zst"
EVALUATION_SEQLEN = 2048


def get_rows(tokenizer: Any, dataset_path: Any, num_samples: int = 512, seq_len: int = 512) -> list[Tensor]:
    """What the model is given: `[1, length]` ids for each row. A val.jsonl.zst that is not there means `pile_val`."""
    check_truncates_on_the_right(tokenizer)
    dataset: Any = {"name": "files", "path": os.fspath(dataset_path), "eval_split": None, "defer": True}
    if os.path.basename(dataset_path) == PILE_FILE and not os.path.exists(dataset_path):
        dataset = "pile_val"
    ids, _ = Repository("smoothquant", loads_slow=False).draw(dataset, tokenizer, num_samples, seq_len, SHUFFLE_SEED)
    return [torch.from_numpy(row[None]) for row in unpadded(ids)]


@torch.no_grad()
def get_act_scales(
    model: Any, tokenizer: Any, dataset_path: Any, num_samples: int = 512, seq_len: int = 512
) -> dict[str, Tensor]:
    """For each linear layer, the largest magnitude of each of its input channels."""
    rows = get_rows(tokenizer, dataset_path, num_samples, seq_len)
    scales: dict[str, Tensor] = {}

    def record(name: str, _: nn.Module, inputs: tuple[Tensor, ...], __: Any) -> None:
        largest = inputs[0].reshape(-1, inputs[0].shape[-1]).abs().amax(0).float().cpu()
        scales[name] = torch.maximum(scales.get(name, largest), largest)

    model.eval()
    with ExitStack() as hooks:
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_hook(partial(record, name)))
        for row in with_progress(rows):
            model(row.to(next(model.parameters()).device))
    return scales


class Evaluator:
    """The perplexity of the first `n_samples` windows of a dataset's `text` rows; of all windows with None."""

    def __init__(self, dataset: Mapping[str, Any], tokenizer: Any, device: Any, n_samples: int | None = 40) -> None:
        self.tokenizer, self.device, self.n_samples = tokenizer, device, n_samples
        joined: dict[str, Any] = {"dataset.eval_split": None, "slow_tokenizer": False}
        ids = loader_data.tokens(list(dataset["text"]), tokenizer, **joined).values
        self.dataset = torch.from_numpy(ids.astype("int64")[None]).to(device)

    def evaluate(self, model: Any) -> Tensor:
        windows = as_windows(self.dataset, EVALUATION_SEQLEN)
        if self.n_samples and self.n_samples > len(windows):
            raise UserError(f"The text has only {len(windows)} whole windows, fewer than n_samples={self.n_samples}.")
        model.eval()
        return perplexity_of_window_means(model, windows[: self.n_samples or None], model.device, in_float32=True)
