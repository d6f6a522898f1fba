"""A study: results arranged as rows and columns, with the notes that qualify them. Every table is a view of it."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from stages.messages import UserError, printable
from stages.models import engines
from stages.reporting.columns import Column, columns_of, grouped
from stages.reporting.formatting import HEAD_ONLY, in_words
from stages.reporting.rows import Row, over_tag, rows_of
from stages.result.result import Result


@dataclass(frozen=True)
class Study:
    results: list[Result]
    columns: list[Column]
    rows: list[Row]  # the references first
    over: str | None = None  # the tag that was averaged over
    tags: tuple[str, ...] = ()  # that have columns in the main table

    @classmethod
    def of(cls, results: list[Result], over: str | None = None, tags: Any = None) -> "Study":
        columns, over = columns_of(results), over.removeprefix("tags.") if over else None
        rows = rows_of(results, columns)
        rows = over_tag(rows, over) if over else rows
        names = [
            str(name).strip().removeprefix("tags.")
            for name in (tags.split(",") if isinstance(tags, str) else tags or ())
        ]
        known = sorted({name for row in rows for name in row.tags})
        if unknown := [name for name in names if rows and name not in known]:
            raise UserError(f"No row has the tag {unknown[0]!r}. Their tags are: {', '.join(known) or 'none'}.")
        return cls(results, columns, rows, over, tuple(dict.fromkeys(names)))

    @property
    def references(self) -> list[Row]:
        return [row for row in self.rows if row.is_reference]

    def rows_in(self, column: Column) -> list[Row]:
        return [row for row in self.rows if column in row.cells]

    def contests(self, column: Column) -> list[list[Row]]:
        """Group the models that are ranked against each other: by their reference, or all together if there is none."""
        rows = [row for row in self.rows_in(column) if not (row.is_reference or row.is_outdated)]
        compared = [row for row in rows if "kl_divergence" in row.cells[column].metrics]
        return grouped(compared, lambda row: row.reference) or list(filter(None, [rows]))

    @cached_property
    def notes(self) -> list[str]:
        """Every note once, with the rows and columns that the note is about."""
        return [*self._result_notes(), *self._run_notes(), *self._column_notes()]

    def _result_notes(self) -> list[str]:
        places: dict[str, list[tuple[Row, Column]]] = defaultdict(list)
        for row in self.rows:
            for column, scores in row.cells.items():
                for note in dict.fromkeys(note for result in scores.results for note in result.notes):
                    places[printable(note)] += [] if scores.prefix else [(row, column)]
        described = ((self._describe(where), note) for note, where in places.items() if where)
        return [note if note.startswith(f"{where} ") else f"{where}: {note}" for where, note in described]

    def _describe(self, places: list[tuple[Row, Column]]) -> str:
        rows, columns = (list(dict.fromkeys(side)) for side in zip(*places, strict=True))
        texts = in_words([column.heading for column in columns])
        everywhere = [row for column in columns for row in self.rows_in(column) if not row.cells[column].prefix]
        if len(places) == len(everywhere):
            return texts
        models = in_words([row.label for row in rows])
        return models if all(set(row.cells) <= set(columns) for row in rows) else f"{models} on {texts}"

    def _run_notes(self) -> list[str]:
        """Notes on rows that ran in different ways, which makes a comparison less fair."""
        notes = []
        if len(ways := grouped(self.rows, how_it_ran)) > 1:
            described = [f"{in_words([row.label for row in rows])} {how_it_ran(rows[0])}" for rows in ways]
            notes.append(f"The rows were not all run in one way: {'; '.join(described)}.")
        for key, name in (("scorer", "versions of the scorer"), ("transformers_version", "versions of transformers")):
            if len(values := self._rows_by(key, self.columns)) > 1:
                notes.append(f"The results come from different {name}: {_by_value(values)}.")
        return notes

    def _column_notes(self) -> list[str]:
        notes = []
        for neighbours in grouped(self.columns, lambda column: column.dataset):
            if keys := neighbours[0].distinguishing:
                notes.append(
                    f"Do not compare across the columns of {neighbours[0].dataset}: they differ in {', '.join(keys)}."
                )
        if mixed := [column for column in self.columns if column.has_mixed_tokenizers]:
            parts = [column.heading for column in mixed if not column.is_one_text]
            other_text = f" They were scored on different parts of {in_words(parts)}, so none is marked as the best."
            notes.append(
                f"The models on {in_words([column.heading for column in mixed])} have different tokenizers: "
                f"{_by_value(self._rows_by('tokenizer', mixed))}."
                + (other_text if parts else " Across tokenizers, compare bits per byte.")
            )
        if copies := [column.heading for column in self.columns if _is_unremarked_copy(column)]:
            notes.append(f"{in_words(copies)}: The text is a local copy that differs from the published split.")
        heads = [one.heading for one in self.columns if any(result.metrics.get("head_only") for result in one.results)]
        return notes + ([f"The windows of {in_words(heads)} are {HEAD_ONLY}"] if heads else [])

    def _rows_by(self, key: str, columns: list[Column]) -> dict[Any, list[str]]:
        labels: dict[Any, dict[str, None]] = defaultdict(dict)
        for row in self.rows:
            for scores in (row.cells[column] for column in columns if column in row.cells):
                for result in scores.results:
                    if (value := result.settings.get(scores.prefix + key)) is not None:
                        labels[value][row.label] = None
        return {value: list(names) for value, names in labels.items()}


def _is_unremarked_copy(column: Column) -> bool:
    is_said = any("not canonical" in note for result in column.results for note in result.own_notes)
    return column.settings["canonical"] is False and not is_said


def _by_value(labels: dict[Any, list[str]]) -> str:
    return "; ".join(f"{value} for {in_words(names)}" for value, names in labels.items())


def how_it_ran(row: Row) -> str:
    return printable(engines.how_it_ran(row.options))
