"""Documents to ids, each exactly as `tokenizer(text).input_ids`. There is an encoder for each kind of tokenizer."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from os.path import commonprefix
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from stages.messages import progress, warn
from stages.tokens.backend import Backend
from stages.tokens.cuts import anchor_start
from stages.tokens.engine import TokenizerEngine, engine_for
from stages.tokens.fast_engine import Disagreement
from stages.tokens.shards import SHARD_BYTES, CutFinder, Shard, shards
from stages.util.executor import Arrays, Executor
from stages.util.libraries import encode_batch
from stages.util.ragged import Ragged, RaggedWriter

Result = TypeVar("Result")
_SHORT = 1000  # characters that `tokenizers` encodes in little more time than it takes to set up anything faster
UNBOUNDED = np.iinfo(np.int64).max // 2
# How many times longer, in UTF-8, each normalizer can make a text. BERT's also adds spaces and lowers the case.
_GROWTH = {"NFC": 3, "NFD": 3, "NFKC": 11, "NFKD": 11, "Lowercase": 2, "BertNormalizer": 6}
_GROWTH |= {"Strip": 1, "StripAccents": 1}


class Encoder(ABC):
    """Encodes a corpus shard by shard. A subclass says how one shard is encoded."""

    max_threads = 1  # that gain by encoding shards at once

    def __init__(self, vocab_size: int) -> None:
        self.dtype = np.dtype(np.uint16 if vocab_size <= 1 << 16 else np.uint32)
        self.use_fast_engine = True
        self.expected_bytes = 0  # that will be encoded in all, if the caller knows

    @abstractmethod
    def encode_shard(self, documents: Ragged, shard: Shard) -> Arrays:
        """The shard's `ids`, the `ends` of documents among them, and the ids of the `specials` spelt in its text."""

    @property
    def cutter(self) -> CutFinder | None:
        return None

    def shards(self, documents: Ragged) -> list[Shard]:
        return list(shards(documents, self.cutter))

    def max_tokens(self, byte_lengths: np.ndarray) -> np.ndarray:
        """An upper bound on the tokens of documents of these sizes. It is huge where no bound can be proven."""
        return np.full(len(byte_lengths), UNBOUNDED)

    def added_ids(self) -> tuple[list[int], list[int]]:
        """The ids that are put before and after each document, such as BOS and EOS."""
        added, first = self.encode("").tolist(), self.encode("a").tolist()
        count = len(commonprefix([added, first]))
        return added[:count], added[count:]

    def special_tokens(self) -> dict[int, str]:
        """The special tokens that are recognized in the text, by id."""
        return {}

    def encode(self, text: str) -> np.ndarray:
        return self.encode_all([text]).values

    def encode_all(self, texts: Ragged | Sequence[str]) -> Ragged:
        documents = texts if isinstance(texts, Ragged) else Ragged.of_texts(texts)
        parts = self.with_fallback(lambda: [self.encode_shard(documents, shard) for shard in self.shards(documents)])
        values, offsets, size = [np.empty(0, self.dtype)], [np.zeros(1, np.int64)], 0
        for part in parts:
            values.append(part["ids"])
            offsets.append(part["ends"] + size)
            size += len(part["ids"])
        return Ragged(np.concatenate(values), np.concatenate(offsets))

    def with_fallback(self, work: Callable[[], Result]) -> Result:
        """Run `work`. If the fast engine is caught giving a wrong id, run it again from the start without that."""
        try:
            return work()
        except Disagreement as error:
            warn(f"{error} Tokenizing again with tokenizers alone, which is slower.")
            self.use_fast_engine = False
            return work()


class PythonEncoder(Encoder):
    """Calls a tokenizer that is written in Python on each whole document."""

    def __init__(self, tokenizer: Any, add_special_tokens: bool, specials_as_text: bool) -> None:
        super().__init__(len(tokenizer))
        self._tokenizer = tokenizer
        # An option is passed only when it is needed, since a custom tokenizer may not accept it.
        self._options = {}
        if not add_special_tokens:
            self._options["add_special_tokens"] = False
        if specials_as_text:
            self._options["split_special_tokens"] = True

    def encode_shard(self, documents: Ragged, shard: Shard) -> Arrays:
        texts = (documents.text(index) for index in range(shard.first, shard.last))
        tokens = Ragged.of((self._tokenizer(text, **self._options)["input_ids"] for text in texts), self.dtype)
        return {"ids": tokens.values, "ends": tokens.offsets[1:], "specials": np.empty(0, self.dtype)}


class FrozenEncoder(Encoder):
    """Encodes from the text of a frozen tokenizer's backend.json, so it can be pickled."""

    def __init__(
        self, backend_json: str, vocab_size: int, add_special_tokens: bool, specials_as_text: bool, workers: int | None
    ) -> None:
        super().__init__(vocab_size)
        self._backend_json = backend_json
        self._add_special_tokens = add_special_tokens
        self._specials_as_text = specials_as_text
        self._workers = workers

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what was loaded from the backend. Another process loads its own."""
        return {name: value for name, value in vars(self).items() if name not in ("engine", "rules")}


class BackendEncoder(FrozenEncoder):
    """Runs a `tokenizers` backend, cutting long documents wherever that leaves their ids unchanged."""

    max_threads = 2  # the engine takes every core, and a second thread reads, checks and writes meanwhile

    @cached_property
    def engine(self) -> TokenizerEngine:
        return engine_for(self._backend_json, self._specials_as_text)

    @property
    def cutter(self) -> CutFinder:
        return self.engine.cutter

    def max_tokens(self, byte_lengths: np.ndarray) -> np.ndarray:
        before, after = self.added_ids()
        return max_tokens(self.engine.backend, byte_lengths) + len(before) + len(after)

    def added_ids(self) -> tuple[list[int], list[int]]:
        return self.engine.backend.added_ids if self._add_special_tokens else ([], [])

    def special_tokens(self) -> dict[int, str]:
        if self._specials_as_text:
            return {}
        return {token["id"]: token["content"] for token in self.engine.backend.added if token["special"]}

    def encode(self, text: str) -> np.ndarray:
        """One document's ids. A draw calls this thousands of times, so only a huge document is cut into shards."""
        if len(text) <= _SHORT:
            (encoding,) = encode_batch(self.engine.reference, [text], self._add_special_tokens)
            return np.array(encoding.ids, self.dtype)
        if len(text) > SHARD_BYTES:
            return super().encode(text)
        data = text.encode()
        ids, _ = self.with_fallback(lambda: self._encode_pieces(data, np.array([0, len(data)]), len(data)))
        before, after = self.added_ids()
        return np.concatenate([before, ids, after], dtype=self.dtype, casting="unsafe")

    def encode_shard(self, documents: Ragged, shard: Shard) -> Arrays:
        offsets = np.array(documents.offsets[shard.first : shard.last + 1])
        starts_inside_document = shard.start > offsets[0]
        origin = shard.start
        if starts_inside_document:  # read the character before the cut too, which is its anchor
            preceding = documents.read(max(origin - 4, 0), origin).tobytes()
            origin -= len(preceding) - anchor_start(preceding, len(preceding))
        data = documents.read(origin, shard.stop).tobytes()
        byte_edges = [shard.start, *offsets[1:].tolist()]
        if shard.stop > offsets[-1]:  # the last document goes on in the next shard
            byte_edges.append(shard.stop)
        ids, edges = self._encode_pieces(data, np.array(byte_edges) - origin, len(documents.values))
        ids = ids.astype(self.dtype)
        specials = self._specials_in_text(ids, data)
        first_started = int(starts_inside_document)
        ids, ends = self._insert_added_ids(ids, edges[first_started:-1], edges[1 : len(offsets)], first_started)
        return {"ids": ids, "ends": ends, "specials": specials}

    def _encode_pieces(self, data: bytes, edges: np.ndarray, corpus_bytes: int) -> tuple[np.ndarray, np.ndarray]:
        return self.engine.encode(
            data,
            edges,
            use_fast=self.use_fast_engine,
            workers=self._workers,
            corpus_bytes=max(corpus_bytes, self.expected_bytes),
        )

    def _insert_added_ids(
        self, ids: np.ndarray, starts: np.ndarray, ends: np.ndarray, first_started: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Put BOS at `starts` and EOS at `ends`. `first_started` is 1 if document 0 began in an earlier shard."""
        before, after = self.added_ids()
        if not before and not after:
            return ids, ends
        places = np.concatenate([np.repeat(starts, len(before)), np.repeat(ends, len(after))])
        tokens = np.array(before * len(starts) + after * len(ends), self.dtype)
        # Where several tokens fall on one place, as in an empty document, they go in by document.
        started, ended = np.arange(len(starts)) + first_started, np.arange(len(ends))
        documents = np.concatenate([np.repeat(started, len(before)), np.repeat(ended, len(after))])
        order = np.argsort(documents, kind="stable")
        added_so_far = (ended + 1) * len(after) + (ended + 1 - first_started) * len(before)
        return np.insert(ids, places[order], tokens[order]), ends + added_so_far

    def _specials_in_text(self, ids: np.ndarray, data: bytes) -> np.ndarray:
        specials = self.special_tokens()
        if not specials:
            return ids[:0]
        candidates, counts = np.unique(ids[(ids >= min(specials)) & (ids <= max(specials))], return_counts=True)
        found = {}
        for token_id, count in zip(candidates.tolist(), counts.tolist(), strict=True):
            if token_id in specials:
                # The id of <unk> also stands for characters that the vocabulary lacks. Those are not counted.
                found[token_id] = min(count, data.count(specials[token_id].encode()))
        return np.repeat(np.array(list(found), ids.dtype), list(found.values()))


def max_tokens(backend: Backend, byte_lengths: np.ndarray) -> np.ndarray:
    """An upper bound on token counts. A token takes at least one byte of normalized text, or is an added space."""
    factor, prefixes = 1, 0
    for step in backend.normalizers:
        if step["type"] in _GROWTH:
            factor *= _GROWTH[step["type"]]
        elif step["type"] == "Prepend" and _is_one_token(backend, step["prepend"]) and factor == 1:
            prefixes += 1
        elif not (step.get("pattern") == {"String": " "} and _is_one_token(backend, step["content"])):
            return np.full(len(byte_lengths), UNBOUNDED)
    for position, step in enumerate(backend.pre_tokenizers):
        is_metaspace = step["type"] == "Metaspace"
        if is_metaspace and not _is_one_token(backend, step["replacement"]):
            return np.full(len(byte_lengths), UNBOUNDED)
        adds_space = step["prepend_scheme"] != "never" if is_metaspace else step.get("add_prefix_space")
        if adds_space and position == 0:
            prefixes += 1
        elif adds_space:  # a later step may put a space before every word that an earlier one split off
            factor, prefixes = 2 * factor, 2 * prefixes
    # The text after an added token gets the prefixes again. A long added token has enough bytes to cover them.
    if any(len(token["content"].encode()) <= prefixes for token in backend.added):
        factor *= 1 + prefixes
    return factor * (np.asarray(byte_lengths, np.int64) + prefixes)


def _is_one_token(backend: Backend, text: str) -> bool:
    return len(text) == 1 and not backend.byte_level and text in backend.vocab


def write_tokens(encoder: Encoder, documents: Ragged, out: Path, executor: Executor) -> dict[str, int]:
    """Write each document's ids into `out`. Returns how often each special token was spelt in the text."""
    return encoder.with_fallback(partial(write_shards, encoder, documents, encoder.shards(documents), out, executor))


def write_shards(
    encoder: Encoder, documents: Ragged, shards: list[Shard], out: Path, executor: Executor
) -> dict[str, int]:
    """As `write_tokens`, for some shards and with no fallback. A document that goes on after them is ended there."""
    # The engine is part of each checkpoint's name, so that the fallback reuses nothing that the fast engine made.
    tasks = [(shard, encoder.use_fast_engine) for shard in shards]
    specials: Counter[int] = Counter()
    size = sum(shard.stop - shard.start for shard in shards)
    with RaggedWriter(out, encoder.dtype) as writer, progress("Tokenizing", size, "B") as bar:
        for shard, part in zip(shards, executor.map(partial(_encode, encoder, documents), tasks), strict=True):
            writer.write(part["ids"], part["ends"])
            specials.update(part["specials"].tolist())
            bar.update(shard.stop - shard.start)
        if shards and shards[-1].stop > documents.offsets[shards[-1].last]:
            writer.write(np.empty(0, encoder.dtype), [0])
    names = encoder.special_tokens()
    return {names[token_id]: count for token_id, count in sorted(specials.items())}


def _encode(encoder: Encoder, documents: Ragged, task: tuple[Shard, bool]) -> Arrays:
    return encoder.encode_shard(documents, task[0])
