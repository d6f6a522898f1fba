"""The header of a GGUF file, and the parts of a split one.

The `gguf` package's reader takes seconds over a vocabulary, and every request needs the header, so it is read here.
"""

import math
import mmap
import re
import shutil
import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stages.messages import UserError, printable, say

MAGIC = b"GGUF"
PART_NAME = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_NORMAL_TOKEN = 1
_HEADER_START = 2**16  # bytes
_UNPACKED_ROWS = 256  # at a time, since `dequantize` holds two copies of its output
_ROPE_TABLES = ("rope_freqs", "rope_factors")  # a checkpoint has these in its config, so they are no weights


class TensorEntry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    kind: int
    offset: int  # from the start of the file's data

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def type_name(self) -> str:
        from gguf import GGMLQuantizationType

        return next((one.name for one in GGMLQuantizationType if one == self.kind), f"type {self.kind}")

    @property
    def size(self) -> int:
        """The tensor's size in bytes. A type that is newer than the `gguf` package counts as one byte."""
        from gguf import GGML_QUANT_SIZES

        block, block_bytes = GGML_QUANT_SIZES.get(self.kind, (self.elements or 1, 1))  # type: ignore[call-overload]
        return self.elements // block * block_bytes


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: list[TensorEntry]
    metadata_end: int
    data_start: int


@dataclass(frozen=True)
class Gguf:
    """A model in one file, or in the parts that `llama-gguf-split` writes."""

    paths: tuple[Path, ...]

    @classmethod
    def at(cls, path: Path) -> "Gguf":
        """Open a GGUF file, given the file or any of its parts."""
        paths = tuple(path.with_name(name) for name in part_names(path.name))
        if missing := [part.name for part in paths if not part.is_file()]:
            raise UserError(f"{path} is one of {len(paths)} parts, but {missing[0]} is not beside it. Fetch them all.")
        return cls(paths)

    def __reduce__(self) -> tuple[object, ...]:
        return Gguf, (self.paths,)

    @cached_property
    def headers(self) -> list[Header]:
        headers = [_read_header(path) for path in self.paths]
        if (count := headers[0].metadata.get("split.count") or 1) != len(headers):
            raise UserError(
                f"{self.paths[0]} says that it is one of {count} parts. Keep them in one folder, under the names "
                f"that they were given, which end like -00001-of-{count:05}.gguf."
            )
        return headers

    @property
    def metadata(self) -> dict[str, Any]:
        return self.headers[0].metadata

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))

    @property
    def tensors(self) -> list[TensorEntry]:
        return [tensor for header in self.headers for tensor in header.tensors]

    @property
    def parameters(self) -> int:
        return sum(tensor.elements for tensor in self.tensors if not tensor.name.startswith(_ROPE_TABLES))

    @property
    def weight_bytes(self) -> int:
        """The size of the tensors, without the header, which holds the tokenizer."""
        from gguf import GGML_QUANT_SIZES

        if all(tensor.kind in GGML_QUANT_SIZES for tensor in self.tensors):
            return sum(tensor.size for tensor in self.tensors if not tensor.name.startswith(_ROPE_TABLES))
        parts = zip(self.paths, self.headers, strict=True)
        return sum(max(path.stat().st_size - header.data_start, 0) for path, header in parts)

    def setting(self, key: str) -> Any:
        return self.metadata.get(f"{self.architecture}.{key}")

    def config(self) -> dict[str, Any]:
        """The model's sizes, under the keys of a config.json."""
        scaling = {"type": self.setting("rope.scaling.type"), "factor": self.setting("rope.scaling.factor")}
        scaling["original_max_position_embeddings"] = self.setting("rope.scaling.original_context_length")
        return {
            "max_position_embeddings": self.setting("context_length"),
            "hidden_size": self.setting("embedding_length"),
            "num_hidden_layers": self.setting("block_count"),
            "vocab_size": len(self.metadata.get("tokenizer.ggml.tokens", [])),
            "rope_scaling": scaling,
        }

    def vocabulary(self) -> dict[int, str]:
        """The ordinary tokens by id. Converters rename and pad the others."""
        tokens = self.metadata.get("tokenizer.ggml.tokens", [])
        kinds = self.metadata.get("tokenizer.ggml.token_type") or [_NORMAL_TOKEN] * len(tokens)
        pairs = zip(tokens, kinds, strict=False)
        return {index: token for index, (token, kind) in enumerate(pairs) if kind == _NORMAL_TOKEN}

    def values(self, name: str, *, first_row_only: bool = False) -> np.ndarray | None:
        """The tensor of this name in float32, if there is one."""
        from gguf import GGMLQuantizationType, dequantize

        for path, header in zip(self.paths, self.headers, strict=True):
            for tensor in (tensor for tensor in header.tensors if tensor.name == name):
                tensor = tensor._replace(shape=tensor.shape[:1]) if first_row_only else tensor
                rows = np.empty((tensor.elements // tensor.shape[0], tensor.shape[0]), np.float32)
                packed = np.fromfile(path, np.uint8, tensor.size, offset=header.data_start + tensor.offset)
                try:
                    packed = packed.reshape(len(rows), -1)
                    for first in range(0, len(rows), _UNPACKED_ROWS):
                        block = slice(first, first + _UNPACKED_ROWS)
                        rows[block] = dequantize(packed[block], GGMLQuantizationType(tensor.kind))
                    return rows.reshape(tensor.shape[::-1])
                except (ValueError, NotImplementedError):
                    raise UserError(f"The `gguf` package cannot unpack {name} of {path}. Upgrade it.") from None
        return None

    @property
    def holds_a_model(self) -> bool:
        """False for a projector, an imatrix, an adapter or a vocabulary."""
        is_model = self.metadata.get("general.type", "model") == "model"
        return is_model and self.architecture != "clip" and bool(self.tensors)

    def check_is_causal_model(self) -> None:
        if not self.holds_a_model:
            raise UserError(f"{self.paths[0]} holds no language model's weights. Name the model's own GGUF file.")
        if self.setting("attention.causal") is False or any(one.name.startswith("enc.") for one in self.tensors):
            raise UserError(f"{self.paths[0]} is not a causal language model, but one of the kind {self.architecture}.")

    def join(self, target: Path) -> None:
        """Write the parts as one file."""
        alignment, entries, shift = _alignment(self.metadata), [], 0
        for path, header in zip(self.paths, self.headers, strict=True):
            for name, shape, kind, offset in header.tensors:
                layout = f"<Q{len(name.encode())}sI{len(shape)}QIQ"
                entries.append(
                    struct.pack(layout, len(name.encode()), name.encode(), len(shape), *shape, kind, offset + shift)
                )
            shift += _aligned(max(path.stat().st_size - header.data_start, 0), alignment)
        with self.paths[0].open("rb") as first:
            start = first.read(self.headers[0].metadata_end)
        with target.open("wb") as joined:
            joined.write(start[:8] + struct.pack("<Q", len(entries)) + start[16:] + b"".join(entries))
            for path, header in zip(self.paths, self.headers, strict=True):
                joined.seek(_aligned(joined.tell(), alignment))
                with path.open("rb") as part:
                    part.seek(header.data_start)
                    shutil.copyfileobj(part, joined)


def part_names(name: str) -> list[str]:
    """The names of all the parts of a split GGUF file, given any part. An unsplit file gives its own name."""
    match = PART_NAME.fullmatch(name)
    if match is None or int(match["count"]) == 0:
        return [name]
    return [f"{match['stem']}-{number:05}-of-{match['count']}.gguf" for number in range(1, int(match["count"]) + 1)]


def models_among(names: list[str]) -> list[str]:
    """What `*.gguf` means: the first part of each split file, and no file that only goes with a model."""
    kept = []
    for name in dict.fromkeys(map(_first_part, names)):
        if len(names) > 1 and _holds_no_model(Path(name)):
            say(f"{printable(name)} is passed over: it holds no language model's weights.")
        else:
            kept.append(name)
    return kept or names


def _first_part(name: str) -> str:
    is_part = PART_NAME.fullmatch(name) and Path(name).is_file()
    return part_names(name)[0] if is_part else name


def _holds_no_model(path: Path) -> bool:
    with suppress(OSError, UserError), path.open("rb") as file:
        start = file.read(_HEADER_START)  # a header with a tokenizer is a model's, and is slow to read
        return start.startswith(MAGIC) and b"tokenizer.ggml." not in start and not Gguf.at(path).holds_a_model
    return False


def is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def _read_header(path: Path) -> Header:
    if not is_gguf(path):
        raise UserError(f"{path} is not a GGUF file. It may be a Git LFS pointer or an error page: download it again.")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        try:
            header = _Reader(content).header(path)
        except (struct.error, KeyError, OverflowError, RecursionError):
            raise UserError(f"{path} is truncated or damaged within its header. Download or write it again.") from None
        size = len(content)
    needed = max((header.data_start + tensor.offset + tensor.size for tensor in header.tensors), default=0)
    if size < needed:
        raise UserError(f"{path} is truncated: it has {size:,} of its {needed:,} bytes. Download or write it again.")
    return header


class _Reader:
    def __init__(self, content: mmap.mmap) -> None:
        self._content, self._position = content, len(MAGIC)

    def header(self, path: Path) -> Header:
        (version,) = self._numbers("I")
        if version not in (2, 3):
            raise UserError(f"{path} is not a little-endian GGUF file of version 2 or 3. Convert the model again.")
        tensor_count, entry_count = self._numbers("QQ")
        metadata = {self._string(): self._value(*self._numbers("I")) for _ in range(entry_count)}
        metadata_end, tensors = self._position, []
        for _ in range(tensor_count):
            name, (dimensions,) = self._string(), self._numbers("I")
            tensors.append(TensorEntry(name, self._numbers(f"{dimensions}Q"), *self._numbers("IQ")))
        return Header(metadata, tensors, metadata_end, _aligned(self._position, _alignment(metadata)))

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            return self._numbers(_NUMBERS[kind])[0]
        kind, count = self._numbers("IQ")
        if kind in _NUMBERS:
            return list(self._numbers(f"{count}{_NUMBERS[kind]}"))
        return [self._value(kind) for _ in range(count)]

    def _string(self) -> str:
        (length,) = struct.unpack_from("<Q", self._content, self._position)
        self._position += 8 + length
        if self._position > len(self._content):
            raise struct.error("a string runs past the end")
        return self._content[self._position - length : self._position].decode(errors="replace")

    def _numbers(self, layout: str) -> tuple[Any, ...]:
        numbers = struct.unpack_from(f"<{layout}", self._content, self._position)
        self._position += struct.calcsize(f"<{layout}")
        return numbers


def _alignment(metadata: dict[str, Any]) -> int:
    return metadata.get("general.alignment") or 32


def _aligned(position: int, alignment: int) -> int:
    return position + -position % alignment


def gguf_names(file: Gguf) -> Callable[[str], str]:
    """A function from a weight's name in transformers to its name in this file, which is empty if it has none."""
    import gguf

    architectures = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}
    if file.architecture not in architectures:
        raise UserError(f"The `gguf` package does not know the architecture {file.architecture!r}. Upgrade it.")
    names = gguf.get_tensor_name_map(architectures[file.architecture], file.setting("block_count"))
    return lambda name: names.get_name(name, (".weight", ".bias")) or ""
