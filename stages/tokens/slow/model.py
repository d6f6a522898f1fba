"""A SentencePiece model, run by the `sentencepiece` library. Where that is exact, each distinct word is run once."""

import re
from functools import cache, cached_property
from itertools import chain
from typing import Any

import numpy as np

from stages.messages import UserError
from stages.util.ragged import Ragged

SPACE_MARK = "▁"
_BPE = 2
# The few fields of a tokenizer.model that are read here; protobuf keeps the others as they are. The library's own
# description is not imported, since it clashes with the copy in transformers.
_FIELDS = """
name: "lmstages.proto"  package: "lmstages"
message_type { name: "Trainer"
  field { name: "model_type" number: 3 type: TYPE_INT32 default_value: "1" }
  field { name: "treat_whitespace_as_suffix" number: 24 type: TYPE_BOOL } }
message_type { name: "Normalizer"
  field { name: "precompiled_charsmap" number: 2 type: TYPE_BYTES }
  field { name: "add_dummy_prefix" number: 3 type: TYPE_BOOL default_value: "true" }
  field { name: "remove_extra_whitespaces" number: 4 type: TYPE_BOOL default_value: "true" }
  field { name: "escape_whitespaces" number: 5 type: TYPE_BOOL default_value: "true" } }
message_type { name: "Model"
  field { name: "trainer_spec" number: 2 type: TYPE_MESSAGE type_name: ".lmstages.Trainer" }
  field { name: "normalizer_spec" number: 3 type: TYPE_MESSAGE type_name: ".lmstages.Normalizer" } }
"""


@cache
def _message_class() -> Any:
    from google.protobuf import descriptor_pb2, message_factory, text_format

    description = text_format.Parse(_FIELDS, descriptor_pb2.FileDescriptorProto())
    return message_factory.GetMessages([description])["lmstages.Model"]


def _parse(content: bytes) -> Any:
    from google.protobuf.message import DecodeError

    try:
        return _message_class().FromString(content)
    except DecodeError:
        raise UserError(
            "tokenizer.model is no SentencePiece model. It may be cut short, or a Git LFS pointer."
        ) from None


def without_dummy_prefix(content: bytes) -> bytes:
    """The model, set not to put a space before each text."""
    model = _parse(content)
    model.normalizer_spec.add_dummy_prefix = False
    return _load(model.SerializeToString()).serialized_model_proto()  # in the order that a tokenizer object has


class SentencePieceModel:
    def __init__(self, content: bytes) -> None:
        self.content = content

    @cached_property
    def processor(self) -> Any:
        return _load(self.content)

    @cached_property
    def pieces(self) -> list[str]:
        return self.processor.id_to_piece(list(range(self.processor.get_piece_size())))

    @cached_property
    def has_dummy_prefix(self) -> bool:
        return _parse(self.content).normalizer_spec.add_dummy_prefix

    @cached_property
    def can_cut(self) -> bool:
        """Whether this is BPE on the text as it stands. Two symbols then merge only if a piece holds them both."""
        model = _parse(self.content)
        trainer, normalizer = model.trainer_spec, model.normalizer_spec
        rewrites_text = normalizer.precompiled_charsmap or normalizer.remove_extra_whitespaces
        marks_word_starts = normalizer.escape_whitespaces and not trainer.treat_whitespace_as_suffix
        return trainer.model_type == _BPE and not rewrites_text and marks_word_starts and SPACE_MARK in self.pieces

    @cached_property
    def ends_word(self) -> np.ndarray:
        """For each byte, whether a space after it is a safe cut, because no piece holds the two side by side."""
        safe = np.full(256, self.can_cut)
        for character in set(re.findall(f"([^\0])(?=[ {SPACE_MARK}])", "\0".join(self.pieces))):
            safe[character.encode()[-1]] = False
        safe[[0, ord(" "), SPACE_MARK.encode()[-1]]] = False
        return safe

    def encode(self, texts: list[str], workers: int | None) -> Ragged:
        """Encode each text whole with SentencePiece. The faster ways are tested against this."""
        return _encode(self.processor, texts, workers)

    def encode_by_words(self, texts: list[str], workers: int | None) -> Ragged:
        """The ids of texts that already have any dummy prefix. This needs `can_cut`."""
        import pyarrow as pa

        joined = Ragged.of_texts(texts)
        spaces = np.flatnonzero(joined.values[1:] == ord(" ")) + 1
        is_edge = np.zeros(len(joined.values) + 1, bool)
        is_edge[spaces[self.ends_word[joined.values[spaces - 1]]]] = is_edge[joined.offsets] = True
        edges = np.flatnonzero(is_edge).astype(np.int64)
        buffers = [None, pa.py_buffer(edges), pa.py_buffer(joined.values)]
        words = pa.Array.from_buffers(pa.large_string(), len(edges) - 1, buffers).dictionary_encode()

        distinct = _encode(self._processor_without_prefix, words.dictionary.to_pylist(), workers)
        indices = np.frombuffer(words.indices.buffers()[1], np.int32, len(words))
        lengths = distinct.lengths[indices]
        word_offsets = np.concatenate([[0], np.cumsum(lengths)])
        shifts = np.repeat(distinct.offsets[indices] - word_offsets[:-1], lengths)
        ids = distinct.values[np.arange(len(shifts)) + shifts]
        return Ragged(ids, word_offsets[np.searchsorted(edges, joined.offsets)])

    @cached_property
    def _processor_without_prefix(self) -> Any:
        return _load(without_dummy_prefix(self.content)) if self.has_dummy_prefix else self.processor


def _load(content: bytes) -> Any:
    from sentencepiece import SentencePieceProcessor

    if not content:
        raise UserError("tokenizer.model is empty, and cannot be loaded. Fetch it again.")
    try:
        return SentencePieceProcessor(model_proto=content)
    except (RuntimeError, OSError, ValueError) as error:
        raise UserError(f"tokenizer.model cannot be loaded by sentencepiece: {error}") from None


def _encode(processor: Any, texts: list[str], workers: int | None) -> Ragged:
    if len(texts) > 1:
        rows = processor.encode(texts, num_threads=-1 if workers is None else workers)
    else:
        rows = [processor.encode(text) for text in texts]
    offsets = np.cumsum([0, *map(len, rows)], dtype=np.int64)
    return Ragged(np.fromiter(chain.from_iterable(rows), np.uint32, int(offsets[-1])), offsets)
