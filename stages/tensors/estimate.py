"""The KL divergence that each tensor would cause alone: estimated from one backward pass, and measured by swapping.

Random noise at the logits, with the covariance of the reference's own distribution, is sent back through the reference.
With g its gradient at a layer's output, and d the change of that output under the model's weights, KL is about half the
mean of (g . d)^2.

Both watch the reference's matrix products as torch runs them, so they change no weight.
"""

import math
import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from stages.models.pytorch.forward import evaluating, keeping_rope, logits_in, own_logits, set_until_exit
from stages.models.pytorch.hub_kernels import without_kernels
from stages.scoring.cpu_products import fast_products
from stages.tensors.weights import Matrix, expert_in
from stages.util.libraries import without_autocast

# Positions whose terms are added before squaring, in a sliding window. Attention makes neighbours' errors add up, which
# single positions would miss. Longer runs miss less still, but are noisier.
RUN = 8
# The most nats that one position adds, which is about the loss of a blind guess. A square overstates a larger change,
# such as that of a window's first token, whose activations are huge.
MAX_KL = 10
# Each kind of product, and the place of the weight among its arguments. Any bias is left out of a change.
_WEIGHT_AT = {functional.linear: 1, functional.embedding: 1, torch.addmm: 2}
_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
_WEIGHT_AT |= dict.fromkeys(_MATMULS, 1)


def _same_view(view: Tensor, base: Tensor, values: Tensor) -> Tensor:
    """The view of `values` that `view` is of `base`, such as a transpose or some rows, with the dtype of `base`."""
    values = values.detach()
    values = values.to(base) if values.stride() == base.stride() else torch.empty_like(base).copy_(values)
    offset = view.storage_offset() - base.storage_offset()
    return values.as_strided(view.shape, view.stride(), values.storage_offset() + offset)


def _in_float32(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    def widened(value: Any) -> Any:
        return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value

    with without_autocast(args[0].device.type):
        return function(*map(widened, args), **{name: widened(value) for name, value in kwargs.items()})


def _eager_attention_product(left: Tensor, right: Tensor) -> Tensor:
    """Multiply queries by transposed keys in float32, or attention weights by values in the values' dtype."""
    is_transposed = right.stride(-2) == 1
    return _in_float32(torch.matmul, left, right) if is_transposed else left.to(right.dtype) @ right


def _blocks(logits: Tensor) -> tuple[Tensor, ...]:
    """A few positions at a time, since a window's logits are as large as the largest weight."""
    return logits.split(16)


class _Products(TorchFunctionMode):
    """Calls `on_product` in place of each product with one of the reference's matrices."""

    def __init__(self, reference: nn.Module, matrices: Sequence[Matrix]) -> None:
        super().__init__()
        self._reference, self._by_address = reference, defaultdict(list)
        for matrix in matrices:  # a tied weight has two
            self._by_address[matrix.reference.data_ptr()].append(matrix)
        self._addresses = sorted(self._by_address)
        self._head = getattr(getattr(reference, "get_output_embeddings", lambda: None)(), "weight", None)
        # A layer's experts take turns with its two or three stacks of matrices.
        self._read_experts = lru_cache(3)(lambda matrix: matrix.read())

    def logits(self, window: Tensor) -> Tensor:
        with keeping_rope(self._reference), self:
            return own_logits(self._reference, window[None, :-1]).squeeze(0)

    def __torch_function__(self, func: Callable, types: Any, args: Sequence = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        # Attention scores are kept in float32, since rounding them to half precision can swamp their gradient.
        if func is functional.scaled_dot_product_attention:
            return _in_float32(func, *args, **kwargs).to(args[0].dtype)
        if func in _MATMULS and [one.ndim for one in args] == [4, 4]:  # batch, head and a matrix
            return _eager_attention_product(*args)
        call, place = partial(func, **kwargs), _WEIGHT_AT.get(func)
        if place is None or len(args) <= place:
            return call(*args)
        weight = args[place]
        uses = self._by_address[self._addresses[bisect_right(self._addresses, weight.data_ptr()) - 1]]
        offset = (weight.data_ptr() - uses[0].reference.data_ptr()) // weight.itemsize
        if not 0 <= offset < uses[0].reference.numel():
            return call(*args)
        matrix = uses[0] if func is functional.embedding else uses[-1]
        expert = offset // matrix.reference.stride(0) if matrix.reference.ndim > weight.ndim else None

        def theirs() -> Tensor:
            if expert is None:
                return _same_view(weight, matrix.reference, matrix.read())
            return _same_view(weight, matrix.reference[expert], self._read_experts(matrix)[expert])

        def product(values: Tensor, with_bias: bool = True) -> Tensor:
            if func is functional.linear and matrix.reference is self._head:  # `evaluate` does not round logits either
                bias = args[2] if len(args) > 2 else kwargs.get("bias")
                return _in_float32(func, args[0], values, bias if with_bias else None)
            if with_bias or func is functional.embedding:
                return call(*args[:place], values, *args[place + 1 :])
            return args[place - 1] @ (values.mT if func is functional.linear else values)

        return self.on_product(matrix, expert, weight.detach(), theirs, product)

    def on_product(self, matrix: Matrix, expert: int | None, weight: Tensor, theirs: Any, product: Any) -> Tensor:
        """`weight` is the part of the matrix that is used, and `theirs()` the same part of the model's."""
        raise NotImplementedError


class Estimator(_Products):
    def __init__(self, reference: nn.Module, matrices: Sequence[Matrix], windows: int, stretches: int) -> None:
        """Each window is cut into `stretches`, whose totals give the intervals."""
        super().__init__(reference, matrices)
        self.totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((windows, stretches)))  # by stored name
        self.tokens = Counter[tuple[str, int]]()  # that reached each expert, by the matrix's path
        self._window, self._stretches = 0, stretches
        self._generator = torch.Generator().manual_seed(0)
        self._routers = {one: block for one in matrices if (block := _block_of_router(reference, one.path))}

    def add(self, window: Tensor, scored: int) -> None:
        self._start = torch.zeros((), requires_grad=True)  # the backward pass ends here, and reaches no weight
        with torch.enable_grad(), ExitStack() as hooks:
            for router, block in self._routers.items():
                hooks.enter_context(block.register_forward_hook(partial(self._on_routed, router)))
            torch.autograd.grad(self._with_random_gradient(self.logits(window), scored), self._start)
        self._read_experts.cache_clear()
        self._window += 1

    def _with_random_gradient(self, logits: Tensor, scored: int) -> Tensor:
        """A scalar whose backward pass sends noise into the scored logits. The scalar keeps no logits in memory.

        The noise has the covariance of the gradient of a sampled token's log-probability, and lighter tails.
        """
        noise = [torch.zeros_like(logits)]
        for rows, its_noise in zip(_blocks(logits.detach()[-scored:]), _blocks(noise[0][-scored:]), strict=True):
            probabilities = rows.float().softmax(1)
            signs = torch.empty(rows.shape, dtype=torch.int8).random_(2, generator=self._generator)
            roots = probabilities.sqrt().mul_(signs.to(rows.device).mul_(2).sub_(1))
            its_noise.copy_(roots.addcmul_(probabilities, roots.sum(1, keepdim=True), value=-1))
        logits.register_hook(lambda _: noise.pop())
        return logits.sum()

    def on_product(self, matrix: Matrix, expert: int | None, weight: Tensor, theirs: Any, product: Any) -> Tensor:
        output, names = product(weight), matrix.names(expert)
        output = output if output.requires_grad else output + self._start.to(output)
        if (number := expert_in(matrix.path) if expert is None else expert) is not None:
            self.tokens[matrix.path, number] += output[..., 0].numel()
        if matrix not in self._routers and output.numel():
            self._watch(matrix, names, output, lambda: product(theirs() - weight, with_bias=False))
        return output

    def _on_routed(self, router: Matrix, block: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> None:
        """Measure a router by running its block again, since no gradient shows that other experts are chosen."""
        names, before = router.names(None), logits_in(output).detach().clone()

        def change() -> Tensor:
            with Swap(self._reference, [router], names):
                return logits_in(block.forward(*inputs)) - before

        self._watch(router, names, logits_in(output), change)

    def _watch(self, matrix: Matrix, names: list[str], output: Tensor, change: Callable[[], Tensor]) -> None:
        """Add to the totals of these tensors once the backward pass reaches `output`."""
        totals = [self.totals[name][self._window] for name in names]

        def on_gradient(gradient: Tensor) -> None:
            with torch.no_grad(), fast_products():  # torch leaves the caller's modes during a backward pass
                changed = change()
            products = changed.float().mul_(gradient).reshape(-1, len(names), gradient.shape[-1] // len(names))
            by_position = products.sum(2).T.clamp(-math.sqrt(2 * MAX_KL), math.sqrt(2 * MAX_KL))
            runs = functional.pad(by_position, (RUN - 1, RUN - 1)).unfold(1, RUN, 1).sum(2)
            terms = runs.cpu().double().square() / 2 / RUN  # each position is in RUN runs
            for total, its_terms in zip(totals, terms.numpy(), strict=True):
                total += [stretch.sum() for stretch in np.array_split(its_terms, self._stretches)]

        if matrix.is_changed:
            output.register_hook(on_gradient)


def _block_of_router(reference: nn.Module, path: str) -> nn.Module | None:
    """The mixture of experts, if this is the weight of its router."""
    match = re.fullmatch(r"(.*)\.(gate|router)\.weight", path)
    return block if match and hasattr(block := reference.get_submodule(match[1]), "experts") else None


class Swap(_Products):
    """The reference with some of the model's tensors in place of its own."""

    def __init__(self, reference: nn.Module, matrices: Sequence[Matrix], names: Collection[str]) -> None:
        super().__init__(reference, matrices)
        self._names = set(names)

    def kl_total(self, window: Tensor, reference_logits: Tensor) -> float:
        """The sum over the window's last positions, for which the reference's own logits are given."""
        logits, total = self.logits(window)[-len(reference_logits) :], 0.0
        self._read_experts.cache_clear()
        for blocks in zip(_blocks(reference_logits), _blocks(logits), strict=True):
            expected, found = (block.float().log_softmax(1) for block in blocks)
            total += ((expected - found) * expected.exp()).nansum(1).cpu().double().sum().item()
        return max(total, 0)

    def on_product(self, matrix: Matrix, expert: int | None, weight: Tensor, theirs: Any, product: Any) -> Tensor:
        is_swapped = [matrix.is_changed and name in self._names for name in matrix.names(expert)]
        if len(set(is_swapped)) == 1:
            return product(theirs() if is_swapped[0] else weight)
        both = (product(values).chunk(len(is_swapped), -1) for values in (weight, theirs()))
        return torch.cat([parts[choice] for *parts, choice in zip(*both, is_swapped, strict=True)], -1)


@contextmanager
def one_product_at_a_time(reference: nn.Module) -> Iterator[None]:
    """Evaluation mode, with each expert run apart from the others."""
    with torch.inference_mode(False), evaluating(reference), fast_products(), ExitStack() as stack:
        stack.enter_context(without_kernels(reference))
        for config in {id(one): one for layer in reference.modules() if (one := vars(layer).get("config"))}.values():
            if hasattr(config, "_experts_implementation_internal"):
                set_until_exit(stack, config, "_experts_implementation_internal", "eager")
        yield
