"""A recipe is a file in conf/recipe/: the keys that give one repository's calibration and evaluation.

Besides ordinary keys it may hold `calibration` and `evaluation`, which say how the repository reads each dataset that
it knows (`other` stands for the rest), and `fast_tokenizer_for`: words in a model's name that turn the slow one off.
"""

from dataclasses import dataclass
from typing import Any

from stages.config.overrides import Overrides, from_python, from_yaml, merged
from stages.messages import UserError

# What all the repositories do, whatever defaults a project has.
_COMMON = {"protocol": "gptq", "chunker": "pack", "eos_between": False, "nsamples": 128, "seed": 0}
_COMMON |= {"as_originals": True}
_TABLES = {"dataset": "calibration", "eval_dataset": "evaluation"}
_ALWAYS_DECIDED = ("dataset", "eval_dataset", "protocol", "seqlen", "slow_tokenizer", "tokenizer_json", "no_legacy")


@dataclass(frozen=True)
class Recipe:
    values: Overrides
    tables: dict[str, dict[str, Any]]  # for `dataset` and `eval_dataset`: the keys of each dataset, by its name
    fast_tokenizer_for: list[str]

    @classmethod
    def parse(cls, content: bytes, where: str) -> "Recipe":
        entries = from_yaml(content, where)
        tables = {group: entries.pop(table, None) or {} for group, table in _TABLES.items()}
        if not all(
            isinstance(table, dict) and all(isinstance(x, dict) for x in table.values()) for table in tables.values()
        ):
            raise UserError(
                f"In {where}, calibration and evaluation must hold lines like `c4: {{sampler: documents}}`."
            )
        words = entries.pop("fast_tokenizer_for", None) or []
        return cls(_COMMON | from_python(entries), tables, [words] if isinstance(words, str) else words)

    def decides(self, key: str) -> bool:
        return key in self.values or key.partition(".")[0] in _ALWAYS_DECIDED

    def under(self, chosen: Overrides, model_name: str) -> Overrides:
        """The recipe's keys, overridden by those that the user chose. Datasets must be given by their files' names."""
        chosen = {key: value for key, value in chosen.items() if value is not None or "." in key}
        if "dataset" in chosen and "eval_dataset" not in chosen:  # as without a recipe, one dataset serves both roles
            chosen = {f"eval_{key}": value for key, value in chosen.items() if key.startswith("dataset")} | chosen
        values = dict(self.values)
        if any(word in model_name for word in self.fast_tokenizer_for):
            values["slow_tokenizer"] = False
        values = merged(values, chosen)
        for group, table in self.tables.items():
            name = values.get(group)
            if name not in (None, "mixture"):  # each source of a mixture is looked up by itself
                entry = from_python({group: table.get(name, table.get("other", {}))})
                values = entry | values | {group: entry.get(group, name)}
        return values
