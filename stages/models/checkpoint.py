"""A checkpoint that transformers loads: a folder, or a commit of a repository on the hub."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stages.external import External, Pins
from stages.libraries import multimodal_loader
from stages.messages import UserError
from stages.models import folder, hub
from stages.models.context import Context, context_of
from stages.models.last_loaded import LOADING, load_once
from stages.models.loading import Loaded, check_peft_is_installed, explained, load_pretrained
from stages.models.model import WEIGHTS_HASH, Hardware, Model, hash_weights
from stages.models.stored_tensors import StoredTensor, stored_tensors
from stages.run_options import DTYPES, ResolvedOptions, RunOptions
from stages.scoring.session import Job, Session


@dataclass(frozen=True)
class Checkpoint(Model):
    name: str  # a hub id if there is a commit, and otherwise a folder's absolute path
    commit: str | None = None
    description: dict[str, Any] = field(default_factory=dict)  # from `folder.describe`

    @property
    def context(self) -> int | None:
        return self._stated("context")

    def token_config(self) -> dict[str, Any]:
        return self.description.get("tokens", {})

    def weights(self, pins: Pins) -> External:
        if self.commit:
            folder.check_one_form_of_weights(self.name, self.description.get("two_forms"))
            return External(self, {"id": self.name, "commit": self.commit})
        path = Path(self.name)
        names = folder.weights_files(path)
        folder.check_one_form_of_weights(self.name, folder.two_forms_in(path))
        hashes = pins.once(("weights", self.name), lambda: hash_weights([path / name for name in names], pins))
        return External(self, {"files": dict(zip(names, hashes.values(), strict=True))}, hashes, WEIGHTS_HASH)

    def local_files(self) -> list[Path]:
        return [] if self.commit else [Path(self.name, name) for name in folder.weights_files(Path(self.name))]

    def tokenizer_files(self, pins: Pins) -> External:
        """The checkpoint that holds its tokenizer, keyed by that tokenizer's files."""
        if self.commit:
            return External(self, {"id": self.name, "commit": self.commit})
        path = Path(self.name)
        pins.watch([path / folder.TEMPLATES])
        digests = {name: pins.digest(path / name) for name in folder.tokenizer_files(path)}
        return External(self, {"files": digests}, {str(path / name): digests[name] for name in digests})

    def resolve(self, asked: RunOptions, hardware: Hardware, pins: Pins) -> ResolvedOptions:
        dtype, build = asked.dtype, None
        if dtype == "auto":
            stored = self._stated("dtype") if hardware.is_gpu else None
            dtype = stored if stored in DTYPES[1:] else "float32"
        if quantizer := self.description.get("quantizer"):  # many unpack their weights on a CPU, and not on a GPU
            build = f"{quantizer}+{'gpu' if hardware.is_gpu else 'cpu'}"
        return ResolvedOptions(
            dtype=dtype, logits=asked.logits, trust_remote_code=asked.trust_remote_code, engine_build=build
        )

    def start(self, job: Job) -> Session:
        with LOADING:
            self.limits(job).check(job.seqlen)
            return load_once(self, job, lambda: self.load(job)).start(job)

    def fetch(self) -> None:
        if self.commit:
            hub.fetch_checkpoint(self.name, self.commit)

    def limits(self, job: Job) -> Context:
        return context_of(self._config(job))

    def load(self, job: Job) -> Loaded:
        if "adapter" in self.description:  # without peft, transformers would pass over the adapter
            check_peft_is_installed(self.name)
        config = self._config(job)
        arguments = {"revision": self.commit, "trust_remote_code": job.options.trust_remote_code}
        quantizer = self.description.get("quantizer")
        loaded = load_pretrained(self.name, _loader(config, job), self.name, arguments, job, quantizer)
        return loaded.measured(self.stored_tensors(), is_quantized=quantizer is not None)

    def stored_tensors(self) -> dict[str, StoredTensor]:
        """The tensors in its files, once those have been downloaded."""
        path = hub.cached_folder(self.name, self.commit) if self.commit else Path(self.name)
        return stored_tensors(path) if path else {}

    def _config(self, job: Job) -> Any:
        with explained(self.name):
            from transformers import AutoConfig

            trust = job.options.trust_remote_code
            config = AutoConfig.from_pretrained(self.name, revision=self.commit, trust_remote_code=trust)
        if config.is_encoder_decoder:
            raise UserError(f"{self.name} is an encoder-decoder model. Perplexity needs a causal language model.")
        return config

    def _stated(self, name: str) -> Any:
        if name not in self.description:
            raise UserError(
                f"The hub cannot be reached, and the config.json of {self.name} is not in its local cache, so the "
                f"model's {name} is not known. Try again, or set {'seqlen' if name == 'context' else name}."
            )
        return self.description[name]


def _loader(config: Any, job: Job) -> Any:
    """A multimodal model takes text alone too, but most are not listed among the causal language models."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

    multimodal, its_configs = multimodal_loader()
    has_own_class = job.options.trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if type(config) in its_configs and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not has_own_class:
        return multimodal
    return AutoModelForCausalLM
