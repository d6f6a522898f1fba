"""SpinQuant's `data_utils.py`, and the perplexity of its `eval_utils.py`, which is QuaRot's."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import IterableDataset

from stages.compat import loader_data, quarot
from stages.compat.quarot import evaluator

__all__ = ["CustomJsonDataset", "evaluator", "get_wikitext2"]


def get_wikitext2(
    nsamples: int = 128,
    seed: int = 0,
    seqlen: int = 2048,
    model: Any = "",
    tokenizer: Any = None,
    eval_mode: bool = False,
) -> Any:
    return quarot.get_wikitext2(nsamples, seed, seqlen, model if tokenizer is None else tokenizer, None, eval_mode)


class CustomJsonDataset(IterableDataset[dict[str, list[int]]]):
    """The rows' tokens, joined and cut into blocks. Each row is tokenized alone. A text shorter than a block is one."""

    def __init__(self, dataset: Iterable[Mapping[str, Any]], tokenizer: Any, block_size: int = 1024) -> None:
        self.tokenizer, self.block_size = tokenizer, block_size
        rows: dict[str, Any] = {"dataset.documents": "rows", "dataset.eval_split": None, "slow_tokenizer": False}
        ids = loader_data.tokens([row["text"] for row in dataset], tokenizer, **rows).values
        whole = len(ids) // block_size * block_size
        self.input_ids = ids[:whole].reshape(-1, block_size).tolist() if whole else [ids.tolist()]
        self.labels = list(self.input_ids)
        self.data = [{"input_ids": block, "labels": block} for block in self.input_ids]

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> dict[str, list[int]]:
        return dict(self.data[index])

    def __iter__(self) -> Iterator[dict[str, list[int]]]:
        return iter(self.data)
