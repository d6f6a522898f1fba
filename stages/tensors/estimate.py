"""The KL divergence that each tensor of a model would cause alone: estimated in the backward pass, and measured."""

import math
import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from stages.messages import UserError
from stages.models.model import LOADING, Model
from stages.models.pytorch.deferred import read
from stages.models.pytorch.forward import logits_in
from stages.scoring.cpu_products import fast_products, linear
from stages.scoring.head import compared
from stages.scoring.session import Job
from stages.tensors.backward import BackwardSession
from stages.tensors.fused import fused_rows
from stages.tensors.products import WINDOWS, Product, Stacks
from stages.tensors.swap import Swap
from stages.tensors.weights import Matrix, weights_of
from stages.util.executor import Arrays

# Positions whose terms are added before squaring, in a sliding window. Attention makes neighbours' errors add up, which
# single positions would miss. Longer runs miss less still, but are noisier.
RUN = 8
# The most nats that one position adds, which is about the loss of a blind guess. A square overstates a larger change,
# such as that of a window's first token, whose activations are huge.
MAX_KL = 10
MIN_STRETCHES = 16  # of the text, for an interval


class EstimateSession(BackwardSession):
    def __init__(self, model: Model, reference: Model, job: Job) -> None:
        super().__init__(reference, job)
        with LOADING:
            self.weights = weights_of(model, self.model, job)
        if not any(matrix.is_changed for matrix in self.weights.matrices):
            raise UserError(f"{model.label} has the very matrices of its reference, so no tensor loses anything.")
        self.stored = {one.name: one for matrix in self.weights.matrices for one in matrix.stored}
        self.stacks = Stacks(self.model)
        if self.stacks.sizes:  # nothing tells which window an expert's token is from
            if (job.batch_size or 1) > 1:
                raise UserError("A mixture of experts is estimated one window at a time. Leave out batch_size.")
            self.batch_size = 1
        scored = job.plan.scored[job.plan.scored > 0]
        self.stretches = max(1, min(math.ceil(MIN_STRETCHES / len(scored)), int(scored.min()) // RUN))

    def totals(self, windows: np.ndarray) -> Arrays:
        """`totals` by stored tensor, window and stretch; which tensors were `reached`; and each stack's tokens."""
        estimator = _Estimator(self, windows)
        with ExitStack() as hooks:
            for router, block in estimator.routers.items():
                hooks.enter_context(block.register_forward_hook(partial(estimator.on_routed, router)))
            self.backward(windows, estimator.add)
        return {"totals": estimator.totals, "reached": estimator.reached} | estimator.tokens

    def swapped_kl(self, windows: np.ndarray, groups: Sequence[list[str] | None]) -> Arrays:
        """The total KL divergence with each group of the model's tensors really swapped in."""
        totals = np.zeros(len(groups))
        with self.running():
            for some in self.passes(windows):
                own = self.forward(some, Swap(self.parameters, self.weights, []))
                for index, names in enumerate(groups):
                    states = self.forward(some, swap := Swap(self.parameters, self.weights, names))
                    head = replace(
                        self.head, weight=swap.value_of(self.head.weight), bias=swap.value_of(self.head.bias)
                    )
                    for batch, *both in zip(some, states, own, strict=True):
                        device, tokens = self.network.head_device, batch.tokens
                        theirs, ours = (one.flatten(0, 1)[tokens.positions].to(device) for one in both)
                        pieces = compared(head, theirs, self.head, ours, torch.from_numpy(tokens.targets).to(device))
                        totals[index] += sum(piece["kl"].sum().item() for piece in pieces)
        return {"kl": totals}


class _Estimator:
    """Adds up half the square of the gradient times the change in each product's output."""

    def __init__(self, session: EstimateSession, windows: np.ndarray) -> None:
        self._session, self._matrices = session, {matrix.path: matrix for matrix in session.weights.matrices}
        self._rows = {name: row for row, name in enumerate(session.stored)}
        self._places = {window: place for place, window in enumerate(windows.tolist())}
        self.totals = np.zeros((len(self._rows), len(windows), session.stretches))
        self.reached = np.zeros(len(self._rows), bool)
        self.tokens = {path: np.zeros(size, np.int64) for path, size in session.stacks.sizes.items()}
        self.routers = {one: block for path, one in self._matrices.items() if (block := _routed(session.model, path))}
        # A layer's experts take turns with its two or three stacks of matrices.
        self._difference = lru_cache(3)(lambda matrix: matrix.values() - read(matrix.reference))

    def add(self, product: Product, gradient: Tensor) -> None:
        matrix, (stack, expert) = self._matrices[product.path], Stacks.place_of(product)
        if stack in self.tokens:
            self.tokens[stack][expert] += (count := int(product.count_tokens()))
            if not count:
                return
        names = matrix.names(product.expert)
        self.reached[[self._rows[name] for name in names]] = True
        if matrix.is_changed and matrix not in self.routers:
            difference = product.same_view(self._difference(matrix))
            inputs = product.inputs
            change = difference[inputs] if product.is_lookup else linear(inputs.to(difference.dtype), difference)
            self._add_terms(matrix, names, change, gradient, product.windows)

    def on_routed(self, router: Matrix, block: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> None:
        """Measure a router by running its block again, since no gradient shows that other experts are chosen."""
        session, output, windows = self._session, logits_in(output), WINDOWS.get()
        if not output.requires_grad:
            return
        names, before = router.names(None), output.detach().clone()
        self.reached[[self._rows[name] for name in names]] = True

        def on_gradient(gradient: Tensor) -> None:
            with torch.no_grad(), fast_products(), Swap(session.parameters, session.weights, names):
                change = logits_in(block.forward(*inputs)) - before
            self._add_terms(router, names, change.flatten(0, -2), gradient.flatten(0, -2), windows)

        if router.is_changed:
            output.register_hook(on_gradient)

    def _add_terms(
        self, matrix: Matrix, names: list[str], change: Tensor, gradient: Tensor, windows: np.ndarray
    ) -> None:
        places = [self._places[window] for window in windows[: 1 if len(change) % len(windows) else None].tolist()]
        products, limit = change.float().mul_(gradient), math.sqrt(2 * MAX_KL)
        for name, columns in zip(names, fused_rows(products.shape[1], len(names), matrix.is_interleaved), strict=True):
            by_position = products[:, columns].sum(1).view(len(places), -1).clamp(-limit, limit)
            runs = functional.pad(by_position, (RUN - 1, RUN - 1)).unfold(1, RUN, 1).sum(2)
            terms = runs.cpu().double().square().numpy() / 2 / RUN  # each position is in RUN runs
            for stretch, some in enumerate(np.array_split(terms, self._session.stretches, 1)):
                self.totals[self._rows[name], places, stretch] += some.sum(1)


def _routed(reference: nn.Module, path: str) -> nn.Module | None:
    """The mixture of experts, if this is the weight of its router."""
    match = re.fullmatch(r"(.*)\.(gate|router)\.weight", path)
    return block if match and hasattr(block := reference.get_submodule(match[1]), "experts") else None
