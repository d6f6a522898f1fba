"""The transformers config that a GGUF file describes. Each of the file's settings is applied, or the file is refused.

transformers reads only some keys of each architecture, and silently keeps its own defaults for the rest.
"""

from typing import Any

from stages.messages import UserError
from stages.util.gguf_file import Gguf

ADVICE = "Use llama.cpp, as with engine=llama_cpp."
# Each key of the file, and the names that config classes have for it.
_ATTRIBUTES = {
    "feed_forward_length": ("intermediate_size", "n_inner", "ffn_hidden_size"),
    "attention.head_count": ("num_attention_heads",),
    "attention.head_count_kv": ("num_key_value_heads", "num_kv_heads"),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps", "norm_eps", "layer_norm_epsilon"),
    "attention.layer_norm_epsilon": ("layer_norm_eps", "layer_norm_epsilon", "norm_epsilon", "norm_eps"),
    "attention.sliding_window": ("sliding_window",),
    "attn_logit_softcapping": ("attn_logit_softcapping",),
    "final_logit_softcapping": ("final_logit_softcapping",),
    "expert_count": ("num_experts", "num_local_experts"),
    "expert_used_count": ("num_experts_per_tok",),
    "expert_feed_forward_length": ("moe_intermediate_size", "intermediate_size"),
    "expert_shared_feed_forward_length": ("shared_expert_intermediate_size",),
    "full_attention_interval": (),
}
# The tensors' shapes fix these, and a tensor of another shape is refused.
_SHAPES = ["block_count", "embedding_length", "vocab_size", "attention.value_length", "shortconv.l_cache"]
_SHAPES += [f"ssm.{one}" for one in ("conv_kernel", "inner_size", "state_size", "time_step_rank", "group_count")]
# These change nothing in llama.cpp. StableLM's residual follows from its tensors.
_UNUSED = ("tensor_data_layout", "rope.scaling.finetuned", "use_parallel_residual", "nextn_predict_layers")
_FIXED = {"attention.causal": True, "ssm.dt_b_c_rms": False, "expert_gating_func": 2, "expert_weights_scale": 1}
_ROPE = {"rope.scaling.factor": "factor", "rope.scaling.original_context_length": "original_max_position_embeddings"}
_ROPE |= {"rope.scaling.yarn_beta_fast": "beta_fast", "rope.scaling.yarn_beta_slow": "beta_slow"}
_LARGEST_GEMMA = {"gemma2": 46, "gemma3": 62}  # by its layers. It alone does not scale queries by a head's width


def config_of(file: Gguf, name: str, path: str, empty_folder: str) -> Any:
    from transformers import CONFIG_MAPPING, AutoConfig, PretrainedConfig

    values = {"pad_token_id": None} | PretrainedConfig.get_config_dict(empty_folder, gguf_file=path)[0]
    usual, prefix = CONFIG_MAPPING[values["model_type"]](), f"{file.architecture}."
    left = {key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)}
    left = {key: value for key, value in left.items() if key not in (*_SHAPES, *_UNUSED) and _FIXED.get(key) != value}
    if (context := left.pop("context_length", None)) and hasattr(usual, "max_position_embeddings"):
        values[usual.attribute_map.get("max_position_embeddings", "max_position_embeddings")] = context
    width, heads = file.setting("embedding_length"), file.setting("attention.head_count")
    if heads and isinstance(heads, int):
        head = left.pop("attention.key_length", None) or width // heads
        values |= {"head_dim": head} if head * heads != width or "head_dim" in vars(usual) else {}
        values |= _rope(left, usual, head) | _implied(file, head)
    for key in [key for key in left if key in _ATTRIBUTES]:
        attribute = next((one for one in _ATTRIBUTES[key] if hasattr(usual, one)), None)
        if _is_handled(key, left[key], attribute, values, file):
            del left[key]
        elif attribute and not isinstance(left[key], list):
            values[usual.attribute_map.get(attribute, attribute)] = left.pop(key) or None
    if left:
        key, value = next(iter(left.items()))
        raise UserError(f"{name} sets {prefix}{key} to {str(value)[:40]}, which transformers cannot apply. {ADVICE}")
    return AutoConfig.for_model(**values)


def _is_handled(key: str, value: Any, attribute: str | None, values: dict[str, Any], file: Gguf) -> bool:
    """Whether a key needs no attribute set: transformers has read it in its own way, or the model works so anyway."""
    if key == "attention.head_count_kv":
        is_by_layer = file.architecture == "lfm2" and len({*value} - {0}) == 1  # a layer with none has no attention
        return is_by_layer or (attribute is None and value in (0, file.setting("attention.head_count")))
    if key == "feed_forward_length":
        return attribute is None or not value  # the tensors' shapes then decide
    if key == "full_attention_interval":
        return key in values
    return attribute is None and not value  # such as a window of 0, which is none


def _rope(left: dict[str, Any], usual: Any, head: int) -> dict[str, Any]:
    """Takes the keys of RoPE that it applies out of `left`. Where the file has none, llama.cpp's default applies."""
    if not any(getattr(usual, name, None) for name in ("rope_theta", "rope_parameters")):
        return {}
    values: dict[str, Any] = {"rope_theta": left.pop("rope.freq_base", 10000.0), "rope_scaling": None}
    values["partial_rotary_factor"] = left.pop("rope.dimension_count", head) / head
    if usual.model_type.startswith("gemma3"):
        values["rope_local_base_freq"] = left.pop("rope.freq_base_swa", 10000.0)
    if "qwen3_5" in usual.model_type and left.pop("rope.dimension_sections", None):
        return {}  # transformers has read all these. Any scaling is left, and so is refused
    kind = left.get("rope.scaling.type", "linear" if "rope.scaling.factor" in left else "none")
    if kind == "none" or (kind in ("linear", "yarn") and "rope.scaling.factor" in left):
        left.pop("rope.scaling.type", None)
        scaling = {name: left.pop(key) for key, name in _ROPE.items() if key in left}
        if kind != "none":
            values["rope_scaling"] = {"rope_type": kind} | (
                scaling if kind == "yarn" else {"factor": scaling["factor"]}
            )
    return values


def _implied(file: Gguf, head: int) -> dict[str, Any]:
    """What llama.cpp assumes of an architecture where no key says so, and transformers assumes otherwise."""
    if file.architecture in _LARGEST_GEMMA:
        is_largest = file.setting("block_count") == _LARGEST_GEMMA[file.architecture]
        by_width = file.setting("embedding_length") // file.setting("attention.head_count")
        return {"query_pre_attn_scalar": by_width if is_largest else head}
    return {}


def check_rope(file: Gguf, name: str, model: Any) -> None:
    """Some classes take a share of each head for RoPE in their config, and then rotate the whole head."""
    rotated = {2 * len(table) for key, table in model.named_buffers() if key.endswith("inv_freq")}
    if (stated := file.setting("rope.dimension_count")) and rotated - {stated}:
        raise UserError(f"{name} rotates {stated} values of each head, which transformers cannot apply. {ADVICE}")
