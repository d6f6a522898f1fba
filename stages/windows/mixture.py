"""The order in which a mixture takes its sources' windows. It is computed from the seed, and never stored."""

from collections.abc import Sequence

import numpy as np

from stages.messages import UserError

MAX_WINDOWS = 200_000_000  # the order takes some 40 bytes for each while it is computed


def count_windows(tokens: np.ndarray, wanted: int, seed: int, source: int) -> tuple[int, int]:
    """The windows that come closest to `wanted` tokens, and their tokens. `tokens` counts each window's."""
    epochs, rest = divmod(wanted, int(tokens.sum()))
    last_epoch = tokens[_permutation(len(tokens), seed, source, epochs)]
    more = int(np.searchsorted(last_epoch.cumsum() - last_epoch / 2, rest))
    return epochs * len(tokens) + more, wanted - rest + int(last_epoch[:more].sum())


def order(sizes: Sequence[int], counts: Sequence[int], seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The source of each window, and its number there. Source `i` has `sizes[i]` windows, and gives `counts[i]`.

    The sources are spread evenly, so any stretch has the mixture's weights. No source repeats a window before it has
    given all of them.
    """
    numbers = [np.empty(0, np.int64)]
    for source, (size, count) in enumerate(zip(sizes, counts, strict=True)):
        numbers += (
            _permutation(size, seed, source, start // size)[: count - start] for start in range(0, count, size or 1)
        )
    places = np.concatenate([(np.arange(count) + 0.5) / max(count, 1) for count in counts]).argsort(kind="stable")
    return np.repeat(np.arange(len(counts), dtype=np.int32), counts)[places], np.concatenate(numbers)[places]


def check_size(windows: int) -> None:
    if windows > MAX_WINDOWS:
        raise UserError(
            f"This mixture has {windows:,} windows, and the limit is {MAX_WINDOWS:,}. Lower dataset.tokens."
        )


def _permutation(size: int, seed: int, source: int, epoch: int) -> np.ndarray:
    """NumPy keeps `RandomState`'s numbers the same in every version, so a run resumes after an upgrade too."""
    return np.random.RandomState([*divmod(seed % 2**64, 2**32), source, epoch % 2**32]).permutation(size)
