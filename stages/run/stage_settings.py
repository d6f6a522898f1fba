"""Each stage's settings, as a pure function of the configuration.

A field that is not worked out here takes the value of the key of the same name, so most new keys need no line here.
"""

from dataclasses import fields, replace
from typing import Any, TypeVar

from stages.config.schema import KEYS, Config
from stages.corpus.sources import MAY_HOLD_CONVERSATIONS, OWN_DATA
from stages.messages import NoSuchRole, UserError
from stages.pipeline import chunk, detokenize, download, tokenize, tokenizer
from stages.pipeline.records import DERIVED
from stages.run.datasets import RoleData, dataset_of, samples_replies
from stages.util.keys import Kind
from stages.windows.rows import DOCUMENT_SAMPLERS, JOINED_SAMPLERS, ROW_SAMPLERS

Settings = TypeVar("Settings")
_USUAL_SEQLEN = 2048
_MAX_CONTEXT = 2**31  # a tokenizer that knows none states a larger one
_NOT_DEFINING = {name.rpartition(".")[2] for name, key in KEYS.items() if key.rules.kind is not Kind.DEFINING}


def fill(kind: type[Settings], config: Config, role: str, **worked_out: Any) -> Settings:
    """Fill in a stage's settings. A top-level key overrides the protocol's, which overrides the dataset's."""
    sections: list[Any] = [config, config.protocol] if role == "eval" else [config]
    sections.append(dataset_of(config, role))
    values = {}
    for field in fields(kind):  # type: ignore[arg-type]
        candidates = [getattr(section, field.name) for section in sections if hasattr(section, field.name)]
        if candidates:
            values[field.name] = next((value for value in candidates if value is not None), None)
    return kind(**values | worked_out)


def defining_values(all_settings: list[Any]) -> dict[str, Any]:
    """What a result's definition takes from the settings of the stages that made it: all but the ways of running."""
    values = {}
    for settings in all_settings:
        for field in fields(settings):
            if field.metadata != DERIVED and field.name not in _NOT_DEFINING:
                values[field.name] = getattr(settings, field.name)
    return values


def default_seqlen(config: Config, role: str, context: int | None) -> int:
    if config.whole_context:
        if context is None or context > _MAX_CONTEXT:
            raise UserError("whole_context=true needs the model's context, which is not stated here. Set seqlen.")
        return context
    usual = config.protocol.seqlen if role == "eval" else config.sample_seqlen
    if usual is None:
        follows_context = config.protocol.windows in ("rolling", "choices")  # as lm-evaluation-harness does
        usual = context if follows_context and context and context <= _MAX_CONTEXT else _USUAL_SEQLEN
    return usual if context is None else min(usual, context)


def for_tokenizer(config: Config, role: str) -> tokenizer.Settings:
    slow = bool(fill(tokenizer.Settings, config, role).slow_tokenizer)
    return tokenizer.Settings(
        slow, tokenizer_json=config.tokenizer_json and not slow, no_legacy=config.no_legacy and slow
    )


def for_download(config: Config, role: str, data: RoleData) -> download.Settings:
    settings = fill(download.Settings, config, role, domain=data.dataset.domain if role == "eval" else None)
    if role == "train" and data.dataset.source not in OWN_DATA and data.located.key.get("text_field") == "text":
        text = for_detokenize(config, role)
        is_drawn = text.documents == "rows" and not (text.detokenizer or text.train_rows)
        settings = replace(settings, may_stay_unparsed=is_drawn and for_tokenize(config, role).defer)
    if "hold_out" in data.located.key:
        return settings
    return replace(settings, validation_share=None, split_seed=None, split_by_content=False)


def for_detokenize(config: Config, role: str) -> detokenize.Settings:
    dataset, protocol, is_eval = dataset_of(config, role), config.protocol, role == "eval"
    if is_eval:
        needs_rows_apart = _eval_draws(config) is not None
    else:
        needs_rows_apart = dataset.sampler not in JOINED_SAMPLERS or config.chunker != "pack" or config.eos_between

    as_prompts = samples_replies(config, role)
    if as_prompts:
        documents = "rows"
    elif is_eval and protocol.documents:
        documents = protocol.documents
    elif dataset.documents:
        documents = dataset.documents
    else:
        documents = "rows" if needs_rows_apart else "joined"

    detokenizer, detokenize_by = dataset.detokenizer, dataset.detokenize_by
    if is_eval and protocol.detokenize and not detokenizer and dataset.line_format != "plain":
        detokenizer, detokenize_by = dataset.line_format, "text"
    if detokenizer and (documents, detokenize_by, dataset.line_format) == ("rows", "article", "wikitext"):
        raise UserError("dataset.detokenize_by=article joins rows, so it cannot go with dataset.documents=rows.")

    may_be_chat = dataset.source in MAY_HOLD_CONVERSATIONS
    joins_rows = documents == "joined" or (documents == "file" and dataset.line_format == "plain")
    return fill(
        detokenize.Settings,
        config,
        role,
        documents=documents,
        separator=dataset.separator if joins_rows and dataset.separator else None,
        detokenizer=detokenizer,
        detokenize_by=detokenize_by if detokenizer else None,
        eval_rows=dataset.eval_rows if is_eval else None,
        train_rows=None if is_eval else dataset.train_rows,
        drop_final_newline=is_eval and protocol.drop_final_newline,
        count_words=is_eval
        and not needs_rows_apart
        and not protocol.passage
        and protocol.windows not in ("replies", "choices"),
        find_replies=is_eval and protocol.windows == "replies" and not as_prompts,
        find_bos=may_be_chat and _bos(config, role) != "tokenizer" and not as_prompts,
        as_prompts=as_prompts,
        chat_template_kwargs=config.chat_template_kwargs if may_be_chat else None,
        as_originals=may_be_chat and config.as_originals,
    )


def for_tokenize(config: Config, role: str) -> tokenize.Settings:
    dataset = dataset_of(config, role)
    common: dict[str, Any] = {
        "sources": None,
        "add_special_tokens": _bos(config, role) == "tokenizer",
        "drops_repeats": dataset.source in OWN_DATA and not config.as_originals,
    }
    if samples_replies(config, role):
        common["passage"] = None
        return fill(
            tokenize.Settings, config, role, defer=False, specials_as_text=bool(config.specials_as_text), **common
        )
    if role == "eval":
        return fill(tokenize.Settings, config, role, defer=dataset.defer and _eval_draws(config) is not None, **common)
    is_packed = config.chunker == "pack" and not config.eos_between
    needs_text = dataset.sampler == "characters"
    if needs_text and not is_packed:
        raise UserError("dataset.sampler=characters draws from the joined text. Leave out chunker and eos_between.")
    can_defer = dataset.sampler in (*DOCUMENT_SAMPLERS, *ROW_SAMPLERS) and is_packed
    return fill(
        tokenize.Settings,
        config,
        role,
        defer=needs_text or (dataset.defer and can_defer and dataset.encoding == "tokenizer"),
        specials_as_text=bool(config.specials_as_text),
        passage=None,
        **common,
    )


def for_train_chunk(config: Config, seqlen: int) -> chunk.TrainSettings:
    if config.pad_to and config.pad_to < seqlen:
        raise UserError(f"pad_to={config.pad_to} is less than seqlen={seqlen}. Raise it, or leave it out.")
    stride = config.stride if config.protocol.stride is None else None  # a protocol that overlaps takes it for itself
    return fill(chunk.TrainSettings, config, "train", seqlen=seqlen, stride=stride, bos=_bos(config, "train"))


def for_eval_chunk(config: Config, seqlen: int) -> chunk.EvalSettings:
    dataset, protocol = config.eval_dataset, config.protocol
    if dataset.encoding != "tokenizer":
        raise NoSuchRole("Scoring needs the model's own tokenizer. Set dataset.encoding=tokenizer.")
    if protocol.stride is None:
        stride = None
    elif config.stride is None:
        stride = min(protocol.stride, max(seqlen // 2, 1))
    else:
        stride = config.stride
    return fill(
        chunk.EvalSettings,
        config,
        "eval",
        seqlen=seqlen,
        stride=stride,
        eval_draws=_eval_draws(config),
        eval_windows=None if protocol.documents else dataset.eval_windows,
    )


def _bos(config: Config, role: str) -> str:
    return config.bos or (config.protocol.bos if role == "eval" else "tokenizer")


def _eval_draws(config: Config) -> int | None:
    """How many random spans make up the evaluation text. A protocol with documents of its own takes none."""
    return None if config.protocol.documents else config.eval_dataset.eval_draws
