"""The `llama_server` engine for a GGUF file: the server gives the head's input, and the file gives the head.

The server has no log-probabilities for a prompt. It does have them for the next token, which checks the head.
"""

from dataclasses import asdict, replace

import numpy as np
import torch
from torch import Tensor

from stages.messages import UserError
from stages.models.context import cache_length
from stages.models.engines import SERVER
from stages.models.llama.build import Build, uses_gpu
from stages.models.llama.head import TOLERANCE, closest_head, file_head
from stages.models.llama.placement import device_for_losses, margin_in_mib, placement_in
from stages.models.llama.program import Server
from stages.scoring import batches
from stages.scoring.head import Head
from stages.scoring.logits_session import LogitsSession, Reducer
from stages.scoring.session import Job, RunFacts, check_vocabulary
from stages.util.gguf_file import Gguf
from stages.windows.plan import Plan

CHECKED_CHOICES = 20
_MIN_CONTEXT = 32  # tokens; the check generates one
_ADVICE = "Use engine=llama_cpp, which needs a build with shared libraries."
_SOFTMAX_TOKENS = 512  # that a GPU must have room for


class LlamaServerSession(LogitsSession):
    def __init__(self, file: Gguf, job: Job) -> None:
        self.job, self._file = job, file
        self._server: Server | None = None
        self._build = Build.find("llama_server")
        self._build.check_is_the_job_s(self._build.devices(), job)
        on_gpu = uses_gpu(job.options)
        self.facts = RunFacts(**asdict(job.options), device="gpu" if on_gpu else "cpu", fused=True)
        self.facts.size_bytes, self.facts.parameters = file.weight_bytes, file.parameters
        self._lengths = batches.input_lengths(job.plan)
        try:
            server = self._server_for(int(self._lengths.max()))
            self.facts.placement = placement_in(server.log.text) if on_gpu else None
            self._place(self._checked_head(server))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._server:
            self._server.stop()
        self._server = None

    def run(self, windows: Plan, reduce: Reducer) -> dict[str, Tensor]:
        """The server and the softmax take turns. Each uses every core, so both at once would be a fifth slower."""
        pieces, done = [], 0
        for index, scored in enumerate(windows.scored):
            window = windows.window(self.job.ids.values, index).astype(np.int64)
            states = self._states(window[:-1], scored).to(self._device)
            targets = torch.from_numpy(window[-scored:]).to(self._device)
            for piece in reduce(states, targets, slice(done, done + scored)):
                pieces.append({name: values.cpu() for name, values in piece.items()})
            done += scored
        return {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}

    def _server_for(self, length: int) -> Server:
        tokens = max(cache_length(self._file.config(), self._lengths, length), _MIN_CONTEXT)
        if self._server is None or self._server.tokens != tokens:
            self.close()
            head = 4 * self.job.vocab_size * (self._file.setting("embedding_length") or 0)
            margin = margin_in_mib(self.job, _SOFTMAX_TOKENS) + head * torch.cuda.is_available() // 2**20
            self._server = Server(self._build.path, self._file, self.job, tokens, torch.get_num_threads(), margin)
        return self._server

    def _states(self, ids: np.ndarray, scored: int, server: Server | None = None) -> Tensor:
        request = {"content": ids.tolist(), "embd_normalize": -1}
        rows = (server or self._server_for(len(ids))).ask("/embeddings", request)[0]["embedding"]
        if len(rows) != len(ids):
            raise UserError(f"{SERVER} gave {len(rows)} states for {len(ids)} tokens. {_ADVICE}")
        return torch.from_numpy(np.array(rows[-scored:], np.float32))  # JSON's null, for a NaN, becomes one again

    def _place(self, head: Head) -> None:
        assert head.weight is not None
        self._device, self.holds_reference_head = device_for_losses(self.job, _SOFTMAX_TOKENS, head.weight.nbytes)
        bias = None if head.bias is None else head.bias.to(self._device)
        self.head = replace(head, weight=head.weight.to(self._device), bias=bias)

    def _checked_head(self, server: Server) -> Head:
        """The file's head, with the scale and the cap under which it gives the server's own probabilities."""
        file, job = self._file, self.job
        if (head := file_head(file)) is None:
            raise UserError(f"{file.paths[0]} has no output.weight or token_embd.weight. {_ADVICE}")
        check_vocabulary(head.width, job.vocab_size, batches.largest_id(job.ids.values, job.plan))
        ids = batches.first_tokens(job.ids.values, job.plan)
        state = self._states(ids, 1, server)
        request = {"prompt": ids.tolist(), "n_predict": 1, "n_probs": CHECKED_CHOICES, "cache_prompt": False}
        request["grammar"] = 'root ::= "a"'  # the server fails on a token that is half a character
        choices = server.ask("/completion", request)["completion_probabilities"][0]["top_logprobs"]
        choices = [one for one in choices if one["logprob"] > -30]  # the server's lower values may underflow
        tokens, expected = [one["id"] for one in choices], torch.tensor([one["logprob"] for one in choices])
        head, error = closest_head(
            file, head, state, lambda logits: (logits.log_softmax(1)[:, tokens] - expected).abs().amax(1)
        )
        if error > TOLERANCE:
            raise UserError(
                f"The head of {file.paths[0]} does not give the probabilities that {SERVER} gives: they differ by "
                f"{error:.2g} nats. Its architecture, {file.architecture!r}, may change the logits in a way that the "
                f"file does not state. {_ADVICE}"
            )
        return head
