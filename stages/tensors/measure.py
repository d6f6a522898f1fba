"""Runs the estimate and its check over a job's windows, and makes a row for each tensor."""

import math
import re
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import nn

from stages.messages import UserError, progress
from stages.models.context import context_of
from stages.models.model import LOADING, Model
from stages.models.pytorch.forward import dtype_of, input_size
from stages.models.pytorch.plain import is_plain
from stages.scoring import batches
from stages.scoring.devices import devices_of
from stages.scoring.metrics import ratio_interval
from stages.scoring.session import Job, check_vocabulary, is_out_of_memory
from stages.tensors.estimate import RUN, Estimator, Swap, one_product_at_a_time
from stages.tensors.weights import Matrix, Stored, expert_in, matrices_of

CHECKED = slice(5)  # the tensors, from the top, that are really swapped in
MIN_STRETCHES = 16  # of the text, for an interval


def measure(model: Model, reference: Model, job: Job, checked: slice = CHECKED) -> dict[str, Any]:
    """Estimate every tensor, and swap in the `checked` ones.

    The result has `tensors`, the largest estimate first, `experts`, and the measured `kl_divergence` of the whole
    model.
    """
    with LOADING:
        module = _load_reference(reference, job)
        matrices = matrices_of(model, module, job)
    if not any(matrix.is_changed for matrix in matrices):
        raise UserError(f"{model.label} has the very matrices of its reference, so no tensor loses anything.")
    try:
        with one_product_at_a_time(module):
            return _measure(module, matrices, job, checked)
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise UserError(
                "Out of memory: a backward pass keeps a whole window's activations. Lower seqlen."
            ) from None
        raise


def _load_reference(reference: Model, job: Job) -> nn.Module:
    module = reference.load_module(job)
    if not is_plain(module) or any(type(one) is not nn.Parameter or one.is_meta for one in module.parameters()):
        raise UserError(
            f"The reference must be an unquantized model without hooks that fits in memory, and {reference.label} is "
            "not. Take the original checkpoint, with reference_dtype=bfloat16 if it is too large."
        )
    context_of(getattr(module, "config", None)).check(job.seqlen)
    check_vocabulary(input_size(module) or job.vocab_size, job.vocab_size, batches.largest_id(job.ids.values, job.plan))
    return module


def _measure(module: nn.Module, matrices: list[Matrix], job: Job, checked: slice) -> dict[str, Any]:
    plan, device = job.plan[job.plan.scored > 0], devices_of(module)[0]
    tokens, indices = int(plan.scored.sum()), range(len(plan))
    stretches = min(math.ceil(MIN_STRETCHES / len(plan)), int(plan.scored.min()) // RUN)
    estimator = Estimator(module, matrices, len(plan), max(1, stretches))
    with progress(job.title, len(plan), "window", at_once=True) as bar:
        for index in indices:
            estimator.add(torch.from_numpy(plan.window(job.ids.values, index)).to(device), int(plan.scored[index]))
            bar.update()
    stored = {one.name: one for matrix in matrices for one in matrix.stored}
    rows = [_row(one, estimator.totals.get(name), plan.scored) for name, one in stored.items()]
    rows.sort(key=lambda row: math.inf if row["kl"] is None else -row["kl"])

    top = [row for row in rows[checked] if row["kl"]]
    swaps = [Swap(module, matrices, names) for names in (stored, *([row["tensor"]] for row in top))]
    totals = np.zeros(len(swaps))
    with progress("Swapping the tensors in", len(plan), "window", at_once=True) as bar:
        for index in indices:
            window = torch.from_numpy(plan.window(job.ids.values, index)).to(device)
            logits = Swap(module, matrices, []).logits(window)[-plan.scored[index] :]
            totals += [swap.kl_total(window, logits) for swap in swaps]
            bar.update()
    for row, total in zip(top, totals[1:], strict=True):
        row["kl_measured"] = total / tokens
    facts = {"kl_divergence": totals[0] / tokens, "tokens_scored": tokens, "dtype": dtype_of(module)}
    return facts | {"tensors": rows, "experts": _experts(matrices, estimator)}


def _row(stored: Stored, totals: np.ndarray | None, scored: np.ndarray) -> dict[str, Any]:
    """A tensor's row. Its estimate is None if no token reached it."""
    kl = low = high = None
    if totals is not None:
        kl = float(totals.sum() / scored.sum())
    if totals is not None and totals.size > 1:
        tokens = np.repeat(scored / totals.shape[1], totals.shape[1])
        low, high = np.maximum(ratio_interval(totals.ravel(), tokens), 0).tolist()
    before, number, after = re.split(r"(?:^|\.)(\d+)\.|$", stored.name, maxsplit=1)
    kind = re.sub(r"\.\d+|\.q?weight\w*$", "", after if number else ".".join(before.split(".")[-2:]))
    return {
        "tensor": stored.name,
        "layer": number and int(number),
        "kind": kind,
        "parameters": stored.parameters,
        "bits": 8 * stored.bytes / stored.parameters,
        "kl": kl,
        "kl_low": low,
        "kl_high": high,
        "kl_per_byte": kl and kl / stored.bytes,
        "kl_measured": None,
    }


def _experts(matrices: list[Matrix], estimator: Estimator) -> list[dict[str, int]]:
    tokens = defaultdict[tuple[int, int], int](int)
    for matrix in (matrix for matrix in matrices if re.search(r"\d.*\bexperts\.", matrix.path)):
        layer, only = int(re.findall(r"\d+", matrix.path)[0]), expert_in(matrix.path)
        for expert in range(len(matrix.reference)) if only is None else [only]:
            tokens[layer, expert] = estimator.tokens[matrix.path, expert]
    return [{"layer": layer, "expert": expert, "tokens": count} for (layer, expert), count in tokens.items()]
