"""From records to rows, and what was met on the way."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from stages.corpus.conversations import Conversation
from stages.corpus.questions import Question
from stages.corpus.readers.layouts import IDS, LOSS_MASKS, MEDIA, TEXT_FIELDS, Layout, Row, spelling
from stages.corpus.readers.opening import check_row
from stages.corpus.streams import Piece, piece
from stages.messages import UserError

NO_DOMAIN = "(none)"
_KINDS = {"text": "plain text", "chat": "chat messages", "ids": "ids", "choices": "questions"}


@dataclass
class Reading:
    """The settings for reading a split's files, and the counts and warnings that reading collects."""

    text_field: str | None = None
    lines: str | None = None  # how a txt file's lines become rows; None for one row a file
    domain_field: str | None = None  # dots lead into nested objects
    rows_are: str | None = None  # `questions` or `prompts`, if the request says so
    kind: str | None = None  # of the rows; None until a file has shown it
    null_rows: int = 0
    has_masks: bool = False  # whether some of its ids are not to be scored
    shots: int = 0  # of a task's questions
    caveat: str | None = None  # why a task's questions may not be the published ones
    formats: set[str] = field(default_factory=set)  # `text` and `records`, as far as the files had them
    parts_left_out: Counter[str] = field(default_factory=Counter)  # by their types
    domains: list[str] = field(default_factory=list)  # of each row, if there is a `domain_field`
    notes: dict[str, str] = field(default_factory=dict)  # the first warning of each kind

    def findings(self) -> dict[str, Any]:
        """What reading has collected, as JSON for `add`. Entries that are empty are left out."""
        found = {name: getattr(self, name) for name in ("kind", "null_rows", "has_masks", "parts_left_out", "notes")}
        return {name: value for name, value in (found | {"formats": sorted(self.formats)}).items() if value}

    def add(self, where: str, findings: dict[str, Any]) -> None:
        """Take in the findings of files that were read apart."""
        if "kind" in findings:
            self.record_kind(where, findings["kind"])
        self.null_rows += findings.get("null_rows", 0)
        self.has_masks |= findings.get("has_masks", False)
        self.formats.update(findings.get("formats", []))
        self.parts_left_out.update(findings.get("parts_left_out", {}))
        for kind, note in findings.get("notes", {}).items():
            self.notes.setdefault(kind, note)

    def find(self, fields: Iterable[str]) -> Layout | None:
        return Layout.among(fields, self.text_field, self.rows_are)

    def choose(self, path: Path, fields: list[str], hint: str = "") -> Layout:
        layout, listed = self.find(fields), ", ".join(repr(name[:60]) for name in fields[:50]) or "none"
        if layout is None and self.rows_are == "questions":
            raise UserError(f"{path} needs the fields context, choices and label. Its fields are: {listed}.{hint}")
        if layout is None:
            hint += " For multiple-choice questions, set protocol=choices." * ("choices" in fields)
            hint += " For prompts alone, set replies=sampled." * bool(
                Layout.among(fields, None, "prompts") and not self.text_field
            )
            wanted = self.text_field or "text"
            advice = "" if self.text_field else ", or name a question and its answer prompt and completion"
            raise UserError(
                f"{path} has no field {wanted!r}. Its fields are: {listed}. Set dataset.text_field{advice}.{hint}"
            )
        for name in (layout.spellings[mark] for mark in layout.marks):
            if fields.count(name) > 1:
                raise UserError(f"{path} has {fields.count(name)} fields named {name!r}. Rename all but one.")
        self.formats.add("records")
        if layout.is_chat and (unread := [name for name in fields if name in MEDIA]):
            self.notes.setdefault("media", f"{path}: conversations are read without their {' and '.join(unread)}.")
        known = {*TEXT_FIELDS, *(LOSS_MASKS if IDS in fields else ())} - {layout.marks[0]}
        unread = [name for name in fields if name.strip().casefold() in known]
        if layout.may_be_text and not self.text_field and unread:
            self._note_unread(path, layout, " and ".join(map(repr, unread)))
        return layout

    def columns(self, layout: Layout, fields: list[str], of_strings: list[str]) -> list[str]:
        """The columns of a table to read. Beside conversations, other text is read only to warn that it is unused."""
        domain = [spelling(name, fields) for name in self._domain_path()[:1] + [self.domain_field] if name]
        others = [name for name in fields if layout.is_chat and (name in of_strings or name in TEXT_FIELDS)]
        return list(dict.fromkeys(filter(None, [*layout.spellings.values(), *domain, *others])))

    def _note_unread(self, where: Path | str, layout: Layout, names: str) -> None:
        read = " and ".join(repr(layout.spellings[mark]) for mark in layout.marks)
        advice = "If it belongs to the row, move it there or set dataset.text_field."
        self.notes.setdefault(names, f"{where}: the row is read from {read}, without {names}. {advice}")

    def takes_a_column(self, layout: Layout) -> bool:
        """Whether the rows can be taken straight from a column of strings, without parsing each record."""
        return layout.may_be_text and self.kind in (None, "text") and not self.domain_field

    def record_kind(self, where: Path | str, kind: str) -> None:
        """Record whether the rows are text, conversations or ids, and refuse a mix of kinds."""
        if self.kind not in (None, kind):
            first, second = sorted((_KINDS[kind], _KINDS[str(self.kind)]))
            raise UserError(f"{where}: {first} and {second} are mixed. Make a dataset of each, and mix those.")
        self.kind = kind

    def from_arrow(self, path: Path, column: Any) -> Piece:
        """A column of large strings, with no copy and no Python work for each row."""
        self.null_rows += column.null_count
        column = column.drop_null() if column.null_count else column
        if not len(column):
            return piece(b"")
        self.record_kind(path, "text")
        _, offsets, data = column.buffers()
        bounds = np.frombuffer(offsets, np.int64, len(column) + 1, 8 * column.offset)
        check_row(str(path), np.diff(bounds).max())
        return np.frombuffer(data, np.uint8)[bounds[0] : bounds[-1]], bounds[1:] - bounds[0]

    def from_records(self, layout: Layout, records: Iterable[tuple[str, Any]]) -> Piece:
        """Python values, each with the place that an error should name."""
        rows = []
        for where, record in records:
            row = layout.row(where, record)
            if row is None:
                self.null_rows += 1
                continue
            try:
                rows.append(self._as_text(where, row).encode())
            except UnicodeEncodeError:
                raise UserError(f"{where}: the text has half of a surrogate pair. Remove that \\u escape.") from None
            check_row(where, len(rows[-1]))
            if isinstance(row, Conversation) and isinstance(record, dict) and not self.text_field:
                for name in layout.unread_text(record, row):
                    self._note_unread(where, layout, repr(name[:60]))
            if self.domain_field:
                self.domains.append(self._domain_of(where, record))
        return piece(b"".join(rows), np.cumsum([len(row) for row in rows]))

    def _as_text(self, where: str, row: Row) -> str:
        """A conversation or a question is stored as JSON, and ids as decimal numbers that each end in a space."""
        if isinstance(row, Question):
            self.record_kind(where, "choices")
            return row.to_json()
        if isinstance(row, Conversation):
            self.record_kind(where, "chat")
            self._note_warnings(where, row)
            return row.to_json()
        self.record_kind(where, "text" if isinstance(row, str) else "ids")
        if isinstance(row, str):
            return row
        text = "".join(f"{index} " for index in row)
        self.has_masks |= "-" in text
        return text

    def _note_warnings(self, where: str, row: Conversation) -> None:
        self.parts_left_out.update(row.parts_left_out)
        for role in row.unknown_roles:
            self.notes.setdefault("role", f"{where}: the role {role!r} is kept as it is, and is not scored as a reply.")
        if row.has_later_questions:
            self.notes.setdefault("turns", f"{where}: of a row's questions, only the first is a prompt.")
        if row.ends_with_chosen:
            self.notes.setdefault("chosen", f"{where}: of a pair of replies, only the chosen one is read.")

    def _domain_path(self) -> list[str | None]:
        return list(self.domain_field.split(".")) if self.domain_field else []

    def _domain_of(self, where: str, record: Any) -> str:
        value = record
        is_flat = isinstance(record, dict) and self.domain_field in record
        for name in [self.domain_field] if is_flat else self._domain_path():
            value = value.get(spelling(str(name), list(value))) if isinstance(value, dict) else None
        if isinstance(value, dict | list):
            raise UserError(f"{where}: dataset.domain={self.domain_field} holds {repr(value)[:60]}, which is no label.")
        return NO_DOMAIN if value in (None, "") else str(value)
