"""The KL divergence that each type would cause in each tensor, from the quantizer's own errors on a sample of rows."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from stages.allocation.format import Format, Layout, Sample
from stages.allocation.parts import Part
from stages.messages import UserError, progress
from stages.models.pytorch.deferred import Deferred, read
from stages.tensors.statistics import Importance, Statistics

SAMPLED_WEIGHTS = 2**15  # of a tensor of a million weights. The number grows with the cube root of the tensor's size
MIN_ROWS = 24
MAX_DIFFERENCE = 0.01  # between a row of the file and the original's, which rounding to 16 bits stays below


class _Draw(NamedTuple):
    sample: Sample
    factors: np.ndarray  # by which a sampled weight's squared error counts in the tensor's KL divergence


def price(
    target: Format, layout: Layout, module: Any, importance: Importance, weighting: bool, out: Path
) -> dict[str, dict[str, float]]:
    """The estimates by tensor and type. A tensor that the original lacks, or that no gradient reached, is left out."""
    weights, draws, parts = dict(module.named_parameters(remove_duplicate=False)), {}, {}
    for name, part in target.parts(importance).items():
        rows = part.matrix.rows[:, part.rows]
        if layout.shapes.get(name) != [*rows.shape, len(part.columns)] or not rows.any():
            continue
        first, draw = _draw(part, weights, importance.samples["tokens"])
        if np.linalg.norm(target.first_row(name) - first) <= MAX_DIFFERENCE * np.linalg.norm(first):
            parts[name], draws[name] = part, draw
    sizes = {name: np.prod(shape) for name, shape in layout.shapes.items()}
    if 2 * sum(sizes[name] for name in draws) < sum(sizes.values()):
        raise UserError(
            f"Most of the model's weights, such as {min(sizes.keys() - draws.keys())}, are not among the reference's. "
            "Set `reference` to the checkpoint that the model was converted from."
        )
    if target.has_imatrix:
        target.write_imatrix(layout, parts, weighting, importance.samples, out)

    prices: dict[str, dict[str, float]] = {name: {} for name in layout.shapes if name in draws}
    with progress("Pricing the types", len(target.TYPES), "types", at_once=True) as bar:
        for kind, rounded in target.rounded({name: draw.sample for name, draw in draws.items()}, layout, out):
            for name, values in rounded.items():
                sample, factors = draws[name]
                kl = float((np.square(values.reshape(factors.shape) - sample.values) * factors).sum(dtype=np.float64))
                if np.isfinite(kl):  # a type's scales can overflow
                    prices[name][kind] = kl
            bar.update()
    return prices


def _draw(part: Part, weights: Mapping[str, torch.Tensor], tokens: int) -> tuple[np.ndarray, _Draw]:
    """The part's first row, and a sample of its rows in proportion to their importance.

    This is priority sampling. It is unbiased, and statistics that differ in their last digits give the same rows.
    """
    matrix = part.matrix
    numbers = np.arange(matrix.rows.shape[1])[part.rows]
    importance = matrix.rows[:, part.rows].ravel().astype(np.float64)
    size = len(importance) * len(part.columns)
    count = max(MIN_ROWS, round(SAMPLED_WEIGHTS * (size / 2**20) ** (1 / 3) / len(part.columns)))
    priorities = importance / (1 - np.random.default_rng(0).random(len(importance)))
    order = np.argsort(-priorities, kind="stable")
    threshold = priorities[order[count]] if count < len(order) else 0
    drawn = np.sort(order[:count])
    experts, places = np.divmod(np.append(0, drawn), len(numbers))
    values = np.ascontiguousarray(_rows_of(matrix, weights, experts, numbers[places])[:, part.columns])
    columns = matrix.columns[experts[1:]][:, part.columns].astype(np.float64)
    shares = columns / np.maximum(columns.sum(1, keepdims=True), np.finfo(np.float64).tiny)
    factors = shares * np.maximum(importance[drawn], threshold)[:, None] / 2 / tokens
    return values[0], _Draw(Sample(values[1:], experts[1:]), factors.astype(np.float32))


def _rows_of(
    matrix: Statistics, weights: Mapping[str, torch.Tensor], experts: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    if "*" in matrix.path:
        pairs = zip(experts, rows, strict=True)
        found = torch.stack([read(weights[matrix.path.replace("*", str(expert))])[row] for expert, row in pairs])
    elif isinstance(weight := weights[matrix.path], Deferred) and weight.ndim == 2 and not matrix.is_transposed:
        found = weight.read(torch.from_numpy(rows))
    else:
        stack = read(weight).reshape(-1, *weight.shape[-2:])
        found = (stack.mT if matrix.is_transposed else stack)[experts, rows]
    return found.detach().float().cpu().numpy()
