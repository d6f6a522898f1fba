"""Which model, reference and tokenizer a request means, and the options that each model will run with."""

import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from stages.config.schema import Config
from stages.messages import UserError
from stages.models.lookup import awaited, in_memory, look_up, with_tokenizer_files
from stages.models.model import Hardware, Model, is_url
from stages.planning.given import Made, Objects
from stages.planning.settings import default_seqlen, tokenizer_choice
from stages.scoring.reference_file import ReferenceFile, is_reference_file
from stages.scoring.run_options import ONLY_FOR_THE_MODEL, OPTION_KEYS, ResolvedOptions, RunOptions, cache_types
from stages.tokens.choice import TokenizerChoice
from stages.tokens.source import NAME_THE_ORIGINAL, MemoryTokenizer
from stages.tokens.tokenizer import Text8Tokenizer
from stages.util import ray_cluster
from stages.util.external import External, Pins
from stages.util.libraries import has_slow_tokenizers


@dataclass
class Models:
    config: Config
    objects: Objects
    made: Made
    pins: Pins
    names_a_model: bool  # whether `model` was given, and is not just the default
    warnings: list[str] = field(default_factory=list)

    @cached_property
    def model(self) -> Model:
        if self.objects.model is not None:
            return in_memory(self.objects.model)
        if is_reference_file(self.config.model):
            raise UserError(
                f"{self.config.model!r} is no model. Give the folder that holds config.json, a GGUF file or a hub id. "
                "Give a file from `export reference` as reference=."
            )
        return self._look_up(self.config.model, self.config.revision)

    @cached_property
    def reference(self) -> Model | None:
        if self.objects.reference is not None:
            return in_memory(self.objects.reference, self.seqlen("eval"))
        if is_url(self.config.reference or ""):
            raise UserError("A server does not give its whole distribution, so it cannot be the reference.")
        if self.config.reference:
            return self._look_up(self.config.reference, self.config.reference_revision)
        return None

    @property
    def reference_file(self) -> ReferenceFile | None:
        """Only a name that ends as such a file's is looked up, since calibration may need no reference."""
        return self.required_reference.exported if is_reference_file(self.config.reference) else None

    @property
    def required_reference(self) -> Model:
        assert self.reference
        return self.reference

    def _look_up(self, name: str, revision: str | None, *, is_scored: bool = True) -> Model:
        path = self.made.awaits(name)
        return awaited(path) if path else look_up(name, revision, self.pins, is_scored=is_scored)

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
        return self.resolve_reference(dtype_from=self.objects.model)

    def resolve_reference(self, dtype_from: Any) -> ResolvedOptions | None:
        """Each option is the model's, unless the reference has a key of its own for it and that key is set.

        A reference always has the usual KV cache and ubatch. Under `dtype=auto` it takes the dtype of `dtype_from`, a
        model in memory, if there is one.
        """
        own = {name: value for name in OPTION_KEYS if (value := getattr(self.config, f"reference_{name}", None))}
        if self.reference is None:
            if own:
                raise UserError(f"reference_{next(iter(own))} needs a reference. Set one, or leave the key out.")
            return None
        if self.reference_file:  # `reference_dtype` is checked with the other keys that the file decides
            own = {}
        asked = replace(self._asked, **own, **{name: getattr(RunOptions, name) for name in ONLY_FOR_THE_MODEL})
        if asked.dtype == "auto" and "dtype" not in own:
            asked = replace(asked, dtype=_dtype_of(dtype_from) or "auto")
        options = self.reference.resolve(asked, self._hardware, self.pins)
        fixed = _dtype_of(self.objects.reference) if self.reference.in_memory else options.dtype
        _check_dtype("reference_dtype", own.get("dtype"), "reference", fixed)
        return options

    @property
    def _asked(self) -> RunOptions:
        asked = RunOptions(**{name: getattr(self.config, name) for name in OPTION_KEYS})
        kv_cache = "/".join(dict.fromkeys(cache_types(asked.kv_cache or str(RunOptions.kv_cache))))
        return replace(asked, dtype=asked.dtype or "auto", kv_cache=kv_cache, ubatch=asked.ubatch or RunOptions.ubatch)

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
        if self.model.in_memory or self.model.is_server:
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
        return self.config.seqlen or default_seqlen(self.config, role, self._context())

    def tokenizer_for(self, role: str) -> tuple[TokenizerChoice, External]:
        config, given = self.config, self.objects.tokenizer
        settings = tokenizer_choice(config, role)
        if config.dataset.encoding == config.eval_dataset.encoding == "text8":
            return settings, External(MemoryTokenizer(Text8Tokenizer()), "text8")
        if self.reference_file and (role == "eval" or (given is None and not config.tokenizer)):
            return settings, self.tokenizer_of(self.required_reference, settings)
        if given is None:
            return settings, self.tokenizer_of(self._holder_of_tokenizer(), settings)
        if self._tokenizer_in_memory_serves(settings):
            settings = replace(settings, slow_tokenizer=self.objects.tokenizer_is_slow)
            return settings, External(MemoryTokenizer(given), {"in_memory": given.frozen.key})
        if not self.objects.tokenizer_name:
            raise UserError("slow_tokenizer and recipes need the tokenizer's files. Pass its hub id or its folder.")
        return settings, self.tokenizer_of(look_up(self.objects.tokenizer_name, None, self.pins), settings)

    def with_tokenizer_files(self, model: Model | None) -> Model | None:
        return with_tokenizer_files(model, self.pins)

    def tokenizer_of(self, model: Model, choice: TokenizerChoice) -> External:
        if model.is_awaited:
            raise UserError(
                f"A stage of dvc.yaml makes {model.name}, so its tokenizer is not there when the text is tokenized. "
                "In params.yaml, set `reference` or `tokenizer` to the model that it is made from."
            )
        source = model.tokenizer(choice, self.config.trust_remote_code, self.pins)
        if not model.has_tokenizer_files:
            self.warnings.append(
                f"The tokenizer is rebuilt from {model.label}, and may split some text otherwise than its original. "
                f"{NAME_THE_ORIGINAL}"
            )
        return source

    @property
    def borrows_tokenizer(self) -> bool:
        """Whether the model takes its reference's tokenizer, as a GGUF file and a server do."""
        return self.made.has(self.config.model) or not (self.model.has_tokenizer_files or self.model.in_memory)

    def _holder_of_tokenizer(self) -> Model:
        """`tokenizer`, else the model. For a GGUF file or a server, the reference's tokenizer comes first."""
        config = self.config
        if config.tokenizer not in (None, config.model):
            is_reference = config.tokenizer == config.reference
            revision = config.reference_revision if is_reference else None
            return self._look_up(str(config.tokenizer), revision, is_scored=is_reference)
        model = self._look_up(config.model, config.revision, is_scored=self.objects.model is None)
        if model.has_tokenizer_files or config.tokenizer or self.objects.model is not None:
            return model
        if self.reference and not (self.reference.has_tokenizer_files or self.reference.in_memory):
            return self.reference
        return self.with_tokenizer_files(self.reference) or self.with_tokenizer_files(model) or model

    def _tokenizer_in_memory_serves(self, settings: TokenizerChoice) -> bool:
        """Whether the tokenizer in memory matches the settings. If not, a tokenizer is built from its files."""
        if self.objects.tokenizer_is_slow:
            return not settings.tokenizer_json and not settings.no_legacy
        return not settings.slow_tokenizer and (not settings.tokenizer_json or has_slow_tokenizers())

    def _context(self) -> int | None:
        """The model's context length.

        The tokenizer's is used for a function, for a model that another stage makes, or if the request names no model.
        """
        objects = self.objects
        is_function = objects.model is not None and in_memory(objects.model).is_function
        if objects.tokenizer and (is_function or (objects.model is None and not self.names_a_model)):
            return objects.tokenizer_context
        is_made = self.made.has(self.config.model)
        return self._holder_of_tokenizer().context if is_function or is_made else self.model.context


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
