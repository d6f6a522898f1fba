"""The `llama_server` engine for a GGUF file: the server gives the head's input, and the file gives the head.

The server has no log-probabilities for a prompt. It does have them for the next token, which checks the head.
"""

from dataclasses import asdict, replace

import numpy as np
import torch
from torch import Tensor

from stages.messages import UserError
from stages.models.context import cache_length
from stages.models.llama_program import PROGRAM, Server, build_name
from stages.scoring import batches
from stages.scoring.head import Head
from stages.scoring.logits_session import LogitsSession, Reducer
from stages.scoring.session import Job, RunFacts, check_vocabulary
from stages.util.gguf_file import Gguf
from stages.windows.plan import Plan

CHECKED_CHOICES = 20
TOLERANCE = 0.02  # nats, beyond what the server's rounding of the head's input explains
_MIN_CONTEXT = 32  # tokens; the check generates one
_ADVICE = "Use engine=llama_cpp, which needs the `gguf` extra."


class LlamaServerSession(LogitsSession):
    def __init__(self, file: Gguf, job: Job) -> None:
        self.job, self._file = job, file
        self._server: Server | None = None
        if not str(job.options.engine_build).startswith(f"{(build := build_name(job.device))}."):
            raise UserError(
                f"This machine has {PROGRAM} {build}, and the one that made the request has "
                f"{job.options.engine_build}. Install the same build on every machine of the cluster."
            )
        on_gpu = "+gpu" in build
        self._device = "cpu"  # on which states become losses
        if on_gpu and torch.cuda.is_available():
            self._device = "cuda" if job.device in (None, "auto") else str(job.device)
        self.facts = RunFacts(**asdict(job.options), device="gpu" if on_gpu else "cpu", fused=True)
        self.facts.size_bytes, self.facts.parameters = file.weight_bytes, file.parameters
        self._lengths = batches.input_lengths(job.plan)
        try:
            self._server_for(int(self._lengths.max()))
            self.head = self._checked_head()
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
            self._server = Server(self._file, tokens, self.job.options, self.job.device, torch.get_num_threads())
        return self._server

    def _states(self, ids: np.ndarray, scored: int, server: Server | None = None) -> Tensor:
        request = {"content": ids.tolist(), "embd_normalize": -1}
        rows = (server or self._server_for(len(ids))).ask("/embeddings", request)[0]["embedding"]
        if len(rows) != len(ids):
            raise UserError(f"{PROGRAM} gave {len(rows)} states for {len(ids)} tokens. {_ADVICE}")
        return torch.from_numpy(np.array(rows[-scored:], np.float32))  # JSON's null, for a NaN, becomes one again

    def _checked_head(self) -> Head:
        """The file's head, with the scale under which it gives the server's own probabilities."""
        file, job, server = self._file, self.job, self._server
        weight = file.values("output.weight")
        weight = file.values("token_embd.weight") if weight is None else weight
        if weight is None or server is None:
            raise UserError(f"{file.paths[0]} has no output.weight or token_embd.weight. {_ADVICE}")
        check_vocabulary(len(weight), job.vocab_size, batches.largest_id(job.ids.values, job.plan))
        head = Head(len(weight), torch.from_numpy(weight).to(self._device), exact=True)
        head = replace(head, cap=file.setting("final_logit_softcapping") or None)
        if (bias := file.values("output.bias")) is not None:
            head = replace(head, bias=torch.from_numpy(bias).to(self._device))

        ids = batches.first_tokens(job.ids.values, job.plan)
        state = self._states(ids, 1, server).to(self._device)
        request = {"prompt": ids.tolist(), "n_predict": 1, "n_probs": CHECKED_CHOICES, "cache_prompt": False}
        request["grammar"] = 'root ::= "a"'  # the server fails on a token that is half a character
        choices = server.ask("/completion", request)["completion_probabilities"][0]["top_logprobs"]
        tokens, expected = [one["id"] for one in choices], torch.tensor([one["logprob"] for one in choices])
        if state.shape[1] != weight.shape[1]:
            raise UserError(f"The states from {PROGRAM} do not fit the head of {file.paths[0]}. {_ADVICE}")

        def error_of(head: Head) -> float:
            found = head.logits(state).log_softmax(1)[0, tokens].cpu()
            return (found - expected)[expected > -30].abs().max().item()  # the server's lower values may underflow

        scale = file.setting("logit_scale") or 1.0  # some architectures multiply by it, and others divide
        head = min((replace(head, scale=one) for one in (1.0, scale, 1 / scale)), key=error_of)
        # llama.cpp's own kernels round the input of a packed head to 8 bits.
        rounding = state.abs().max().item() / 127 / 12**0.5 * float(np.linalg.norm(weight[tokens], axis=1).max())
        if not error_of(head) <= TOLERANCE + 6 * rounding * head.scale:
            raise UserError(
                f"The head of {file.paths[0]} does not give the probabilities that {PROGRAM} gives: they differ by "
                f"{error_of(head):.2g} nats. Its architecture, {file.architecture!r}, may change the logits in a way "
                f"that the file does not state. {_ADVICE}"
            )
        return head
