"""The `llama_cpp` engine for a GGUF file: llama.cpp's own kernels, through its library."""

import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from stages.messages import UserError, say
from stages.models.context import cache_length, original_context
from stages.models.llama.build import uses_gpu
from stages.models.llama.context import Context, Sizes
from stages.models.llama.head import TOLERANCE, as_rounded, closest_head, file_head
from stages.models.llama.placement import device_for_losses
from stages.scoring import batches
from stages.scoring.batches import TokenTree
from stages.scoring.draw import draw_tokens
from stages.scoring.head import Head
from stages.scoring.logits_session import LogitsSession, Reducer
from stages.scoring.session import Job, RunFacts, check_vocabulary
from stages.util.executor import Arrays
from stages.util.gguf_file import Gguf
from stages.windows.plan import Plan

STEP = 512  # tokens decoded at once, as in llama-perplexity, unless ubatch is larger
MAX_WINDOWS = 64  # in a batch; old builds take no more sequences
MAX_REPLIES = 16  # sampled at once; a build with BLAS leaves the kernels that generate at 32
SAMPLED_TOKENS = 8192  # of prompts and their replies, which one KV cache holds
_PADDING = 256  # llama.cpp rounds a KV cache up to a multiple of this


class LlamaSession(LogitsSession):
    """The states are the logits, unless the file is a reference whose head gives them back."""

    def __init__(self, file: Gguf, job: Job) -> None:
        self.job, self._file, self._config = job, file, file.config()
        self._lengths = batches.input_lengths(job.plan)
        if job.sampling:
            self._lengths = np.minimum(self._lengths + 1 + job.sampling.max_tokens, job.seqlen)
        self._ubatch = job.options.ubatch or STEP
        self._step = math.ceil(STEP / self._ubatch) * self._ubatch
        self._shortest, self._longest = int(self._lengths.min()), int(self._lengths.max())
        self._is_recurrent = False
        self._context = context = Context(file, job, self._sizes_for(self._longest))
        self._is_recurrent, self.head = context.is_recurrent, Head(context.width)
        self._device, self.holds_reference_head = device_for_losses(job, self._step)
        options = replace(job.options, flash_attention=context.flash_attention)
        self.facts = RunFacts(**asdict(options), device="gpu" if uses_gpu(options) else "cpu")
        self.facts.size_bytes, self.facts.parameters = file.weight_bytes, file.parameters
        self.facts.placement = context.placement
        try:
            check_vocabulary(context.width, job.vocab_size, batches.largest_id(job.ids.values, job.plan))
        except UserError:
            self.close()
            raise
        if job.title and context.placement:
            say(f"llama.cpp has {context.placement}.")

    def close(self) -> None:
        self._context.close()

    @property
    def part_tokens(self) -> int:  # type: ignore[override]
        if self.job.sampling:
            return 4 * SAMPLED_TOKENS
        return super().part_tokens * (3 if self.job.has_choices else 1)  # choices share most of their tokens

    def in_order(self, windows: np.ndarray) -> np.ndarray:
        return np.sort(windows) if self.job.has_choices else super().in_order(windows)

    def run(self, windows: Plan, reduce: Reducer) -> dict[str, Tensor]:
        pieces, done = [], 0
        targets = torch.from_numpy(windows.targets(self.job.ids.values).astype(np.int64))
        device = self._device if self.head.weight is None else "cpu"
        for tree, scored, sizes in self._trees(windows):
            for outputs in self._outputs(tree, scored, sizes):
                span = slice(done, done + len(outputs))
                for piece in reduce(outputs.to(device), targets[span].to(device), span):
                    pieces.append({name: values.to("cpu", copy=True) for name, values in piece.items()})
                done = span.stop
        return {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}

    def export_head(self) -> Arrays:
        self.head = self._head_to_store
        return super().export_head()

    def states(self, windows: np.ndarray) -> np.ndarray:
        self.head = self._head_to_store
        return super().states(windows)

    def sample(self, windows: np.ndarray) -> list[list[int]]:
        replies = list[list[int]]()
        while len(rest := windows[len(replies) :]):
            sizes, lengths = self._sizes_for(int(self._lengths[rest[0]])), self._lengths[rest]
            count = min(sizes.sequences, int((np.cumsum(lengths) <= sizes.tokens).sum()))
            replies += self._sample_batch(rest[:count], sizes)
        return replies

    def _sizes_for(self, length: int) -> Sizes:
        """The KV cache for a window of this length, and for those that share its batch."""
        job, longest = self.job, cache_length(self._config, self._lengths, length)
        if job.sampling:
            sequences, tokens = MAX_REPLIES, min(SAMPLED_TOKENS, MAX_REPLIES * longest)
        elif job.has_choices:
            sequences, tokens = MAX_WINDOWS, longest + self._step
        else:
            sequences, tokens = MAX_WINDOWS if 2 * self._shortest <= self._step else 1, self._step
        # The cache's size picks LongRoPE's factors. Old builds first divide that size by the number of sequences.
        if longest <= (boundary := original_context(self._config)):
            tokens = min(tokens, boundary)
        elif boundary:
            sequences = 1
        tokens = math.ceil(max(tokens, longest) / _PADDING) * _PADDING
        sequences = 1 if self._is_recurrent else min(sequences, self._ubatch, job.batch_size or sequences)
        return Sizes(tokens, min(self._step, tokens), min(self._ubatch, tokens), sequences)

    def _trees(self, windows: Plan) -> Iterator[tuple[TokenTree, list[int], Sizes]]:
        """Batches of windows in their order, each with the tokens that its windows score. Equal starts are shared."""
        lengths = batches.input_lengths(windows).tolist()
        by_length = {length: self._sizes_for(length) for length in set(lengths)}
        tree, counts, sizes = TokenTree(), list[int](), by_length[lengths[0]]
        for index, scored in enumerate(windows.scored.tolist()):
            inputs = windows.window(self.job.ids.values, index)[:-1].tolist()
            has_long_context = self.job.has_choices and 2 * len(inputs) > sizes.step  # else a batch is one step
            capacity = min(sizes.tokens, sizes.step + len(inputs) * has_long_context)
            has_room = len(counts) < sizes.sequences and sum(counts) + scored <= sizes.step
            if not (has_room and by_length[len(inputs)] == sizes and tree.add(inputs, capacity)):
                if counts:
                    yield tree, counts, sizes
                tree, counts, sizes = TokenTree(), [], by_length[len(inputs)]
                tree.add(inputs, capacity)
            counts.append(scored)
        yield tree, counts, sizes

    def _outputs(self, tree: TokenTree, scored: list[int], sizes: Sizes) -> Iterator[Tensor]:
        """What the head takes at each scored token. A window that is alone in its batch comes a step at a time."""
        places = np.concatenate([path[-count:] for path, count in zip(tree.paths, scored, strict=True)])
        wanted, order = np.unique(places, return_inverse=True)
        positions, sequences = [0] * len(tree.tokens), [list[int]() for _ in tree.tokens]
        for sequence, path in enumerate(tree.paths):
            for position, place in enumerate(path):
                positions[place] = position
                sequences[place].append(sequence)
        self._context.start_over(sizes)
        steps = self._steps(tree.tokens, positions, sequences, wanted, sizes.step)
        if np.array_equal(wanted, places):
            yield from steps
        else:
            yield torch.cat([step.clone() for step in steps])[order]

    def _steps(
        self, tokens: list[int], positions: list[int], sequences: list[list[int]], wanted: np.ndarray, step: int
    ) -> Iterator[Tensor]:
        with_states = self.head.weight is not None
        for first in range(0, len(tokens), step):
            span, here = slice(first, first + step), wanted[(wanted >= first) & (wanted < first + step)] - first
            inputs = (tokens[span], positions[span], sequences[span])
            logits, states = self._context.decode(*inputs, here.tolist(), with_states)
            if len(here):
                yield self._checked(states, logits) if with_states else logits

    def _checked(self, states: Tensor, logits: Tensor) -> Tensor:
        rounded, error = as_rounded(self.head, states, logits)
        if error > 4 * TOLERANCE and logits.amax(1).isfinite().all():
            raise UserError(
                f"The head of {self._file.paths[0]} gave llama.cpp's logits at first, but later differs by "
                f"{error:.2g} nats. Set logits=model, which stores the reference's logits."
            )
        return rounded

    @cached_property
    def _head_to_store(self) -> Head:
        """The file's head, if it gives llama.cpp's logits for the first tokens."""
        try:
            head = file_head(self._file) if self.job.options.logits == "float32" else None
        except UserError:  # its type is newer than the `gguf` package
            head = None
        if head is None or head.width != self.head.width:
            return self.head
        ids = batches.first_tokens(self.job.ids.values, self.job.plan).tolist()
        self._context.start_over(self._sizes_for(self._longest))
        places = list(range(len(ids)))
        logits, states = self._context.decode(ids, places, [[0]] * len(ids), places, True)
        head, error = closest_head(self._file, head, states, lambda found: (found - logits).abs().amax(1))
        self.facts.fused = error <= TOLERANCE
        return head if self.facts.fused else self.head

    def _sample_batch(self, windows: np.ndarray, sizes: Sizes) -> list[list[int]]:
        """A reply to each prompt, through the token that ends it. Each prompt is one sequence of the KV cache."""
        job, context = self.job, self._context
        assert job.sampling
        prompts = [job.plan.window(job.ids.values, window) for window in windows]
        generators, texts = job.sampling.generators(prompts, windows), [prompt.tolist() for prompt in prompts]
        context.start_over(sizes)
        last = []
        for row, text in enumerate(texts):
            steps = self._steps(
                text, list(range(len(text))), [[row]] * len(text), np.array([len(text) - 1]), sizes.step
            )
            last += [step.clone() for step in steps]
        logits, active = torch.cat(last), list(range(len(texts)))
        while True:
            tokens = draw_tokens(logits[:, : job.vocab_size], [generators[row] for row in active])
            for row, token in zip(active, tokens, strict=True):
                texts[row].append(token)
            active = [row for row in active if len(texts[row]) < self._lengths[windows[row]]]
            if not (active := [row for row in active if texts[row][-1] not in self._stop_ids]):
                return [text[len(prompt) :] for text, prompt in zip(texts, prompts, strict=True)]
            inputs = [texts[row][-1] for row in active], [len(texts[row]) - 1 for row in active]
            logits, _ = context.decode(*inputs, [[row] for row in active], list(range(len(active))), False)

    @cached_property
    def _stop_ids(self) -> set[int]:
        assert self.job.sampling
        return {*self.job.sampling.stop_ids, *self._context.end_ids()}
