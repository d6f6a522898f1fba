"""Which model, reference and tokenizer a request means, and the options that each model will run with."""

import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from stages.config.schema import Config
from stages.messages import UserError
from stages.models.checkpoint import Checkpoint
from stages.models.gguf import GgufModel
from stages.models.lookup import NamedModel, look_up
from stages.models.mlx import MlxCheckpoint, MlxModule, is_mlx_module
from stages.models.model import Hardware, Model
from stages.models.served import ServedModel, is_url
from stages.pipeline import tokenizer
from stages.run import stage_settings
from stages.run.graph import Objects
from stages.run.versions import tokenizer_libraries
from stages.scoring.run_options import OPTION_KEYS, ResolvedOptions, RunOptions, cache_types
from stages.tokens.source import NAME_THE_ORIGINAL, GgufTokenizer, MemoryTokenizer, NamedTokenizer
from stages.tokens.tokenizer import Text8Tokenizer
from stages.util import ray_cluster
from stages.util.external import External, Pins
from stages.util.libraries import has_slow_tokenizers


def in_memory(model: Any, fingerprint_seqlen: int | None = None) -> Any:
    from stages.models.memory import MemoryModel  # this imports torch

    return MlxModule(model) if is_mlx_module(model) else MemoryModel(model, fingerprint_seqlen)


@dataclass
class Models:
    config: Config
    objects: Objects
    pins: Pins
    names_a_model: bool  # whether `model` was given, and is not just the default
    warnings: list[str] = field(default_factory=list)

    @cached_property
    def model(self) -> Model:
        if self.objects.model is not None:
            return in_memory(self.objects.model)
        return look_up(self.config.model, self.config.revision, self.pins, is_scored=True)

    @cached_property
    def reference(self) -> Model | None:
        if self.objects.reference is not None:
            return in_memory(self.objects.reference, self.seqlen("eval"))
        if is_url(self.config.reference or ""):
            raise UserError("A server does not give its whole distribution, so it cannot be the reference.")
        if self.config.reference:
            return look_up(self.config.reference, self.config.reference_revision, self.pins, is_scored=True)
        return None

    @cached_property
    def options(self) -> ResolvedOptions:
        """The model's resolved options. Under `dtype=auto`, a named model takes the dtype of a reference in memory."""
        asked, objects = self._asked, self.objects
        if objects.model is not None and not (self.config.reference and _dtype_of(objects.model) is None):
            _check_dtype("dtype", asked.dtype, "model", _dtype_of(objects.model))
        if asked.dtype == "auto":
            asked = replace(asked, dtype=_dtype_of(objects.reference) or "auto")
        return self.model.resolve(asked, self._hardware, self.pins)

    @cached_property
    def reference_options(self) -> ResolvedOptions | None:
        return self._resolve_reference(dtype_from=self.objects.model)

    def _resolve_reference(self, dtype_from: Any) -> ResolvedOptions | None:
        """Each option is the model's, unless the reference has a key of its own for it and that key is set.

        A reference always has the usual KV cache. Under `dtype=auto` it takes the dtype of `dtype_from`, a model in
        memory, if there is one.
        """
        own = {name: value for name in OPTION_KEYS if (value := getattr(self.config, f"reference_{name}", None))}
        if self.reference is None:
            if own:
                raise UserError(f"reference_{next(iter(own))} needs a reference. Set one, or leave the key out.")
            return None
        asked = replace(self._asked, **own, kv_cache=RunOptions.kv_cache)
        if asked.dtype == "auto" and "dtype" not in own:
            asked = replace(asked, dtype=_dtype_of(dtype_from) or "auto")
        options = self.reference.resolve(asked, self._hardware, self.pins)
        fixed = _dtype_of(self.objects.reference) if self.reference.in_memory else options.dtype
        _check_dtype("reference_dtype", own.get("dtype"), "reference", fixed)
        return options

    def for_sensitivity(self) -> tuple[Model, Model, ResolvedOptions]:
        """The model, its reference, and the options with which torch runs the reference."""
        options = self._resolve_reference(dtype_from=None)  # the model never runs, so its dtype does not matter
        if self.reference is None or options is None:
            raise UserError("sensitivity compares a model with its original. Name that with reference=.")
        for model in (self.model, self.reference):
            if isinstance(model, ServedModel | MlxCheckpoint) or getattr(model, "is_function", False):
                raise UserError(f"The weights of {model.label} cannot be read. Take a checkpoint or a GGUF file.")
        dtype = options.dtype or "float32"
        return self.model, self.reference, ResolvedOptions(dtype=dtype, trust_remote_code=self.config.trust_remote_code)

    @property
    def _asked(self) -> RunOptions:
        asked = RunOptions(**{name: getattr(self.config, name) for name in OPTION_KEYS})
        kv_cache = "/".join(dict.fromkeys(cache_types(asked.kv_cache or str(RunOptions.kv_cache))))
        return replace(asked, dtype=asked.dtype or "auto", kv_cache=kv_cache)

    @property
    def _hardware(self) -> Hardware:
        if self.config.executor == "ray" and ray_cluster.has_joined_ray():
            self.pins.forbid_memo()
            return Hardware(self.config.device, ray_cluster.ray_has_gpu)
        return Hardware(self.config.device, self.pins.has_gpu)

    def model_name(self) -> str:
        """What a report calls the model: `name`, its path as typed, or its hub id with any revision."""
        if self.config.name is not None:
            return self.config.name
        if self.model.in_memory or isinstance(self.model, ServedModel):
            return self.model.label
        if not self.model.commit:
            return os.path.normpath(self.config.model)
        if self.config.revision in (None, "main"):
            return self.config.model
        return f"{self.config.model}@{self.model.commit[:8] if self.names_a_commit else self.config.revision}"

    @property
    def names_a_commit(self) -> bool:
        return self.model.commit is not None and self.config.revision == self.model.commit

    def seqlen(self, role: str) -> int:
        return self.config.seqlen or stage_settings.default_seqlen(self.config, role, self._context())

    def tokenizer_for(self, role: str) -> tuple[tokenizer.Settings, External]:
        config, given = self.config, self.objects.tokenizer
        settings = stage_settings.for_tokenizer(config, role)
        if config.dataset.encoding == config.eval_dataset.encoding == "text8":
            return settings, External(MemoryTokenizer(Text8Tokenizer()), "text8")
        if given is None:
            return settings, self.tokenizer_of(self._holder_of_tokenizer(), settings)
        if self._tokenizer_in_memory_serves(settings):
            settings = replace(settings, slow_tokenizer=self.objects.tokenizer_is_slow)
            return settings, External(MemoryTokenizer(given), {"in_memory": given.frozen.key})
        if not self.objects.tokenizer_name:
            raise UserError("slow_tokenizer and recipes need the tokenizer's files. Pass its hub id or its folder.")
        return settings, self.tokenizer_of(look_up(self.objects.tokenizer_name, None, self.pins), settings)

    def with_tokenizer(self, model: Model | None) -> Checkpoint | None:
        """The checkpoint that the model is or was loaded from, if that can be found and has a tokenizer."""
        if model and model.in_memory and model.name:
            with suppress(UserError):
                model = look_up(model.name, None, self.pins)
        if not isinstance(model, Checkpoint):
            return None
        return None if list(model.tokenizer_files(self.pins).key.get("files", [])) == ["config.json"] else model

    def tokenizer_of(self, model: NamedModel, settings: tokenizer.Settings) -> External:
        if isinstance(model, Checkpoint):
            files, trust = model.tokenizer_files(self.pins), self.config.trust_remote_code
            key = files.key | {"trust_remote_code": trust, "libraries": tokenizer_libraries()}
            source = NamedTokenizer(files.value.name, files.value.commit, trust, key, **asdict(settings))
            return External(source, key, files.files)
        if isinstance(model, ServedModel):
            raise UserError(f"{model.name} gives no tokenizer. Set `tokenizer` to the hub id or folder of its model.")
        if settings != tokenizer.Settings():
            raise UserError(
                f"slow_tokenizer and recipes need a tokenizer's files, which {model.label} lacks. {NAME_THE_ORIGINAL}"
            )
        self.warnings.append(
            f"The tokenizer is rebuilt from {model.label}, and may split some text otherwise than its original. "
            f"{NAME_THE_ORIGINAL}"
        )
        return External(GgufTokenizer(model.file), model.tokenizer_key() | {"libraries": tokenizer_libraries()})

    def _holder_of_tokenizer(self) -> NamedModel:
        """`tokenizer`, else the model. For a GGUF file or a server, the reference's tokenizer comes first."""
        config = self.config
        if config.tokenizer not in (None, config.model):
            return look_up(str(config.tokenizer), None, self.pins)
        model = look_up(config.model, config.revision, self.pins, is_scored=self.objects.model is None)
        if isinstance(model, Checkpoint) or config.tokenizer or self.objects.model is not None:
            return model
        if isinstance(self.reference, GgufModel):
            return self.reference
        return self.with_tokenizer(self.reference) or self._loaded_by(model) or model

    def _loaded_by(self, model: Model) -> Checkpoint | None:
        """The checkpoint that a server loaded, if this machine can find it too."""
        if isinstance(model, ServedModel) and model.root and not is_url(model.root):
            with suppress(UserError):
                return self.with_tokenizer(look_up(model.root, None, self.pins))
        return None

    def _tokenizer_in_memory_serves(self, settings: tokenizer.Settings) -> bool:
        """Whether the tokenizer in memory matches the settings. If not, a tokenizer is built from its files."""
        if self.objects.tokenizer_is_slow:
            return not settings.tokenizer_json and not settings.no_legacy
        return not settings.slow_tokenizer and (not settings.tokenizer_json or has_slow_tokenizers())

    def _context(self) -> int | None:
        """The model's context length. The tokenizer's is used for a function, or if the request names no model."""
        objects = self.objects
        is_function = objects.model is not None and in_memory(objects.model).is_function
        if objects.tokenizer and (is_function or (objects.model is None and not self.names_a_model)):
            return objects.tokenizer_context
        return self._holder_of_tokenizer().context if is_function else self.model.context


def _dtype_of(model: Any) -> str | None:
    """The dtype of a module in memory."""
    return None if model is None else in_memory(model).dtype


def _check_dtype(key: str, asked: str | None, role: str, actual: str | None) -> None:
    if asked in (None, "auto", actual):
        return
    if actual is None:
        raise UserError(
            f"{key}={asked} cannot apply: the {role} runs outside torch, in its own types. Leave {key} out."
        )
    advice = " To run the reference in another dtype, set reference_dtype." if role == "model" else ""
    raise UserError(
        f"{key}={asked}, but the {role} is in memory in {actual}, and is never converted. Convert it yourself, or "
        f"leave {key} out.{advice}"
    )
