"""The one interface through which stages draw from a corpus, whether it is tokenized already or as it is drawn."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from stages.corpus.unparsed import UnparsedRows
from stages.messages import UserError, progress
from stages.pipeline.records import TokenFacts
from stages.tokens.encoder import Encoder
from stages.tokens.tokenizer import Tokenizer
from stages.util.ragged import Ragged
from stages.util.segments import open_documents
from stages.windows import specials
from stages.windows.rows import Rows

_USUAL_DRAW = 1 << 22  # bytes of documents that a draw tokenizes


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
    """Documents that are tokenized when they are drawn. A draw from C4 reads only about one in a hundred."""

    def __init__(self, texts: Ragged | UnparsedRows, encoder: Encoder, facts: TokenFacts) -> None:
        self.texts, self._encoder, self._facts = texts, encoder, facts
        self._added = encoder.added_ids() if facts.drops_repeats else ([], [])

    def encode(self, text: str) -> np.ndarray:
        """The ids that the tokenize and chunk stages would have stored."""
        ids, facts = self._encoder.encode(text), self._facts
        if any(self._added):
            ids = np.delete(ids, specials.repeats(Ragged.of([ids], ids.dtype), *self._added))
        if facts.bos != "tokenizer" and ids[:1].tolist() == [facts.bos_id]:
            ids = ids[1:]
        return np.r_[facts.bos_id, ids] if facts.bos == "document" and len(ids) else ids

    def all_ids(self) -> Ragged:
        raise UserError("This dataset is tokenized only as it is drawn from. Add dataset.defer=false.")

    @contextmanager
    def rows(self) -> Iterator[Rows]:
        with progress("Tokenizing drawn documents", None, "doc") as bar:
            self._encoder.expected_bytes = min(int(self.texts.lengths.sum()), _USUAL_DRAW)

            def encode(index: int) -> np.ndarray:
                bar.update()
                return self.encode(self.texts.text(index))

            def lengths_of(indices: np.ndarray) -> np.ndarray:
                bar.update(len(indices))
                lengths = self._encoder.encode_all([self.texts.text(index) for index in indices.tolist()]).lengths
                if any(self._added) or self._facts.bos != "tokenizer":  # `encode` may add or drop a token of these
                    near = np.flatnonzero(lengths >= self._facts.seqlen - 1)
                    lengths[near] = [len(encode(index)) for index in indices[near].tolist()]
                return lengths

            max_tokens = self._encoder.max_tokens(self.texts.lengths) + (self._facts.bos == "document")
            yield Rows(encode, max_tokens, lengths_of=lengths_of)


def open_tokens(folder: Path, tokenizer: Callable[[], Tokenizer], unpack: Callable[[Path], Path]) -> TokenSource:
    """The tokens of a tokenize or chunk folder. `tokenizer` and `unpack` are called only if the tokens are deferred."""
    facts, data = TokenFacts.load(folder), folder / "data"
    if facts.encoder is None:
        return EagerTokens(open_documents(data))
    rows = UnparsedRows.open(data)
    texts = replace(rows, path=unpack(rows.path)) if rows else open_documents(data)
    return LazyTokens(texts, tokenizer().encoder(**facts.encoder), facts)
