"""A session that sends noise back through a model, and gives totals for each tensor.

The noise at the logits has the covariance of the model's own distribution. With g its gradient at a layer's output, a
small change d of that output causes a KL divergence of about half the mean of (g . d)^2. A window's noise depends only
on its place in the plan, so batches, parts and machines change no total.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.checkpoint import checkpoint

from stages.messages import UserError
from stages.models.budget import Budget, usable_bytes
from stages.models.context import text_setting
from stages.models.model import Model
from stages.models.pytorch.deferred import read
from stages.models.pytorch.forward import evaluating, restore_at_exit, set_until_exit
from stages.models.pytorch.hub_kernels import without_kernels
from stages.models.pytorch.plain import is_plain
from stages.models.pytorch.session import TorchSession
from stages.scoring import batches
from stages.scoring.cpu_products import fast_products, linear
from stages.scoring.devices import upload
from stages.scoring.head import WHOLE_LOGITS, Head, float32_product
from stages.scoring.session import Job, Session, is_out_of_memory
from stages.tensors.products import WINDOWS, Parameters, Product, WatchedProducts, Watcher
from stages.util.executor import Arrays
from stages.util.libraries import without_autocast

MAX_PARTS = 32  # each part's totals are saved, and those of a large mixture take a gigabyte
_HEAD_ROWS = 8192  # that are read at once
_SIGN_OFFSETS = 2**20  # a position's random signs are a stretch of one long table, and start at one of so many places


class Batch(NamedTuple):
    """Windows of one length, since padding would count among a layer's inputs."""

    windows: np.ndarray
    tokens: batches.Batch


class BackwardSession(Session):
    def __init__(self, original: Model, job: Job) -> None:
        self.job = job = replace(job, has_choices=False)
        session = original.start(job)
        assert isinstance(session, TorchSession)
        self._session, self.facts, self.model = session, session.facts, session.network.model
        is_ordinary = is_plain(self.model) or job.options.trust_remote_code
        is_quantized = not job.options.engine and text_setting(
            getattr(self.model, "config", None), "quantization_config"
        )
        if not is_ordinary or is_quantized or any(weight.is_meta for weight in self.model.parameters()):
            raise UserError(
                "The backward pass needs an unquantized model without hooks or offloaded weights, and "
                f"{original.label} is not one. Name the original checkpoint, and leave out device=auto."
            )
        self.parameters, self.network = Parameters(self.model), session.network
        if session.head.weight is None:
            self.network = replace(self.network, head=Head(session.head.width), output_layer=None)
        self.head = replace(self.network.head, exact=True, max_logits=session.head.max_logits)
        self.batch_size = job.batch_size
        self._plan_memory()

    def _plan_memory(self) -> None:
        """A backward pass keeps every layer's activations. If those do not fit, it runs each layer a second time."""
        session, config = self._session, getattr(self.model, "config", None)
        lists = [module for module in self.model.modules() if isinstance(module, nn.ModuleList)]
        largest: Any = max(lists, key=lambda one: sum(weight.numel() for weight in one.parameters()), default=[])
        self._stack = session.layers.stack if session.layers else list(largest)
        token_bytes = Budget.of(config, self.job, self.facts.dtype).token_bytes * max(1, len(self._stack))
        fitting = min(usable_bytes(str(device)) for device in session.devices) // token_bytes
        self._recomputes = bool(session.layers) or fitting < batches.input_lengths(self.job.plan).max()
        self._batch_tokens = session.batch_tokens if session.layers else min(session.batch_tokens, fitting)
        self._pass_tokens = session.pass_tokens(kept_states=len(self._stack))

    @property
    def part_tokens(self) -> int:  # type: ignore[override]
        return max(self._session.part_tokens // 3, int(self.job.plan.length.sum()) // MAX_PARTS)

    @abstractmethod
    def totals(self, windows: np.ndarray) -> Arrays:
        """Call `backward` with a new watcher, and return what that has added up."""

    def score(self, windows: np.ndarray) -> Arrays:
        while True:
            try:
                return self.totals(windows)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            self._back_off(windows)  # outside the handler, whose traceback holds the batch's tensors

    def backward(self, windows: np.ndarray, watcher: Watcher) -> None:
        products = WatchedProducts(self.parameters, watcher)
        with self.running(), ExitStack() as stack:
            if self._recomputes:
                self._recompute_layers(stack, products)
            for some in self.passes(windows):
                with torch.enable_grad():
                    states = self.forward(some, products)
                gradients = list(map(partial(self._gradient, watcher), states, some))
                torch.autograd.backward(states, gradients)  # the newest work goes first, so each layer is read once
                del states, gradients

    @contextmanager
    def running(self) -> Iterator[None]:
        """Evaluation mode, with frozen weights and each expert run apart. The model is as it was afterwards."""
        with torch.inference_mode(False), evaluating(self.model), without_kernels(self.model), ExitStack() as stack:
            for weight in (weight for weight in self.model.parameters() if weight.requires_grad):
                set_until_exit(stack, weight, "requires_grad", False)
            configs = {id(one): one for layer in self.model.modules() if (one := vars(layer).get("config"))}
            for config in configs.values():
                if hasattr(config, "_experts_implementation_internal"):
                    set_until_exit(stack, config, "_experts_implementation_internal", "eager")
            yield

    def passes(self, windows: np.ndarray) -> Iterator[list[Batch]]:
        """The batches that go through the layers together."""
        plan = self.job.plan
        lengths = batches.input_lengths(plan[windows])
        spans = list(batches.spans(lengths, self._batch_tokens, self.batch_size, lengths))
        ropes = self._session.rope_groups(lengths)
        for _, group in groupby(spans, lambda span: ropes[span.start]):
            some = [Batch(windows[span], batches.gather(self.job.ids.values, plan[windows[span]])) for span in group]
            sizes = np.array([batch.tokens.inputs.size for batch in some])
            yield from (some[span] for span in batches.unpadded_spans(sizes, self._pass_tokens))

    def forward(self, some: Sequence[Batch], mode: AbstractContextManager[Any]) -> list[Tensor]:
        """The states of each batch of a pass, under a torch mode."""

        def states_of(batch: Batch) -> Tensor:
            WINDOWS.set(batch.windows)
            return self.network.states(upload(torch.from_numpy(batch.tokens.inputs), self._session.devices[0]))

        with fast_products(), mode:
            return list(self._session.run_together([partial(states_of, batch) for batch in some]))

    def _gradient(self, watcher: Watcher, states: Tensor, batch: Batch) -> Tensor:
        """The noise at a batch's states. A few positions are taken at a time, since logits are large."""
        gradient, step = torch.zeros_like(states), max(1, min(WHOLE_LOGITS, self.head.max_logits) // self.head.width)
        for row, window in enumerate(batch.windows):
            offsets = np.random.default_rng(window).integers(_SIGN_OFFSETS, size=states.shape[1])
            positions = np.arange(states.shape[1])[-self.job.plan.scored[window] :]
            for some in np.array_split(positions, -(-len(positions) // step)):
                span = slice(some[0], some[-1] + 1)
                inputs = states.detach()[row, span].to(self.network.head_device)
                noise = self._noise(inputs, offsets[span])
                if (weight := self.head.weight) is not None:
                    if path := self.parameters.path_of(weight):
                        watcher(Product(path, weight, weight, inputs, batch.windows[row : row + 1]), noise)
                    noise = self._through_head(noise, weight)
                gradient[row, span] = noise
        return gradient

    def _noise(self, states: Tensor, offsets: np.ndarray) -> Tensor:
        """The noise has the covariance of the gradient of a sampled token's log-probability, and lighter tails."""
        head = self.head
        logits = torch.cat(list(head.blocks(states, self._edges)), 1).float()
        probabilities = logits.softmax(1)
        noise = probabilities.sqrt().mul_(self._signs[upload(torch.from_numpy(offsets), logits.device)])
        noise.addcmul_(probabilities, noise.sum(1, keepdim=True), value=-1)
        if head.cap:
            noise.mul_(logits.div_(head.cap).square_().neg_().add_(1))
        return noise if head.scale == 1 else noise.mul_(head.scale)

    def _through_head(self, noise: Tensor, weight: Tensor) -> Tensor:
        total = noise.new_zeros(len(noise), weight.shape[1])
        with without_autocast(noise.device.type):
            for start, stop in pairwise(self._edges):
                rows, block = read(weight[start:stop]), noise[:, start:stop].to(weight.dtype).contiguous()
                total += linear(block, rows.T) if weight.itemsize > 2 else float32_product(block, rows)
        return total

    @property
    def _edges(self) -> list[int]:
        return [*range(0, self.head.width, _HEAD_ROWS), self.head.width]

    @cached_property
    def _signs(self) -> Tensor:
        table = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), _SIGN_OFFSETS + self.head.width)
        return torch.from_numpy(table).to(self.network.head_device).unfold(0, self.head.width, 1)

    def _recompute_layers(self, stack: ExitStack, products: WatchedProducts) -> None:
        """Keep only each layer's inputs, and run the layer again when the backward pass reaches it."""
        if text_setting(getattr(self.model, "config", None), "num_kv_shared_layers"):
            raise UserError(
                "The model's layers share their keys and values, so its backward pass must fit in memory at once. "
                "Lower seqlen, raise max_memory, or set dtype=bfloat16."
            )
        layers = self._session.layers

        def checkpointed(index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            (leaves, structure), windows = tree_flatten((args, kwargs)), WINDOWS.get()

            def run(*leaves: Any) -> Any:
                args, kwargs = tree_unflatten(leaves, structure)
                if not torch.is_grad_enabled():
                    return forward(*args, **kwargs)
                if layers:
                    layers.load(index)
                WINDOWS.set(windows)
                with fast_products(), products:  # torch leaves the caller's modes during a backward pass
                    return forward(*args, **kwargs)

            return checkpoint(run, *leaves, use_reentrant=True, preserve_rng_state=False)

        for layer in dict.fromkeys(self._stack):
            restore_at_exit(stack, vars(layer))
            layer.forward = partial(checkpointed, self._stack.index(layer), layer.forward)
        if layers:
            stack.callback(layers.drop)

    def _back_off(self, windows: np.ndarray) -> None:
        every = list(self.passes(windows))
        sizes = [batch.tokens.inputs.size for some in every for batch in some if len(batch.windows) > 1]
        if any(len(some) > 1 for some in every):
            self._pass_tokens //= 2
        elif sizes:
            self.batch_size, self._batch_tokens = None, max(sizes) // 2
        elif not self._recomputes:
            self._recomputes = True
        else:
            raise UserError("Out of memory in the backward pass of one window. Lower seqlen, or set dtype=bfloat16.")
        torch.cuda.empty_cache()
