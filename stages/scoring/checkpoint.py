"""Loading a checkpoint, and checking that a model suits the tokenizer."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from stages.files import TemporaryFolder
from stages.libraries import check_torch_is_enabled, dtype_option, mismatched_names
from stages.messages import UserError

DTYPES = ("auto", "float32", "float16", "bfloat16")


@dataclass(frozen=True)
class Checkpoint:
    """A model that is not loaded yet. A Ray worker is sent this, and loads the weights itself."""

    name: str
    revision: str | None = None
    trust_remote_code: bool = False
    dtype: str = "auto"
    device: str | None = None  # None: CUDA if present; "auto": every GPU, then RAM, then disk

    @property
    def on_gpu(self) -> bool:
        import torch

        return torch.cuda.is_available() if self.device in (None, "auto") else self.device != "cpu"

    def config(self) -> Any:
        from transformers import AutoConfig

        with self._explained():
            config = AutoConfig.from_pretrained(
                self.name, revision=self.revision, trust_remote_code=self.trust_remote_code
            )
        if config.is_encoder_decoder:
            raise UserError(f"{self.name} is an encoder-decoder model. Perplexity needs a causal language model.")
        return config

    def load(self) -> Any:
        from transformers import AutoModelForCausalLM

        check_torch_is_enabled()
        device = self.device
        if device is None:
            device = "cuda" if self.on_gpu else "cpu"
        _check_device(device)
        options = dtype_option("float32" if self.dtype == "auto" and not self.on_gpu else self.dtype)
        # A device map needs accelerate, so it is used only where it must be. Quantized layers cannot be moved later.
        if device == "auto" or getattr(self.config(), "quantization_config", None):
            options["device_map"] = device
        if device == "auto":
            offload = TemporaryFolder()
            options["offload_folder"] = str(offload.path)
        with self._explained():
            model, report = AutoModelForCausalLM.from_pretrained(
                self.name,
                revision=self.revision,
                trust_remote_code=self.trust_remote_code,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # refused below, with a name
                **options,
            )
            if "device_map" not in options:
                model.to(device)
        if device == "auto":
            weakref.finalize(model, lambda: offload.remove())  # this keeps the folder for as long as the model
        if misshapen := mismatched_names(report):
            raise UserError(
                f"{self.name} has weights of other shapes than its config.json gives, such as {misshapen[0]}. "
                "Save the config and the weights together, with save_pretrained."
            )
        if missing := sorted(report["missing_keys"]):
            raise UserError(
                f"{self.name} lacks {len(missing)} of the weights of {type(model).__name__}, such as {missing[0]}, so "
                "random ones would be scored. Save the whole causal language model; if another library packed its "
                "weights, load it with that library and pass it to stages.perplexity."
            )
        return model

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # transformers, safetensors and each quantizer raise kinds of their own
            if is_out_of_memory(error):
                raise UserError(f"{self.name} does not fit in memory. Set device=auto, or dtype=bfloat16.") from None
            cause = str(error).strip().partition("\nModel type should be")[0][:600]
            raise UserError(
                f"Cannot load {self.name} as a causal language model: {cause}\n"
                "Set `model` to a hub id, or to a folder written by save_pretrained with its config and weights."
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


def is_out_of_memory(error: BaseException) -> bool:
    # Only CUDA's allocator has an exception of its own; cuBLAS and the CPU's raise RuntimeError.
    signs = ("out of memory", "can't allocate memory", "alloc_failed")
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs)


def check_vocabulary(model_size: int, tokenizer_size: int, largest_id: int) -> None:
    """The sizes need not be equal: models pad their tables, and tokenizers gain tokens that no text uses."""
    padding = max(1024, model_size // 5)
    if largest_id >= model_size or not model_size - padding <= tokenizer_size <= model_size * 1.01 + 8:
        raise UserError(
            f"The tokenizer does not match the model: it has {tokenizer_size:,} tokens and gave ids up to "
            f"{largest_id:,}, but the model's vocabulary has {model_size:,}. Set `tokenizer` to the model's own."
        )
