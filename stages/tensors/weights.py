"""A model's weights, each laid out as its reference's and read only when it is needed."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stages.messages import UserError
from stages.models.context import text_setting
from stages.models.folder import StoredTensor
from stages.models.loading import Loaded
from stages.models.model import Model
from stages.models.pytorch.deferred import Deferred, is_ordinary, read
from stages.models.pytorch.forward import evaluating
from stages.models.pytorch.plain import hooks
from stages.models.pytorch.size import weight_bytes
from stages.scoring.devices import offloaded_weight
from stages.scoring.session import Job
from stages.tensors.fused import fused_rows, interleaves
from stages.tensors.products import expert_in, is_matrix
from stages.util.gguf_file import Gguf, gguf_names

MIN_COSINE = 0.3  # a rotation leaves about 0, and pruning nine weights in ten leaves over 0.5
MAX_SLOPE, MAX_RESCALED = 1.25, 0.05  # rounding and pruning rescale no row or column by so much, in such a share
MIN_LENGTH = 16  # of a row or column that is judged so; rounding alone can stretch a shorter one, such as a router's
_BLOCK = 1 << 18  # values that are compared at once, which fit in the processor's cache
_PLAIN_LAYERS = ("torch.nn.modules.", "transformers.models.", "transformers.pytorch_utils", "transformers_modules.")
NO_MEANING = "so a difference of weights means nothing. `lmstages evaluate` still measures the whole model."


class Stored(NamedTuple):
    """A tensor of the model's own file."""

    name: str
    parameters: int
    bytes: int


@dataclass(eq=False)
class Matrix:
    """A weight of the reference, and the model's values for it."""

    path: str  # the weight's name in the reference
    reference: Tensor
    read: Callable[[], Tensor]
    stored: list[Stored]  # several, if transformers fuses experts or projections. Each is an equal part of the outputs
    is_changed: bool = True
    is_transposed: bool = False  # these two say where those parts lie
    is_interleaved: bool = False

    def names(self, expert: int | None) -> list[str]:
        """The stored tensors that make the outputs of this matrix, or of one of its experts, in order."""
        return [one.name for one in self.stored if expert is None or expert_in(one.name) in (None, expert)]

    def values(self) -> Tensor:
        return self.read().detach().to(self.reference.device, self.reference.dtype)

    def with_only(self, swapped: Collection[str]) -> Tensor:
        """The reference's values, with the model's for the stored tensors of these names."""
        if all(one.name in swapped for one in self.stored):
            return self.values()
        mixed = read(self.reference).detach().clone()
        ours, theirs = (one.reshape(-1, *one.shape[-2:]) for one in (mixed, self.values()))
        ours, theirs = (one.mT if self.is_transposed else one for one in (ours, theirs))
        for expert in range(len(ours)):
            names = self.names(expert if mixed.ndim == 3 else None)
            for name, rows in zip(names, fused_rows(ours.shape[1], len(names), self.is_interleaved), strict=True):
                if name in swapped:
                    ours[expert, rows] = theirs[expert, rows]
        return mixed


class Weights(NamedTuple):
    matrices: list[Matrix]
    vectors: dict[str, Tensor]  # the norms, biases and the like that differ from the reference's, by their path there


def weights_of(model: Model, reference: nn.Module, job: Job) -> Weights:
    """The model's values for the reference's weights. A model whose differences mean nothing is refused."""
    named = dict(reference.named_parameters(remove_duplicate=False))
    weights: dict[str, Tensor] = {path: one for path, one in named.items() if is_matrix(path, one)}
    others: dict[str, Tensor] = {path: read(one).detach() for path, one in named.items() if path not in weights}
    stored = model.read_weights(job)
    if isinstance(stored, Gguf):
        _check_depth(stored.config(), reference)
        matrices, vectors = list(_in_gguf(stored, weights, reference)), _vectors_in_gguf(stored, others, reference)
    else:
        _check_depth(getattr(stored.loaded.module, "config", None), reference)
        matrices = list(_in_module(stored.loaded, weights, stored.files, stored.float_width))
        vectors = _vectors_in_module(stored.loaded, named.keys(), others)
    for matrix in matrices:
        matrix.is_changed = _checked_difference(matrix)
    found = ((path, values.detach().to(others[path])) for path, values in vectors if values.shape == others[path].shape)
    return Weights(matrices, {path: values for path, values in found if not torch.equal(values, others[path])})


def _check_depth(config: Any, reference: nn.Module) -> None:
    ours, theirs = (text_setting(one, "num_hidden_layers") or 0 for one in (config, getattr(reference, "config", None)))
    if ours > theirs:
        raise UserError(f"The model has layers that its reference lacks, {NO_MEANING}")


def _in_module(
    loaded: Loaded, weights: dict[str, Tensor], files: dict[str, StoredTensor], float_width: int | None
) -> Iterator[Matrix]:
    modules, names = _modules_of(loaded), dict[int, str]()
    for path, reference in weights.items():
        owner, _, key = path.rpartition(".")
        if (layer := modules.get(owner)) is None:
            raise UserError(f"The model has no layer {owner}, as its reference has, {NO_MEANING}")
        weight: Any = getattr(layer, key, None)
        is_packed = hasattr(layer, "quantization_scheme") or not type(layer).__module__.startswith(_PLAIN_LAYERS)
        if is_ordinary(weight) and not is_packed and not hooks(layer):
            sources = weight.sources if isinstance(weight, Deferred) else [names.setdefault(id(weight), path)]
            size = weight.numel() * min(weight.itemsize, float_width or weight.itemsize)
            stored = [
                Stored(name, weight.numel() // len(sources), files[name].bytes if name in files else size)
                for name in sources
            ]
            yield Matrix(path, reference, partial(_stored_values, layer, key, weight), stored)
            continue
        own = {name: one.bytes for name, one in files.items() if name.startswith(f"{owner}.") and "bias" not in name}
        name = max(own, key=own.__getitem__, default=path)
        stored = [Stored(name, reference.numel(), sum(own.values()) or weight_bytes(layer, float_width) or 0)]
        yield Matrix(path, reference, partial(_by_probing, loaded, layer, path, reference), stored)


def _modules_of(loaded: Loaded) -> dict[str, nn.Module]:
    model = loaded.module.get_base_model() if hasattr(loaded.module, "get_base_model") else loaded.module
    return dict(model.named_modules(remove_duplicate=False))


def _stored_values(layer: nn.Module, key: str, weight: Tensor) -> Tensor:
    return offloaded_weight(layer, key) if weight.is_meta else read(weight)


def _vectors_in_module(loaded: Loaded, known: Collection[str], paths: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
    modules = _modules_of(loaded)
    for owner in {path.rpartition(".")[0] for path in known} & modules.keys():
        bias = getattr(modules[owner], "bias", None)
        if isinstance(bias, nn.Parameter) and f"{owner}.bias" not in known and not bias.is_meta and bias.any():
            raise UserError(f"{owner} has a bias that it lacks in the reference, {NO_MEANING}")
    for path in paths:
        owner, _, key = path.rpartition(".")
        if isinstance(weight := getattr(modules.get(owner), key, None), Tensor):
            yield path, _stored_values(modules[owner], key, weight)


def _by_probing(loaded: Loaded, layer: Any, path: str, reference: Tensor) -> Tensor:
    """The matrix that a packed, masked or adapted layer applies, however the layer stores it."""
    if loaded.layers:
        loaded.layers.load_around(layer)
    with evaluating(layer):
        return _applied_matrix(loaded.module, layer, path, reference)


def _applied_matrix(model: nn.Module, layer: Any, path: str, reference: Tensor) -> Tensor:
    tensors = [*layer.parameters(), *layer.buffers(), reference]
    like = next(tensor for tensor in tensors if tensor.is_floating_point() and tensor.itemsize > 1)
    dtype = next(weight.dtype for weight in (*model.parameters(), like) if weight.is_floating_point())
    if hasattr(layer, "num_embeddings"):
        return layer(torch.arange(layer.num_embeddings, device=like.device)) / getattr(layer, "embed_scale", 1)
    if reference.ndim != 2:
        raise UserError(f"The packed experts of {path} cannot be read. Unpack the model's weights, and pass that.")
    is_transposed = hasattr(getattr(layer, "base_layer", layer), "nf")  # as GPT-2 stores its matrices
    size = getattr(layer, "in_features", None) or reference.shape[not is_transposed]
    origin, generator = layer(like.new_zeros(1, size, dtype=dtype)).float(), torch.Generator().manual_seed(0)
    matrix = layer(torch.eye(size, dtype=dtype, device=like.device)).float() - origin
    trial = torch.randn(4, size, generator=generator).to(like.device, dtype)
    expected = trial.float() @ matrix
    error = (layer(trial) - origin - expected).norm()
    says_so = getattr(getattr(layer, "quantization_scheme", None), "input_activations", None)
    if says_so or error > (1e-3 if dtype.itemsize > 2 else 3e-2) * expected.norm():
        raise UserError(f"The model quantizes the activations of {path.rpartition('.')[0]}, {NO_MEANING}")
    return matrix if is_transposed else matrix.T


def _in_gguf(file: Gguf, weights: dict[str, Tensor], reference: Any) -> Iterator[Matrix]:
    file.check_is_causal_model()
    entries, name_of = {one.name: one for one in file.tensors}, gguf_names(file)
    for path, weight in weights.items():
        layer = next(iter(re.findall(r"\d+", path)), "")
        if path.endswith("experts.gate_up_proj") and f"blk.{layer}.ffn_gate_exps.weight" in entries:
            names = [f"blk.{layer}.ffn_{part}_exps.weight" for part in ("gate", "up")]
        else:
            names = [name_of(path if path.endswith(".weight") else f"{path}.weight")]
        names = ["token_embd.weight"] if names == ["output.weight"] and "output.weight" not in entries else names
        if not set(names) <= entries.keys():
            raise UserError(f"{file.paths[0].name} has no tensor for the reference's {path}, {NO_MEANING}")

        is_interleaved = interleaves(reference.config.model_type)
        read_values = partial(_from_gguf, file, names, is_interleaved)
        found, own = read_values(Tensor.detach), read(weight)
        layouts = [one for one in _layouts(found, reference.config) if one(found.to("meta")).shape == weight.shape]
        layout = max(layouts, key=lambda one: _dot_products(one(found), own)[0].sum().item(), default=Tensor.detach)
        stored = [Stored(name, entries[name].elements, entries[name].size) for name in names]
        yield Matrix(path, weight, partial(read_values, layout), stored, True, layout is _transposed, is_interleaved)


def _from_gguf(file: Gguf, names: list[str], is_interleaved: bool, layout: Callable[[Tensor], Tensor]) -> Tensor:
    parts = [torch.from_numpy(file.values(name)) for name in names]
    return layout(torch.stack(parts, -2 if is_interleaved else -3).flatten(-3, -2) if len(parts) > 1 else parts[0])


def _vectors_in_gguf(file: Gguf, vectors: dict[str, Tensor], reference: Any) -> Iterator[tuple[str, Tensor]]:
    """The norms and biases that differ by more than the converter's own changes: another order, or one added."""
    name_of = gguf_names(file)
    for path, own in vectors.items():
        name, own = name_of(path), own.float().cpu()
        if not re.search(r"norm|bias$", name) or (stored := file.values(name)) is None or stored.shape != own.shape:
            continue
        values = torch.from_numpy(stored) - ("norm.w" in name and (stored.mean() - own.mean()).item() > 0.5) * 1
        if not torch.allclose(values.sort().values, own.sort().values, rtol=2**-7, atol=1e-6):
            forms = [layout(values[:, None]).flatten() for layout in _layouts(values[:, None], reference.config)]
            yield path, min(forms, key=lambda form: (form - own.flatten()).norm().item())


def _transposed(matrix: Tensor) -> Tensor:
    return matrix.mT


def _layouts(values: Tensor, config: Any) -> Iterator[Callable[[Tensor], Tensor]]:
    """Ways to undo what llama.cpp's converter does to the matrices of some architectures."""
    yield Tensor.detach
    yield _transposed
    for heads in {getattr(config, key, None) or 0 for key in ("num_attention_heads", "num_key_value_heads")} - {0}:
        # It interleaves the halves of each head for RoPE, and sorts a fused projection into queries, keys and values.
        for shape, axes in (((heads, -1, 2), (1, 2)), ((3, heads, -1), (0, 1))):
            if values.ndim == 2 and len(values) % (heads * (2 if axes[0] else 3)) == 0:
                yield lambda matrix, shape=shape, axes=axes: matrix.unflatten(0, shape).transpose(*axes).flatten(0, 2)  # type: ignore[misc]


def _dot_products(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """The dot products of matching rows, and those of matching columns, without a copy of either matrix."""
    step = max(1, _BLOCK * left.shape[-2] // left.numel())
    rows, columns = [], right.new_zeros((), dtype=torch.float32)
    for ours, theirs in zip(left.detach().split(step, -2), right.detach().split(step, -2), strict=True):
        products = ours.to(theirs.device, torch.float32) * theirs
        rows.append(products.sum(-1))
        columns = columns + products.sum(-2)
    return torch.cat(rows, -1), columns


def _checked_difference(matrix: Matrix) -> bool:
    """Whether the model's values differ from the reference's, in a way that can be attributed."""
    name, values, reference = matrix.stored[0].name, matrix.read().detach(), read(matrix.reference).detach()
    if values.shape != reference.shape:
        raise UserError(
            f"{name} is {list(values.shape)} here and {list(reference.shape)} in the reference, {NO_MEANING}"
        )
    values = values.to(reference)
    if torch.equal(values, reference):
        return False
    products = _dot_products(values, reference)
    own_squares, squares = _dot_products(values, values), _dot_products(reference, reference)
    if not products[0].isfinite().all():
        raise UserError(f"{name} has values that are not finite. Check the model's weights.")
    if products[0].sum() < MIN_COSINE * (own_squares[0].sum() * squares[0].sum()).sqrt():
        raise UserError(
            f"{name} is unlike the reference's: it is rotated, as by QuaRot, or from another model, {NO_MEANING}"
        )
    for product, own, square, length in zip(products, own_squares, squares, values.shape[:-3:-1], strict=True):
        is_rescaled = product > MAX_SLOPE * torch.minimum(own, square)
        if length >= MIN_LENGTH and square[is_rescaled].sum() > MAX_RESCALED * square.sum():
            raise UserError(f"{name} has rescaled rows or columns, as AWQ and SmoothQuant leave them, {NO_MEANING}")
    return True
