"""Tokenizers by hub id or folder, as `AutoTokenizer` makes them."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from stages.messages import UserError, warn
from stages.tokens.frozen import Frozen, freeze
from stages.tokens.mistral import is_mistral_common

_UNSET = ("", "<unk>")
_WITHOUT_TORCH = """
import gc, importlib.util, json, os, pathlib, sys
gc.disable()
folder, name, revision, *sys.path = sys.argv[1:]
sys.modules.update(dict.fromkeys(["torch", "torchvision", "trio"]))
if not importlib.util.find_spec("mistral_common"):  # which needs PIL
    sys.modules["PIL"] = None
from stages.tokens import frozen, loading
frozen.freeze(loading.load_tokenizer(name, revision or None)).save(pathlib.Path(folder))
sys.stderr.flush()
os._exit(0)
"""


def load_tokenizer(
    name: str | os.PathLike[str], revision: str | None = None, trust_remote_code: bool = False, **options: Any
) -> Any:
    """`options` go to `from_pretrained`."""
    name = os.fspath(name)
    try:
        tokenizer = _load(name, trust_remote_code, {"revision": revision} | options)
    except Exception as error:  # a damaged tokenizer.json raises a bare Exception
        raise UserError(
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


def warn_of_early_llama(name: str) -> None:
    warn(f"{name!r} is an early Llama conversion with no BOS or EOS of its own; using <s> and </s>.")


def freeze_named(name: str | os.PathLike[str], revision: str | None = None, trust_remote_code: bool = False) -> Frozen:
    """`freeze(load_tokenizer(...))`, without importing torch unless that has been imported already.

    transformers imports torch if it can, which doubles the wait. Hiding torch would disable it for the whole process,
    so that is done in a child process. If the child fails, the same two functions run here and raise the error.
    """
    if "torch" not in sys.modules and not trust_remote_code:
        with tempfile.TemporaryDirectory() as folder:
            child = subprocess.run(
                [sys.executable, "-c", _WITHOUT_TORCH, folder, name, revision or "", *sys.path],
                env=os.environ | {"TRANSFORMERS_NO_ADVISORY_WARNINGS": "1"},
                capture_output=True,
                text=True,
            )
            if child.returncode == 0:
                sys.stderr.write(child.stderr)
                return Frozen.open(Path(folder)).in_memory()
    return freeze(load_tokenizer(name, revision, trust_remote_code))
