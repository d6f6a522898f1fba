"""Makes a request of Python arguments. A dataset in memory is written as the files that `dataset=files` reads."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from stages.config.overrides import from_python
from stages.corpus.readers.layouts import IDS, LOSS_MASKS
from stages.messages import UserError
from stages.planning.given import Objects
from stages.run.request import Request
from stages.store.home import Home
from stages.tokens.tokenizer import PythonTokenizer, as_tokenizer
from stages.util.files import digest_of, folder_until_exit, write_atomically
from stages.util.libraries import has_slow_tokenizers

_ID_FIELDS = (IDS, "attention_mask", *LOSS_MASKS)


def request_from(settings: Mapping[str, Any]) -> Request:
    """In-memory text and Python-only tokenizers have no lasting cache key, so they use a temporary cache."""
    call = as_python_call("build", settings, "'evaluate'")
    settings, objects, private_cache = dict(settings), Objects(), None
    for key in ("model", "tokenizer"):
        if not is_name(settings.get(key)):
            tokenizer = settings.pop(key)
            if type(tokenizer).__module__.startswith("mlx_lm."):  # a wrapper around one of transformers'
                tokenizer = tokenizer._tokenizer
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
            "A model in memory is the first argument, as in stages.perplexity(model, tokenizer, reference=original)."
        )


def request_for_role(dataset: Any, tokenizer: Any, role: str, settings: dict[str, Any]) -> Request:
    given = {"dataset": dataset, "role": role}
    if tokenizer is not None:
        given["model"] = tokenizer
    return request_from(given | settings)


def is_dataset_dict(dataset: Any) -> bool:
    return type(dataset).__name__ == "DatasetDict"


def write_in_memory(dataset: Any, root: Path) -> Path:
    if is_dataset_dict(dataset):
        files = {f"{split}/{name}": data for split, rows in dataset.items() for name, data in [_as_file(rows)]}
        files["dataset_dict.json"] = b"{}"
    else:
        files = dict([_as_file(dataset)])
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    folder = root / "rows" / digest_of(digests) / "memory"
    for name, content in files.items():
        if not (folder / name).exists():
            write_atomically(folder / name, content)
    return folder if len(files) > 1 else folder / next(iter(files))


def _as_file(rows: Any) -> tuple[str, bytes]:
    package, kind = type(rows).__module__.partition(".")[0], type(rows).__name__
    if (package, kind) == ("pandas", "DataFrame"):
        return "memory.jsonl", rows.to_json(orient="records", lines=True, default_handler=str).encode()
    if (package, kind) == ("polars", "DataFrame"):
        return _as_file(rows.to_arrow())
    if package == "datasets" and hasattr(rows, "num_rows"):
        return _as_file(rows.with_format("arrow")[:])  # in the order of any shuffle or selection
    if package == "pyarrow" and hasattr(rows, "schema"):
        return "memory.arrow", _as_arrow_stream(rows)
    if isinstance(rows, Mapping) or hasattr(rows, "input_ids"):
        rows = _encoded_rows(rows if isinstance(rows, Mapping) else vars(rows))
    elif _is_one_row_of_ids(rows):
        rows = [rows]
    if not isinstance(rows, Iterable):
        raise UserError(f"A dataset is a name, a mapping of its settings, a table or a list of rows, not {rows!r}.")
    try:
        return "memory.jsonl", "".join(json.dumps(_as_record(row), default=_as_list) + "\n" for row in rows).encode()
    except TypeError as error:
        raise UserError(f"A dataset in memory must hold text: {error}.") from None


def _as_arrow_stream(table: Any) -> bytes:
    import pyarrow as pa

    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write(table)
    return sink.getvalue().to_pybytes()


def _encoded_rows(encoding: Mapping[str, Any]) -> list[Any]:
    """What a tokenizer returns, for one text or for several."""
    columns = {name: encoding[name] for name in _ID_FIELDS if name in encoding}
    if _is_one_row_of_ids(encoding["input_ids"]):
        return [columns]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _is_one_row_of_ids(rows: Any) -> bool:
    is_sequence = isinstance(rows, list) or (hasattr(rows, "tolist") and not hasattr(rows, "iloc"))
    return is_sequence and len(rows) > 0 and isinstance(_listed(rows[:1])[0], int)


def _listed(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _unbatched(ids: Any) -> Any:
    """The old loaders give each sample as a batch of one."""
    return ids[0] if getattr(ids, "ndim", None) == 2 and len(ids) == 1 else ids


def _as_record(row: Any) -> Any:
    if isinstance(row, Mapping):
        return {name: _unbatched(value) if name in _ID_FIELDS else value for name, value in row.items()}
    if isinstance(row, tuple) and len(row) == 2 and hasattr(row[0], "ndim"):  # a loader's ids and their targets
        row = row[0]
    row = _listed(_unbatched(row))
    if isinstance(row, list):
        return {"input_ids" if row and isinstance(row[0], int) else "messages": row}
    return {"text": row}


def _as_list(value: Any) -> Any:
    """An array or a tensor."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"a {type(value).__name__} is none")
    return value.tolist()
