"""Which rows of which matrix of a checkpoint become each tensor of a GGUF file."""

import re
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from stages.tensors.fused import fused_rows, interleaves
from stages.tensors.statistics import Importance, Statistics

EMBEDDINGS, HEAD = "token_embd.weight", "output.weight"
_PROJECTIONS = {
    **dict.fromkeys(("gate_up_proj", "input_linear"), ("gate", "up")),
    **dict.fromkeys(("gate_proj", "w1"), ("gate",)),
    **dict.fromkeys(("up_proj", "w3", "fc1"), ("up",)),
    **dict.fromkeys(("down_proj", "output_linear", "w2", "fc2"), ("down",)),
}
_OF_EXPERTS = re.compile(r"\.(?:experts(?:\.\*)?|switch_mlp|block_sparse_moe)\.(\w+)$")
_OF_A_SHARED_MLP = re.compile(r"\.shared_mlp\.(\w+)$")
# The `gguf` package lists these under another architecture's tensor too.
_USUAL = {"model.layers.{bid}.feed_forward.down_proj": "blk.{bid}.ffn_down"}


@dataclass(frozen=True)
class Part:
    matrix: Statistics
    rows: slice
    columns: np.ndarray  # in the order of the file


def whole(matrix: Statistics) -> Part:
    return Part(matrix, slice(None), np.arange(matrix.columns.shape[1]))


def gguf_parts(importance: Importance, has_own_head: bool = False) -> dict[str, Part]:
    """The parts by their names in a GGUF file. Tied embeddings count as the head too, unless the file has its own."""
    parts = {}
    has_experts = any(matrix.is_stack for matrix in importance.matrices.values())
    for path, matrix in (importance.matrices if has_own_head else with_tied_head(importance)).items():
        names, part = (
            gguf_names_of(path, has_experts),
            replace(whole(matrix), columns=_column_order(matrix, importance)),
        )
        if len(names) == 2 and matrix.is_stack:  # the converter can keep the two fused
            parts[names[0].replace("gate", "gate_up")] = part
        all_rows = fused_rows(matrix.rows.shape[1], len(names) or 1, interleaves(importance.settings["model_type"]))
        parts |= {name: replace(part, rows=rows) for name, rows in zip(names, all_rows, strict=False)}
    return parts


def with_tied_head(importance: Importance) -> dict[str, Statistics]:
    """The matrices, with a tied head's statistics added to those of the embeddings."""
    matrices = dict(importance.matrices)
    for head in importance.matrices.values():
        if table := matrices.get(head.tied_to or ""):
            sums = {name: getattr(table, name) + getattr(head, name) for name in ("rows", "columns", "plain")}
            matrices[table.path] = replace(table, **sums)
    return matrices


def gguf_names_of(path: str, has_experts: bool) -> list[str]:
    """The tensors that llama.cpp's converter makes of a matrix, in the order of their rows."""
    path = re.sub(r"^(model\.)?language_model\.(model\.)?(?!lm_head)", "model.", path).removesuffix(".weight")
    layer = next(iter(re.findall(r"\.(\d+)\.", path)), "")
    for pattern, suffix in ((_OF_EXPERTS, "_exps"), (_OF_A_SHARED_MLP, "_shexp" * has_experts)):
        if (match := pattern.search(path)) and match[1] in _PROJECTIONS:
            return [f"blk.{layer}.ffn_{projection}{suffix}.weight" for projection in _PROJECTIONS[match[1]]]
    key = path.replace(f".{layer}.", ".{bid}.", 1) if layer else path
    name = _known_names().get(key) or _known_names().get(key.partition(".")[2])
    return [f"{name.format(bid=layer)}.weight"] if name else []


@cache
def _known_names() -> dict[str, str]:
    """The converter's table for all architectures at once, since only its own code knows a checkpoint's."""
    from gguf import TENSOR_NAMES, TensorNameMap

    table = TensorNameMap.mappings_cfg | TensorNameMap.block_mappings_cfg
    pairs = [(key, TENSOR_NAMES[kind]) for kind, keys in table.items() for key in keys]
    return {key: name for key, name in reversed(pairs) if "norm" not in name} | _USUAL


def _column_order(matrix: Statistics, importance: Importance) -> np.ndarray:
    """The converter sorts the value heads of Qwen 3.5's linear attention otherwise."""
    order, settings = np.arange(matrix.columns.shape[1]), importance.settings
    if not (matrix.path.endswith("linear_attn.out_proj.weight") and str(settings["model_type"]).startswith("qwen3_5")):
        return order
    keys = settings["linear_num_key_heads"]
    return order.reshape(keys, settings["linear_num_value_heads"] // keys, -1).swapaxes(0, 1).ravel()
