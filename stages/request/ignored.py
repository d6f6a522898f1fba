"""Finds the keys that a request would ignore because of its models or its rows, and refuses those that it was given."""

from collections.abc import Iterable, Iterator
from typing import Any

from stages.config.graph import Step
from stages.config.mappings import flat_entries
from stages.config.models import Models
from stages.config.overrides import Overrides
from stages.config.schema import KEYS, Config
from stages.config.unread import roles_of, why_unread
from stages.messages import UserError
from stages.models.gguf import GgufModel
from stages.runner.runner import Runner
from stages.tokens.chat import ChatTemplate
from stages.tokens.frozen import Frozen

Reasons = Iterator[tuple[str, str]]  # a key, and why it is not read

_HOLD_OUT = ("validation_share", "split_seed", "split_by_content")
_NOT_FOR = {"chat": ("separator",), "ids": ("separator", "detokenizer", "specials_as_text")}
_KINDS = {"chat": "conversations, which their template ends", "ids": "ids"}


def refuse(stage: str, given: Overrides, reasons: Reasons) -> None:
    """Keys in params.yaml serve all stages, so only the `given` keys are refused."""
    keys = _keys_in(given)
    for key, reason in reasons if keys else ():
        if key in keys or given.get(key) is not None:
            advice = "Leave it out, or set it in params.yaml, which serves all stages."
            raise UserError(f"{stage} would ignore {key}: {reason}. {advice}")


def by_settings(given: Overrides, models: Models, stage: str) -> Reasons:
    config = models.config
    roles = roles_of(stage, config.role)
    for key in _keys_in(given):
        if key in ("reference", "reference_revision") and roles == ["train"] and isinstance(models.model, GgufModel):
            continue  # the reference lends the file its tokenizer
        if reason := why_unread(key, config, stage):
            yield key, reason
        is_for_evaluation = KEYS[key].rules.role == "eval" or not {"dataset", "dataset.path"} & given.keys()
        is_overridden = key.startswith("dataset.") and config.value(key) != config.value(f"eval_{key}")
        if roles == ["eval"] and is_for_evaluation and is_overridden:
            yield key, f"it evaluates on eval_dataset={config.eval_dataset.name}; you may mean eval_{key}"


def by_models(models: Models) -> Reasons:
    config, both = models.config, {"revision": models.model, "reference_revision": models.reference}
    if config.engine and not any(isinstance(model, GgufModel) for model in both.values()):
        yield "engine", "it is for GGUF files"
    runs = [options for options in (models.options, models.reference_options) if options]
    if config.dtype not in (None, "auto") and all(options.engine == "llama_cpp" for options in runs):
        yield "dtype", "llama.cpp runs a file in the file's own types; engine=transformers takes a dtype"
    for key, model in both.items():
        if config.value(key) not in (None, "main") and model and not model.in_memory and not model.commit:
            yield key, f"{model.label} is not on the hub"


def by_rows(config: Config, runner: Runner, steps: Iterable[Step]) -> Reasons:
    """This reads the dataset if a key depends on the kind of its rows. It runs no model."""
    upstream = [earlier for step in steps for earlier in step.upstream() if not earlier.skip_reason]
    downloads = [step for step in upstream if "rows" in step.externals]

    def that_are_set(*names: str) -> list[str]:
        keys = (key for key in KEYS if key.rpartition(".")[2] in names and not key.startswith("protocol."))
        return [key for key in keys if downloads and config.value(key) not in (None, KEYS[key].default)]

    def counts(name: str) -> list[Any]:
        return [runner.result(step, paths=()).counts.get(name) for step in downloads]

    if not any("carve" in step.externals["rows"].key for step in downloads):
        yield from ((key, "no rows are held out") for key in that_are_set(*_HOLD_OUT))
    if any(step.externals["rows"].value.names for step in downloads):  # the user's own files
        for key in (key for key in that_are_set("lines") if not any(counts("read_by_line"))):
            yield key, "the files hold records, and not plain text"
        for kind, names in _NOT_FOR.items():
            yield from ((key, f"the rows are {_KINDS[kind]}") for key in that_are_set(*names) if all(counts(kind)))
    if that_are_set("chat_template_kwargs") and not any(counts("chat")):
        yield "chat_template_kwargs", "the rows are not conversations"
    elif that_are_set("chat_template_kwargs"):
        frozen = [step for step in upstream if step.stage == "tokenizer"][-1:]
        for template in (ChatTemplate(Frozen.open(runner.folder(step)).chat) for step in frozen):
            for key in flat_entries("chat_template_kwargs", config.chat_template_kwargs):
                if template.chat and not template.reads(key.partition(".")[2]):
                    yield key, "the chat template has no such argument"


def _keys_in(given: Overrides) -> list[str]:
    """`tags.bits` counts as `tags`."""
    keys = (key if key in KEYS else key.partition(".")[0] for key, value in given.items() if value is not None)
    return list(dict.fromkeys(keys))
