"""A reference as one safetensors file, which holds all that scoring a model against it needs. See docs/formats.md.

Its tensors are the files of the stages' folders, under their paths there. An array keeps its type and shape, and any
other file is a tensor of bytes. Nothing in it is code.
"""

import hashlib
import json
import math
import re
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from stages.messages import UserError
from stages.util.files import atomic_file, check_is_no_lfs_pointer

SUFFIX, FORMAT, VERSION = ".safetensors", "lmstages reference", 1
_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<i2", "BOOL": "|b1"}  # NumPy has no bfloat16
_TYPES |= {"I64": "<i8", "I32": "<i4", "U64": "<u8", "U32": "<u4", "U16": "<u2", "U8": "|u1"}
_NAME = re.compile(r"\w+(/\w+)*\.(npy|json)")  # which cannot lead out of a folder
_BLOCK, _MAX_HEADER = 1 << 24, 1 << 24  # bytes


def is_reference_file(name: Any) -> bool:
    return str(name).lower().endswith(SUFFIX)


@dataclass(frozen=True)
class ReferenceFile:
    path: Path

    def __reduce__(self) -> tuple[object, ...]:
        return ReferenceFile, (self.path,)

    @property
    def facts(self) -> dict[str, Any]:
        return self._header[0]

    def names_under(self, folder: str) -> list[str]:
        return [name for name in self._header[1] if name.startswith(f"{folder}/")]

    def array(self, name: str) -> np.ndarray:
        """The tensor, mapped from the file. It is not checked."""
        _, table, start = self._header
        dtype, shape, (first, stop) = (table[name][key] for key in ("dtype", "shape", "data_offsets"))
        if first == stop:
            return np.empty(shape, _TYPES[dtype])
        return np.memmap(self.path, _TYPES[dtype], "c", start + first, tuple(shape))

    def text(self, name: str) -> str:
        self.check(name)
        return self.array(name).tobytes().decode()

    def check(self, name: str) -> None:
        if _sha256(self.array(name)) != self.facts["sha256"][name]:
            self._refuse_as_altered(name)

    def unpack(self, folder: str, out: Path) -> None:
        """Write the files of one stage's folder."""
        for name in self.names_under(folder):
            self.check(name)
            (path := out / name.partition("/")[2]).parent.mkdir(parents=True, exist_ok=True)
            np.save(path, self.array(name)) if name.endswith(".npy") else path.write_bytes(self.array(name).tobytes())

    @cached_property
    def _header(self) -> tuple[dict[str, Any], dict[str, Any], int]:
        """The facts, each tensor's entry, and where the data starts."""
        check_is_no_lfs_pointer(self.path)
        with self.path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8).ljust(8, b"\xff"))
            text = file.read(min(length, _MAX_HEADER))
        if FORMAT.encode() not in text[:64]:
            raise UserError(
                f"{self.path} is not a file from `lmstages export reference`. For a checkpoint, name its folder."
            )
        size = self.path.stat().st_size
        if len(text) < length:
            raise UserError(f"{self.path} is truncated within its header. Download or export it again.")
        try:
            table = json.loads(text)
            metadata = table.pop("__metadata__")
            version, is_intact = (
                int(metadata["version"]),
                metadata["sha256"] == _header_digest(metadata["facts"], table),
            )
        except (ValueError, KeyError, TypeError):
            self._refuse_as_altered("its header")
        if version > VERSION:
            raise UserError(f"{self.path} is a reference file of version {version}. Upgrade lmstages to read it.")
        if not is_intact or not all(map(_NAME.fullmatch, table)):
            self._refuse_as_altered("its header")
        if size < (needed := 8 + length + max(entry["data_offsets"][1] for entry in table.values())):
            raise UserError(f"{self.path} is truncated: it has {size:,} of its {needed:,} bytes. Download it again.")
        return json.loads(metadata["facts"]), table, 8 + length

    def _refuse_as_altered(self, part: str) -> NoReturn:
        raise UserError(f"{self.path} is altered or damaged: {part} fails its checksum. Download or export it again.")


def stored_array(place: Path, name: str) -> np.ndarray | None:
    """Map an array of a reference, from the stage's folder or from an exported file."""
    if place.is_dir():
        return np.load(place / name, mmap_mode="c") if (place / name).exists() else None
    file, name = ReferenceFile(place), f"reference/data/{name}"
    return file.array(name) if name in file.names_under("reference") else None


def write_reference_file(path: Path, tensors: Mapping[str, np.ndarray | bytes], facts: dict[str, Any]) -> None:
    """The arrays may be mapped from files, and are copied a block at a time."""
    arrays = {name: np.frombuffer(one, np.uint8) if isinstance(one, bytes) else one for name, one in tensors.items()}
    names, type_of = sorted(arrays, key=lambda name: (-arrays[name].itemsize, name)), {v: k for k, v in _TYPES.items()}
    table, position = {}, 0
    for name in names:  # the widest types come first, so that each tensor is aligned
        array, first, position = arrays[name], position, position + arrays[name].nbytes
        table[name] = {"dtype": type_of[array.dtype.str], "shape": list(array.shape), "data_offsets": [first, position]}
    text = json.dumps(facts | {"sha256": {name: _sha256(arrays[name]) for name in names}}, sort_keys=True)
    metadata = {"format": FORMAT, "version": str(VERSION), "sha256": _header_digest(text, table), "facts": text}
    header = json.dumps({"__metadata__": metadata} | table).encode()
    header = header.ljust(math.ceil(len(header) / 8) * 8)
    with atomic_file(path) as file:
        file.write(struct.pack("<Q", len(header)) + header)
        for name in names:
            file.writelines(_blocks(arrays[name]))


def _blocks(array: np.ndarray) -> Iterator[bytes]:
    """The array's bytes. A file is read past its memory map, which keeps the process small."""
    if not isinstance(array, np.memmap) or not array.flags.c_contiguous:
        yield array.tobytes()
        return
    with open(str(array.filename), "rb") as file:
        file.seek(array.offset)
        yield from (file.read(min(_BLOCK, array.nbytes - done)) for done in range(0, array.nbytes, _BLOCK))


def _sha256(array: np.ndarray) -> str:
    digest = hashlib.sha256()
    for block in _blocks(array):
        digest.update(block)
    return digest.hexdigest()


def _header_digest(facts: str, table: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps([facts, table], sort_keys=True).encode()).hexdigest()
