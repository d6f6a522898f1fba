"""A model that vLLM serves. The server gives each token's log-probability and its first choice, but no distribution."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np

from stages.messages import UserError
from stages.models.http_client import Client, ServerError
from stages.models.model import Hardware, Model, Vocabulary, in_its_own_types, is_url
from stages.scoring import batches
from stages.scoring.run_options import ResolvedOptions, RunOptions
from stages.scoring.session import Job, RunFacts, Session
from stages.util.executor import Arrays
from stages.util.external import External, Pins
from stages.util.files import digest_of

KEY_VARIABLE = "LMSTAGES_API_KEY"
IN_FLIGHT = 8  # requests, unless batch_size is set
RETRIES = 4
LISTING_TIMEOUT, TIMEOUT = 20, 300  # seconds
PROBE_TOKENS = 32
_MINUS_INFINITY = -9999  # as vLLM sends it
_ROUNDING = 0.02  # of a probability in half precision
_NO_KL = "A server gives only its first choices, and those cannot give a KL divergence."


class Scored(NamedTuple):
    """An entry for each token of a prompt but the first."""

    nll: np.ndarray
    first_choice: np.ndarray
    texts: list[str | None]  # as the server decodes the prompt's tokens
    build: str | None


@dataclass(frozen=True)
class ServedModel(Model):
    name: str  # the URL, as the user would type it
    url: str  # which ends in /v1
    served_name: str
    root: str | None  # the path or hub id that the server loaded
    max_model_len: int

    is_server = True
    runs_on_ray = False
    states_vocabulary = True

    @classmethod
    def at(cls, address: str) -> "ServedModel":
        url, wanted = _parsed(address)
        try:
            cards = {card["id"]: card for card in _client(url, LISTING_TIMEOUT, retries=2).ask("/models")["data"]}
        except ServerError as error:
            advice = f"Set {KEY_VARIABLE} to its key." if error.status in (401, 403) else "Check that vLLM runs there."
            raise UserError(f"{error}\n{advice}") from None
        except (KeyError, TypeError):
            raise UserError(f"{url}/models lists no models. Give a vLLM server's URL, which ends in /v1.") from None
        if wanted not in cards and (wanted or len({card.get("root") or name for name, card in cards.items()}) != 1):
            raise UserError(f"{url} serves {', '.join(cards) or 'no model'}. Name one, as in {url}#NAME.")
        card = cards[wanted or next(iter(cards))]
        base = cards.get(card.get("parent"), card)  # of an adapter
        if not isinstance(base.get("max_model_len"), int):
            raise UserError(f"{url} states no max_model_len, so it is not vLLM. For llama.cpp, name the GGUF file.")
        return cls(f"{url}#{wanted}" if wanted else url, url, card["id"], base.get("root"), base["max_model_len"])

    @property
    def label(self) -> str:
        return self.served_name

    @property
    def context(self) -> int:
        return self.max_model_len - 1  # the server always generates one token

    @property
    def origin(self) -> str | None:
        return None if is_url(self.root or "") else self.root

    def source(self, home: Path) -> str:
        return self.url

    def compared_vocabularies(self, in_use: Vocabulary) -> tuple[Vocabulary, Vocabulary]:
        """The server decodes a sample of the words."""
        stripped = {index: token.lstrip("Ġ▁") for index, token in sorted(in_use.items())}
        words = [index for index, token in stripped.items() if token.isascii() and token.isalpha()]
        ids = words[:: len(words) // 32 + 1][: self.context]
        texts = zip(ids[1:], self.score(ids).texts, strict=True) if len(ids) > 1 else ()
        return {index: text.lstrip("Ġ▁ ") for index, text in texts if text}, stripped

    def unread_keys(self, options: ResolvedOptions) -> dict[str, str]:
        own = {"dtype": in_its_own_types("vLLM")["dtype"], "device": "a server has its own"}
        return super().unread_keys(options) | own

    def weights(self, pins: Pins) -> External:
        return External(self, None)

    def digest(self, pins: Pins) -> str:
        """Fingerprint the weights by their losses on a fixed prompt, since a server's name for them may be reused."""
        return digest_of([self.served_name, self.root, self._probe.nll.round(2).tolist()])[:12]

    def resolve(self, asked: RunOptions, hardware: Hardware, pins: Pins) -> ResolvedOptions:
        return ResolvedOptions(engine="vllm", logits=asked.logits)

    def start(self, job: Job) -> Session:
        longest = int(batches.input_lengths(job.plan).max()) + 1
        if longest > self.context:
            raise UserError(
                f"A window has {longest} tokens, but the server takes at most {self.context}. Set "
                f"seqlen={job.seqlen - longest + self.context}, or start it with --max-model-len {longest + 1}."
            )
        return ServedSession(self, job, self._probe.build)

    def score(self, ids: list[int]) -> Scored:
        request = {"model": self.served_name, "prompt": ids, "max_tokens": 1, "temperature": 1.0}
        request |= {"prompt_logprobs": 1, "return_token_ids": True, "add_special_tokens": False}
        reply = _client(self.url, TIMEOUT, RETRIES).ask("/completions", request)
        try:
            return self._read(ids, reply)
        except UserError:
            raise
        except (KeyError, IndexError, TypeError, ValueError, AttributeError):
            raise UserError(f"{self.url} gave no prompt_logprobs for each token of a window, as vLLM does.") from None

    def _read(self, ids: list[int], reply: dict[str, Any]) -> Scored:
        (choice,) = reply["choices"]
        positions = choice["prompt_logprobs"]
        has_each_id = len(positions) == len(ids) and all(map(dict.get, positions[1:], map(str, ids[1:])))
        if choice.get("prompt_token_ids") not in (None, ids) or not has_each_id:
            raise UserError(f"{self.url} scored other ids than it was sent. It may have cut the prompt.")
        own = [entries[str(token)] for entries, token in zip(positions[1:], ids[1:], strict=True)]
        best = list(map(_first_choice, positions[1:]))
        for entries, first in zip(positions[1:], best, strict=True):
            total = sum(math.exp(min(entry["logprob"], 1)) for entry in entries.values())
            # No vocabulary is so large that its likeliest token could have less than one chance in a million.
            if total > 1 + _ROUNDING or entries[first]["logprob"] < math.log(1e-6):
                raise UserError(
                    f"The numbers from {self.url} are not log-probabilities. Start vLLM without --logprobs-mode."
                )
        nll = np.array([math.inf if one["logprob"] <= _MINUS_INFINITY else -one["logprob"] for one in own], np.float32)
        texts = [one.get("decoded_token") for one in own]
        return Scored(nll, np.array(best, np.int64), texts, reply.get("system_fingerprint"))

    def check_weights_are_unchanged(self) -> None:
        """Other requests in the server's batch change its rounding, so the prompt may be tried twice."""
        if all(np.abs(self._score_probe().nll - self._probe.nll).mean() > _ROUNDING for _ in range(2)):
            raise UserError(f"The weights of {self.url} changed during the run. Nothing was kept; run it again.")

    @cached_property
    def _probe(self) -> Scored:
        return self._score_probe()

    def _score_probe(self) -> Scored:
        return self.score(list(range(min(PROBE_TOKENS, self.context))))


class ServedSession(Session):
    def __init__(self, model: ServedModel, job: Job, build: str | None) -> None:
        self.job, self._model, self._in_flight = job, model, job.batch_size or IN_FLIGHT
        self.facts = RunFacts(**asdict(replace(job.options, logits="model", engine_build=build)), device="server")
        self.facts.notes += [_NO_KL] if job.reference else []
        self.part_tokens = 8 * self._in_flight * int(batches.input_lengths(job.plan).max())

    def score(self, windows: np.ndarray) -> Arrays:
        with ThreadPoolExecutor(self._in_flight) as pool:
            pieces = list(pool.map(self._score_window, windows.tolist()))
        self._model.check_weights_are_unchanged()
        nll, first_choices, targets = map(np.concatenate, zip(*pieces, strict=True))
        arrays = {"nll": nll} | ({"correct": first_choices == targets} if self.job.accuracy else {})
        if self.job.reference is None:
            return arrays
        return arrays | self._reference.beside(batches.token_indices(self.job.plan, windows), targets, first_choices)

    def _score_window(self, index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        window, tail = self.job.plan.window(self.job.ids.values, index), slice(-self.job.plan.scored[index], None)
        scored = self._model.score(window.tolist())
        if not np.isfinite(scored.nll[tail]).all():
            raise UserError(f"The loss is not finite in window {index} (counting from 0). Check the server's dtype.")
        return scored.nll[tail], scored.first_choice[tail], window[tail].astype(np.int64)

    @cached_property
    def _reference(self) -> Any:
        from stages.scoring.reference import ReferenceLosses

        return ReferenceLosses(self.job)


def _first_choice(entries: dict[str, Any]) -> str:
    """The id of the likeliest token. Of two that tie, the server's rank says which it would take."""
    return max(entries, key=lambda token: (entries[token]["logprob"], -(entries[token].get("rank") or 0)))


def _parsed(address: str) -> tuple[str, str]:
    """The URL up to /v1, and the name of a model after any #."""
    try:
        parts = urlsplit(address.strip())
        _ = parts.port
    except ValueError:
        raise UserError("The model's URL is not valid. Write it as http://127.0.0.1:8000/v1.") from None
    if "@" in parts.netloc or parts.query:
        raise UserError(f"A model's URL is kept with its result, so it may hold no password. Set {KEY_VARIABLE}.")
    if parts.hostname in ("huggingface.co", "hf.co"):
        raise UserError(f"Name a model on the hub by its id, such as {'/'.join(parts.path.split('/')[1:3])}.")
    path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/models")
    return f"{parts.scheme}://{parts.netloc}{path or '/v1'}", parts.fragment


def _client(url: str, timeout: float, retries: int) -> Client:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"{KEY_VARIABLE} holds characters that cannot be sent in a header.")
    return Client(url, key, timeout, retries)
