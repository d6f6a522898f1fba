"""Every key, declared once: its type, default, choices, bounds and line of help.

Unless a key is declared a label or a way of running, it is part of the definition of each result whose stages read it.
"""

import math
import re
from dataclasses import MISSING, dataclass, fields, replace
from typing import Any

from stages.corpus.detokenizers import DETOKENIZERS
from stages.corpus.documents import DETOKENIZE_BY, DOCUMENTS, LINE_FORMATS
from stages.corpus.sources import MAY_HOLD_CONVERSATIONS, OWN_DATA, SOURCES
from stages.messages import UserError
from stages.result.result import check_tags
from stages.scoring.metrics import RESERVED_NAMES
from stages.scoring.run_options import DTYPES, RunOptions, cache_types
from stages.tokens.passages import PASSAGE_RULES
from stages.util.keys import Kind, Rules, key
from stages.windows.chunkers import CHUNKERS
from stages.windows.protocols import BOS, WINDOWS
from stages.windows.rows import SAMPLERS, SPLIT_SAMPLERS
from stages.windows.samplers import MAX_SAMPLES

_MAX_LENGTH = 2**31  # tokens in a window
_READ_BY_A_MIXTURE = ("name", "source", "sources", "tokens", "split", "eval_split")
_REQUIRED = {
    "task": ("task", "the name of a task or group of lm-evaluation-harness, such as sciq"),
    "files": ("path", "a file, a folder or a glob"),
    "hub": ("id", "such as Salesforce/wikitext"),
}


@dataclass(kw_only=True)
class Dataset:
    name: str = key(MISSING, "What results call the dataset; by default its file's name", kind=Kind.LABEL)
    source: str = key(MISSING, "Where the rows come from", choices=(*SOURCES, "mixture"))
    split: str | None = key("train", "The split to calibrate or train on; null for none", role="train")
    eval_split: str | None = key("test", "The split to evaluate on; all for every row; null for none", role="eval")
    path: str | None = key(None, "A file, a folder or a glob", sources=("files",))
    id: str | None = key(None, "A dataset of the hub, as OWNER/NAME", sources=("hub",))
    subset: str | None = key(None, "One of that dataset's subsets", sources=("hub",))
    revision: str | None = key(None, "A branch or commit of that dataset; null is main", sources=("hub",))
    task: str | None = key(
        None, "A multiple-choice task or group of lm-evaluation-harness", sources=("task",), role="eval"
    )
    shots: int | None = key(
        None, "Solved examples before each question; null is the task's own", at_least=0, sources=("task",), role="eval"
    )
    include_path: str | None = key(None, "A folder of your own tasks for the harness", sources=("task",), role="eval")
    text_field: str | None = key(None, "The field that holds the text; null is text, else messages", sources=OWN_DATA)
    lines: bool = key(False, "Make each line of a text file a row", sources=OWN_DATA)
    validation_share: float = key(
        0.0005, "The share of rows held out where there is no split to evaluate on", at_least=0, at_most=1
    )
    split_seed: int = key(0, "The seed that picks those rows", at_least=0)
    split_by_content: bool | None = key(
        None, "Pick each of those rows by its own content, so that new rows move none; null is true for many files"
    )
    splits_from_names: bool = key(True, "Let words in files' names mark the splits", sources=("files",))
    domain: str | None = key(
        None, "What labels a document: folder, file or a field's name", sources=OWN_DATA, role="eval"
    )
    line_format: str = key("plain", "The corpus whose file layout the rows follow", choices=LINE_FORMATS)
    documents: str | None = key(
        None, "How rows become documents; null is joined, unless something needs them apart", choices=DOCUMENTS
    )
    separator: str = key("\n\n", "The text between joined rows")
    detokenizer: str | None = key(
        None, "Undo a corpus's word splitting, or strip its rows", choices=tuple(DETOKENIZERS)
    )
    detokenize_by: str = key("row", "The unit that the detokenizer is given", choices=DETOKENIZE_BY)
    encoding: str = key("tokenizer", "The model's tokenizer, or text8's 27 symbols", choices=("tokenizer", "text8"))
    sampler: str = key("stream", "How calibration windows are drawn", choices=SAMPLERS, role="train")
    train_rows: int | None = key(None, "Calibrate or train on the first so many rows", at_least=1, role="train")
    validation_samples: int | None = key(
        None,
        "How many more samples a split sampler draws from the last tenth",
        at_least=1,
        at_most=MAX_SAMPLES,
        role="train",
    )
    slow_tokenizer: bool | None = key(None, "The default of slow_tokenizer for this dataset's text")
    defer: bool = key(False, "Tokenize only the documents that are drawn", kind=Kind.RUNNING)
    protocol: str = key("gptq", "The protocol to use unless one is chosen", role="eval")
    eval_rows: int | None = key(None, "Evaluate on the first so many rows", at_least=1, role="eval")
    eval_draws: int | None = key(
        None, "Evaluate on so many random spans of documents", at_least=1, at_most=MAX_SAMPLES, role="eval"
    )
    eval_windows: int | None = key(
        None, "Cut the evaluation text after so many times seqlen tokens", at_least=1, at_most=2**31, role="eval"
    )
    sources: Any = key(None, "A mixture's datasets and their weights", sources=("mixture",))
    tokens: int | None = key(
        None,
        "The tokens in a mixture's chunks; null is as many as its sources have",
        at_least=1,
        sources=("mixture",),
        role="train",
    )


@dataclass(kw_only=True)
class Protocol:
    name: str = key(MISSING, "What results call the protocol; by default its file's name", kind=Kind.LABEL)
    windows: str = key(MISSING, "How documents are cut into windows", choices=WINDOWS)
    documents: str | None = key(None, "How rows become documents; null is the dataset's way", choices=DOCUMENTS)
    detokenize: bool = key(False, "Use the detokenizer that suits the dataset, if it has one")
    drop_final_newline: bool = key(False, "Take one line feed off the end of each document")
    passage: str | None = key(None, "The rule that finds a passage's target", choices=PASSAGE_RULES)
    accuracy: str | None = key(None, "Also measure accuracy, under this name", forbidden=RESERVED_NAMES)
    words: str = key("split", "The rule by which words are counted", choices=("split", "harness", "glm"))
    seqlen: int | None = key(
        None,
        "The default window length; null is 2048, or the model's context for rolling windows and choices",
        at_least=1,
        at_most=_MAX_LENGTH,
    )
    stride: int | None = key(None, "The default stride; null for a protocol with no overlap", at_least=1)
    bos: str = key("tokenizer", "The default place of BOS", choices=BOS)
    specials_as_text: bool = key(False, "Whether special tokens are read as plain text by default")


@dataclass(kw_only=True)
class Config(RunOptions):
    dataset: Dataset = key(MISSING, "A file in conf/dataset/")
    eval_dataset: Dataset = key(MISSING, "Another dataset for evaluation; null is the same", role="eval")
    protocol: Protocol = key(MISSING, "A file in conf/protocol/; null is the dataset's", role="eval")
    recipe: str | None = key(None, "A file in conf/recipe/: one repository's calibration and evaluation")
    model: str = key("openai-community/gpt2", "A hub id, a folder, a GGUF file, org/repo:Q4_K_M or vLLM's URL")
    revision: str | None = key(None, "A branch, tag or commit of the model; null is main")
    tokenizer: str | None = key(None, "Another tokenizer; null is the model's, but for GGUF the reference's")
    slow_tokenizer: bool | None = key(
        None, "The ids that use_fast=False gave under transformers 4; null is the recipe's choice, else false"
    )
    tokenizer_json: bool = key(False, "Unless slow, take tokenizer.json as it is, as transformers 4 did")
    rebuilt_tokenizer: bool = key(False, "Keep the tokenizer that transformers 5 builds, though it drops a step")
    no_legacy: bool = key(False, "Build a slow Llama tokenizer with legacy=False, whatever its files say")
    specials_as_text: bool | None = key(
        None, "Read text such as <unk> as plain text; null is the protocol's choice, else false"
    )
    chat_template_kwargs: Any = key(
        None, "Arguments of the chat template, as in chat_template_kwargs.enable_thinking=false"
    )
    replies: str = key(
        "given",
        "Take each conversation's last reply as given, or sample it from the reference, else from the model",
        choices=("given", "sampled"),
    )
    reply_tokens: int = key(512, "The most tokens in a sampled reply", at_least=1, at_most=_MAX_LENGTH)
    as_originals: bool = key(False, "As the papers' code does, double a text's own BOS and let a template drop text")
    seqlen: int | None = key(
        None,
        "Window length; null is the protocol's, else sample_seqlen, or the model's context if that is smaller",
        at_least=1,
        at_most=_MAX_LENGTH,
    )
    sample_seqlen: int = key(
        2048, "The default length of a sample or training chunk", at_least=1, at_most=_MAX_LENGTH, role="train"
    )
    whole_context: bool = key(False, "Make the model's context the default of seqlen")
    stride: int | None = key(
        None, "For a protocol that overlaps, else for training chunks; null is the protocol's, else none", at_least=1
    )
    nsamples: int = key(128, "The number of calibration samples", at_least=1, at_most=MAX_SAMPLES, role="train")
    seed: int = key(
        0, "The seed of the calibration draw, and of the replies that evaluation samples", at_least=0, role="train"
    )
    chunker: str = key("pack", "How training chunks are cut", choices=CHUNKERS, role="train")
    eos_between: bool = key(False, "Put EOS after each document of the train branch", role="train")
    pad_id: int | None = key(
        None, "Pads short chunks; null is the padding token, else EOS, else 0", at_least=0, role="train"
    )
    pad_to: int | None = key(
        None, "The width of a padded chunk; null is seqlen", at_least=1, at_most=_MAX_LENGTH, role="train"
    )
    weighting: bool = key(
        True, "Weight each token of an imatrix by its gradient; false is llama-imatrix's statistic", role="train"
    )
    target_size: str | None = key(
        None, "The size to allocate: bytes as 4.5GB, bits a weight as 4.25bpw, or a stock type as Q4_K_M", role="train"
    )
    target_format: str = key(
        "gguf", "The format to allocate for; `allocate mlx` sets it", choices=("gguf", "mlx"), role="train"
    )
    types: str | None = key(
        None, "The types to choose from, as Q4_K,Q6_K; null is all that suit a tensor", role="train"
    )
    keep_stock: str | None = key(
        None, "Tensors that keep their stock type, by parts of their names, as token_embd,attn_v", role="train"
    )
    bos: str | None = key(None, "Where a BOS stands; null is the protocol's choice, else the tokenizer's", choices=BOS)
    limit: int | None = key(
        None, "Score only the first so many windows, documents, passages or questions", at_least=1, role="eval"
    )
    budget: int | None = key(
        None, "Score about so many tokens, spread over the text and its domains", at_least=1, role="eval"
    )
    reference: str | None = key(None, "A second model to compare with, or a file from `export reference`", role="eval")
    reference_revision: str | None = key(None, "A branch, tag or commit of the reference; null is main", role="eval")
    reference_dtype: str | None = key(
        None, "The reference's own dtype; null is dtype, or that of a model in memory", choices=DTYPES, role="eval"
    )
    name: str | None = key(
        None, "What a report calls the result; null is the model's name", kind=Kind.LABEL, role="eval"
    )
    tags: Any = key(None, "More labels, as in tags.bits=4", kind=Kind.LABEL, role="eval")
    size_bytes: int | None = key(
        None,
        "The size that the model would ship at; null is that of its weights",
        kind=Kind.LABEL,
        at_least=1,
        role="eval",
    )

    role: str | None = key(
        None, "The branch of a stage before sample; null is both", choices=("train", "eval"), kind=Kind.RUNNING
    )
    device: str | None = key(
        None, "cpu, cuda, cuda:1, mps or auto; null is CUDA if present", kind=Kind.RUNNING, role="eval"
    )
    batch_size: int | None = key(
        None, "Windows in a batch; null has one chosen", at_least=1, kind=Kind.RUNNING, role="eval"
    )
    max_memory: str | None = key(
        None,
        "What a checkpoint may take on its device, as 8GB; a larger one runs layer by layer; null is what is free",
        kind=Kind.RUNNING,
        role="eval",
    )
    gpu_layers: int | None = key(
        None, "llama.cpp's -ngl; null is as many layers as fit", at_least=0, kind=Kind.RUNNING, role="eval"
    )
    cpu_moe: int | None = key(
        None,
        "llama.cpp's --n-cpu-moe: layers whose experts stay on the CPU",
        at_least=0,
        kind=Kind.RUNNING,
        role="eval",
    )
    workers: int | None = key(
        None, "Tokenizing threads, or parts in flight on Ray; null is all cores", at_least=1, kind=Kind.RUNNING
    )
    executor: str = key("local", "Where long work runs", choices=("local", "ray"), kind=Kind.RUNNING)
    pull: bool = key(False, "Look in the DVC remote before computing", kind=Kind.RUNNING)

    def value(self, name: str) -> Any:
        """The value of a dotted key."""
        group, _, inner = name.rpartition(".")
        return getattr(getattr(self, group) if group else self, inner)


@dataclass(frozen=True)
class Key:
    type: Any
    default: Any
    rules: Rules

    @property
    def is_text(self) -> bool:
        return self.type in (str, str | None)


GROUPS: dict[str, type] = {"dataset": Dataset, "eval_dataset": Dataset, "protocol": Protocol}


def _all_keys() -> dict[str, Key]:
    keys = {}
    for prefix, kind in {"": Config, **{f"{group}.": kind for group, kind in GROUPS.items()}}.items():
        for declared in fields(kind):
            name = prefix + declared.name
            value_type = str if name in GROUPS else declared.type  # a group is given by its file's name
            rules = declared.metadata["rules"]
            if kind is Protocol:
                rules = replace(rules, role="eval")
            keys[name] = Key(value_type, declared.default, rules)
    return keys


KEYS = _all_keys()  # by dotted name


def validate(config: Config) -> None:
    for name, declared in KEYS.items():
        if name not in GROUPS:
            declared.rules.check(name, config.value(name))
    _check_dataset("dataset", config.dataset)
    _check_dataset("eval_dataset", config.eval_dataset)
    _check_sampler(config.dataset)
    check_tags(config.tags or {})
    bytes_in(config.max_memory)
    if config.kv_cache is not None:
        cache_types(config.kv_cache)
    if config.name is not None and not config.name.strip():
        raise UserError("name is empty. Give one, or leave it out.")
    if config.protocol.windows == "replies" and config.protocol.documents != "rows":
        raise UserError("protocol.windows=replies needs protocol.documents=rows. Start from protocol=chat.")
    if config.protocol.windows == "choices" and (config.protocol.documents, config.protocol.accuracy) != (
        "rows",
        "accuracy",
    ):
        raise UserError("protocol.windows=choices needs protocol.documents=rows and protocol.accuracy=accuracy.")
    if config.protocol.passage and config.protocol.windows != "passages":
        raise UserError("protocol.passage needs protocol.windows=passages. Start from protocol=lambada.")


def are_sampled(replies: str, source: str, sources: Any = None) -> bool:
    """Whether a dataset's replies are sampled or, for a mixture with these `sources`, those of any source are.

    A published corpus of plain text has no prompts, so its replies never are.
    """
    if source != "mixture":
        return source == "prompts" or (replies == "sampled" and source in MAY_HOLD_CONVERSATIONS)
    entries = [{"name": name} for name in sources] if isinstance(sources, dict) else sources
    entries = [entry for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []
    # A project's own dataset has a name that is no source, and is taken to be the user's files.
    kinds = [entry.get("name") if entry.get("name") in SOURCES else "files" for entry in entries]
    return any(
        are_sampled(entry.get("replies", replies), str(kind)) for entry, kind in zip(entries, kinds, strict=True)
    )


def bytes_in(size: str | None) -> int | None:
    """The bytes of a size such as 8GB, 7.5 GiB or 500M."""
    if size is None:
        return None
    match = re.fullmatch(
        r"\s*(\d+\.?\d*(?:e\+?\d\d?)?|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.sub(r"(?<=\d)_(?=\d)", "", size.lower())
    )
    if match is None or (not match[2] and float(match[1]) < 1000) or not float(match[1]):
        raise UserError(f"max_memory is {size!r}. Write a size with its unit, such as 8GB or 500MB.")
    return math.ceil(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def check_source_is_named(group: str, dataset: Dataset) -> None:
    """Refuse a dataset that lacks its path or id. This is not in `validate`, since `--cfg` may show such a dataset."""
    if dataset.source in _REQUIRED:
        name, advice = _REQUIRED[dataset.source]
        if not getattr(dataset, name):
            raise UserError(f"{group}={dataset.source} needs {group}.{name}: {advice}.")


def _check_sampler(dataset: Dataset) -> None:
    if dataset.validation_samples and dataset.sampler not in SPLIT_SAMPLERS:
        raise UserError(f"dataset.validation_samples needs dataset.sampler to be one of {', '.join(SPLIT_SAMPLERS)}.")
    if dataset.sampler == "characters" and (dataset.documents in ("rows", "articles") or dataset.encoding == "text8"):
        raise UserError("dataset.sampler=characters needs the rows joined into one text, and the model's tokenizer.")


def _check_dataset(group: str, dataset: Dataset) -> None:
    for name, value in vars(dataset).items():
        key = KEYS[f"{group}.{name}"]
        if value == key.default:
            continue
        if key.rules.sources and dataset.source not in key.rules.sources:
            choices = " or ".join(f"{group}={source}" for source in key.rules.sources)
            raise UserError(f"{group}={dataset.name} never reads {group}.{name}. Leave it out, or set {choices}.")
        if dataset.source == "mixture" and name not in _READ_BY_A_MIXTURE:
            raise UserError(f"A mixture never reads {group}.{name}. Set {name} for each entry of {group}.sources.")
