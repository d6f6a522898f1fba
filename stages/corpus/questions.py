"""A multiple-choice question, as a user's row or lm-evaluation-harness gives it and as a row is stored."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from stages.corpus.conversations import Fields, as_list

_FIELDS = ("context", "choices", "label")


@dataclass(frozen=True)
class Question:
    """Each choice is a context and its continuation. A single context serves every choice."""

    contexts: list[str]
    continuations: list[str]
    is_right: list[bool]
    lengths: list[int]  # in characters, by which `accuracy_norm` divides each choice's log-likelihood

    def __post_init__(self) -> None:
        if len(self.continuations) < 2:
            raise ValueError("it needs at least two choices")
        if not any(self.is_right):
            raise ValueError(f"its label is out of range: its choices count from 0 to {len(self.is_right) - 1}")

    @property
    def blank_choice(self) -> int | None:
        return next((number for number, text in enumerate(self.continuations) if not text.strip()), None)

    def to_json(self) -> str:
        return json.dumps(asdict(self), ensure_ascii=False)


def from_row(get: Fields, *_: str) -> Question | None:
    """Read `context`, `choices` and `label`. A space joins the context and a choice, as in the harness."""
    if all(get(name) in (None, "") for name in _FIELDS):  # a spreadsheet's blank row
        return None
    if missing := [name for name in _FIELDS if get(name) is None]:
        raise ValueError(f"it has no {missing[0]}")
    context, label = get("context"), _index(get("label"))
    try:
        choices = as_list(get("choices"))
    except ValueError:
        raise ValueError('its choices are not a list, such as ["yes", "no"]') from None
    if not all(isinstance(text, str) for text in (context, *choices)):
        raise ValueError("its context and each of its choices must be text")
    is_right = [number == label for number in range(len(choices))]
    question = Question([context], [f" {choice}" for choice in choices], is_right, list(map(len, choices)))
    if question.blank_choice is not None:
        raise ValueError(f"choice {question.blank_choice} (counting from 0) is empty")
    return question


def _index(label: Any) -> int:
    """Read a label as an integer. A table's cell holds text, and pandas may write 1 as 1.0."""
    with suppress(ValueError):
        if (number := float(str(label))).is_integer():
            return int(number)
    raise ValueError(f"its label is {repr(label)[:40]}, and not the number of the right choice, counting from 0")
