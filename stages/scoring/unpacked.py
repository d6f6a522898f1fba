"""The `transformers` engine for a GGUF file: its weights are unpacked to floats, and scored as a checkpoint's are."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stages.gguf_file import Gguf
from stages.libraries import check_reads_gguf
from stages.messages import UserError
from stages.scoring.checkpoint import Checkpoint
from stages.scoring.context import rope_type
from stages.scoring.loaded_weights import refuse_unused

_ADVICE = "Use engine=llama_cpp, which needs the `gguf` extra."
_ROPE_FACTORS = "rope_freqs.weight"  # how Llama 3.1 and its successors store their RoPE scaling


@dataclass(frozen=True, kw_only=True)
class Unpacked(Checkpoint):
    file: Gguf

    def config(self) -> Any:
        return self.file.config()

    def load(self) -> Any:
        from transformers import AutoModelForCausalLM

        check_reads_gguf(_ADVICE)
        # The folder is empty, since transformers would also read a config or an adapter that lies beside the file.
        with tempfile.TemporaryDirectory(prefix="lmstages-") as folder:
            path = self.file.paths[0]
            if len(self.file.paths) > 1:  # transformers reads no split files
                path = Path(folder, "joined.gguf")
                self.file.join(path)
            try:
                model = self._load_with(AutoModelForCausalLM, folder, {"gguf_file": str(path)})
            except UserError as error:
                cause = str(error).partition("\n")[0]
                raise UserError(f"{cause}\nIts architecture is {self.file.architecture!r}. {_ADVICE}") from error
        self._check_all_is_used(model, applied=self._apply_rope_factors(model))
        return model

    def _apply_rope_factors(self, model: Any) -> list[str]:
        """transformers passes over this tensor. Returns its name if it was applied."""
        import torch

        rotaries = [layer for layer in model.modules() if "inv_freq" in layer._buffers]
        if self.file.architecture != "llama" or not rotaries or (factors := self.file.floats(_ROPE_FACTORS)) is None:
            return []
        for layer in rotaries:
            layer.inv_freq = layer.inv_freq / torch.from_numpy(factors).to(layer.inv_freq.device)
        return [_ROPE_FACTORS]

    def _check_all_is_used(self, model: Any, applied: list[str]) -> None:
        """transformers leaves out the tensors and settings that it does not know, and does not say so."""
        scaling = rope_type(self.file.config())
        if scaling not in (None, "none", rope_type(model.config)):
            raise UserError(f"{self.name} has {scaling} RoPE scaling, which transformers does not read. {_ADVICE}")
        tensors = [tensor for tensor in self.file.tensors if tensor.name not in applied]
        loaded = {id(weight): weight.numel() for weight in model.state_dict(keep_vars=True).values()}
        if sum(tensor.elements for tensor in tensors) > sum(loaded.values()):
            names = {tensor.name for tensor in tensors}
            refuse_unused(self.name, names - self._names_of(model) or ["output.weight"], _ADVICE)

    def _names_of(self, model: Any) -> set[str | None]:
        """The model's weights, by their names in a GGUF file."""
        import gguf

        architecture = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}[self.file.architecture]
        names = gguf.get_tensor_name_map(architecture, model.config.num_hidden_layers)
        return {names.get_name(name, (".weight", ".bias")) for name in model.state_dict()}
