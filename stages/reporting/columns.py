"""Groups results into columns. A column is one text, scored in one way, so only comparable results share one."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from stages.messages import printable
from stages.reporting.formatting import setting
from stages.result.definition import is_on
from stages.result.result import Result

Item = TypeVar("Item")

_PUBLISHED_NAMES = {
    "wikitext2": "WikiText-2",
    "wikitext103": "WikiText-103",
    "ptb": "PTB",
    "ptb_new": "PTB-new",
    "c4": "C4",
    "c4_new": "C4-new",
    "lambada": "LAMBADA",
    "lambada_openai": "LAMBADA (OpenAI)",
    "pg19": "PG-19",
    "piqa": "PIQA",
    "arc_easy": "ARC-Easy",
    "arc_challenge": "ARC-Challenge",
    "hellaswag": "HellaSwag",
    "winogrande": "WinoGrande",
    "boolq": "BoolQ",
    "openbookqa": "OpenBookQA",
    "mmlu": "MMLU",
    "prompts": "Prompts v1",
}
_ALWAYS_NAMED = ("shots", "replies", "reply_tokens", "seqlen", "stride", "limit", "budget", "format", "recipe")


@dataclass(eq=False)
class Column:
    results: list[Result]
    settings: dict[str, Any]  # with the labels of its dataset, split and protocol
    distinguishing: tuple[str, ...] = ()  # the settings in which it differs from other columns of its dataset
    suffix: str = ""  # the fewest of those that tell it from them

    @property
    def dataset(self) -> str:
        return printable(self.settings["dataset"])

    @property
    def key(self) -> str:
        """The column's name in a data frame."""
        return self.dataset + self.suffix

    @property
    def heading(self) -> str:
        return _PUBLISHED_NAMES.get(self.dataset, self.dataset) + self.suffix

    @property
    def named_keys(self) -> list[str]:
        """The settings that are spelt out wherever the column is described."""
        usual = [key for key in _ALWAYS_NAMED if self.settings.get(key)]
        return list(dict.fromkeys(["protocol", *usual, *self.distinguishing]))

    def described(self, keys: Iterable[str]) -> str:
        return ", ".join(setting(key, self.settings.get(key)) for key in keys)

    @property
    def has_mixed_tokenizers(self) -> bool:
        return len({result.settings.get("tokenizer") for result in self.results}) > 1

    @property
    def is_one_text(self) -> bool:
        """Whether all its results scored the same text. A part that is counted in tokens differs by tokenizer."""
        if not self.has_mixed_tokenizers:
            return True
        if self.settings.get("budget") or self.settings.get("eval_draws"):
            return False
        sizes = [result.metrics.get("bytes_scored") or 0 for result in self.results]
        return not (self.settings.get("limit") or self.settings.get("eval_windows")) or max(sizes) <= 1.01 * min(sizes)


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """Group the items by key, in the order in which each key first appears."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def columns_of(results: list[Result]) -> list[Column]:
    """Group the results into columns, in the order of the results."""
    columns = []
    for group in grouped(results, lambda result: result.definition.settings_key):
        # Under one tokenizer, equal settings score the same tokens. Results from other code may not have.
        is_split = len({one.text_key for one in group}) > len({one.settings.get("tokenizer") for one in group})
        for members in grouped(group, lambda result: result.scored_digest) if is_split else [group]:
            tokens = {"scored_tokens": f"{members[0].metrics['tokens_scored']}:{members[0].scored_digest}"}
            settings = {key: value for one in members for key, value in one.definition.settings.items()}
            columns.append(Column(members, settings | _labels(members) | (tokens if is_split else {})))
    for neighbours in grouped(columns, lambda column: column.dataset):
        keys = differing_settings([column.settings for column in neighbours])
        shortest = _fewest_that_tell_apart(neighbours, keys)
        for column in neighbours:
            column.distinguishing = tuple(keys)
            column.suffix = f" ({column.described(shortest)})" if shortest else ""
    return columns


def differing_settings(settings: list[dict[str, Any]]) -> list[str]:
    """The keys whose values differ. A key that some lack is named only if the others do not tell all apart."""
    keys = sorted({key for one in settings for key in one})
    differing = [
        key for key in keys if len({repr(one.get(key)) if is_on(one.get(key)) else "" for one in settings}) > 1
    ]
    recorded = [key for key in differing if key in _ALWAYS_NAMED or all(key in one for one in settings)]
    are_apart = len({repr([one.get(key) for key in recorded]) for one in settings}) == len(settings)
    return recorded if are_apart else differing


def _fewest_that_tell_apart(columns: list[Column], keys: list[str]) -> list[str]:
    chosen: list[str] = []

    def count(some: list[str]) -> int:
        return len({column.described(some) for column in columns})

    for key in sorted(
        keys, key=lambda key: (key not in ("recipe", "protocol"), key not in _ALWAYS_NAMED, key == "text")
    ):
        if count([*chosen, key]) > count(chosen):
            chosen.append(key)
    return chosen


def _labels(results: list[Result]) -> dict[str, str]:
    """The column's dataset, split and protocol, with all their names, such as a folder's old and new name."""
    labels = [vars(result.definition.labels) for result in results]
    keys = ("dataset", "split", "protocol")
    joined = {key: " / ".join(dict.fromkeys(str(one[key]) for one in labels)) for key in keys}
    if recipes := sorted({one["recipe"] for one in labels} - {None}):
        joined["recipe"] = "+".join(recipes)
    return joined
