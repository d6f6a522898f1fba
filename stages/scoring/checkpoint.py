"""The engine for a checkpoint that transformers loads."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from stages.files import TemporaryFolder
from stages.libraries import check_torch_is_enabled, dtype_option, multimodal_loader
from stages.messages import UserError
from stages.scoring.engine import LOADING, Engine, Job, Session, is_out_of_memory
from stages.scoring.loaded import load_once
from stages.scoring.loaded_weights import check_loading

DTYPES = ("auto", "float32", "float16", "bfloat16")


@dataclass(frozen=True)
class Checkpoint(Engine):
    name: str
    revision: str | None = None
    trust_remote_code: bool = False
    dtype: str = "auto"
    device: str | None = None  # None: CUDA if present; "auto": every GPU, then RAM, then disk
    content: Any = None  # the key of its weights, since a folder may be written anew during a sweep

    @property
    def on_gpu(self) -> bool:
        import torch

        return torch.cuda.is_available() if self.device in (None, "auto") else self.device != "cpu"

    def config(self) -> Any:
        with LOADING, explained(self.name):
            from transformers import AutoConfig

            config = AutoConfig.from_pretrained(
                self.name, revision=self.revision, trust_remote_code=self.trust_remote_code
            )
        if config.is_encoder_decoder:
            raise UserError(f"{self.name} is an encoder-decoder model. Perplexity needs a causal language model.")
        return config

    def start(self, job: Job) -> Session:
        with LOADING:
            from stages.scoring.session import TorchSession

            model = load_once(self, self.load)
            session = TorchSession(model, job)
        session.facts.notes += model.loading_notes
        return session

    def load(self) -> Any:
        """The model, with any warnings for the user as its `loading_notes`."""
        config = self.config()
        options = {"revision": self.revision, "trust_remote_code": self.trust_remote_code}
        is_quantized = bool(getattr(config, "quantization_config", None))
        return self._load_with(self._loader(config), self.name, options, is_quantized)

    def _loader(self, config: Any) -> Any:
        """A multimodal model takes text alone too, but most are not listed among the causal language models."""
        from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

        multimodal, its_configs = multimodal_loader()
        has_own_class = self.trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
        if type(config) in its_configs and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not has_own_class:
            return multimodal
        return AutoModelForCausalLM

    def _load_with(self, loader: Any, place: str, options: dict[str, Any], is_quantized: bool = False) -> Any:
        check_torch_is_enabled()
        device = self.device
        if device is None:
            device = "cuda" if self.on_gpu else "cpu"
        _check_device(device)
        options = options | dtype_option("float32" if self.dtype == "auto" and not self.on_gpu else self.dtype)
        if device != "cpu" or is_quantized:
            options["device_map"] = device  # each weight goes straight there, so the model need not fit in RAM
        if device == "auto":
            offload = TemporaryFolder()
            options["offload_folder"] = str(offload.path)
        with explained(self.name):
            # Weights of other shapes are refused below, by name.
            model, report = loader.from_pretrained(
                place, output_loading_info=True, ignore_mismatched_sizes=True, **options
            )
        if device == "auto":
            weakref.finalize(model, lambda: offload.remove())  # this keeps the folder for as long as the model
        model.loading_notes = check_loading(self.name, model, report)
        return model


@contextmanager
def explained(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # transformers, safetensors and each quantizer raise kinds of their own
        if is_out_of_memory(error):
            raise UserError(f"{name} does not fit in memory. Set device=auto, or dtype=bfloat16.") from None
        cause = str(error).strip().partition("\nModel type should be")[0][:600]
        raise UserError(
            f"Cannot load {name} as a causal language model: {cause}\n"
            "Set `model` to a hub id, a GGUF file, or a folder written by save_pretrained with its config and weights."
        ) from error


def _check_device(device: str) -> None:
    import torch

    if device == "auto":
        return
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise UserError(f"device={device} cannot be used here ({cause}). Leave it unset, or use cpu or auto.") from None
