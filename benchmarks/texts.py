"""Large, varied inputs made from the real corpora. The same size always gives the same file.

Documents are stitched from runs of 10 to 60 words, taken at random from 8 MB of web pages, Wikipedia, novels, technical
prose and other languages. Repeated text would flatter an engine that caches words, so one letter in 200 is then
replaced by another. That respells about one word in 40, and so new words keep arriving to the end of the file, as
names, numbers and typing errors do in a crawl.
"""

import json
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.measure import CORPORA

JSON_LINES = ["c4/c4-train.00000-of-01024.head1000.jsonl", "lambada/lambada_test.jsonl"]
PLAIN = [f"wikitext-2-raw/wiki.{part}.raw" for part in ("train.head", "valid", "test")]
PLAIN += ["exllamav2-cal/multilingual.utf8", "exllamav2-cal/technical.utf8"]


def write_jsonl(path: Path, megabytes: float) -> Path:
    """Rows with a `text` field, of 2 kB on average as in C4."""
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in _documents(megabytes))
    return path


def write_shards(folder: Path, count: int, megabytes: float) -> list[Path]:
    """Such rows in `count` files of this size."""
    folder.mkdir()
    paths, documents = [folder / f"{number:05}.jsonl" for number in range(count)], _documents(math.inf)
    for path in paths:
        with path.open("wb") as file:
            while file.tell() < megabytes * 1e6:
                file.write(json.dumps({"text": next(documents)}, ensure_ascii=False).encode() + b"\n")
    return paths


def write_text(path: Path, megabytes: float) -> Path:
    """The same documents as one text, with a blank line after each."""
    with path.open("w", encoding="utf-8", newline="") as file:
        file.writelines(text + "\n\n" for text in _documents(megabytes))
    return path


def _documents(megabytes: float) -> Iterator[str]:
    rows = [json.loads(line)["text"] for name in JSON_LINES for line in (CORPORA / name).read_bytes().splitlines()]
    pool = "\n".join(rows + [(CORPORA / name).read_text("utf-8") for name in PLAIN]).encode()
    spaces = np.flatnonzero(np.frombuffer(pool, np.uint8) == ord(" "))
    rng = np.random.default_rng(0)
    left = megabytes * 1e6
    while True:
        first = rng.integers(len(spaces) - 60, size=20_000)
        starts, stops = spaces[first], spaces[first + rng.integers(10, 61, len(first))]
        block = bytearray().join(
            [pool[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]
        )
        letters = np.frombuffer(block, np.uint8)
        places = rng.integers(len(block), size=len(block) // 200)
        places = places[(letters[places] >= ord("a")) & (letters[places] <= ord("z"))]
        letters[places] = rng.integers(ord("a"), ord("z") + 1, len(places))
        ends = np.cumsum(stops - starts)[rng.random(len(first)) < 0.1].tolist()
        for start, stop in zip([0, *ends], ends, strict=False):
            yield block[start + 1 : stop].decode()
            left -= stop - start
            if left <= 0:
                return
