"""A checkpoint that transformers loads, from a folder or from the hub, and a peft adapter on such a checkpoint."""

import sys
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from stages.messages import LoadError, UserError
from stages.models import folder, hub
from stages.models.context import Context, context_of
from stages.models.folder import StoredTensor, stored_tensors
from stages.models.loading import Loaded, check_peft_is_installed, explained, refuse_unused
from stages.models.model import (
    LOADING,
    WEIGHTS_HASH,
    Hardware,
    Model,
    ModuleWeights,
    as_ids,
    hash_weights,
    load_once,
    without,
)
from stages.models.placement import load_by_layer, load_where_it_fits, unreadable_weights
from stages.scoring.run_options import DTYPES, ResolvedOptions, RunOptions
from stages.scoring.session import Job, Session
from stages.tokens.choice import TokenizerChoice
from stages.util.external import External, Pins
from stages.util.hub import HubError
from stages.util.libraries import multimodal_loader, tokenizer_libraries


@dataclass(frozen=True)
class Checkpoint(Model):
    name: str  # a hub id if there is a commit, and otherwise a folder's absolute path
    commit: str | None = None
    description: dict[str, Any] = field(default_factory=dict)  # from `folder.describe`

    has_readable_weights = True
    has_tokenizer_files = True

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

    def tokenizer(self, choice: TokenizerChoice, trust_remote_code: bool, pins: Pins) -> External:
        from stages.tokens.source import NamedTokenizer

        files = self.tokenizer_files(pins)
        key = files.key | {"trust_remote_code": trust_remote_code, "libraries": tokenizer_libraries()}
        source = NamedTokenizer(files.value.name, files.value.commit, trust_remote_code, key, **asdict(choice))
        return External(source, key, files.files)

    def unread_keys(self, options: ResolvedOptions) -> dict[str, str]:
        return without(super().unread_keys(options), "max_memory")

    def tokenizer_files(self, pins: Pins) -> External:
        """The checkpoint that holds the tokenizer, keyed by the tokenizer's files."""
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

    def can_sample(self, options: ResolvedOptions) -> bool:
        return options.engine is None

    def stop_ids(self, pins: Pins) -> list[int]:
        if self.commit:
            return []
        pins.watch([path := Path(self.name, "generation_config.json")])
        return as_ids(folder.read_config(path).get("eos_token_id")) if path.is_file() else []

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
        if self.commit:
            with suppress(HubError):  # loading explains it
                hub.fetch_weights(self.name, self.commit)
        loaded = load_where_it_fits(
            self.name, _loader(config, job), config, self.stored_tensors(), arguments, job, quantizer
        )
        return loaded.measured(self.stored_tensors(), is_quantized=quantizer is not None)

    def on_disk(self) -> Path | None:
        if "adapter" in self.description:
            return None
        self.fetch()
        return hub.cached_folder(self.name, self.commit) if self.commit else Path(self.name)

    def read_weights(self, job: Job) -> ModuleWeights:
        return ModuleWeights(self._load_lazily(job), self.stored_tensors())

    def _load_lazily(self, job: Job) -> Loaded:
        """Load the model to read its weights. Where its files allow that, the weights stay in them until then."""
        self.fetch()
        stored = self.stored_tensors()
        if "adapter" in self.description or not stored or unreadable_weights(stored, self.description.get("quantizer")):
            return self.load(job)
        config = self._config(job)
        return load_by_layer(self.name, _loader(config, job), config, stored, job, sys.maxsize)

    def stored_tensors(self) -> dict[str, StoredTensor]:
        """The tensors in the checkpoint's files, once the files have been downloaded."""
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
    """The automatic class that loads this config. Most multimodal models take text alone, but need another class."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

    multimodal, its_configs = multimodal_loader()
    has_own_class = job.options.trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if type(config) in its_configs and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not has_own_class:
        return multimodal
    return AutoModelForCausalLM


@dataclass(frozen=True, kw_only=True)
class Adapter(Checkpoint):
    """A peft adapter on a base checkpoint. The cache key holds the weights of both."""

    base: Checkpoint

    @property
    def context(self) -> int | None:
        return self.base.context and self.base.context - self._virtual_tokens

    def token_config(self) -> dict[str, Any]:
        return self.base.token_config()

    def weights(self, pins: Pins) -> External:
        own, base = super().weights(pins), self.base.weights(pins)
        return External(self, {"adapter": own.key, "base": base.key}, own.files | base.files, WEIGHTS_HASH)

    def local_files(self) -> list[Path]:
        return super().local_files() + self.base.local_files()

    def tokenizer_files(self, pins: Pins) -> External:
        if self.description["adapter"]["has_tokenizer"]:
            return super().tokenizer_files(pins)
        return self.base.tokenizer_files(pins)

    def resolve(self, asked: RunOptions, hardware: Hardware, pins: Pins) -> ResolvedOptions:
        return self.base.resolve(asked, hardware, pins)

    def stop_ids(self, pins: Pins) -> list[int]:
        return self.base.stop_ids(pins) + super().stop_ids(pins)

    def fetch(self) -> None:
        super().fetch()
        self.base.fetch()

    def limits(self, job: Job) -> Context:
        check_peft_is_installed(self.name)
        return self.base.limits(job).less(self._virtual_tokens)

    def load(self, job: Job) -> Loaded:
        base = self.base.load(job)
        with explained(self.name):
            from peft import PeftModel, load_peft_weights

            weights = load_peft_weights(self.name, device="cpu", revision=self.commit)
            _fit_vocabulary(base.module, weights)
            model = PeftModel.from_pretrained(base.module, self.name, revision=self.commit)
            # Only this second call says which of the adapter's tensors found a place.
            report = model.load_adapter(self.name, model.active_adapter, revision=self.commit)
        advice = f"Check that {self.base.name} is the base that it was trained on, and its adapter_config.json."
        refuse_unused(self.name, report.unexpected_keys, advice)
        if missing := sorted(report.missing_keys):
            raise LoadError(f"{self.name} lacks {len(missing)} of its weights, such as {missing[0]}. {advice}")
        if self.base.description.get("quantizer") and base.size_bytes:
            return replace(base, module=model, size_bytes=base.size_bytes + sum(one.nbytes for one in weights.values()))
        return replace(base, module=model).measured(self.base.stored_tensors(), is_quantized=False)

    @property
    def _virtual_tokens(self) -> int:
        """The length of a learned prompt, which takes up part of the context."""
        return self.description["adapter"]["virtual_tokens"]


def _fit_vocabulary(base: Any, weights: dict[str, Any]) -> None:
    """Enlarge the base model's embeddings if the adapter was trained with added tokens."""
    embedding = base.get_input_embeddings()
    name = next(name for name, layer in base.named_modules() if layer is embedding)
    for key, table in weights.items():
        if key.endswith((f"{name}.weight", f"{name}.base_layer.weight")) and len(table) != embedding.num_embeddings:
            base.resize_token_embeddings(len(table))
            return
