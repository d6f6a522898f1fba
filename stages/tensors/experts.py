"""How many tokens reached each expert of a mixture."""

import re
from collections.abc import Iterable, Mapping
from typing import Any


def expert_rows(tokens: Mapping[str, Iterable[int]]) -> list[dict[str, Any]]:
    """A row for each expert, given the counts for each stack of experts' matrices by its path."""
    counts: dict[tuple[int, str, int], int] = {}
    for path, each in tokens.items():
        if place := re.search(r"(\d+)\.(\w+)", path):  # JetMoE has experts in its attention too
            counts |= {(int(place[1]), place[2], expert): int(count) for expert, count in enumerate(each)}
    return [
        {"layer": layer, "expert": expert, "tokens": count, "block": block}
        for (layer, block, expert), count in sorted(counts.items())
    ]
