"""Bytes and words of each document, by the three rules that per-word perplexities use."""

from dataclasses import dataclass

import numpy as np

from stages.corpus.streams import Stream, cut_texts


@dataclass
class _Tally:
    """One document's counts, gathered piece by piece."""

    size: int = 0
    words: int = 0
    inner_spaces: int = 0  # between the first word and the last
    trailing_spaces: int = 0  # since the last word; they become inner if another follows
    first: str = ""  # the first and last characters so far
    last: str = ""

    def add(self, text: str) -> None:
        if not text:
            return
        self.size += len(text.encode())
        if body := text.rstrip():
            if self.words:
                self.inner_spaces += self.trailing_spaces + body.count(" ")
            else:
                self.inner_spaces += body.lstrip().count(" ")
            self.trailing_spaces = 0
            word_goes_on = self.last != "" and not self.last.isspace() and not text[0].isspace()
            self.words += len(body.split()) - word_goes_on
        self.trailing_spaces += text.count(" ", len(body))
        if not self.first:
            self.first = text[0]
        self.last = text[-1]

    def counts(self) -> tuple[int, int, int, int]:
        harness = max(self.words + self.first.isspace() + self.last.isspace(), 1)
        return self.size, self.words, harness, self.inner_spaces + 1


def count(documents: Stream) -> np.ndarray:
    r"""[documents, 4]: bytes, then the lengths of `split()`, `re.split(r"\s+")` and `strip().split(" ")`."""
    blocks = [np.empty((0, 4), np.int64)]
    tally = _Tally()
    for values, ends in documents:
        *texts, rest = cut_texts(values, ends)
        block = np.empty((len(texts), 4), np.int64)
        for index, text in enumerate(texts):
            tally.add(text)
            block[index], tally = tally.counts(), _Tally()
        tally.add(rest)
        blocks.append(block)
    return np.concatenate(blocks)
