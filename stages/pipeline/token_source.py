"""The one interface through which stages draw from a corpus, whether it is tokenized already or as it is drawn."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import numpy as np

from stages.messages import UserError, progress
from stages.pipeline.records import TokenFacts
from stages.ragged import Ragged
from stages.tokens.encoder import Encoder
from stages.tokens.tokenizer import Tokenizer
from stages.windows.rows import Rows


class TokenSource(ABC):
    @abstractmethod
    def all_ids(self) -> Ragged:
        """Every document's ids."""

    @abstractmethod
    def rows(self) -> AbstractContextManager[Rows]:
        """The documents, for a sampler that looks at only some of them."""


class EagerTokens(TokenSource):
    def __init__(self, ids: Ragged) -> None:
        self._ids = ids

    def all_ids(self) -> Ragged:
        return self._ids

    @contextmanager
    def rows(self) -> Iterator[Rows]:
        yield Rows(self._ids.__getitem__, self._ids.lengths)


class LazyTokens(TokenSource):
    """A draw from C4 reads a few thousand documents of several hundred thousand, so only those are tokenized."""

    def __init__(self, texts: Ragged, encoder: Encoder) -> None:
        self.texts, self.encoder = texts, encoder

    def all_ids(self) -> Ragged:
        raise UserError("This dataset is tokenized only as it is drawn from. Add dataset.defer=false.")

    @contextmanager
    def rows(self) -> Iterator[Rows]:
        with progress("Tokenizing drawn documents", None, "doc") as bar:

            def encode(index: int) -> np.ndarray:
                bar.update()
                return self.encoder.encode(self.texts.text(index))

            yield Rows(encode, self.encoder.most_tokens(self.texts.lengths))


def open_tokens(folder: Path, tokenizer: Callable[[], Tokenizer]) -> TokenSource:
    """The tokens of a tokenize or chunk folder. `tokenizer` is called only if they are deferred."""
    facts, documents = TokenFacts.load(folder), Ragged.open(folder / "data")
    if facts.encoder is None:
        return EagerTokens(documents)
    return LazyTokens(documents, tokenizer().encoder(**facts.encoder))
