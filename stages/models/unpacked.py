"""The `transformers` engine for a GGUF file: its weights are unpacked to floats, and scored as a checkpoint's are."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from stages.gguf_file import Gguf
from stages.libraries import check_reads_gguf
from stages.messages import LoadError, UserError
from stages.models.context import rope_type
from stages.models.loading import Loaded, load_pretrained, refuse_unused
from stages.scoring.session import Job

_ADVICE = "Use engine=llama_cpp, which needs the `gguf` extra."
_ROPE_FACTORS = "rope_freqs.weight"  # how Llama 3.1 and its successors store their RoPE scaling


def load_unpacked(name: str, file: Gguf, job: Job) -> Loaded:
    from transformers import AutoModelForCausalLM

    check_reads_gguf(_ADVICE)
    # The folder is empty, since transformers would also read a config or an adapter that lies beside the file.
    with tempfile.TemporaryDirectory(prefix="lmstages-") as folder:
        path = file.paths[0]
        if len(file.paths) > 1:  # transformers reads no split files
            path = Path(folder, "joined.gguf")
            file.join(path)
        try:
            loaded = load_pretrained(name, AutoModelForCausalLM, folder, {"gguf_file": str(path)}, job)
        except LoadError as error:
            cause = str(error).partition("\n")[0]
            raise LoadError(f"{cause}\nIts architecture is {file.architecture!r}. {_ADVICE}") from error
    _check_all_is_used(name, file, loaded.module, applied=_apply_rope_factors(file, loaded.module))
    return replace(loaded, size_bytes=file.weight_bytes)


def _apply_rope_factors(file: Gguf, model: Any) -> list[str]:
    """transformers passes over this tensor. Returns its name if it was applied."""
    import torch

    rotaries = [layer for layer in model.modules() if "inv_freq" in layer._buffers]
    if file.architecture != "llama" or not rotaries or (factors := file.floats(_ROPE_FACTORS)) is None:
        return []
    for layer in rotaries:
        layer.inv_freq = layer.inv_freq / torch.from_numpy(factors).to(layer.inv_freq.device)
    return [_ROPE_FACTORS]


def _check_all_is_used(name: str, file: Gguf, model: Any, applied: list[str]) -> None:
    """transformers leaves out the tensors and settings that it does not know, and does not say so."""
    scaling = rope_type(file.config())
    if scaling not in (None, "none", rope_type(model.config)):
        raise UserError(f"{name} has {scaling} RoPE scaling, which transformers does not read. {_ADVICE}")
    tensors = [tensor for tensor in file.tensors if tensor.name not in applied]
    loaded = {id(weight): weight.numel() for weight in model.state_dict(keep_vars=True).values()}
    if sum(tensor.elements for tensor in tensors) > sum(loaded.values()):
        names = {tensor.name for tensor in tensors}
        refuse_unused(name, names - _gguf_names(file, model) or ["output.weight"], _ADVICE)


def _gguf_names(file: Gguf, model: Any) -> set[str | None]:
    """The model's weights, by their names in a GGUF file."""
    import gguf

    architecture = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}[file.architecture]
    names = gguf.get_tensor_name_map(architecture, model.config.num_hidden_layers)
    return {names.get_name(name, (".weight", ".bias")) for name in model.state_dict()}
