"""Checks that loading gave a model all of its weights, and used all that the checkpoint has."""

import re
from collections.abc import Iterable
from typing import Any

from stages.libraries import mismatched_names
from stages.messages import UserError
from stages.scoring.context import text_setting

# Tables that older versions saved, and that a model now computes.
_COMPUTED = re.compile(
    r"(^|\.)(inv_freq|cos_cached|sin_cached|position_ids|causal_mask|masked_bias|_extra_state|_float_tensor"
    r"|(attn|attention)\.bias)$"
)
_OF_A_QUANTIZER = re.compile(r"scale|zero|quant|amax|packed|lora_")
_DRAFT_LAYERS = ("num_nextn_predict_layers", "num_mtp_modules", "mtp_num_hidden_layers")


def check_loading(name: str, model: Any, report: dict[str, Any]) -> list[str]:
    """Refuse a model that is not its checkpoint. Returns a warning if separate parts of the checkpoint went unused."""
    if misshapen := mismatched_names(report):
        raise UserError(
            f"{name} has weights of other shapes than its config.json gives, such as {misshapen[0]}. "
            "Save the config and the weights together, with save_pretrained."
        )
    if missing := sorted(report["missing_keys"]):
        raise UserError(
            f"{name} lacks {len(missing)} of the weights of {type(model).__name__}, such as {missing[0]}, so "
            "random ones would be scored. Save the whole causal language model; if another library packed its "
            "weights, load it with that library and pass it to stages.perplexity."
        )
    unused = sorted(key for key in report["unexpected_keys"] if not _COMPUTED.search(key))
    refuse_unused(name, [key for key in unused if not _is_a_separate_part(key, model)])
    if not unused:
        return []
    return [f"Loading left out {len(unused)} tensors that are no part of the language model, such as {unused[0]}."]


def refuse_unused(name: str, unused: Iterable[str], advice: str | None = None) -> None:
    if unused := sorted(unused):
        advice = advice or (
            "Its config must describe all of its weights, quantized ones included. Otherwise load it with the library "
            "that wrote it, and pass it to stages.perplexity."
        )
        raise UserError(
            f"Loading {name} left {len(unused)} of its tensors unused, such as {unused[0]}, so the figure would not "
            f"be this model's own. {advice}"
        )


def _is_a_separate_part(key: str, model: Any) -> bool:
    """Whether the tensor belongs to a module beside the language model, such as a draft head or a vision tower."""
    from torch import nn

    owner, path = model, key.split(".")
    if not hasattr(model, path[0]) and hasattr(model.base_model, path[0]):  # saved without the outer model's prefix
        owner = model.base_model
    while path[0] in dict(owner.named_children()) and len(path) > 1:
        owner = owner.get_submodule(path.pop(0))
    if isinstance(owner, nn.ModuleList):  # a layer past the last
        return any(text_setting(model.config, name) for name in _DRAFT_LAYERS)
    is_whole_model = hasattr(owner, "base_model_prefix")
    return is_whole_model and len(path) > 1 and not _OF_A_QUANTIZER.search(path[0])
