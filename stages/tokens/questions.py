"""Tokenizes multiple-choice questions as lm-evaluation-harness does. Each choice becomes a document."""

import json
from pathlib import Path

import numpy as np

from stages.messages import UserError
from stages.tokens.encoder import Encoder
from stages.tokens.passages import encode_without_eos
from stages.tokens.tokenizer import Tokenizer
from stages.util.ragged import Ragged, RaggedWriter

_AT_ONCE = 1000  # questions


def write_choices(
    rows: Ragged, tokenizer: Tokenizer, options: dict[str, bool], out: Path
) -> tuple[np.ndarray, list[str]]:
    """Write the ids, `context.npy` and `choices.npy`. Returns where each question's ids start, and any warning.

    `choices.npy` has a row for each choice: its question, whether it is right, and its length in characters.
    """
    encoder = tokenizer.encoder(**options)
    opening = encoder.added_ids()[0]
    starts, contexts, choices, spanned = [], [], [], set()
    with RaggedWriter(out, encoder.dtype) as writer:
        for first in range(0, len(rows), _AT_ONCE):
            questions = [json.loads(rows.text(row)) for row in range(first, min(first + _AT_ONCE, len(rows)))]
            ids_of = _encoded(encoder, [text for one in questions for pair in _pairs(one) for text in pair], opening)
            for number, question in enumerate(questions, first):
                starts.append(writer.size)
                for index, (context, whole) in enumerate(_pairs(question)):
                    # The continuation is what the whole has beyond the context's length, even if a token spans both.
                    ids = np.append(ids_of[context], ids_of[whole][len(ids_of[context]) :])
                    if len(ids) == len(ids_of[context]):
                        raise UserError(f"Choice {index} of question {number + 1} adds no token to its context.")
                    if not np.array_equal(ids, ids_of[whole]):
                        spanned.add(number)
                    writer.write(ids, [len(ids)])
                    contexts.append(len(ids_of[context]))
                    choices.append((number, question["is_right"][index], question["lengths"][index]))
    np.save(out / "context.npy", np.array(contexts, np.int64))
    np.save(out / "choices.npy", np.array(choices, np.int64))
    note = (
        f"In {len(spanned):,} of {len(rows):,} questions a token spans the context and a choice. As in "
        "lm-evaluation-harness, the choice's part of that token is not scored."
    )
    return np.array(starts), [note] * bool(spanned)


def _pairs(question: dict[str, list[str]]) -> list[tuple[str, str]]:
    """Each choice's context and its whole text. White space that ends a context belongs to the continuation."""
    contexts, continuations = question["contexts"], question["continuations"]
    contexts = contexts if len(contexts) > 1 else contexts * len(continuations)
    return [(context.rstrip(), context + ending) for context, ending in zip(contexts, continuations, strict=True)]


def _encoded(encoder: Encoder, texts: list[str], opening: list[int]) -> dict[str, np.ndarray]:
    """The ids of each distinct text. A text that starts with the tokenizer's BOS gets no second one."""
    texts = list(dict.fromkeys(texts))
    ids = encode_without_eos(encoder, texts)
    is_doubled = [bool(opening) and ids[row][:2].tolist() == opening * 2 for row in range(len(texts))]
    return {text: ids[row][is_doubled[row] :] for row, text in enumerate(texts)}
