"""LAMBADA-style passages: a context and the target that ends it, by each of the three rules in use."""

from collections.abc import Sequence

import numpy as np

from stages.messages import UserError
from stages.tokens.encoder import Encoder
from stages.tokens.tokenizer import Tokenizer
from stages.util.ragged import Ragged

PASSAGE_RULES = ("harness", "strict", "last_token")


def split_strict(text: str) -> tuple[str, str]:
    """GLM's and Mistral's rule: the last word with one space before it, after the stripped context."""
    words = text.split()
    last_word = words[-1] if words else ""
    return text[: text.rfind(last_word)].strip(), f" {last_word}"


def _harness_context(text: str) -> str:
    """lm-evaluation-harness's rule: the target starts at the last space character, with any whitespace before it."""
    return text.rpartition(" ")[0].rstrip()


def encode_passages(
    tokenizer: Tokenizer,
    texts: Sequence[str],
    rule: str,
    *,
    add_special_tokens: bool = True,
    specials_as_text: bool = False,
) -> tuple[Ragged, np.ndarray]:
    """Each passage's ids, and how many of them are context."""
    encoder = tokenizer.encoder(add_special_tokens=add_special_tokens, specials_as_text=specials_as_text)
    if rule == "last_token":
        tokens = encode_without_eos(encoder, texts)
        context_lengths = tokens.lengths - 1
    elif rule == "harness":
        tokens = encode_without_eos(encoder, texts)
        context_lengths = encode_without_eos(encoder, [_harness_context(text) for text in texts]).lengths
    else:
        pairs = [split_strict(text) for text in texts]
        contexts = encode_without_eos(encoder, [context for context, _ in pairs])
        target_encoder = tokenizer.encoder(add_special_tokens=False, specials_as_text=specials_as_text)
        targets = target_encoder.encode_all([target for _, target in pairs])
        tokens = Ragged.of((np.append(contexts[row], targets[row]) for row in range(len(texts))), encoder.dtype)
        context_lengths = contexts.lengths

    blank = np.array([not text.strip() for text in texts], bool)
    indivisible = blank | (context_lengths < 1) | (context_lengths >= tokens.lengths)
    if indivisible.any():
        row = int(indivisible.argmax())
        raise UserError(
            f"Passage {row + 1} ({texts[row][:60]!r}) does not divide into a context and a target. "
            "Each passage needs at least two words; remove this one, or use a protocol that scores running text."
        )
    return tokens, context_lengths


def encode_without_eos(encoder: Encoder, texts: Sequence[str]) -> Ragged:
    """Encode without the closing token that a tokenizer may add, which is neither context nor target."""
    tokens = encoder.encode_all(texts)
    _, closing = encoder.added_ids()
    if not closing:
        return tokens
    return Ragged.of((tokens[row][: -len(closing)] for row in range(len(tokens))), encoder.dtype)
