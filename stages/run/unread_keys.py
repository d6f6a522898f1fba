"""Finds the keys that a request would not read, so that it refuses them and does not ignore them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from stages.config.overrides import Overrides, flat_entries
from stages.config.schema import KEYS, Config
from stages.corpus.sources import OWN_DATA
from stages.messages import UserError
from stages.models.checkpoint import Adapter, Checkpoint
from stages.models.gguf import GgufModel
from stages.run import stage_settings
from stages.run.datasets import dataset_of, samples_replies
from stages.run.graph import Step
from stages.run.models import Models
from stages.run.runner import Runner
from stages.scoring.run_options import LLAMA_ENGINES
from stages.tokens.chat import ChatTemplate
from stages.tokens.frozen import Frozen
from stages.util.keys import STAGE_ORDER

_PURPOSES = {"train": "calibration and training", "eval": "evaluation"}
_INSTEAD = {
    "dataset.split": "dataset.eval_split",
    "dataset.eval_split": "dataset.split",
    "dataset.train_rows": "dataset.eval_rows",
    "dataset.eval_rows": "dataset.train_rows",
    "nsamples": "limit or budget",
    "limit": "nsamples",
    "budget": "nsamples",
    "sample_seqlen": "seqlen",
}
# Keys that are read only beside other values: a test of the configuration for one role, and what the key needs.
_NEEDS: dict[str, tuple[Callable[[Config, str], object], str]] = {
    "stride": (
        lambda config, role: (config.protocol.stride is not None) == (role == "eval"),
        "a protocol that overlaps, such as protocol=sliding, or else training chunks",
    ),
    "protocol.stride": (
        lambda config, _: config.protocol.windows in ("sliding", "overlapping"),
        "windows that overlap, as under protocol=sliding",
    ),
    "tokenizer_json": (
        lambda config, role: stage_settings.for_tokenizer(config, role).tokenizer_json,
        "slow_tokenizer=false",
    ),
    "no_legacy": (lambda config, role: stage_settings.for_tokenizer(config, role).no_legacy, "slow_tokenizer=true"),
    "replies": (samples_replies, "a dataset of prompts or conversations"),
    "reply_tokens": (samples_replies, "replies=sampled, on prompts or conversations"),
    "dataset.text_field": (
        lambda config, role: role == "train" or config.protocol.windows != "choices",
        "rows of text; questions are read from context, choices and label",
    ),
    "dataset.eval_split": (
        lambda config, _: config.eval_dataset.source != "task",
        "another dataset; the harness chooses a task's split",
    ),
    "reference_revision": (lambda config, _: config.reference, "a reference"),
    "dataset.separator": (
        lambda config, role: (
            stage_settings.for_detokenize(config, role).separator or not dataset_of(config, role).separator
        ),
        "rows that are joined, but here they are kept apart",
    ),
    "dataset.detokenize_by": (lambda config, role: dataset_of(config, role).detokenizer, "dataset.detokenizer"),
    "dataset.documents": (
        lambda config, role: (
            stage_settings.for_detokenize(config, role).documents == dataset_of(config, role).documents
        ),
        "a protocol that has no documents of its own; protocol.documents changes those",
    ),
    **dict.fromkeys(
        ("dataset.eval_draws", "dataset.eval_windows"),
        (lambda config, _: not config.protocol.documents, "a protocol that has no documents of its own, such as gptq"),
    ),
}
Reasons = Iterator[tuple[str, str]]  # a key, and why it is not read

_ENGINE_NAMES: dict[str | None, str] = {**dict.fromkeys(LLAMA_ENGINES, "llama.cpp"), "mlx": "MLX", "vllm": "vLLM"}
_RUN_THE_SAMPLER = ["reference", "reference_revision", "reference_dtype", "dtype", "logits", "engine"]
_RUN_THE_SAMPLER += ["device", "batch_size", "max_memory"]
_CHOOSE_EVALUATED_ROWS = [
    "dataset.eval_split",
    "eval_dataset",
    *(f"eval_dataset.{name}" for name in ("path", "id", "subset", "revision", "text_field", "lines", "eval_split")),
]
_HOLD_OUT = ("validation_share", "split_seed", "split_by_content")
_NOT_FOR = {"chat": ("separator",), "ids": ("separator", "detokenizer", "specials_as_text")}
_KINDS = {"chat": "conversations, which their template ends", "ids": "ids"}


def roles_of(stage: str, role: str | None) -> list[str]:
    """The branches that a request for this stage makes."""
    if stage == "report" or STAGE_ORDER.index(stage) <= STAGE_ORDER.index("chunk"):
        return [role] if role else ["train", "eval"]
    return ["train" if stage == "sample" else "eval"]


def why_unread(key: str, config: Config, stage: str) -> str | None:
    """Why a request for this stage does not read the key's value, if it does not. A default value is always obeyed."""
    name, roles, rules = key.replace("eval_dataset.", "dataset."), roles_of(stage, config.role), KEYS[key].rules
    if config.value(key) in (None, KEYS[key].default):
        return None
    if key == "role":
        return None if config.role in roles else f"{stage} belongs to the {roles[0]} branch"
    if stage == "sensitivity" and key in ("engine", "logits", "batch_size", "max_memory", "executor"):
        return "only the reference runs, whole and in torch, on one window at a time"
    if key == "protocol" and config.protocol.windows == "choices" and stage != "tokenizer" and "eval" in roles:
        return None  # it says how the rows are read
    if _is_read_for_replies(key, config, stage):
        return None
    if key.startswith("eval_dataset"):
        roles = [role for role in roles if role == "eval"]
    if key == "dataset.eval_split" and roles == ["train"] and dataset_of(config, "train").source in OWN_DATA:
        return None  # it decides which rows are held out of training
    if not (roles := [role for role in roles if rules.role in (None, role)]):
        instead = f"; you may mean {key.removesuffix(name)}{_INSTEAD[name]}" if name in _INSTEAD else ""
        return f"it is for {_PURPOSES[rules.role or 'eval']}{instead}"
    if STAGE_ORDER.index(rules.stage) > STAGE_ORDER.index(stage):
        return f"it is first read by {rules.stage}, which this request does not run"
    if stage == "sample" and (key in ("pad_id", "pad_to") or (key == "stride" and config.dataset.sampler != "chunks")):
        return "it is for the chunks that a model is trained on"
    if name in _NEEDS and not any(_NEEDS[name][0](config, role) for role in roles):
        return f"it needs {_NEEDS[name][1]}"
    return None


def _is_read_for_replies(key: str, config: Config, stage: str) -> bool:
    """Whether sampling replies reads the key. Calibration then runs a model, and reads the evaluation's rows too."""
    roles = [role for role in roles_of(stage, config.role) if samples_replies(config, role)]
    if key in _CHOOSE_EVALUATED_ROWS:
        return "train" in roles and STAGE_ORDER.index(stage) >= STAGE_ORDER.index("detokenize")
    is_read = key in _RUN_THE_SAMPLER or (key in ("seed", "limit") and "eval" in roles)
    return bool(roles) and is_read and STAGE_ORDER.index(stage) >= STAGE_ORDER.index("replies")


def refuse(stage: str, given: Overrides, reasons: Reasons) -> None:
    """Refuse the first of the `given` keys that has a reason. Keys in params.yaml serve all stages, and are exempt."""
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
    engines = {options.engine for options in runs}
    if config.kv_cache not in (None, KEYS["kv_cache"].default) and models.options.engine not in LLAMA_ENGINES:
        yield "kv_cache", "it is for a GGUF file under engine=llama_cpp or llama_server, and never for the reference"
    if config.dtype not in (None, "auto") and not engines & {None, "transformers"}:
        advice = "; engine=transformers takes a dtype" if engines <= set(LLAMA_ENGINES) else ""
        yield "dtype", f"{_ENGINE_NAMES[models.options.engine]} runs a model in the model's own types{advice}"
    if config.batch_size not in (None, 1) and engines <= {*LLAMA_ENGINES, "mlx"}:
        yield "batch_size", f"{_ENGINE_NAMES[models.options.engine]} runs one window at a time"
    if config.logits == "model" and engines == {"llama_server"}:
        yield "logits", "under engine=llama_server the head is always taken in float32"
    if config.device and engines == {"vllm"}:
        yield "device", "a server has its own"
    if config.max_memory and not any(type(model) in (Checkpoint, Adapter) for model in both.values()):
        yield "max_memory", "only a checkpoint that transformers loads can run layer by layer"
    if config.max_memory and config.device == "auto":
        yield "max_memory", "device=auto fills every device"
    for key, model in both.items():
        if config.value(key) not in (None, "main") and model and not model.in_memory and not model.commit:
            yield key, f"{model.label} is not on the hub"


def by_rows(config: Config, runner: Runner, steps: Iterable[Step]) -> Reasons:
    """The keys that do not apply to the kind of the rows. The dataset is read if needed, but no model runs."""
    upstream = [earlier for step in steps for earlier in step.upstream() if not earlier.skip_reason]
    downloads = [step for step in upstream if "rows" in step.externals]

    def that_are_set(*names: str) -> list[str]:
        keys = (key for key in KEYS if key.rpartition(".")[2] in names and not key.startswith("protocol."))
        return [key for key in keys if downloads and config.value(key) not in (None, KEYS[key].default)]

    def counts(name: str) -> list[Any]:
        return [runner.result(step, paths=()).counts.get(name) for step in downloads]

    if not any("hold_out" in step.externals["rows"].key for step in downloads):
        yield from ((key, "no rows are held out") for key in that_are_set(*_HOLD_OUT))
    if config.protocol.windows == "choices" and all(step.name == "download@eval" for step in downloads):
        yield from ((key, "the rows are questions") for key in that_are_set("detokenizer", "line_format"))
    if any(step.externals["rows"].value.names for step in downloads):  # the user's own files
        for key in (key for key in that_are_set("lines") if not any(counts("read_by_line"))):
            yield key, "the files hold records, and not plain text"
        for kind, names in _NOT_FOR.items():
            yield from ((key, f"the rows are {_KINDS[kind]}") for key in that_are_set(*names) if all(counts(kind)))
    has_prompts = any(step.stage == "detokenize" and step.settings.as_prompts for step in upstream)
    if that_are_set("chat_template_kwargs") and not (has_prompts or any(counts("chat"))):
        yield "chat_template_kwargs", "the rows are not conversations"
    elif that_are_set("chat_template_kwargs"):
        frozen = [step for step in upstream if step.stage == "tokenizer"][-1:]
        for template in (ChatTemplate(Frozen.open(runner.folder(step)).chat) for step in frozen):
            for key in flat_entries("chat_template_kwargs", config.chat_template_kwargs):
                if template.chat and not template.reads(key.partition(".")[2]):
                    yield key, "the chat template has no such argument"


def _keys_in(given: Overrides) -> list[str]:
    """The schema's keys that were given. An entry of a mapping, such as `tags.bits`, counts as `tags`."""
    keys = (key if key in KEYS else key.partition(".")[0] for key, value in given.items() if value is not None)
    return list(dict.fromkeys(keys))
