"""Which files of a model's folder transformers reads. Other files, such as logs and results, are no inputs."""

import os
import re
from collections.abc import Collection
from pathlib import Path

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


def main_weights_files(names: Collection[str]) -> list[str]:
    """Of the files with these names, the configs and the one that loading takes the weights from."""
    weights = [name for name in WEIGHTS_FILES if name in names]
    return [name for name in CONFIG_FILES if name in names] + weights[:1]


def weights_files(folder: Path) -> list[str]:
    return _with_named_files(folder, main_weights_files(_file_names(folder)))


def has_whole_weights(folder: Path) -> bool:
    return any((folder / name).is_file() for name in WEIGHTS_FILES)


def weights_bytes(folder: Path) -> int | None:
    names = [name for name in weights_files(folder) if name.endswith((".safetensors", ".bin"))]
    return sum((folder / name).stat().st_size for name in names) or None


def is_tokenizer_file(name: str) -> bool:
    return name in TOKENIZER_FILES or TOKENIZER_PATTERN.fullmatch(name) is not None


def tokenizer_files(folder: Path) -> list[str]:
    """These include config.json, which says which tokenizer class to use when no other file does."""
    names = _file_names(folder)
    own = [name for name in names if is_tokenizer_file(name)]
    templates = [f"{TEMPLATES}/{path.name}" for path in folder.glob(f"{TEMPLATES}/*.jinja")]
    found = _with_named_files(folder, [*own, *templates, *names & {"config.json"}])
    return [name for name in found if not name.endswith((".safetensors", ".bin"))]


def _file_names(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir() if path.is_file()}


def _with_named_files(folder: Path, start: list[str]) -> list[str]:
    """Add the files that these name, and those that they name in turn: shards, custom code and what it opens."""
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
