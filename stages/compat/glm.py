"""GLM's `tasks/language_model/dataset.py`: overlapping windows and LAMBADA, plain or as blank infilling."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from stages.compat.glm_tokenizer import GLMTokenizer, encode_all, glm_style
from stages.corpus.detokenizers import DETOKENIZERS
from stages.messages import UserError
from stages.tokens.passages import split_strict
from stages.windows.chunkers import covering

__all__ = [
    "GLMTokenizer",
    "LMDataset",
    "LambadaDataset",
    "build_lambada_dataset",
    "build_lm_dataset",
    "build_wikitext103_dataset",
]

Item = dict[str, np.ndarray]


@dataclass(frozen=True, kw_only=True)
class Infilling:
    """The special ids, and the model's way of numbering positions."""

    cls: int
    mask: int
    sop: int
    eos: int
    sentinel: int | None = None  # the piece's position, if it is not that of the mask
    block_positions: bool = True  # whether the piece's tokens count up from 1, or are all 1
    flat_positions: bool = False  # whether the row of block positions is left out

    def item(self, prompt: Sequence[int], answer: Sequence[int], length: int, *, eos: bool) -> dict[str, np.ndarray]:
        """One example, padded to `length`. `prompt` holds the mask. Targets are aligned with inputs: do not shift."""
        context = [self.cls, *prompt, self.eos] if eos else [self.cls, *prompt]
        piece = [self.sop, *answer[:-1]]
        padding = [0] * (length - len(context) - len(piece))
        blank = len(context) - 1 - context[::-1].index(self.mask) if self.sentinel is None else self.sentinel
        positions = [*range(len(context)), *[blank] * len(piece), *padding]
        in_block = range(1, len(piece) + 1) if self.block_positions else [1] * len(piece)
        before = [0] * len(context)
        columns = {
            "text": context + piece + [self.eos] * len(padding),
            "target": [*before, *answer, *padding],
            "attention_mask": len(context),  # the model sees all positions before this one from everywhere
            "loss_mask": before + [1] * len(answer) + padding,
            "position_id": positions if self.flat_positions else [positions, [*before, *in_block, *padding]],
        }
        return {name: np.array(column, np.int64) for name, column in columns.items()}


class LMDataset(Dataset[Item]):
    """Each document in windows of `args.seq_length - 1` tokens, `args.overlapping_eval` apart."""

    def __init__(
        self, args: Any, documents: Sequence[Any], tokenizer: Any, num_original_tokens: int, num_tokenized_tokens: int
    ) -> None:
        if args.seq_length < 2:
            raise UserError(f"seq_length={args.seq_length} leaves no room for a token. Raise it.")
        self.args, self.documents, self.tokenizer = args, documents, glm_style(tokenizer)
        self.num_original_tokens, self.num_tokenized_tokens = num_original_tokens, num_tokenized_tokens
        self.max_seq_len = args.seq_length - 1
        self.stride = max(self.max_seq_len if args.overlapping_eval is None else args.overlapping_eval, 1)
        self.block_lm, self.unidirectional = args.block_lm, args.unidirectional
        self.infilling = _infilling(args, self.tokenizer)
        self.offsets = np.cumsum([0, *map(len, documents)])
        self.plan = covering(self.offsets, self.max_seq_len, self.stride)

    def __len__(self) -> int:
        return len(self.plan)

    def __getitem__(self, idx: int) -> Item:
        document = self.plan.group[idx]
        start = self.plan.start[idx] - self.offsets[document]
        tokens = list(self.documents[document][start : start + self.plan.length[idx]])
        if self.infilling is None:
            return _plain(tokens, self.plan.score_from[idx], self.max_seq_len)
        cut = 1 if start == 0 or self.unidirectional else self.max_seq_len - self.stride
        prompt, answer = [*tokens[:cut], self.infilling.mask], tokens[cut:]
        item = self.infilling.item(prompt, answer, self.max_seq_len + (2 if answer else 3), eos=False)  # as in GLM
        if start and self.unidirectional:
            item["loss_mask"][: -self.stride] = 0
        return item


class LambadaDataset(Dataset[Item]):
    """The passages of the JSON Lines file `args.valid_data[0]`. The answer is the last word, or else the last token."""

    def __init__(self, args: Any, tokenizer: Any, strict: bool = True) -> None:
        self.args, self.tokenizer, self.strict = args, glm_style(tokenizer), strict
        self.max_seq_length = args.seq_length
        self.block_lm, self.unidirectional = args.block_lm, args.unidirectional
        self.infilling = _infilling(args, self.tokenizer)
        self.tokens, self.labels = self._split(_passages(args.valid_data[0]))

    def get_tokens(self, text: str) -> tuple[list[int], list[int]]:
        (tokens,), (answer,) = self._split([text])
        return tokens, answer

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, idx: int) -> Item:
        tokens, answer, length = self.tokens[idx], self.labels[idx], self.max_seq_length
        if self.infilling is None:
            tokens = tokens[-length:]  # GLM leaves no room for the answer, so such an item is longer than the rest
            return _plain(tokens + answer, len(tokens), length)
        cut = 1 if self.unidirectional else len(tokens)
        prompt, piece = [*tokens[:cut], self.infilling.mask], tokens[cut:] + answer
        if len(piece) + 3 > length:
            raise UserError(f"Passage {idx} needs a seq_length of {len(piece) + 3} to keep its mask token. Raise it.")
        item = self.infilling.item(prompt[len(piece) + 2 - length :], piece, length, eos=True)
        scored = np.flatnonzero(item["loss_mask"])
        item["loss_mask"][scored[: len(piece) - len(answer)]] = 0
        return item

    def _split(self, texts: list[str]) -> tuple[list[list[int]], list[list[int]]]:
        if self.strict:
            halves = encode_all(self.tokenizer, [half for text in texts for half in split_strict(text)])
            return halves[::2], halves[1::2]
        whole = encode_all(self.tokenizer, texts)
        return [tokens[:-1] for tokens in whole], [tokens[-1:] for tokens in whole]


def build_lambada_dataset(tokenizer: Any, args: Any) -> LambadaDataset:
    _only_file(args)
    return LambadaDataset(args, tokenizer, strict=True)


def build_lm_dataset(tokenizer: Any, args: Any) -> LMDataset:
    """A document for each line of `args.valid_data[0]`."""
    lines = [line.strip() for line in _lines(args.valid_data[0])]
    return _lm_dataset(tokenizer, args, lines, lines)


def build_wikitext103_dataset(tokenizer: Any, args: Any) -> LMDataset:
    """The whole of `args.valid_data[0]` as one document, detokenized."""
    text = "".join(_lines(_only_file(args)))
    return _lm_dataset(tokenizer, args, [text], [DETOKENIZERS["wikitext"](text)])


def _lm_dataset(tokenizer: Any, args: Any, originals: list[str], texts: list[str]) -> LMDataset:
    tokenizer = glm_style(tokenizer)
    documents = encode_all(tokenizer, texts)
    words = sum(text.strip().count(" ") + 1 for text in originals)
    return LMDataset(args, documents, tokenizer, words, sum(map(len, documents)))


def _infilling(args: Any, tokenizer: Any) -> Infilling | None:
    if not args.block_lm:
        return None
    return Infilling(
        cls=tokenizer.get_command("ENC").Id,
        mask=tokenizer.get_command("gMASK" if args.task_mask else "MASK").Id,
        sop=tokenizer.get_command("sop").Id,
        eos=tokenizer.get_command("eos").Id,
        sentinel=args.max_position_embeddings if getattr(args, "sentinel_token", False) else None,
        block_positions=not getattr(args, "no_block_position", False),
        flat_positions=getattr(args, "masked_lm", False),
    )


def _plain(tokens: list[int], unscored: int, length: int) -> Item:
    text = np.array(tokens + [0] * (length - len(tokens)), np.int64)
    loss_mask = np.zeros_like(text)
    loss_mask[unscored : len(tokens)] = 1
    return {"text": text, "loss_mask": loss_mask}


def _only_file(args: Any) -> str:
    if len(args.valid_data) != 1:
        raise UserError(f"valid_data must be a list of one file, not {args.valid_data!r}.")
    return args.valid_data[0]


def _lines(path: str) -> list[str]:
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            return list(file)
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _passages(path: str) -> list[str]:
    texts = []
    for number, line in enumerate(_lines(path), 1):
        if line.strip():
            try:
                text = json.loads(line)["text"]
            except (ValueError, KeyError, TypeError):
                text = None
            if not isinstance(text, str) or not text.strip():
                raise UserError(f'{path}, line {number}: expected a JSON object with a passage under "text".')
            texts.append(text)
    return texts
