"""The most tokens that a number of bytes can become. Samplers skip documents by it, so it must never be too low."""

import numpy as np

from stages.tokens.backend import Backend

UNBOUNDED = np.iinfo(np.int64).max // 2
# How many times longer, in UTF-8, each normalizer can make a text. BERT's also adds spaces and lowers the case.
_GROWTH = {"NFC": 3, "NFD": 3, "NFKC": 11, "NFKD": 11, "Lowercase": 2, "BertNormalizer": 6}
_GROWTH |= {"Strip": 1, "StripAccents": 1}


def most_tokens(backend: Backend, byte_lengths: np.ndarray) -> np.ndarray:
    """Every token takes at least one byte of the normalized text, or a space that was put in front."""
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
