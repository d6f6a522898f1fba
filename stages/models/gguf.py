"""A GGUF model: a local file, or the file of one quantization type in a repository of the hub."""

import re
from abc import abstractmethod
from functools import cached_property
from pathlib import Path, PurePosixPath

from stages.external import External, Pins
from stages.files import digest_of
from stages.gguf_file import Gguf, part_names
from stages.libraries import default_engine
from stages.messages import UserError
from stages.models import hub
from stages.models.source import WEIGHTS_HASH, Loading, ModelSource, hash_weights
from stages.scoring.context import context_of
from stages.scoring.engine import Engine
from stages.scoring.unpacked import Unpacked

_NOT_THE_MODEL = re.compile("mmproj|imatrix", re.IGNORECASE)


class GgufModel(ModelSource):
    @property
    @abstractmethod
    def file(self) -> Gguf: ...

    @property
    def context(self) -> int | None:
        return context_of(self.file.config()).tokens

    def tokenizer_key(self) -> dict[str, str]:
        """The same for all the quantization types of one model."""
        entries = {key: value for key, value in self.file.metadata.items() if key.startswith("tokenizer.")}
        return {"gguf": digest_of([self.file.architecture, entries])}

    def engine_name(self, chosen: str | None) -> str:
        return chosen or default_engine()

    def open(self, loading: Loading) -> Engine:
        self.file.check_is_causal_model()
        content = self.weights().key
        if loading.engine == "transformers":
            return Unpacked(self.name, dtype=loading.dtype, device=loading.device, content=content, file=self.file)
        from stages.scoring.llama import LlamaCpp

        return LlamaCpp(self.file, loading.device, content)

    def stored_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.file.paths)

    def parameters(self) -> int:
        return self.file.parameters

    def fetch(self) -> None:
        self.file.check_is_causal_model()


class LocalGguf(GgufModel):
    def __init__(self, path: Path, pins: Pins) -> None:
        self.name, self.label, self._pins = str(path), path.name, pins
        self._file = Gguf.at(path)
        pins.watch(self._file.paths)

    @property
    def file(self) -> Gguf:
        return self._file

    def weights(self) -> External:
        hashes = hash_weights(self.local_files(), self._pins)
        return External(self, {"gguf": list(hashes.values())}, hashes, WEIGHTS_HASH)

    def local_files(self) -> list[Path]:
        self.file.check_is_causal_model()  # before a large file is hashed
        return list(self.file.paths)


class HubGguf(GgufModel):
    """Its files are downloaded when they are first read."""

    def __init__(self, name: str, commit: str, files: list[str]) -> None:
        self.name = self.label = name
        self.commit, self._repository, self._files = commit, name.partition(":")[0], files

    @cached_property
    def file(self) -> Gguf:
        return Gguf(tuple(hub.download(self._repository, name, str(self.commit)) for name in self._files))

    def weights(self) -> External:
        return External(self, {"id": self._repository, "commit": self.commit, "gguf": self._files})


def files_of_type(repository: str, tag: str, names: list[str]) -> list[str]:
    """The parts of the one file that `tag` names: by its quantization type, in any case, or by its own name."""
    models = [name for name in names if name.endswith(".gguf") and not _NOT_THE_MODEL.search(name)]
    firsts = sorted({part_names(name)[0] for name in models})
    # The type stands between dots or dashes, so that F16 is not found in BF16, nor Q4_K in Q4_K_M.
    pattern = re.compile(rf"(^|[^a-z0-9]){re.escape(tag)}(?=[.-]|$)", re.IGNORECASE)
    found = [tag] if tag in firsts else [name for name in firsts if pattern.search(PurePosixPath(name).name)]
    if len(found) != 1:
        problem = f"has {len(found)} GGUF files of the type {tag}" if found else f"has no GGUF file of the type {tag}"
        choices = ", ".join(found or firsts)
        advice = f" After the colon, give the type or the whole name of one of: {choices}." if choices else ""
        raise UserError(f"{repository} {problem}.{advice}")
    return part_names(found[0])
