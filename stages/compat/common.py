"""What the drop-in loaders share. Each repository's rules are in its recipe, and only the shapes of results are here.

The originals draw from the global `random`, so these do too.
"""

import os
import random
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from stages.compat import loader_data
from stages.messages import UserError
from stages.run.arguments import is_name
from stages.util.libraries import has_slow_tokenizers
from stages.windows.samplers import Samples

Pairs = list[tuple[torch.Tensor, torch.Tensor]]


@dataclass
class TokenizerWrapper:
    input_ids: torch.Tensor


@dataclass(frozen=True)
class Repository:
    recipe: str
    loads_slow: bool = True  # whether it loads a tokenizer that is given by name with use_fast=False

    def draw(
        self, dataset: Any, tokenizer: Any, nsamples: int, seqlen: int, shuffle_seed: int = 0, **varying: Any
    ) -> Samples:
        varying |= {"nsamples": nsamples, "seed": shuffle_seed}
        return loader_data.draw_samples(dataset, tokenizer, seqlen, random, varying, **self._settings(tokenizer))

    def pairs(self, dataset: Any, tokenizer: Any, nsamples: int, seqlen: int) -> Pairs:
        return as_pairs(self.draw(dataset, tokenizer, nsamples, seqlen)[0])

    def evaluation_ids(self, dataset: str, tokenizer: Any, seqlen: int) -> torch.Tensor:
        """`[1, N]` ids. Where they are random spans, as GPTQ's C4 is, the caller seeds `random` first."""
        return torch.from_numpy(
            loader_data.evaluation_ids(dataset, tokenizer, seqlen, random, **self._settings(tokenizer))[None]
        )

    def encoding(self, dataset: str, tokenizer: Any, seqlen: int) -> Any:
        return as_encoding(self.evaluation_ids(dataset, tokenizer, seqlen))

    def pairs_and_encoding(
        self, dataset: str, tokenizer: Any, nsamples: int, seed: int | None, seqlen: int
    ) -> tuple[Pairs, Any]:
        random.seed(seed)
        return self.pairs(dataset, tokenizer, nsamples, seqlen), self.encoding(dataset, tokenizer, seqlen)

    def window_batches(self, dataset: str, tokenizer: Any, seqlen: int, batch_size: int) -> DataLoader[Any]:
        windows: Any = as_windows(self.evaluation_ids(dataset, tokenizer, seqlen), seqlen)
        return DataLoader(windows, batch_size=batch_size)

    def c4_spans(self, tokenizer: Any, seqlen: int) -> torch.Tensor:
        """GPTQ's first evaluation text of C4, which is always drawn with seed 0."""
        random.seed(0)
        return self.evaluation_ids("c4", tokenizer, seqlen)

    def _settings(self, tokenizer: Any) -> dict[str, Any]:
        """The recipe's settings, with the tokenizer that the original would load under the installed transformers."""
        check_tokenizer_is_given(tokenizer)
        slow = self.loads_slow and is_name(tokenizer) and has_slow_tokenizers()
        return {"recipe": self.recipe, "slow_tokenizer": slow, "tokenizer_json": False}


def set_seed(seed: int) -> None:
    """Seed NumPy and torch. As in the originals, each loader seeds Python's generator itself."""
    np.random.seed(seed)
    torch.random.manual_seed(seed)


def by_substring(name: str, choices: Mapping[str, Any]) -> Any:
    """The first choice whose words, such as c4 and new in c4-new, are all in `name`."""
    for words, choice in choices.items():
        if all(word in name.lower() for word in words.split("-")):
            return choice
    raise UserError(f"The dataset {name!r} is unknown. Use one of {', '.join(sorted(choices))}.")


def check_tokenizer_is_given(tokenizer: Any) -> None:
    if tokenizer is None or (is_name(tokenizer) and not os.fspath(tokenizer)):
        raise UserError("This dataset must be tokenized: pass the model's hub id, its folder or its tokenizer.")


def check_truncates_on_the_right(tokenizer: Any) -> None:
    if getattr(tokenizer, "truncation_side", "right") != "right":
        raise UserError("This loader keeps the start of each row. Pass a tokenizer with truncation_side='right'.")


def loaded_with(model: Any, **options: Any) -> Any:
    """The tokenizer as the originals load it. With no option set, a name stays a name and nothing is loaded."""
    check_tokenizer_is_given(model)
    if not is_name(model) or not any(options.values()):
        return model
    from stages.tokens.loading import load_tokenizer

    if has_slow_tokenizers():
        options["use_fast"] = False
    return load_tokenizer(model, **options)


def as_rows(samples: np.ndarray) -> list[torch.Tensor]:
    """A `[1, seqlen]` tensor for each sample. No two share an element."""
    return [torch.from_numpy(row) for row in samples[:, None]]


def as_pairs(inputs: np.ndarray) -> Pairs:
    """Pair each sample with its target, which is -100 everywhere except at the last token."""
    targets = np.full_like(inputs, -100)
    targets[:, -1] = inputs[:, -1]
    return list(zip(as_rows(inputs), as_rows(targets), strict=True))


def with_mask(ids: torch.Tensor) -> dict[str, torch.Tensor]:
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def as_encoding(ids: torch.Tensor) -> Any:
    from transformers import BatchEncoding

    return BatchEncoding(with_mask(ids))


def as_windows(ids: torch.Tensor, seqlen: int) -> torch.Tensor:
    """The disjoint windows of flat ids, without the tail."""
    if ids.numel() < seqlen:
        raise UserError(f"The evaluation text has {ids.numel():,} tokens, too few for one window of {seqlen:,}.")
    return ids.flatten()[: ids.numel() // seqlen * seqlen].view(-1, seqlen)
