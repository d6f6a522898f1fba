"""Undo the word splitting of WikiText and PTB, by the rules of GLM, Megatron and lm-evaluation-harness.

Published perplexities depend on the rules' quirks, so those stay: a lone `N` becomes `1`, and quotes pair up by count.
"""

import re
from collections.abc import Callable

Rules = tuple[tuple[str, str], ...]

_SED_PATTERN = re.compile("/' [0-9]/")
_PUNCTUATION: Rules = (*((f" @{mark}@ ", mark) for mark in "-,."), *((f" {mark} ", f"{mark} ") for mark in ":;.!?,"))
_HEADINGS: Rules = (("= = = =", "===="), ("= = =", "==="), ("= =", "=="))
_SPACING: Rules = ((" ° ", "°"), (" \n", "\n"), ("\n ", "\n"), (" N ", " 1 "), (" 's", "'s"))
_PTB: Rules = ((" '", "'"), (" \n", "\n"), ("\n ", "\n"), (" n't", "n't"), (" N ", "1 "), ("$ 1", "$1"), ("# 1", "#1"))


def wikitext(text: str) -> str:
    text = _SED_PATTERN.sub("/'[0-9]/", text.replace("s '", "s'"))
    text = _replace(text, _PUNCTUATION)
    # The usual regular expressions for these spans take quadratic time on unclosed openers; splitting is linear.
    for opener, closer in ("()", "[]", "{}"):
        if opener in text:
            *closed, rest = text.split(closer)
            spans = (part.partition(opener) for part in closed)
            text = closer.join([*(before + found + inside.strip() for before, found, inside in spans), rest])
    for quote in "\"'":
        if quote in text:
            parts = text.split(quote)
            parts[1:-1:2] = map(str.strip, parts[1:-1:2])
            text = quote.join(parts)
    if "=" in text:
        text = _replace(text, _HEADINGS)
    return _replace(text, _SPACING)


def ptb(text: str) -> str:
    return _replace(text, _PTB)


def lambada(text: str) -> str:
    """LAMBADA's published detokenizer changes nothing."""
    return text


def _replace(text: str, rules: Rules) -> str:
    for old, new in rules:
        text = text.replace(old, new)
    return text


DETOKENIZERS: dict[str, Callable[[str], str]] = {
    "wikitext": wikitext,
    "ptb": ptb,
    "lambada": lambada,
    "strip": str.strip,
}
