"""Declares a configuration key as a dataclass field, with its help and the rules that its value must follow."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from stages.messages import UserError

# Marks a field of a stage's settings that only follows from others, so that a definition need not repeat it.
DERIVED = {"derived": True}


class Kind(Enum):
    DEFINING = "changes a result"
    LABEL = "names a result"
    RUNNING = "says how to run"


@dataclass(frozen=True)
class Rules:
    help: str
    kind: Kind = Kind.DEFINING
    role: str | None = None  # the only branch that reads the key, if there is one
    choices: tuple[str, ...] = ()
    forbidden: tuple[str, ...] = ()
    at_least: int | None = None
    at_most: int | None = None
    sources: tuple[str, ...] = ()  # the only values of `dataset.source` that read the key, if it is limited to some

    def check(self, key: str, value: Any) -> None:
        if value is None:
            return
        if self.choices and value not in self.choices:
            raise UserError(f"{key} is {value!r}; choose from {', '.join(self.choices)}.")
        if value in self.forbidden:
            raise UserError(f"{key} cannot be {value!r}, which already names something else. Choose another name.")
        if self.at_least is not None and not value >= self.at_least:
            raise UserError(f"{key} must be at least {self.at_least}, not {value}.")
        if self.at_most is not None and value > self.at_most:
            raise UserError(f"{key} must be at most {self.at_most:,}, not {value}.")


def key(default: Any, help: str, **rules: Any) -> Any:
    return field(default=default, metadata={"rules": Rules(help, **rules)})
