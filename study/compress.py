"""A short GPTQ: python compress.py ORIGINAL SAMPLES BITS OUT. Put your own method in `quantize`.

The weights are rounded, but saved in their usual type, so the folder is as large as the original.
"""

import sys

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

GROUP = 128  # inputs that share a scale
DAMPING = 0.01


def input_products(model, layers, samples):
    """For each layer, the sum of x xᵀ over its inputs x on the calibration samples."""
    products = dict.fromkeys(layers, 0)

    def add(layer, arguments):
        inputs = arguments[0].flatten(0, -2).float()
        products[layer] = products[layer] + inputs.T @ inputs

    hooks = [layer.register_forward_pre_hook(add) for layer in layers]
    for ids in samples:
        model.base_model(ids[None].to(model.device))
    for hook in hooks:
        hook.remove()
    return products


def quantize(weight, products, bits):
    """Round a matrix of [outputs, inputs] one column at a time. Later columns make up for each column's error."""
    weight, levels = weight.float().clone(), 2**bits - 1
    damped = products + DAMPING * products.diagonal().mean() * torch.eye(len(products), device=weight.device)
    factor = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(damped.double())), upper=True).float()
    for start in range(0, weight.shape[1], GROUP):
        group, rows = weight[:, start : start + GROUP], factor[start : start + GROUP, start:]
        low = group.amin(1)
        step = ((group.amax(1) - low) / levels).clamp_min(1e-12)
        errors = torch.empty_like(group)
        for index in range(group.shape[1]):
            rounded = ((group[:, index] - low) / step).round().clamp(0, levels) * step + low
            errors[:, index] = (group[:, index] - rounded) / rows[index, index]
            group[:, index:] -= errors[:, index, None] * rows[index, index : group.shape[1]]
        weight[:, start + GROUP :] -= errors @ rows[:, GROUP:]
    return weight


@torch.no_grad()
def main(original, samples, bits, out):
    model = AutoModelForCausalLM.from_pretrained(original).to("cuda" if torch.cuda.is_available() else "cpu")
    layers = [layer for layer in model.base_model.modules() if isinstance(layer, torch.nn.Linear | Conv1D)]
    ids = torch.from_numpy(np.load(f"{samples}/input_ids.npy"))
    for layer, products in input_products(model, layers, ids).items():
        weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight  # GPT-2 stores its matrices transposed
        weight.copy_(quantize(weight, products, int(bits)))
    model.save_pretrained(out)
    AutoTokenizer.from_pretrained(original).save_pretrained(out)


if __name__ == "__main__":
    main(*sys.argv[1:])
