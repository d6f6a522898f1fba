"""The one interface through which stages draw from a corpus, whether it is tokenized already or as it is drawn."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

import numpy as np

from stages.messages import UserError, progress
from stages.pipeline.records import TokenFacts
from stages.ragged import Ragged
from stages.tokens.encoder import Encoder
from stages.tokens.tokenizer import Tokenizer
from stages.windows import samplers

Samples = tuple[np.ndarray, dict[str, int]]  # `[nsamples, seqlen]` ids, and counts of what was passed over


class TokenSource(ABC):
    @abstractmethod
    def all_ids(self) -> Ragged:
        """Every document's ids."""

    @abstractmethod
    def draw_from_documents(self, nsamples: int, seqlen: int, rng: samplers.Rng, *, longer: bool = False) -> Samples:
        """A window from each of `nsamples` random documents that are long enough."""


class EagerTokens(TokenSource):
    def __init__(self, ids: Ragged) -> None:
        self._ids = ids

    def all_ids(self) -> Ragged:
        return self._ids

    def draw_from_documents(self, nsamples: int, seqlen: int, rng: samplers.Rng, *, longer: bool = False) -> Samples:
        ids = self._ids
        return samplers.from_documents(len(ids), ids.__getitem__, ids.lengths, nsamples, seqlen, rng, longer=longer)


class LazyTokens(TokenSource):
    """A draw from C4 reads a few thousand documents of several hundred thousand, so only those are tokenized."""

    def __init__(self, texts: Ragged, encoder: Encoder) -> None:
        self._texts, self._encoder = texts, encoder

    def all_ids(self) -> Ragged:
        raise UserError("This dataset is tokenized only as it is drawn from. Add dataset.defer=false.")

    def draw_from_documents(self, nsamples: int, seqlen: int, rng: samplers.Rng, *, longer: bool = False) -> Samples:
        most_tokens = self._encoder.most_tokens(self._texts.lengths)
        with progress("Tokenizing drawn documents", None, "doc") as bar:

            def encode(index: int) -> np.ndarray:
                bar.update()
                return self._encoder.encode(self._texts.text(index))

            return samplers.from_documents(len(self._texts), encode, most_tokens, nsamples, seqlen, rng, longer=longer)


def open_tokens(folder: Path, tokenizer: Callable[[], Tokenizer]) -> TokenSource:
    """The tokens of a tokenize or chunk folder. `tokenizer` is called only if they are deferred."""
    facts, documents = TokenFacts.load(folder), Ragged.open(folder / "data")
    if facts.encoder is None:
        return EagerTokens(documents)
    return LazyTokens(documents, tokenizer().encoder(**facts.encoder))
