"""A model's folder: which files transformers reads, and what those files say before any weight is loaded.

Other files, such as logs and results, are no inputs.
"""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from stages.messages import UserError
from stages.models.context import context_of, text_setting, token_config
from stages.util.files import read_json

TOKENIZER_CONFIG = "tokenizer_config.json"
ADAPTER_CONFIG = "adapter_config.json"
CONFIG_FILES = (
    "config.json",
    ADAPTER_CONFIG,
    "adapter_model.safetensors",
    "adapter_model.bin",
    "quantize_config.json",
    "quantization_config.json",
    "quant_config.json",
    "hf_quant_config.json",
)
# transformers loads the first of these that exists. An index names its shards.
WEIGHTS_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
TOKENIZER_FILES = (
    "added_tokens.json",
    "bpe.codes",
    "byte_maps.json",
    "chat_template.jinja",
    "chat_template.json",
    "dict.txt",
    "emoji.json",
    "entity_vocab.json",
    "merges.txt",
    "normalizer.json",
    "prophetnet.tokenizer",
    "special_tokens_map.json",
    "target_vocab.json",
    "tekken.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab-src.json",
    "vocab-tgt.json",
    "vocab.json",
    "vocab.txt",
    "word_pronunciation.json",
    "word_shape.json",
)
TOKENIZER_PATTERN = re.compile(r".*\.(model|spm|tiktoken)|tokenizer\.model\..*")
TEMPLATES = "additional_chat_templates"

_NAMES_OTHER_FILES = ("config.json", ".index.json", ".py")
_FILE_NAME = re.compile(r"""["']([\w\-./ ]+\.\w+)["']""")
_IMPORTED_MODULE = re.compile(r"^\s*(?:from|import)\s+\.\s*(?:import\s+)?(\w+)", re.MULTILINE)
# Masks and tables that older versions saved, and that a model now computes.
NOT_A_WEIGHT = re.compile(
    r"(^|\.)(inv_freq|cos_cached|sin_cached|position_ids|causal_mask|masked_bias|_extra_state|_float_tensor"
    r"|(attn|attention)\.bias)$"
)
_FLOAT_WIDTHS = {"F16": 2, "BF16": 2, "F32": 4, "F64": 8}
_MAX_HEADER = 10**8  # bytes, as the safetensors format allows


def main_weights_files(names: Collection[str]) -> list[str]:
    """Pick the configs, and the weights file or index that transformers would load, from these file names."""
    weights = [name for name in WEIGHTS_FILES if name in names]
    return [name for name in CONFIG_FILES if name in names] + weights[:1]


def weights_files(folder: Path) -> list[str]:
    return _with_named_files(folder, main_weights_files(_file_names(folder)))


def has_whole_weights(folder: Path) -> bool:
    return any((folder / name).is_file() for name in WEIGHTS_FILES)


def two_forms(path_of: Callable[[str], Path | None], has: Callable[[str], bool]) -> list[str] | None:
    """A file of whole weights and an index of shards, if both are there. transformers would ignore the shards."""
    for whole, index in zip(WEIGHTS_FILES[::2], WEIGHTS_FILES[1::2], strict=True):
        if has(whole):
            path = path_of(index)
            shards = set(read_config(path).get("weight_map", {}).values()) if path else set()
            return [whole, index] if any(map(has, sorted(shards - {whole})[:1])) else None
        if has(index):
            break
    return None


def two_forms_in(folder: Path) -> list[str] | None:
    return two_forms(lambda name: _existing(folder / name), lambda name: (folder / name).is_file())


def check_one_form_of_weights(name: str, forms: list[str] | None) -> None:
    if forms:
        raise UserError(
            f"{name} holds weights twice: in {forms[0]}, and in the shards that {forms[1]} lists. transformers would "
            "load the first, though one of them is probably left from an earlier save. Delete the old one."
        )


def describe_folder(folder: Path) -> dict[str, Any]:
    config, adapter = _existing(folder / "config.json"), _existing(folder / ADAPTER_CONFIG)
    return describe(config, adapter, lambda name: (folder / name).exists())


def describe(config_file: Path | None, adapter_file: Path | None, has: Callable[[str], bool]) -> dict[str, Any]:
    """What a request needs to know of a model, as JSON. `has` says whether the model has a file of some name."""
    config = read_config(config_file) if config_file else {}
    dtypes = [config.get(key) or text_setting(config, key) for key in ("dtype", "torch_dtype")]
    quantization = config.get("quantization_config") or text_setting(config, "quantization_config") or None
    found = {
        "context": _context(config),
        "dtype": next(filter(None, dtypes), None),
        "quantizer": quantization and str(quantization.get("quant_method") or "an unnamed method"),
        "tokens": token_config(config),
        "is_packed_by_mlx": "bits" in (config.get("quantization") or {}) and "quant_method" not in (quantization or {}),
    }
    if adapter_file:
        adapter = read_config(adapter_file)
        found["adapter"] = {
            "base": adapter.get("base_model_name_or_path"),
            "revision": adapter.get("revision"),
            "is_for_mlx": "peft_type" not in adapter and bool({"lora_parameters", "fine_tune_type"} & adapter.keys()),
            "virtual_tokens": adapter.get("num_virtual_tokens") or 0,
            "has_tokenizer": has(TOKENIZER_CONFIG) or has("tokenizer.json"),
        }
    return found


def _context(config: dict[str, Any]) -> int | None:
    """The context that config.json states, or else the default of the model's config class."""
    if (tokens := context_of(config).tokens) or "model_type" not in config:
        return tokens
    with suppress(Exception):  # a config that transformers refuses is explained when the model is loaded
        from transformers import AutoConfig

        return context_of(AutoConfig.for_model(**config)).tokens
    return None


def read_config(path: Path) -> dict[str, Any]:
    try:
        return dict(read_json(path))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None


def _existing(path: Path) -> Path | None:
    return path if path.is_file() else None


def is_tokenizer_file(name: str) -> bool:
    return name in TOKENIZER_FILES or TOKENIZER_PATTERN.fullmatch(name) is not None


def tokenizer_files(folder: Path) -> list[str]:
    """The names of the tokenizer's files, with config.json, which may choose the tokenizer's class."""
    names = _file_names(folder)
    own = [name for name in names if is_tokenizer_file(name)]
    templates = [f"{TEMPLATES}/{path.name}" for path in folder.glob(f"{TEMPLATES}/*.jinja")]
    found = _with_named_files(folder, [*own, *templates, *names & {"config.json"}])
    return [name for name in found if not name.endswith((".safetensors", ".bin"))]


def _file_names(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir() if path.is_file()}


def _with_named_files(folder: Path, start: list[str]) -> list[str]:
    """Add every file that the given files refer to, recursively: shards, custom code and the files that code opens."""
    names, found, pending = _file_names(folder), set(start), list(start)
    while pending:
        name = pending.pop()
        if not name.endswith(_NAMES_OTHER_FILES):
            continue
        text = (folder / name).read_text("utf-8", errors="replace")
        quoted = {other for other in _FILE_NAME.findall(text) if not other.startswith("/")}
        # A config's auto_map names custom code as "module.Class".
        modules = {other.partition(".")[0] for other in quoted} if name.endswith("config.json") else set()
        modules |= set(_IMPORTED_MODULE.findall(text))
        for other in (quoted | {f"{module}.py" for module in modules}) - found:
            if other in names or ("/" in other and os.path.isfile(folder / other)):
                found.add(other)
                pending.append(other)
    return sorted(found)


class StoredTensor(NamedTuple):
    bytes: int
    float_width: int | None  # the bytes of one value, if the values are floats of 16 bits or more
    path: Path
    # The rest is known only of a safetensors file.
    dtype: str = ""
    shape: tuple[int, ...] = ()
    offset: int = 0  # from the start of the file


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    """The weights, by name. A file that cannot be read gives none, since loading is what reports it."""
    found: dict[str, StoredTensor] = {}
    for name in weights_files(folder):
        if name.endswith((".safetensors", ".bin")):
            with suppress(Exception):
                found |= _tensors_in(folder / name, (folder / name).stat().st_ctime_ns)
    return {name: tensor for name, tensor in found.items() if not NOT_A_WEIGHT.search(name)}


def float_width(tensors: dict[str, StoredTensor]) -> int | None:
    """The bytes of one value in the floating-point type that most of the weights have."""
    values: Counter[int] = Counter()
    for tensor in tensors.values():
        if tensor.float_width:
            values[tensor.float_width] += tensor.bytes // tensor.float_width
    return max(values, key=values.__getitem__, default=None)


@lru_cache(maxsize=1024)
def _tensors_in(path: Path, changed_at: int) -> dict[str, StoredTensor]:
    if path.suffix == ".bin":
        import torch

        return {
            name: StoredTensor(one.nbytes, one.itemsize if one.is_floating_point() and one.itemsize > 1 else None, path)
            for name, one in torch.load(path, map_location="meta", weights_only=True).items()
        }
    header, data_start = _safetensors_header(path)
    header.pop("__metadata__", None)
    found = {}
    for name, entry in header.items():
        (start, stop), dtype = entry["data_offsets"], entry["dtype"]
        shape = tuple(entry["shape"])
        found[name] = StoredTensor(stop - start, _FLOAT_WIDTHS.get(dtype), path, dtype, shape, data_start + start)
    return found


def is_saved_by_mlx(folder: Path) -> bool:
    with suppress(StopIteration, ValueError, KeyError, TypeError):
        return _safetensors_header(next(folder.glob("model*.safetensors")))[0]["__metadata__"]["format"] == "mlx"
    return False


def _safetensors_header(path: Path) -> tuple[dict[str, Any], int]:
    """The header, and where the data starts."""
    with path.open("rb") as file:
        return json.loads(file.read(min(int.from_bytes(file.read(8), "little"), _MAX_HEADER))), file.tell()
