"""A GGUF model: a local file, or the file of one quantization type in a repository of the hub."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

from stages.external import External, Pins
from stages.files import digest_of
from stages.gguf_file import Gguf, part_names
from stages.hub_client import download
from stages.libraries import default_engine
from stages.messages import UserError
from stages.models import llama_library
from stages.models.context import context_of
from stages.models.last_loaded import LOADING, load_once
from stages.models.model import WEIGHTS_HASH, Hardware, Model, hash_weights
from stages.models.unpacked import load_unpacked
from stages.run_options import ResolvedOptions, RunOptions
from stages.scoring.session import Job, Session

# llama.cpp never picks these by their type: projectors, importance matrices and drafts for speculative decoding.
_NOT_THE_MODEL = re.compile(r"(mmproj|imatrix|mtp-|eagle3-|dflash-|dspark-)[^/]*$|(^|/)MTP/")


@dataclass(frozen=True)
class GgufModel(Model):
    name: str  # org/repo:TYPE if there is a commit, and otherwise a file's absolute path
    commit: str | None = None
    hub_files: tuple[str, ...] = ()

    @cached_property
    def file(self) -> Gguf:
        """A hub model's files are downloaded when they are first read."""
        if self.commit is None:
            return Gguf.at(Path(self.name))
        return Gguf(tuple(download(self._repository, name, self.commit) for name in self.hub_files))

    @property
    def context(self) -> int | None:
        return context_of(self.file.config()).tokens

    def tokenizer_key(self) -> dict[str, str]:
        """The same for all the quantization types of one model."""
        entries = {key: value for key, value in self.file.metadata.items() if key.startswith("tokenizer.")}
        return {"gguf": digest_of([self.file.architecture, entries])}

    def weights(self, pins: Pins) -> External:
        if self.commit:
            return External(self, {"id": self._repository, "commit": self.commit, "gguf": list(self.hub_files)})
        hashes = pins.once(("weights", self.name), lambda: hash_weights(self.local_files(), pins))
        return External(self, {"gguf": list(hashes.values())}, hashes, WEIGHTS_HASH)

    def local_files(self) -> list[Path]:
        if self.commit:
            return []
        self.file.check_is_causal_model()  # before a large file is hashed
        return list(self.file.paths)

    def resolve(self, asked: RunOptions, hardware: Hardware, pins: Pins) -> ResolvedOptions:
        if (asked.engine or default_engine()) == "llama_cpp":
            return llama_library.resolve(asked, hardware.device, pins)
        dtype = "float32" if asked.dtype == "auto" else asked.dtype
        return ResolvedOptions(engine="transformers", dtype=dtype, logits=asked.logits)

    def start(self, job: Job) -> Session:
        self.file.check_is_causal_model()
        context_of(self.file.config()).check(job.seqlen)
        with LOADING:
            if job.options.engine == "transformers":
                return load_once(self, job, lambda: load_unpacked(self.name, self.file, job)).start(job)
            from stages.models.llama import LlamaSession, LlamaWeights

            return LlamaSession(load_once(self, job, lambda: LlamaWeights(self.file, job.device)), job)

    def fetch(self) -> None:
        self.file.check_is_causal_model()

    @property
    def _repository(self) -> str:
        return self.name.partition(":")[0]


def files_of_type(repository: str, tag: str, names: list[str]) -> list[str]:
    """The parts of the one file that `tag` names: by its own name, or by its quantization type in any case."""
    files = [name for name in names if name.endswith(".gguf")]
    named = [tag] if tag in files else [name for name in files if PurePosixPath(name).name == tag]
    # The type stands between dots or dashes, so that F16 is not found in BF16, nor Q4_K in Q4_K_M.
    pattern = re.compile(rf"(^|[^a-z0-9]){re.escape(tag)}(?=[.-]|$)", re.IGNORECASE)
    typed = [name for name in files if pattern.search(PurePosixPath(name).name) and not _NOT_THE_MODEL.search(name)]
    found = sorted({part_names(name)[0] for name in named or typed})
    if len(found) != 1:
        problem = f"has {len(found)} GGUF files of the type {tag}" if found else f"has no GGUF file of the type {tag}"
        choices = ", ".join(found or sorted({part_names(name)[0] for name in files}))
        advice = f" After the colon, give the type or the whole name of one of: {choices}." if choices else ""
        raise UserError(f"{repository} {problem}.{advice}")
    return part_names(found[0])
