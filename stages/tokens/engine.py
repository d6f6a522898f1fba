"""Text in memory to ids, in pieces: by the fast engine where it is safe, and otherwise by `tokenizers`."""

from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache

import numpy as np
from tokenizers import Tokenizer

from stages.tokens.backend import Backend
from stages.tokens.cuts import Cutter, anchor_start
from stages.tokens.fast_engine import FastEngine, load_fast
from stages.util.libraries import encode_batch

PIECE = 1 << 12  # bytes that `tokenizers` gets at a time; it slows down on longer ones
FALLBACK_SPAN = 128  # bytes that fall back with an unsafe character, so that a text full of them is cut less often
WORTH_LOADING = 1 << 18  # bytes that `tokenizers` encodes in the time that the fast engine takes to load
WORTH_THREADS = 1 << 27  # bytes from which the fast engine's threads repay the import that they need
_BATCH = 1 << 20  # bytes whose `Encoding` objects, of some 100 bytes a token, exist at once


class TokenizerEngine:
    def __init__(self, backend_json: str, specials_as_text: bool) -> None:
        self._json = backend_json
        self.specials_as_text = specials_as_text
        self.backend = Backend(backend_json)
        self.cutter = Cutter(self.backend)
        self._bytes_seen = 0
        self._anchor_lengths: dict[bytes, int] = {}

    @cached_property
    def reference(self) -> Tokenizer:
        reference = Tokenizer.from_str(self._json)
        reference.encode_special_tokens = self.specials_as_text
        return reference

    @cached_property
    def fast(self) -> FastEngine | None:
        return load_fast(self.backend, self.reference) if self.cutter.can_cut else None

    def encode(
        self, data: bytes, edges: np.ndarray, *, use_fast: bool, workers: int | None, corpus_bytes: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The ids of each `data[edges[i] : edges[i + 1]]`, with no special tokens added, and their own edges.

        What precedes the first edge, if anything does, is the anchor of a cut.
        """
        self._bytes_seen += len(data)
        fast = self.fast if use_fast and max(self._bytes_seen, corpus_bytes) >= WORTH_LOADING else None
        unsafe = fast.fallback.find(data) if fast else np.empty(0, np.int64)
        # With byte fallback, gigatoken's batches take twice the processor time of single calls.
        parallel = workers is None and corpus_bytes >= WORTH_THREADS and self.backend.byte_level
        if fast and not len(unsafe) and len(edges) == 2 and edges[0] == 0:  # one whole document, as a draw gives
            (ids,) = fast.encode([data[: edges[1]]], parallel)
            return ids, np.array([0, len(ids)])
        cuts = self._cuts_around(unsafe, data, edges) if fast else self._regular_cuts(data, edges)

        places = np.searchsorted(edges, cuts)
        bounds = np.insert(edges, places, cuts)
        starts, stops = bounds[:-1].tolist(), bounds[1:].tolist()
        anchored = ([0] if edges[0] else []) + (places + np.arange(len(cuts))).tolist()
        anchors = []
        for index in anchored:
            cut, starts[index] = starts[index], anchor_start(data, starts[index])
            anchors.append(data[starts[index] : cut])
        pieces = [data[start:stop] for start, stop in zip(starts, stops, strict=True)]

        if fast:
            fallbacks = np.flatnonzero(np.searchsorted(unsafe, starts) < np.searchsorted(unsafe, stops)).tolist()
            slow = self._encode_slowly([pieces[index] for index in fallbacks], workers)
            for index in fallbacks:
                pieces[index] = b""
            encoded = fast.encode(pieces, parallel)
            for index, ids in zip(fallbacks, slow, strict=True):
                encoded[index] = ids
        else:
            encoded = self._encode_slowly(pieces, workers)

        for index, anchor in zip(anchored, anchors, strict=True):
            encoded[index] = encoded[index][self._anchor_length(anchor) :]
        ends = np.cumsum([0, *map(len, encoded)])
        return np.concatenate(encoded), np.delete(ends, places + np.arange(len(cuts)))

    def _regular_cuts(self, data: bytes, edges: np.ndarray) -> list[int]:
        """A cut about every `PIECE` bytes of each long document."""
        cuts = []
        for index in np.flatnonzero(np.diff(edges) > PIECE):
            position, stop = edges[index : index + 2].tolist()
            while position := self.cutter.first(data, position + PIECE, stop):
                cuts.append(position)
        return cuts

    def _cuts_around(self, unsafe: np.ndarray, data: bytes, edges: np.ndarray) -> list[int]:
        """Cuts that put each of the `unsafe` positions into a short piece of its own."""
        cuts = []
        done, index = int(edges[0]), 0
        while index < len(unsafe):
            position = max(int(unsafe[index]), done)
            after = int(edges.searchsorted(position, "right"))
            start, stop = max(int(edges[after - 1]), done), int(edges[after])
            cut_before = self.cutter.near(data, start + 1, position)
            cut_after = self.cutter.first(data, position + FALLBACK_SPAN, stop)
            cuts += [cut for cut in (cut_before, cut_after) if cut is not None]
            if cut_after is None:
                done = resume = stop
            else:
                done, resume = cut_after, anchor_start(data, cut_after)  # the next piece includes its anchor
            index = int(unsafe.searchsorted(resume))
        return cuts

    def _encode_slowly(self, pieces: list[bytes], workers: int | None) -> list[np.ndarray]:
        def encode(batch: list[bytes]) -> list[np.ndarray]:
            texts = [piece.decode() for piece in batch]
            encodings = encode_batch(self.reference, texts, add_special_tokens=False)
            return [np.array(encoding.ids, np.uint32) for encoding in encodings]

        # `tokenizers` spreads a batch over every core, so each thread gives it one text.
        if workers and len(pieces) > 1:
            with ThreadPoolExecutor(workers) as pool:
                shares = (pieces[start : start + 64] for start in range(0, len(pieces), 64))
                done = pool.map(lambda share: [encode([piece])[0] for piece in share], shares)
                return [ids for share in done for ids in share]
        step = max(len(pieces) * _BATCH // max(sum(map(len, pieces)), 1), 1)
        return [ids for start in range(0, len(pieces), step) for ids in encode(pieces[start : start + step])]

    def _anchor_length(self, anchor: bytes) -> int:
        if anchor not in self._anchor_lengths:
            self._anchor_lengths[anchor] = len(self.reference.encode(anchor.decode(), add_special_tokens=False))
        return self._anchor_lengths[anchor]


@lru_cache(maxsize=4)
def engine_for(backend_json: str, specials_as_text: bool) -> TokenizerEngine:
    """The process's one engine for this tokenizer, since loading an engine is slow."""
    return TokenizerEngine(backend_json, specials_as_text)
