"""The size of a loaded model: the bytes that its weights take, the parameters that they stand for, and its zeros."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from stages.models.folder import NOT_A_WEIGHT
from stages.models.pytorch.deferred import Deferred, is_ordinary, read
from stages.scoring.devices import offloaded_weight

COUNTED_AT_ONCE = 2**22  # values
ZeroCounts = dict[nn.Module, tuple[int, int] | None]  # by module, from `count_zeros`


def stored_values(value: Any) -> Iterator[Any]:
    """The ordinary tensors and other values that an entry of a state dict is made of."""
    if isinstance(value, tuple | list):
        for item in value:
            yield from stored_values(item)
    elif hasattr(value, "__tensor_flatten__"):
        yield from stored_values([getattr(value, name) for name in value.__tensor_flatten__()[0]])
    elif isinstance(value, Tensor) and value.is_sparse:
        yield from (value._indices(), value._values())
    else:
        yield value


def weight_bytes(model: nn.Module, stored_width: int | None = None) -> int | None:
    """The bytes of the weights in `state_dict`, with tied ones counted once.

    `stored_width` is the bytes of a value in the checkpoint that the model came from. Widening a weight on loading adds
    nothing to it, so no floating-point parameter counts as wider than that.
    """
    state = model.state_dict(keep_vars=True)
    masks = {f"{name.removesuffix('_orig')}_mask" for name in state if name.endswith("_orig")}  # of torch's `prune`
    sizes, copy = {}, _offloaded_copy(model)
    for name, value in state.items():
        if (
            name in masks
            or (value is copy and copy is not None)
            or (NOT_A_WEIGHT.search(name) and not isinstance(value, nn.Parameter))
        ):
            continue
        widest = stored_width if is_ordinary(value) and value.is_floating_point() else None
        for tensor in stored_values(value):
            if isinstance(tensor, Tensor):
                sizes[_identity(tensor)] = tensor.numel() * min(tensor.element_size(), widest or tensor.element_size())
    return sum(sizes.values()) or None


def tied_names(model: nn.Module) -> list[list[str]]:
    """For each parameter, all of its names."""
    names = defaultdict(list)
    for name, weight in model.named_parameters(remove_duplicate=False):
        names[id(weight)].append(name)
    return list(names.values())


def count_parameters(model: nn.Module) -> int | None:
    """The weights that the model had before any were packed, without scales. None if a packed layer does not say."""
    counts: dict[int, int] = {}
    for layer in model.modules():
        tensors = [*layer.parameters(False), *layer.buffers(False)]
        if (size := _matrix_size(layer)) is not None:
            weight, bias = getattr(layer, "weight_orig", getattr(layer, "weight", None)), getattr(layer, "bias", None)
            counts[id(weight if isinstance(weight, nn.Parameter) else layer)] = size
            if isinstance(bias, Tensor):
                counts[id(bias)] = bias.numel()
        elif any(_is_packed(tensor) for tensor in tensors):
            return None
        else:
            counts |= {id(weight): weight.numel() for weight in layer.parameters(False)}
    counts.pop(id(_offloaded_copy(model)), None)
    return sum(counts.values()) or None


def _offloaded_copy(model: Any) -> Tensor | None:
    """The head's weight, if it is tied to the embeddings but offloading has given each layer a stand-in of its own."""
    if not any(weight.is_meta for weight in model.parameters()) or not hasattr(model, "get_output_embeddings"):
        return None
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    table, head = weights = [getattr(layer, "weight", None) for layer in layers]
    if table is head or not all(map(is_ordinary, weights)):
        return None
    first, second = (offloaded_weight(one, "weight") if one.weight.is_meta else one.weight.cpu() for one in layers)
    return head if torch.equal(first, second.to(first)) else None


def sparsity(model: nn.Module, head: nn.Module | None, known: ZeroCounts | None = None) -> float | None:
    """The share of zeros in the linear layers and experts. None if some are packed, or have an adapter beside them."""
    zeros = total = 0
    for name, layer in model.named_modules():
        if layer is not head and not name.endswith("lm_head"):
            counts = known[layer] if known and layer in known else count_zeros(layer)
            if counts is None or (counts[1] and "lora_" in name):
                return None
            zeros, total = zeros + counts[0], total + counts[1]
    return zeros / total if total else None


def count_zeros(layer: nn.Module) -> tuple[int, int] | None:
    """The zeros and all the values in the module's own matrices. None if they are packed."""
    zeros = total = 0
    for key, weight in {} if isinstance(layer, nn.Embedding | nn.modules.conv._ConvNd) else _matrices(layer).items():
        if not (type(weight) is Tensor or is_ordinary(weight)) or not weight.is_floating_point():
            return None
        dense = (offloaded_weight(layer, key) if weight.is_meta else read(weight)).detach().to_dense()
        zeros += dense.numel() - _count_nonzero(dense)
        total += dense.numel()
    return zeros, total


def _count_nonzero(weight: Tensor) -> int:
    """Count a block at a time, since CUDA's kernel takes nine bytes for each value that it is given."""
    matrices = weight if weight.ndim == 3 else [weight]
    step = max(1, COUNTED_AT_ONCE // max(1, weight.shape[-1]))
    blocks = (block for matrix in matrices for block in matrix.split(step))
    return int(sum(torch.count_nonzero(block.float() if block.itemsize == 1 else block) for block in blocks))


def _matrices(layer: nn.Module) -> dict[str, Any]:
    """A linear layer's matrix as it is used, so with any mask applied, or the stacked matrices of experts."""
    if _matrix_size(layer) is not None:
        return {"weight": getattr(layer, "weight", None)}
    return {name: weight for name, weight in layer.named_parameters(recurse=False) if weight.ndim == 3}


def _matrix_size(layer: nn.Module) -> int | None:
    """The size of a linear layer's or an embedding's matrix, however it is stored."""
    if any(_matrix_size(inner) is not None for inner in layer.children()):  # a wrapper, such as an adapter's
        return None
    weight = getattr(layer, "weight", None)
    if weight is not None and is_ordinary(weight) and weight.is_floating_point() and weight.ndim > 1:
        return weight.numel()  # pruning can leave the stated sizes out of date
    for names in (("in_features", "out_features"), ("num_embeddings", "embedding_dim")):
        rows, columns = (getattr(layer, name, None) for name in names)
        if isinstance(rows, int) and isinstance(columns, int):
            return rows * columns
    return None


def _is_packed(tensor: Tensor) -> bool:
    """A matrix of integers. Position ids are int64, and the square masks of older models have four dimensions."""
    return tensor.ndim in (2, 3) and tensor.dtype in (torch.uint8, torch.int8, torch.int16, torch.int32)


def _identity(tensor: Tensor) -> Any:
    has_address = not tensor.is_meta and not isinstance(tensor, Deferred) and tensor.layout == torch.strided
    return (tensor.device, tensor.data_ptr(), tensor.numel()) if has_address else id(tensor)
