"""A reference that was exported as a file. It stands for the original, and has its predictions but not its weights."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from stages.messages import UserError
from stages.models.model import WEIGHTS_HASH, Hardware, Model, hash_weights
from stages.scoring.reference_file import ReferenceFile
from stages.scoring.run_options import OPTION_KEYS, ResolvedOptions, RunOptions
from stages.scoring.session import Job, Session
from stages.tokens.choice import TokenizerChoice
from stages.util.external import External, Pins
from stages.util.hub import download


@dataclass(frozen=True)
class ExportedReference(Model):
    name: str  # org/repo:FILE if there is a commit, and otherwise a file's absolute path
    commit: str | None = None

    has_tokenizer_files = True

    @cached_property
    def exported(self) -> ReferenceFile:  # type: ignore[override]
        repository, _, name = self.name.partition(":")
        return ReferenceFile(download(repository, name, self.commit) if self.commit else Path(self.name))

    @property
    def label(self) -> str:
        return self._original["label"]

    @property
    def context(self) -> int | None:
        return self._original["context"]

    def token_config(self) -> dict[str, Any]:
        return self._original["token_config"]

    def stop_ids(self, pins: Pins) -> list[int]:
        return self._original["stop_ids"]

    def digest(self, pins: Pins) -> str:
        return self._original["weights"]

    def tokenizer(self, choice: TokenizerChoice, trust_remote_code: bool, pins: Pins) -> External:
        from stages.tokens.frozen import FILES
        from stages.tokens.source import FrozenTokenizer

        key = {"frozen": [self.exported.facts["sha256"][f"tokenizer/{name}"] for name in FILES]}
        return External(FrozenTokenizer(self._tokenizer_file), key)

    def unread_keys(self, options: ResolvedOptions) -> dict[str, str]:
        keys = (*OPTION_KEYS, *super().unread_keys(options), "device", "batch_size")
        return dict.fromkeys(keys, "a reference file is not run")

    def weights(self, pins: Pins) -> External:
        if self.commit:
            return External(self, {"id": self.name, "commit": self.commit})
        hashes = pins.once(("weights", self.name), lambda: hash_weights(self.local_files(), pins))
        return External(self, {"exported": hashes[self.name]}, hashes, WEIGHTS_HASH)

    def local_files(self) -> list[Path]:
        return [] if self.commit else [Path(self.name)] * bool(self._original)  # a bad file is refused unhashed

    def resolve(self, asked: RunOptions, hardware: Hardware, pins: Pins) -> ResolvedOptions:
        return ResolvedOptions(**self._original["options"])

    def start(self, job: Job) -> Session:
        raise UserError(f"{self.name} holds no weights to run. Give it as reference=, beside a model.")

    def fetch(self) -> None:
        self.exported.check("chunk/provenance.json")

    def _tokenizer_file(self, name: str) -> str:
        return self.exported.text(f"tokenizer/{name}")

    @property
    def _original(self) -> dict[str, Any]:
        return self.exported.facts["original"]
