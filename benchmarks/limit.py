"""A device's limit, which is its sustained rate on matrix products, and the work that scoring cannot avoid."""

import numpy as np
import torch

from benchmarks.measure import timed
from stages.scoring.cpu_products import onednn_linear


def sustained_rate(product, size, repeats, **tensor_options):
    """The FLOP/s of square products. They run once before, to warm the device up."""
    inputs, weight = torch.randn(2, size, size, **tensor_options)

    def products():
        for _ in range(repeats):
            out = product(inputs, weight)
        out[0, 0].item()

    products()
    return repeats * 2 * size**3 / timed(products).seconds


def cpu_limit():
    """The rate in float32 of the faster of torch's BLAS and oneDNN."""
    return max(sustained_rate(product, 2048, 6) for product in (torch.nn.functional.linear, onednn_linear))


def body_operations(model, lengths, known=0):
    """The FLOP of the linear layers and causal attention, for inputs whose first `known` tokens have run already."""
    config, tables = model.config, [layer for layer in model.modules() if isinstance(layer, torch.nn.Embedding)]
    matrices = sum(weight.numel() for weight in model.base_model.parameters() if weight.ndim == 2)
    weights = matrices - sum(table.weight.numel() for table in tables)
    lengths, known = np.asarray(lengths, np.float64), np.asarray(known, np.float64)
    attention = config.num_hidden_layers * config.hidden_size * (lengths**2 - known**2)
    return 2 * float((weights * (lengths - known) + attention).sum())


def head_operations(model, scored_tokens):
    return 2 * float(scored_tokens) * model.config.vocab_size * model.config.hidden_size


def share_of_cpu_limit(operations, seconds):
    limit = cpu_limit()
    return f"{operations / seconds / limit:.0%} of the limit of {limit / 1e9:.0f} GFLOP/s"
