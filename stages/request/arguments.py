"""Makes a request of Python arguments, which may be tokenizers and texts in the caller's memory."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from stages.config.objects import Objects
from stages.config.overrides import from_python
from stages.files import folder_until_exit
from stages.libraries import has_slow_tokenizers
from stages.messages import UserError
from stages.request.request import Request
from stages.request.rows_in_memory import is_dataset_dict, write_in_memory
from stages.store.home import Home
from stages.tokens.tokenizer import PythonTokenizer, as_tokenizer


def request_from(settings: Mapping[str, Any]) -> Request:
    """In-memory text and Python-only tokenizers have no lasting cache key, so they use a temporary cache."""
    call = as_python_call("build", settings, "'evaluate'")
    settings, objects, private_cache = dict(settings), Objects(), None
    for key in ("model", "tokenizer"):
        if not is_name(settings.get(key)):
            tokenizer = settings.pop(key)
            _check_is_tokenizer(tokenizer)
            objects = Objects(
                as_tokenizer(tokenizer),
                tokenizer_context=getattr(tokenizer, "model_max_length", None),
                tokenizer_name=os.fspath(getattr(tokenizer, "name_or_path", "")),
                tokenizer_is_slow=not getattr(tokenizer, "is_fast", True) and has_slow_tokenizers(),
            )
            if isinstance(objects.tokenizer, PythonTokenizer):
                private_cache = folder_until_exit().path
    for key in ("dataset", "eval_dataset"):
        if is_in_memory(settings.get(key)):
            private_cache, objects = folder_until_exit().path, replace(objects, has_text=True)
            settings |= {f"{key}.path": write_in_memory(settings[key], private_cache), key: "files"}
        elif isinstance(settings.get(key), os.PathLike):
            settings |= {f"{key}.path": settings[key], key: "files"}
    if objects.tokenizer or private_cache:
        objects = replace(objects, call=call)
    return Request(Home.find(), from_python(settings), objects=objects, private_cache=private_cache)


def as_python_call(function: str, settings: Mapping[str, Any], *positional: str) -> str:
    """A call as text, for a result that no command could repeat. An object is shown as a variable."""
    words = list(positional)
    for key, value in settings.items():
        if key in ("dataset", "eval_dataset"):
            is_object = is_in_memory(value)
        else:
            is_object = key in ("model", "tokenizer", "reference") and not is_name(value)
        text = key if is_object else repr(os.fspath(value) if isinstance(value, os.PathLike) else value)
        if value is not None:
            words.append(f"{key}={text}" if key.isidentifier() else f"**{{{key!r}: {text}}}")
    return f"stages.{function}({', '.join(words)})"


def is_name(value: Any) -> bool:
    return value is None or isinstance(value, str | os.PathLike)


def is_in_memory(dataset: Any) -> bool:
    are_settings = isinstance(dataset, Mapping) and not is_dataset_dict(dataset) and "input_ids" not in dataset
    return not is_name(dataset) and not are_settings


def _check_is_tokenizer(tokenizer: Any) -> None:
    if not callable(tokenizer) or hasattr(tokenizer, "state_dict"):
        raise UserError(
            f"Expected a hub id, a folder or a transformers tokenizer, not a {type(tokenizer).__name__}. "
            "A model in memory is scored with stages.perplexity(model, tokenizer)."
        )


def request_for_role(dataset: Any, tokenizer: Any, role: str, settings: dict[str, Any]) -> Request:
    given = {"dataset": dataset, "role": role}
    if tokenizer is not None:
        given["model"] = tokenizer
    return request_from(given | settings)
