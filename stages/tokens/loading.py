"""Tokenizers by hub id or folder, as `AutoTokenizer` makes them."""

import json
import os
from typing import Any

from stages.messages import LoadError, UserError, warn
from stages.tokens.mistral import is_mistral_common
from stages.util.hub import cached_file, is_offline, optional_file

_RULES = ("normalizer", "pre_tokenizer", "decoder")
_UNSET = ("", "<unk>")
# transformers does without any of these if its request for the file fails.
_OPTIONAL_FILES = ["config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"]
_OPTIONAL_FILES += ["tokenizer.json", "tokenizer_config.json"]


def load_tokenizer(
    name: str | os.PathLike[str], revision: str | None = None, trust_remote_code: bool = False, **options: Any
) -> Any:
    """`options` go to `from_pretrained`."""
    name = os.fspath(name)
    try:
        tokenizer = _load(name, trust_remote_code, {"revision": revision} | options)
    except Exception as error:  # a damaged tokenizer.json raises a bare Exception
        raise LoadError(
            f"Cannot load the tokenizer of {name!r}: {error}\n"
            "Check the id or folder and the revision. A checkpoint saved without a tokenizer needs tokenizer=, "
            "and one with code of its own needs trust_remote_code=true."
        ) from error
    # With no tokenizer files, transformers makes one that holds little but its special tokens.
    if not is_mistral_common(tokenizer) and len(tokenizer) - len(tokenizer.added_tokens_decoder) < 2:
        raise UserError(f"{name!r} has no tokenizer files. Name the model that it was made from with tokenizer=.")
    return tokenizer


def _load(name: str, trust_remote_code: bool, options: dict[str, Any]) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code, **options)
    except (RecursionError, ValueError):  # from an empty string as the unknown token, or an old name of the class
        if repaired := _repaired_llama(name, options):
            return repaired
        raise
    lacks_bos_and_eos = tokenizer.bos_token in _UNSET and tokenizer.eos_token in _UNSET
    if lacks_bos_and_eos and (repaired := _repaired_llama(name, options)):
        return repaired
    return tokenizer


def _repaired_llama(name: str, options: dict[str, Any]) -> Any:
    """The first Llama conversions name no BOS or EOS, so they get <s> and </s>. Other tokenizers give None."""
    from transformers import LlamaTokenizer
    from transformers.models.auto.tokenization_auto import get_tokenizer_config

    kind = get_tokenizer_config(name, **options).get("tokenizer_class") or ""
    if not kind.lower().startswith("llamatokenizer"):
        return None
    warn_of_early_llama(name)
    repairs = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "add_bos_token": True}
    return LlamaTokenizer.from_pretrained(name, **options, **repairs)


def restore_dropped_steps(tokenizer: Any, saved: dict[str, Any]) -> None:
    """transformers 5 builds a tokenizer from its class, which may lack a step of tokenizer.json, as SmolLM2's does.

    The tokenizer then gets the file's own normalizer, pre-tokenizer and decoder. `saved` is the content of that file.
    """
    from tokenizers import Tokenizer

    if not saved or (live := getattr(tokenizer, "backend_tokenizer", None)) is None:
        return
    built = [json.loads(part.__getstate__()) for part in (live.normalizer, live.pre_tokenizer) if part is not None]
    if _steps([saved.get("normalizer"), saved.get("pre_tokenizer")]) - _steps(built):
        rules = {name: saved.get(name) for name in _RULES}
        own = Tokenizer.from_str(json.dumps(rules | {"model": {"type": "BPE", "vocab": {}, "merges": []}}))
        for name in _RULES:
            setattr(live, name, getattr(own, name))


def _steps(parts: list[Any]) -> set[str]:
    """Each step's kind and pattern. There are several ways to write SentencePiece's marks for spaces."""
    steps: set[str] = set()
    for part in filter(None, parts):
        if part["type"] == "Sequence":
            steps |= _steps(part.get("normalizers") or part.get("pretokenizers") or [])
        elif "▁" in part.values() or part.get("pattern") == {"String": " "}:
            steps.add("spaces")
        else:
            steps.add(f"{part['type']} {part.get('pattern')}")
    return steps


def warn_of_early_llama(name: str) -> None:
    warn(f"{name!r} is an early Llama conversion with no BOS or EOS of its own; using <s> and </s>.")


def fetch_optional_files(repository: str, commit: str) -> None:
    """Download a tokenizer's optional files first, so that a failed request is an error and not another tokenizer.

    The last file comes last, so a cache that has it is taken to be complete, as any is in offline mode.
    """
    if not is_offline() and not cached_file(repository, _OPTIONAL_FILES[-1], commit):
        for name in _OPTIONAL_FILES:
            optional_file(repository, name, commit)
