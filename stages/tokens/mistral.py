"""Mistral's own tokenizer, which transformers uses for a tekken.json when mistral-common is installed.

It has no chat template, and never reads a control token such as [INST] from text. So in a rendered conversation each
control token follows a marker, a code point that Unicode keeps out of ordinary text.
"""

import re
from functools import cached_property
from itertools import groupby
from typing import Any

MARKER = "\ufdd0"


def is_mistral_common(tokenizer: Any) -> bool:
    return type(tokenizer).__module__.endswith("tokenization_mistral_common")


class MistralCommon:
    """Stands in for that tokenizer, and reads the conversations that it has rendered back to their own ids."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._controls = dict(zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=True))
        self._ids = {name: index for index, name in self._controls.items()}
        names = "|".join(map(re.escape, sorted(self._ids, key=len, reverse=True)))
        self._marked = re.compile(f"{MARKER}({names})")

    def __len__(self) -> int:
        return len(self._tokenizer)

    def __call__(self, text: str, add_special_tokens: bool = True, split_special_tokens: bool = True) -> dict[str, Any]:
        first, *rest = self._marked.split(text)
        ids = self._tokenizer.encode(first, add_special_tokens=add_special_tokens)
        for control, following in zip(rest[::2], rest[1::2], strict=True):
            ids += [self._ids[control], *self._tokenizer.encode(following, add_special_tokens=False)]
        return {"input_ids": ids}

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids)

    def render(self, messages: list[Any], **options: Any) -> str:
        """`apply_chat_template`, as text that gives its ids."""
        tokenizer = self._for_training if messages[-1].get("role") == "assistant" else self._tokenizer
        try:
            ids = tokenizer.apply_chat_template(messages, return_dict=True, **options)["input_ids"]
        except Exception as error:  # mistral-common has exceptions of its own
            raise ValueError(error) from error
        pieces = []
        for is_control, group in groupby(ids, self._controls.__contains__):
            run = list(group)
            pieces += [MARKER + self._controls[index] for index in run] if is_control else [self.decode(run)]
        text = "".join(pieces)
        if self(text, add_special_tokens=False)["input_ids"] != ids:
            raise ValueError("its tokens cannot be told from its text")
        return text

    @cached_property
    def _for_training(self) -> Any:
        """The tokenizer in fine-tuning mode. In its usual mode, it refuses a conversation that ends with a reply."""
        return type(self._tokenizer)(self._tokenizer._tokenizer_path, mode="finetuning")
