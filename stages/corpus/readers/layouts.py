"""Which fields of a record make a row, and whether that row is text, a conversation or ids."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from stages.corpus import conversations
from stages.corpus.conversations import Conversation
from stages.messages import UserError

_TURNS = ("messages", "conversations", "conversation")
IDS = "input_ids"
# The fields that mark a layout, in the order in which they are looked for.
_MARKS = [
    *((name,) for name in ("text", *_TURNS)),
    *(("instruction", answer) for answer in ("output", "response")),
    *(("prompt", answer) for answer in ("completion", "response")),
    (IDS,),
]
_OPTIONAL = ("tools", "functions", "system", "system_prompt", "input", "context", "history", "chosen", "attention_mask")
# Trainers give these to the template or the model beside the messages.
NOT_READ = ("chat_template_kwargs", "documents", "images", "image", "videos", "audios")

Row = str | Conversation | list[int]


@dataclass(frozen=True)
class Layout:
    marks: tuple[str, ...]  # a record that lacks one of these is left out
    spellings: dict[str, str]  # how the file writes each field that is read

    @classmethod
    def among(cls, fields: Iterable[str], text_field: str | None) -> "Layout | None":
        fields = list(fields)
        for marks in [(text_field,)] if text_field else _MARKS:
            found = {name: spelt for name in (*marks, *_OPTIONAL) if (spelt := spelling(name, fields)) is not None}
            if all(mark in found for mark in marks):
                return cls(marks, found)
        return None

    @property
    def field(self) -> str:
        return self.spellings[self.marks[0]]

    @property
    def may_be_text(self) -> bool:
        return len(self.marks) == 1 and self.marks[0].casefold() not in (*_TURNS, IDS)

    @property
    def is_chat(self) -> bool:
        return not self.may_be_text and self.marks != (IDS,)

    def row(self, where: str, record: Any) -> Row | None:
        """A record that is no object is the first field's value."""
        get = partial(self._value, record if isinstance(record, dict) else {self.field: record})
        value = get(self.marks[0])
        if any(get(mark) is None for mark in self.marks):
            return None
        if self.may_be_text and isinstance(value, str):
            return value
        if self.may_be_text and not isinstance(value, list):
            raise UserError(
                f"{where}: {self.field!r} holds {repr(value)[:60]}, which is not text. "
                "Store it as a string, or set dataset.text_field to another field."
            )
        try:
            if self.marks == (IDS,) or (isinstance(value, list) and value and type(value[0]) is int):
                return _ids(value, get("attention_mask"))
            if len(self.marks) == 1:
                return conversations.from_turns(value, get)
            return conversations.from_alpaca(get) if "instruction" in self.marks else conversations.from_completion(get)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as cause:
            raise UserError(
                f"{where}: {self.field!r} holds {repr(value)[:80]}, but must be text, ids, or a list of messages, "
                f'each like {{"role": "user", "content": "..."}} ({cause}).'
            ) from None

    def _value(self, record: dict[str, Any], name: str) -> Any:
        return record.get(self.spellings.get(name, name))


def spelling(wanted: str, fields: list[str]) -> str | None:
    """Case and stray spaces count only where they tell two fields apart."""
    alike = [name for name in fields if name.strip().casefold() == wanted.casefold()]
    if wanted in alike:
        return wanted
    return alike[0] if len(alike) == 1 else None


def _ids(ids: Any, mask: Any) -> list[int]:
    """Without the padding that an attention mask marks."""
    ids, mask = (json.loads(value) if isinstance(value, str) and value else value for value in (ids, mask))
    if mask:
        if not set(mask) <= {0, 1}:
            raise ValueError("an attention mask holds only 0 and 1")
        ids = [index for index, is_token in zip(ids, mask, strict=True) if is_token]
    if not isinstance(ids, list) or not all(type(index) is int and 0 <= index < 2**32 for index in ids):
        raise ValueError("ids are whole numbers from 0 up")
    return ids
