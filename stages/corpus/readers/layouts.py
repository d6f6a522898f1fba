"""The layouts of a record: which of its fields make a row, and whether that row is text, a conversation or ids."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from stages.corpus import conversations, questions
from stages.corpus.conversations import Conversation, Fields, from_exchange, from_openai_pair, from_turns
from stages.corpus.questions import Question
from stages.messages import UserError

IDS = "input_ids"
LOSS_MASKS = ("labels", "completion_mask", "assistant_masks", "loss_mask")
_TURNS = ("messages", "conversations", "conversation")
_IGNORED = -100  # as a label
_MIN_WORDS = 8  # in a field of an unknown name that is taken to be text, and not a label or a title


class Ids(list[str]):
    """A row of ids as it is stored: decimal numbers, with a minus sign before each one that is not scored."""


Row = str | Conversation | Ids | Question


def _text_or_list(get: Fields, field: str) -> Row:
    value = get(field)
    if isinstance(value, str):
        return value
    return _ids(get, field) if value and type(value[0]) is int else from_turns(get, field)


def _ids(get: Fields, field: str) -> Ids:
    """Read a row of ids without its padding, which an attention mask or a final run of one masked id marks."""
    ids, attention = _numbers(get(field)), _numbers(get("attention_mask"))
    if not isinstance(ids, list) or not all(type(index) is int and 0 <= index < 2**32 for index in ids):
        raise ValueError("ids are whole numbers from 0 up")
    if attention and not set(attention) <= {0, 1}:
        raise ValueError("an attention mask holds only 0 and 1")
    is_scored = [True] * len(ids)
    for name in LOSS_MASKS:
        if isinstance(mask := _numbers(get(name)), list) and mask:
            mask = _scored_by_labels(ids, mask) if name == "labels" else mask
            is_scored = [bool(before and now) for before, now in zip(is_scored, mask, strict=True)]
    tokens = zip(ids, is_scored, attention or [1] * len(ids), strict=True)
    row = Ids(str(index) if scored else f"-{index}" for index, scored, is_token in tokens if is_token)
    if not attention and len(row) > 1 and row[-1] == row[-2] and row[-1].startswith("-"):
        padding = row[-1]
        while row and row[-1] == padding:
            row.pop()
    return row


def _scored_by_labels(ids: list[int], labels: list[int]) -> list[bool]:
    """Whether each id is scored. Labels may be the ids themselves, or already shifted to the next id."""
    for aligned in (labels, [_IGNORED, *labels[:-1]]):
        if len(aligned) == len(ids) and all(label in (_IGNORED, one) for label, one in zip(aligned, ids, strict=True)):
            return [label != _IGNORED for label in aligned]
    raise ValueError("each label must be its own id, the next id, or -100")


def _numbers(value: Any) -> Any:
    """Parse a list that a table's cell holds as JSON. Other values are returned unchanged."""
    return json.loads(value) if isinstance(value, str) and value.lstrip().startswith("[") else value


# Each layout is the fields that mark it, and the function that reads it. A record takes the first that it has.
LAYOUTS: list[tuple[tuple[str, ...], Callable[..., Row]]] = [
    (("text",), _text_or_list),
    *(((name,), from_turns) for name in _TURNS),
    (("instruction", "output"), from_exchange),
    (("instruction", "response"), from_exchange),
    (("prompt", "completion"), from_exchange),
    (("prompt", "response"), from_exchange),
    (("query", "response"), from_exchange),
    *(((question, "chosen"), from_exchange) for question in ("prompt", "instruction", "question", "input")),
    (("input", "preferred_output"), from_openai_pair),
    ((IDS,), _ids),
    (("chosen",), _text_or_list),
]
# These replace the others under protocol=choices, and follow them under replies=sampled.
_OF_QUESTIONS: list[tuple[tuple[str, ...], Callable[..., Any]]] = [
    ((name,), questions.from_row) for name in ("choices", "context")
]
_OF_TURNS: tuple[tuple[str, ...], Callable[..., Row]] = (("turns",), conversations.from_questions)
_OF_PROMPTS: list[tuple[tuple[str, ...], Callable[..., Row]]] = [
    *(((name,), from_exchange) for name in ("prompt", "instruction", "question", "query", "problem")),
    _OF_TURNS,
]
_PREFERRED = ("chosen", "preferred_output")
_MARKS = {mark for marks, _ in LAYOUTS for mark in marks}
_OPTIONAL = (*conversations.OPTIONAL_FIELDS, "choices", "attention_mask", *LOSS_MASKS)
# Fields of these names hold a part of the row's text, however short they are.
TEXT_FIELDS = (_MARKS - {IDS}) | {"system", "system_prompt", "context", "history", "answer", "passage", "rationale"}
_NEVER_MISSED = ("rejected", "non_preferred_output", "tools", "functions", "chat_template_kwargs", "documents")
MEDIA = ("images", "image", "videos", "audios")


@dataclass(frozen=True)
class Layout:
    marks: tuple[str, ...]  # a record that lacks one of these is left out
    read: Callable[..., Row]
    spellings: dict[str, str]  # how the file writes each field that may be read

    @classmethod
    def among(cls, fields: Iterable[str], text_field: str | None, rows_are: str | None = None) -> "Layout | None":
        """`rows_are` is `questions`, `prompts`, or None for rows that say themselves what they are."""
        fields, layouts = list(fields), LAYOUTS + _OF_PROMPTS * (rows_are == "prompts")
        if rows_are == "questions":
            layouts = _OF_QUESTIONS
        elif text_field:
            # The field of a reply, such as `chosen`, is read with the row's prompt.
            paired = [one for one in LAYOUTS if one[0][1:] == (text_field.casefold(),) and one[0][1] in _PREFERRED]
            alone = dict(LAYOUTS + [_OF_TURNS] * (rows_are == "prompts")).get((text_field.casefold(),), _text_or_list)
            layouts = [*paired, ((text_field,), alone)]
        for marks, read in layouts:
            if all(spelling(mark, fields) is not None for mark in marks):
                found = {name: spelling(name, fields) for name in (*marks, *_OPTIONAL)}
                return cls(marks, read, {name: spelt for name, spelt in found.items() if spelt is not None})
        return None

    @property
    def field(self) -> str:
        return self.spellings[self.marks[0]]

    @property
    def may_be_text(self) -> bool:
        return self.read is _text_or_list

    @property
    def is_chat(self) -> bool:
        return self.read not in (_text_or_list, _ids, questions.from_row)

    def row(self, where: str, record: Any) -> Row | None:
        """Read one record, or return None if a required field is null. A bare value is read as the first field."""
        get = partial(self._value, record if isinstance(record, dict) else {self.field: record})
        if self.read is questions.from_row:
            try:
                return questions.from_row(get)
            except ValueError as cause:
                raise UserError(f"{where}: the question cannot be scored: {cause}.") from None
        value = get(self.marks[0])
        if any(get(mark) is None for mark in self.marks):
            return None
        if self.may_be_text and not isinstance(value, str | list):
            raise UserError(
                f"{where}: {self.field!r} holds {repr(value)[:60]}, which is not text. "
                "Store it as a string, or set dataset.text_field to another field."
            )
        try:
            return self.read(get, *self.marks)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as cause:
            raise UserError(
                f"{where}: {self.field!r} holds {repr(value)[:80]}, but must be text, ids, or a list of messages, "
                f'each like {{"role": "user", "content": "..."}} ({cause}).'
            ) from None

    def unread_text(self, record: dict[str, Any], row: Conversation) -> Iterator[str]:
        """The record's fields with text that is nowhere in its conversation."""
        marks, said = [self.spellings[mark] for mark in self.marks], None
        for name, value in record.items():
            plain_name = name.strip().casefold()
            if name in marks or plain_name in _NEVER_MISSED:
                continue
            for text in conversations.texts_in(value):
                if plain_name in TEXT_FIELDS or len(text.split(maxsplit=_MIN_WORDS)) >= _MIN_WORDS:
                    said = said or "\n".join(conversations.texts_in(row.messages))
                    if text.strip() not in said:
                        yield name
                        break

    def _value(self, record: dict[str, Any], name: str) -> Any:
        return record.get(self.spellings.get(name, name))


def spelling(wanted: str, fields: list[str]) -> str | None:
    """How the file spells a field. Case and stray spaces matter only where they tell two fields apart."""
    alike = [name for name in fields if name.strip().casefold() == wanted.casefold()]
    if wanted in alike:
        return wanted
    return alike[0] if len(alike) == 1 else None
