"""MLX's folders, through mlx-lm's own converter. A type is a layer's bits and the size of its groups."""

import json
import math
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from stages.allocation.format import Format, Layout, Sample, Types
from stages.allocation.parts import Part, gguf_names_of, gguf_parts, whole, with_tied_head
from stages.messages import UserError
from stages.models.loading import explained
from stages.models.model import WEIGHTS_HASH, Model
from stages.tensors.statistics import Importance
from stages.util.external import External, Pins
from stages.util.files import json_bytes, read_json
from stages.util.libraries import library_version

TYPES_FILE = "types.json"
UNQUANTIZED = "float"
_BITS, _USUAL_GROUP = (2, 3, 4, 5, 6, 8), 64
_HEADER_ENTRY = 96  # the most bytes that a tensor takes in the header of a safetensors file, besides its name
_CONVERT = (
    'import json, sys, mlx_lm; types = json.load(open("types.json")); '
    "mlx_lm.convert(*sys.argv[1:3], quantize=True, q_bits=int(sys.argv[3]), q_group_size=32, "
    "quant_predicate=lambda path, *_: types.get(path, False))"
)


def _name_of(settings: Any) -> str:
    """The type that mlx-lm's settings for a layer stand for."""
    if not settings:
        return UNQUANTIZED
    return f"{settings['bits']}bit" + f"_g{settings['group_size']}" * (settings["group_size"] != _USUAL_GROUP)


_SETTINGS = {_name_of(one := {"bits": bits, "group_size": group}): one for bits in _BITS for group in (128, 64, 32)}


@dataclass(frozen=True)
class MlxFormat(Format):
    folder: Path

    TYPES = (*_SETTINGS, UNQUANTIZED)
    STOCK = tuple(f"{bits}bit" for bits in _BITS)
    DESTINATION = "allocated-mlx"

    def __reduce__(self) -> tuple[object, ...]:
        return MlxFormat, (self.folder,)

    @classmethod
    def of(cls, model: Model, pins: Pins) -> External:
        if library_version("mlx-lm") is None:
            raise UserError("Allocating for MLX needs mlx-lm. Install lmstages with its `mlx` extra.")
        if not isinstance(folder := model.on_disk(), Path) or "model_file" in read_json(folder / "config.json"):
            raise UserError(f"mlx-lm converts a checkpoint with no code of its own, and {model.label} is not one.")
        weights = model.weights(pins)
        key = {"weights": weights.key, "quantizer": [library_version("mlx"), library_version("mlx-lm")]}
        return External(cls(folder), key, weights.files, WEIGHTS_HASH)

    @cached_property
    def _model(self) -> Any:
        """The model in the types that the converter would give it. No weight is read until it is used."""
        import mlx.core as mx
        from mlx.utils import tree_map_with_path
        from mlx_lm.convert import MODEL_CONVERSION_DTYPES
        from mlx_lm.utils import load_model

        with explained(str(self.folder)):
            model, config = load_model(self.folder, lazy=True)
        dtype = config.get("torch_dtype") or (config.get("text_config") or {}).get("dtype")
        is_cast = getattr(model, "cast_predicate", lambda _: True)

        def cast(path: str, weight: Any) -> Any:
            is_float = mx.issubdtype(weight.dtype, mx.floating)
            return weight.astype(getattr(mx, str(dtype))) if is_float and is_cast(path) else weight

        return model.update(tree_map_with_path(cast, model.parameters())) if dtype in MODEL_CONVERSION_DTYPES else model

    @cached_property
    def _layers(self) -> dict[str, Any]:
        layers = sorted(self._model.named_modules(), key=lambda pair: pair[0])
        return {path: one for path, one in layers if hasattr(one, "to_quantized") and one.weight.shape[-1] % 32 == 0}

    def layout(self) -> Layout:
        from mlx.utils import tree_flatten

        weights, sizes, shapes = dict(tree_flatten(self._model.parameters())), dict[str, dict[str, int]](), {}
        for path, layer in self._layers.items():
            weight = layer.weight
            shapes[path] = [math.prod(weight.shape[:-2]), *weight.shape[-2:]]
            sizes[path] = {
                kind: weight.size * one["bits"] // 8 + 2 * weight.itemsize * weight.size // one["group_size"]
                for kind, one in _SETTINGS.items()
                if weight.shape[-1] % one["group_size"] == 0
            } | {UNQUANTIZED: weight.nbytes}
        stock = {kind: {path: self._stock_type(path, kind) for path in sizes} for kind in self.STOCK}
        other_bytes = sum(one.nbytes for one in weights.values()) - sum(one[UNQUANTIZED] for one in sizes.values())
        names = [*weights, *(f"{path}.scales" for path in sizes), *(f"{path}.biases" for path in sizes)]
        header = sum(len(name) + _HEADER_ENTRY for name in names)
        return Layout(shapes, sizes, stock, sum(one.size for one in weights.values()), other_bytes, 0, header)

    def _stock_type(self, path: str, kind: str) -> str:
        """Some models ask for more bits in their routers."""
        if self._layers[path].weight.shape[-1] % _USUAL_GROUP:
            return UNQUANTIZED
        predicate = getattr(self._model, "quant_predicate", None)
        own = predicate(path, self._layers[path]) if predicate else True
        return kind if own is True else _name_of(own and _SETTINGS[kind] | own)

    def parts(self, importance: Importance) -> dict[str, Part]:
        """mlx-lm keeps most names. It splits and renames as llama.cpp does, so GGUF's names join the others."""
        matrices, renamed, found = with_tied_head(importance), gguf_parts(importance), {}
        has_experts = any(matrix.is_stack for matrix in matrices.values())
        for path in (path for path in self._layers if not re.search(r"\.(gate|router)(\.\w+)?$", path)):
            if matrix := matrices.get(f"{path}.weight"):
                found[path] = whole(matrix)
            elif len(names := gguf_names_of(path, has_experts)) == 1 and (part := renamed.get(names[0])):
                found[path] = Part(part.matrix, part.rows, np.sort(part.columns))
        return found  # without the routers, since no gradient shows that other experts would be chosen

    def first_row(self, name: str) -> np.ndarray:
        import mlx.core as mx

        weight = self._layers[name].weight
        return np.array(weight.reshape(-1, weight.shape[-1])[0].astype(mx.float32))

    def rounded(
        self, samples: Mapping[str, Sample], layout: Layout, out: Path
    ) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
        import mlx.core as mx

        def through(kind: str, name: str) -> np.ndarray:
            values = mx.array(samples[name].values).astype(self._layers[name].weight.dtype)
            if settings := _SETTINGS.get(kind):
                values = mx.dequantize(*mx.quantize(values, **settings), **settings)  # type: ignore[arg-type]
            return np.array(values.astype(mx.float32))

        for kind in self.TYPES:
            yield kind, {name: through(kind, name) for name in samples if kind in layout.sizes[name]}

    @staticmethod
    def write_types(types: Types, out: Path) -> None:
        (out / TYPES_FILE).write_bytes(json_bytes({path: _SETTINGS.get(kind, False) for path, kind in types.items()}))

    def command(self, stock: str, destination: Path) -> list[str]:
        return [sys.executable, "-c", _CONVERT, str(self.folder), str(destination), str(_SETTINGS[stock]["bits"])]

    def read_back(self, destination: Path) -> tuple[Types, int]:
        """The size is that of the weights' files."""
        settings = json.loads((destination / "config.json").read_bytes())["quantization"]
        size = sum(path.stat().st_size for path in destination.glob("*.safetensors"))
        return {path: _name_of(settings.get(path)) for path in self._layers}, size


FORMAT = MlxFormat
