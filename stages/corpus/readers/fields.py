"""From records to rows: which field holds the text, and what its values may be."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stages.corpus.readers.opening import check_row
from stages.corpus.streams import Piece, piece
from stages.messages import UserError


@dataclass
class Reading:
    """How a split's files are read, and what was met in them."""

    text_field: str | None = None
    lines: str | None = None  # how a txt file's lines become rows; None for one row a file
    chat: bool | None = None  # None until a file has shown it
    null_rows: int = 0

    def find(self, fields: Iterable[str]) -> str | None:
        """The text field among these. Case and stray spaces count only where they tell two fields apart."""
        fields = list(fields)
        for wanted in [self.text_field] if self.text_field else ["text", "messages"]:
            alike = [name for name in fields if name.strip().casefold() == wanted.casefold()]
            if wanted in alike:
                return wanted
            if len(alike) == 1:
                return alike[0]
        return None

    def choose(self, path: Path, fields: list[str], hint: str = "") -> str:
        field = self.find(fields)
        if field is None:
            listed = ", ".join(repr(name[:60]) for name in fields[:50]) or "none"
            wanted = self.text_field or "text"
            raise UserError(f"{path} has no field {wanted!r}. Its fields are: {listed}. Set dataset.text_field.{hint}")
        if fields.count(field) > 1:
            raise UserError(f"{path} has {fields.count(field)} fields named {field!r}. Rename all but one.")
        return field

    def record_kind(self, where: Path | str, chat: bool) -> None:
        """Record whether the rows are conversations. They must all be, or none."""
        if self.chat not in (None, chat):
            raise UserError(f"{where}: chat messages and plain text are mixed. Make a dataset of each, and mix those.")
        self.chat = chat

    def from_arrow(self, path: Path, column: Any) -> Piece:
        """A column of large strings, with no copy and no Python work for each row."""
        self.null_rows += column.null_count
        column = column.drop_null() if column.null_count else column
        if not len(column):
            return piece(b"")
        self.record_kind(path, chat=False)
        _, offsets, data = column.buffers()
        bounds = np.frombuffer(offsets, np.int64, len(column) + 1, 8 * column.offset)
        check_row(str(path), np.diff(bounds).max())
        return np.frombuffer(data, np.uint8)[bounds[0] : bounds[-1]], bounds[1:] - bounds[0]

    def from_values(self, field: str, values: Iterable[tuple[str, Any]]) -> Piece:
        """Python values, each with the place that an error should name."""
        rows = []
        for where, value in values:
            if value is None:
                self.null_rows += 1
                continue
            chat = isinstance(value, list) or is_messages(field)
            if not chat and not isinstance(value, str):
                raise UserError(
                    f"{where}: {field!r} holds {repr(value)[:60]}, which is not text. "
                    "Store it as a string, or set dataset.text_field to another field."
                )
            self.record_kind(where, chat)
            try:
                rows.append((_messages(where, field, value) if chat else value).encode())
            except UnicodeEncodeError:
                raise UserError(f"{where}: the text has half of a surrogate pair. Remove that \\u escape.") from None
            check_row(where, len(rows[-1]))
        return piece(b"".join(rows), np.cumsum([len(row) for row in rows]))


def is_messages(field: str) -> bool:
    return field.strip().casefold() == "messages"


def _messages(where: str, field: str, value: Any) -> str:
    """A conversation as JSON. Null keys go, as parquet gives every message the keys of all the others."""
    try:
        messages = json.loads(value) if isinstance(value, str) else value
        messages = [json.loads(message) if isinstance(message, str) else message for message in messages]
        if all(isinstance(message["role"], str) and {"content", "tool_calls"} & set(message) for message in messages):
            kept = [
                {key: item for key, item in each.items() if item is not None or key == "content"} for each in messages
            ]
            return json.dumps(kept, ensure_ascii=False) if kept else ""
    except (ValueError, TypeError, KeyError):
        pass
    raise UserError(
        f"{where}: {field!r} holds {repr(value)[:80]}, but must be text or a list of messages, "
        'each like {"role": "user", "content": "..."}.'
    )
